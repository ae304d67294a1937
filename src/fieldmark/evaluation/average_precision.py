"""COCO's average precision (AP): of boxes by IoU, and of keypoints by their similarity (OKS).

The definitions are those of cocodataset.org, "Detection Evaluation" and "Keypoint Evaluation".
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fieldmark.datasets.records import Annotation, Entry
from fieldmark.evaluation import matching
from fieldmark.export.coco import compute_detection_score, get_detector_score, match_name
from fieldmark.results import Record, Subject
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import (
    MIN_MATCH_IOU,
    Box,
    compute_area,
    compute_containment,
    compute_iou,
    get_box_center,
    get_box_size,
    make_box,
)

RECALL_THRESHOLDS = np.linspace(0, 1, 101)
OKS_THRESHOLDS = np.linspace(0.5, 0.95, 10)
MAX_DETECTIONS = 20  # per class and photo

# COCO's per-keypoint standard deviations, relative to a person's scale (pycocotools, `Params`).
_PAIRED_SIGMAS = {"eye": 0.025, "ear": 0.035, "shoulder": 0.079, "elbow": 0.072, "wrist": 0.062}
_PAIRED_SIGMAS |= {"hip": 0.107, "knee": 0.087, "ankle": 0.089}
PERSON_SIGMAS = {"nose": 0.026} | {
    f"{side}_{name}": sigma for name, sigma in _PAIRED_SIGMAS.items() for side in ("left", "right")
}
DEFAULT_SIGMA = 0.067  # for any other skeleton: the mean of those 17
MASK_AREA_FRACTION = 0.53  # of the box, if no area is annotated, as in CrowdPose's evaluation
IGNORE_REGION_SCALE = 3  # relative to the box of an annotation without keypoints

ScoredPhoto = tuple[Sequence[Entry], Sequence[Subject]]  # its ground truth and its predictions


class DetectionMetrics(Record):
    """Detection at an IoU of 0.5, over the photos in which every subject has a true box."""

    photos: int
    true_boxes: int
    detections: int  # without those that only match a crowd box
    precision: float | None
    recall: float
    average_precision: float


@dataclass(frozen=True)
class _SimilarityMatrix:
    """One photo's detections, by descending score, against its ground truths and crowd boxes."""

    similarities: Array  # (detection_count, ground_truth_count + crowd_count)
    scores: list[float]
    is_scored: list[bool]  # of each ground truth
    crowd_count: int


def compute_detection_metrics(photos: Sequence[ScoredPhoto]) -> DetectionMetrics | None:
    """Score the subjects' boxes, whatever their class, or return None without true boxes."""
    matrices = []
    for entries, subjects in photos:
        true_boxes = [box for entry in entries if (box := matching.get_true_box(entry)) is not None]
        if len(true_boxes) < len(entries):
            continue
        ranked, crowds = matching.rank_by_score(subjects), _get_crowd_boxes(entries)
        boxes, scores = matching.stack_boxes(ranked)[:, None], list(map(get_detector_score, ranked))
        ious = compute_iou(boxes, np.reshape(true_boxes, (-1, 4)))
        similarities = np.hstack([ious, compute_containment(boxes, np.reshape(crowds, (-1, 4)))])
        matrices.append(_SimilarityMatrix(similarities, scores, [True] * len(entries), len(crowds)))
    if not (true_box_count := _count_positives(matrices)):
        return None
    is_true_positive = _find_true_positives(matrices, MIN_MATCH_IOU)
    return DetectionMetrics(
        photos=len(matrices),
        true_boxes=true_box_count,
        detections=len(is_true_positive),
        precision=is_true_positive.mean() if len(is_true_positive) else None,
        recall=is_true_positive.sum() / true_box_count,
        average_precision=_compute_average_precision(is_true_positive, true_box_count),
    )


def compute_oks_ap(
    photos: Sequence[ScoredPhoto], keypoint_names: list[str], *, by_class: bool = True
) -> float | None:
    """Return the AP averaged over OKS thresholds and classes, or None without ground truth.

    A crowd box has no label, so detections of any class that match it are ignored.

    Args:
        keypoint_names: The annotations' keypoints. Only those that all subjects have are scored.
        by_class: Whether a detection must have the ground-truth label to match.
    """
    predictions = [subject.keypoints for _, subjects in photos for subject in subjects]
    shared_names = [name for name in keypoint_names if all(name in row for row in predictions)]
    if not shared_names:
        return None
    scorer, matrices_by_class = _OksScorer(keypoint_names, shared_names), defaultdict(list)
    for entries, subjects in photos:
        annotations, detections, crowds = (
            defaultdict(list),
            defaultdict(list),
            _get_crowd_boxes(entries),
        )
        for entry in entries:
            annotations[entry.label if by_class else ""].append(entry.annotation)
        for subject in subjects:
            detections[subject.candidates[0].label if by_class else ""].append(subject)
        for label in dict.fromkeys([*annotations, *detections]):
            matrix = scorer.compute_matrix(detections[label], annotations[label], crowds)
            matrices_by_class[label].append(matrix)
    precisions = [
        _compute_average_precision(_find_true_positives(matrices, threshold), positive_count)
        for matrices in matrices_by_class.values()
        if (positive_count := _count_positives(matrices))
        for threshold in OKS_THRESHOLDS
    ]
    return float(np.mean(precisions)) if precisions else None


class _OksScorer:
    """Computes OKS over the keypoints that both the annotations and the predictions have."""

    def __init__(self, keypoint_names: list[str], shared_names: list[str]) -> None:
        self._names = shared_names
        self._columns = [keypoint_names.index(name) for name in shared_names]
        person = {match_name(name, keypoint_names): sigma for name, sigma in PERSON_SIGMAS.items()}
        sigmas = {} if None in person else person
        self._sigmas = np.array([sigmas.get(name, DEFAULT_SIGMA) for name in shared_names])

    def compute_matrix(
        self, subjects: list[Subject], annotations: list[Annotation | None], crowds: list[Box]
    ) -> _SimilarityMatrix:
        ranked = sorted(subjects, key=compute_detection_score, reverse=True)[:MAX_DETECTIONS]
        keypoints = [subject.keypoints[name] for subject in ranked for name in self._names]
        xy = np.reshape([(point.x, point.y) for point in keypoints], (-1, len(self._names), 2))
        columns = [self._score_annotation(xy, annotation) for annotation in annotations]
        columns += [self._score_ignore_region(xy, box, _estimate_area(box)) for box in crowds]
        is_scored = [
            annotation is not None and bool(annotation.has_coordinates[self._columns].any())
            for annotation in annotations
        ]
        scores = list(map(compute_detection_score, ranked))
        oks = np.reshape(columns, (len(columns), len(ranked))).T
        return _SimilarityMatrix(oks, scores, is_scored, len(crowds))

    def _score_annotation(self, xy: Array, annotation: Annotation | None) -> Array:
        if annotation is None:  # a subject with only a label matches a detection anywhere
            return np.ones(len(xy))
        area = annotation.area or _estimate_area(annotation.box)
        if not (mask := annotation.has_coordinates[self._columns]).any():
            return self._score_ignore_region(xy, annotation.box, area)
        offsets = xy - annotation.points[self._columns]
        return _compute_oks(offsets[:, mask], self._sigmas[mask], area)

    def _score_ignore_region(self, xy: Array, box: Box, area: float) -> Array:
        region = make_box(get_box_center(box), IGNORE_REGION_SCALE * get_box_size(box))
        return _compute_oks(xy - xy.clip(region[:2], region[2:]), self._sigmas, area)


def _compute_oks(offsets: Array, sigmas: Array, area: float) -> Array:
    """Return the OKS of pixel `offsets` of shape (..., keypoint_count, 2)."""
    denominator = 2 * (area + np.spacing(1)) * (2 * sigmas) ** 2
    return np.exp(-(offsets**2).sum(axis=-1) / denominator).mean(axis=-1)


def _estimate_area(box: Box) -> float:
    return MASK_AREA_FRACTION * float(compute_area(box))


def _get_crowd_boxes(entries: Sequence[Entry]) -> list[Box]:
    """Return the distinct crowd boxes of one photo's entries."""
    return list({tuple(box): box for entry in entries for box in entry.crowd_boxes}.values())


def _count_positives(matrices: Sequence[_SimilarityMatrix]) -> int:
    return sum(sum(matrix.is_scored) for matrix in matrices)


def _find_true_positives(matrices: Sequence[_SimilarityMatrix], threshold: float) -> Array:
    """Return whether each detection has a match, by descending score. Ties keep their order.

    A detection that matches a crowd box or an unscored ground truth is left out.
    """
    outcomes = []
    for matrix in matrices:
        is_scored = np.array(matrix.is_scored + [False] * matrix.crowd_count, bool)
        indices = matching.match_greedily(
            matrix.similarities, threshold, is_scored, matrix.crowd_count
        )
        for score, index in zip(matrix.scores, indices, strict=True):
            if index == matching.UNMATCHED or is_scored[index]:
                outcomes.append((score, index != matching.UNMATCHED))
    outcomes.sort(key=lambda outcome: -outcome[0])
    return np.array([is_matched for _, is_matched in outcomes], bool)


def _compute_average_precision(is_true_positive: Array, positive_count: int) -> float:
    """Return the interpolated precision, averaged over `RECALL_THRESHOLDS`."""
    counts = is_true_positive.cumsum()
    precision = np.append(counts / np.arange(1, len(counts) + 1), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(envelope[np.searchsorted(counts / positive_count, RECALL_THRESHOLDS)].mean())
