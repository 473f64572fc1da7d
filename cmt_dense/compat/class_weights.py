"""Makes mmseg's `CrossEntropyLoss(class_weight=…)` work where some pixels are ignored.

It looks up a weight for the ignored label too, and raises IndexError. Can go when mmseg skips it.
"""

from typing import Any

from torch import Tensor


def install() -> None:
    """Affects the losses built from now on."""
    from mmseg.models.losses import cross_entropy_loss

    stock = cross_entropy_loss.cross_entropy
    if stock.__module__ == __name__:
        return

    def cross_entropy(pred: Tensor, label: Tensor, *args: Any, **options: Any) -> Tensor:
        weights = options.get("class_weight")
        averages = options.get("reduction", "mean") == "mean" and options.get("avg_factor") is None
        if weights is not None and averages:
            options["avg_factor"] = weights[label[label != options.get("ignore_index", -100)]].sum()
        return stock(pred, label, *args, **options)

    cross_entropy_loss.cross_entropy = cross_entropy
