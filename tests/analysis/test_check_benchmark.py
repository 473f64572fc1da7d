import json
from pathlib import Path

import pytest

from cmt_dense import UserError
from cmt_dense.data.checks.objects import check_objects
from cmt_dense.data.discovery import OBJECTS
from tools import check_benchmark


def test_the_generated_set_has_cocos_proportions_and_no_flaw_to_cut_the_check_short():
    check_benchmark.write_set(Path("data"), 0.001)
    split = OBJECTS.find(Path("data"))["train"]
    coco = split.read(masks=True)
    assert (len(coco.images), len(coco.annotations)) == (118, 860)
    assert coco.problems == check_objects({"train": split}, images=False) == []


@pytest.mark.parametrize(("is_ours", "error"), [(True, UserError), (False, json.JSONDecodeError)])
def test_each_side_of_the_comparison_reads_the_file_to_its_end(is_ours, error):
    check_benchmark.write_set(Path("data"), 0.001)
    check_benchmark.measure(is_ours, Path("data"))
    file = Path("data/annotations/train.json")
    file.write_text(file.read_text()[:-1])
    with pytest.raises(error, match="Expecting"):
        check_benchmark.measure(is_ours, Path("data"))


def test_the_generated_scenes_are_kept_on_one_side():
    row = check_benchmark.scaling((100,)).splitlines()[-2]
    assert [cell.strip() for cell in row.split("|")[-3:-1]] == ["20", "0"]
