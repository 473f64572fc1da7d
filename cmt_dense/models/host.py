"""Watches the detector or segmenter that CMT is put into.

A backbone is built from its own dict and sees no more of the config, and OpenMMLab's scripts run
no other code of ours. PyTorch's registration hook is the one place that sees the parts meet.
"""

from weakref import WeakKeyDictionary

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from cmt_dense.models.backbone import CMT
from cmt_dense.models.normalization import Normalization
from cmt_dense.models.widths import check_widths

_LIBRARIES = ("mmdet.", "mmseg.", "mmpretrain.")
_HEADS = ("decode_head", "auxiliary_head", "panoptic_head", "head")
# mmseg attaches a list of heads empty, and then fills it.
_head_lists: WeakKeyDictionary[nn.Module, tuple[str, CMT]] = WeakKeyDictionary()


def install() -> None:
    register_module_module_registration_hook(_on_attach)


def _on_attach(host: nn.Module, name: str, part: nn.Module | None) -> None:
    if name == "backbone" and isinstance(part, CMT):
        part.host_normalization = Normalization.of(getattr(host, "data_preprocessor", None))
    elif part is None:
        return
    elif isinstance(host, nn.ModuleList) and host in _head_lists:
        list_name, listed_on = _head_lists[host]
        check_widths(f"{list_name}[{name}]", part, listed_on)
    elif name == "neck" or (name in _HEADS and getattr(host, "neck", None) is None):
        backbone = getattr(host, "backbone", None)
        # A model of the user's own may do anything between its backbone and the next part.
        if isinstance(backbone, CMT) and type(host).__module__.startswith(_LIBRARIES):
            if isinstance(part, nn.ModuleList):
                _head_lists[part] = name, backbone
            else:
                check_widths(name, part, backbone)
