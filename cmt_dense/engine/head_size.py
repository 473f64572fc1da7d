"""Sizes a config's heads to a number of classes."""

from mmengine.config import Config

from cmt_dense.engine.config_tree import dicts_in


def size_heads(cfg: Config, count: int) -> None:
    for part in dicts_in([cfg.model, cfg.get("data_preprocessor")]):
        if "num_things_classes" in part:  # mmdet's Mask2Former; COCO files hold things alone
            old = part["num_things_classes"] + part.get("num_stuff_classes", 0)
            part.update(num_things_classes=count, num_stuff_classes=0)
        elif "num_classes" in part:
            old, part["num_classes"] = part["num_classes"], count
            is_decode_head = "channels" in part
            if is_decode_head and old != count:
                part.pop("out_channels", None)
        else:
            continue
        if old == count:
            continue
        for loss in dicts_in(part):
            weights = loss.get("class_weight")
            if isinstance(weights, list | tuple) and len(weights) in (old, old + 1):
                # The old classes' weights mean nothing here. An extra one is for "no object".
                loss["class_weight"] = [1.0] * count + list(weights[old:])
