"""What each labelling tool can draw, as its maker defines it."""

import json
from base64 import b64encode
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cmt_dense import UserError, check
from cmt_dense.data.discovery import OBJECTS
from cmt_dense.structures import Patch
from tests import label_sets
from tests.exports import write
from tests.label_sets import Shot, messages, photograph, polygon, read_back, shots, studio_task

SHOT, BOX, TURNED = Shot("a.png"), (40, 50, 80, 20), (70, 20, 20, 80)
ELL = np.array([[1, 0, 0], [1, 1, 1]], bool)  # which shows any mirroring or transposing


@pytest.fixture(autouse=True)
def _photo():
    photograph("data", [SHOT])


def objects(split="all"):
    return OBJECTS.find(Path("data"))[split].read().annotations


def bitmap(annotation):
    return Patch.from_coco(annotation["segmentation"], SHOT.size).bitmap


def as_png(pixels):
    Image.fromarray(pixels).save(packed := BytesIO(), "PNG")
    return b64encode(packed.getvalue()).decode()


def test_labelme():
    shapes = [
        dict(label="a", shape_type="rectangle", points=[[120, 70], [40, 50]]),
        dict(label="b", shape_type="circle", points=[[50, 50], [56, 58]]),
        dict(label="c", shape_type="mask", points=[[7, 9], [9, 10]], mask=as_png(ELL)),
        dict(label="d", points=polygon((0, 0, 5, 5)), group_id=1),
        dict(label="d", points=polygon((10, 10, 5, 5)), group_id=1),
        dict(label="e", shape_type="linestrip", points=[[0, 0], [5, 5], [9, 0]]),
    ]
    label_sets.labelme_file("data", SHOT, shapes)
    boxes = [("a", BOX), ("b", (40, 40, 20, 20)), ("c", (7, 9, 3, 2)), ("d", (0, 0, 15, 15))]
    assert read_back("data") == {"all": {"a.png": boxes}}
    assert [bitmap(objects()[n]).sum() for n in (0, 3)] == [1600, 50]
    assert np.array_equal(bitmap(objects()[2]), ELL)
    assert "shape 6: linestrip" in messages(check("data"))


def test_labelme_needs_no_image_beside_a_file_that_holds_it():
    pixels = np.array(Image.open("data/a.png"))
    Path("data/a.png").unlink()
    label_sets.labelme_file(
        "data", SHOT, [dict(label="a", points=polygon(BOX))], imageData=as_png(pixels)
    )
    report = check("data")
    assert (report.errors, report.splits["all"]) == ([], {"images": 1, "objects": 1})
    label_sets.labelme_file("data", SHOT, [dict(label="a", points=polygon(BOX))])
    assert "a.json: has no image of its name, nor is a.png there" in messages(check("data"), True)


def test_cvat_for_images():
    write(
        "data/annotations.xml",
        """<annotations><image name="a.png" subset="Train" width="160" height="120">
        <box label="a" xtl="40" ytl="50" xbr="120" ybr="70" rotation="90.00"/>
        <ellipse label="b" cx="80" cy="60" rx="40" ry="10" rotation="90"/>
        <polygon label="c" points="40.0,50.0;120.0,50.0;120.0,70.0"/>
        <mask label="d" rle="0, 1, 2, 3" left="7" top="9" width="3" height="2"/>
        <tag label="night"/></image></annotations>""",
    )
    boxes = [("a", TURNED), ("b", TURNED), ("c", BOX), ("d", (7, 9, 3, 2))]
    assert read_back("data") == {"train": {"a.png": boxes}}
    assert np.array_equal(bitmap(objects("train")[3]), ELL)


def test_cvat_for_video():
    photograph("data/images", shots(3, name="frame_00000{}.PNG"))
    box = '<box frame="{}" outside="{}" xtl="40" ytl="50" xbr="120" ybr="70"/>'
    track = f'<track label="car">{box.format(0, 0)}{box.format(1, 0)}{box.format(2, 1)}</track>'
    write("data/annotations.xml", f"<annotations>{track}</annotations>")
    assert list(read_back("data")["all"].values()) == [[("car", BOX)], [("car", BOX)], []]


def brush(mask):
    """Label Studio's bit stream, with each pixel's four bytes as one run."""
    bits = f"{mask.size * 4:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    bits += "".join(f"100{3:03b}{255 * int(value):08b}" for value in mask.ravel())
    return np.packbits(list(map(int, bits))).tolist()


def test_label_studio():
    mask = np.zeros((120, 160), bool)
    mask[9:11, 7:10] = ELL
    values = [
        # It turns about its first corner.
        ("rectanglelabels", dict(x=56.25, y=100 / 6, width=50, height=100 / 6, rotation=90)),
        ("ellipselabels", dict(x=50, y=50, radiusX=25, radiusY=100 / 12)),
        ("polygonlabels", dict(points=[[25, 50], [75, 50], [75, 75]])),
        ("brushlabels", dict(format="rle", rle=brush(mask))),
    ]
    task = studio_task(SHOT, [(kind, {**value, kind: ["a"]}) for kind, value in values])
    task["annotations"].append(dict(result=[], was_cancelled=True))
    photograph("data", [Shot("b.png")])
    write("data/project.json", json.dumps([task, dict(annotations=[], data=dict(image="b.png"))]))
    boxes = [TURNED, BOX, (40, 60, 80, 30), (7, 9, 3, 2)]
    assert read_back("data") == {"all": {"a.png": [("a", box) for box in boxes]}}
    assert np.array_equal(bitmap(objects()[3]), ELL)
    assert [each.path.name for each in check("data").unused] == ["b.png"]


def test_kitti_ignores_what_it_does_not_care_about_for_every_class():
    for folder in ("training/image_2", "training/image_3", "testing/image_2"):
        photograph(f"kitti/{folder}", [SHOT])
    labelled = SHOT._replace(objects=[("Car", BOX), ("Van", BOX), ("DontCare", TURNED)])
    label_sets.kitti(None, "kitti/training/label_2", [labelled], None)
    split = OBJECTS.find(Path("kitti"))["train"]
    assert split.files() == [Path("kitti/training/image_2/a.png").resolve()]
    found = [(each["category_id"], each["iscrowd"]) for each in split.read().annotations]
    assert found == [(1, 0), (2, 0), (1, 1), (2, 1)]
    assert check("kitti").splits == {"train": {"images": 1, "objects": 2}}


@pytest.mark.parametrize(
    "text",
    [
        "a.png,40,50,120,70,object",
        "\ufeffMay\r\n\r\nFile;X min;Y min;X max;Y max\r\na.png;40,0;50;120;70,00\r\n;;;;",
        'image_id,width,height,bbox\na,160,120,"[40.0, 50.0, 80.0, 20.0]"',
        "ImageID,LabelName,XMin,XMax,YMin,YMax\na,object,.25,.75,.416667,.583333",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\nobject,40,50,80,20,A.PNG",
        "path|x0|y0|x1|y1\nC:\\shots\\a.png|40|50|120|70",
    ],
)
def test_tables(text):
    Path("data/boxes.csv").write_bytes(text.encode())
    assert read_back("data") == {"all": {"a.png": [("object", BOX)]}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "file,x,y,w,h\na.png,.5,.5,.2,.2",
            "could start at the centre, as in YOLO, or at the corner",
        ),
        ("file;x;y;w;h\na.png;1,250;5;9;9", "could mark decimals or thousands"),
        ("file,x,y,w,h\na.png,4,5,5,9,9", "line 2 has more cells"),
        ("file,x,y,w,h\na.png,4,five,9,9", "line 2 has the value 'five'"),
        ("file,x,y,w,h\ngone.png,4,5,9,9", "line 2 lists gone.png"),
    ],
)
def test_a_table_that_is_ambiguous_or_wrong_is_named(text, message):
    write("data/boxes.csv", text)
    assert message in messages(check("data"), True)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("via.json", '{"a.png1": {"regions": [{"shape_attributes": {}}]}}', "VIA"),
        ("a.png.json", '{"objects": [{"classTitle": "cat"}]}', "Supervisely"),
        ("x.json", '[{"image": "a.png", "annotations": [{"coordinates": {}}]}]', "CreateML"),
        ("x.json", '[{"image": "a.png", "annotation_id": 1}]', "JSON-MIN"),
        ("train.tfrecord", "", "TFRecord"),
        ("boxes.xlsx", "", "Save it as CSV"),
    ],
)
def test_a_format_that_is_not_read_is_named(name, text, said):
    write(f"data/{name}", text)
    with pytest.raises(UserError, match=f"{name} is in a format that .* does not read: .*{said}"):
        check("data")
