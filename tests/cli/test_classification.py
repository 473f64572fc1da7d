import pickle
import shutil
from hashlib import md5
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat
from torchvision import transforms

from cmt_dense import Predictor, UserError
from cmt_dense.data.discovery import CLASSES
from cmt_dense.data.mm.classes import CIFARS
from cmt_dense.models.weights import fitting_weights
from cmt_dense.tasks.building import build_model
from cmt_dense.tasks.setup import load_config
from tests import published
from tests.helpers import (
    cli,
    last_weights,
    log_of,
    metrics_of,
    quick_train,
    read,
    serving,
    table_row,
    tiny_config,
)

SMALL = "classifier_cmt_ti_small"


@pytest.mark.parametrize("arch", ["ti", "xs", "s", "b"])
def test_logits_match_the_authors_model(arch):
    model = build_model(load_config(f"classifier_cmt_{arch}_imagenet")).eval()
    model.load_state_dict(fitting_weights(model, {"model": published.weights(arch)}, arch))
    case = published.OUTPUTS[arch]["native"]
    with torch.no_grad():
        logits = model(published.noise("image", [1, 3, *case["size"]]))
    error = published.recorded_values(logits) - torch.tensor(case["logits"]["values"])
    assert error.abs().max() < 2e-4 * case["logits"]["std"]


def test_one_command_scores_the_published_weights_as_the_authors_do(shapes, tmp_path):
    weights = published.save(tmp_path / "cmt_tiny.pth", published.weights("ti"))
    photo = Image.open(shapes / "val/0001.png").resize((300, 220))
    predictor = Predictor("classifier_cmt_ti_imagenet", weights)
    steps = [transforms.Resize(182, Image.Resampling.BICUBIC), transforms.CenterCrop(160)]
    steps += [
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    model, batch = predictor.trained.model, predictor.trained.prepare(np.asarray(photo))
    expected = transforms.Compose(steps)(photo)[None]
    torch.testing.assert_close(model.data_preprocessor(batch)["inputs"], expected)

    label = predictor(photo).label
    for number in range(1000):
        Path(f"imagenet/train/n{number:08}").mkdir(parents=True)
    for folder in ("val", "meta"):
        Path("imagenet", folder).mkdir()
    for name in "abcd":
        photo.save(f"imagenet/val/{name}.png")
    lines = [f"{name}.png {(label + (name == 'd')) % 1000}" for name in "abcd"]
    lines += [f"a.png {number}" for number in range(1000)]  # every class; `indices` skips these
    Path("imagenet/meta/val.txt").write_text("\n".join(lines))
    with serving(tmp_path) as url:
        options = [f"published_weights={url}/cmt_tiny.pth", "test_dataloader.num_workers=0"]
        options += ["test_dataloader.dataset.indices=4"]
        flags = ["--data", "imagenet", "--work-dir", "out", "--cfg-options", *options]
        assert cli("test", "classifier_cmt_ti_imagenet", *flags) == 0
    assert metrics_of("out")["accuracy/top1"] == 75


@pytest.mark.parametrize(
    ("base", "data"), [("retinanet_cmt_ti_small", "shapes"), ("dilated_cmt_ti_small", "masks")]
)
def test_a_classifiers_checkpoint_starts_a_dense_model(base, data, classifier, tmp_path, request):
    frozen = ("--cfg-options", "model.backbone.frozen_stages=3")
    config, data = tiny_config(tmp_path, base), request.getfixturevalue(data)
    assert quick_train(config, data, "run", "--pretrained", classifier / "best.pth", *frozen) == 0
    theirs, ours = last_weights(classifier), last_weights("run")
    names = [name for name in theirs if name.startswith(("backbone.stem", "backbone.stages.2"))]
    assert names
    assert all(torch.equal(theirs[name], ours[name]) for name in names)


def test_folders_without_splits_get_a_held_out_part_that_test_repeats(cells, tmp_path):
    assert quick_train(tiny_config(tmp_path, SMALL), cells / "train", "run") == 0
    assert cli("test", "run", "--out", "out.pkl") == 0
    rows = pickle.loads(Path("out.pkl").read_bytes())
    scored = ["/".join(Path(row["img_path"]).parts[-2:]) for row in rows]
    assert sorted(scored) == sorted(read("run/split.json")["val"]) != []


def test_a_class_that_val_lacks_shifts_no_label(classifier, cells):
    data = shutil.copytree(cells, Path("data"))
    shutil.rmtree(data / "val/circle")
    assert cli("test", classifier, "--data", data, "--work-dir", "out") == 0
    by_class = {key: value for key, value in metrics_of("out").items() if "/class/" in key}
    assert list(by_class) == ["accuracy/class/star"]


def test_a_class_that_the_model_lacks_is_named(classifier, cells, capsys):
    data = shutil.copytree(cells, Path("data"))
    (data / "val/circle").rename(data / "val/ring")
    assert cli("test", classifier, "--data", data, "--work-dir", "out") == 2
    assert "its class, ring, is not among the model's" in capsys.readouterr().err


def test_check_counts_classes_and_names_a_damaged_image(cells, capsys):
    data = shutil.copytree(cells, Path("data"))
    assert cli("check", data) == 0
    counts = [str(len(list(data.glob(f"{split}/star/*")))) for split in ("train", "val")]
    assert table_row(capsys.readouterr().out, "star") == counts
    (data / "train/star/cut.png").write_bytes(next(data.glob("val/*/*")).read_bytes()[:90])
    assert cli("check", data) == 2
    assert "cut.png" in "".join(capsys.readouterr())


@pytest.mark.parametrize("size", [10, 100])
def test_cifar_trains_from_its_own_files(size, tmp_path, monkeypatch):
    reader, random = CIFARS[size], np.random.default_rng(0)
    folder = Path("cifar", reader.base_folder)
    folder.mkdir(parents=True)

    def stand_in(name, content):
        (folder / name).write_bytes(pickle.dumps(content))
        return [name, md5((folder / name).read_bytes()).hexdigest()]

    for split in ("train_list", "test_list"):
        batch = {"data": random.integers(0, 256, (4, 3072), np.uint8)}
        batch["labels" if size == 10 else "fine_labels"] = [0, 1, 2, size - 1]
        monkeypatch.setattr(reader, split, [stand_in(split, batch)])
    meta = stand_in(reader.meta["filename"], {reader.meta["key"]: reader.METAINFO["classes"]})
    monkeypatch.setitem(reader.meta, "md5", meta[1])
    assert quick_train(tiny_config(tmp_path, SMALL), "cifar", "run") == cli("test", "run") == 0
    assert len(last_weights("run")["head.fc.bias"]) == size
    assert f"accuracy/class/{reader.METAINFO['classes'][-1]}" in metrics_of("run/test")


def test_flowers_trains_on_train_and_val_and_scores_test(tmp_path):
    Path("flowers/jpg").mkdir(parents=True)
    for number in range(1, 8):
        Image.new("RGB", (40, 30), (30 * number, 0, 0)).save(f"flowers/jpg/image_{number:05}.jpg")
    savemat("flowers/imagelabels.mat", {"labels": [[1, 2, 10, 10, 1, 2, 10]]})
    savemat("flowers/setid.mat", {"trnid": [[1, 2, 3]], "valid": [[4]], "tstid": [[5, 6, 7]]})
    assert quick_train(tiny_config(tmp_path, SMALL), "flowers", "run") == 0
    assert "train split: 4 images of 3 classes" in log_of("run")
    assert "val split: 3 images" in log_of("run")
    assert Predictor("run").classes == ("1", "2", "10")


def test_boxes_are_not_taken_for_classes(shapes):
    with pytest.raises(UserError, match="like a set of boxes or masks"):
        CLASSES.find(shapes)
