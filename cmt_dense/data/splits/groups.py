"""Tells from their names which images belong together, as the frames of a video do."""

import re
from pathlib import PurePath

from cmt_dense.data.names import folded, split_called

BY_VIDEO, BY_FOLDER = "", "folder"
_ROBOFLOW_COPY = re.compile(r"(?:_(?:jpe?g|png|bmp|tiff?|webp))*\.rf\.[0-9a-f]{32}$")
_VIDEO = r"(?:.*[^a-z])?(?:video|vid|clip|movie|seq|sequence)(?![a-z])"
_FRAMES = [
    re.compile(pattern)
    for pattern in (
        r"(.+[-_.](?:mp4|mov|avi|mkv|webm|m4v|mpg|wmv))[-_ #t=]+[\d.]+",  # IMG_12_MOV-3
        r"(|.*[^a-z])frame[-_ ]*\d+",  # reef_frame_0012
        rf"({_VIDEO}.*[^-_ ])[-_ ]+f?\d+",  # video3_0012
    )
]
_SAYS_NOTHING = ("images", "image", "imgs", "img", "frames", "jpegimages", "data", "default")


def group_of(image: PurePath, pattern: str = BY_VIDEO) -> str | None:
    """`pattern` is looked for in the name, and then in the whole path."""
    if pattern == BY_FOLDER:
        return _folder_of(image)
    for text in (image.name, image.as_posix()) if pattern else ():
        if match := re.search(pattern, text, re.IGNORECASE):
            return folded("/".join(filter(None, match.groups())) or match[0])
    stem = _ROBOFLOW_COPY.sub("", folded(image.stem))
    if match := next(filter(None, (each.fullmatch(stem) for each in _FRAMES)), None):
        return match[1].strip("-_ .") or _folder_of(image)
    is_frame = re.fullmatch(r"[a-z_]*\d+", stem) and re.fullmatch(
        rf"{_VIDEO}.*\d", _folder_of(image)
    )
    return _folder_of(image) if is_frame else None


def _folder_of(image: PurePath) -> str:
    names = (folded(name) for name in reversed(image.parent.parts))
    return next((n for n in names if n not in _SAYS_NOTHING and not split_called(n)), "/")
