"""Edge Box proposals (Zitnick and Dollár 2014), and their selection in Shih et al. 2015.

`boxes` has shape (proposals, 4), the highest score first. No other module needs OpenCV.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldmark.backbones.crops import View
from fieldmark.config import PROPOSAL_PADDING
from fieldmark.errors import FieldmarkError
from fieldmark.media.image import Photo
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import (
    Box,
    clip_box,
    compute_containment,
    compute_iou,
    get_box_center,
    get_box_size,
    get_image_box,
    make_box,
)
from fieldmark.utils.extras import get_install_command

MAX_PROPOSALS = 3000  # as in section 3.1


@dataclass(frozen=True)
class EdgeBoxConfig:
    # Chosen on CUB's training photos, for speed and for the recall of head and torso.
    longer_side_px: int = 160
    blur_std_px: float = 1.5
    min_area_px: int = 100
    min_edge_magnitude: float = 0.2  # relative to the strongest edge
    # Sections 3.1 and 3.2: a proposal on the subject.
    min_subject_containment: float = 0.5
    min_subject_iou: float = 0.2
    max_subject_proposals: int = 200  # the paper is left with 50 to 200
    # Section 3.3: a proposal that can be the whole body.
    min_body_containment: float = 0.9
    min_body_iou: float = 0.5


CONFIG = EdgeBoxConfig()


def require_opencv() -> Any:
    """Return the `cv2` module, or raise an error that says how to install it."""
    try:
        import cv2
        import cv2.ximgproc
    except ImportError as error:
        raise FieldmarkError(
            "The `paper` preset needs OpenCV's contrib modules for Edge Boxes, and they are not "
            f'installed. They come with the "paper" extra. Run: {get_install_command("paper")}'
        ) from error
    return cv2


def compute_edge_boxes(photo: Photo, attention: Array) -> Array:
    """Return ranked proposals in pixels of the photo (section 3.1). A blank photo has none.

    `attention` is the (grid_size, grid_size) map of the whole view.
    """
    image = photo.resize(CONFIG.longer_side_px)
    if image.width * image.height < 4 * CONFIG.min_area_px:
        return np.empty((0, 4))
    # It is created for each photo, because it keeps state between calls.
    edge_boxes = require_opencv().ximgproc.createEdgeBoxes(
        maxBoxes=MAX_PROPOSALS, minBoxArea=CONFIG.min_area_px, edgeMinMag=CONFIG.min_edge_magnitude
    )
    edges, orientations = compute_thin_edges(np.asarray(image, np.float32), attention)
    xywh, _ = edge_boxes.getBoundingBoxes(edges, orientations)
    corners, sizes = np.hsplit(np.array(xywh, float).reshape(-1, 4), 2)
    boxes = np.hstack([corners, corners + sizes]) - 1  # OpenCV's coordinates are 1-based here
    scale = np.tile(np.divide(photo.size, image.size), 2)
    return clip_box(boxes * scale, get_image_box(photo.size))


def compute_thin_edges(pixels: Array, attention: Array) -> tuple[Array, Array]:
    """Return the edge magnitudes in [0, 1] and gradient angles of (height, width, 3) pixels.

    Gradients with non-maximum suppression replace the paper's structured forest, whose model
    OpenCV does not ship. The forest learns to ignore texture and clutter; here the backbone's
    attention suppresses them.
    """
    cv2 = require_opencv()
    blurred = cv2.GaussianBlur(pixels, (0, 0), CONFIG.blur_std_px)
    gradients = np.stack([cv2.Sobel(blurred, cv2.CV_32F, *order) for order in ((1, 0), (0, 1))])
    strongest_channel = np.hypot(*gradients).argmax(axis=-1)
    dx, dy = np.take_along_axis(gradients, strongest_channel[None, ..., None], axis=-1)[..., 0]
    magnitude, angle = np.hypot(dx, dy), np.arctan2(dy, dx) % np.float32(np.pi)
    y, x = np.indices(magnitude.shape, np.float32)
    forward, backward = (
        cv2.remap(magnitude, x + sign * np.cos(angle), y + sign * np.sin(angle), cv2.INTER_LINEAR)
        for sign in (1, -1)
    )
    is_local_maximum = (magnitude >= forward) & (magnitude >= backward)
    weights = cv2.resize(attention / attention.max(), magnitude.shape[::-1])
    edges = magnitude * is_local_maximum * weights
    return np.sqrt(edges / max(edges.max(), np.float32(1))), angle


def make_proposal_view(box: Box, grid_size: int) -> View:
    """Return the padded box, warped to a square (section 3.1)."""
    padded_size = np.maximum(get_box_size(box), 1) * PROPOSAL_PADDING
    return View(make_box(get_box_center(box), padded_size), grid_size)


def filter_boxes_on_subject(boxes: Array, subject_box: Box) -> Array:
    """Return the proposals on the subject (sections 3.1 and 3.2), or else its own box."""
    is_kept = compute_containment(boxes, subject_box) >= CONFIG.min_subject_containment
    is_kept &= compute_iou(boxes, subject_box) >= CONFIG.min_subject_iou
    return boxes[is_kept][: CONFIG.max_subject_proposals] if is_kept.any() else subject_box[None]


def select_proposals(boxes: Array, size: tuple[int, int], subject_box: Box | None) -> Array:
    """Return the proposals for either case of section 3.2. Without any, it is the whole photo."""
    if subject_box is not None:
        return filter_boxes_on_subject(boxes, subject_box)
    return boxes if len(boxes) else get_image_box(size)[None]


def expand_to_body_box(keypoint_box: Box, boxes: Array) -> Box:
    """Return the top proposal that fits around `keypoint_box`, or else that box (section 3.3)."""
    is_match = compute_containment(keypoint_box, boxes) >= CONFIG.min_body_containment
    is_match &= compute_iou(keypoint_box, boxes) >= CONFIG.min_body_iou
    return np.asarray(boxes[is_match.argmax()] if is_match.any() else keypoint_box)
