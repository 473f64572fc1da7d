"""Images of other depths and bands are read alike in training, testing, predicting and export."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
from PIL import Image

import cmt_dense
from cmt_dense import Predictor, UserError
from tests import label_sets
from tests.exports import write
from tests.helpers import cli, last_weights, log_of, metrics_of, quick_train, read, tiny_config
from tests.label_sets import Shot

LOW, STEP = 29_000, 3


def write_hidden_class(root, count=16):
    """Two squares that look the same in the first three bands. The fourth tells them apart."""
    random = np.random.default_rng(0)
    for split, images in (("train", count), ("val", 4)):
        for kind in ("images", "masks"):
            Path(root, kind, split).mkdir(parents=True)
        for number in range(images):
            pixels, mask = random.integers(20, 60, (64, 64, 4)), np.zeros((64, 64), np.uint8)
            for label, left in zip(random.permutation([1, 2]), (2, 34), strict=True):
                top = random.integers(0, 36)
                square = np.s_[top : top + 28, left : left + 28]
                pixels[square] += (150, 150, 150, 150 * (label == 2))
                mask[square] = label
            deep = (LOW + STEP * pixels).astype(np.uint16)
            tifffile.imwrite(Path(root, "images", split, f"{number}.tif"), deep, photometric="rgb")
            Image.fromarray(mask).save(Path(root, "masks", split, f"{number}.png"))
    return Path(root)


@pytest.fixture(scope="module")
def four_bands(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bands")
    data = write_hidden_class(folder / "data")
    config = tiny_config(folder, "transposed_cmt_ti_small", "train_cfg = dict(val_interval=24)")
    assert quick_train(config, data, folder / "run", epochs=20) == 0
    return folder / "run", data, data / "images/val/0.tif"


def test_a_class_that_only_the_fourth_band_reveals_is_learned(four_bands):
    run, data, _ = four_bands
    assert min(metrics_of(run)[f"IoU/{label}"] for label in (1, 2)) > 70
    blind = cmt_dense.evaluate(run, bands=[1, 2, 3, 3], work_dir="blind")
    assert blind["IoU/1"] < 20
    assert cmt_dense.evaluate(
        run, data=shutil.copytree(data, "moved"), work_dir="again"
    ) == metrics_of(run)
    assert "PhotoMetricDistortion is left out" in log_of(run)


def test_every_way_to_predict_uses_the_range_of_the_training(four_bands):
    run, _, image = four_bands
    pixels, predictor = tifffile.imread(image), Predictor(run)
    expected = predictor(image).labels
    assert set(expected.ravel()) == {0, 1, 2}
    hot = pixels.copy()
    hot[0, 0] = 60_000
    assert (predictor(hot).labels == expected).mean() > 0.99
    tensor = torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)
    assert np.array_equal(predictor(tensor).labels, expected)
    assert np.array_equal(Predictor(cmt_dense.export(run, "a.safetensors"))(image).labels, expected)
    exported = cmt_dense.export(run, "a.onnx")
    session = onnxruntime.InferenceSession(exported.path)
    assert np.array_equal(session.run(None, {"image": pixels.astype(np.float32)})[0], expected)
    assert np.array_equal(Predictor(exported)(image).labels, expected)
    session = onnxruntime.InferenceSession(cmt_dense.export(run, "b.onnx", portable=True).path)
    assert (session.run(None, {"images": tensor[None].numpy()})[0][0] == expected).mean() > 0.99
    with pytest.raises(UserError, match=r"has the shape \(64, 64, 3\), not \[height, width, 4\]"):
        predictor(pixels[..., :3])


def test_the_one_line_starts_deep_bands_from_the_shipped_weights_and_exports():
    data = write_hidden_class("data", count=4)
    run = cmt_dense.train(data=data, epochs=1, lr=1e-12, max_time="5m")
    expected = cmt_dense.CMT.from_pretrained("micro", in_channels=4).stem.conv1.weight
    torch.testing.assert_close(last_weights(run.work_dir)["backbone.stem.conv1.weight"], expected)
    assert last_weights(run.work_dir)["backbone.stem.norm1.num_batches_tracked"] > 0  # not frozen
    assert cmt_dense.export(run, "model.onnx").agreement.holds


def test_picked_bands_fine_tune_from_rgb_weights_and_resume(detector, capsys):
    listed = [Shot(f"{n}.tif", (64, 64), [("circle", (8, 8, 30, 30))]) for n in range(5)]
    label_sets.yolo(None, "data", listed, ["circle"])
    write("data/classes.txt", "circle")
    for number, shot in enumerate(listed):
        pixels = np.random.default_rng(number).random((64, 64, 12), np.float32)
        tifffile.imwrite(
            f"data/{shot.name}", pixels, photometric="minisblack", planarconfig="contig"
        )
    flags = ("--finetune", detector, "--bands", 12, 1, 2, 3, 4, 5, "--lr", 1e-9)
    assert quick_train(detector, "data", "run", *flags) == 0
    theirs, ours = (last_weights(each)["backbone.stem.conv1.weight"] for each in (detector, "run"))
    torch.testing.assert_close(ours, theirs.repeat(1, 2, 1, 1) / 2, atol=1e-6, rtol=0)
    assert cli("train", "run", "--resume") == 0
    assert cli("train", "run", "--resume", "--bands", 1, 2, 3, 4, 5, 6) == 2
    assert cli("predict", "run", "data/0.tif") == 0
    assert cli("train", "--data", "data", "--pretrained", "none", "--epochs", 1) == 0  # on mosaics
    assert cli("predict", detector, "data/0.tif", "--out", "rgb") == 2
    assert "has 12 bands, and the model takes grey or RGB" in capsys.readouterr().err


def test_a_run_without_a_range_keeps_its_rule_and_pillow_cannot_change_it(detector, shapes, capsys):
    pixels, predictor = cv2.imread(str(shapes / "val/0001.png")), Predictor(detector)
    cv2.imwrite("deep.png", pixels.astype(np.uint16) << 4)
    assert np.array_equal(predictor("deep.png").boxes, predictor(shapes / "val/0001.png").boxes)
    assert "records no intensity range" in capsys.readouterr().err
    with pytest.raises(UserError, match="Pillow keeps only the high byte"):
        predictor(Image.open("deep.png"))


def test_predict_gives_each_page_a_result_and_lists_what_it_passes_over(detector, capsys):
    label_sets.photograph("shots", [Shot("a.HEIC"), Shot("work_dirs_photo.jpg")])
    tifffile.imwrite("shots/stack.tif", np.zeros((5, 40, 60), np.uint8), photometric="minisblack")
    for name in ("notes.txt", "raw.dng"):
        write(f"shots/{name}", "")
    assert cli("predict", detector, "shots") == 0
    index = read("predictions/index.json")
    assert [each.get("frame") for each in index["images"]] == [None, *range(5), None]
    assert len([*Path("predictions/pictures").rglob("*.jpg")]) == 7
    assert [Path(each["path"]).name for each in index["unused"]] == ["notes.txt", "raw.dng"]
    assert "raw.dng: .dng images are not read" in capsys.readouterr().err
