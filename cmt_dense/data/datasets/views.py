"""Random views of unlabelled images, each with the teacher's features for just that view."""

import json
import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import Dataset

from cmt_dense.errors import UserError
from cmt_dense.models.distiller import TARGET_STRIDE

INDEX_FILE = "index.json"
_SIDES = (0.35, 1.0)  # of a view, as shares of its image's shorter side
_STRETCH = 1.25
_GAIN, _TINT, _SHIFT = 0.3, 0.08, 20


class TeacherViews(Dataset):
    """Of the images and features that `pretrain` has stored in `folder`.

    The teacher sees each image once, whole. A view's target is the same part of its feature map.
    """

    def __init__(self, folder: str, side: int = 192) -> None:
        self.folder, self.side, self.metainfo = Path(folder), side, dict[str, Any]()
        if not (index := self.folder / INDEX_FILE).is_file():
            raise UserError(f"{index}: is missing. Repeat the `pretrain` command, with --resume")
        self.names = json.loads(index.read_bytes())["files"]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        with np.load(self.folder / self.names[index]) as stored:
            image, features = stored["image"], torch.from_numpy(stored["features"]).float()
        whole = np.array(image.shape[1::-1])
        side = whole.min() * math.exp(np.random.uniform(*np.log(_SIDES)))
        stretch = _STRETCH ** np.random.uniform(-0.5, 0.5)
        size = np.clip(side * np.array([stretch, 1 / stretch]), 1, whole).astype(int)
        x, y = corner = np.random.randint(whole - size + 1)
        view = cv2.resize(image[y : y + size[1], x : x + size[0]], (self.side, self.side))
        gain = (1 + np.random.uniform(-_GAIN, _GAIN)) * (1 + np.random.uniform(-_TINT, _TINT, 3))
        view = (view * gain + np.random.uniform(-_SHIFT, _SHIFT)).clip(0, 255).astype(np.uint8)

        (across, down), (u, v) = size / whole, (2 * corner + size) / whole - 1
        frame = torch.tensor([[[across, 0, u], [0, down, v]]], dtype=torch.float32)
        cells = self.side // TARGET_STRIDE
        grid = F.affine_grid(frame, [1, 1, cells, cells], align_corners=False)
        target = F.grid_sample(features[None], grid, padding_mode="border", align_corners=False)[0]
        sample = {"inputs": torch.from_numpy(view).permute(2, 0, 1), "data_samples": target}
        return {k: v.flip(2) for k, v in sample.items()} if np.random.random() < 0.5 else sample
