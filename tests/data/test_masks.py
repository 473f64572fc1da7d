"""From a folder of images and masks, and the flags, to the labels that a model trains on."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from mmengine.registry import DefaultScope
from mmseg.registry import DATASETS
from PIL import Image

from cmt_dense import UserError
from tests.helpers import configured

FIRST = Path("data/masks/val/0001.png")


@pytest.fixture
def truth(masks):
    """The first validation mask of a copy of the data, in ./data."""
    shutil.copytree(masks, "data")
    return np.array(Image.open(FIRST))


def rewrite(change):
    for path in Path("data/masks").rglob("*.png"):
        change(np.array(Image.open(path))).save(path)


def read(config="transposed_cmt_s_ade20k", **flags):
    """The classes, and the first validation mask as the model gets it."""
    cfg = configured(config, data=Path("data"), **flags).cfg
    with DefaultScope.overwrite_default_scope("mmseg"):
        dataset = DATASETS.build(cfg.val_dataloader.dataset)
    classes = dataset.metainfo["classes"]
    assert cfg.model.decode_head.num_classes == cfg.model.auxiliary_head.num_classes == len(classes)
    return list(classes), dataset[0]["data_samples"].gt_sem_seg.data[0].numpy()


def with_palette(labels):
    image = Image.fromarray(labels)
    image.putpalette([250, 0, 0, 0, 90, 0, 0, 0, 9, 77, 77, 0])
    return image


@pytest.mark.parametrize(
    "saved_as",
    [
        Image.fromarray,
        with_palette,
        lambda labels: Image.fromarray(labels).convert("RGB"),
        lambda labels: Image.fromarray(labels).convert("LA"),
        lambda labels: Image.fromarray(labels.astype(np.uint16)),
        lambda labels: Image.fromarray(labels.astype(np.uint16) * 256),
        lambda labels: Image.fromarray(labels * 60),
    ],
    ids=["grey", "palette", "grey-as-rgb", "alpha", "16-bit", "16-bit-wide", "spread"],
)
def test_masks_give_the_same_labels_however_saved_and_zero_is_a_class(saved_as, truth):
    rewrite(saved_as)
    classes, labels = read()
    assert len(classes) == 4
    assert np.array_equal(labels, truth)


@pytest.mark.parametrize("mode", ["L", "1"])
def test_black_and_white_masks_are_two_classes(mode, truth):
    rewrite(lambda labels: Image.fromarray(labels > 0).convert(mode))
    classes, labels = read(classes=["wall", "crack"])
    assert classes == ["wall", "crack"]
    assert np.array_equal(labels, truth > 0)
    assert np.array_equal(read()[1], truth > 0)


def test_ignoring_white_in_black_and_white_masks_is_refused(truth):
    rewrite(lambda labels: Image.fromarray(labels > 0).convert("L"))
    with pytest.raises(UserError, match="only 0 and 255"):
        read(ignore_index=255)


@pytest.mark.parametrize(
    ("ignored", "expected"), [(0, [255, 0, 1, 2]), (2, [0, 1, 255, 2]), (3, [0, 1, 2, 255])]
)
def test_names_skip_the_ignored_label(ignored, expected, truth):
    classes, labels = read(classes=["a", "b", "c"], ignore_index=ignored)
    assert classes == ["a", "b", "c"]
    assert np.array_equal(labels, np.array(expected)[truth])


@pytest.mark.parametrize(
    "words", [["names.txt"], ["a,traffic light,三,d"], ["a,", "traffic light", "三", "d"]]
)
def test_ways_to_give_names(words, truth):
    Path("names.txt").write_bytes("\ufeffa\r\ntraffic light \r\n三\r\nd\r\n\r\n".encode())
    assert read(classes=words)[0] == ["a", "traffic light", "三", "d"]


@pytest.mark.parametrize(
    ("flags", "reading"),
    [
        ({}, "4 classes: 0 to 3, which --classes can name. Label 0 is a class. Ignored: 255"),
        (
            {"classes": ["a", "b", "c"], "ignore_index": 0},
            "3 classes: 1 is 'a', 2 is 'b', 3 is 'c'. Label 0 is not a class. Ignored: 0",
        ),
    ],
)
def test_the_log_says_how_the_masks_are_read(flags, reading, truth, monkeypatch):
    lines = []
    monkeypatch.setattr("cmt_dense.data.mm.masks.print_log", lambda text, _: lines.append(text))
    read(**flags)
    assert reading in lines[0]


def test_a_count_leaves_room_for_classes_that_no_mask_holds(truth):
    assert read(classes=["6"])[0] == list("012345")


def test_split_first_layout_with_mask_endings_and_hidden_files(truth):
    Path("data").rename("old")
    for split, name in (("train", "train"), ("val", "valid")):
        shutil.copytree(f"old/images/{split}", f"data/{name}/images")
        for mask in shutil.copytree(
            Path("old/masks", split), Path("data", name, "masks")
        ).iterdir():
            if not mask.stem.endswith("_mask"):
                mask.rename(mask.with_name(f"{mask.stem}_mask.PNG"))
    Path("data/valid/images/._0001.png").write_bytes(b"resource fork")
    assert np.array_equal(read()[1], truth)


def test_ade20k_shifts_its_labels_down_by_one(truth):
    for path in list(Path("data").rglob("*.png")):
        path.rename(path.with_name(f"ADE_{path.parent.name}_0000{path.name}"))
    classes, labels = read()
    assert (len(classes), classes[0]) == (150, "wall")
    assert np.array_equal(labels, np.array([255, 0, 1, 2])[truth])


def test_cityscapes_needs_no_conversion(truth):
    rewrite(lambda labels: Image.fromarray(np.array([1, 7, 26, 33], np.uint8)[labels]))
    for old, new, ending in (("images", "leftImg8bit", ""), ("masks", "gtFine", "_labelIds")):
        for path in list(Path("data", old).rglob("*.png")):
            city = Path("data", new, path.parent.name, "ulm")
            city.mkdir(parents=True, exist_ok=True)
            path.rename(city / f"ulm_{path.stem}_{new}{ending}.png")
        shutil.rmtree(Path("data", old))
    classes, labels = read()
    assert [classes[n] for n in (0, 13, 18)] == ["road", "car", "bicycle"]
    assert np.array_equal(labels, np.array([255, 0, 13, 18])[truth])


def as_jpeg():
    Image.open(FIRST).save(FIRST.with_suffix(".jpg"))
    FIRST.unlink()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (FIRST.unlink, r"images/val/0001.png: has no mask"),
        (lambda: Image.new("L", (64, 63)).save(FIRST), "0001.png: is 64 wide and 63 high"),
        (lambda: Image.new("L", (64, 64), 9).save(FIRST), "0001.png: holds 9, outside the 4"),
        (lambda: Image.new("RGB", (64, 64), "red").save(FIRST), "0001.png: holds colours"),
        (lambda: FIRST.write_bytes(FIRST.read_bytes()[:60]), "0001.png: not a readable mask"),
        (as_jpeg, "0001.jpg: a JPEG"),
        (lambda: shutil.rmtree("data/masks/train"), "found no train split"),
    ],
)
def test_a_fault_is_named_before_training(spoil, message, truth):
    spoil()
    with pytest.raises(UserError, match=message):
        configured("transposed_cmt_ti_small", data=Path("data"), classes=["4"])


@pytest.mark.parametrize(
    ("words", "message"),
    [(["a", "b", "a"], "'a' twice"), (["1"], "needs 2 to 255"), (["crack"], "background included")],
)
def test_bad_classes(words, message, truth):
    with pytest.raises(UserError, match=message):
        read(classes=words)


COLOURS = np.array([[250, 0, 0], [0, 0, 0], [128, 128, 128], [0, 90, 9]], np.uint8)
NAMES = ["sky", "traffic light", "route 66", "三"]
TABLES = {
    "labelmap.txt": ("# label:color_rgb:parts:actions\n", "{}:{},{},{}::\n"),
    "class_dict.csv": ("\ufeffname,r,g,b\r\n", "{}, {}, {}, {}\r\n"),
    "mine.csv": ('"Blue";"Green";"Red";"Class";"Remarks"\n', '"{3}.0";"{2}";"{1}";"{0}";"a, b"\n'),
    "label_colors.txt": ("", "{1} {2} {3}\t{0}\n"),
    "mine.txt": ("", "{} #{:02x}{:02X}{:02x}\n"),
}


def write_table(name):
    heading, row = TABLES[name]
    rows = (row.format(each, *colour) for each, colour in zip(NAMES, COLOURS, strict=True))
    Path("data", name).write_bytes((heading + "".join(rows)).encode())


def in_colour(labels):
    return Image.fromarray(COLOURS[labels])


def with_own_palette(labels):
    """As a PNG optimiser saves it: only the colours in use, in an order of its own."""
    used, indices = np.unique(labels, return_inverse=True)
    image = Image.fromarray(indices.reshape(labels.shape).astype(np.uint8))
    image.putpalette(COLOURS[used].ravel().tolist())
    return image


@pytest.mark.parametrize(
    ("table", "saved_as"),
    [
        *((table, in_colour) for table in TABLES),
        ("labelmap.txt", with_own_palette),
        ("labelmap.txt", Image.fromarray),
    ],
)
def test_a_colour_table_gives_the_labels_of_plain_indices(table, saved_as, truth):
    rewrite(saved_as)
    write_table(table)
    classes, labels = read(classes=[f"data/{table}"] if table.startswith("mine") else None)
    assert classes == NAMES
    assert np.array_equal(labels, truth)


def test_a_row_of_the_table_can_be_ignored_and_a_stray_colour_is_named(truth):
    rewrite(in_colour)
    write_table("labelmap.txt")
    classes, labels = read(ignore_index=0)
    assert classes == NAMES[1:]
    assert np.array_equal(labels, np.array([255, 0, 1, 2])[truth])
    Image.new("RGB", (64, 64), "#fa0001").save(FIRST)
    with pytest.raises(UserError, match=r"0001\.png: holds #fa0001, outside the 4 classes"):
        read()


def test_without_a_table_each_colour_is_a_class_and_shifting_palettes_are_refused(truth, masks):
    rewrite(in_colour)
    classes, labels = read()
    assert np.array_equal(
        np.array(classes)[labels], np.array([f"#{c.tobytes().hex()}" for c in COLOURS])[truth]
    )
    shutil.copytree(masks, "data", dirs_exist_ok=True)
    rewrite(with_own_palette)
    with pytest.raises(UserError, match="the indices are not labels"):
        read()


def test_roboflows_masks_lie_beside_their_images(truth):
    Path("data").rename("old")
    for split, name in (("train", "train"), ("val", "valid")):
        folder = shutil.copytree(Path("old/images", split), Path("data", name))
        for mask in Path("old/masks", split).iterdir():
            shutil.copy(mask, folder / f"{mask.stem}_mask.png")
        (folder / "_classes.csv").write_text("Pixel Value, Class\n0, background\n1, a\n2, b\n3, c")
    classes, labels = read()
    assert classes == ["background", "a", "b", "c"]
    assert np.array_equal(labels, truth)


@pytest.mark.parametrize("folders", [("images", "masks"), ("JPEGImages", "SegmentationClass")])
def test_masks_without_a_split_get_one(folders, masks):
    for old, new in zip(("images", "masks"), folders, strict=True):
        shutil.copytree(masks / old / "train", Path("data", new))
    cfg = configured("transposed_cmt_ti_small", data=Path("data")).cfg
    with DefaultScope.overwrite_default_scope("mmseg"):
        both = [DATASETS.build(cfg[f"{phase}_dataloader"].dataset) for phase in ("train", "val")]
    train, val = ({data.get_data_info(n)["img_path"] for n in range(len(data))} for data in both)
    assert (len(train), len(val), len(train | val)) == (6, 2, 8)
