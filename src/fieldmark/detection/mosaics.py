"""Synthesizes training views for the detector and the pruner: crops and mosaics of boxed photos."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance

from fieldmark.backbones.base import Backbone
from fieldmark.backbones.feature_cache import CachedPhoto
from fieldmark.detection.training import DetectionExample
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import (
    Box,
    Points,
    are_inside,
    clip_box,
    compute_area,
    compute_containment,
    get_box_center,
    get_box_size,
    get_image_box,
    make_box,
)
from fieldmark.utils.parallel import ordered_map
from fieldmark.utils.progress import track_progress


class Layout(NamedTuple):
    """The tiles of one mosaic."""

    columns: int
    rows: int
    grid_size: int
    crop_scale: float | None = None  # a crop's size over its subject's; random if None
    prunable: bool = True


@dataclass(frozen=True)
class MosaicConfig:
    """Chosen on Kinmen's training photos."""

    views_per_source: float = 3.0
    min_view_count: int = 72
    max_view_count: int = 2000
    # Single tiles simulate scene views and, if they are unpruned, windows.
    layouts: tuple[Layout, ...] = (
        *(Layout(1, 1, 10), Layout(2, 2, 16), Layout(1, 1, 10, prunable=False), Layout(1, 1, 16)),
        *(Layout(1, 1, 10), Layout(3, 3, 16), Layout(1, 1, 10, prunable=False), Layout(2, 1, 10)),
        *(Layout(1, 1, 10, prunable=False), Layout(5, 4, 16), Layout(1, 1, 10)),
        Layout(2, 2, 10, prunable=False),
    )
    background_probability: float = 0.35  # of a tile
    # Distant and backlit subjects have less resolution, contrast and brightness than most sources.
    degradation_probability: float = 0.35  # of a tile
    max_downscale_factor: float = 5.0  # for a tile of 10 patches, and less for a smaller one
    min_contrast: float = 0.4
    min_brightness: float = 0.4
    min_subject_fraction: float = 0.1  # of a tile's side
    min_subject_patches: float = 1.0
    min_visible_fraction: float = 0.4  # of a box's area, from which it is a target
    max_background_overlap: float = 0.03  # of a background tile, or of a box
    held_out_period: int = 7  # every seventh source only calibrates
    min_held_out_sources: int = 5


CONFIG = MosaicConfig()


@dataclass(frozen=True)
class BoxedPhoto:
    """A photo with the boxes of its subjects. Without any, all of it is background."""

    photo: CachedPhoto
    size: tuple[int, int]
    boxes: Array  # (subject_count, 4)
    ignored_boxes: Array  # (n, 4): crowds and possible subjects, which are no background
    points: Points = field(default_factory=lambda: np.zeros((0, 2)))  # visible keypoints


@dataclass(frozen=True)
class Mosaic:
    """A synthesized view. Coordinates are in patches."""

    pixels: Array
    boxes: Array  # (subject_count, 4)
    points: Points
    prunable: bool
    is_held_out: bool  # it shares no source with the views that are not


@dataclass(frozen=True)
class _Tile:
    source_index: int
    crop: Box  # in the source photo
    cell: Box  # in the mosaic, in patches
    mirrored: bool
    degradation: Array  # (3,): of resolution, contrast and brightness, from 0 for none to 1


def build_examples(sources: Sequence[BoxedPhoto], backbone: Backbone) -> list[DetectionExample]:
    """Return the detector's encoded training views with their boxes."""
    patch_size = backbone.checkpoint.spec.patch_size

    def encode(mosaic: Mosaic) -> DetectionExample:
        tokens, _ = backbone.encode_pixels(mosaic.pixels, mosaic.prunable)
        grid_size = len(mosaic.pixels) // patch_size
        grid = tokens[1:].astype(np.float16).reshape(grid_size, grid_size, -1)
        return DetectionExample(grid, mosaic.boxes, mosaic.is_held_out)

    views = render_mosaics(sources, patch_size)
    return list(track_progress(ordered_map(encode, views), "Training the detector", len(views)))


def select_held_out(source_count: int) -> Array:
    """Return the mask of the sources that only calibrate. All are false if they are too few."""
    is_held_out = np.arange(source_count) % CONFIG.held_out_period == CONFIG.held_out_period - 1
    return np.asarray(is_held_out & (is_held_out.sum() >= CONFIG.min_held_out_sources))


def render_mosaics(
    sources: Sequence[BoxedPhoto], patch_size: int, config: MosaicConfig = CONFIG
) -> list[Mosaic]:
    """Return random mosaics of the layouts of `config`. Each source is decoded once."""
    rng, is_held_out = np.random.default_rng(0), select_held_out(len(sources))
    view_count = config.views_per_source * len(sources)
    plans = []
    for index in range(int(np.clip(view_count, config.min_view_count, config.max_view_count))):
        layout = config.layouts[index % len(config.layouts)]
        is_held_out_view = bool(is_held_out.any()) and (index + 1) % config.held_out_period == 0
        pool = np.flatnonzero(is_held_out == is_held_out_view)
        cells = _split_grid(layout.columns, layout.rows, layout.grid_size, rng)
        tiles = [_plan_tile(sources, pool, cell, layout.crop_scale, config, rng) for cell in cells]
        plans.append((layout, is_held_out_view, tiles))

    canvases = [Image.new("RGB", (layout.grid_size * patch_size,) * 2) for layout, *_ in plans]
    tiles_by_source = defaultdict(list)
    for canvas, (*_, tiles) in zip(canvases, plans, strict=True):
        for tile in tiles:
            tiles_by_source[tile.source_index].append((canvas, tile))

    def paste_tiles(source_index: int) -> None:
        photo = replace(sources[source_index].photo).photo  # a copy, so that its pixels are freed
        for canvas, tile in tiles_by_source[source_index]:
            left, top, right, bottom = np.rint(tile.cell * patch_size).astype(int).tolist()
            image = _degrade(photo.crop(tile.crop, (right - left, bottom - top)), tile)
            flipped = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if tile.mirrored else image
            canvas.paste(flipped, (left, top))

    list(ordered_map(paste_tiles, list(tiles_by_source)))
    return [
        Mosaic(
            np.asarray(canvas),
            np.concatenate([_map_boxes(sources[tile.source_index], tile) for tile in tiles]),
            np.concatenate([_map_keypoints(sources[tile.source_index], tile) for tile in tiles]),
            layout.prunable,
            is_held_out_view,
        )
        for (layout, is_held_out_view, tiles), canvas in zip(plans, canvases, strict=True)
    ]


def sample_background(source: BoxedPhoto, rng: np.random.Generator) -> Box | None:
    """Return a random crop that avoids every box of `source`, or None if few crops do."""
    size, attempt_count = np.array(source.size, float), 30
    scales = size.min() * rng.uniform(0.15, 0.9, (attempt_count, 1))
    sides = np.minimum(scales * rng.uniform(0.8, 1.25, (attempt_count, 2)), size)
    corners = rng.random((attempt_count, 2)) * (size - sides)
    crops = np.hstack([corners, corners + sides])
    boxes = np.concatenate([source.boxes, source.ignored_boxes])[:, None]
    overlaps = np.maximum(compute_containment(boxes, crops), compute_containment(crops, boxes))
    free = crops[overlaps.max(axis=0, initial=0) <= CONFIG.max_background_overlap]
    return free[0] if len(free) else None


def _split_grid(columns: int, rows: int, grid_size: int, rng: np.random.Generator) -> list[Box]:
    """Return cells of uneven sizes, so that the head cannot learn where subjects lie."""
    counts = (columns, rows) if rng.random() < 0.7 else (rows, columns)
    x_edges, y_edges = (
        np.concatenate([[0], np.cumsum(sizes)]) * grid_size / sizes.sum()
        for sizes in (rng.uniform(0.7, 1.3, count) for count in counts)
    )
    return [
        np.array([x_edges[x], y_edges[y], x_edges[x + 1], y_edges[y + 1]])
        for x, y in product(*map(range, counts))
    ]


def _plan_tile(
    sources: Sequence[BoxedPhoto],
    pool: Array,
    cell: Box,
    crop_scale: float | None,
    config: MosaicConfig,
    rng: np.random.Generator,
) -> _Tile:
    is_background = rng.random() < config.background_probability and not crop_scale
    mirrored = rng.random() < 0.5
    degradation = rng.random(3) ** (1, 2, 3) * (rng.random() < config.degradation_probability)
    for _ in range(20):  # a subject may fill its photo, and a negative photo has no subject
        index = int(rng.choice(pool))
        source = sources[index]
        if is_background and (crop := sample_background(source, rng)) is not None:
            return _Tile(index, crop, cell, mirrored, degradation)
        if not is_background and len(source.boxes):
            break
    return _Tile(
        index, _sample_subject_crop(source, cell, crop_scale, rng), cell, mirrored, degradation
    )


def _degrade(image: Image.Image, tile: _Tile) -> Image.Image:
    """Return a tile's image with less resolution, contrast and brightness."""
    if not tile.degradation.any():
        return image
    resolution_loss, contrast_loss, brightness_loss = tile.degradation.tolist()
    relative_size = min(get_box_size(tile.cell).min() / 10, 1)
    factor = 1 + resolution_loss * relative_size * (CONFIG.max_downscale_factor - 1)
    reduced = image.resize((round(image.width / factor), round(image.height / factor)))
    contrast = CONFIG.min_contrast**contrast_loss
    image = ImageEnhance.Contrast(reduced.resize(image.size)).enhance(contrast)
    return ImageEnhance.Brightness(image).enhance(CONFIG.min_brightness**brightness_loss)


def _sample_subject_crop(
    source: BoxedPhoto, cell: Box, crop_scale: float | None, rng: np.random.Generator
) -> Box:
    """Return a crop around one subject, at a random scale, aspect ratio and position."""
    if not len(source.boxes):
        return get_image_box(source.size)
    box, size = source.boxes[rng.integers(len(source.boxes))], np.array(source.size, float)
    if crop_scale:
        sides = np.minimum(get_box_size(box) * crop_scale * rng.uniform(0.9, 1.1, 2), size)
        offset = (sides - get_box_size(box)) * rng.uniform(-0.5, 0.5, 2)
        return make_box((get_box_center(box) + offset).clip(sides / 2, size - sides / 2), sides)
    cell_size = get_box_size(cell)
    min_fraction = max(CONFIG.min_subject_fraction, CONFIG.min_subject_patches / cell_size.min())
    fraction = min(min_fraction, 1) ** (rng.random() * rng.random() ** 0.4)  # favors large ones
    shape = cell_size * np.array([np.exp(rng.uniform(-0.25, 0.45)), 1])
    sides = np.minimum(shape * (get_box_size(box) / shape).max() / fraction, size)
    slack = np.maximum(sides - get_box_size(box), 0)
    center = get_box_center(box) + slack * rng.uniform(-0.55, 0.55, 2)
    return make_box(center.clip(sides / 2, size - sides / 2), sides)


def _map_boxes(source: BoxedPhoto, tile: _Tile) -> Array:
    """Return the boxes that a tile shows, in the mosaic's patches."""
    visible = compute_containment(source.boxes, tile.crop) >= CONFIG.min_visible_fraction
    corners = _map_points(clip_box(source.boxes[visible], tile.crop).reshape(-1, 2, 2), tile)
    boxes = np.sort(corners, axis=1).reshape(-1, 4)
    return boxes[compute_area(boxes) > 0]


def _map_keypoints(source: BoxedPhoto, tile: _Tile) -> Points:
    return _map_points(source.points[are_inside(source.points, tile.crop)], tile)


def _map_points(points: Points, tile: _Tile) -> Points:
    """Convert (..., 2) pixels of a tile's source to the mosaic's patches."""
    fractions = (points - tile.crop[:2]) / get_box_size(tile.crop)
    if tile.mirrored:
        fractions[..., 0] = 1 - fractions[..., 0]
    return tile.cell[:2] + fractions * get_box_size(tile.cell)
