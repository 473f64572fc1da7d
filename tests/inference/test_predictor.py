import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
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
        (7.5, "is of type float"),
        (torch.zeros(8, 8, 3), "a tensor must be"),
        (torch.full((3, 8, 8), -0.5), "values from 0 to 1"),
        (torch.full((3, 8, 8), torch.nan), "values from 0 to 1"),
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
    monkeypatch.setattr("cmt_dense.tasks.objects._MOST_MASK_PIXELS", 640 * 640 * 9)
    lean = predictor(image)
    np.testing.assert_allclose(lean.boxes, exact.boxes, atol=0.01)
    a, b = (np.stack([found.mask(n) for n in range(len(found))]) for found in (exact, lean))
    assert 0.8 < (a & b).sum() / (a | b).sum() < 1


def passes_of(predictor):
    seen = []
    backbone = predictor.trained.model.backbone
    backbone.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    return seen


@pytest.mark.parametrize("run", ["detector", "instance_segmenter", "segmenter", "classifier"])
def test_a_list_runs_in_batches_and_gives_each_images_own_result(run, shapes, request):
    run, files = request.getfixturevalue(run), sorted(shapes.glob("val/*"))
    images = [files[0], Image.open(files[1]).resize((90, 40)), files[2], files[0], files[1]]
    alone, batched = Predictor(run), Predictor(run, batch_size=4)
    passes = passes_of(batched)
    for image, found in zip(images, batched(images), strict=True):
        expected = alone(image)
        if hasattr(expected, "scores"):
            np.testing.assert_allclose(found.scores, expected.scores, atol=1e-6)
        else:
            assert (found.labels == expected.labels).mean() > 0.999
    # A classifier crops all to one size. The others would have to pad the wide image.
    assert passes == ([4, 1] if alone.task == "classification" else [3, 1, 1])
    assert batched([]) == []


def test_tiles_run_in_batches_too(segmenter, shapes):
    image = Image.open(shapes / "val/0001.png").resize((112, 112))
    batched = Predictor(segmenter, tile=True, batch_size=3)
    passes, expected = passes_of(batched), Predictor(segmenter, tile=True)(image)
    assert (batched(image).labels == expected.labels).mean() > 0.999
    assert passes == [3, 1]


def test_one_failure_in_a_batch_spares_the_others(classifier, shapes, monkeypatch):
    predictor, white = Predictor(classifier, batch_size=4), np.full((9, 9, 3), 255, np.uint8)
    predict = predictor.trained.predict

    def fail_on_white(images):
        if any(image.min() == 255 for image in images):
            raise MemoryError
        return predict(images)

    monkeypatch.setattr(predictor.trained, "predict", fail_on_white)
    Path("bad.png").write_text("no image")
    results = list(predictor.predict(shapes / "val/0001.png", white, "bad.png", white // 2))
    assert [each.prediction is not None for each in results] == [True, False, False, True]
    assert results[1].error.startswith("array_1: there is not enough memory")


def test_tensors_are_read_as_torchvision_has_them(classifier, shapes):
    predictor, rgb = Predictor(classifier), np.array(Image.open(shapes / "val/0001.png"))
    tensor, expected = torch.from_numpy(rgb).permute(2, 0, 1), predictor(rgb).scores
    first, second = predictor(torch.stack([tensor, tensor.flip(0)]) / 255)
    for found in (predictor(tensor), first):
        np.testing.assert_array_equal(found.scores, expected)
    assert not np.array_equal(second.scores, expected)
