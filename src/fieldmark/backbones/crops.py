"""Views, which are crops resized to a square grid of patches, and their placement in a photo."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from PIL import Image

from fieldmark.backbones.registry import DINOV2_SMALL
from fieldmark.config import Preset
from fieldmark.media.image import Photo
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import (
    Box,
    Points,
    clip_box,
    compute_edge_gaps,
    get_box_center,
    get_box_size,
    get_image_box,
    make_box,
)

PATCH_SIZE = DINOV2_SMALL.spec.patch_size  # of the default backbone; also the smallest crop


@dataclass(frozen=True)
class CropConfig:
    """The placement of views that does not depend on the preset."""

    # A narrower subject gets more context, because more distortion would hide its shape.
    max_aspect_ratio: float = 2.5
    # A subject spans about 0.6 of each side of a photo that shows it alone.
    window_margin: float = 1.7
    window_min_side_ratio: float = 0.7  # of the shorter side to the longer, before clipping
    large_subject_fraction: float = 0.3  # of a photo's side, from which a subject needs no window


CROP_CONFIG = CropConfig()


@dataclass(frozen=True)
class Rotation:
    """A rotation of the photo about the point (x, y)."""

    cache_name: ClassVar[str] = "Turn"

    angle: float  # radians
    x: float
    y: float

    def __call__(self, points: Points) -> Points:
        """Rotate points of shape (..., 2)."""
        cos, sin, pivot = math.cos(self.angle), math.sin(self.angle), np.array([self.x, self.y])
        return (points - pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot

    @property
    def inverse(self) -> Rotation:
        """The rotation that undoes this one."""
        return Rotation(-self.angle, self.x, self.y)


@dataclass(frozen=True)
class View:
    """A crop for the backbone. With a `rotation`, all coordinates refer to the rotated photo."""

    box: Box
    grid_size: int  # patches per side
    mirrored: bool = False
    rotation: Rotation | None = None
    prunable: bool = False  # a guide's pruner, if it has one, selects the patches to encode
    patch_mask: Array | None = None  # (grid_size, grid_size): the patches to encode

    @property
    def key(self) -> tuple[object, ...]:
        """A hashable value that is equal for equal views."""
        mask_bytes = None if self.patch_mask is None else self.patch_mask.tobytes()
        geometry = *self.box.tolist(), self.grid_size, self.mirrored, self.rotation
        return *geometry, self.prunable, mask_bytes

    @property
    def patch_size(self) -> float:
        """The geometric mean of a patch's width and height, in photo pixels."""
        return math.sqrt(get_box_size(self.box).prod()) / self.grid_size

    @property
    def patch_centers(self) -> Points:
        """The center of each patch in grid coordinates, of shape (grid_size, grid_size, 2)."""
        return np.indices((self.grid_size, self.grid_size))[::-1].transpose(1, 2, 0) + 0.5

    def extract_pixels(self, photo: Photo, patch_size: int = PATCH_SIZE) -> Array:
        """Return uint8 RGB of shape (grid_size * patch_size, grid_size * patch_size, 3)."""
        size = self.grid_size * patch_size, self.grid_size * patch_size
        if self.rotation:
            pixels = np.asarray(_crop_rotated(photo, self.box, size, self.rotation))
        else:
            pixels = np.asarray(photo.crop(self.box, size))
        return pixels[:, ::-1] if self.mirrored else pixels

    def to_grid(self, points: Points) -> Points:
        """Convert photo pixels (..., 2) to grid coordinates, in which a patch has side 1."""
        return self._mirror((points - self.box[:2]) / get_box_size(self.box)) * self.grid_size

    def to_photo(self, points: Points) -> Points:
        """Convert grid coordinates (..., 2) to photo pixels."""
        return self.box[:2] + self._mirror(points / self.grid_size) * get_box_size(self.box)

    def find_nearest_patches(self, other: View) -> tuple[Array, Array]:
        """Return the row and column in this view of each patch of `other`."""
        xy = self.to_grid(other.to_photo(other.patch_centers))
        columns, rows = xy.astype(int).clip(0, self.grid_size - 1).transpose(2, 0, 1)
        return rows, columns

    def _mirror(self, normalized_xy: Points) -> Points:
        return normalized_xy * (-1, 1) + (1, 0) if self.mirrored else normalized_xy


def make_whole_view(size: tuple[int, int], preset: Preset) -> View:
    """Return the scene view of a photo of this width and height."""
    return View(get_image_box(size), preset.scene_grid_size, prunable=True)


def is_large_subject(subject_box: Box, size: tuple[int, int]) -> bool:
    """Return whether the scene view of a photo of `size` shows the subject well."""
    return bool((get_box_size(subject_box) / size).max() >= CROP_CONFIG.large_subject_fraction)


def make_window_view(
    subject_box: Box, other_boxes: Sequence[Box], size: tuple[int, int], preset: Preset
) -> View:
    """Return a scene view that frames one subject as if it were alone, without `other_boxes`."""
    subject_size = get_box_size(subject_box)
    min_side = max(subject_size.max() * CROP_CONFIG.window_min_side_ratio, PATCH_SIZE)
    window_size = np.maximum(subject_size, min_side) * CROP_CONFIG.window_margin
    window = _center_in_photo(subject_box, window_size, size)
    for other_box in other_boxes:
        gaps = compute_edge_gaps(subject_box, other_box)
        edge = int(gaps.argmax())
        direction = -1 if edge < 2 else 1
        margin = min(direction * (window[edge] - subject_box[edge]), max(gaps[edge], 0))
        window[edge] = subject_box[edge] + direction * margin
    window = make_box(get_box_center(window), np.maximum(get_box_size(window), PATCH_SIZE))
    return View(np.rint(window), preset.scene_grid_size)


def make_subject_view(
    subject_box: Box, size: tuple[int, int], preset: Preset, prunable: bool = False
) -> View:
    """Return the view of a subject with its margin, clipped to a photo of `size`."""
    crop_size = get_box_size(subject_box) * preset.subject_margin
    min_side = max(crop_size.max() / CROP_CONFIG.max_aspect_ratio, PATCH_SIZE)
    box = _center_in_photo(subject_box, np.maximum(crop_size, min_side), size)
    return View(np.rint(box), preset.subject_grid_size, prunable=prunable)


def make_close_up_view(region_box: Box, subject_box: Box, preset: Preset) -> View:
    """Return the view of a region, whose box can be as small as a point."""
    crop_size = get_box_size(region_box) * preset.close_up_margin
    min_side = max(
        crop_size.max() / preset.close_up_max_aspect_ratio,
        get_box_size(subject_box).max() * preset.close_up_min_fraction,
        PATCH_SIZE,
    )
    box = make_box(get_box_center(region_box), np.maximum(crop_size, min_side))
    return View(np.rint(box), preset.close_up_grid_size)


def _center_in_photo(box: Box, crop_size: Array, photo_size: tuple[int, int]) -> Box:
    """Return a box of `crop_size` around the center of `box`, clipped to the photo."""
    center = get_box_center(box).clip(0, photo_size)
    return clip_box(make_box(center, crop_size), get_image_box(photo_size))


def _crop_rotated(photo: Photo, box: Box, size: tuple[int, int], rotation: Rotation) -> Image.Image:
    """First resize a square that contains the box at any angle: `transform` does not antialias."""
    pixel_size = get_box_size(box) / size
    diagonal = float(np.hypot(*get_box_size(box)))
    square = make_box(rotation.inverse(get_box_center(box)), diagonal)
    size_px = math.ceil(diagonal / pixel_size.mean())
    unit_offsets = np.array([[0, 0], [1, 0], [0, 1]])
    origin, right, down = rotation.inverse(box[:2] + pixel_size * unit_offsets)
    columns = [right - origin, down - origin, origin - square[:2]]
    matrix = np.stack(columns, axis=1) * size_px / diagonal
    return photo.crop(square, (size_px, size_px)).transform(
        size, Image.Transform.AFFINE, matrix.ravel().tolist(), Image.Resampling.BICUBIC
    )
