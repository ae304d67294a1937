"""Boxes one subject in two steps: from the scene view, and then from a view of that box."""

from dataclasses import dataclass

from fieldmark.backbones.base import EncodeFunction, Tokens
from fieldmark.backbones.crops import View, make_subject_view, make_whole_view
from fieldmark.config import Preset
from fieldmark.detection.base import CoarseLocalization
from fieldmark.detection.foreground import ForegroundModel
from fieldmark.keypoints.predictor import KeypointPrediction, KeypointPredictor
from fieldmark.utils.boxes import Box, clip_box, compute_iou, get_box_size, get_image_box


@dataclass(frozen=True)
class CoarseLocalizerConfig:
    """Where the subject view is placed, and when it is taken a second time."""

    # The scene view boxes a subject under this fraction of its side only roughly.
    small_subject_fraction: float = 0.3
    # Between the subject view and the view of its own predicted box. From CUB's training photos.
    min_view_iou: float = 0.7
    min_detection_iou: float = 0.4  # below it, the keypoint network's box is another subject's


@dataclass(frozen=True)
class CoarseLocalizer:
    """Takes boxes from the keypoint network if there is one, and else from the foreground model."""

    preset: Preset
    foreground: ForegroundModel
    keypoint_predictor: KeypointPredictor | None = None
    config: CoarseLocalizerConfig = CoarseLocalizerConfig()

    def localize(
        self,
        photo_size: tuple[int, int],
        encode: EncodeFunction,
        given_box: Box | None = None,
        extra_view_budget: int = 0,
        window: View | None = None,
        detected_box: Box | None = None,
        prunable: bool = False,
    ) -> CoarseLocalization:
        """Localize the subject of the photo, or of the part of it that `window` covers.

        Args:
            given_box: The subject's final box.
            detected_box: A detector's box, which places the subject view unless the keypoint
                network predicts a similar one.
            prunable: Whether the first subject view may be pruned.
        """
        predictions: list[KeypointPrediction] = []

        def predict_box(tokens: Tokens) -> Box:
            if self.keypoint_predictor:
                predictions.append(self.keypoint_predictor.predict_view(tokens))
            if given_box is not None:
                return given_box
            if predictions:
                return clip_box(predictions[-1].box, get_image_box(photo_size))
            return self.foreground.predict_box(tokens, photo_size)

        scene = encode(window or make_whole_view(photo_size, self.preset))
        # With a given box the scene view predicts nothing, since it may show another subject.
        if given_box is not None:
            box = given_box
        elif detected_box is None:
            box = predict_box(scene)
        elif not self.keypoint_predictor:
            box = detected_box
        elif compute_iou(box := predict_box(scene), detected_box) < self.config.min_detection_iou:
            box = detected_box
            predictions.clear()
        subject = encode(make_subject_view(box, photo_size, self.preset, prunable))
        box = predict_box(subject)
        refined_view = make_subject_view(box, photo_size, self.preset)
        # A detector's box is precise, since it has already seen a small subject in a window.
        is_detected = detected_box is not None and not self.keypoint_predictor
        is_imprecise = not is_detected and (window or self.is_small(box, scene.view))
        may_retry = extra_view_budget or is_imprecise
        if may_retry and compute_iou(subject.view.box, refined_view.box) < self.config.min_view_iou:
            subject, extra_view_budget = encode(refined_view), max(extra_view_budget - 1, 0)
            box = predict_box(subject)
        return CoarseLocalization(photo_size, scene, subject, box, predictions, extra_view_budget)

    def is_small(self, box: Box, view: View) -> bool:
        """Return whether `box` is too small for `view` to localize precisely."""
        min_size = self.config.small_subject_fraction * get_box_size(view.box).max()
        return bool(get_box_size(box).max() < min_size)
