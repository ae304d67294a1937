"""The build stage that trains the detector, and chooses each training photo's subject with it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np

from fieldmark.backbones.base import Backbone, Tokens
from fieldmark.backbones.crops import View
from fieldmark.classification.cross_validation import assign_folds, cross_validate
from fieldmark.classification.kernel_ridge import fit_kernel_ridge
from fieldmark.detection.base import Detector
from fieldmark.detection.coarse_localizer import CoarseLocalizer
from fieldmark.detection.foreground import ForegroundModel, refit_foreground
from fieldmark.detection.model import DetectionHead
from fieldmark.detection.mosaics import (
    BoxedPhoto,
    build_examples,
    sample_background,
    select_held_out,
)
from fieldmark.detection.pruner_training import train_pruner
from fieldmark.detection.pruning import TokenPruner, TokenRegressor, apply_pruner
from fieldmark.detection.training import train_head
from fieldmark.inference.localizers import detect_training_candidates
from fieldmark.inference.pipeline import Pipeline
from fieldmark.training.ingest import TrainingInstance, index_labels
from fieldmark.utils.arrays import Array, l2_normalize
from fieldmark.utils.boxes import compute_area
from fieldmark.utils.cache import Arrays, compute_digest, load_or_compute
from fieldmark.utils.parallel import ordered_map
from fieldmark.utils.progress import log, track_progress

# Part of the cache keys of the head and the pruner. Raise it when their views or training change.
DETECTOR_VERSION = 4
NO_BOXES = np.zeros((0, 4))


@dataclass(frozen=True)
class PseudoLabelConfig:
    """Which boxes train the detector. Chosen on Kinmen's training photos."""

    max_source_count: int = 2000  # annotated photos
    min_blob_fraction: float = 0.85  # of the foreground's weight, or else the box holds a group
    max_area_fraction: float = 0.75  # of the photo
    min_strength_quantile: float = 0.15  # weaker foregrounds often include a perch or foliage
    min_source_count: int = 20  # a test that would leave fewer photos is skipped
    # A subject fills the frame if crops beside its box resemble it and classify about as well.
    background_count: int = 100
    full_frame_cosine: float = 0.5
    full_frame_accuracy_ratio: float = 0.8


CONFIG = PseudoLabelConfig()


def fit_detection_models(
    instances: Sequence[TrainingInstance],
    sample: Sequence[TrainingInstance],
    negatives: Sequence[TrainingInstance],
    localizer: CoarseLocalizer,
    backbone: Backbone,
) -> Pipeline:
    """Train on the annotated boxes of `instances` or, without any, on pseudo-boxes of `sample`.

    Returns:
        A pipeline with a foreground model, the detection head and any pruner. For subjects that
        fill the frame it has no head.
    """
    by_photo = {instance.photo_id: instance for instance in instances if instance.box is not None}
    photo_ids = sorted(by_photo)[: CONFIG.max_source_count]  # hashes, so in random order
    sources = [_to_annotated_source(by_photo[photo_id], backbone) for photo_id in photo_ids]
    preset, foreground = localizer.preset, localizer.foreground
    if not (sources or foreground.is_full_frame):
        sources, foreground = _create_pseudo_boxes(sample, localizer, backbone)
    if not sources:
        log.info("The subjects fill their photos, so the guide uses whole photos and no regions.")
        return Pipeline(preset, ForegroundModel.create_full_frame(backbone.checkpoint.embed_dim))
    # Without held-out photos, nothing shows how many patches a new subject needs.
    recall = preset.pruning_recall if select_held_out(len(sources)).any() else None
    sources += [
        BoxedPhoto(negative.open_photo(backbone), negative.size, NO_BOXES, NO_BOXES)
        for negative in negatives[: len(sources)]
    ]
    contents = [
        (entry.photo.photo_id, *(array.tolist() for array in (entry.boxes, entry.ignored_boxes)))
        for entry in sources
    ]
    key = compute_digest(DETECTOR_VERSION, backbone.cache_key, contents)
    pruner = _fit_pruner(sources, foreground, backbone, recall, key) if recall else None
    backbone = apply_pruner(backbone, pruner)

    def train() -> Arrays:
        return vars(train_head(build_examples(sources, backbone)))

    head = DetectionHead(
        **load_or_compute("detectors", compute_digest(key, backbone.pruner_key), train)
    )
    return Pipeline(preset, foreground, detection_head=head, pruner=pruner)


def _fit_pruner(
    sources: Sequence[BoxedPhoto],
    foreground: ForegroundModel,
    backbone: Backbone,
    recall: float,
    sources_key: str,
) -> TokenPruner:
    def train() -> Arrays:
        pruner = train_pruner(sources, foreground, backbone, recall)
        return vars(pruner.scorer) | vars(pruner.regressor)

    contents = (*vars(foreground).values(), *(source.points for source in sources))
    key = compute_digest(sources_key, recall, *(array.tobytes() for array in contents))
    arrays = load_or_compute("detectors", key, train)
    regressor = TokenRegressor(
        **{entry.name: arrays.pop(entry.name) for entry in fields(TokenRegressor)}
    )
    return TokenPruner(DetectionHead(**arrays), regressor)


def select_labelled_candidates(
    instances: Sequence[TrainingInstance], detector: Detector, backbone: Backbone
) -> list[TrainingInstance]:
    """Set the `candidate_index` of each instance without a box.

    A photo trains on its first candidate, unless a classifier that has not seen the photo assigns
    its label to a later candidate and not to the first.
    """
    unboxed = [instance for instance in instances if instance.box is None]
    if len({instance.entry.label for instance in unboxed}) < 2:
        return list(instances)
    outputs = backbone.map(partial(_embed_candidates, detector, backbone), unboxed)
    embeddings = list(track_progress(outputs, "Detecting subjects", len(unboxed)))
    labels, indices = index_labels(unboxed), {}
    first_embeddings = np.array([rows[:1] for rows in embeddings])
    folds = assign_folds(first_embeddings, labels)
    for fold in np.unique(folds[folds >= 0]):
        is_training = folds != fold
        model = fit_kernel_ridge(
            first_embeddings[is_training], labels[is_training], labels.max() + 1, np.ones(1)
        )
        for row in np.flatnonzero(~is_training):
            if len(embeddings[row]) > 1:
                predicted = model.compute_scores(embeddings[row][:, None]).argmax(axis=1)
                indices[unboxed[row].id] = int((predicted == labels[row]).argmax())
    return [replace(entry, candidate_index=indices.get(entry.id, 0)) for entry in instances]


def _embed_candidates(detector: Detector, backbone: Backbone, instance: TrainingInstance) -> Array:
    """Return the (candidate_count, embed_dim) class tokens of the candidates' scene views."""
    encode = instance.open_photo(backbone).encode
    candidates = detect_training_candidates(detector, instance.size, encode)
    return l2_normalize(np.array([candidate.scene.cls_token for candidate in candidates]))


def _to_annotated_source(instance: TrainingInstance, backbone: Backbone) -> BoxedPhoto:
    crowds = instance.entry.crowd_boxes
    subjects = [instance.box, *instance.other_boxes[: len(instance.other_boxes) - len(crowds)]]
    boxes, ignored = np.array(subjects, float), np.reshape(crowds, (-1, 4))
    annotation = instance.entry.annotation
    assert annotation
    points = annotation.points[annotation.visible]
    return BoxedPhoto(instance.open_photo(backbone), instance.size, boxes, ignored, points)


def _create_pseudo_boxes(
    sample: Sequence[TrainingInstance], localizer: CoarseLocalizer, backbone: Backbone
) -> tuple[list[BoxedPhoto], ForegroundModel]:
    """Return the boxes of single, correctly classified subjects, and the model that gave them."""

    def encode_subject(instance: TrainingInstance) -> Tokens:
        return localizer.localize(instance.size, instance.open_photo(backbone).encode).subject

    outputs = ordered_map(encode_subject, sample)
    subjects = list(track_progress(outputs, "Proposing boxes", len(sample)))
    foreground = refit_foreground(localizer.foreground, subjects)
    sizes = [instance.size for instance in sample]
    boxes = np.array(list(map(foreground.predict_box, subjects, sizes, strict=True)))
    tokens = np.array([subject.cls_token for subject in subjects])
    sources = [
        BoxedPhoto(instance.open_photo(backbone), instance.size, box[None], NO_BOXES)
        for instance, box in zip(sample, boxes, strict=True)
    ]
    embeddings, labels = l2_normalize(tokens)[:, None], index_labels(sample)
    folds = assign_folds(embeddings, labels)
    is_correct = _classify_out_of_fold(embeddings, labels, folds)
    if _fills_frame(sources, embeddings, labels, folds, is_correct):
        return [], foreground
    area_fractions = compute_area(boxes) / np.prod(sizes, axis=1)
    blob_fractions, strengths = np.transpose(list(map(foreground.measure_blobs, subjects)))
    is_kept = np.ones(len(sample), bool)
    for passes in (
        blob_fractions >= CONFIG.min_blob_fraction,
        is_correct,
        area_fractions <= CONFIG.max_area_fraction,
        strengths
        >= np.quantile(strengths[is_correct | ~is_correct.any()], CONFIG.min_strength_quantile),
    ):
        if (is_kept & passes).sum() >= min(CONFIG.min_source_count, 0.7 * len(sample)):
            is_kept &= passes
    return [sources[index] for index in np.flatnonzero(is_kept)], foreground


def _classify_out_of_fold(embeddings: Array, labels: Array, folds: Array) -> Array:
    """Return whether each photo is classified correctly. One that cannot be held out counts."""
    is_correct = np.ones(len(labels), bool)
    scores = cross_validate(
        embeddings, labels, labels.max() + 1, np.ones(1), folds, fit_kernel_ridge
    )
    is_correct[folds >= 0] = scores.is_correct
    return is_correct


def _fills_frame(
    sources: Sequence[BoxedPhoto], embeddings: Array, labels: Array, folds: Array, is_correct: Array
) -> bool:
    """Return whether the area beside held-out photos' boxes shows their class as the boxes do."""
    rng, rows = (
        np.random.default_rng(0),
        np.flatnonzero(folds == 0)[: CONFIG.background_count].tolist(),
    )
    crops = {
        row: crop for row in rows if (crop := sample_background(sources[row], rng)) is not None
    }
    if not crops:
        return False

    def embed(row: int) -> Array:
        return replace(sources[row].photo).encode(View(np.rint(crops[row]), 10)).cls_token

    rows = list(crops)
    backgrounds = l2_normalize(np.array(list(ordered_map(embed, rows))))[:, None]
    if np.median((backgrounds * embeddings[rows]).sum(axis=-1)) < CONFIG.full_frame_cosine:
        return False
    is_training = folds != 0
    model = fit_kernel_ridge(
        embeddings[is_training], labels[is_training], labels.max() + 1, np.ones(1)
    )
    accuracy = (model.compute_scores(backgrounds).argmax(axis=1) == labels[rows]).mean()
    return bool(accuracy >= CONFIG.full_frame_accuracy_ratio * is_correct[rows].mean() > 0)
