"""The two localizers that a preset selects from: a few placed views, or Edge Box proposals."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fieldmark.backbones.base import EncodeFunction, Tokens
from fieldmark.backbones.crops import View, make_whole_view
from fieldmark.config import Preset, ProposalConfig
from fieldmark.datasets.records import Annotation
from fieldmark.detection.base import Detection, Detector, SubjectCandidate
from fieldmark.detection.coarse_localizer import CoarseLocalizer
from fieldmark.detection.foreground import ForegroundModel
from fieldmark.inference.options import DEFAULT_OPTIONS, InferenceOptions
from fieldmark.keypoints.consensus import (
    Pose,
    aggregate_proposals,
    compute_body_box,
    predict_proposals,
)
from fieldmark.keypoints.predictor import KeypointPredictor
from fieldmark.keypoints.proposals import compute_edge_boxes, require_opencv, select_proposals
from fieldmark.media.image import Photo
from fieldmark.utils.boxes import Box, are_inside, get_image_box

TRAINING_CANDIDATE_COUNT = 3  # per training photo, among which its label chooses


@dataclass(frozen=True)
class Localizer(ABC):
    """Turns a photo into detections."""

    uses_detector: ClassVar[bool] = True  # which early exits need too
    training_options: ClassVar[InferenceOptions] = DEFAULT_OPTIONS

    coarse: CoarseLocalizer

    @abstractmethod
    def localize_subject(
        self,
        photo: Photo,
        encode: EncodeFunction,
        options: InferenceOptions,
        window: View | None = None,
    ) -> Detection:
        """Localize the one subject of the photo, or of the part of it that `window` covers."""

    def localize_subjects(
        self, photo: Photo, encode: EncodeFunction, options: InferenceOptions, detector: Detector
    ) -> Iterator[Detection]:
        """Localize every subject that this localizer can tell apart, the most prominent first.

        One more than `options.max_subjects` may follow, which shows that the limit was reached.
        """
        yield self.localize_subject(photo, encode, options)

    def localize_labelled_subject(
        self, photo: Photo, encode: EncodeFunction, detector: Detector, candidate_index: int
    ) -> Detection:
        """Localize the subject of a training photo, which has at least one."""
        return self.localize_subject(photo, encode, self.training_options)

    def localize_at_pose(
        self, photo_size: tuple[int, int], encode: EncodeFunction, box: Box, pose: Pose
    ) -> Detection:
        """Return the detection of a subject whose box and keypoints are final."""
        return Detection(self.coarse.localize(photo_size, encode, box), encode, pose)

    def localize_from_annotation(
        self, photo_size: tuple[int, int], encode: EncodeFunction, annotation: Annotation | None
    ) -> Detection | None:
        """Return the detection to train on, or None to train on a predicted one."""
        return None

    def check_dependencies(self) -> None:
        """Raise `FieldmarkError` if a required extra is not installed."""
        return


@dataclass(frozen=True)
class FewViewLocalizer(Localizer):
    """Localizes with a scene view and a subject view, each placed by the previous one."""

    def localize_subject(
        self,
        photo: Photo,
        encode: EncodeFunction,
        options: InferenceOptions,
        window: View | None = None,
    ) -> Detection:
        box, budget = options.clip_box(photo.size), options.extra_view_budget
        return Detection(self.coarse.localize(photo.size, encode, box, budget, window), encode)

    def localize_subjects(
        self, photo: Photo, encode: EncodeFunction, options: InferenceOptions, detector: Detector
    ) -> Iterator[Detection]:
        if options.box is not None:
            yield self.localize_subject(photo, encode, options)
            return
        candidates = detector.detect_subjects(
            photo.size, encode, options.max_subjects + 1, min_level=options.min_level
        )
        for index in range(len(candidates)):
            yield self._refine(photo.size, encode, candidates, index, options.extra_view_budget)

    def localize_labelled_subject(
        self, photo: Photo, encode: EncodeFunction, detector: Detector, candidate_index: int
    ) -> Detection:
        candidates = detect_training_candidates(detector, photo.size, encode)
        return self._refine(photo.size, encode, candidates, candidate_index, 0)

    def _refine(
        self,
        photo_size: tuple[int, int],
        encode: EncodeFunction,
        candidates: Sequence[SubjectCandidate],
        index: int,
        extra_view_budget: int,
    ) -> Detection:
        candidate, foreground = candidates[index], self.coarse.foreground
        scene, others = (
            candidate.scene,
            [entry.box for entry in candidates if entry is not candidate],
        )

        def encode_alone(view: View) -> Tokens:
            """Replace the patches of other subjects by background, so that they predict nothing."""
            tokens = scene if view.key == scene.view.key else encode(view)
            if not others:
                return tokens
            xy = view.to_photo(view.patch_centers)
            is_other = np.any([are_inside(xy, box) for box in others], axis=0)
            is_background = foreground.score_patches(tokens.patch_tokens) <= 0
            is_other &= ~are_inside(xy, candidate.box) & ~is_background
            return tokens.replace_patches(is_other, is_background)

        is_whole = np.array_equal(scene.view.box, get_image_box(photo_size))
        localization = self.coarse.localize(
            photo_size,
            encode_alone,
            extra_view_budget=extra_view_budget,
            window=None if is_whole else scene.view,
            detected_box=candidate.box,
            prunable=candidate.prunable,
        )
        return Detection(localization, encode_alone, candidate=candidate)


@dataclass(frozen=True)
class ProposalLocalizer(Localizer):
    """Localizes one subject by the consensus of Edge Box proposals (Shih et al. 2015, 3.2)."""

    uses_detector = False
    # For a training photo without annotated keypoints. The preset's hundreds take seconds each.
    training_options = InferenceOptions(views=25)

    keypoint_predictor: KeypointPredictor
    config: ProposalConfig

    def localize_subject(
        self,
        photo: Photo,
        encode: EncodeFunction,
        options: InferenceOptions,
        window: View | None = None,
    ) -> Detection:
        config, preset, box = self.config, self.coarse.preset, options.clip_box(photo.size)
        boxes = compute_edge_boxes(photo, encode(make_whole_view(photo.size, preset)).attention)
        proposals = select_proposals(boxes, photo.size, box)[: options.views or config.count]
        pose = aggregate_proposals(
            predict_proposals(proposals, config.grid_size, encode, self.keypoint_predictor),
            config.without_box if box is None else config.with_box,
            options.consensus or preset.consensus,
            photo.size,
        )
        box = compute_body_box(pose, boxes) if box is None else box
        return self.localize_at_pose(photo.size, encode, box, pose)

    def localize_from_annotation(
        self, photo_size: tuple[int, int], encode: EncodeFunction, annotation: Annotation | None
    ) -> Detection | None:
        """Use the annotated parts, since proposals for a whole collection would take hours."""
        if not (annotation and annotation.visible.any()):
            return None
        box, pose = annotation.clip_box(photo_size), Pose.from_annotation(annotation)
        return self.localize_at_pose(photo_size, encode, box, pose)

    def check_dependencies(self) -> None:
        require_opencv()


def detect_training_candidates(
    detector: Detector, photo_size: tuple[int, int], encode: EncodeFunction
) -> list[SubjectCandidate]:
    """Return the candidates that a training photo's label may refer to. There is at least one."""
    return detector.detect_subjects(photo_size, encode, TRAINING_CANDIDATE_COUNT, keep_best=True)


def create_localizer(
    preset: Preset, foreground: ForegroundModel, predictor: KeypointPredictor | None
) -> Localizer:
    """Return the localizer that `preset` selects."""
    if preset.proposals and predictor:
        # Its network is trained on proposals, so the coarse views are placed without it.
        return ProposalLocalizer(CoarseLocalizer(preset, foreground), predictor, preset.proposals)
    return FewViewLocalizer(CoarseLocalizer(preset, foreground, predictor))
