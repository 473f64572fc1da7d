"""An augmentation never changes what a label means."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from cmt_dense import UserError, evaluate, train
from cmt_dense.data.invariance import AUGMENTATIONS, FLIPS, unsafe_augmentations
from cmt_dense.media.pixels import PLAIN
from cmt_dense.structures import Sample, Segmentation
from cmt_dense.tasks.augmentation import augmentations_in, leave_out
from cmt_dense.tasks.setup import load_config, load_setup
from tests import label_sets
from tests.helpers import tiny_config

SIDE = 96


def letter(text, size=30, x=(5, 60), ink=None, may_mirror=False):
    def draw(picture, random):
        glyph = Image.new("L", (60, 70))
        font = ImageFont.load_default(size * random.uniform(0.93, 1.07))
        ImageDraw.Draw(glyph).text((5, 5), text, 255, font, stroke_width=1)
        glyph = glyph.rotate(random.uniform(-8, 8), Image.Resampling.BILINEAR)
        glyph = glyph.crop(glyph.getbbox())
        if may_mirror and random.random() < 0.5:
            glyph = glyph.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        corner = int(random.integers(*x)), int(random.integers(5, 55))
        picture.paste(ink or tuple(random.integers(150, 256, 3).tolist()), corner, glyph)
        return [*corner, *glyph.size]

    return draw


def drawn(kinds, task="objects", count=24):
    random = np.random.default_rng(0)
    for number in range(count * len(kinds)):
        clutter = random.integers(0, 70, (5, 5, 3), np.uint8)
        picture = Image.fromarray(clutter).resize((SIDE, SIDE))
        label = number % len(kinds)
        box = kinds[label](picture, random)
        picture.save(file := Path(f"{number:03}.png"))
        mask = np.where(np.array(picture).max(axis=2) > 110, label, 255).astype(np.uint8)
        yield Sample(
            file,
            (SIDE, SIDE),
            **{
                "objects": dict(objects=[dict(category_id=label, bbox=box, iscrowd=0)].copy),
                "masks": dict(mask=lambda mask=mask: Segmentation("xyz", mask)),
                "classes": dict(label=label),
            }[task],
        )


def unsafe(kinds, task="objects", names="xyz", **options):
    samples = list(drawn(kinds, task, **options))
    return unsafe_augmentations(samples, names[: len(kinds)], PLAIN, AUGMENTATIONS)


@pytest.mark.parametrize("task", ["objects", "masks", "classes"])
def test_mirror_images_are_found_by_their_looks(task):
    found = unsafe([letter("b"), letter("d"), letter("o")], task)
    assert found["horizontal"] == "they would make x look like y"
    assert "scale" not in found


@pytest.mark.parametrize("task", ["objects", "masks", "classes"])
def test_things_that_face_both_ways_keep_their_flips(task):
    found = unsafe([letter(text, may_mirror=True) for text in "bek"], task)
    assert found.keys() <= {"vertical", "diagonal"}


@pytest.mark.parametrize(
    ("kinds", "lost", "kept"),
    [
        ([letter("b"), letter("p")], {"vertical"}, {"colour"}),
        ([letter("F")], {"horizontal"}, {"scale"}),
        ([letter("o", x=(2, 25)), letter("o", x=(50, 75))], {"horizontal", "position"}, {"colour"}),
        ([letter("I", 30), letter("o", 30)], set(), {"horizontal", "scale", "position", "colour"}),
    ],
)
def test_each_cue_protects_only_itself(kinds, lost, kept):
    found = unsafe(kinds).keys()
    assert lost <= found
    assert not kept & found


def disc(radius, level, y=(5, 50)):
    def draw(picture, random):
        side = round(2 * radius * random.uniform(0.96, 1.04))
        left, top = int(random.integers(5, 50)), int(random.integers(*y))
        ImageDraw.Draw(picture).rectangle((left, top, left + side, top + side), (level,) * 3)
        return [left, top, side + 1, side + 1]

    return draw


def test_classes_of_size_or_of_brightness():
    assert unsafe([disc(14, 200), disc(17, 200)]).keys() == {"scale"}
    assert unsafe([disc(14, 190), disc(14, 205)]).keys() == {"colour"}


def test_of_two_cues_that_tell_classes_apart_one_is_kept():
    assert unsafe([disc(14, 190), disc(17, 205)]).keys() == {"colour"}
    high, low = disc(14, 200, y=(2, 20)), disc(17, 200, y=(40, 58))
    assert unsafe([high, low]).keys() - FLIPS.keys() == {"position"}


def test_names_and_too_few_labels_count_against_flips():
    kinds = [letter("o"), letter("x")]
    assert "turn leftHand" in unsafe(kinds, names=["leftHand", "right hand"])["horizontal"]
    assert "too few" in unsafe(kinds, count=2)["horizontal"]


@pytest.mark.parametrize(
    "name",
    [
        "light_det_cmt_micro",
        "mask_rcnn_cmt_ti_small",
        "light_seg_cmt_micro",
        "classifier_cmt_micro",
    ],
)
def test_every_kind_of_recipe_can_lose_its_flips(name):
    before = augmentations_in(cfg := load_config(name))
    leave_out(cfg, ["horizontal", "colour"])
    assert "horizontal" in before
    assert augmentations_in(cfg) == before - {"horizontal", "colour"}


def test_a_run_says_so_and_keeps_to_it(capsys):
    Path("data").mkdir()
    listed = []
    for sample in drawn([letter("b"), letter("d")], count=16):
        (thing,) = sample.objects()
        listed.append(
            label_sets.Shot(
                sample.image.name, sample.size, [("xy"[thing["category_id"]], thing["bbox"])]
            )
        )
        sample.image.rename("data" / sample.image)
    label_sets.coco(None, "data/labels", listed, ["x", "y"])
    run = train(tiny_config("."), data="data", epochs=1, image_size=32)
    assert "without left-right flips, since they would make x" in capsys.readouterr().out
    assert "horizontal" not in augmentations_in(load_setup(run).cfg)
    with pytest.raises(UserError, match="mirrors the images"):
        evaluate(run, tta=True)
