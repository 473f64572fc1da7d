"""The ResNet that a model's receptive fields are set beside."""

from copy import deepcopy
from pathlib import Path

from mmdet.models.backbones import ResNet

from cmt_dense.analysis.maps.subject import (
    Subject,
    UntrainedModel,
    is_lone_checkpoint,
    load_subject,
)
from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.errors import UserError
from cmt_dense.models import CMT
from cmt_dense.models.normalization import PUBLISHED
from cmt_dense.models.weights import State, describe_mismatch, weights_in
from cmt_dense.tasks.wiring import set_backbone_widths


def load_resnet(source: str | Path | int, beside: Subject) -> Subject:
    """`source` is a depth, for random weights; ImageNet weights; or a work directory or config.

    The first two get the neck and heads of `beside`, with random weights.
    """
    if str(source).isdecimal():
        if int(str(source)) not in ResNet.arch_settings:
            raise UserError(f"--resnet {source}: the depths are {list(ResNet.arch_settings)}")
        return _under_the_heads_of(beside, int(str(source)))
    source = str(source)
    if not is_lone_checkpoint(source):
        return load_subject(source, device=str(beside.device))
    found = weights_in(read_checkpoint(source), source)
    found = {name.removeprefix("backbone."): tensor for name, tensor in found.items()}
    state = {name: t for name, t in found.items() if name.startswith(("conv1.", "bn1.", "layer"))}
    resnet = _under_the_heads_of(beside, _depth_of(state, source))
    wanted = resnet.backbone.state_dict()
    if mismatch := describe_mismatch(wanted, state):
        raise UserError(f"--resnet {source}: does not fit {resnet.name}: {mismatch}")
    resnet.backbone.load_state_dict(wanted | state)
    resnet.weights, resnet.normalization = source, PUBLISHED  # ImageNet's, as for CMT
    return resnet


def _depth_of(state: State, source: str) -> int:
    blocks = tuple(
        sum(f"layer{stage}.{block}.conv1.weight" in state for block in range(len(state)))
        for stage in range(1, 5)
    )
    expansion = 4 if "layer1.0.conv3.weight" in state else 1
    for depth, (block, counts) in ResNet.arch_settings.items():
        if (block.expansion, counts) == (expansion, blocks):
            return depth
    raise UserError(f"--resnet {source}: not a ResNet's weights under torchvision's names")


def _under_the_heads_of(other: Subject, depth: int) -> Subject:
    if other.host is None or not isinstance(other.backbone, CMT):
        resnet = ResNet(depth).to(other.device)
        resnet.eval()  # which returns None, in mmdet
        return Subject(resnet)
    cfg, stages = deepcopy(other.host.cfg), other.backbone.out_indices
    expansion = ResNet.arch_settings[depth][0].expansion
    widths = [64 * 2**stage * expansion for stage in stages]
    set_backbone_widths(cfg.model, other.backbone.out_channels, widths)
    cfg.model.backbone = {"type": "mmdet.ResNet", "depth": depth, "out_indices": stages}
    untrained = UntrainedModel(cfg, str(other.device))
    return Subject(untrained.model, has_random_heads=True, host=untrained)
