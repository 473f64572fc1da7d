"""CMT as an OpenMMLab backbone."""

import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, overload

import torch
from mmengine.logging import print_log
from mmengine.model import BaseModule, PretrainedInit, initialize
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cmt_dense.compat.checkpoint import DownloadError, read_checkpoint
from cmt_dense.errors import UserError
from cmt_dense.models.backbone.block import Block
from cmt_dense.models.backbone.dilation import OFFSETS, interleaved, shifted_copies
from cmt_dense.models.backbone.irffn import IRFFN
from cmt_dense.models.backbone.lmhsa import LMHSA
from cmt_dense.models.backbone.position_bias import BIAS_RESIZES, PositionBias
from cmt_dense.models.backbone.stage import Stage
from cmt_dense.models.backbone.stem import PatchStem, Stem
from cmt_dense.models.layers import NormConfig, padded
from cmt_dense.models.normalization import Normalization
from cmt_dense.models.variants import STRIDES, Arch, Design, resolve_arch, strides_of
from cmt_dense.models.weights import (
    DEFAULT_WEIGHTS,
    fill_backbone,
    input_channels_in,
    load_backbone_weights,
    variant_in,
)
from cmt_dense.run_files import starting_weights

_VERSIONS_OF_A_BLOCK = 64


class FeatureInfo:
    """Describes the backbone's stages, as timm's `feature_info` does.

    Each item has a stage's `num_chs`, its stride as `reduction`, and its `module`'s name. Without
    a stage's index, the methods return a list for the stages that the backbone outputs.
    """

    def __init__(
        self, widths: Sequence[int], strides: Sequence[int], out_indices: Sequence[int]
    ) -> None:
        self.out_indices = tuple(out_indices)
        self.info = [
            {"num_chs": widths[n], "reduction": strides[n], "module": f"stages.{n}", "index": n}
            for n in range(max(out_indices) + 1)
        ]

    def __len__(self) -> int:
        return len(self.info)

    def __getitem__(self, stage: int) -> dict[str, Any]:
        return self.info[stage]

    def get_dicts(self) -> list[dict[str, Any]]:
        return [self[stage] for stage in self.out_indices]

    def get(self, key: str, idx: int | None = None) -> Any:
        return [each[key] for each in self.get_dicts()] if idx is None else self[idx][key]

    @overload
    def channels(self) -> list[int]: ...
    @overload
    def channels(self, idx: int) -> int: ...
    def channels(self, idx: int | None = None) -> Any:
        return self.get("num_chs", idx)

    @overload
    def reduction(self) -> list[int]: ...
    @overload
    def reduction(self, idx: int) -> int: ...
    def reduction(self, idx: int | None = None) -> Any:
        return self.get("reduction", idx)

    def module_name(self, idx: int | None = None) -> Any:
        return self.get("module", idx)


@MODELS.register_module()
class CMT(BaseModule):
    """The backbone of Guo et al., "CMT: Convolutional Neural Networks Meet Vision Transformers".

    It takes NCHW images of any size, and returns a tuple of maps at strides 4, 8, 16 and 32.

    Args:
        arch: "n", "micro", "ti", "xs", "s", "b", or a dict with the fields of `Arch`.
        bias_resize: "grid" resizes the bias over its query and key grids; "flat" resizes the
            [queries, keys] matrix as an image.
        max_keys: Averages the keys of a larger image down to this many, so that time grows only
            with the pixels. An image has a key for every 32×32 pixels. It adds no parameters.
        in_channels: The number of image channels. RGB weights are adapted to it as they are loaded.
        out_indices: The stages to return. Those after the last one are not built.
        output_stride: 16 or 8 dilates the later stages, so that no map is coarser than that. It
            adds no parameters.
        frozen_stages: -1 freezes nothing, 0 the stem, and n the stem and the first n stages.
        norm_eval: Keeps BatchNorm's statistics fixed in training.
        norm_cfg: The layer used wherever the paper has BatchNorm.
        drop_path_rate: The drop path rate of the last block. The rate rises linearly from 0.
        with_cp: Recomputes each block in the backward pass, to save memory.
        init_cfg: With `type="Pretrained"`, `init_weights()` loads `checkpoint` strictly.
        pretrained: mmseg's older way to name that checkpoint, or True for the variant's published
            one. `init_cfg` wins over it. `from_pretrained` builds and loads in one call.
        check_normalization: Refuses the published weights in a model that normalises its images
            differently from the authors' training.
        lpu: False leaves out the local perception units. This and the next three are the paper's
            ablations, whose weights must be trained anew.
        ffn: "irffn", "no_shortcut" for one without its inner shortcut, or "plain".
        position_bias: False leaves out attention's bias.
        stem: "conv", or "patch" for a single 4×4 convolution of stride 4.
    """

    is_init: bool
    is_fused = False
    _awaits_weights = False
    host_normalization: Normalization | None = None  # set when a model takes this backbone

    def __init__(
        self,
        arch: str | Mapping[str, Any] | Arch = "s",
        *,
        bias_resize: str = "grid",
        max_keys: int | None = None,
        in_channels: int = 3,
        out_indices: Sequence[int] = (0, 1, 2, 3),
        output_stride: int = 32,
        frozen_stages: int = -1,
        norm_eval: bool = False,
        norm_cfg: NormConfig | None = None,
        drop_path_rate: float = 0.0,
        with_cp: bool = False,
        init_cfg: dict[str, Any] | list[dict[str, Any]] | None = None,
        pretrained: str | os.PathLike | bool | None = None,
        check_normalization: bool = True,
        lpu: bool = True,
        ffn: str = "irffn",
        position_bias: bool = True,
        stem: str = "conv",
    ) -> None:
        super().__init__(init_cfg or _init_cfg_for(pretrained, arch))
        self._awaits_weights = bool(self.init_cfg)
        self.check_normalization = check_normalization
        self.arch = resolve_arch(arch)
        self.design = Design(lpu, ffn, position_bias, stem)
        self.strides = strides_of(output_stride)
        if bias_resize not in BIAS_RESIZES:
            raise UserError(f"bias_resize must be one of {BIAS_RESIZES}, not {bias_resize!r}")
        if not (
            isinstance(out_indices, Sequence) and out_indices and {*out_indices} <= {0, 1, 2, 3}
        ):
            raise UserError(f"out_indices must be a list of stages 0 to 3, not {out_indices!r}")
        if max_keys is not None and (type(max_keys) is not int or max_keys < 1):
            raise UserError(f"max_keys must be a positive integer or None, not {max_keys!r}")
        if frozen_stages not in range(-1, 5):
            raise UserError(f"frozen_stages must be from -1 to 4, not {frozen_stages!r}")
        if not 0 <= drop_path_rate < 1:
            raise UserError(f"drop_path_rate must be in [0, 1), not {drop_path_rate!r}")
        self.max_keys = max_keys
        self.in_channels = in_channels
        self.out_indices = tuple(out_indices)
        self.out_channels = tuple(self.arch.widths[index] for index in out_indices)
        self.feature_info = FeatureInfo(self.arch.widths, self.strides, out_indices)
        self.frozen_stages = frozen_stages
        self.norm_eval = norm_eval

        norm_cfg = norm_cfg or {"type": "BN"}
        depths = self.arch.depths
        rates = torch.linspace(0, drop_path_rate, sum(depths), device="cpu").split(list(depths))
        self.stem = (
            Stem(in_channels, self.arch.stem_width, norm_cfg)
            if stem == "conv"
            else PatchStem(in_channels, self.arch.widths[0])
        )
        self.stages = nn.ModuleList(
            Stage(
                self.arch,
                index,
                bias_resize,
                rates[index].tolist(),
                norm_cfg,
                with_cp,
                self.design,
                OFFSETS ** self._dilations(index),
            )
            for index in range(max(out_indices) + 1)
        )
        self.apply(_init_for_training_from_scratch)
        for part in self._frozen_parts():
            part.requires_grad_(False)
        self.train()

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str] = "s", **options: Any) -> Self:
        """Builds a backbone with a variant's weights, or those of a file, URL or work directory.

        The weights of "micro" ship with the package. The authors' are downloaded.

        `options` go to the constructor. The variant is inferred from the weights; for a custom
        architecture, pass `arch`. With `in_channels`, RGB weights are adapted, so that a grey
        image repeated over the channels gives the features that it gave as RGB.
        """
        source = DEFAULT_WEIGHTS.get(source := os.fspath(source), source)
        if Path(source).is_dir():
            source = str(starting_weights(Path(source)))
        try:
            checkpoint = read_checkpoint(source)
        except DownloadError as error:
            raise DownloadError(
                f"{error}. Fetch the file another way, and pass its path"
            ) from error
        if "arch" not in options:
            options["arch"] = variant_in(checkpoint, source, "Pass its arch too")
        options.setdefault("in_channels", input_channels_in(checkpoint, source))
        backbone = cls(init_cfg={"type": "Pretrained", "checkpoint": source}, **options)
        fill_backbone(backbone, backbone.arch, checkpoint, source)
        backbone.is_init = True
        return backbone

    def init_weights(self) -> None:
        """Applies `init_cfg`. Without one, the constructor's random weights stay."""
        if self.is_init:
            return
        pretrained, others = _sorted_entries(self.init_cfg)
        initialize(self, others)
        for entry in pretrained:
            if not entry.get("checkpoint"):
                raise UserError(f"init_cfg {dict(entry)} names no checkpoint")
            inputs = self.host_normalization if self.check_normalization else None
            load_backbone_weights(self, self.arch, entry["checkpoint"], entry.get("prefix"), inputs)
        self.is_init = True

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if images.dim() != 4 or images.shape[1] != self.in_channels:
            raise UserError(
                f"CMT takes [batch, {self.in_channels}, height, width], not {list(images.shape)}"
            )
        self._warn_if_unloaded()
        height, width = images.shape[2:]
        x = padded(images, STRIDES[-1])
        x = self.stem(x.contiguous(memory_format=torch.channels_last))
        maps = []
        for index, (stage, stride) in enumerate(zip(self.stages, self.strides, strict=False)):
            if dilations := self._dilations(index):
                # The second shift goes the other way, which keeps each cell over its own pixels.
                x = shifted_copies(x, is_backwards=dilations == 2)
            x = whole = stage(x, self.max_keys)
            for _ in range(dilations):
                whole = interleaved(whole)
            rows, columns = ((side + stride - 1) // stride for side in (height, width))
            maps.append(whole[..., :rows, :columns])
        # Some necks and heads call view() on these, which needs the contiguous layout.
        return tuple(maps[index].contiguous() for index in self.out_indices)

    def stages_with_blocks(self) -> list[int]:
        """Returns the indices of the stages with blocks. The first may have none, as in "micro"."""
        return [index for index in range(len(self.stages)) if self.arch.depths[index]]

    def compile_blocks(self, **options: Any) -> Self:
        """Applies torch.compile to each block, in place. A stage's blocks share their code.

        That compiles far sooner than the whole backbone, and the parameters keep their names.
        `options` go to torch.compile.
        """
        # A block is compiled again for each stage, mode and precision, and for sides of length 1.
        settings = torch._dynamo.config
        settings.recompile_limit = max(settings.recompile_limit, _VERSIONS_OF_A_BLOCK)
        for module in self.modules():
            if isinstance(module, Block):
                module.compile(**{"dynamic": True, **options})
        return self

    def fuse(self) -> Self:
        """Merges BatchNorms into the convolutions, in place, for inference alone."""
        if self.training:
            raise UserError("fuse() is for inference: call eval() first")
        if not self.is_fused:
            self._warn_if_unloaded()
            self.is_fused = True
            self.requires_grad_(False)
            for module in list(self.modules()):
                if isinstance(module, LMHSA | IRFFN):
                    module.fuse()
        return self

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._refuse_if_fused("train")
        super().train(mode)
        for part in self._frozen_parts():
            part.eval()
        if self.norm_eval:
            for module in self.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not keep_vars:  # tracers pass keep_vars=True, only to learn the parameters' names
            self._refuse_if_fused("be saved")
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._refuse_if_fused("load weights")
        self._awaits_weights = False
        super()._load_from_state_dict(*args, **kwargs)

    def _warn_if_unloaded(self) -> None:
        if self._awaits_weights and not torch.compiler.is_compiling():
            self._awaits_weights = False
            for entry in _sorted_entries(self.init_cfg)[0]:
                warnings.warn(
                    f"CMT is running on random weights: {entry.get('checkpoint')} is loaded only "
                    "by init_weights(). Call that first, or build it with CMT.from_pretrained()",
                    stacklevel=2,
                )

    def _refuse_if_fused(self, action: str) -> None:
        if self.is_fused:
            raise UserError(
                f"a fused CMT cannot {action}, since its layers are merged. "
                "Keep the original, and fuse a copy: copy.deepcopy(backbone).fuse()"
            )

    def _dilations(self, stage: int) -> int:
        """Returns how many of the stages up to this one keep their resolution."""
        return (STRIDES[stage] // self.strides[stage]).bit_length() - 1

    def _frozen_parts(self) -> list[nn.Module]:
        return [self.stem, *self.stages][: self.frozen_stages + 1]


def fuse_backbones(model: nn.Module) -> None:
    """Puts a whole model in eval mode, and fuses any CMT in it."""
    model.eval()
    for module in list(model.modules()):
        if isinstance(module, CMT):
            module.fuse()


def compile_backbones(model: nn.Module) -> None:
    backbones = [module for module in model.modules() if isinstance(module, CMT)]
    if not backbones:
        raise UserError("--compile is for CMT's blocks, and this model has another backbone")
    for backbone in backbones:
        backbone.compile_blocks()


def _sorted_entries(init_cfg: Any) -> tuple[list[Any], list[Any]]:
    """Splits the entries of `init_cfg` into those that load a checkpoint and the others."""
    entries = [init_cfg] if isinstance(init_cfg, Mapping) else init_cfg or []
    loading = [e for e in entries if e.get("type", "Pretrained") in ("Pretrained", PretrainedInit)]
    return loading, [entry for entry in entries if entry not in loading]


def _init_cfg_for(pretrained: Any, arch: Any) -> dict[str, Any] | None:
    if pretrained is True:
        if not isinstance(arch, str) or arch not in DEFAULT_WEIGHTS:
            raise UserError(f"pretrained=True needs an arch of {list(DEFAULT_WEIGHTS)}")
        pretrained = DEFAULT_WEIGHTS[arch]
    pretrained = pretrained and os.fspath(pretrained)
    # Stock mmseg configs name their ResNet's weights outside the backbone, so a swap keeps them.
    if pretrained and pretrained.startswith(("open-mmlab://", "torchvision://", "mmcls://")):
        print_log(
            f"CMT starts from random weights: pretrained={pretrained!r} is another backbone's. "
            "Name CMT's in the backbone's init_cfg",
            "current",
            level=logging.WARNING,
        )
        return None
    return {"type": "Pretrained", "checkpoint": pretrained} if pretrained else None


def _init_for_training_from_scratch(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight, std=0.02)
        nn.init.zeros_(module.bias)
    elif isinstance(module, PositionBias):
        # The authors' std of 1 swamps the attention scores until long training has decayed it.
        nn.init.normal_(module.table, std=0.02)
    elif isinstance(module, IRFFN):
        # Each block starts near the identity, which short schedules need.
        gain = getattr(module.project_norm, "weight", None)
        if gain is not None:
            nn.init.constant_(gain, 0.1)
