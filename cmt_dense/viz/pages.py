"""Fills the templates of the HTML pages."""

from base64 import b64encode
from io import BytesIO
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image


def rendered(template: str, **values: Any) -> bytes:
    # Autoescaping is what keeps users' class and file names text.
    environment = Environment(
        loader=PackageLoader("cmt_dense.viz", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(embedded=_embedded, polyline=_polyline)
    text = environment.get_template(template).render(values)
    return text.encode(errors="backslashreplace")  # a file's name need not be Unicode


def _embedded(picture: Image.Image) -> str:
    picture.save(jpeg := BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{b64encode(jpeg.getvalue()).decode()}"


def _polyline(precisions: np.ndarray) -> str:
    """In a square of side 100."""
    recalls = np.linspace(0, 100, len(precisions))
    return " ".join(
        f"{x:.0f},{100 - 100 * y:.1f}" for x, y in zip(recalls, precisions, strict=True)
    )
