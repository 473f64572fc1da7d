from pathlib import Path

from cmt_dense.analysis import check_benchmark
from cmt_dense.data.checks.objects import check_objects
from cmt_dense.data.splits.finding import OBJECTS


def test_the_generated_set_has_cocos_proportions_and_no_flaw_to_cut_the_check_short():
    check_benchmark.write_set(Path("data"), 0.001)
    split = OBJECTS.find(Path("data"))["train"]
    coco = split.read(masks=True)
    assert (len(coco.images), len(coco.annotations)) == (118, 860)
    assert coco.problems == check_objects({"train": split}, images=False) == []
    assert all(check_benchmark.measure(is_ours, Path("data"))[0] > 0 for is_ours in (False, True))
