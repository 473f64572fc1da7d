import numpy as np
import pytest
from PIL import Image

import cmt_dense
from cmt_dense.evaluation.compare import interval, resampled
from cmt_dense.evaluation.objects import ObjectScorer
from tests.evaluation.test_suspects import CLASSES, GRID, labelled, objects
from tests.helpers import cli, edited_copy, read

HEADLINES = {
    "detection": "coco/bbox_mAP",
    "instance": "coco/segm_mAP",
    "semantic": "mIoU",
    "classification": "accuracy/top1",
}


@pytest.mark.parametrize("learned", HEADLINES, indirect=True)
def test_the_scores_are_those_of_test(learned):
    run, data, _ = learned
    found = cmt_dense.compare([run, run / "best.pth"], data=data)
    last, best = found.runs
    tested = cmt_dense.evaluate(run, data=data)[HEADLINES[run.parent.name]]
    assert last.score.value == pytest.approx(tested, rel=1e-3)
    assert last.score.interval[0] <= last.score.value <= last.score.interval[1] > 0
    assert best.score.difference == best.score.value - last.score.value
    assert min(last.parameters, last.macs, last.latency, last.training_seconds) > 0
    assert not [text for text in found.warnings if "different data" in text]
    assert read("work_dirs/compare/compare.json")["runs"][0]["by_class"].keys() == {*found.classes}
    assert Image.open("work_dirs/compare/compare.png").width == 1200


def test_it_says_what_differs_and_warns_of_other_data(shapes, detector, instance_segmenter, capsys):
    assert cli("compare", detector, instance_segmenter) == 0
    said = capsys.readouterr().out
    assert "box mAP" in said
    assert "different data" not in said
    data = edited_copy(shapes, "data", lambda document: document["annotations"].pop())
    other = cmt_dense.train(detector, data=data, lr=1e-5, work_dir="other")
    found = cmt_dense.compare([detector, other])
    assert found.settings["learning rate"][1] == 1e-5
    assert "batch" not in found.settings
    assert "different data (the images are the same" in repr(found)


def test_models_of_other_tasks_are_refused(detector, segmenter, capsys):
    assert cli("compare", detector, segmenter) == 2
    assert "no score in common" in capsys.readouterr().err


def test_an_image_drawn_twice_counts_as_two_images():
    generator = np.random.default_rng(0)

    def pair():
        boxes = np.array(GRID) + generator.uniform(-4, 4, (9, 4))
        truth = labelled(GRID[:6], [0, 1] * 3, crowds=[[75, 0, 105, 65]])
        return truth, objects(boxes, [0, 1, 1] * 3, generator.random(9))

    def score(pairs, weights):
        scorer = ObjectScorer(CLASSES)
        for sample, found in pairs:
            scorer.add(sample, found)
        return scorer.weighted_score()(np.array(weights, float))

    pairs = [pair() for _ in range(3)]
    repeated = score([pairs[0], pairs[0], pairs[2]], [1, 1, 1])
    assert score(pairs, [2, 0, 1]) == pytest.approx(repeated)


def test_runs_on_the_same_images_get_the_same_draws():
    values, names = np.random.default_rng(0).normal(size=100), [f"{n:08x}" for n in range(100)]
    first = resampled(lambda weights: np.array([weights @ values / 100]), names)
    second = resampled(lambda weights: np.array([weights @ values[::-1] / 100 + 0.01]), names[::-1])
    assert np.ptp(interval(first)) == pytest.approx(2 * 1.96 * values.std() / 10, rel=0.1)
    assert interval(second - first) == pytest.approx((0.01, 0.01))
