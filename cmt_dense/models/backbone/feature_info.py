"""The widths and strides of a backbone's maps, in the form that timm's backbones give them."""

from collections.abc import Sequence
from typing import Any, overload

from cmt_dense.models.variants import STRIDES


class FeatureInfo:
    """An item is one stage: its `num_chs`, its stride as `reduction`, and its `module`'s name.

    Without a stage's index, the methods give a list for the stages that the backbone returns.
    """

    def __init__(self, widths: Sequence[int], out_indices: Sequence[int]) -> None:
        self.out_indices = tuple(out_indices)
        self.info = [
            {"num_chs": widths[n], "reduction": STRIDES[n], "module": f"stages.{n}", "index": n}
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
