"""What runs with only the dependencies of runtime/pyproject.toml."""

import json
import math
import shutil
import subprocess
import sys
import tomllib
import zipfile
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import tifffile
from PIL import Image

import cmt_dense
from cmt_dense import Predictor, UserError, postprocessing
from cmt_dense.inference import onnx_model
from cmt_dense.media.header import Encoded, Moment
from cmt_dense.media.images import read_header
from cmt_dense.media.video import VideoWriter
from tests.helpers import LIGHT_IMAGES, LIGHT_ONNX, ROOT, cli, contents

ABSENT = "torch torchvision mmengine mmcv mmdet mmseg cv2 scipy matplotlib imagecodecs onnx"
ABSENT += " safetensors jinja2 yaml supervision trackers"
WITHOUT = f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))\n"
PHOTO = min(LIGHT_IMAGES.rglob("*.png"))


def in_small_install(*commands):
    """Returns each command's exit status, and all that they wrote to stderr."""
    script = WITHOUT + "import json; from cmt_dense.cli import main\n"
    script += "print([main(words) for words in json.loads(sys.argv[1])])"
    words = json.dumps([list(map(str, command)) for command in commands])
    done = subprocess.run([sys.executable, "-c", script, words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


@pytest.fixture(scope="module")
def tiled(instance_segmenter, tmp_path_factory):
    out = tmp_path_factory.mktemp("tiled") / "model.onnx"
    return cmt_dense.export(instance_segmenter, out, cfg_options={"tile": (64, 64)}).path


@pytest.fixture(scope="module")
def label_maps(segmenter, tmp_path_factory):
    return cmt_dense.export(segmenter, tmp_path_factory.mktemp("maps") / "model.onnx").path


@pytest.fixture
def photos():
    Path("photos").mkdir()
    image = Image.open(PHOTO).convert("RGB").resize((100, 80))
    for suffix in ("jpg", "png", "webp", "heic", "bmp"):
        image.save(f"photos/a_{suffix}.{suffix}")
    cv2.imwrite("photos/deep.png", np.array(image)[..., ::-1].astype(np.uint16) * 257)
    tifffile.imwrite("photos/zipped.tif", np.array(image), compression="zlib")
    return sorted(Path("photos").iterdir())


def test_it_writes_the_same_files_as_the_full_install(photos, tiled, label_maps):
    with closing(VideoWriter(Path("photos/clip.mp4").absolute())) as writer:
        writer.write(Image.open(photos[0]), Moment(0, 0.1))
    assert Predictor(tiled).tiling.size == (64, 64)
    models = [LIGHT_ONNX, tiled, label_maps]
    commands = [
        ["predict", x, "photos", "--format", "csv", "--out", f"out/{n}"]
        for n, x in enumerate(models)
    ]
    assert in_small_install(*commands)[0] == [0] * 3
    small = contents("out")
    shutil.rmtree("out")
    assert [cli(*command) for command in commands] == [0] * 3
    assert contents("out") == small
    assert len(small) > 40


def test_what_needs_more_says_so(detector):
    tifffile.imwrite("lzw.tif", np.array(Image.open(PHOTO)), compression="lzw")
    statuses, errors = in_small_install(
        ["train", "--data", LIGHT_IMAGES],
        ["check", LIGHT_IMAGES],
        ["predict", detector, PHOTO],
        ["predict", LIGHT_ONNX, PHOTO, "--format", "coco"],
        ["predict", LIGHT_ONNX, PHOTO, "--data", LIGHT_IMAGES],
        ["predict", LIGHT_ONNX, PHOTO, "--cfg-options", "a=1"],
        ["predict", LIGHT_ONNX, PHOTO, "--track"],
        ["predict", LIGHT_ONNX, "lzw.tif"],
    )
    assert statuses == [2] * 8
    assert errors.count("needs the full install") == 6
    assert "pip install trackers" in errors
    assert "lzw.tif: its compression needs `pip install imagecodecs`" in errors


def test_an_onnx_file_loads_nothing_heavy_in_the_full_install_either():
    script = f"import sys, cmt_dense; cmt_dense.Predictor({str(LIGHT_ONNX)!r})({str(PHOTO)!r})\n"
    script += f"print([name for name in {[*ABSENT.split(), 'av']} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_its_wheel_holds_the_one_package_and_asks_for_no_more_than_the_full_one(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
    for name in ("cmt_dense", "runtime"):
        shutil.copytree(ROOT / name, name, ignore=ignored)
    shutil.copy(ROOT / "LICENSE", ".")
    script = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", script], cwd="runtime", check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*-py3-none-any.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info" not in name}
        assert any(name.endswith("/LICENSE") for name in wheel.namelist())
    sources = {x.as_posix() for x in Path("cmt_dense").rglob("*.py") if "mmcv_shim" not in x.parts}
    assert names - {"cmt_dense/compat/mmcv_shim/_ext.py"} == {
        *sources,
        "cmt_dense/py.typed",
        "cmt_dense/serving/page.html",
    }
    full, small = (
        tomllib.loads((x / "pyproject.toml").read_text())["project"]
        for x in (ROOT, ROOT / "runtime")
    )
    extras = full["optional-dependencies"]
    assert {*small["dependencies"]} < {*full["dependencies"], *extras["export"]}
    assert all(small["optional-dependencies"][name] == extras[name] for name in ("serve", "track"))


def test_bytes_give_what_their_file_gives(photos):
    predictor = Predictor(LIGHT_ONNX)
    exif = Image.Exif()
    exif[274] = 6
    Image.open(photos[0]).save("turned.jpg", exif=exif)
    for file in (*photos, Path("turned.jpg")):
        found, expected = predictor(file.read_bytes()), predictor(file)
        assert (found.size, found.boxes.tolist()) == (expected.size, expected.boxes.tolist()), file
    assert found.size == (80, 100)
    assert len(predictor([PHOTO.read_bytes(), bytearray(PHOTO.read_bytes())])) == 2
    Image.open(PHOTO).convert("RGB").save("drawing.eps")  # Pillow would run Ghostscript on it
    for bad in (
        b"",
        str(PHOTO).encode(),
        PHOTO.read_bytes()[:200],
        Path("drawing.eps").read_bytes(),
    ):
        with pytest.raises(UserError, match="bytes_0: not a readable image"):
            predictor(bad)


def test_damaged_bytes_give_a_prediction_or_a_message(photos):
    predictor, random = Predictor(LIGHT_ONNX), np.random.default_rng(0)
    refused = 0
    for file in photos * 12:
        damaged = np.frombuffer(file.read_bytes(), np.uint8).copy()
        damaged[random.integers(0, 200, 3)] = random.integers(0, 256, 3)
        try:
            if math.prod(read_header(Encoded("a", damaged.tobytes())).stored) < 10**6:
                predictor(damaged.tobytes())
        except UserError:
            refused += 1
    assert 10 < refused < 12 * len(photos)


def test_a_large_photos_masks_are_built_at_a_smaller_size(label_maps, monkeypatch):
    predictor, photo = Predictor(label_maps), Image.open(PHOTO).resize((640, 480))
    expected = predictor(photo).labels
    monkeypatch.setattr(postprocessing, "_MOST_SCORES", 4 * 320 * 240)
    run, shapes = onnx_model.OnnxFile.run, []
    monkeypatch.setattr(
        onnx_model.OnnxFile, "run", lambda f, x: shapes.append(x.shape) or run(f, x)
    )
    assert (predictor(photo).labels == expected).mean() > 0.9
    assert shapes == [(240, 320, 3)]


def test_cuda_is_asked_for_where_its_provider_is_installed(monkeypatch):
    with pytest.raises(UserError, match="pip install onnxruntime-gpu"):
        Predictor(LIGHT_ONNX, device="cuda")
    real, asked = onnxruntime.InferenceSession, []

    def session(model, options, providers):
        asked.append(providers[0])
        return real(model, options, ["CPUExecutionProvider"])  # as when its libraries are missing

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    for device in (None, "cpu"):
        Predictor(LIGHT_ONNX, device=device)
    with pytest.raises(UserError, match="could not start its CUDA provider"):
        Predictor(LIGHT_ONNX, device="cuda:1")
    cuda = [("CUDAExecutionProvider", {"device_id": number}) for number in (0, 1)]
    assert asked == [cuda[0], "CPUExecutionProvider", cuda[1]]
