"""What is labelled is learned from, and scored: no constant drops an image or an object."""

from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.registry import DATASETS, METRICS

from cmt_dense import Predictor, check, evaluate, export, train
from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.options.commands import TrainOptions
from cmt_dense.runner.batches import seed_cpu
from cmt_dense.structures import Detections
from cmt_dense.tasks.building import in_scope
from cmt_dense.tasks.data import check_config_data
from cmt_dense.tasks.object_limits import most_kept
from cmt_dense.training.fitting import fit_to_data, parts_of_step
from cmt_dense.training.weights import _by_class
from tests.data.test_round_trip import SETTINGS
from tests.helpers import configured, tiny_config
from tests.label_sets import Shot, shots, write_set


def fitted(config, data, **flags):
    setup = configured(config, data=data, **flags)
    check_config_data(setup, ["train", "val"])
    fit_to_data(setup, TrainOptions(**flags), None)
    return setup


@st.composite
def odd_shots(draw, prefix):
    """Each object has a class of its own, by which it is known again."""
    listed = []
    for number in range(draw(st.integers(3, 5))):
        width, height = draw(st.tuples(*[st.sampled_from([5, 31, 90, 400])] * 2))
        sides = st.sampled_from([0.4, 1, 3, 400])
        objects = []
        for index in range(draw(st.integers(number == 0, 2))):
            across, down = min(draw(sides), width - 1), min(draw(sides), height - 1)
            x, y = (draw(st.floats(0.1, 0.9)) * room for room in (width - across, height - down))
            objects.append((f"{number}-{index}", (x, y, across, down)))
        listed.append(Shot(f"{prefix}{number}.png", (width, height), objects))
    return listed


@pytest.mark.parametrize(
    "config",
    [
        "light_det_cmt_micro",
        "light_ins_cmt_micro",
        "mask_rcnn_cmt_ti_small",
        "retinanet_cmt_s_coco",
    ],
)
@settings(max_examples=6, **SETTINGS)
@given(odd_shots("t"), odd_shots("v"))
def test_the_loss_and_the_scorer_get_what_check_counts(config, trained, scored):
    splits = {"train": trained, "val": scored}
    data = write_set(mkdtemp(dir="."), splits, polygons=True)
    counted = check(data).splits
    cfg = fitted(config, data, image_size=96).cfg
    with in_scope(cfg):
        dataset = DATASETS.build(cfg.train_dataloader.dataset)
        tested = DATASETS.build(cfg.val_dataloader.dataset)
        metric = METRICS.build(cfg.val_evaluator)
    seed_cpu(0)
    images, objects = set(), set()
    for index in list(range(len(dataset))) * 12:
        sample = dataset[index]["data_samples"]
        images.add(sample.img_path.partition(" + ")[0])
        objects.update(sample.gt_instances.labels.tolist())
    assert {"images": len(images), "objects": len(objects)} == counted["train"]

    metric.dataset_meta = tested.metainfo
    metric.compute_metrics([])
    tallies = metric.scorer.tallies(metric.kinds[-1], 0)[0]
    assert len(tested) == len(tallies) == counted["val"]["images"]
    assert sum(each.objects for each in tallies) == counted["val"]["objects"]


def crowd(count, overlap=0):
    step = 4 * (1 - overlap)
    return [("dot", (step * (n % 20), 5 * (n // 20), 4, 4)) for n in range(count)]


def test_limits_follow_the_data():
    data = write_set("data", shots(5, objects=crowd(232, overlap=0.8)))
    cfg = fitted("light_det_cmt_micro", data).cfg
    with in_scope(cfg):
        assert most_kept(cfg) == METRICS.build(cfg.val_evaluator).max_objects == 500
    assert cfg.model.test_cfg.nms.iou_threshold == 0.7
    chosen = fitted("light_det_cmt_micro", data, max_objects=150)
    assert most_kept(chosen.cfg) == 150
    assert any("holds 232 objects" in note.text for note in chosen.notes)


def test_the_papers_config_keeps_its_conventions_and_its_batch():
    from mmdet.datasets import CocoDataset

    listed = shots(20, objects=[("person", (1, 1, 9, 9))])
    splits = {"train": listed, "val": listed[:1]}
    data = write_set("coco", splits, classes=list(CocoDataset.METAINFO["classes"]))
    setup = fitted("retinanet_cmt_s_coco", data)
    loader = setup.cfg.train_dataloader
    assert (loader.dataset.filter_cfg.min_size, loader.dataset.pipeline[3].prob) == (32, 0.5)
    assert (loader.batch_size, setup.record.recipe_devices) == (2, 8)
    assert setup.cfg.optim_wrapper.optimizer.lr == 1e-4
    lean = fitted("retinanet_cmt_s_coco", data, accumulate=2)
    assert [parts_of_step(lean, processes) for processes in (1, 3, 8)] == [16, 6, 2]
    assert fitted("retinanet_cmt_s_coco", data, batch_size=4).record.recipe_devices is None
    own = fitted("retinanet_cmt_s_coco", write_set("own", splits))
    assert (own.cfg.train_dataloader.batch_size, own.record.recipe_devices) == (2, 1)
    assert own.cfg.optim_wrapper.optimizer.lr == pytest.approx(1e-4 / 8**0.5)


def test_an_object_with_only_a_box_is_learned_and_is_no_missed_mask():
    from cmt_dense.evaluation.objects import ObjectScorer
    from tests.helpers import edited_copy, read_coco

    write_set("all", {"train": shots(2), "val": shots(2, 2)}, layout="by_kind", polygons=True)
    edited_copy("all", "data", lambda document: document["annotations"][0].pop("segmentation"))
    coco = read_coco("data/annotations/val.json", masks=True)
    scorer = ObjectScorer(["thing"], ("bbox", "segm"))
    for sample in coco.samples(["thing"], [Path("a"), Path("b")]):
        scorer.add(
            sample, Detections(sample.size, (), np.empty((0, 4)), np.empty(0, int), np.empty(0))
        )
    assert [scorer.tallies(kind, 0)[1][0].objects for kind in scorer.kinds] == [2, 1]


def test_a_count_is_not_cut_short_by_the_training_datas_limit():
    data = write_set("data", shots(5, objects=[("a", (8, 8, 9, 9)), ("b", (30, 8, 9, 9))]))
    run = train(
        tiny_config(".", "light_det_cmt_n_small", "model['neck'] = dict(in_channels=[12, 16, 24])"),
        data=data,
        epochs=1,
        image_size=128,
    )
    checkpoint = read_checkpoint(f"{run.work_dir}/epoch_1.pth")
    state = checkpoint["state_dict"]
    state["bbox_head.to_scores.bias"][:] = torch.tensor([3.0, -9])  # an object at every place
    state["bbox_head.to_sides.bias"][:] = -1
    torch.save(checkpoint, full := run.work_dir / "full.pth")
    image = np.zeros((128, 128, 3), np.uint8)
    export(full, "full.onnx")
    for model in (full, "full.onnx"):
        assert len(Predictor(model, threshold=0.5)(image).confident()) == 16**2 + 8**2 + 4**2
    assert len(Predictor(full, threshold=0.5, max_objects=120)(image)) == 120
    dense = write_set(
        "dense", shots(2, name="d{}.png", objects=[("a", box) for _, box in crowd(232)])
    )
    assert "coco/bbox_AR@500" in evaluate(run, data=dense)

    # The same classes in another order, with one more.
    names = ["new", "b", "a"]
    more = write_set("more", shots(5, objects=[(n, (8, 8, 9, 9)) for n in names]), classes=names)
    tuned = train(finetune=full, data=more, epochs=1, lr=1e-9)
    biases = read_checkpoint(f"{tuned.work_dir}/epoch_1.pth")["state_dict"][
        "bbox_head.to_scores.bias"
    ]
    assert biases.tolist() == pytest.approx([np.log(0.01), -9, 3], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "rows", "old", "wanted"),
    [
        ("fc_cls", 1, "a b _", "b ? a _"),
        ("retina_cls", 2, "a b A B", "b ? a B ? A"),
        ("fc_reg", 2, "a A b B", "b B ? ? a A"),
        ("convs_pred", 1, "x y a b", "x y b ? a"),
    ],
)
def test_each_layout_of_class_rows(name, rows, old, wanted):
    old, wanted = (torch.tensor(list(map(ord, each.split()))) for each in (old, wanted))
    merged = _by_class(name, old, torch.full_like(wanted, ord("?")), rows, {0: 1, 2: 0}, (2, 3))
    assert merged.tolist() == wanted.tolist()
