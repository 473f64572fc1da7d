"""Puts the images and the text of a converted data set into its folder."""

import shutil
from collections.abc import Callable, Iterator
from io import BytesIO
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from cmt_dense.console import progress
from cmt_dense.data.converting.scene import Scene, Scenes
from cmt_dense.data.media.images import embedded_image, read_header, read_pages
from cmt_dense.data.names import folded


def copied(scenes: Scenes, folder: Callable[[str], Path]) -> Iterator[tuple[str, Scene, Path]]:
    """Each scene with its split, and with its image's copy in the `folder` of that split."""
    taken: set[str] = set()
    with progress("Converting", sum(map(len, scenes.values())), "image", delay=3) as bar:
        for split, scene in ((split, each) for split, listed in scenes.items() for each in listed):
            # Label files go by the stem, and batches may use the same names.
            stem, number = (scene.stem or scene.image.stem).strip(), 1
            while folded(name := stem if number == 1 else f"{stem}_{number}") in taken:
                number += 1
            taken.add(folded(name))
            folder(split).mkdir(parents=True, exist_ok=True)
            yield split, scene, _copy(scene, folder(split), name)
            bar.update()


def _copy(scene: Scene, folder: Path, stem: str) -> Path:
    if read_header(scene.image).was_labelled_as_stored(scene.size):
        # Without its EXIF rotation, which every other program would apply.
        return save_pixels(next(read_pages(scene.image, scene.size)), folder, stem)
    if held := embedded_image(scene.image):
        kind = str(Image.open(BytesIO(held)).format).lower()
        (path := folder / f"{stem}.{kind}").write_bytes(held)
        return path
    return Path(shutil.copyfile(scene.image, folder / f"{stem}{scene.image.suffix}"))


def save_pixels(pixels: np.ndarray, folder: Path, stem: str, rgb_suffix: str = ".png") -> Path:
    """As a TIFF, unless they are 8-bit RGB."""
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        Image.fromarray(pixels).save(path := folder / f"{stem}{rgb_suffix}", quality=95)
    else:
        path = folder / f"{stem}.tif"
        tifffile.imwrite(path, pixels.squeeze(), photometric="minisblack", planarconfig="contig")
    return path


def write_text(path: Path, text: str) -> None:
    """Plainly, since the folder that holds it appears whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
