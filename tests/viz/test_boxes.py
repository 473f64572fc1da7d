from PIL import Image

from cmt_dense.viz.drawing import Box, contact_sheet, draw_boxes

BLACK = (0, 0, 0)


def test_a_box_lands_on_its_place():
    picture = draw_boxes(Image.new("L", (100, 100)), [Box((20, 40, 60, 20), 0, "a")])
    assert picture.size == (100, 100)
    assert BLACK not in (picture.getpixel((20, 50)), picture.getpixel((80, 50)))
    assert picture.getpixel((50, 50)) == picture.getpixel((83, 50)) == BLACK


def test_a_sheet_fills_rows_first():
    sheet = contact_sheet([Image.new("RGB", (10, 10), (n, 0, 0)) for n in range(3)], columns=2)
    corners = [(0, 0), (sheet.width - 1, 0), (0, sheet.height - 1)]
    assert [sheet.getpixel(corner)[0] for corner in corners] == [0, 1, 2]
