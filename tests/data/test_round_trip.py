"""A random data set, in every format and layout, is read back as the same objects."""

from pathlib import Path
from tempfile import mkdtemp

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from cmt_dense import check, convert
from tests.label_sets import LAYOUTS, WRITERS, Shot, expected, photograph, read_back, write_set

CLASSES = ["cat", "traffic light", "żubr", "R&D", 'a,"b";c', "no", "三"]
FOLDERS = {"train": ["train", "Training"], "val": ["val", "valid", "Validation"], "test": ["test"]}
SETTINGS = dict(
    phases=[Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@st.composite
def data_sets(draw):
    """Splits may use the same names."""

    def shot(number):
        size = draw(st.tuples(st.integers(20, 60), st.integers(20, 60)))
        quarters = st.integers(0, 36).map(lambda n: n / 4)
        boxes = st.tuples(quarters, quarters, st.integers(2, 10), st.integers(2, 10))
        objects = st.lists(
            st.tuples(st.sampled_from(CLASSES), boxes), min_size=number < 2, max_size=3
        )
        stem = draw(st.sampled_from(["{}", "IMG_{}", "my photo.v{}", "été-{}"])).format(number)
        return Shot(
            stem + draw(st.sampled_from([".jpg", ".PNG", ".tif"])), size, tuple(draw(objects))
        )

    names = draw(st.sampled_from([["all"], ["train", "val"], ["train", "val", "test"]]))
    splits = {name: [shot(n) for n in range(draw(st.integers(2, 4)))] for name in names}
    return splits, {name: draw(st.sampled_from(FOLDERS.get(name, [""]))) for name in names}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", WRITERS)
@settings(max_examples=6, **SETTINGS)
@given(data_sets())
def test_every_object_comes_back_and_every_other_file_is_listed(form, layout, drawn):
    (splits, folders), root = drawn, Path(mkdtemp(dir=".")).resolve()
    write_set(root, {folders[name]: listed for name, listed in splits.items()}, form, layout)
    assert read_back(root) == expected(splits)
    assert check(root).unused == []
    photograph(root / "unsorted", [Shot("later.jpg")])
    report = check(root)
    listed = [
        *(f for files in report.files.values() for f in files),
        *(u.path for u in report.unused),
    ]
    assert sorted(listed) == sorted(
        f for f in root.rglob("*") if f.suffix in (".jpg", ".PNG", ".tif")
    )
    assert report.errors == []


@pytest.mark.parametrize("target", ["coco", "yolo", "voc"])
@settings(max_examples=10, **SETTINGS)
@given(data_sets(), data_sets(), st.sampled_from(list(WRITERS)), st.sampled_from(list(WRITERS)))
def test_two_batches_are_converted_into_one_with_all_their_objects(target, one, two, form, other):
    def boxes(splits):
        return sorted(each for images in splits.values() for each in images.values())

    root = Path(mkdtemp(dir="."))
    for name, (splits, folders), each in (("a", one, form), ("b", two, other)):
        write_set(root / name, {folders[key]: listed for key, listed in splits.items()}, each)
    written = convert([root / "a", root / "b"], to=target, out=root / "out")
    assert boxes(read_back(written)) == sorted(boxes(expected(one[0])) + boxes(expected(two[0])))
    after = check(written)
    assert (after.splits, after.unused) == (check([root / "a", root / "b"]).splits, [])
