"""Uses timm's models: as a backbone under our heads, and as a teacher."""

import math
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cmt_dense.errors import UserError, first_line
from cmt_dense.models.layers import as_map, padded
from cmt_dense.models.normalization import PUBLISHED
from cmt_dense.models.variants import STRIDES

LOCAL_DIR = "local-dir:"
_ODD_SIDE = 96  # no multiple of the usual attention windows


class TimmBackbone(nn.Module):
    """Any timm model that gives a pyramid of maps, as an OpenMMLab backbone.

    Args:
        model_name: One of timm's own names, such as "resnet18.a1_in1k".
        strides: The strides of the maps to return.
        in_channels: The number of image channels. timm adapts RGB weights to it.
        pretrained: True for the weights of that name, or "local-dir:FOLDER" for fetched ones.
        norm_eval: Keeps the statistics of its BatchNorms as they are.
    """

    def __init__(
        self,
        model_name: str,
        strides: Sequence[int] = STRIDES,
        in_channels: int = 3,
        pretrained: bool | str | None = None,
        norm_eval: bool = False,
    ) -> None:
        super().__init__()
        if ":" in model_name:  # opening a stored run would otherwise fetch untrusted settings
            raise UserError(f"--backbone {model_name}: needs one of timm's own names")
        self.model_name = model_name
        self.strides = tuple(strides)
        self.norm_eval = norm_eval
        with torch.device("meta"):
            layout = _create("--backbone", model_name)
        options: dict[str, Any] = {"features_only": True, "in_chans": in_channels}
        if hasattr(getattr(layout, "patch_embed", None), "strict_img_size"):  # as Swin has
            options |= {"strict_img_size": False}
        own = [level["reduction"] for level in _levels_of(layout)]
        if missing := [stride for stride in strides if stride not in own]:
            raise UserError(
                f"--backbone {model_name}: gives no map at stride {missing[0]}, which the model "
                f"reads. It has strides {sorted(set(own))}, and needs to be a pyramid"
            )
        options["out_indices"] = [_nearest(stride, own) for stride in strides]
        source = pretrained if isinstance(pretrained, str) else model_name
        self.body = _create("--backbone", source, pretrained=bool(pretrained), **options)
        self.out_channels = tuple(self.body.feature_info.channels())

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        height, width = images.shape[2:]
        images = padded(images, STRIDES[-1]).contiguous(memory_format=torch.channels_last)
        maps = self.body(images)
        if getattr(self.body, "output_fmt", None) == "NHWC":
            maps = map(as_map, maps)
        return tuple(
            level[..., : (height + stride - 1) // stride, : (width + stride - 1) // stride]
            for level, stride in zip(maps, self.strides, strict=True)
        )

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.norm_eval:
            for module in self.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self


class Teacher:
    """A frozen timm model. It is not an `nn.Module`, so it stays out of checkpoints and DDP."""

    def __init__(self, name: str, strides: Sequence[int]) -> None:
        self._model = _create("--teacher", name, pretrained=True).eval()
        if not hasattr(self._model, "forward_intermediates"):
            raise UserError(f"--teacher {name}: timm gives no feature maps for this model")
        self._model.requires_grad_(False)
        settings = self._model.pretrained_cfg
        mean, std, our_mean, our_std = (
            torch.tensor(values)[:, None, None]
            for values in (settings["mean"], settings["std"], PUBLISHED.mean, PUBLISHED.std)
        )
        self._scale = our_std / 255 / std
        self._shift = (our_mean / 255 - mean) / std
        patch = getattr(getattr(self._model, "patch_embed", None), "patch_size", None)
        self._multiple = patch[0] if patch else 1
        self._fitted_to: tuple[Any, ...] = ()

        self._only_size: tuple[int, ...] = ()

        probe = torch.zeros(1, *settings["input_size"])
        # timm's Hiera refuses to normalise its last map.
        self._norm = type(self._model).__name__ != "Hiera"
        try:
            maps = self._maps(probe, None)
        except (AssertionError, RuntimeError, TypeError) as error:
            raise UserError(
                f"--teacher {name}: timm gives no feature maps for it ({first_line(error)[:200]})"
            ) from error
        try:
            self._maps(probe[..., :_ODD_SIDE, : 2 * _ODD_SIDE], None)
        except (AssertionError, RuntimeError):  # Hiera and MaxViT take only their own size
            self._only_size = tuple(probe.shape[2:])
        own_strides = [probe.shape[2] / level.shape[2] for level in maps]
        chosen = [_nearest(stride, own_strides) for stride in strides]
        self._indices = sorted(set(chosen))
        self._order = [self._indices.index(index) for index in chosen]
        self.widths = [maps[index].shape[1] for index in chosen]

    @torch.no_grad()
    def __call__(self, images: Tensor, sizes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Returns a feature map at each of `sizes`, for images that are normalised as for CMT."""
        maps = self._maps(images * self._scale.to(images) + self._shift.to(images), self._indices)
        return [_resized(maps[n], size) for n, size in zip(self._order, sizes, strict=True)]

    def _maps(self, images: Tensor, indices: list[int] | None) -> list[Tensor]:
        size = tuple(round(side / self._multiple) * self._multiple for side in images.shape[2:])
        size = self._only_size or size
        if (size, images.device) != self._fitted_to:
            self._fitted_to = (size, images.device)
            if hasattr(self._model, "set_input_size"):  # a transformer takes one size at a time
                self._model.set_input_size(img_size=size)
            self._model.to(images.device, memory_format=torch.channels_last)
        images = _resized(images, size).contiguous(memory_format=torch.channels_last)
        return self._model.forward_intermediates(
            images, indices=indices, norm=self._norm, intermediates_only=True
        )


def settings_of(flag: str, name: str) -> Mapping[str, Any]:
    """Returns timm's `pretrained_cfg` for a model, with the `mean` and `std` that it needs."""
    with torch.device("meta"):
        return _create(flag, name).pretrained_cfg


def _create(flag: str, name: str, **options: Any) -> Any:
    """Builds a timm model. `flag` is the option that named it, for messages."""
    if not find_spec("timm"):
        raise UserError(f"{flag} {name}: needs timm. Install it with: pip install timm")
    import timm

    try:
        return timm.create_model(name, **options)
    except Exception as error:  # the hub's errors share no narrower base
        raise UserError(
            f"{flag} {name}: cannot be loaded ({first_line(error)[:200]}). It takes the name of "
            f"a timm model, or {LOCAL_DIR}FOLDER for one that you have fetched"
        ) from error


def _levels_of(model: Any) -> list[dict[str, Any]]:
    levels = getattr(model, "feature_info", [])
    return list(getattr(levels, "info", levels))


def _nearest(stride: int, strides: Sequence[float]) -> int:
    """Returns the index of the map whose stride is closest. In a tie, the deepest one wins."""
    return min(range(len(strides)), key=lambda n: (abs(math.log(strides[n] / stride)), -n))


def _resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    if maps.shape[2:] == tuple(size):
        return maps
    return F.interpolate(maps.float(), tuple(size), mode="bilinear", antialias=True)
