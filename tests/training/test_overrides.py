import pytest

from cmt_dense.runs.overrides import idle_overrides
from cmt_dense.tasks.setup import load_config


@pytest.fixture(scope="module")
def values():
    return load_config("mask_rcnn_cmt_ti_small").to_dict()


@pytest.mark.parametrize(
    ("key", "nearest"),
    [
        ("optimizer.lr", "optim_wrapper.optimizer.lr"),
        ("epochs", "train_cfg.max_epochs"),  # which the config has, as a variable
        ("batch_size", "_dataloader.batch_size"),
        ("train_datalaoder.batch_size", "train_dataloader.batch_size"),
        ("load_form", "load_from"),
        ("model.test_cfg.score_thr", "model.test_cfg.rcnn.score_thr"),
        ("model.test_cfg.rcnn.score_thresh", "model.test_cfg.rcnn.score_thr"),
        ("auto_scale_lr.enabled", "auto_scale_lr.enable"),
    ],
)
def test_a_key_that_nothing_reads_gets_the_nearest_real_one(key, nearest, values):
    (warning,) = idle_overrides(values, [key])
    assert warning.endswith(nearest)


def test_real_keys_get_no_warning_even_where_they_are_new(values):
    keys = ["model.backbone.with_cp", "randomness.seed", "train_dataloader.pin_memory", "load_from"]
    keys += ["train_dataloader.dataset.pipeline.2.scale", "model.backbone.init_cfg.checkpoint"]
    keys += ["test_evaluator.outfile_prefix", "find_unused_parameters", "train_cfg.val_begin"]
    assert idle_overrides(values, keys) == []
