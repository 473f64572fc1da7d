"""mmpretrain's accuracy, for any number of classes, and with each class's figure."""

from typing import Any

import numpy as np
from mmengine.logging import print_log
from mmpretrain import evaluation


class Accuracy(evaluation.Accuracy):
    """Adds `accuracy/class/<name>` and their mean, `accuracy/mean_per_class`, in percent.

    A `topk` above 1 is left out unless there are more than k classes.
    """

    topk: tuple[int, ...]

    def compute_metrics(self, results: list[dict[str, Any]]) -> dict[str, float]:
        names = self.dataset_meta["classes"]
        self.topk = tuple(k for k in self.topk if k == 1 or k < len(names))
        metrics = super().compute_metrics(results)
        truth = np.array([int(row["gt_label"]) for row in results])
        is_right = truth == [int(row["pred_score"].argmax()) for row in results]
        by_class = {
            f"class/{names[label]}": 100 * float(is_right[truth == label].mean())
            for label in np.unique(truth)
        }
        metrics["mean_per_class"] = sum(by_class.values()) / len(by_class)
        figures = ", ".join(f"{name} {value:.2f}" for name, value in metrics.items())
        print_log(f"Accuracy on {len(truth)} images: {figures}", "current")
        return metrics | by_class
