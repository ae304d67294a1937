"""Runs the pipeline and the classification head on a photo, with early exits and the cascade."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from fieldmark.backbones.base import Backbone, EncodeFunction, memoize_encoder
from fieldmark.backbones.crops import make_whole_view
from fieldmark.backbones.devices import CPU_HARDWARE, Hardware, load_backbone
from fieldmark.detection.base import (
    MAJOR_SUBJECT_COUNT,
    Detection,
    SubjectCandidate,
    compute_relative_uncertainty,
)
from fieldmark.detection.pruning import apply_pruner
from fieldmark.inference.head import ClassificationHead, ClassPrediction
from fieldmark.inference.options import InferenceOptions
from fieldmark.inference.pipeline import InstanceFeatures, load_localizers
from fieldmark.media.image import Photo
from fieldmark.storage.manifest import Manifest
from fieldmark.utils.arrays import l2_normalize
from fieldmark.utils.boxes import Box, get_image_box

# Subjects are ranked by prominence times this power of their top score. From Kinmen's training set.
CLASS_SCORE_EXPONENT = 0.5


@dataclass(frozen=True)
class ViewBudgetConfig:
    """When a subject gets fewer or more views. All were chosen on CUB's training photos."""

    # Under `names_only`, the probabilities that end a photo after its scene or subject view.
    scene_exit_probability: float = 0.9
    subject_exit_probability: float = 0.6
    # Above this relative keypoint uncertainty a subject gets its close-up and an extra view:
    # 4% of birds. On the others, the close-up does not improve the keypoints.
    extra_view_uncertainty: float = 0.04
    # Above this one, a pruned subject view is also encoded mirrored. That is a fifth of birds.
    mirror_uncertainty: float = 0.03


@dataclass(frozen=True)
class Backbones:
    primary: Backbone
    cascade: Backbone  # the primary one if the preset has no cascade stage


@dataclass(frozen=True)
class InstancePrediction:
    """A localized and classified subject."""

    box: Box
    class_prediction: ClassPrediction
    instance: InstanceFeatures | None = None  # None after an exit at the scene view
    is_subject: bool = True
    candidate: SubjectCandidate | None = None  # set if a detector found it


@dataclass(frozen=True)
class PhotoPrediction:
    """A photo's subjects, the most prominent first."""

    subjects: list[InstancePrediction]
    max_subjects_reached: bool = False

    @property
    def has_known_subject(self) -> bool:
        return any(subject.class_prediction.is_known for subject in self.subjects)


class Identifier:
    """A stored guide's detector, pipeline and classification head."""

    config = ViewBudgetConfig()

    def __init__(self, directory: Path, manifest: Manifest, hardware: Hardware) -> None:
        self._manifest, self._hardware = manifest, hardware
        self.pipeline = load_localizers(directory, manifest)
        self.head = ClassificationHead(directory, manifest)

    def load_backbones(self, single_photo: bool) -> Backbones:
        """Load the guide's backbones, set up for one photo or for a batch."""
        primary = load_backbone(self._manifest.backbone, self._hardware, single_photo)
        primary = apply_pruner(primary, self.pipeline.pruner)
        if not (checkpoint := self._manifest.cascade_backbone):
            return Backbones(primary, primary)
        local_hardware = CPU_HARDWARE if self._hardware.ray_address else self._hardware
        return Backbones(primary, load_backbone(checkpoint, local_hardware, single_photo))

    def predict_photo(
        self, photo: Photo, backbones: Backbones, options: InferenceOptions
    ) -> PhotoPrediction:
        """Return the subjects of `photo`. A given box always yields exactly one."""
        encode = memoize_encoder(partial(backbones.primary.encode, photo))
        uses_detector = self.pipeline.localizer.uses_detector and options.box is None
        if (
            uses_detector
            and options.names_only
            and (early := self._predict_from_scene(photo, encode))
        ):
            return PhotoPrediction([early])
        result = self._predict_subjects(photo, backbones, encode, options)
        if result.has_known_subject or not uses_detector:
            return result
        # A salient object of another kind may have ended the search before a small subject.
        level = self.pipeline.detector.get_retry_level(photo.size, bool(result.subjects))
        if not level:
            return result
        retry = self._predict_subjects(photo, backbones, encode, replace(options, min_level=level))
        return retry if retry.has_known_subject or not result.subjects else result

    def _predict_subjects(
        self,
        photo: Photo,
        backbones: Backbones,
        encode: EncodeFunction,
        options: InferenceOptions,
    ) -> PhotoPrediction:
        localizer, detector = self.pipeline.localizer, self.pipeline.detector
        detections = localizer.localize_subjects(photo, encode, options, detector)
        subjects: list[InstancePrediction] = []
        for detection in islice(detections, options.max_subjects):
            if _get_uncertainty(detection, options) > self.config.mirror_uncertainty:
                detection = self.pipeline.add_mirrored_prediction(detection)
            early = self._predict_from_subject_view(detection, options, rank=len(subjects))
            prediction = early or self._predict_from_all_views(photo, backbones, detection, options)
            if prediction.is_subject or options.box is not None:
                subjects.append(prediction)
        subjects.sort(key=self._compute_rank, reverse=True)
        return PhotoPrediction(subjects, max_subjects_reached=next(detections, None) is not None)

    def predict_whole_photo(self, photo: Photo, backbones: Backbones) -> InstancePrediction:
        """Classify the whole photo as one subject."""
        options = InferenceOptions(box=get_image_box(photo.size), needs_close_up=True)
        return self.predict_photo(photo, backbones, options).subjects[0]

    def classify_instance(
        self, instance: InstanceFeatures, candidate: SubjectCandidate | None = None
    ) -> InstancePrediction:
        """Classify extracted features, and decide whether they are a subject's."""
        prediction = self.head.predict(instance.embeddings)
        score = candidate.score if candidate else 1
        is_subject = self.head.is_subject(instance.embeddings, prediction, score)
        return InstancePrediction(instance.box, prediction, instance, is_subject, candidate)

    def _compute_rank(self, prediction: InstancePrediction) -> float:
        class_score = max(float(prediction.class_prediction.scores.max()), 1e-3)
        prominence = prediction.candidate.prominence if prediction.candidate else 1
        return prominence * class_score**CLASS_SCORE_EXPONENT

    def _predict_from_scene(
        self, photo: Photo, encode: EncodeFunction
    ) -> InstancePrediction | None:
        scene = encode(make_whole_view(photo.size, self.pipeline.preset))
        prediction = self.head.predict_from_scene(l2_normalize(scene.cls_token))
        if not prediction.is_confident(self.config.scene_exit_probability):
            return None
        single = self.pipeline.detector.detect_single_subject(scene)
        return InstancePrediction(single.box, prediction, candidate=single) if single else None

    def _predict_from_subject_view(
        self, detection: Detection, options: InferenceOptions, rank: int
    ) -> InstancePrediction | None:
        """Return the prediction of a subject that needs no further view."""
        pipeline, preset = self.pipeline, self.pipeline.preset
        min_probability = None if options.views else preset.close_up_skip_probability
        is_minor = bool(min_probability) and rank >= MAJOR_SUBJECT_COUNT and not preset.cascade
        if options.names_only:
            min_probability = self.config.subject_exit_probability
        is_precise = _get_uncertainty(detection, options) <= self.config.extra_view_uncertainty
        if not (min_probability and pipeline.localizer.uses_detector and (is_precise or is_minor)):
            return None
        instance = pipeline.extract_features(detection, options, encode_more_views=False)
        prediction = self.classify_instance(instance, detection.candidate)
        if preset.cascade:
            min_probability = max(min_probability, preset.cascade.min_probability)
        # A close-up can make a strong detection known, and so a subject.
        is_weak = detection.candidate and self.head.is_weak_detection(detection.candidate.score)
        is_rejected = not prediction.is_subject and (is_weak or options.names_only)
        if not (
            is_minor or is_rejected or prediction.class_prediction.is_confident(min_probability)
        ):
            return None
        if options.needs_close_up:  # only its embedding is kept, so that the result is the same
            refined = pipeline.extract_features(detection, options).embeddings
            close_ups = {
                region.id: refined[region.id] for region in pipeline.regions if region.close_up
            }
            instance = replace(instance, embeddings=instance.embeddings | close_ups)
        return replace(prediction, instance=instance)

    def _predict_from_all_views(
        self, photo: Photo, backbones: Backbones, detection: Detection, options: InferenceOptions
    ) -> InstancePrediction:
        pipeline, cascade = self.pipeline, self.pipeline.preset.cascade
        classify = partial(self.classify_instance, candidate=detection.candidate)
        uncertainty = _get_uncertainty(detection, options)
        if uncertainty > self.config.extra_view_uncertainty:
            detection = _with_view_budget(detection, 1)
        instance = pipeline.extract_features(detection, options)
        prediction = classify(instance)
        if not cascade or _is_final(prediction, cascade.min_probability):
            return prediction
        if uncertainty:
            detection = _with_view_budget(detection, cascade.extra_view_budget)
            instance = pipeline.extract_features(detection, options)
        encode = partial(backbones.cascade.encode, photo)
        return classify(pipeline.add_cascade_embeddings(instance, photo.size, encode))


def _get_uncertainty(detection: Detection, options: InferenceOptions) -> float:
    """Return the subject view's keypoint uncertainty, or 0 if `options` fix the views."""
    predictions = detection.localization.keypoint_predictions
    if options.views or options.names_only or not predictions:
        return 0
    return compute_relative_uncertainty(predictions[-1])


def _is_final(prediction: InstancePrediction, min_probability: float) -> bool:
    return not prediction.is_subject or prediction.class_prediction.is_confident(min_probability)


def _with_view_budget(detection: Detection, budget: int) -> Detection:
    localization = replace(detection.localization, extra_view_budget=budget)
    return replace(detection, localization=localization)
