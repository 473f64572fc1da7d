"""A foundation model from timm, whose feature maps CMT learns to give."""

from importlib.util import find_spec
from typing import Any

import cv2
import numpy as np
import torch

from cmt_dense.errors import UserError
from cmt_dense.failures import first_line

_MULTIPLE = 32  # for a teacher that has no patches


class Teacher:
    def __init__(self, name: str, device: torch.device) -> None:
        if not find_spec("timm"):
            raise UserError(
                "pretrain needs the `pretrain` extra. Install it with: pip install timm"
            )
        import timm

        try:
            self._model: Any = timm.create_model(name, pretrained=True)
        except Exception as error:  # the hub's errors share no narrower base
            raise UserError(
                f"--teacher {name}: cannot be loaded ({first_line(error)[:200]}). It takes the "
                "name of a timm model, or local-dir:FOLDER for one that you have fetched"
            ) from error
        if not hasattr(self._model, "forward_intermediates"):
            raise UserError(f"--teacher {name}: timm gives no feature maps for this model")
        if hasattr(self._model, "dynamic_img_size"):  # a ViT, which else takes one size alone
            self._model = timm.create_model(name, pretrained=True, dynamic_img_size=True)
        self._model.to(device).eval()
        patches = getattr(getattr(self._model, "patch_embed", None), "patch_size", None)
        self._multiple, self._device = patches[0] if patches else _MULTIPLE, device
        settings = timm.data.resolve_data_config(model=self._model)
        self._mean, self._std = (255 * np.array(settings[k], np.float32) for k in ("mean", "std"))

    @torch.inference_mode()
    def features(self, image: np.ndarray, side: int) -> np.ndarray:
        """[channels, rows, columns] of an RGB image, scaled so that its longer side is `side`."""
        shares = np.divide(image.shape[1::-1], max(image.shape[:2]))
        size = np.maximum(1, np.round(shares * side / self._multiple)).astype(int) * self._multiple
        pixels = (cv2.resize(image, size, interpolation=cv2.INTER_AREA) - self._mean) / self._std
        inputs = torch.from_numpy(pixels).permute(2, 0, 1)[None].to(self._device)
        (found,) = self._model.forward_intermediates(
            inputs, indices=1, norm=True, intermediates_only=True
        )
        # One scale for any teacher.
        found = (found - found.mean(dim=1, keepdim=True)) / (found.std(dim=1, keepdim=True) + 1e-6)
        return found[0].half().cpu().numpy()
