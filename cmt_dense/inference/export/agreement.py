"""How closely an exported file follows PyTorch."""

from dataclasses import dataclass

_MOST_FEATURE_ERROR = 1e-3  # of the features' norm
_MOST_INT8_ERROR = 0.25
_LEAST_AGREEMENT = 0.98  # near-equal scores may fall either way
_MOST_GREY_LEVELS = 0.5  # on average; the libraries round their resizing differently


@dataclass(frozen=True)
class Agreement:
    sizes: list[tuple[int, int]]
    grey_levels: float | None  # None for a file that does not resize
    feature_error: float
    agreed: int
    compared: int
    unit: str
    int8_error: float | None = None  # as `feature_error`; the rest is of the float32 model

    @property
    def holds(self) -> bool:
        return (
            (self.grey_levels or 0) <= _MOST_GREY_LEVELS
            and self.feature_error <= _MOST_FEATURE_ERROR
            and (self.int8_error or 0) <= _MOST_INT8_ERROR
            and self.agreed >= _LEAST_AGREEMENT * self.compared
        )

    def __str__(self) -> str:
        answers = f"{self.agreed:,} of {self.compared:,} {self.unit} agree"
        sizes = ", ".join(f"{width} by {height}" for width, height in self.sizes)
        features = "features differ"
        if self.grey_levels is not None:
            features = f"resized pixels differ by {self.grey_levels:.2f} grey levels, features"
        text = f"at {sizes}: {features} by {self.feature_error:.0e}, and "
        text += answers if self.compared else "neither finds objects"
        if self.int8_error is not None:
            text += f". In int8, features differ by {self.int8_error:.1%}"
        return text
