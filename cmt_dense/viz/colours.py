"""The colour of each class, the same in every picture."""

# Okabe and Ito's colours, which stay distinct under colour blindness.
_COLOURS = ("#E69F00", "#56B4E9", "#F0E442", "#009E73", "#CC79A7", "#D55E00")


def colour_of(label: int) -> str:
    return _COLOURS[label % len(_COLOURS)]
