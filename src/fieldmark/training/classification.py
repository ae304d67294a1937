"""The build stage that fits and calibrates the classification head on stored embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldmark.classification.calibration import fit_calibration
from fieldmark.classification.cross_validation import (
    FitFunction,
    OutOfFoldScores,
    assign_folds,
    cross_validate,
    cross_validate_mahalanobis,
)
from fieldmark.classification.kernel_ridge import (
    MAX_EXEMPLARS,
    KernelRidgeClassifier,
    fit_kernel_ridge,
)
from fieldmark.classification.open_set import (
    MahalanobisScorer,
    fit_domain_gate,
    fit_nearest_neighbor_scorer,
    fit_novelty_scorer,
)
from fieldmark.classification.svm import fit_linear_svm
from fieldmark.config import Preset
from fieldmark.storage import guide_files
from fieldmark.storage.gallery import stack_features
from fieldmark.storage.manifest import (
    BASE_PARTS,
    GuideClass,
    GuidePhoto,
    GuideRegion,
    ScoreCalibration,
    list_cascade_parts,
    list_parts,
    list_pooled_parts,
    list_view_parts,
)
from fieldmark.utils.arrays import Array
from fieldmark.utils.cache import Arrays


@dataclass(frozen=True)
class HeadTrainingConfig:
    """The part weights were chosen by cross-validation on CUB's training photos."""

    scene_weight: float = 0.5
    subject_weight: float = 2.0
    close_up_weight: float = 1.5
    pooled_regions_weight: float = 2.5  # shared by all pooled regions
    min_cascade_calibration_count: int = (
        100  # below it, all held-out subjects calibrate the cascade
    )


CONFIG = HeadTrainingConfig()


@dataclass(frozen=True)
class FittedHead:
    """What a guide stores of its classification head."""

    manifest_fields: dict[str, Any]
    serialized_models: bytes


@dataclass(frozen=True)
class TrainingSet:
    """The training subjects' embeddings, class indices and cross-validation folds."""

    embeddings: Arrays  # (subject_count, embed_dim) by part
    labels: Array  # (subject_count,) class indices
    class_count: int
    folds: Array  # (subject_count,)
    exemplar_fraction: float = 1.0  # of the subjects, which kernel ridge keeps as exemplars

    @classmethod
    def from_gallery(
        cls, embeddings: Arrays, photos: Sequence[GuidePhoto], classes: Sequence[GuideClass]
    ) -> TrainingSet:
        """Index the classes of `photos`, and assign folds that keep near-duplicates together."""
        index_by_id = {guide_class.id: index for index, guide_class in enumerate(classes)}
        labels = np.array([index_by_id[photo.class_id] for photo in photos])
        folds = assign_folds(stack_features(embeddings, BASE_PARTS), labels)
        return cls(embeddings, labels, len(classes), folds)

    def fit_classifier(
        self, parts: Sequence[str], weights: Array, fit: FitFunction | None = None
    ) -> OutOfFoldScores:
        """Cross-validate a classifier of `parts`, kernel ridge by default, and refit it on all."""
        features, fit = stack_features(self.embeddings, parts), fit or self._fit_kernel_ridge
        return cross_validate(
            features, self.labels, self.class_count, weights, self.folds, fit, refit=True
        )

    def fit_open_set(
        self, parts: Sequence[str], held_out: OutOfFoldScores
    ) -> tuple[MahalanobisScorer, ScoreCalibration, Array]:
        """Return the Mahalanobis scorer of `parts`, the calibration, and the held-out novelties."""
        features = stack_features(self.embeddings, parts)
        scorer, closeness = cross_validate_mahalanobis(
            features, self.labels, self.class_count, self.folds, held_out
        )
        novelty = fit_novelty_scorer(held_out.scores, closeness)
        calibration = fit_calibration(held_out.scores, held_out.labels)
        score_calibration = ScoreCalibration(calibration=calibration, novelty=novelty)
        return scorer, score_calibration, novelty.compute_novelty(held_out.scores, closeness)

    def _fit_kernel_ridge(
        self, features: Array, labels: Array, class_count: int, weights: Array
    ) -> KernelRidgeClassifier:
        max_exemplars = min(round(self.exemplar_fraction * len(labels)), MAX_EXEMPLARS)
        return fit_kernel_ridge(features, labels, class_count, weights, max_exemplars)


def fit_classification_head(
    embeddings: Arrays,
    photos: Sequence[GuidePhoto],
    classes: Sequence[GuideClass],
    regions: Sequence[GuideRegion],
    preset: Preset,
    exemplar_fraction: float = 1.0,
) -> FittedHead:
    """Fit the main, early-exit and cascade classifiers, and the open-set scorers.

    Args:
        embeddings: Arrays of shape (len(photos), embed_dim) by part.
        exemplar_fraction: The fraction of `photos` that kernel ridge keeps as exemplars.
    """
    data = TrainingSet.from_gallery(embeddings, photos, classes)
    data = replace(data, exemplar_fraction=exemplar_fraction)
    parts, view_parts = list_parts(regions), list_view_parts(regions)
    weights, fit = select_classifier(preset, regions, len(classes))
    held_out = data.fit_classifier(parts, weights, fit)
    early_exit = data.fit_classifier(["scene"], np.ones(1))
    # The keys of `models` are those of the stored arrays.
    models: dict[str, Any] = {"classifier": held_out.model, "glimpse": early_exit.model}
    models["closeness"], calibration, novelty = data.fit_open_set(view_parts, held_out)
    models["glimpse_closeness"], exit_calibration, _ = data.fit_open_set(["scene"], early_exit)
    fields: dict[str, Any] = {"main_calibration": calibration}
    fields["early_exit_calibration"] = exit_calibration
    if cascade := preset.cascade:
        second = data.fit_classifier(list_cascade_parts(parts), weights[1:])
        scores, labels = held_out.scores, held_out.labels
        blended = OutOfFoldScores(cascade.blend_scores(scores, second.scores), labels)
        is_uncertain = ~calibration.is_confident(scores, novelty, cascade.min_probability)
        scorer, cascade_calibration, _ = data.fit_open_set(list_cascade_parts(view_parts), blended)
        models |= {"second": second.model, "second_closeness": scorer}
        fields["cascade_calibration"] = _recalibrate(cascade_calibration, blended, is_uncertain)
        held_out = OutOfFoldScores(np.where(is_uncertain[:, None], blended.scores, scores), labels)
    models["resemblance"] = fit_nearest_neighbor_scorer(embeddings["subject"], data.labels)
    models["kinship"] = fit_domain_gate(stack_features(embeddings, list_pooled_parts(regions)))
    fields["classes"] = _add_class_statistics(classes, data.labels, held_out)
    return FittedHead(fields, guide_files.serialize_models(**models))


def select_classifier(
    preset: Preset, regions: Sequence[GuideRegion], class_count: int
) -> tuple[Array, FitFunction | None]:
    """Return the (part_count,) part weights, and the SVM's fit function, if the preset has it."""
    if preset.classifier == "svm" and class_count > 1:  # one-versus-rest needs a second class
        return np.array([0, 1, *(region.close_up for region in regions)]), fit_linear_svm
    pooled_count = sum(not region.close_up for region in regions)
    region_weights = [
        CONFIG.close_up_weight if region.close_up else CONFIG.pooled_regions_weight / pooled_count
        for region in regions
    ]
    return np.array([CONFIG.scene_weight, CONFIG.subject_weight, *region_weights]), None


def _recalibrate(
    score_calibration: ScoreCalibration, blended: OutOfFoldScores, is_uncertain: Array
) -> ScoreCalibration:
    """Calibrate on the uncertain subjects alone, since only those reach the cascade stage."""
    if is_uncertain.sum() < CONFIG.min_cascade_calibration_count:
        return score_calibration
    calibration = fit_calibration(blended.scores[is_uncertain], blended.labels[is_uncertain])
    return score_calibration.model_copy(update={"calibration": calibration})


def _add_class_statistics(
    classes: Sequence[GuideClass], labels: Array, held_out: OutOfFoldScores
) -> list[GuideClass]:
    predictions, updated = held_out.scores.argmax(axis=1), []
    for class_index, guide_class in enumerate(classes):
        predicted = predictions[held_out.labels == class_index]
        errors = predicted[predicted != class_index]
        statistics = {
            "subject_count": int((labels == class_index).sum()),
            "held_out_count": len(predicted),
            "correct_count": len(predicted) - len(errors),
            "confused_with": classes[int(np.bincount(errors).argmax())].id if len(errors) else None,
        }
        updated.append(guide_class.model_copy(update=statistics))
    return updated
