"""Drawing primitives: text, non-overlapping labels, bars and tiles."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fieldmark.results import Tile
from fieldmark.storage.gallery import Gallery
from fieldmark.utils.boxes import compute_iou, get_box_size, make_square_box
from fieldmark.utils.progress import escape_control_characters

Point = tuple[float, float]

# System fonts of Linux, macOS and Windows. Pillow's default font has no accented characters.
FONT_FILES = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")
MARGIN_PX, GAP_PX = 16, 4
TEXT_COLOR, MUTED_COLOR = "#14181a", "#5b665f"
FIRST_CLASS_COLOR, SECOND_CLASS_COLOR = "#1f7a52", "#b5541c"
REGION_COLORS = (
    *("#ffc53d", "#5cc8ff", "#5fe0a8", "#ff8fc7", "#ff9052", "#c3a6ff"),
    *("#e3f25b", "#7ff0f0", "#ff7b7b", "#c9b58f", "#9db8ff", "#a8d88a"),
)
HIGHLIGHT_COLOR = (255, 200, 69)
HIGHLIGHT_MARGIN = 1.9  # the size of a highlighted tile's crop, relative to its box


class Canvas:
    """A white image on which text, bars and the gallery's tiles are laid out."""

    def __init__(self, size: tuple[int, int], gallery: Gallery) -> None:
        self.image = Image.new("RGB", size, "white")
        self.draw = ImageDraw.Draw(self.image)
        self._gallery = gallery

    def draw_text(
        self, x: float, y: float, text: str, font_size: int, width: float, color: str = TEXT_COLOR
    ) -> None:
        """Draw one line of text, truncated to `width` pixels."""
        self.draw.text((x, y), _truncate_text(text, font_size, width), color, _load_font(font_size))

    def draw_tiles(self, x: int, y: int, tiles: Sequence[Tile], size_px: int) -> None:
        """Draw `tiles` in a row."""
        for index, tile in enumerate(tiles):
            crop = self._gallery.picture(tile, size_px)
            self.image.paste(crop, (x + index * (size_px + GAP_PX), y))

    def draw_bar(self, x: float, y: float, length: float, color: str) -> None:
        """Draw a horizontal bar. A negative `length` extends to the left."""
        left, right = sorted([x, x + length])
        self.draw.rectangle((left, y, right, y + 10), color)


class LabelPlacer:
    """Draws labels on one image so that none overlaps another."""

    def __init__(self, draw: ImageDraw.ImageDraw) -> None:
        self._draw = draw
        self._boxes = np.empty((0, 4))

    def place_label(self, anchors: Iterable[Point], text: str, font_size: int, color: str) -> None:
        """Draw a label with its bottom left at the first unoccupied anchor, if there is one."""
        (image_width, image_height), padding = self._draw.im.size, font_size // 4
        font = _load_font(font_size)
        text = _truncate_text(text, font_size, image_width - 2 * padding)
        width, height = font.getlength(text) + 2 * padding, get_label_height(font_size)
        for x, y in anchors:
            left, top = max(0, min(x, image_width - width)), max(0, min(y, image_height) - height)
            box = np.array([left, top, left + width, top + height])
            if not compute_iou(box, self._boxes).any():
                self._boxes = np.vstack([self._boxes, box])
                self._draw.rectangle(box.tolist(), color)
                xy = left + padding, top + height / 2
                self._draw.text(xy, text, TEXT_COLOR, font, anchor="lm")
                return


def draw_label(
    draw: ImageDraw.ImageDraw, anchor: Point, text: str, font_size: int, color: str
) -> None:
    """Draw a label with its bottom left at `anchor`, shifted to stay inside the image."""
    LabelPlacer(draw).place_label([anchor], text, font_size, color)


def get_label_height(font_size: int) -> int:
    """Return a label's height in pixels, including its padding."""
    return font_size + 2 * (font_size // 4)


def draw_tile(gallery: Gallery, tile: Tile, size_px: int, highlight: bool) -> Image.Image:
    """Return a tile as a question shows it (Wah et al. 2015, figure 2).

    With `highlight`, the crop includes more context, and the tile's box is outlined.
    """
    if not highlight:
        return gallery.picture(tile, size_px)
    photo, box = gallery.get_photo(tile), np.array(tile.box, float)
    image = gallery.picture(tile, size_px, HIGHLIGHT_MARGIN)
    crop_box = make_square_box(box, (photo.width, photo.height), HIGHLIGHT_MARGIN)
    width = max(size_px // 100, 1)
    outline = (box - np.tile(crop_box[:2], 2)) * size_px / get_box_size(crop_box).max()
    outline += 3 * width * np.array([-1, -1, 1, 1])  # so that the line does not cover the region
    draw = ImageDraw.Draw(image)
    draw.rounded_rectangle(outline.tolist(), 3 * width, None, HIGHLIGHT_COLOR, width)
    return image


@cache
def _load_font(font_size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in FONT_FILES:
        with suppress(OSError):
            return ImageFont.truetype(name, font_size)
    return ImageFont.load_default(font_size)


def _truncate_text(text: str, font_size: int, width: float) -> str:
    """Return `text` as one line, with an ellipsis if it is wider than `width`."""
    truncated = text = escape_control_characters(text)[:200]
    while text and _load_font(font_size).getlength(truncated) > width:
        text = text[:-1]
        truncated = f"{text}..."
    return truncated
