import numpy as np
from PIL import Image, ImageColor

from cmt_dense.viz.drawing import colour_of, draw_masks, with_legend


def test_a_small_mask_is_stretched_over_the_picture():
    mask = np.zeros((4, 6), bool)
    mask[1, 4] = True
    picture = np.array(draw_masks(Image.new("L", (18, 12)), [(mask, 2)], opacity=1))
    assert np.array_equal(picture.any(axis=2), mask.repeat(3, 0).repeat(3, 1))
    assert tuple(picture[4, 13]) == ImageColor.getrgb(colour_of(2))


def test_the_legend_shows_each_labels_colour():
    sheet = with_legend(Image.new("RGB", (300, 10)), {1: "one", 3: "three"})
    shown = {colour for _, colour in sheet.getcolors(sheet.width * sheet.height)}
    assert [n for n in range(6) if ImageColor.getrgb(colour_of(n)) in shown] == [1, 3]
