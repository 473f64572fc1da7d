"""One split of one export: the unit that is found, held out from, and stored with a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from cmt_dense.data.formats import CLASS_FORMATS, MASK_FORMATS, OBJECT_FORMATS
from cmt_dense.data.formats.base import Format, Place
from cmt_dense.data.names import WHOLE
from cmt_dense.data.splits.holdout import Holdout
from cmt_dense.errors import UserError


@dataclass(frozen=True)
class Batch:
    format: Format
    place: Place
    holdout: Holdout | None = None
    side: str | None = None  # of the holdout
    names: tuple[str, ...] = ()  # from --classes, for labels that only number their classes
    by_name: bool = False  # its masks go by its own table of classes, and not by their values
    # The rest is known only where it has just been found.
    split: str = field(default=WHOLE, compare=False)
    export: Path | None = field(default=None, compare=False)  # the same for its other splits
    root: Path | None = field(default=None, compare=False)  # the path of --data that holds it

    def __str__(self) -> str:
        part = self.side or self.place.part
        return f"{self.place.path} ({part})" if part else str(self.place.path)

    def parse(self) -> Any:
        """Both sides of any holdout."""
        return self.format.parse(self.place)

    def has(self, image: Path) -> bool:
        return self.holdout is None or self.holdout.side_of(image) == self.side

    def subset(self) -> dict[str, Any]:
        """What a config must hold, besides the place, to read it again."""
        values: dict[str, Any] = {} if self.format.is_implied else {"format": self.format.name}
        values |= {"names": self.names} if self.names else {}
        values |= {"by_name": True} if self.by_name else {}
        if self.holdout is None:
            return values
        return {**values, "side": self.side, "holdout": self.holdout.to_config()}

    def to_config(self) -> dict[str, Any]:
        path, part, images = self.place
        place = {"path": str(path), "part": part, "images": str(images)}
        return {**place, **self.subset(), "format": self.format.name}

    @classmethod
    def stored(cls, place: Place, subset: Mapping[str, Any], implied: str = "") -> Self:
        name = subset.get("format", implied)
        formats: list[Format] = [*OBJECT_FORMATS, *MASK_FORMATS, *CLASS_FORMATS]
        if (found := next((each for each in formats if each.name == name), None)) is None:
            raise UserError(f"{place.path}: is in the format {name}, which needs a newer cmt-dense")
        holdout = Holdout.from_config(subset.get("holdout"))
        return cls(
            found,
            place,
            holdout,
            subset.get("side"),
            tuple(subset.get("names", ())),
            "by_name" in subset,
        )

    @classmethod
    def from_config(cls, values: Mapping[str, Any]) -> Self:
        place = Place(Path(values["path"]), values["part"], Path(values["images"]))
        return cls.stored(place, values)
