"""Localizes regions in a subject view, from discovered detectors or from keypoints."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fieldmark.backbones.crops import View
from fieldmark.keypoints.consensus import Pose
from fieldmark.utils.arrays import Array, sigmoid
from fieldmark.utils.boxes import Box, Points, clip_box, get_bounding_box, make_box

MIN_REGION_KEYPOINTS = 2  # one point spans no box
UNIFORM_WIDTH_IN_STDS = 12**0.5  # the width of a uniform distribution, in standard deviations


@dataclass(frozen=True)
class RegionLocalizationConfig:
    """Lengths are in patches."""

    peak_fraction: float = 0.5  # a detection is the response above this fraction of the peak
    peak_radius: float = 3.0  # the standard deviation of the Gaussian window around the peak
    min_box_side: float = 2.0
    keypoint_radius: float = 1.0  # the standard deviation of the patch weights around a keypoint


CONFIG = RegionLocalizationConfig()


@dataclass(frozen=True)
class Region:
    """A region localized in one photo."""

    box: Box
    presence: float  # the probability that the photo shows it
    patch_weights: Array  # (grid_size, grid_size): pooling weights over the subject view

    @property
    def is_present(self) -> bool:
        return self.presence >= 0.5


@dataclass(frozen=True)
class RegionDetector:
    """A linear detector of one discovered region (Wah et al. 2015, section 3.3.1)."""

    template: Array  # (embed_dim,)
    sigmoid: Array  # (2,): the slope and intercept that map the peak response to presence


def detect_regions(
    detectors: Sequence[RegionDetector], appearance: Array, view: View
) -> list[Region]:
    """Return each detector's region, whose box has the mean and variance of its patch weights.

    `appearance` is the (grid_size, grid_size, embed_dim) result of `subtract_subject_mean`.
    """
    if not detectors:
        return []
    centers = view.patch_centers.reshape(-1, 2)
    templates = np.stack([detector.template for detector in detectors])
    responses = np.einsum("nw,dw->dn", appearance.reshape(len(centers), -1), templates)
    weights = compute_patch_weights(responses, centers)
    means = weights @ centers
    variances = weights @ centers**2 - means**2 + 1 / 12  # plus the variance within a patch
    sizes = (UNIFORM_WIDTH_IN_STDS * np.sqrt(variances)).clip(min=CONFIG.min_box_side)
    boxes = clip_box(view.to_photo(make_box(means, sizes).reshape(-1, 2)).reshape(-1, 4), view.box)
    slopes, intercepts = np.array([detector.sigmoid for detector in detectors], float).T
    presences = sigmoid(slopes * responses.max(axis=1) + intercepts)
    weight_maps = weights.reshape(-1, view.grid_size, view.grid_size)
    return list(map(Region, boxes, presences.tolist(), weight_maps, strict=True))


def subtract_subject_mean(patch_tokens: Array, mask: Array) -> Array:
    """Center the tokens on those in the subject's `mask`, so that they encode part, not class."""
    return patch_tokens - patch_tokens[mask].mean(axis=0)


def compute_patch_weights(responses: Array, centers: Points) -> Array:
    """Return weights that sum to 1 around the peak of (..., patches) responses."""
    margins, squared_distances = measure_around_peak(responses, centers)
    weights = margins * np.exp(-squared_distances / (2 * CONFIG.peak_radius**2))
    return weights / weights.sum(axis=-1, keepdims=True)


def measure_around_peak(responses: Array, centers: Points) -> tuple[Array, Array]:
    """Return each patch's response above `peak_fraction`, and its squared distance to the peak."""
    peak, peak_index = responses.max(-1, keepdims=True), responses.argmax(-1, keepdims=True)
    x, y = centers.T
    squared_distances = (x - x[peak_index]) ** 2 + (y - y[peak_index]) ** 2
    margins = (responses - CONFIG.peak_fraction * peak).clip(min=0)
    return margins + 1e-6 * (squared_distances == 0), squared_distances


def compute_region_box(points: Points, visible: Array) -> Box | None:
    """Return the bounding box of a region's visible keypoints, or None if it has under two."""
    return get_bounding_box(points[visible]) if visible.sum() >= MIN_REGION_KEYPOINTS else None


def build_keypoint_region(pose: Pose, keypoint_indices: Sequence[int], view: View) -> Region:
    """Return the region that these keypoints span (Shih et al. 2015, section 3.3).

    Its presence is the second highest confidence of its keypoints.
    """
    confidence = pose.confidence[list(keypoint_indices)]
    presence = float(np.sort(confidence)[-MIN_REGION_KEYPOINTS])
    visible_indices = np.array(keypoint_indices)[confidence >= min(0.5, presence)]
    grid_xy = view.to_grid(pose.points[visible_indices])
    offsets = np.arange(view.grid_size) + 0.5 - grid_xy.T[..., None]
    x_weights, y_weights = np.exp(-(offsets**2) / (2 * CONFIG.keypoint_radius**2))
    return Region(pose.compute_box(visible_indices), presence, y_weights.T @ x_weights)
