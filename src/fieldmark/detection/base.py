"""The `Detector` protocol, and the records that pass from detection to feature extraction."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fieldmark.backbones.base import EncodeFunction, Tokens
from fieldmark.backbones.crops import make_whole_view
from fieldmark.config import Preset
from fieldmark.detection.model import ScoredBox
from fieldmark.keypoints.consensus import Pose
from fieldmark.keypoints.predictor import KeypointPrediction
from fieldmark.utils.boxes import Box, get_box_size

MAJOR_SUBJECT_COUNT = 3  # a photo's less prominent subjects get pruned views, and no close-up


@dataclass(frozen=True)
class SubjectCandidate(ScoredBox):
    """A detected subject, before its box is refined."""

    scene: Tokens  # the whole photo if that shows it large and alone, and else a window around it
    prominence: float = 1.0  # from its score, size and position; it ranks a photo's subjects
    # Set after `detect_single_subject` and beyond `MAJOR_SUBJECT_COUNT`. Others lose accuracy.
    prunable: bool = False


@dataclass(frozen=True)
class CoarseLocalization:
    """One subject's box, with the scene view and the subject view that gave it."""

    photo_size: tuple[int, int]
    scene: Tokens
    subject: Tokens
    box: Box
    keypoint_predictions: list[KeypointPrediction]  # one per view; empty without keypoints
    extra_view_budget: int  # views that may still be spent beyond the default ones


@dataclass(frozen=True)
class Detection:
    """A localized subject, ready for feature extraction."""

    localization: CoarseLocalization
    encode: EncodeFunction  # masks the photo's other subjects
    pose: Pose | None = None  # set if the keypoints are final
    candidate: SubjectCandidate | None = None  # set if a detector found it


class Detector(Protocol):
    """Finds the subjects of a photo from backbone tokens."""

    def detect_subjects(
        self,
        photo_size: tuple[int, int],
        encode: EncodeFunction,
        max_count: int,
        *,
        keep_best: bool = False,
        min_level: int = 0,
    ) -> list[SubjectCandidate]:
        """Return up to `max_count` subjects, the most prominent first.

        Args:
            keep_best: Return the best candidate of a photo without any subject.
            min_level: The level of the view pyramid to reach even beside a confident large
                candidate. Level n has about n x n tiles, and level 0 is the scene view.
        """

    def detect_single_subject(self, scene: Tokens) -> SubjectCandidate | None:
        """Return the subject if the scene view clearly shows exactly one."""

    def get_retry_level(self, photo_size: tuple[int, int], has_subjects: bool) -> int:
        """Return the `min_level` for a photo without a known subject, or 0 to search no further."""


@dataclass(frozen=True)
class FullFrameDetector:
    """A `Detector` for subjects that fill the frame, such as textures."""

    preset: Preset

    def detect_subjects(
        self,
        photo_size: tuple[int, int],
        encode: EncodeFunction,
        max_count: int,
        *,
        keep_best: bool = False,
        min_level: int = 0,
    ) -> list[SubjectCandidate]:
        return [self.detect_single_subject(encode(make_whole_view(photo_size, self.preset)))]

    def detect_single_subject(self, scene: Tokens) -> SubjectCandidate:
        return SubjectCandidate(scene.view.box, 1.0, scene)

    def get_retry_level(self, photo_size: tuple[int, int], has_subjects: bool) -> int:
        return 0


def compute_relative_uncertainty(prediction: KeypointPrediction) -> float:
    """Return the visible keypoints' mean expected error, as a fraction of the subject's size."""
    error = np.average(prediction.uncertainty, weights=prediction.visibility + 1e-6)
    return float(error / max(get_box_size(prediction.box).max(), 1))
