"""One safetensors file stands for a model anywhere, and a stranger's can build nothing else."""

import json
import shutil
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import cmt_dense
from cmt_dense import Predictor, UserError
from cmt_dense.compat.checkpoint import safetensors_metadata
from cmt_dense.options.commands import TrainOptions
from cmt_dense.runs.model_file import model_file_bytes
from cmt_dense.runs.record import Facts, RunRecord
from cmt_dense.shipped import config_names
from cmt_dense.tasks import TASKS, task_of
from cmt_dense.tasks.setup import load_config
from cmt_dense.training.recipes import choose_recipe
from tests.helpers import cli, last_weights, read
from tests.plugin.stock import SWAPS, swapped


@pytest.fixture(scope="module")
def file(detector, tmp_path_factory):
    return cmt_dense.export(detector, tmp_path_factory.mktemp("file") / "model.safetensors").path


def tampered(file, edit):
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    edit(details := json.loads(metadata["cmt_dense"]))
    save_file(load_file(file), "theirs.safetensors", {**metadata, "cmt_dense": json.dumps(details)})
    return "theirs.safetensors"


@pytest.mark.parametrize("learned", [task.name for task in TASKS], indirect=True)
def test_the_file_alone_predicts_and_scores_as_its_run(learned):
    run, data, images = learned
    images = shutil.copytree(images, "photos", copy_function=shutil.copyfile)
    for number, image in enumerate(sorted(Path(images).rglob("*.png"))):
        image.rename(image.with_stem(f"new_{number}"))  # so that no labels lend them ids
    expected = cmt_dense.evaluate(run)
    assert task_of(load_config(run)).figures_in(expected)[0].text(expected).strip("0.")
    assert cli("predict", run, images, "--out", "old", "--no-pictures") == 0
    assert cli("export", run, "--out", "a/model.safetensors") == 0
    shutil.rmtree(run)
    file = Path("a/model.safetensors").rename("moved.safetensors")
    assert str(data).encode() not in file.read_bytes()

    assert cli("predict", file, images, "--out", "new", "--no-pictures") == 0
    old, new = ({**read(f"{out}/index.json"), "checkpoint": None} for out in ("old", "new"))
    assert new == old  # with the classes, the threshold and the digest of each result
    assert cmt_dense.evaluate(file, data=data) == expected


def test_it_is_exported_again_unchanged_or_at_another_size(file):
    assert cli("export", file, "--out", "same.safetensors") == 0
    assert safetensors_metadata(Path("same.safetensors")) == safetensors_metadata(file)
    assert cli("export", file, "--out", "large.safetensors", "--image-size", 96, 96) == 0
    prepared = Predictor("large.safetensors").trained.prepare(np.zeros((8, 8, 3), np.uint8))
    assert prepared["inputs"][0].shape == (3, 96, 96)


def test_fine_tuning_needs_no_config_and_keeps_the_files_model(segmenter, masks):
    cmt_dense.export(segmenter, "model.safetensors")
    flags = ("--data", masks, "--epochs", 1, "--lr", 1e-12, "--classes", "a", "b", "c", "d")
    assert cli("train", "--finetune", "model.safetensors", *flags) == 0
    before, after = load_file("model.safetensors"), last_weights("work_dirs/finetuned")
    torch.testing.assert_close(*(w["backbone.stem.conv1.weight"] for w in (before, after)))
    assert not torch.allclose(*(w["decode_head.conv_seg.weight"] for w in (before, after)))
    cfg = load_config("work_dirs/finetuned")
    assert task_of(cfg).image_size(cfg) == (64, 64)


def test_every_shipped_config_and_tested_swap_can_be_one_file():
    facts = Facts(metainfo={"classes": ["a"]}, task="")
    for name in [*config_names(), *SWAPS]:
        cfg = load_config(swapped(*SWAPS[name]) if name in SWAPS else name)
        Path("a.safetensors").write_bytes(model_file_bytes(cfg, {}, facts, None))
        assert task_of(load_config("a.safetensors")) is task_of(cfg), name


def test_a_model_off_the_list_is_named_and_nothing_is_written(detector, capsys):
    loss = "model.bbox_head.loss_bbox.type=EIoULoss"
    assert cli("export", detector, "--out", "a.safetensors", "--cfg-options", loss) == 2
    assert "loss_bbox.type is 'EIoULoss'" in capsys.readouterr().err
    assert not list(Path().iterdir())


TRAP = "import pathlib; pathlib.Path('ran').touch()\nclass Part: pass\n"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.type", "trap.Part"),
        ("model.neck", dict(type="mmdet.trap.Part")),
        ("model.neck", dict(type="os.system", command="touch ran")),
        ("model.neck", dict(type="torch.nn.Identity")),  # harmless, but not on the list
        ("model.neck._scope_", "trap"),
        ("model.neck.conv_cfg", dict(padding_mode="trap.Part")),
        ("model.backbone.pretrained", "trap.py"),
        ("model.backbone.init_cfg", dict(type="Pretrained", checkpoint="trap.py")),
        ("model.bbox_head.loss_cls.class_weight", "trap.pkl"),
        ("model.test_cfg.nms.type", "__import__('trap')"),
        ("model.test_cfg.nms.type", {"__tuple__": ["trap.Part"]}),
        ("model.test_cfg", {"a': __import__('trap'), 'b": 1}),
        ("pipeline", [dict(type="LoadImageFromFile"), dict(type="trap.Part")]),
        ("pipeline", [dict(type="LoadImageFromFile", backend_args=dict(backend="http"))]),
    ],
)
def test_a_strangers_file_builds_only_from_the_list(key, value, file, shapes, monkeypatch, capsys):
    def edit(details):
        *path, last = key.split(".")
        reduce(dict.get, path, details)[last] = value

    Path("trap.py").write_text(TRAP)
    monkeypatch.syspath_prepend(Path.cwd())
    theirs = tampered(file, edit)
    for command in (
        ("predict", theirs, shapes / "val"),
        ("test", theirs, "--data", shapes),
        ("export", theirs, "--out", "a.onnx"),
        ("train", "--finetune", theirs, "--data", shapes),
        ("train", "retinanet_cmt_ti_small", "--finetune", theirs, "--data", shapes),
    ):
        assert cli(*command) == 2
        assert "theirs.safetensors: refused, because" in capsys.readouterr().err
    assert {path.name for path in Path().iterdir()} == {"trap.py", theirs}


def test_keys_beside_the_model_and_the_pipeline_are_never_read(file, monkeypatch):
    Path("trap.py").write_text(TRAP)
    monkeypatch.syspath_prepend(Path.cwd())
    more = dict(custom_imports=dict(imports=["trap"]), default_scope="trap", recipe="trap.py")
    theirs = tampered(file, lambda details: details.update(more, record=dict(data_folder="/")))
    assert Predictor(theirs).trained.setup.record == RunRecord(max_objects=20)  # by its model
    chosen = choose_recipe(TrainOptions(finetune=theirs, data="."))
    assert Path(chosen.cfg.filename).stem == "retinanet_cmt_ti_small"
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda details: details.update(format=2), "from a newer cmt-dense"),
        (lambda details: details.pop("model"), "damaged"),
        (lambda details: details["metainfo"].update(classes="names.txt"), "is no list of str"),
        (lambda details: details["record"].update(fitted_anchors={"type": "a.B"}), "type is 'a.B'"),
        (lambda details: details["model"]["neck"].update(out_channels=32), "does not fit"),
    ],
)
def test_an_odd_header_is_named(edit, message, file):
    with pytest.raises(UserError, match=f"theirs.safetensors: .*{message}"):
        Predictor(tampered(file, edit))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "cut short"),
        (lambda data: b"", "not a safetensors file"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum of its weights is wrong"),
    ],
)
def test_a_damaged_file_is_named(damage, message, file):
    Path("a.safetensors").write_bytes(damage(file.read_bytes()))
    with pytest.raises(UserError, match=f"a.safetensors: .*{message}"):
        Predictor("a.safetensors")


def test_bare_weights_need_a_config(file, detector):
    save_file(load_file(file), "bare.safetensors")
    with pytest.raises(UserError, match="was not written by"):
        Predictor("bare.safetensors")
    assert Predictor(detector, "bare.safetensors").classes == ("circle", "star", "triangle")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("test FILE", "holds no data. Pass --data DIR"),
        ("train FILE", "pass it as --finetune"),
        ("export FILE --out a.safetensors --int8", "are for an .onnx file"),
        ("predict gone.safetensors .", "gone.safetensors: no such model file"),
        ("test a.onnx", "an ONNX file only predicts"),
    ],
)
def test_a_misuse_is_named(command, message, file, capsys):
    Path("a.onnx").touch()
    assert cli(*(file if word == "FILE" else word for word in command.split())) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[1, 1, 2, 1]", "[1, 1, 1000000, 1]", "depths is .* over the limit of 128"),
        ('"stacked_convs": ', '"stacked_convs": 100000', "stacked_convs is .* over the limit"),
        ("[6, 12, 16, 24]", "[6, 12, 16000, 24]", "over the limit of 2,000,000,000 parameters"),
        ('{"__tuple__": [64, 64]}', "[64, 64]", "scale is .* must be a side or"),
        ("[64, 64]", "[64, 6400000]", "scale is .* over the limit of 32,768"),
    ],
)
def test_a_file_that_asks_for_too_much_is_refused_by_its_header(old, new, message, file):
    metadata = safetensors_metadata(file)
    assert old in metadata["cmt_dense"]
    metadata["cmt_dense"] = metadata["cmt_dense"].replace(old, new)
    save_file(load_file(file), "greedy.safetensors", metadata)
    with pytest.raises(cmt_dense.UserError, match=message):
        Predictor("greedy.safetensors")
