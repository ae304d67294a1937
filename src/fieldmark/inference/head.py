"""The classification head: from a subject's embeddings to class scores and novelty."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fieldmark.classification.kernel_ridge import KernelRidgeClassifier
from fieldmark.classification.open_set import (
    CONFIG,
    MIN_SUBJECT_SIMILARITY,
    DomainGate,
    MahalanobisScorer,
    NearestNeighborScorer,
)
from fieldmark.classification.svm import LinearSvm
from fieldmark.storage import guide_files
from fieldmark.storage.manifest import (
    CASCADE_PREFIX,
    Manifest,
    ScoreCalibration,
    list_cascade_parts,
    list_pooled_parts,
    list_view_parts,
)
from fieldmark.storage.models import load_model
from fieldmark.utils.arrays import Array
from fieldmark.utils.cache import Arrays


@dataclass(frozen=True)
class ClassPrediction:
    """Class scores with their calibration, and the novelty of the best class."""

    scores: Array  # (class_count,)
    novelty: float
    score_calibration: ScoreCalibration

    @property
    def log_probabilities(self) -> Array:
        """Calibrated log-probabilities under a uniform prior, of shape (class_count,)."""
        return self.score_calibration.calibration.compute_log_probabilities(self.scores)

    @property
    def is_known(self) -> bool:
        return self.novelty <= 0.5

    def is_confident(self, probability: float) -> bool:
        """Return whether the subject is clearly known and its best class has this probability."""
        return bool(self.score_calibration.is_confident(self.scores, self.novelty, probability))


@dataclass(frozen=True)
class _Stage:
    """One classifier, with the parts that it and its Mahalanobis scorer read."""

    classifier: KernelRidgeClassifier | LinearSvm
    parts: Sequence[str]
    mahalanobis_scorer: MahalanobisScorer
    view_parts: Sequence[str]
    calibration: ScoreCalibration

    def compute_scores(self, embeddings: Arrays) -> Array:
        return self.classifier.compute_scores(_stack(embeddings, self.parts)[None])[0]

    def compute_part_scores(self, embeddings: Arrays, class_indices: list[int]) -> Arrays:
        features = _stack(embeddings, self.parts)[None]
        scores = self.classifier.compute_part_scores(features, class_indices)[0]
        return dict(zip(self.parts, scores, strict=True))

    def calibrate(self, scores: Array, embeddings: Arrays) -> ClassPrediction:
        features = _stack(embeddings, self.view_parts)
        closeness = self.mahalanobis_scorer.score_features(features, int(scores.argmax()))
        novelty = float(self.calibration.novelty.compute_novelty(scores, closeness))
        return ClassPrediction(scores, novelty, self.calibration)


class ClassificationHead:
    """A guide's classifiers. Each method takes (embed_dim,) embeddings by part."""

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        arrays = guide_files.read_arrays(directory, manifest, guide_files.CLASSIFIER_FILE)
        embed_dim, view_parts = manifest.backbone.embed_dim, list_view_parts(manifest.regions)

        def load[Model](key: str, kind: type[Model], parts: int = 1, dim: int = embed_dim) -> Model:
            sizes = {"parts": parts, "embed_dim": dim, "classes": len(manifest.classes)}
            return load_model(directory, arrays, key, kind, **sizes)

        self.classifier: KernelRidgeClassifier | LinearSvm = (
            load("classifier", LinearSvm, len(manifest.parts))
            if "classifier.biases" in arrays
            else load("classifier", KernelRidgeClassifier, len(manifest.parts))
        )
        self.nearest_neighbor_scorer = load("resemblance", NearestNeighborScorer)
        self._domain_gate = load("kinship", DomainGate)
        self._pooled_parts = list_pooled_parts(manifest.regions)
        self._cascade_config = manifest.preset.cascade
        self._main = _Stage(
            self.classifier,
            manifest.parts,
            load("closeness", MahalanobisScorer, len(view_parts)),
            view_parts,
            manifest.main_calibration,
        )
        self._early_exit = _Stage(
            load("glimpse", KernelRidgeClassifier),
            ["scene"],
            load("glimpse_closeness", MahalanobisScorer),
            ["scene"],
            manifest.early_exit_calibration,
        )
        self._cascade = None
        if manifest.cascade_backbone and manifest.cascade_calibration:
            parts, cascade_dim = manifest.cascade_parts, manifest.cascade_backbone.embed_dim
            self._cascade = _Stage(
                load("second", KernelRidgeClassifier, len(parts), cascade_dim),
                parts,
                load("second_closeness", MahalanobisScorer, len(view_parts), cascade_dim),
                list_cascade_parts(view_parts),
                manifest.cascade_calibration,
            )

    def is_subject(self, embeddings: Arrays, prediction: ClassPrediction, score: float) -> bool:
        """Return whether the subject is in the guide's domain, or close to a training subject.

        The second test admits a silhouette, and a small class that differs from all the others.
        With a low detector `score`, the subject has to be typical of the domain.
        """
        region_features = _stack(embeddings, self._pooled_parts)
        if self.is_weak_detection(score):
            return self._domain_gate.is_in_domain(region_features, CONFIG.weak_detection_min_cosine)
        if prediction.is_known:
            similarity = self.nearest_neighbor_scorer.score_embedding(embeddings["subject"])
            if similarity >= MIN_SUBJECT_SIMILARITY:
                return True
        return self._domain_gate.is_in_domain(region_features)

    @staticmethod
    def is_weak_detection(score: float) -> bool:
        """Return whether only the domain gate decides on a detection with this `score`."""
        return score < CONFIG.weak_detection_score

    def predict_from_scene(self, scene_embedding: Array) -> ClassPrediction:
        """Predict with the early-exit classifier, from the scene view alone."""
        embeddings = {"scene": scene_embedding}
        return self._early_exit.calibrate(self._early_exit.compute_scores(embeddings), embeddings)

    def predict(self, embeddings: Arrays) -> ClassPrediction:
        """Predict from all parts, blended with the cascade stage if `embeddings` has its parts."""
        scores = self._main.compute_scores(embeddings)
        if not (self._cascade and self._cascade_config and _has_cascade_parts(embeddings)):
            return self._main.calibrate(scores, embeddings)
        scores = self._cascade_config.blend_scores(scores, self._cascade.compute_scores(embeddings))
        return self._cascade.calibrate(scores, embeddings)

    def compute_part_scores(self, embeddings: Arrays, class_indices: list[int]) -> Array:
        """Return each part's term of those classes' scores, as (part_count, len(class_indices))."""
        parts = self._main.parts
        scores = _stack(self._main.compute_part_scores(embeddings, class_indices), parts)
        if not (self._cascade and self._cascade_config and _has_cascade_parts(embeddings)):
            return scores
        by_part = self._cascade.compute_part_scores(embeddings, class_indices)
        zeros = np.zeros_like(scores[0])
        cascade_scores = np.stack([by_part.get(CASCADE_PREFIX + part, zeros) for part in parts])
        return self._cascade_config.blend_scores(scores, cascade_scores)


def _has_cascade_parts(embeddings: Arrays) -> bool:
    return CASCADE_PREFIX + "subject" in embeddings


def _stack(arrays: Arrays, parts: Sequence[str]) -> Array:
    return np.stack([arrays[part] for part in parts])
