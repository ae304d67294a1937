"""Multi-proposal consensus on keypoint locations (Shih et al. 2015, section 3.2).

`find_medoid` is equation 3, and `compute_modified_z_scores` is equation 4. `aggregate_proposals`
applies them to hundreds of proposals, as the paper does, and `aggregate_views` to a few views.

`points` has shape (predictions, 2), and `weights` has shape (predictions,). Equal weights give the
paper's equations.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fieldmark.backbones.base import EncodeFunction
from fieldmark.config import ConsensusMethod, ConsensusThresholds
from fieldmark.datasets.records import Annotation
from fieldmark.keypoints.predictor import KeypointPrediction, KeypointPredictor
from fieldmark.keypoints.proposals import expand_to_body_box, make_proposal_view
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import Box, Points, compute_area, get_bounding_box

# The paper's lambda, from Iglewicz and Hoaglin: the median absolute deviation of a unit normal.
Z_SCORE_SCALE = 0.6745


@dataclass(frozen=True)
class ConsensusConfig:
    # Of medoid-shift's kernel, as a fraction of the median crop size. The paper gives none.
    relative_bandwidth: float = 0.1
    # Chosen on held-out training photos of CUB, where it balances false positives and negatives.
    min_visible_confidence: float = 0.6
    view_visibility_threshold: float = 0.1  # a view below it counts only if no view is higher
    # Iglewicz and Hoaglin's threshold. The paper's 0.3 is meant to drop most of 600 predictions.
    view_z_score_threshold: float = 3.5


CONFIG = ConsensusConfig()


@dataclass(frozen=True)
class Pose:
    """The keypoints of one subject, in pixels of the photo."""

    points: Points  # (keypoints, 2)
    confidence: Array  # (keypoints,): the probability of being visible
    inlier_boxes: Array | None = None  # (keypoints, 2, 2): the corners around each one's inliers

    @classmethod
    def from_annotation(cls, annotation: Annotation) -> Pose:
        """Return the annotated pose, with confidences of 0 and 1."""
        return cls(annotation.points, annotation.visible.astype(float))

    @property
    def visible(self) -> Array:
        return self.confidence >= CONFIG.min_visible_confidence

    def compute_box(self, keypoint_indices: Array | slice) -> Box:
        """Return the bounding box of these keypoints, or of their inliers if the pose has those."""
        corners = self.points if self.inlier_boxes is None else self.inlier_boxes
        return get_bounding_box(corners[keypoint_indices].reshape(-1, 2))


@dataclass(frozen=True)
class ProposalPredictions:
    """The keypoints predicted from each proposal. Field names are keys of cached arrays."""

    boxes: Array  # (proposals, 4), without padding
    points: Array  # (proposals, keypoints, 2), in pixels of the photo
    visibility: Array  # (proposals, keypoints)

    def __getitem__(self, rows: slice | Array) -> ProposalPredictions:
        return ProposalPredictions(self.boxes[rows], self.points[rows], self.visibility[rows])


@dataclass(frozen=True)
class KeypointConsensus:
    """The confident predictions of one keypoint, their center and their inliers."""

    points: Array  # (predictions, 2)
    center: Array  # (2,)
    is_inlier: Array  # (predictions,)


def is_confident(visibility: Array, threshold: float) -> Array:
    """Return which predictions reach the visibility threshold."""
    return visibility >= threshold


def find_medoid(points: Points, weights: Array | None = None) -> int:
    """Equation 3: return the index of the point with the least total distance to the others."""
    distances = _compute_pairwise_distances(points)
    return int((distances * (1 if weights is None else weights)).sum(axis=1).argmin())


def compute_modified_z_scores(points: Points, center: Array, weights: Array | None = None) -> Array:
    """Equation 4: return each point's distance to `center` over the median distance, times lambda.

    The median is 0 if most points coincide. Those then score 0, and the others infinity.
    """
    distances = np.linalg.norm(points - center, axis=1)
    median = _compute_median(distances, np.ones(len(points)) if weights is None else weights)
    if median > 0:
        return Z_SCORE_SCALE * distances / median
    return np.where(distances > 0, np.inf, 0.0)


def find_inliers(
    points: Points, center: Array, max_z_score: float, weights: Array | None = None
) -> Array:
    """Return which points have a modified Z-score of at most `max_z_score`."""
    return compute_modified_z_scores(points, center, weights) <= max_z_score


def find_medoid_shift_mode(points: Points, bandwidth: float, weights: Array | None = None) -> int:
    """Return the index of the medoid of the heaviest medoid-shift cluster (Sheikh et al. 2007)."""
    weights = np.ones(len(points)) if weights is None else weights
    modes = _assign_modes(points, bandwidth, weights)
    members = np.flatnonzero(modes == np.bincount(modes, weights).argmax())
    return int(members[find_medoid(points[members], weights[members])])


def predict_proposals(
    boxes: Array, grid_size: int, encode: EncodeFunction, predictor: KeypointPredictor
) -> ProposalPredictions:
    """Run the backbone and the keypoint network on each of the (proposals, 4) boxes."""
    outputs = [
        predictor.predict_points(encode(make_proposal_view(box, grid_size))) for box in boxes
    ]
    points, visibility = (np.stack(column) for column in zip(*outputs, strict=True))
    return ProposalPredictions(boxes, points, visibility)


def aggregate_keypoint(
    predictions: ProposalPredictions,
    keypoint_index: int,
    thresholds: ConsensusThresholds,
    method: ConsensusMethod,
) -> KeypointConsensus:
    """Return the consensus of the confident predictions, or else of the most confident one."""
    visibility = predictions.visibility[:, keypoint_index]
    is_kept = is_confident(visibility, min(thresholds.visibility, visibility.max()))
    points = predictions.points[is_kept, keypoint_index]
    center = _find_center(points, method, predictions.boxes[is_kept])
    return KeypointConsensus(points, center, find_inliers(points, center, thresholds.z_score))


def aggregate_proposals(
    predictions: ProposalPredictions,
    thresholds: ConsensusThresholds,
    method: ConsensusMethod,
    size: tuple[int, int],
) -> Pose:
    """Return the paper's pose, in which a keypoint is visible if any prediction is confident.

    Its confidence is its highest visibility, halved if that is below the threshold.
    """
    max_visibility = predictions.visibility.max(axis=0)
    centers, inlier_boxes = [], []
    for index in range(len(max_visibility)):
        consensus = aggregate_keypoint(predictions, index, thresholds, method)
        centers.append(consensus.center)
        inlier_boxes.append(get_bounding_box(consensus.points[consensus.is_inlier]).reshape(2, 2))
    confidence = np.where(
        is_confident(max_visibility, thresholds.visibility),
        max_visibility.clip(min=CONFIG.min_visible_confidence),
        max_visibility / 2,
    )
    return Pose(np.array(centers).clip(0, size), confidence, np.array(inlier_boxes).clip(0, size))


def aggregate_views(
    predictions: Sequence[KeypointPrediction],
    size: tuple[int, int],
    method: ConsensusMethod = "medoid",
) -> Pose:
    """Return the pose in which each keypoint is the weighted mean of its confident inliers."""
    points = np.stack([prediction.points for prediction in predictions], axis=1)
    visibility = np.stack([prediction.visibility for prediction in predictions], axis=1)
    weights = np.stack([prediction.weights for prediction in predictions], axis=1)
    boxes = np.stack([prediction.view.box for prediction in predictions])
    rows = zip(points, visibility, weights, strict=True)
    xy = np.array([_average_inliers(*row, boxes, method) for row in rows])
    return Pose(xy.clip(0, size), np.average(visibility, axis=1, weights=weights))


def compute_body_box(pose: Pose, boxes: Array) -> Box:
    """Return the subject's box, from its keypoints' inliers and the ranked Edge Boxes."""
    keypoint_box = pose.compute_box(pose.visible if pose.visible.sum() > 1 else slice(None))
    return expand_to_body_box(keypoint_box, boxes)


def _average_inliers(
    points: Points, visibility: Array, weights: Array, boxes: Array, method: ConsensusMethod
) -> Array:
    threshold = min(CONFIG.view_visibility_threshold, visibility[weights > 0].max())
    is_kept = is_confident(visibility, threshold) & (weights > 0)
    points, weights = points[is_kept], weights[is_kept] * visibility[is_kept].clip(min=1e-6)
    if len(points) > 2:  # two points have no outlier
        center = _find_center(points, method, boxes[is_kept], weights)
        weights *= find_inliers(points, center, CONFIG.view_z_score_threshold)
    return np.asarray(weights @ points / weights.sum())


def _find_center(
    points: Points, method: ConsensusMethod, boxes: Array, weights: Array | None = None
) -> Array:
    """Return the representative point. `boxes` holds the crop that each was predicted from."""
    if method == "medoid":
        return points[find_medoid(points, weights)]
    crop_size = max(float(np.median(np.sqrt(compute_area(boxes)))), 1)
    return points[find_medoid_shift_mode(points, CONFIG.relative_bandwidth * crop_size, weights)]


def _assign_modes(points: Points, bandwidth: float, weights: Array) -> Array:
    """Return the index of the mode to which each point converges under a Gaussian kernel."""
    squared_distances = _compute_pairwise_distances(points) ** 2
    kernel = np.exp(-squared_distances / (2 * bandwidth**2))
    modes = np.arange(len(points))
    for _ in range(len(points)):
        roots, root_indices = np.unique(modes, return_inverse=True)
        root_pairs = np.ix_(roots, roots)
        weighted_kernel = kernel[root_pairs] * np.bincount(root_indices, weights)[:, None]
        parents = (squared_distances[root_pairs] @ weighted_kernel).argmin(axis=0)
        for _ in range(len(roots).bit_length()):  # pointer jumping, to the root of each tree
            parents = parents[parents]
        if np.array_equal(roots[parents], roots):
            break
        modes = roots[parents][root_indices]
    return modes


def _compute_pairwise_distances(points: Points) -> Array:
    x, y = points.T
    return np.sqrt((x[:, None] - x) ** 2 + (y[:, None] - y) ** 2)


def _compute_median(values: Array, weights: Array) -> float:
    """Return the weighted median, or the midpoint where each side has exactly half the weight."""
    order = values.argsort()
    cumulative = weights[order].cumsum()
    half = cumulative[-1] / 2
    lower, upper = cumulative.searchsorted(half), cumulative.searchsorted(half, "right")
    return float(values[order[lower]] + values[order[upper]]) / 2
