import json
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from cmt_dense import Predictor, UserError
from cmt_dense.analysis.speed.contenders import in_openvino
from cmt_dense.files import OutputFolder
from cmt_dense.inference.export import export, families
from tests.helpers import ROOT, cli, contents, metrics_of, quick_train, read


def run_file(path, image):
    session = onnxruntime.InferenceSession(path)
    values = session.run(None, {"image": np.asarray(image)})
    return {output.name: value for output, value in zip(session.get_outputs(), values, strict=True)}


def assert_scores_as_its_run(run, figure):
    assert cli("test", run, "--onnx", "model.onnx", "--work-dir", "scored") == 0
    assert 0 < metrics_of("scored")[figure] == pytest.approx(metrics_of(run)[figure], rel=1e-3)


@pytest.mark.parametrize("run", ["detector", "instance_segmenter"])
def test_a_detector_finds_what_the_predictor_does(run, shapes, request):
    run, image = request.getfixturevalue(run), Image.open(shapes / "val/0001.png")
    assert export(run, "model.onnx").agreement.compared >= 30
    found, expected = run_file("model.onnx", image), Predictor(run)(image)
    np.testing.assert_allclose(found["scores"], expected.scores, atol=1e-5)
    np.testing.assert_allclose(found["boxes"][0], expected.boxes[0], atol=0.01)
    if expected.patches is not None:
        assert (found.pop("masks")[0] != expected.mask(0)).sum() <= 2
    assert list(found) == ["boxes", "scores", "labels"]

    for model, out in ((run, "theirs"), ("model.onnx", "ours")):
        assert cli("predict", model, shapes / "val/0001.png", "--out", out) == 0
    ours, theirs = (read(f"{out}/predictions.json")[0] for out in ("ours", "theirs"))
    assert (ours.keys(), ours["category_id"]) == (theirs.keys(), theirs["category_id"])
    assert ours["bbox"] == pytest.approx(theirs["bbox"], abs=0.02)
    assert Predictor("model.onnx").threshold == Predictor(run).threshold
    assert Path("ours/pictures/0001.jpg").is_file()


def test_an_image_without_objects_gives_empty_arrays(instance_segmenter, capsys):
    flags = ["--cfg-options", "model.test_cfg.rcnn.score_thr=0.999", "--no-resize"]
    assert cli("export", instance_segmenter, "--out", "model.onnx", *flags) == 0
    assert "neither finds objects" in capsys.readouterr().out
    found = run_file("model.onnx", np.zeros((21, 45, 3), np.uint8))
    assert (found["boxes"].shape, found["masks"].shape) == ((0, 4), (0, 21, 45))


@pytest.mark.parametrize("run", ["segmenter", "dilated_segmenter"])
def test_a_segmenter_labels_an_odd_size_as_the_predictor_does(run, masks, request):
    segmenter = request.getfixturevalue(run)
    assert cli("export", segmenter, "--out", "model.onnx") == 0
    image = Image.open(masks / "images/val/0002.png").resize((131, 127))
    found, expected = run_file("model.onnx", image)["labels"], Predictor(segmenter)(image).labels
    assert found.shape == (127, 131)
    assert len(np.unique(expected)) > 1
    assert (found == expected).mean() > 0.99
    np.testing.assert_array_equal(Predictor("model.onnx")([image])[0].labels, found)
    assert_scores_as_its_run(segmenter, "mIoU")


def test_int8_is_near_float32_and_is_the_model_that_test_scores(
    segmenter, classifier, masks, capsys
):
    assert 1e-3 < export(segmenter, "model.onnx", int8=True).agreement.int8_error < 0.1
    assert cli("test", segmenter, "--onnx", "model.onnx", "--work-dir", "scored") == 0
    right = [
        run_file("model.onnx", Image.open(path))["labels"]
        == Image.open(masks / "masks/val" / path.name)
        for path in (masks / "images/val").iterdir()
    ]
    assert metrics_of("scored")["aAcc"] == pytest.approx(100 * np.mean(right), abs=0.006)
    assert metrics_of("scored") != metrics_of(segmenter)
    assert cli("test", classifier, "--onnx", "model.onnx", "--work-dir", "other") == 2
    assert "was not exported for this run" in capsys.readouterr().err


def test_the_shipped_weights_survive_int8(shapes):
    # Their channels differ far more in scale than those of a barely trained model.
    flags = ("--image-size", 64, 64, "--task", "detection")
    assert quick_train("light_det_cmt_micro", shapes, "run", *flags) == 0
    assert export("run", "model.onnx", int8=True).agreement.int8_error < 0.2


def test_a_classifier_carries_its_names_and_needs_no_data(classifier, cells):
    image = Image.open(next(cells.glob("val/*/*")))
    export(classifier, "model.onnx", cfg_options={"train_dataloader.dataset.data_root": "gone"})
    facts = onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(facts["classes"]) == ["circle", "star", "triangle"]
    expected = Predictor(classifier)(image).scores
    np.testing.assert_allclose(run_file("model.onnx", image)["scores"], expected, atol=1e-3)

    # Release 0.1 wrote these keys alone.
    onnx.helper.set_model_props(
        old := onnx.load("model.onnx"), {k: facts[k] for k in ("task", "classes")}
    )
    onnx.save(old, "old.onnx")
    assert Predictor("old.onnx")(image).name == Predictor(classifier)(image).name
    with pytest.raises(UserError, match="it takes no `image_size`"):
        Predictor("old.onnx", image_size=32)
    onnx.helper.set_model_props(old, {})
    onnx.save(old, "foreign.onnx")
    with pytest.raises(UserError, match=r"foreign\.onnx: was not written by"):
        Predictor("foreign.onnx")


def test_the_example_in_the_manual_runs_without_pytorch(detector, shapes):
    run = shutil.copytree(detector, "run")
    Path(run, "metrics.json").write_text('{"coco/bbox_threshold": 0}')
    assert cli("export", run, "--out", "model.onnx") == 0
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)[1]
    sizes = {"a.png": (64, 64), "b.png": (333, 201), "c.png": (40, 900)}
    for name, size in sizes.items():
        Image.open(shapes / "val/0001.png").resize(size).save(name)
    script = f"import sys; sys.modules.update(torch=None, cmt_dense=None, cv2=None)\n{example}"
    printed = subprocess.check_output([sys.executable, "-c", script, *sizes], text=True)
    assert {line.split()[0] for line in printed.splitlines()} == {*sizes}
    assert {line.split()[1] for line in printed.splitlines()} <= {"circle", "star", "triangle"}


def test_a_file_that_fails_its_check_does_not_replace_the_old_one(segmenter, monkeypatch, capsys):
    right = families.FAMILIES["EncoderDecoder"]
    wrong = right._replace(answer=lambda *arguments: (right.answer(*arguments)[0] + 1,))
    monkeypatch.setitem(families.FAMILIES, "EncoderDecoder", wrong)
    OutputFolder("out").write("model.onnx", "old")
    before = contents("out")
    assert cli("export", segmenter, "--out", "out/model.onnx") == 2
    assert "differs from PyTorch" in capsys.readouterr().err
    assert contents("out") == before


@pytest.mark.parametrize(
    ("run", "flags", "message"),
    [
        ("detector", ["--out", "model.pth"], "ends in .onnx"),
        ("detector", ["--cfg-options", "model.test_cfg.nms.type=soft_nms"], "plain NMS only"),
        ("segmenter", ["--cfg-options", "model.test_cfg.mode=slide"], "test_cfg.mode=whole"),
        ("instance_segmenter", ["--portable"], "Pass --standard-ops instead"),
        ("detector", ["--batch-size", 2], "needs --portable"),
        ("detector", ["--portable", "--int8"], "in its own runtime"),
    ],
)
def test_what_cannot_be_exported_is_named(run, flags, message, request, capsys):
    assert cli("export", request.getfixturevalue(run), "--out", "model.onnx", *flags) == 2
    assert message in capsys.readouterr().err


def operators_of(path):
    return {(node.domain, node.op_type) for node in onnx.load(path).graph.node}


def test_standard_operators_and_pooled_keys_serve_every_size(detector):
    # Of the sizes that export checks, some are pooled and some are not.
    changes = {"model.backbone.max_keys": 25}
    flags = dict(resize=False, standard_ops=True, cfg_options=changes)
    agreement = export(detector, "a.onnx", **flags).agreement
    assert agreement.compared >= 30
    assert {domain for domain, _ in operators_of("a.onnx")} == {""}


@pytest.mark.parametrize(
    ("run", "options", "shapes_of_outputs"),
    [
        ("detector", dict(image_size=(90, 64)), [(3, 1134, 4), (3, 1134, 3)]),
        ("segmenter", dict(batch_size=3), [(3, 64, 64)]),
        ("classifier", {}, [(3, 3)]),
    ],
)
def test_a_portable_file_runs_alike_in_openvino(run, options, shapes_of_outputs, request):
    assert export(
        request.getfixturevalue(run), "a.onnx", portable=True, **options
    ).agreement.compared
    session = onnxruntime.InferenceSession("a.onnx")
    batch, *sides = session.get_inputs()[0].shape
    assert batch == options.get("batch_size", "batch")
    images = np.random.default_rng(0).uniform(0, 255, (3, *sides)).astype(np.float32)
    expected = session.run(None, {"images": images})
    assert [values.shape for values in expected] == shapes_of_outputs
    unwanted = {"NonMaxSuppression", "If", "Loop", "NonZero", "TopK", "Range", "ScatterND"}
    unwanted |= {"Shape"} if "batch_size" in options else set()
    assert all(not domain and name not in unwanted for domain, name in operators_of("a.onnx"))
    with pytest.raises(UserError, match="is a portable file"):
        Predictor("a.onnx")

    if not find_spec("openvino"):
        pytest.skip("needs OpenVINO")
    found = in_openvino(Path("a.onnx").read_bytes(), 1)(images).to_tuple()
    for ours, theirs in zip(found, expected, strict=True):
        assert np.isclose(ours, theirs, atol=1e-3).mean() > 0.999


@pytest.mark.skipif(not find_spec("openvino"), reason="needs OpenVINO")
def test_the_manuals_portable_example_finds_what_the_predictor_does(detector, shapes):
    run = shutil.copytree(detector, "run")
    Path(run, "metrics.json").write_text('{"coco/bbox_threshold": 0}')
    assert cli("export", run, "--out", "model.onnx", "--portable", "--image-size", 64, 64) == 0
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)[1]
    script = f"import sys; sys.modules.update(torch=None)\n{example}"
    assert example.index('["openvino_telemetry"] = None') < example.index("import openvino")
    image = shapes / "val/0001.png"
    printed = subprocess.check_output([sys.executable, "-c", script, image], text=True)
    name, score, *box = re.sub(r"[][]", "", printed.splitlines()[0]).split()
    expected = Predictor(run)(image)
    assert name == expected.classes[expected.labels[0]]
    assert float(score) == pytest.approx(expected.scores[0], rel=1e-3)
    assert list(map(float, box)) == pytest.approx(expected.boxes[0], abs=0.05)
