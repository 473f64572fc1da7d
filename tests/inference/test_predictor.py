import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cmt_dense import Predictor, UserError
from tests.helpers import quick_train, tiny_config


def test_every_form_of_an_image_gives_the_same_result(detector, shapes):
    predictor, path = Predictor(shutil.copytree(detector, "moved")), shapes / "val/0001.png"
    rgb = np.asarray(Image.open(path))
    turned = Image.fromarray(rgb).rotate(90)
    turned.getexif()[0x0112] = 6
    turned.save("turned.png", exif=turned.getexif())
    with_alpha = np.dstack([rgb, np.full(rgb.shape[:2], 255, np.uint8)])
    forms = [str(path), rgb, Image.open(path), with_alpha, rgb * np.uint16(257), Path("turned.png")]
    expected = predictor(path)
    assert expected.names[0] in ("circle", "star", "triangle")
    results = list(predictor.predict(forms, np.stack([rgb, rgb]), progress=False))
    assert len(results) == 8
    for result in results:
        np.testing.assert_array_equal(result.prediction.scores, expected.scores)
    assert not np.array_equal(predictor(rgb[..., ::-1]).scores, expected.scores)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((8, 8, 3)), "holds float64"),
        (np.zeros((3, 8, 8), np.uint8), "has the shape"),
        (7, "is of type int"),
    ],
)
def test_an_ambiguous_array_is_refused(classifier, image, message):
    with pytest.raises(UserError, match=message):
        Predictor(classifier)(image)


def test_images_reach_the_model_at_the_scale_of_its_training(shapes, tmp_path):
    assert quick_train(tiny_config(tmp_path), shapes, "run", "--image-size", 128, 128) == 0

    def sizes_seen(predictor, side):
        seen = []
        backbone = predictor.trained.model.backbone
        backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[2:]))
        predictor(np.zeros((side, side, 3), np.uint8))
        return seen

    assert sizes_seen(Predictor("run"), 64) == [(128, 128)]
    assert sizes_seen(Predictor("run", tile=True), 112) == [(128, 128)] * 4
    assert sizes_seen(Predictor("run", tile=96), 112) == [(192, 192)] * 4


def test_one_tile_gives_what_the_whole_image_does(instance_segmenter, segmenter, shapes):
    image = shapes / "val/0002.png"
    whole, tiled = (
        Predictor(instance_segmenter, tile=t)(image).confident(0) for t in (False, True)
    )
    np.testing.assert_array_equal(whole.boxes, tiled.boxes)
    np.testing.assert_array_equal(whole.mask(0), tiled.mask(0))
    whole, tiled = (Predictor(segmenter, tile=tile)(image) for tile in (False, True))
    np.testing.assert_array_equal(whole.labels, tiled.labels)


def test_a_huge_image_keeps_its_size_though_its_masks_are_pasted_smaller(
    instance_segmenter, shapes, monkeypatch
):
    predictor, image = (
        Predictor(instance_segmenter),
        Image.open(shapes / "val/0001.png").resize((640, 640)),
    )
    exact = predictor(image)
    monkeypatch.setattr("cmt_dense.tasks.objects.task._MOST_MASK_PIXELS", 640 * 640 * 9)
    lean = predictor(image)
    np.testing.assert_allclose(lean.boxes, exact.boxes, atol=0.01)
    a, b = (np.stack([found.mask(n) for n in range(len(found))]) for found in (exact, lean))
    assert 0.8 < (a & b).sum() / (a | b).sum() < 1
