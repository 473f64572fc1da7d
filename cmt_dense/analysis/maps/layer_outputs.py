"""The maps that a model's stages and heads give, by name, from one pass."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from cmt_dense.models import CMT

Maps = dict[str, Tensor]  # each [1, channels, rows, columns]


def layer_outputs(model: Any, images: Tensor, attention_heads: bool = False) -> Maps:
    """Named "stage 1", "decode_head", "bbox_head /8" for stride 8, or "stage 2, head 1"."""
    backbone = getattr(model, "backbone", model)
    seen: dict[str, Any] = {}
    attended: Maps = {}

    def keep(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        seen[name] = output

    def keep_heads(name: str, heads: int, module: nn.Module, inputs: Any) -> None:
        for number, part in enumerate(inputs[0].permute(0, 3, 1, 2).chunk(heads, dim=1), 1):
            attended[f"{name}, head {number}"] = part

    with ExitStack() as hooks:
        hooks.enter_context(backbone.register_forward_hook(partial(keep, "backbone")))
        for number, stage in enumerate(_stages(backbone), 1):
            hooks.enter_context(stage.register_forward_hook(partial(keep, f"stage {number}")))
            if attention_heads and isinstance(backbone, CMT) and stage.blocks:
                lmhsa = stage.blocks[-1].lmhsa
                hook = partial(keep_heads, f"stage {number}", lmhsa.heads)
                hooks.enter_context(lmhsa.proj.register_forward_pre_hook(hook))
        features = model(images) if model is backbone else model.extract_feat(images)
    returned = enumerate(seen.pop("backbone"), 1)
    stages = seen or {f"stage {number}": level for number, level in returned if level.dim() == 4}
    return {**stages, **dict(_head_outputs(model, features)), **attended}


def _stages(backbone: Any) -> list[Any]:
    """Those that we can name. Of another backbone, we take the maps that it returns."""
    if isinstance(backbone, CMT):
        return list(backbone.stages)
    return [getattr(backbone, name) for name in getattr(backbone, "res_layers", ())]


def _head_outputs(model: Any, features: Any) -> Iterator[tuple[str, Tensor]]:
    """The class scores of each head that needs only maps. RoI and query heads need more."""
    for name, child in model.named_children():
        if not name.endswith("head"):
            continue
        is_list = isinstance(child, nn.ModuleList)
        for index, head in enumerate(child if is_list else [child]):
            if not _reads_only_maps(head):
                continue
            label, output = f"{name}[{index}]" if is_list else name, head(features)
            if hasattr(head, "prior_generator"):
                for (stride, _), scores in zip(
                    head.prior_generator.strides, output[0], strict=True
                ):
                    yield f"{label} /{stride}", scores
            elif isinstance(output, Tensor):
                yield label, output if output.dim() == 4 else output[..., None, None]


def _reads_only_maps(head: nn.Module) -> bool:
    parameters = inspect.signature(head.forward).parameters.values()
    needed = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    return len(needed) == 1 and needed != ["hidden_states"]  # DETR's reads its queries
