"""The colour of each class, the same in every picture."""

from colorsys import hsv_to_rgb

# Okabe and Ito's colours, which stay distinct under colour blindness.
_COLOURS: tuple[str, ...] = ("#E69F00", "#56B4E9", "#F0E442", "#009E73", "#CC79A7", "#D55E00")
# Then a dozen more that differ from those, and from each other.
_COLOURS += ("#8A6BFF", "#7CFC5A", "#FF3355", "#22FFF0", "#FF4DFF", "#F5F5F5")
_COLOURS += ("#9C7A4A", "#FFC2B0", "#8A9A1E", "#3F7BFF", "#8C8C96", "#D5C2FF")


def colour_of(label: int) -> str:
    if label < len(_COLOURS):
        return _COLOURS[label]
    # Steps of the golden angle keep neighbours apart. All are light enough for black text.
    saturation, value = ((0.75, 1.0), (0.35, 0.95), (0.6, 0.75))[label % 3]
    levels = hsv_to_rgb(label * 0.618034 % 1, saturation, value)
    return "#" + bytes(round(255 * level) for level in levels).hex().upper()
