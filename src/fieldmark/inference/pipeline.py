"""The pipeline of building and identifying: from a detection to pose, regions and embeddings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from fieldmark.backbones.base import EncodeFunction, Tokens
from fieldmark.backbones.crops import View, make_close_up_view, make_subject_view
from fieldmark.config import Preset
from fieldmark.detection.base import CoarseLocalization, Detection, Detector, FullFrameDetector
from fieldmark.detection.dense_detector import DenseDetector
from fieldmark.detection.distillation import distill_head
from fieldmark.detection.foreground import ForegroundModel
from fieldmark.detection.model import DetectionHead
from fieldmark.detection.pruning import TokenPruner, TokenRegressor
from fieldmark.inference.localizers import Localizer, create_localizer
from fieldmark.inference.options import DEFAULT_OPTIONS, InferenceOptions
from fieldmark.keypoints.consensus import Pose, aggregate_views
from fieldmark.keypoints.predictor import KeypointPrediction, KeypointPredictor
from fieldmark.regions.localization import (
    Region,
    RegionDetector,
    build_keypoint_region,
    detect_regions,
    subtract_subject_mean,
)
from fieldmark.storage import guide_files
from fieldmark.storage.manifest import CASCADE_PREFIX, GuideRegion, Manifest
from fieldmark.storage.models import load_model
from fieldmark.utils.arrays import Array, l2_normalize
from fieldmark.utils.boxes import Box, get_box_size
from fieldmark.utils.cache import Arrays


@dataclass(frozen=True)
class RefinementConfig:
    """How extra views refine keypoints. All were chosen on CUB's training photos."""

    max_uncertainty: float = 0.025  # at which a keypoint is final, as a fraction of the subject
    min_confidence: float = 0.3  # below it, a keypoint's uncertainty is ignored
    # The grid size and margin of each extra subject view. Close-ups of single keypoints gain less.
    extra_views: tuple[tuple[int, float], ...] = (
        *((16, 1.25), (20, 1.1), (18, 1.0), (22, 1.2)),
        *((16, 1.05), (18, 1.35), (20, 1.25)),
    )


@dataclass(frozen=True)
class InstanceFeatures:
    """One subject's box, pose, regions and embeddings."""

    box: Box
    view: View  # of the subject; the regions' patch weights refer to its grid
    pose: Pose | None
    regions: dict[str, Region]  # by id, present or not
    embeddings: Arrays  # (embed_dim,) unit vectors by part, and zeros for an absent region
    patch_mask: Array  # (grid_size, grid_size): the patches of `view` that were not pruned

    def stack_embeddings(self) -> Array:
        """Return the primary backbone's embeddings, of shape (part_count, embed_dim)."""
        return np.stack([self.embeddings[part] for part in ("scene", "subject", *self.regions)])


@dataclass(frozen=True)
class Pipeline:
    """A guide's localization models, and the feature extraction that they drive."""

    preset: Preset
    foreground: ForegroundModel
    keypoint_predictor: KeypointPredictor | None = None
    regions: Sequence[GuideRegion] = ()
    region_detectors: dict[str, RegionDetector] = field(default_factory=dict)  # by region id
    detection_head: DetectionHead | None = None  # None if subjects fill the frame
    pruner: TokenPruner | None = None  # every model here reads the tokens of its pruned backbone
    refinement: RefinementConfig = RefinementConfig()

    @cached_property
    def detector(self) -> Detector:
        head = self.detection_head
        return DenseDetector(head, self.preset) if head else FullFrameDetector(self.preset)

    @cached_property
    def localizer(self) -> Localizer:
        return create_localizer(self.preset, self.foreground, self.keypoint_predictor)

    def extract_at_pose(
        self, photo_size: tuple[int, int], encode: EncodeFunction, box: Box, pose: Pose
    ) -> InstanceFeatures:
        """Return the features of a subject whose box and keypoints are final."""
        return self.extract_features(self.localizer.localize_at_pose(photo_size, encode, box, pose))

    def extract_features(
        self,
        detection: Detection,
        options: InferenceOptions = DEFAULT_OPTIONS,
        *,
        encode_more_views: bool = True,
    ) -> InstanceFeatures:
        """Refine a detection's keypoints, localize its regions, and embed every part.

        Args:
            encode_more_views: If false, no close-up or extra view is encoded.
        """
        coarse, predictor = detection.localization, self.keypoint_predictor
        subject, predictions = coarse.subject, list(coarse.keypoint_predictions)
        detectors = list(self.region_detectors.values())
        detected = detect_regions(detectors, self.center_tokens(subject), subject.view)
        detected_by_id = dict(zip(self.region_detectors, detected, strict=True))

        def localize_region(region: GuideRegion, pose: Pose | None) -> Region:
            if pose and region.keypoints:
                return build_keypoint_region(pose, region.keypoints, subject.view)
            return detected_by_id[region.id]

        pose = detection.pose
        if predictions:
            pose = Pose(predictions[-1].points, predictions[-1].visibility)
        close_ups = {}
        for region in self.regions if encode_more_views else ():
            if region.close_up and (target := localize_region(region, pose)).is_present:
                tokens = detection.encode(make_close_up_view(target.box, coarse.box, self.preset))
                close_ups[region.id] = tokens.cls_token
                if predictor and predictions and region.keypoints:
                    prediction = predictor.predict_view(tokens)
                    predictions.append(prediction.restrict_to(list(region.keypoints)))
        if predictor and predictions:
            extra_views = self._iterate_extra_views(coarse, bool(predictor.flip_indices))
            for view in islice(extra_views, coarse.extra_view_budget * encode_more_views):
                if self._has_converged(predictions, coarse):
                    break
                predictions.append(predictor.predict_view(detection.encode(view)))
            method = options.consensus or self.preset.consensus
            pose = aggregate_views(predictions, coarse.photo_size, method)
        regions = {region.id: localize_region(region, pose) for region in self.regions}
        embeddings = {"scene": l2_normalize(coarse.scene.cls_token)}
        embeddings |= self._embed_parts(subject, close_ups, regions)
        patch_mask = subject.attention > 0
        return InstanceFeatures(coarse.box, subject.view, pose, regions, embeddings, patch_mask)

    def add_mirrored_prediction(self, detection: Detection) -> Detection:
        """Add the keypoints of a mirrored view, if the subject view was pruned and has a mirror."""
        coarse, predictor = detection.localization, self.keypoint_predictor
        if not (
            self.pruner and coarse.subject.view.prunable and predictor and predictor.flip_indices
        ):
            return detection
        view = make_subject_view(coarse.box, coarse.photo_size, self.preset, prunable=True)
        prediction = predictor.predict_view(detection.encode(replace(view, mirrored=True)))
        predictions = [prediction, *coarse.keypoint_predictions]  # the subject view's stays last
        return replace(detection, localization=replace(coarse, keypoint_predictions=predictions))

    def add_cascade_embeddings(
        self, instance: InstanceFeatures, photo_size: tuple[int, int], encode: EncodeFunction
    ) -> InstanceFeatures:
        """Return `instance` with the cascade stage's embeddings; `encode` is its backbone's."""
        cascade, box, regions = self.preset.cascade, instance.box, instance.regions
        assert cascade
        preset = replace(
            self.preset,
            subject_grid_size=cascade.subject_grid_size,
            close_up_grid_size=cascade.close_up_grid_size,
        )
        view = make_subject_view(box, photo_size, preset)
        if instance.view.prunable and self.pruner:
            patch_mask = instance.patch_mask[instance.view.find_nearest_patches(view)]
            view = replace(view, patch_mask=patch_mask)
        subject = encode(view).resample(instance.view)
        close_ups = {
            region.id: encode(make_close_up_view(regions[region.id].box, box, preset)).cls_token
            for region in self.regions
            if region.close_up and regions[region.id].is_present
        }
        embeddings = self._embed_parts(subject, close_ups, regions)
        prefixed = {CASCADE_PREFIX + part: embedding for part, embedding in embeddings.items()}
        return replace(instance, embeddings=instance.embeddings | prefixed)

    def center_tokens(self, subject: Tokens) -> Array:
        """Return patch tokens less the subject's mean token, as region detectors take them."""
        patch_tokens = subject.patch_tokens
        return subtract_subject_mean(patch_tokens, self.foreground.predict_mask(patch_tokens))

    def _embed_parts(
        self, subject: Tokens, close_ups: Arrays, regions: dict[str, Region]
    ) -> Arrays:
        zeros = np.zeros_like(subject.cls_token)
        embeddings = {"subject": subject.cls_token} | dict.fromkeys(regions, zeros)
        for region in self.regions:
            if (found := regions[region.id]).is_present:
                is_pooled = not region.close_up
                embeddings[region.id] = (
                    pool_region(subject, found) if is_pooled else close_ups.get(region.id, zeros)
                )
        normalized = l2_normalize(np.array(list(embeddings.values()), np.float32))
        return dict(zip(embeddings, normalized, strict=True))

    def _iterate_extra_views(self, coarse: CoarseLocalization, can_mirror: bool) -> Iterator[View]:
        for grid_size, margin in self.refinement.extra_views:
            preset = replace(self.preset, subject_grid_size=grid_size, subject_margin=margin)
            view = make_subject_view(coarse.box, coarse.photo_size, preset)
            if can_mirror:
                yield replace(view, mirrored=True)
            yield view

    def _has_converged(
        self, predictions: Sequence[KeypointPrediction], coarse: CoarseLocalization
    ) -> bool:
        pose = aggregate_views(predictions, coarse.photo_size)
        may_be_visible = pose.confidence >= self.refinement.min_confidence
        worst = (_compute_standard_errors(predictions, pose) * may_be_visible).max()
        return bool(worst < self.refinement.max_uncertainty * get_box_size(coarse.box).max())


def pool_region(subject: Tokens, region: Region) -> Array:
    """Return the (embed_dim,) weighted mean of the patch tokens of a region without a close-up."""
    return np.einsum("yx,yxw->w", region.patch_weights.astype(np.float32), subject.patch_tokens)


def load_localizers(directory: Path, manifest: Manifest) -> Pipeline:
    """Return a stored guide's pipeline."""
    arrays = guide_files.read_arrays(directory, manifest, guide_files.LOCALIZERS_FILE)

    def load[Model](key: str, model_type: type[Model]) -> Model:
        return load_model(directory, arrays, key, model_type, embed_dim=manifest.backbone.embed_dim)

    predictor = None
    if manifest.keypoints:
        filename = guide_files.KEYPOINT_NETWORK_FILE
        network = guide_files.read_verified_file(directory, manifest, filename)
        predictor = KeypointPredictor(network, manifest.flip_indices)
    discovered_ids = [region.id for region in manifest.regions if not region.keypoints]
    detectors = {region_id: load(region_id, RegionDetector) for region_id in discovered_ids}
    foreground = load("foreground", ForegroundModel)
    head = None
    stored_models = {key.partition(".")[0] for key in arrays}
    if "spotter" in stored_models:  # format 1's patch classifier, which stays until a rebuild
        patch_classifier = load("spotter", ForegroundModel)
        head = None if patch_classifier.is_full_frame else distill_head(patch_classifier)
    elif "detector" in stored_models or not foreground.is_full_frame:
        head = load("detector", DetectionHead)
    pruner = None
    if stored_models & {"patch_scorer", "token_regressor"}:
        scorer = load("patch_scorer", DetectionHead)
        pruner = TokenPruner(scorer, load("token_regressor", TokenRegressor))
    preset, regions = manifest.preset, manifest.regions
    return Pipeline(preset, foreground, predictor, regions, detectors, head, pruner)


def serialize_localizers(pipeline: Pipeline) -> dict[str, bytes]:
    """Return the data files that `load_localizers` reads, by name."""
    models: dict[str, object] = {"foreground": pipeline.foreground}
    if pipeline.detection_head:
        models["detector"] = pipeline.detection_head
    if pruner := pipeline.pruner:
        models |= {"patch_scorer": pruner.scorer, "token_regressor": pruner.regressor}
    content = guide_files.serialize_models(**models, **pipeline.region_detectors)
    files = {guide_files.LOCALIZERS_FILE: content}
    if pipeline.keypoint_predictor:
        files[guide_files.KEYPOINT_NETWORK_FILE] = pipeline.keypoint_predictor.model
    return files


def _compute_standard_errors(predictions: Sequence[KeypointPrediction], pose: Pose) -> Array:
    """Return each keypoint's standard error in pixels, from expected errors and their scatter."""
    errors = np.stack([prediction.uncertainty for prediction in predictions])
    points = np.stack([prediction.points for prediction in predictions])
    weights = np.stack([prediction.weights for prediction in predictions])
    is_predicted = np.isfinite(errors)
    squares = np.where(is_predicted, errors**2 + ((points - pose.points) ** 2).sum(axis=-1), 0)
    return np.sqrt(np.average(squares, axis=0, weights=weights) / is_predicted.sum(axis=0))
