import numpy as np
from PIL import ImageColor

import fieldmark
from fieldmark.visualization.canvas import REGION_COLORS
from fieldmark.visualization.contact_sheets import CLASS_COLUMN_PX


def contains_tile(sheet, guide, tile, x, y, size_px):
    crop = sheet.crop((x, y, x + size_px, y + size_px))
    return np.array_equal(crop, guide.album.picture(tile, size_px))


def test_each_region_row_shows_its_best_detections(keypoint_guide):
    sheet, gallery = fieldmark.draw_regions(keypoint_guide), keypoint_guide.album
    assert len(keypoint_guide.manifest.regions) > 1
    for row, region in enumerate(keypoint_guide.manifest.regions):
        first, second, *_ = gallery.rank_detections(region.id)
        for index, x in (first, 306), (second, 414):
            tile = gallery.get_tile(index, region.id)
            assert contains_tile(sheet, keypoint_guide, tile, x, 38 + 108 * row, 104)


def test_a_comparison_shows_both_classes_in_each_row_and_outlines_the_top_region(keypoint_guide):
    comparison = keypoint_guide.compare("golden", "spotted")
    sheet = fieldmark.draw_comparison(keypoint_guide, comparison)
    assert len(comparison.regions) > 1
    for row, difference in enumerate(comparison.regions):
        y = 68 + CLASS_COLUMN_PX + 128 * row
        assert contains_tile(sheet, keypoint_guide, difference.first[0], 16, y, 124)
        assert contains_tile(
            sheet, keypoint_guide, difference.second[0], 206 + CLASS_COLUMN_PX, y, 124
        )
    subject = np.asarray(sheet.crop((16, 52, 16 + CLASS_COLUMN_PX, 52 + CLASS_COLUMN_PX)))
    assert (subject == ImageColor.getrgb(REGION_COLORS[0])).all(axis=2).sum() > 100


def test_an_embedding_shows_each_tile_in_its_cell(keypoint_guide):
    sheet = fieldmark.draw_embedding(keypoint_guide)
    cells = keypoint_guide.catalogue.map(None).cells
    assert len(cells) > 1
    for cell in cells:
        x, y = 16 + 62 * cell.column, 16 + 62 * cell.row
        assert contains_tile(sheet, keypoint_guide, cell.tile, x, y, 58)
