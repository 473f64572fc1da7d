"""mmdet's backbones that CMT is measured against, given the same kernels and layout as CMT.

As mmdet ships them, PVT and Swin build all their scores, and PVT copies each wide map twice.
Beating that would say little about the architectures.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn import fuse_conv_bn
from mmdet.models import backbones
from mmdet.models.backbones.pvt import MixFFN, SpatialReductionAttention
from mmdet.models.backbones.swin import WindowMSA
from torch import Tensor, nn

from cmt_dense.models.layers import Pointwise

_BUILDERS = {
    "pvtv2-b2": partial(
        backbones.PyramidVisionTransformerV2,
        num_layers=[3, 4, 6, 3],
        embed_dims=64,
        drop_path_rate=0.0,
    ),
    "swin-t": partial(backbones.SwinTransformer, drop_path_rate=0.0),
    "resnet-50": partial(backbones.ResNet, 50, norm_eval=False),
}
WIDTHS = {
    "pvtv2-b2": [64, 128, 320, 512],
    "swin-t": [96, 192, 384, 768],
    "resnet-50": [256, 512, 1024, 2048],
}


def stock_peer(name: str) -> Any:
    return _BUILDERS[name]()


def tuned(peer: Any) -> Any:
    """Gives a peer fused attention, channels-last maps and fast 1×1 kernels, in place.

    In eval mode, it also merges the BatchNorms into the convolutions.
    """
    if not peer.training:
        fuse_conv_bn(peer)
    for module in peer.modules():
        if type(module) in _FORWARDS:
            module.forward = partial(_FORWARDS[type(module)], module)
        elif isinstance(module, nn.Conv2d) and module.kernel_size == module.stride == (1, 1):
            module.__class__ = Pointwise
    peer.register_forward_pre_hook(lambda _, x: x[0].contiguous(memory_format=torch.channels_last))
    return peer


def _as_map(tokens: Tensor, shape: tuple[int, int]) -> Tensor:
    return tokens.reshape(-1, *shape, tokens.shape[2]).permute(0, 3, 1, 2)


def _as_tokens(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def _pvt_ffn(ffn: Any, x: Tensor, shape: tuple[int, int], identity: Tensor) -> Tensor:
    return identity + _as_tokens(ffn.layers(_as_map(x, shape)))


def _pvt_attention(layer: Any, x: Tensor, shape: tuple[int, int], identity: Tensor) -> Tensor:
    reduced = layer.norm(_as_tokens(layer.sr(_as_map(x, shape)))) if layer.sr_ratio > 1 else x
    stock = layer.attn
    parts = zip(
        (x, reduced, reduced),
        stock.in_proj_weight.chunk(3),
        stock.in_proj_bias.chunk(3),
        strict=True,
    )
    q, k, v = (
        F.linear(*part).unflatten(2, (stock.num_heads, -1)).transpose(1, 2) for part in parts
    )
    attended = F.scaled_dot_product_attention(q, k, v)
    return identity + stock.out_proj(attended.transpose(1, 2).reshape(x.shape))


def _swin_attention(layer: Any, x: Tensor, mask: Tensor | None = None) -> Tensor:
    q, k, v = layer.qkv(x).unflatten(2, (3, layer.num_heads, -1)).permute(2, 0, 3, 1, 4)
    bias = layer.relative_position_bias_table[layer.relative_position_index].permute(2, 0, 1)[None]
    if mask is not None:
        bias = (bias + mask[:, None]).repeat(len(x) // len(mask), 1, 1, 1)
    attended = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype).contiguous())
    return layer.proj(attended.transpose(1, 2).reshape(x.shape))


_FORWARDS: dict[type, Any] = {
    MixFFN: _pvt_ffn,
    SpatialReductionAttention: _pvt_attention,
    WindowMSA: _swin_attention,
}
