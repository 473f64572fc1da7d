"""`cmt-dense convert`: writes the merged, mended labels again, in one format."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from cmt_dense.data.converting import from_masks, from_objects
from cmt_dense.data.converting.writers import WRITERS
from cmt_dense.data.once import reading_once
from cmt_dense.data.problems import Problem, summarise
from cmt_dense.data.splits.account import Unused, account
from cmt_dense.data.splits.finding import CLASSES, MASKS
from cmt_dense.data.splits.reading import read_for_training
from cmt_dense.errors import UserError
from cmt_dense.flags.calling import takes
from cmt_dense.flags.commands import ConvertOptions
from cmt_dense.flags.wording import worded
from cmt_dense.writing import appearing_whole, require_new_folder


@dataclass(frozen=True, repr=False)
class Converted:
    """A data set that `convert` wrote. Pass it wherever a folder of data is taken."""

    path: Path
    classes: list[str]
    splits: dict[str, int]  # the number of images in each
    lost: dict[str, int]  # what the format cannot hold, and how often that was met
    unused: list[Unused]
    problems: list[Problem]  # of the labels that were read, such as the boxes that were mended

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{count} in {name}" for name, count in self.splits.items())
        lines = [summarise(self.problems)] if self.problems else []
        lines += [f"Wrote {self.path}: {len(self.classes)} classes; images: {sizes}"]
        lines += [f"{what} ({count})" for what, count in self.lost.items()]
        return worded("\n".join(lines if self.lost else [*lines, "Nothing was lost."]))


@takes(ConvertOptions)
def convert(options: ConvertOptions) -> Converted:
    """Writes a data set again, as `cmt-dense convert` does. The keywords are that command's flags.

    `data` is a folder, a label file, or a list of them. The images are copied, and the splits are
    those that `train` would use.
    """
    out = Path(options.out)
    require_new_folder(out, options.paths)
    with reading_once():
        data, kind, splits, problems = read_for_training(options, None)
        if kind is CLASSES:
            raise UserError(f"{data}: has a folder for each class, and no objects or masks")
        lost: Counter[str] = Counter()
        source = from_masks if kind is MASKS else from_objects
        classes, scenes, flaws = source.read(splits, options, lost)
        unused, leftovers = account(kind, kind.search(data))
        with appearing_whole(out) as folder:
            WRITERS[options.to](folder, classes, scenes, lost)
    counts = {name: len(listed) for name, listed in scenes.items()}
    return Converted(out, classes, counts, dict(+lost), unused, [*problems, *flaws, *leftovers])
