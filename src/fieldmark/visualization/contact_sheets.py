"""Contact sheets of training crops: a class comparison, the regions, and a similarity map."""

import numpy as np
from PIL import Image

from fieldmark.errors import GuideError
from fieldmark.guide.catalogue import COMPARISON_EXAMPLE_COUNT, Comparison, Difference
from fieldmark.guide.guide import Guide
from fieldmark.results import Tile
from fieldmark.storage.gallery import Gallery
from fieldmark.utils.boxes import get_box_center, get_box_size, make_square_box
from fieldmark.visualization.canvas import (
    FIRST_CLASS_COLOR,
    GAP_PX,
    MARGIN_PX,
    MUTED_COLOR,
    REGION_COLORS,
    SECOND_CLASS_COLOR,
    Canvas,
    Point,
    draw_label,
)

# The layout of a comparison.
COMPARISON_TILE_PX, COMPARISON_HEADER_PX, CAPTION_WIDTH_PX = 124, 36, 190
CLASS_COLUMN_PX = COMPARISON_EXAMPLE_COUNT * (COMPARISON_TILE_PX + GAP_PX) - GAP_PX
OUTLINED_REGION_COUNT = 3
MAX_SEPARATION = 5.0  # a full bar, in standard deviations: the classes no longer overlap
# The layout of the region sheet.
REGION_TILE_PX, REGION_HEADER_PX, NAME_COLUMN_PX = 104, 22, 170
SHOWN_DETECTION_COUNT, AVERAGED_DETECTION_COUNT = 10, 50
CONTRAST_GAIN = 2.0  # averaging reduces contrast

EMBEDDING_TILE_PX = 58


def draw_comparison(guide: Guide, comparison: Comparison) -> Image.Image:
    """Return two classes side by side: a typical subject of each, then one row per region.

    The most discriminative regions are outlined on the subjects.
    """
    subject_y, stride = MARGIN_PX + COMPARISON_HEADER_PX, COMPARISON_TILE_PX + GAP_PX
    rows_y = subject_y + CLASS_COLUMN_PX + MARGIN_PX
    left_x, right_x = MARGIN_PX, MARGIN_PX + CLASS_COLUMN_PX + CAPTION_WIDTH_PX
    height = rows_y + len(comparison.regions) * stride + MARGIN_PX
    canvas = Canvas((right_x + CLASS_COLUMN_PX + MARGIN_PX, height), guide.album)
    region_ids = {region.name: region.id for region in guide.manifest.regions}
    outlined = {
        difference.part: region_ids[difference.part]
        for difference in comparison.regions[:OUTLINED_REGION_COUNT]
        if difference.separation
    }
    for x, label, color, tiles in [
        (left_x, comparison.first, FIRST_CLASS_COLOR, comparison.subject.first),
        (right_x, comparison.second, SECOND_CLASS_COLOR, comparison.subject.second),
    ]:
        canvas.draw_text(x, MARGIN_PX, label, 21, CLASS_COLUMN_PX, color)
        canvas.draw_tiles(x, subject_y, tiles[:1], CLASS_COLUMN_PX)
        _outline_regions(canvas, guide.album, (x, subject_y), tiles[0], outlined)
    caption_y = subject_y + CLASS_COLUMN_PX // 2 - COMPARISON_TILE_PX // 2
    _draw_caption(canvas, caption_y, comparison.subject, MUTED_COLOR)
    for row, difference in enumerate(comparison.regions):
        y = rows_y + row * stride
        canvas.draw_tiles(left_x, y, difference.first, COMPARISON_TILE_PX)
        canvas.draw_tiles(right_x, y, difference.second, COMPARISON_TILE_PX)
        color = REGION_COLORS[row] if difference.part in outlined else MUTED_COLOR
        _draw_caption(canvas, y, difference, color)
    return canvas.image


def _draw_caption(canvas: Canvas, y: int, difference: Difference, color: str) -> None:
    x, width = CLASS_COLUMN_PX + 2 * MARGIN_PX, CAPTION_WIDTH_PX - 2 * MARGIN_PX
    canvas.draw_text(x, y + 28, difference.part, 18, width)
    if (separation := difference.separation) is None:
        canvas.draw_text(x, y + 56, "too few photos to tell", 12, width, MUTED_COLOR)
    else:
        canvas.draw_bar(x, y + 58, width, "#e6eae7")
        canvas.draw_bar(x, y + 58, width * min(separation / MAX_SEPARATION, 1), color)
        canvas.draw_text(x, y + 74, f"{separation:.1f} deviations apart", 12, width, MUTED_COLOR)


def _outline_regions(
    canvas: Canvas, gallery: Gallery, origin: Point, tile: Tile, region_ids: dict[str, str]
) -> None:
    photo = gallery.get_photo(tile)
    crop_box = make_square_box(np.array(tile.box, float), (photo.width, photo.height))
    for (name, region_id), color in zip(region_ids.items(), REGION_COLORS, strict=False):
        if region_id in photo.regions:
            corners = np.reshape(photo.regions[region_id].box, (2, 2))
            fractions = (corners - crop_box[:2]) / get_box_size(crop_box)
            edges = (fractions.clip(0, 1) * CLASS_COLUMN_PX + origin).ravel().tolist()
            canvas.draw.rectangle(edges, outline=color, width=2)
            draw_label(canvas.draw, (edges[0], edges[1]), name, 12, color)


def draw_regions(guide: Guide) -> Image.Image:
    """Return each region's best detections and their average (Wah et al. 2015, figure 3)."""
    regions, gallery = guide.manifest.regions, guide.album
    if not regions:
        raise GuideError(
            f"The guide {guide.directory} has no regions. "
            "A build finds some in six or more photos whose subjects do not fill the frame."
        )
    average_x, stride = MARGIN_PX + NAME_COLUMN_PX, REGION_TILE_PX + GAP_PX
    tiles_x, rows_y = average_x + REGION_TILE_PX + MARGIN_PX, MARGIN_PX + REGION_HEADER_PX
    width = tiles_x + SHOWN_DETECTION_COUNT * stride + MARGIN_PX
    name_width = NAME_COLUMN_PX - GAP_PX
    canvas = Canvas((width, rows_y + len(regions) * stride + MARGIN_PX), gallery)
    header = "best detections, from as many classes as possible"
    canvas.draw_text(average_x, MARGIN_PX, "average", 13, REGION_TILE_PX, MUTED_COLOR)
    canvas.draw_text(tiles_x, MARGIN_PX, header, 13, width, MUTED_COLOR)
    for row, region in enumerate(regions):
        y, indices = rows_y + row * stride, gallery.rank_detections(region.id)
        notes = [f"in {len(indices) / len(gallery.photos):.0%} of photos"]
        if region.keypoints:
            notes.append("from keypoints")
        if region.close_up:
            notes.append("gets the close-up")
        canvas.draw_text(MARGIN_PX, y + 16, region.name, 18, name_width)
        for line, note in enumerate(notes):
            canvas.draw_text(MARGIN_PX, y + 44 + 16 * line, note, 12, name_width, MUTED_COLOR)
        if indices:
            average = _average_crops(gallery, indices[:AVERAGED_DETECTION_COUNT], region.id)
            canvas.image.paste(average, (average_x, y))
            tiles = [gallery.get_tile(i, region.id) for i in indices[:SHOWN_DETECTION_COUNT]]
            canvas.draw_tiles(tiles_x, y, tiles, REGION_TILE_PX)
    return canvas.image


def _average_crops(gallery: Gallery, indices: list[int], region_id: str) -> Image.Image:
    """Crops are flipped so that the region is on the same side of each subject."""
    crops = []
    for index in indices:
        tile = gallery.get_tile(index, region_id)
        region_x = get_box_center(np.array(tile.box))[0]
        subject_x = get_box_center(np.array(gallery.photos[index].box))[0]
        crop = np.asarray(gallery.picture(tile, REGION_TILE_PX))
        crops.append(np.fliplr(crop) if region_x < subject_x else crop)
    mean = np.mean(crops, axis=0)
    mean_color = mean.mean(axis=(0, 1))
    stretched = mean_color + CONTRAST_GAIN * (mean - mean_color)
    return Image.fromarray(stretched.clip(0, 255).astype(np.uint8))


def draw_embedding(guide: Guide, region: str | None = None) -> Image.Image:
    """Return a region's similarity space as a 2-D map of tiles (Wah et al. 2015, figure 4)."""
    grid, stride = guide.catalogue.map(region), EMBEDDING_TILE_PX + GAP_PX
    width, height = (2 * MARGIN_PX + count * stride for count in (grid.columns, grid.rows))
    canvas = Canvas((width, height), guide.album)
    if not grid.cells:
        text = "No training photo shows this region."
        canvas.draw_text(MARGIN_PX, MARGIN_PX, text, 16, width, MUTED_COLOR)
    for cell in grid.cells:
        x, y = (MARGIN_PX + index * stride for index in (cell.column, cell.row))
        canvas.draw_tiles(x, y, [cell.tile], EMBEDDING_TILE_PX)
    return canvas.image
