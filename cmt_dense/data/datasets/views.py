"""Random views of unlabelled images, each with the teacher's features for just that view."""

import json
import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import Dataset, get_worker_info

from cmt_dense.data.datasets.jitter import recoloured
from cmt_dense.errors import UserError
from cmt_dense.models.distiller import TARGET_STRIDE

INDEX_FILE = "index.json"
_SIDES = (0.35, 1.0)  # of a view, as shares of its image's shorter side
_STRETCH = 1.25
_COLOUR = 0.2
_KEPT_IMAGES = 600  # in memory, at about 1 MB each


class TeacherViews(Dataset):
    """Of the images and features that `pretrain` has stored in `folder`.

    The teacher sees each image once, whole. A view's target is the same part of its feature map.
    """

    def __init__(self, folder: str, side: int = 192) -> None:
        self.folder, self.side, self.metainfo = Path(folder), side, dict[str, Any]()
        if not (index := self.folder / INDEX_FILE).is_file():
            raise UserError(f"{index}: is missing. Repeat the `pretrain` command, with --resume")
        self.names = json.loads(index.read_bytes())["files"]
        self._kept: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        image, features = self._kept.get(index) or self._read(index)
        whole = np.array(image.shape[1::-1])
        side = whole.min() * math.exp(np.random.uniform(*np.log(_SIDES)))
        stretch = _STRETCH ** np.random.uniform(-0.5, 0.5)
        size = np.clip(side * np.array([stretch, 1 / stretch]), 1, whole).astype(int)
        x, y = corner = np.random.randint(whole - size + 1)
        view = cv2.resize(image[y : y + size[1], x : x + size[0]], (self.side, self.side))
        view = recoloured(view, _COLOUR)

        (across, down), (u, v) = size / whole, (2 * corner + size) / whole - 1
        frame = torch.tensor([[[across, 0, u], [0, down, v]]], dtype=torch.float32)
        cells = self.side // TARGET_STRIDE
        grid = F.affine_grid(frame, [1, 1, cells, cells], align_corners=False)
        maps = torch.from_numpy(features).float()[None]
        target = F.grid_sample(maps, grid, padding_mode="border", align_corners=False)[0]
        sample = {"inputs": torch.from_numpy(view).permute(2, 0, 1), "data_samples": target}
        return {k: v.flip(2) for k, v in sample.items()} if np.random.random() < 0.5 else sample

    def _read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        with np.load(self.folder / self.names[index]) as stored:
            pair = stored["image"], stored["features"]
        if len(self._kept) < _KEPT_IMAGES / getattr(get_worker_info(), "num_workers", 1):
            self._kept[index] = pair
        return pair
