"""Images and video as instruments save them."""

from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from cmt_dense import UserError
from cmt_dense.data.checks.scans import measure_pixels, pixel_problems
from cmt_dense.media.images import read_header, read_image, read_pages
from cmt_dense.media.pixels import PLAIN, PixelRule
from cmt_dense.media.video import Moment, VideoWriter, read_frames

CUBE = np.random.default_rng(0).integers(0, 4000, (24, 40, 5)).astype(np.uint16)
FIRST = np.moveaxis(CUBE, 2, 0)


def scene(background, box, dtype):
    pixels = np.full((24, 40, np.size(box)), background, dtype)
    pixels[4:10, 2:12] = box
    return pixels


def save(name, pixels, **options):
    options = options or dict(photometric="minisblack", planarconfig="contig")
    tifffile.imwrite(name, pixels.squeeze(), **options)
    return Path(name)


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (CUBE, dict(photometric="minisblack", planarconfig="contig", compression="lzw")),
        (CUBE, dict(planarconfig="contig", tile=(16, 16), bigtiff=True, byteorder=">")),
        (FIRST, dict(photometric="minisblack", planarconfig="separate")),
        (FIRST, dict(imagej=True, metadata={"axes": "CYX"})),
        (FIRST, dict(ome=True, metadata={"axes": "CYX"})),
        (CUBE, dict(compression=None)),
    ],
    ids=["gdal", "tiled", "planar", "imagej", "ome", "no-hint"],
)
def test_bands_however_they_are_laid_out(pixels, options):
    (page,) = read_pages(path := save("a.tif", pixels, **options))
    assert np.array_equal(page, CUBE)
    assert read_header(path)[:4] == ((40, 24), None, 5, True)


def test_pages_are_images_unless_they_are_asked_for_as_bands():
    path = save("a.tif", FIRST, photometric="minisblack")
    assert np.array_equal(np.stack(list(read_pages(path)))[..., 0], FIRST)
    (problem,) = pixel_problems(measure_pixels([path]), [path])
    assert "pass --bands 1 2 3 4 5" in problem.message
    assert read_image(path, None, measure_pixels([path], [5, 1])).shape == (24, 40, 2)
    save("b.tif", np.stack([FIRST, FIRST // 2]), imagej=True, metadata={"axes": "TCYX"})
    assert np.array_equal(list(read_pages(Path("b.tif"))), [CUBE, CUBE // 2])


def test_a_fourth_band_that_is_tagged_alpha_darkens_nothing():
    path = save("a.tif", scene(20, (230, 200, 60, 60), np.uint8), photometric="rgb")
    assert read_image(path)[5, 5].tolist() == [230, 200, 60]
    assert read_image(path, None, measure_pixels([path]))[5, 5].tolist() == [230, 200, 60, 60]
    opaque = save("b.tif", scene((9, 9, 9, 255), (230, 200, 60, 0), np.uint8), photometric="rgb")
    assert measure_pixels([opaque]) == PLAIN


def test_a_pngs_alpha_is_a_band_only_on_request():
    Image.fromarray(scene(20, (230, 200, 60, 60), np.uint8)).save(path := Path("a.png"))
    (problem,) = pixel_problems(measure_pixels([path]), [path])
    assert "pass --bands 1 2 3 4" in problem.message
    assert read_image(path, None, measure_pixels([path], [4, 1]))[5, 5].tolist() == [60, 230]


def test_one_hot_pixel_changes_no_other():
    files = [Path("a.png"), Path("b.png")]
    for file, hot in zip(files, (320, 60000), strict=True):
        pixels = cv2.resize(
            scene(320, 3680, np.uint16), (160, 120), interpolation=cv2.INTER_NEAREST
        )
        pixels[0, 0] = hot
        cv2.imwrite(str(file), pixels)
    rule = measure_pixels(files)
    assert rule.ranges == ((320, 3680),)
    assert [read_image(file, None, rule)[25, 20, 0] for file in files] == [255, 255]


@pytest.mark.parametrize(
    ("low", "high", "gap", "dtype"),
    [
        (29540, 29960, 29540, np.uint16),
        (-40, 900, -9999, np.int16),
        (0.01, 0.02, np.nan, np.float32),
    ],
)
def test_the_range_of_the_data_is_used(low, high, gap, dtype):
    pixels = scene(low, high, dtype)
    pixels[12:16], pixels[20:] = low + (high - low) * 0.2, gap
    rule = measure_pixels([path := save("a.tif", pixels)])
    image = read_image(path, None, PixelRule.from_config(rule.to_config()))
    assert image[[0, 5, 13, 21], 5].tolist() == [[level] * 3 for level in (0, 255, 51, 0)]
    assert np.array_equal(rule.apply(rule.restored(image), path), image)


def test_a_band_of_other_units_gets_its_own_range():
    path = save("a.tif", scene((0, 0, -1), (3000, 1500, 1), np.float32))
    assert measure_pixels([path]).ranges == ((-1, 3000), (-1, 3000), (-1, 1))


def test_bands_that_do_not_fit_are_named():
    five, four = save("a.tif", CUBE), save("b.tif", CUBE[..., :4])
    (problem,) = pixel_problems(measure_pixels([five]), [five, four])
    assert (problem.fatal, problem.message) == (
        True,
        "b.tif: has 4 bands, and the model takes images of 5",
    )
    with pytest.raises(UserError, match=r"a\.tif has 5"):
        measure_pixels([five], [6])
    with pytest.raises(UserError, match=r"has 20 bands\. Pick up to 16 with --bands"):
        measure_pixels([save("c.tif", np.tile(CUBE, 4))])


@pytest.mark.parametrize("name", ["a.HEIC", "a.avif"])
def test_a_phones_photo_is_upright(name):
    (exif := Image.Exif())[0x0112] = 6
    pixels = np.kron(scene(20, (230, 200, 60), np.uint8), np.ones((4, 4, 1), np.uint8))
    Image.fromarray(pixels).save(name, exif=exif.tobytes(), quality=95)
    assert read_header(Path(name)).displayed == (96, 160)
    assert abs(read_image(Path(name)) - np.rot90(pixels, -1).astype(int)).mean() < 3


def test_a_video_keeps_its_colours_and_its_uneven_timing():
    moments = [Moment(0, 0.04), Moment(0.04, 0.46), Moment(0.5, 0.25)]
    writer = VideoWriter(path := Path("a b:c.mp4").absolute())
    for moment in moments:
        writer.write(Image.new("RGB", (63, 48), (230, 200, 60)), moment)
    writer.close()
    images, times = zip(*read_frames(path), strict=True)
    np.testing.assert_allclose([each.start for each in times], [0, 0.04, 0.5], atol=1e-3)
    np.testing.assert_allclose(images[1][9, 9], (230, 200, 60), atol=3)
    with av.open(f"file:{path}") as file:
        assert (file.streams.video[0].codec.name, file.duration) == ("vp9", 750_000)


def test_a_trimmed_video_is_whole_and_a_truncated_one_is_not():
    with av.open("a.mp4", "w", options={"movflags": "faststart"}) as file:
        stream = file.add_stream("mpeg4", 10, width=64, height=48, time_base=Fraction(1, 10))
        stream.gop_size = 100
        for number in range(50):
            noise = np.random.default_rng(number).integers(0, 256, (48, 64, 3), np.uint8)
            frame = av.VideoFrame.from_ndarray(noise, "rgb24")
            frame.pts = number - 30  # as a phone trims: the first frames stay, and are not shown
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    assert len(list(read_frames(Path("a.mp4")))) == 20
    Path("b.mp4").write_bytes((whole := Path("a.mp4").read_bytes())[: len(whole) * 4 // 5])
    with pytest.raises(UserError, match=r"b\.mp4: .*damaged"):
        list(read_frames(Path("b.mp4")))


@pytest.mark.parametrize(
    ("spoiled", "patch", "value"),
    [(1, np.s_[:3, :3], 52_000), (12, np.s_[:3, :3], 65_535), (12, np.s_[:, 30:], 0)],
)
def test_a_glare_or_a_border_leaves_the_objects_visible(spoiled, patch, value):
    random = np.random.default_rng(0)
    files = []
    for number in range(12):
        pixels = scene(30_000, 30_060, np.uint16) + random.integers(0, 12, (24, 40, 1), np.uint16)
        pixels[patch] = value if number < spoiled else pixels[patch]
        files.append(save(f"{number}.tif", pixels))
    image = read_image(files[-1], None, measure_pixels(files))
    assert int(image[6, 6, 0]) - int(image[15, 15, 0]) > 50
