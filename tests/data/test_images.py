import json
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from mmengine.registry import DefaultScope
from PIL import ExifTags, Image, ImageOps

from cmt_dense import UserError, check
from cmt_dense.data.files import MAX_COCO_BYTES
from cmt_dense.data.mm.objects import CocoDataset
from cmt_dense.media.images import read_image

GREY = np.arange(0, 240, 6, dtype=np.uint8)[None].repeat(24, 0)
RGB = np.dstack([GREY, GREY[:, ::-1], GREY // 2])


def save_turned(path, pixels, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(
        path, exif=exif, **({"quality": 98} if path.endswith("jpg") else {})
    )


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("RGBA", "a b.PNG"),
        ("CMYK", "żubr.JPG"),
        ("CMYK", "三.tif"),
        ("P", "p.png"),
        ("RGB", "w.bmp"),
    ],
)
def test_colour_modes(mode, name):
    Image.fromarray(RGB).convert(mode, palette=Image.Palette.ADAPTIVE).save(name)
    assert np.abs(read_image(Path(name)).astype(int) - RGB).mean() < 3


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_without_a_range_deep_images_are_scaled_by_the_depth_that_they_use(bits, name):
    for pixels, expected in ((GREY, np.dstack([GREY] * 3)), (RGB[..., ::-1], RGB)):
        cv2.imwrite(name, pixels.astype(np.uint16) << (bits - 8))
        assert np.array_equal(read_image(Path(name)), expected)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_exif_orientation_is_shown_as_pillow_shows_it(orientation, name):
    save_turned(name, RGB, orientation)
    with Image.open(name) as file:
        expected = np.array(ImageOps.exif_transpose(file))
    assert np.abs(read_image(Path(name)).astype(int) - expected).mean() < 2


@pytest.mark.parametrize(
    ("orientation", "size", "box", "said"),
    [
        (6, (40, 24), [2, 4, 10, 6], "read as stored"),
        (6, (24, 40), [14, 2, 6, 10], "read as displayed"),
        (3, (40, 24), [28, 14, 10, 6], "read as displayed"),
    ],
)
def test_boxes_land_on_the_objects_of_a_rotated_photo(orientation, size, box, said):
    pixels = np.zeros((24, 40, 3), np.uint8)
    pixels[4:10, 2:12] = 255
    Path("data").mkdir()
    save_turned("data/a.jpg", pixels, orientation)
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": size[0], "height": size[1]}],
        "categories": [{"id": 1, "name": "lamp"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": box}],
    }
    Path("data/a.json").write_text(json.dumps(document))
    with DefaultScope.overwrite_default_scope("mmdet"):
        (sample,) = CocoDataset(
            ann_file="data/a.json",
            data_prefix=dict(img="data"),
            metainfo=dict(classes=["lamp"]),
            pipeline=[dict(type="LoadImageFromFile")],
            test_mode=True,
        )
    rows, columns = np.nonzero(sample["img"][..., 0] > 128)
    bright = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert bright == sample["instances"][0]["bbox"]
    assert said in check(Path("data")).text()


def test_floating_point_pixels_need_a_range():
    cv2.imwrite("a.tif", GREY.astype(np.float32))
    with pytest.raises(UserError, match=r"a\.tif.*no intensity range"):
        read_image(Path("a.tif"))


def png_that_claims(width, height):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + chunk(b"IDAT", zlib.compress(bytes(99)))
        + chunk(b"IEND", b"")
    )


CAPPED = """
import re, resource, sys
from pathlib import Path
from cmt_dense import UserError
from cmt_dense.data.formats import coco
from cmt_dense.data.formats.base import Place
from cmt_dense.media.images import read_image
from cmt_dense.media.masks import read_mask

read_coco = lambda path: coco.FORMAT.read(Place(path, None, path.parent))
in_use = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**27,) * 2)
for read, name in zip([read_image, read_image, read_mask, read_coco, read_coco], sys.argv[1:]):
    try:
        read(Path(name))
    except UserError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_files_past_the_limits_are_refused_under_a_memory_cap():
    Path("over.png").write_bytes(png_that_claims(16385, 16384))
    Path("vast.png").write_bytes(png_that_claims(10**5, 10**5))
    for name, size in (("over.json", MAX_COCO_BYTES + 2**20), ("large.json", 2**30)):
        with Path(name).open("wb") as file:
            file.truncate(size)  # sparse
    names = ["over.png", "vast.png", "over.png", "over.json", "large.json"]
    lines = subprocess.check_output([sys.executable, "-c", CAPPED, *names], text=True).splitlines()
    assert [line.partition(":")[0] for line in lines] == names
    assert all("over the limit of 268,435,456 pixels" in line for line in lines[:3])
    assert "over the limit of 8,192 MiB" in lines[3]
    assert "too large for the memory" in lines[4]


def test_pillows_limit_is_raised_for_our_reading_alone(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    Image.new("RGB", (40, 30)).save("a.png")
    assert read_image(Path("a.png")).shape == (30, 40, 3)
    with pytest.raises(Image.DecompressionBombError):
        Image.open("a.png")


def test_importing_the_reader_leaves_pillows_limit_and_its_warning():
    script = """
import warnings
from PIL import Image
before = Image.MAX_IMAGE_PIXELS
import cmt_dense.data.checks.report
assert Image.MAX_IMAGE_PIXELS == before
assert Image.DecompressionBombWarning not in [each[2] for each in warnings.filters]
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
