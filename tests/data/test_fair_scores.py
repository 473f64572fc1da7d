"""A score is never flattered: by near copies, by a model's guesses, or by unlabelled images."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cmt_dense import UserError, check, convert
from cmt_dense.data.convert import mark_as_guesses
from cmt_dense.data.guesses import GUESSES_FILE
from tests import label_sets
from tests.exports import write
from tests.label_sets import Shot, messages, shots, write_set

ROOMS = ("kitchen", "garden", "hall", "attic", "yard")


def film(names, seed, pace=1):
    """A camera pans over one scene, with noise."""
    random = np.random.default_rng(seed)
    scene = Image.fromarray(random.integers(0, 256, (9, 24, 3), np.uint8)).resize((320, 120))
    for number, name in enumerate(names):
        view = np.array(scene.crop((pace * number, 0, pace * number + 160, 120)))
        noisy = (view + random.normal(0, 6, view.shape)).clip(0, 255).astype(np.uint8)
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noisy).save(name)


def sides(*paths, **flags):
    return {name: set(files) for name, files in check(list(paths), **flags).files.items()}


@pytest.mark.parametrize("form", ["coco", "labelme"])
@pytest.mark.parametrize(("name", "pace"), [("{}/{:05}.png", 1), ("{}-{:04}.jpg", 12)])
def test_a_video_stays_on_one_side_whatever_its_names(form, name, pace):
    listed = []
    for seed, room in enumerate(ROOMS):
        own = [Shot(name.format(room, n)) for n in range(12)]
        film([f"data/{shot.name}" for shot in own], seed, pace)
        listed += own
        if form == "labelme":
            label_sets.labelme(None, Path("data", own[0].name).parent, own, None)
    if form == "coco":
        label_sets.coco(None, "data/labels", listed, ["thing"])
    found = sides("data")
    rooms = [
        {room for room in ROOMS for file in found[x] if f"/{room}" in str(file)} for x in found
    ]
    assert not rooms[0] & rooms[1]
    assert len(found["val"]) in (12, 24)


def test_frames_of_a_still_camera_stay_together_while_things_jump_about():
    random = np.random.default_rng(0)
    Path("data").mkdir()
    listed = [Shot(f"{room}-{n:04}.png") for room in ROOMS for n in range(8)]
    for number, shot in enumerate(listed):
        view = np.random.default_rng(number // 8).integers(0, 200, (120, 160), np.uint8)
        x, y = random.integers(0, 80, 2)
        view[y : y + 40, x : x + 50] = 255
        Image.fromarray(view).save(f"data/{shot.name}")
    label_sets.coco(None, "data/labels", listed, ["thing"])
    rooms = [{file.name[:3] for file in files} for files in sides("data").values()]
    assert not rooms[0] & rooms[1]


def test_copies_stay_together_though_resized_or_mirrored():
    listed = shots(40, name="{}.jpg")
    for number in range(20):
        film([first := f"data/{number}.jpg"], number)
        with Image.open(first) as image:
            copy = image.resize((80, 60)).resize(image.size)
        copy = copy.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if number % 2 else copy
        copy.save(f"data/{number + 20}.jpg", quality=40)
    label_sets.coco(None, "data/labels", listed, ["thing"])
    held = [int(file.stem) % 20 for file in sides("data")["val"]]
    assert (len(held), len(set(held))) == (8, 4)


def test_one_video_is_cut_into_stretches_and_said_to_leak():
    listed = shots(40, name="{}.png")
    film([f"data/{shot.name}" for shot in listed], 0, pace=0)
    label_sets.coco(None, "data/labels", listed, ["thing"])
    held = sorted(int(file.stem) for file in sides("data")["val"])
    assert held == list(range(held[0], held[0] + 8))
    assert "in train" in messages(check("data"))


@pytest.mark.parametrize("seed", range(4))
def test_the_only_video_of_a_class_is_trained_on(seed):
    rare = shots(6, name="rare{}.png", objects=[("rare", (1, 1, 9, 9))])
    write_set("data", shots(20) + rare)
    film([f"data/{shot.name}" for shot in rare], 0)
    assert not any("rare" in file.name for file in sides("data", split_seed=seed)["val"])


def test_one_name_in_many_folders():
    write_set("data", shots(10, name="case{}/image.png"))
    assert [len(files) for files in sides("data").values()] == [8, 2]


@pytest.mark.parametrize("form", ["coco", "yolo", "voc", "labelme"])
def test_guesses_are_trained_on_and_never_scored(form):
    write_set("mine", shots(10))
    write_set("guessed", guesses := shots(20, name="g{}.png"), form)
    mark_as_guesses(Path("guessed"), form)
    assert {file.parent.name for file in sides("mine", "guessed")["val"]} == {"mine"}
    assert GUESSES_FILE in messages(check("guessed"))
    assert not any(
        file.name[0] == "g"
        for file in sides(convert(["mine", "guessed"], to="voc", out="voc"))["val"]
    )
    assert Path("voc", GUESSES_FILE).read_text().count("'g") == 20

    corrected = [shot._replace(objects=[("thing", (40, 50, 70, 20))]) for shot in guesses[:10]]
    write_set("guessed", corrected + guesses[10:], form)
    held = {file.name for file in sides("guessed")["val"]}
    assert held
    assert held <= {shot.name for shot in corrected}


def test_a_guess_that_convert_renames_is_still_one():
    write_set("mine", shots(10, name="a{}.png"))
    moved = [("thing", (40, 50, 70, 20))]
    namesakes = [
        shot._replace(name=f"a{n}.png", objects=moved) for n, shot in enumerate(shots(3, 50))
    ]
    write_set("guessed", namesakes)
    mark_as_guesses(Path("guessed"), "coco")
    convert(["mine", "guessed"], to="voc", out="voc")
    marked = Path("voc", GUESSES_FILE).read_text().splitlines()[2:]
    assert sorted(line.split()[1] for line in marked) == ["'a0_2'", "'a1_2'", "'a2_2'"]


def test_guesses_in_a_named_val_split_are_an_error():
    write_set("data", {"train": shots(3), "val": shots(2, 3)})
    mark_as_guesses(Path("data"), "coco", ["s3"])
    assert "s3.png: has a model's labels" in messages(check("data"), fatal=True)


def test_a_corrected_copy_beside_the_old_batch():
    write_set("data/old", listed := shots(6))
    shutil.copytree("data/old", "data/new")
    assert check("data").errors == []
    listed[2] = listed[2]._replace(objects=[("thing", (1, 1, 9, 9))])
    label_sets.coco(None, "data/new/_annotations", listed, ["thing"])
    with pytest.raises(UserError, match=r"new.* and .*old.* same 6 images, and label 1 of them"):
        check("data")


def test_most_images_without_a_label_file():
    write_set("data", shots(20), "yolo")
    for number in range(15):
        Path(f"data/s{number}.txt").unlink()
    assert "--unlabelled empty" in messages(check("data"), fatal=True).replace(
        "unlabelled='", "--unlabelled "
    )
    counts = [sum(map(len, sides("data", unlabelled=x).values())) for x in ("empty", "skip")]
    assert counts == [20, 5]
    for number in range(14):
        write(f"data/s{number}.txt", "")
    assert "nobody may have labelled" in messages(check("data"), fatal=False)
