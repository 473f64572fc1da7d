"""Applies --arch and --backbone, which put another backbone under a config's neck and heads."""

from mmengine.config import Config

from cmt_dense import shipped
from cmt_dense.errors import UserError
from cmt_dense.models.timm_models import LOCAL_DIR, TimmBackbone, settings_of
from cmt_dense.models.variants import STRIDES, resolve_arch
from cmt_dense.models.weights import PUBLISHED_FILES
from cmt_dense.runs.config_tree import type_name
from cmt_dense.tasks.building import forget_pretrained
from cmt_dense.tasks.wiring import set_backbone_widths


def set_arch(cfg: Config, arch: str) -> None:
    """The parts that read the backbone are sized to match, and published weights follow."""
    backbone = _cmt_of(cfg, f"--arch {arch}")
    old, start = _widths(backbone), (backbone.get("init_cfg") or {}).get("checkpoint")
    backbone["arch"] = arch
    set_backbone_widths(cfg.model, old, _widths(backbone))
    if start in PUBLISHED_FILES.values() or (start == shipped.WEIGHTS and arch != shipped.ARCH):
        if arch not in PUBLISHED_FILES:
            # The shipped weights never follow: they have seen some of COCO's val images.
            choices = "shipped or none" if arch == shipped.ARCH else "none"
            raise UserError(
                f"--arch {arch}: has no published weights. Pass --pretrained {choices} too"
            )
        forget_pretrained(cfg)
        backbone["init_cfg"] = {"type": "Pretrained", "checkpoint": PUBLISHED_FILES[arch]}


def set_timm_backbone(cfg: Config, name: str) -> None:
    """It gives the strides that CMT gave, and the images are normalised as its weights need."""
    if type_name(cfg.model.get("backbone", {})) == "TimmBackbone":  # as in a stored run
        return
    cmt, settings = _cmt_of(cfg, f"--backbone {name}"), settings_of("--backbone", name)
    is_local = name.startswith(LOCAL_DIR)
    model_name = settings["architecture"] if is_local else name.removeprefix("timm/")
    strides = [STRIDES[index] for index in cmt.get("out_indices", range(4))]
    set_backbone_widths(cfg.model, _widths(cmt), TimmBackbone(model_name, strides).out_channels)
    forget_pretrained(cfg)
    cfg.model.backbone = {
        "type": "cmt_dense.TimmBackbone",
        "model_name": model_name,
        "strides": strides,
        "pretrained": name if is_local else True,
        "norm_eval": cmt.get("norm_eval", False),
    }
    for part in filter(None, (cfg.model.get("data_preprocessor"), cfg.get("data_preprocessor"))):
        part.update({key: [round(255 * x, 3) for x in settings[key]] for key in ("mean", "std")})
        part["to_rgb" if "to_rgb" in part else "bgr_to_rgb"] = True


def _cmt_of(cfg: Config, asked: str) -> dict:
    if type_name(backbone := cfg.model.get("backbone", {})) != "CMT":
        raise UserError(f"{asked}: the backbone of {cfg.filename} is not CMT")
    return backbone


def _widths(cmt: dict) -> list[int]:
    widths = resolve_arch(cmt.get("arch", "s")).widths
    return [widths[index] for index in cmt.get("out_indices", range(4))]
