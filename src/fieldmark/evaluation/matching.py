"""Assigns predicted subjects to the ground-truth subjects of a photo."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fieldmark.datasets.records import Annotation, Entry
from fieldmark.export.coco import get_detector_score
from fieldmark.results import Candidate, Keypoint, Subject
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import (
    MIN_MATCH_IOU,
    Box,
    compute_containment,
    compute_iou,
    get_bounding_box,
    get_box_center,
    get_box_size,
)

MIN_OVERLAP = 0.5  # the fraction of the smaller box that lies in the other, for a loose match
UNMATCHED = -1
_PLACEHOLDER_BOX = (0, 0, 0, 0)


@dataclass(frozen=True)
class MatchedSubject:
    """A ground-truth entry and its predicted subject, which is a placeholder if it was missed."""

    entry: Entry
    subject: Subject

    @property
    def top_candidate(self) -> Candidate:
        """The top-1 prediction."""
        return self.subject.candidates[0]

    @property
    def is_missed(self) -> bool:
        """Whether no detection matches the entry."""
        return is_placeholder(self.subject)

    @property
    def is_correct(self) -> bool:
        """Whether the top-1 label is the ground-truth label."""
        return self.top_candidate.label == self.entry.label

    @property
    def is_misclassified(self) -> bool:
        """Whether the subject was detected, but classified as another class."""
        return not self.is_correct and not self.is_missed


def make_placeholder(keypoint_names: Sequence[str]) -> Subject:
    """Return the prediction for a missed subject: no box, label, region or visible keypoint."""
    missing_keypoint = Keypoint(x=0, y=0, confidence=0, visible=False)
    return Subject(
        box=_PLACEHOLDER_BOX,
        known=False,
        novelty=1,
        candidates=[Candidate(label="", probability=0)],
        keypoints=dict.fromkeys(keypoint_names, missing_keypoint),
        regions={},
    )


def is_placeholder(subject: Subject) -> bool:
    """Return whether `subject` is from `make_placeholder`."""
    return subject.box == _PLACEHOLDER_BOX


def get_annotated_box(entry: Entry) -> Box | None:
    """Return the box, true or derived, unless it is missing or a side is under one pixel."""
    if entry.annotation and get_box_size(entry.annotation.box).min() >= 1:
        return entry.annotation.box
    return None


def get_true_box(entry: Entry) -> Box | None:
    """Return the annotated box, unless it was derived from keypoints."""
    return None if entry.annotation and _is_derived(entry.annotation) else get_annotated_box(entry)


def rank_by_score(subjects: Sequence[Subject]) -> list[Subject]:
    """Sort by descending detector score. Equal scores keep their order."""
    return sorted(subjects, key=get_detector_score, reverse=True)


def stack_boxes(subjects: Sequence[Subject]) -> Array:
    """Return the subjects' boxes, of shape (len(subjects), 4)."""
    return np.array([subject.box for subject in subjects], float).reshape(-1, 4)


def match_greedily(
    similarities: Array, threshold: float, is_scored: Array, crowd_count: int = 0
) -> Array:
    """Give each detection in turn the most similar available ground truth.

    Args:
        similarities: Shape (detection_count, ground_truth_count), by descending detection score.
        threshold: The minimum similarity of a match.
        is_scored: Shape (ground_truth_count,). The others only get otherwise unmatched detections.
        crowd_count: The number of trailing ground truths that match any number of detections.

    Returns:
        Shape (detection_count,): the index of the ground truth, or `UNMATCHED`.
    """
    indices, is_available = np.full(len(similarities), UNMATCHED), np.ones(len(is_scored), bool)
    for detection_index, row in enumerate(similarities):
        if candidates := np.flatnonzero(is_available & (row >= threshold)).tolist():
            *_, best_index = max((is_scored[index], row[index], index) for index in candidates)
            indices[detection_index] = best_index
            is_available[best_index] = best_index >= len(is_scored) - crowd_count
    return indices


def match_subjects(
    entries: Sequence[Entry], subjects: Sequence[Subject], placeholder: Subject
) -> list[MatchedSubject]:
    """Assign a predicted subject, or else `placeholder`, to each ground-truth entry of one photo.

    A photo's only entry gets the first subject, if their boxes match loosely. Several entries are
    matched one-to-one in order of score: true boxes at `MIN_MATCH_IOU`, and derived ones loosely.
    An entry without a box gets the first subject that no box matches.
    """
    is_single = len(entries) == 1 and not entries[0].crowd_boxes
    ranked = list(subjects[:1]) if is_single else rank_by_score(subjects)
    boxes = stack_boxes(ranked)
    similarities = np.full((len(ranked), len(entries)), -1.0)
    for index, entry in enumerate(entries):
        if (box := get_annotated_box(entry)) is not None:
            iou = compute_iou(boxes, box)
            overlap = np.maximum(compute_containment(boxes, box), compute_containment(box, boxes))
            is_loose = is_single or get_true_box(entry) is None
            is_match = overlap >= MIN_OVERLAP if is_loose else iou >= MIN_MATCH_IOU
            similarities[is_match, index] = iou[is_match]
    indices = match_greedily(similarities, 0, np.ones(len(entries), bool)).tolist()
    matched = {
        index: subject for index, subject in zip(indices, ranked, strict=True) if index != UNMATCHED
    }
    unmatched = (subject for subject in subjects if subject not in matched.values())
    first_unmatched = next(unmatched, placeholder)
    matches = []
    for index, entry in enumerate(entries):
        default = first_unmatched if get_annotated_box(entry) is None else placeholder
        matches.append(MatchedSubject(entry, matched.get(index, default)))
    return matches


def _is_derived(annotation: Annotation) -> bool:
    """The loader also sets `has_box` on the square that it centers on a few keypoints."""
    if not annotation.has_box:
        return True
    if not len(points := annotation.points[annotation.has_coordinates]):
        return False
    width, height = get_box_size(annotation.box)
    offset = get_box_center(annotation.box) - get_box_center(get_bounding_box(points))
    return bool(np.allclose([width - height, *offset], 0))
