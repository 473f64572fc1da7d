"""A file is read right, or the message names both readings."""

import json
from base64 import b64encode
from io import BytesIO
from pathlib import Path
from xml.etree import ElementTree

import av
import numpy as np
import pytest
import yaml
from PIL import Image

from cmt_dense import UserError, check, convert
from cmt_dense.data.discovery import MASKS, OBJECTS
from cmt_dense.data.writers import outline
from cmt_dense.media.video import read_frame, read_frames
from cmt_dense.structures import Patch
from tests import label_sets
from tests.exports import write
from tests.label_sets import (
    Shot,
    messages,
    photograph,
    polygon,
    read_back,
    shots,
    studio_task,
    write_set,
)

BOX = (40, 50, 80, 20)


def annotations():
    return OBJECTS.find(Path("data"))["all"].read().annotations


@pytest.mark.parametrize(
    ("contributor", "box", "size"),
    [
        ("Label Studio", (4, 8, 16, 32), (48, 64)),
        ("other", (4, 8, 16, 52), (48, 64)),  # fits only the turned photo
        ("other", (4, 8, 16, 32), (64, 48)),
    ],
)
def test_a_turned_photo_whose_labels_give_the_stored_size(contributor, box, size):
    write_set("data", [Shot("a.jpg", (64, 48), (("cat", box),))])
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (64, 48)).save("data/a.jpg", exif=exif)
    file = next(Path("data").rglob("*.json"))
    write(file, json.dumps(json.loads(file.read_text()) | {"info": {"contributor": contributor}}))
    (image,) = OBJECTS.find(Path("data"))["all"].read().images
    assert (image["width"], image["height"]) == size
    assert annotations()[0]["bbox"] == list(box)


@pytest.mark.parametrize("ending", ["0.87 {}", "{}"])
def test_a_trackers_lines_are_boxes(ending):
    photograph("data", shots(3))
    for n in range(3):
        write(f"data/s{n}.txt", f"0 0.5 0.5 0.5 0.166667 {ending.format(n + 1)}\n")
    assert list(read_back("data")["all"].values()) == [[("0", BOX)]] * 3
    assert "lost `track` (3)" in repr(convert("data", to="coco", out="out"))


def test_a_track_id_of_one_could_be_a_corner():
    photograph("data", shots(1))
    write("data/s0.txt", "0 0.5 0.5 0.5 0.166667 0.87 1\n")
    with pytest.raises(UserError, match=r"track id, or a triangle.*yolo-boxes.*yolo-polygons"):
        read_back("data")
    assert read_back("data", format="yolo-boxes")["all"]["s0.png"] == [("0", BOX)]


def test_previews_are_not_the_images():
    for folder in ("AnnotationsVisualization", "JPEGImages"):
        photograph(f"data/{folder}", shots(2))
    label_sets.voc(None, "data/Annotations", shots(2), None)
    assert {f.parent.name for f in OBJECTS.find(Path("data"))["all"].files()} == {"JPEGImages"}


def test_names_without_a_suffix():
    photograph("data/deep/frames", shots(2, name="f.{}.PNG"))
    label_sets.cvat(None, "data/annotations", shots(2, name="f.{}"), ["thing"])
    assert read_back("data") == {"all": {f"f.{n}.PNG": [("thing", BOX)] for n in (0, 1)}}


def test_a_cvat_project_of_videos_of_two_sizes():
    sizes = {"Train": (160, 120), "Validation": (200, 100)}
    text = "<annotations><meta><project><tasks>"
    for subset, size in sizes.items():
        photograph(f"data/images/{subset}", shots(2, name="frame_00000{}.jpg", size=size))
        text += "<task><original_size><width>{}</width><height>{}</height>".format(*size)
        text += "</original_size></task>"
    text += "</tasks></project></meta>"
    for subset in sizes:
        text += f'<track label="car" subset="{subset}">'
        text += '<box frame="1" xtl="40" ytl="50" xbr="120" ybr="70"/></track>'
    write("data/annotations.xml", text + "</annotations>")
    frames = {"frame_000000.jpg": [], "frame_000001.jpg": [("car", BOX)]}
    assert read_back("data") == {"train": frames, "val": frames}
    assert check("data").errors == []


def test_a_higher_layer_covers_a_lower_one():
    photograph("data", shots(1))
    shapes = '<polygon label="car" points="10,10;30,10;30,30;10,30" z_order="0"/>'
    shapes += '<polygon label="truck" points="20,5;60,5;60,45;20,45" z_order="1"/>'
    shapes += '<polygon label="car" points=""/>'
    write("data/a.xml", f'<annotations><image name="s0.png">{shapes}</image></annotations>')
    (pair,) = MASKS.find(Path("data"))["all"].read()
    assert np.bincount(pair.mask.numbers().ravel())[1:].tolist() == [200, 1600]


def test_open_images():
    photograph("data/images", shots(1))
    rows = ["ImageID,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf"]
    rows += ["s0,/m/01,1,0.1,0.3,0.1,0.4,0", "s0,/m/01,1,0.4,0.9,0.1,0.9,1"]
    write("data/boxes.csv", "\n".join(rows))
    write("data/oidv7-class-descriptions-boxable.csv", "/m/01,Apple\n")
    assert [each["iscrowd"] for each in annotations()] == [0, 1]
    assert (check("data").classes, check("data").unused) == (["Apple"], [])


@pytest.mark.parametrize(
    ("heading", "written", "box"),
    [
        ("bbox", "100,80,150,110", (100, 80, 50, 30)),
        ("bbox", "100,80,50,30", (100, 80, 50, 30)),
        ("bbox_xyxy", "10,10,30,20", (10, 10, 20, 10)),
        ("bbox_xywh", "10,10,30,20", (10, 10, 30, 20)),
        ("bbox", "10,10,30,20", None),
    ],
)
def test_one_column_for_a_box(heading, written, box):
    photograph("data", shots(1))
    write("data/labels.csv", f'image,label,{heading}\ns0.png,cat,"[{written}]"\n')
    if box:
        assert read_back("data")["all"]["s0.png"] == [("cat", box)]
    else:
        assert "right and bottom, or x, y, width and height" in messages(check("data"), fatal=True)


def test_label_studios_other_regions():
    photograph("data", [shot := Shot("a.png")])
    painted = np.zeros((120, 160, 4), np.uint8)
    painted[50:70, 40:120, 3] = 255
    Image.fromarray(painted).save(packed := BytesIO(), "PNG")
    url = f"data:image/png;base64,{b64encode(packed.getvalue()).decode()}"
    corners = np.divide(polygon(BOX), shot.size) * 100
    vertices = [
        dict(id=f"p{n}", x=corners[n, 0], y=corners[n, 1], prevPointId=f"p{n - 1}" if n else None)
        for n in (0, 1, 3, 2)
    ]
    values = [
        ("bitmasklabels", dict(imageDataURL=url, bitmasklabels=["a"])),
        ("vectorlabels", dict(vertices=vertices, closed=True, vectorlabels=["b"])),
        ("vectorlabels", dict(vertices=vertices, closed=False, vectorlabels=["b"])),
        ("polygonlabels", dict(points=[], polygonlabels=["b"])),
        ("rectangle", dict(x=0, y=0, width=10, height=10)),
    ]
    write("data/export.json", json.dumps([studio_task(shot, values)]))
    objects = [each for each in annotations() if not each["iscrowd"]]
    assert [round(each["area"]) for each in objects] == [1600, 1600]
    said = messages(check("data"), fatal=False)
    assert all(f"region {n} of" in said for n in (3, 4, 5))


def test_dota_beside_a_data_yaml():
    for split in ("train", "valid"):
        photograph(f"data/{split}/images", shots(2))
        write(f"data/{split}/labelTxt/s0.txt", "gsd:0.1\n40 50 120 50 120 70 40 70 small ship 0\n")
        write(f"data/{split}/labelTxt/s1.txt", "")
    write("data/data.yaml", "train: train/images\nval: valid/images\nnames: [small ship]")
    images = {"s0.png": [("small ship", BOX)], "s1.png": []}
    assert read_back("data") == {"train": images, "val": images}


@pytest.mark.parametrize("form", ["labelme", "tensorflow_csv", "voc"])
def test_case_makes_no_new_class_unless_of_a_letter(form):
    names = ["cat", "cat", "Cat", "a", "A", "key_b", "key_B"]
    listed = [Shot(f"{n}.png", objects=((name, BOX),)) for n, name in enumerate(names)]
    assert check(write_set("data", listed, form)).classes == ["A", "a", "cat", "key_B", "key_b"]


def test_a_null_label_is_an_error_with_its_place():
    photograph("data", shots(1))
    label_sets.labelme_file("data", shots(1)[0], [dict(label=None, points=polygon(BOX))])
    assert "s0.json: shape 1 has no class" in messages(check("data"), fatal=True)


@pytest.mark.parametrize("form", ["coco", "voc", "yolo"])
@pytest.mark.parametrize(
    ("other", "splits"), [("north", {"all"}), ("blood_train", {"train", "test"})]
)
def test_a_word_names_a_split_only_beside_another(form, other, splits):
    write_set("data", {"blood_test": shots(2), other: shots(2, 2)}, form)
    assert read_back("data").keys() == splits


def test_a_second_format_that_labels_more_images():
    write_set("data", shots(20), "labelme")
    label_sets.coco(None, "data/some", shots(3), ["thing"])
    with pytest.raises(UserError, match=r"3 images, as COCO.*17 more.*--format labelme"):
        read_back("data")
    assert len(read_back("data", format="labelme")["all"]) == 20


def test_training_images_named_again_as_val_are_no_val_split():
    write_set("data", {"train": shots(10)}, "yolo", "by_kind")
    write("data/data.yaml", "train: images/train\nval: images/train\nnames: [thing]")
    assert [each["images"] for each in check("data").splits.values()] == [8, 2]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_video_is_read_as_displayed(degrees, is_mirrored):
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:8, :16] = 255
    with av.open("a.mp4", "w") as file:
        stream = file.add_stream("mpeg4", 10, width=48, height=32)
        stream.set_display_rotation(degrees, hflip=is_mirrored)
        for frame in (av.VideoFrame.from_ndarray(stored, "rgb24"), None):
            file.mux(stream.encode(frame))
    shown = np.rot90(stored, degrees // 90)[:, :: -1 if is_mirrored else 1]
    for frame in (next(read_frames(Path("a.mp4")))[0], read_frame(Path("a.mp4"), 0)):
        assert ((frame > 127) == (shown > 127)).all()


def test_what_convert_writes_has_the_layout_that_other_programs_read():
    write_set("data", shots(5), polygons=True)
    assert "Nothing was lost" in repr(convert("data", to="coco", out="coco"))
    assert Path("coco/annotations/instances_val.json").is_file()
    assert len(list(Path("coco/images/train").iterdir())) == 4
    convert("data", to="yolo", out="yolo")
    assert yaml.safe_load(Path("yolo/data.yaml").read_text()).keys() == {"train", "val", "names"}


def test_odd_names_survive_voc():
    write_set("data", shots(5, name="x{}.jpg.png", objects=(("bell\x07", BOX),)))
    assert "control characters" in repr(convert("data", to="voc", out="voc"))
    assert sum(map(len, read_back("voc").values())) == 5
    assert ElementTree.parse("voc/Annotations/x0.jpg.xml").findtext("object/name") == "bell_"


def test_one_polygon_holds_a_mask_of_many_holes():
    mask = np.ones((205, 205), bool)
    mask[2:-2:4, 2:-2:4] = False
    points = outline(Patch.of(mask).to_coco((205, 205)), (205, 205))
    assert (Patch.from_coco([points.ravel().tolist()], (205, 205)).bitmap == mask).all()
