"""Geometry of axis-aligned boxes.

A box is `[left, top, right, bottom]` and a point is `[x, y]`, in pixels. Functions that document
a shape (..., 4) broadcast over leading axes.
"""

import numpy as np

from fieldmark.utils.arrays import Array

Box = Array  # (4,)
Points = Array  # (n, 2)

SQUARE_MARGIN = 1.2  # the side of a displayed crop, relative to the longer side of its box
MIN_MATCH_IOU = 0.5  # with the ground truth, for a predicted box to count as correct
_MIN_INDICES, _MAX_INDICES = np.array([0, 1, 0, 1]), np.array([2, 3, 2, 3])


def get_image_box(size: tuple[int, int]) -> Box:
    """Return the box that covers an image of this width and height."""
    return np.array([0.0, 0.0, *size])


def get_box_size(box: Box) -> Array:
    """Return the width and height: (..., 4) to (..., 2)."""
    return box[..., 2:] - box[..., :2]


def get_box_center(box: Box) -> Array:
    """Return the center: (..., 4) to (..., 2)."""
    return (box[..., :2] + box[..., 2:]) / 2


def compute_area(box: Box) -> Array:
    """Return the area, which is 0 for an inverted box: (..., 4) to (...)."""
    return get_box_size(box).clip(min=0).prod(axis=-1)


def make_box(center: Array, size: Array | float) -> Box:
    """Return the box with this center, and this width and height: (..., 2) to (..., 4)."""
    return np.concatenate([center - size / 2, center + size / 2], axis=-1)


def get_bounding_box(points: Points) -> Box:
    """Return the smallest box that contains every point: (n, 2) to (4,)."""
    return np.concatenate([points.min(axis=0), points.max(axis=0)])


def clip_box(box: Box, bounds: Box) -> Box:
    """Return the intersection of boxes (..., 4), which has no area if they are disjoint."""
    return np.minimum(np.maximum(box, bounds.take(_MIN_INDICES, -1)), bounds.take(_MAX_INDICES, -1))


def compute_iou(first: Box, second: Box) -> Array:
    """Return the intersection over union: (..., 4) to (...)."""
    overlap = compute_area(clip_box(first, second))
    return overlap / np.maximum(compute_area(first) + compute_area(second) - overlap, 1e-9)


def compute_containment(box: Box, bounds: Box) -> Array:
    """Return the fraction of the area of `box` that lies in `bounds`: (..., 4) to (...)."""
    return compute_area(clip_box(box, bounds)) / np.maximum(compute_area(box), 1e-9)


def compute_edge_gaps(box: Box, other: Box) -> Array:
    """Return how far `other` lies beyond each edge of `box`. All 4 are negative if they overlap."""
    return np.concatenate([box[:2] - other[2:], other[:2] - box[2:]])


def are_inside(points: Points, box: Box) -> Array:
    """Return a mask (...) of the points (..., 2) that lie in the box (..., 4) or on its edge."""
    return np.asarray(((points >= box[..., :2]) & (points <= box[..., 2:])).all(axis=-1))


def round_box(box: Box) -> tuple[int, int, int, int]:
    """Return the edges as built-in integers."""
    left, top, right, bottom = (round(edge) for edge in box.tolist())
    return left, top, right, bottom


def make_square_box(box: Box, size: tuple[int, int], margin: float = SQUARE_MARGIN) -> Box:
    """Return a square around `box` with some context, shifted into an image of `size`."""
    longer_side = get_box_size(box).max()
    side = max(longer_side, min(longer_side * margin, min(size)), 8.0)
    half_size = np.minimum(side, size) / 2
    return make_box(get_box_center(box).clip(half_size, size - half_size), side)
