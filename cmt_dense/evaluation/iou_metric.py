"""mmseg's IoU metric, with each class's figure kept."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from mmseg import evaluation

from cmt_dense.media.masks import write_mask


class IoUMetric(evaluation.IoUMetric):
    """Adds `IoU/<class>`, for each class that the labels or the predictions hold.

    The PNGs in `output_dir` use the values of the data's own masks.
    """

    def __init__(self, output_dir: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.png_dir = output_dir
        self._images: dict[str, Path] = {}  # by the name of their PNG

    def reserve_names(self, images: Iterable[Path]) -> None:
        """Names all the PNGs at once, since each process of a test sees only some of the images."""
        for image in images:
            self._name_for(image)

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        super().process(data_batch, data_samples)
        if self.png_dir is None:
            return
        Path(self.png_dir).mkdir(parents=True, exist_ok=True)
        for sample in data_samples:
            numbers = sample["pred_sem_seg"]["data"].long().cpu().numpy()
            path = Path(self.png_dir, self._name_for(Path(sample["img_path"])))
            write_mask(path, numbers.reshape(numbers.shape[-2:]), self.dataset_meta)

    def _name_for(self, image: Path) -> str:
        """Returns the image's own name, after as many of its folders as keep it apart."""
        parts = image.with_suffix("").parts
        names = ["_".join(parts[-count:]) + ".png" for count in range(1, len(parts))]
        names.append(f"{image.name}.png")
        return next((n for n in names if self._images.setdefault(n, image) == image), names[-1])

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        metrics = super().compute_metrics(results)
        if metrics:
            overlaps, unions = (torch.stack([row[n] for row in results]).sum(0) for n in (0, 1))
            names = self.dataset_meta["classes"]
            for name, overlap, union in zip(names, overlaps, unions, strict=True):
                if union > 0:
                    metrics[f"IoU/{name}"] = 100 * overlap / union
        return {name: round(float(value), 2) for name, value in metrics.items()}
