"""What can be known of CUDA and Apple silicon without either.

A `meta` tensor has no values, so whatever would wait for a GPU's raises an error on it.
"""

import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from mmengine.device import get_device
from mmengine.logging import MessageHub
from mmengine.registry import MODELS
from mmseg.models.losses import accuracy
from torch.overrides import TorchFunctionMode

from cmt_dense import CMT
from cmt_dense.compat import devices as unread_scalars
from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.compat.devices import running_on, send_without_waiting
from cmt_dense.compat.mmseg_patches import pixel_accuracy
from cmt_dense.runner import batches, loops, runner
from cmt_dense.runner import runner as cuda_settings
from cmt_dense.runner import steps as divergence
from cmt_dense.shipped import config_names
from cmt_dense.tasks.building import device_for_run
from cmt_dense.tasks.setup import load_config
from tests.helpers import TINY, cli, configured, metrics_of, quick_train, tiny_config


class NoListIndices(TorchFunctionMode):
    """A list of indices is copied to the GPU first, and that copy waits."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.__getitem__ and not args[0].is_cpu:
            parts = args[1] if isinstance(args[1], tuple) else args[1:]
            assert not any(isinstance(part, list) for part in parts)
        return function(*args, **kwargs or {})


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr("mmengine.device.utils.DEVICE", "mps")


def test_a_detector_runs_on_the_cpu_of_a_mac(mac, shapes, capsys):
    assert quick_train(tiny_config("."), shapes, "run") == 0
    assert cli("test", "run") == 0
    assert cli("predict", "run", shapes / "val", "--device", "mps") == 0
    assert capsys.readouterr().err.count("running on the CPU, since mmdet") == 3
    assert get_device() == "mps"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("transposed_cmt_ti_small", "mps"),
        ("classifier_cmt_ti_small", "mps"),
        ("upernet_cmt_s_ade20k", "cpu"),
    ],
)
def test_other_models_take_mps_where_it_has_their_layers(name, expected, mac, monkeypatch):
    cfg = load_config(name)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    assert device_for_run(None, cfg, "none").type == expected
    assert device_for_run(None, cfg, "pytorch").type == "cpu"


def test_fusing_on_mps_asks_for_no_float64():
    class OnMps(torch.Tensor):  # fake tensors need a PyTorch that was built for the device
        device = torch.device("mps")

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            assert function.__name__ == "__get__" or getattr(result, "dtype", None) != torch.float64
            return result

    backbone = CMT(TINY).eval().requires_grad_(False)
    for module in backbone.modules():
        for tensors in (module._parameters, module._buffers):
            tensors.update({name: tensor.as_subclass(OnMps) for name, tensor in tensors.items()})
    assert isinstance(backbone.fuse().stages[0].blocks[0].irffn.scale, OnMps)


@pytest.mark.parametrize(
    ("base", "data", "extra"),
    [
        ("transposed_cmt_ti_small", "masks", ""),
        ("dilated_cmt_ti_small", "masks", "accumulate = 2"),
        ("transposed_cmt_s_ade20k", "masks", "model.update(auxiliary_head=dict(in_channels=16))"),
    ],
    ids=["Muon and clipping", "in parts", "the full recipe"],
)
def test_a_segmenters_step_never_waits_for_the_device(base, data, extra, request, monkeypatch):
    class Enough(Exception):
        pass

    def count(loop, epoch):
        if loop._iter == 1:
            raise Enough

    workers = {f"train_dataloader.{name}": 0 for name in ("num_workers", "persistent_workers")}
    options = dict(
        data=request.getfixturevalue(data),
        pretrained="none",
        image_size=(64, 64),
        batch_size=2,
        cfg_options=workers,
    )
    with running_on(torch.device("meta")):
        built = runner.build_runner(configured(tiny_config(".", base, extra), **options).cfg)
        send_without_waiting(built.model.data_preprocessor)
        monkeypatch.setattr(built, "_init_model_weights", lambda: None)  # which logs their means
        monkeypatch.setattr(loops.ResumableLoop, "_save_if_due", count)
        with NoListIndices(), pytest.raises(Enough):
            built.train()
    assert {"train/loss", "train/decode.acc_seg"} <= {row[0] for row in built.message_hub._unread}


def test_scalars_are_fetched_together_and_in_order_once_they_are_read(monkeypatch):
    fetches, fetch = [], unread_scalars.floats_of
    monkeypatch.setattr(unread_scalars, "_is_remote", lambda x: isinstance(x, torch.Tensor))
    monkeypatch.setattr(unread_scalars, "floats_of", lambda x: fetches.append(len(x)) or fetch(x))
    hub = unread_scalars.PatientHub.get_instance("unread")
    for value in (1, torch.tensor(2.0), 3, torch.tensor([4.0])):
        hub.update_scalar("train/loss", value)
    assert (MessageHub.get_current_instance(), fetches) == (hub, [])
    assert hub.state_dict()["log_scalars"]["train/loss"].data[0].tolist() == [1, 2, 3, 4]
    assert fetches == [2]


def test_a_loss_that_is_read_late_still_names_its_step():
    class Remote(torch.Tensor):
        is_cpu = False

    watch = divergence.LossWatch(None)
    for step, loss in enumerate([1.0, torch.nan, torch.nan]):
        batch = {"data_samples": [{"img_path": f"{step}.png"}]}
        watch.add({"loss": torch.tensor(loss).as_subclass(Remote)}, batch, f"step {step}")
    with pytest.raises(divergence.Diverged, match=r"loss is nan, on 1\.png") as caught:
        watch.check()
    assert caught.value.where == "step 1"


@pytest.mark.parametrize(
    "settings",
    [
        dict(type="mmdet.DetDataPreprocessor", bgr_to_rgb=True),
        dict(type="mmseg.SegDataPreProcessor", bgr_to_rgb=True),
        dict(type="mmpretrain.ClsDataPreprocessor", to_rgb=True),
        dict(type="mmseg.SegDataPreProcessor"),
    ],
    ids=["mmdet", "mmseg", "mmpretrain", "left as BGR"],
)
def test_a_batch_sent_without_waiting_is_the_same_batch(settings):
    stock, ours = (MODELS.build(dict(settings, mean=[1, 2, 3], std=[4, 5, 6])) for _ in range(2))
    send_without_waiting(ours)
    for images in (list(torch.rand(2, 3, 8, 8)), torch.rand(2, 3, 8, 8)):
        batch = {"inputs": images, "data_samples": None}
        assert torch.equal(ours(batch, False)["inputs"], stock(batch, False)["inputs"])
    with NoListIndices():
        assert ours.to("meta")(batch, False)["inputs"].is_meta


@pytest.mark.parametrize("ignored", [None, 2])
def test_the_logged_pixel_accuracy_is_mmsegs(ignored):
    logits, labels = torch.randn(2, 4, 9, 7), torch.randint(4, (2, 9, 7))
    expected = accuracy(logits, labels, ignore_index=ignored)
    torch.testing.assert_close(pixel_accuracy(logits, labels, ignored), expected)


def test_labels_are_pinned_with_the_images(masks, monkeypatch):
    cfg = configured(tiny_config(".", "transposed_cmt_ti_small"), data=masks).cfg
    batch = next(iter(runner.build_runner(cfg).train_dataloader))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))
    pinned = batches.pin_memory(batches._Parcel(batch)).batch
    assert pinned["inputs"][0].is_meta
    assert pinned["data_samples"][0].gt_sem_seg.data.is_meta


@pytest.fixture
def large_machine(monkeypatch):
    monkeypatch.setattr(cuda_settings, "_spare_cores", lambda: 15)
    monkeypatch.setattr(cuda_settings, "_has_shared_memory", lambda: True)


@pytest.mark.parametrize("name", [name for name in config_names() if "_cmt_xs" not in name])
def test_on_cuda_a_shipped_config_gets_workers_and_pinned_memory(name, large_machine):
    cuda_settings.set_for_cuda(cfg := load_config(name))
    loader, optimizer = cfg.train_dataloader, cfg.optim_wrapper.optimizer
    assert (loader.num_workers, loader.pin_memory, loader.persistent_workers) == (8, True, True)
    assert optimizer.get("fused", False) == (optimizer.type == "AdamW")


def test_on_cuda_a_users_own_number_of_workers_stays(large_machine):
    inherited = load_config(tiny_config(".", extra="train_dataloader = dict(num_workers=3)"))
    flagged = load_config(tiny_config("."), {"train_dataloader.num_workers": 0})
    for cfg, workers in ((inherited, 3), (flagged, 0)):
        cuda_settings.set_for_cuda(cfg)
        assert cfg.train_dataloader.num_workers == workers


def test_a_resumed_optimizer_keeps_this_machines_kernels_and_its_counters_on_the_host(
    shapes, device, monkeypatch
):
    config = tiny_config(".", extra="optim_wrapper = dict(optimizer=dict(fused=False))")
    assert quick_train(config, shapes, "run", "--device", device, epochs=2) == 0
    Path("run/epoch_2.pth").unlink()
    checkpoint = read_checkpoint("run/epoch_1.pth")
    for group in checkpoint["optimizer"]["param_groups"]:
        group["fused"] = True
    torch.save(checkpoint, "run/epoch_1.pth")
    seen, resume = [], runner.Runner.resume

    def as_on_a_gpu(self, filename):
        with running_on(torch.device("meta")):
            resume(self, filename)
        seen.append(self.optim_wrapper.optimizer)

    monkeypatch.setattr(runner.Runner, "resume", as_on_a_gpu)
    assert cli("train", "run", "--resume", "--device", device) == 0
    assert not any(group["fused"] for group in seen[0].param_groups)
    assert all(state["step"].is_cpu for state in seen[0].state.values())


@pytest.mark.cuda
@pytest.mark.parametrize("run", ["detector", "instance_segmenter", "segmenter", "classifier"])
def test_a_run_from_a_cpu_scores_and_predicts_on_cuda(run, shapes, request):
    run = shutil.copytree(request.getfixturevalue(run), Path("run"))
    assert cli("test", run, "--device", "cuda") == 0
    assert metrics_of(run / "test").keys() == metrics_of(run).keys()
    assert cli("predict", run, shapes / "val", "--device", "cuda") == 0


def test_the_reason_that_a_card_is_unused(monkeypatch):
    from cmt_dense.compat import devices

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "_has_nvidia_card", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA" in devices.obstacle_to_cuda()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "GTX 1080")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (6, 1))
    assert "GTX 1080 is older" in devices.obstacle_to_cuda()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 9))
    assert devices.obstacle_to_cuda() is None


@pytest.mark.parametrize(("free_bytes", "images"), [(4e9, 10), (80e9, 128)])
def test_a_gpu_is_timed_on_a_batch_that_its_memory_holds(free_bytes, images, monkeypatch):
    from cmt_dense.training import device

    monkeypatch.setattr(device, "get_device", lambda: "cuda")
    monkeypatch.setattr(device, "revert_sync_batchnorm", lambda model: Mock())
    monkeypatch.setattr(device, "_free_bytes", lambda: free_bytes)
    monkeypatch.setattr(device, "_speed_with", lambda _, n: device.Speed(n, 5000))
    # The rate is the busy batch's. The least step is that of 4 images, at 4 pixels a second.
    assert device.measure_speed({"type": torch.nn.Identity}) == (images, 5000, 192**2)


@pytest.mark.parametrize(("threads", "images"), [(1, 4), (2, 8), (64, 16)])
def test_a_cpu_is_timed_on_a_batch_that_keeps_its_threads_busy(threads, images, monkeypatch):
    from cmt_dense.training import device

    monkeypatch.setattr(device, "get_device", lambda: "cpu")
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(device, "_speed_with", lambda _, n: device.Speed(n))
    assert device.measure_speed({"type": torch.nn.Identity}) == (images, 0, 0)


@pytest.mark.cuda
def test_the_default_training_runs_on_cuda(shapes):
    flags = ("--pretrained", "shipped", "--epochs", 2, "--device", "cuda", "--work-dir", "run")
    assert cli("train", "--data", shapes, *flags) == 0
    assert "coco/bbox_mAP" in metrics_of("run")
