"""Grouped k-fold cross-validation, and the estimates of label quality that it gives.

`features` has shape (photos, parts, embed_dim). `labels` and `folds` have shape (photos,).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fieldmark.classification.calibration import fit_calibration
from fieldmark.classification.kernel_ridge import (
    KernelRidgeClassifier,
    fit_kernel_ridge,
    split_into_chunks,
)
from fieldmark.classification.lda import compute_principal_axes
from fieldmark.classification.near_duplicates import (
    compute_descriptors,
    compute_duplicate_threshold,
)
from fieldmark.classification.open_set import MahalanobisScorer, fit_mahalanobis_scorer
from fieldmark.classification.svm import LinearSvm
from fieldmark.utils.arrays import Array
from fieldmark.utils.parallel import fit_in_parallel

FitFunction = Callable[[Array, Array, int, Array], KernelRidgeClassifier | LinearSvm]


@dataclass(frozen=True)
class CrossValidationConfig:
    fold_count: int = 5
    part_selection_dim: int = 96  # principal components, on which parts are compared quickly
    suspect_odds: float = 4.0  # a label is suspect if another class is this many times as probable


CONFIG = CrossValidationConfig()
EMPTY_FOLD = CONFIG.fold_count  # has no photos, so holding it out fits on all of them


@dataclass(frozen=True)
class OutOfFoldScores:
    """The scores of each validated photo, from a classifier fitted on the other folds."""

    scores: Array  # (validated photos, classes)
    labels: Array  # (validated photos,)
    model: KernelRidgeClassifier | LinearSvm | None = None  # refitted on all photos

    @property
    def is_correct(self) -> Array:
        return self.scores.argmax(axis=1) == self.labels


@dataclass(frozen=True)
class LabelQuality:
    """Out-of-fold evidence about each label. A photo in fold -1 has a label probability of 1."""

    label_probability: Array  # (photos,)
    alternative_class: Array  # (photos,): the most probable other class
    alternative_probability: Array  # (photos,)
    excess_distance: Array  # (photos,): Mahalanobis, to the label minus to the predicted class

    @property
    def is_suspect(self) -> Array:
        return self.alternative_probability > CONFIG.suspect_odds * self.label_probability

    @property
    def ranking(self) -> Array:
        """Photo indices, the most suspect first.

        Distance decides, because all scores near 0 give the same probability, whether the class
        is similar or remote.
        """
        return np.lexsort([self.label_probability, -self.excess_distance])


def assign_folds(features: Array, labels: Array) -> Array:
    """Return each photo's fold, stratified by class and with near-duplicates in the same fold.

    A class with one distinct photo gets fold -1, which is never held out: a classifier fitted
    without that photo could not predict it.
    """
    from scipy.sparse import csr_array, vstack  # slow to import, and inference does not need it
    from scipy.sparse.csgraph import connected_components

    descriptors = compute_descriptors(features)
    min_cosine = 1 - compute_duplicate_threshold(descriptors, labels)
    folds, offset = np.full(len(labels), -1), 0
    for label in np.unique(labels):
        members = descriptors[labels == label]
        blocks = [csr_array(chunk @ members.T > min_cosine) for chunk in split_into_chunks(members)]
        group_count, groups = connected_components(vstack(blocks), directed=False)
        if group_count > 1:
            folds[labels == label] = (offset + groups) % CONFIG.fold_count
            offset += group_count
    return folds


def cross_validate(
    features: Array,
    labels: Array,
    class_count: int,
    part_weights: Array,
    folds: Array,
    fit: FitFunction = fit_kernel_ridge,
    refit: bool = False,
) -> OutOfFoldScores:
    """Score every photo whose fold is not -1 with a classifier fitted on the other folds.

    `refit` adds a fit on all photos, which runs in parallel with those of the folds.
    """
    scores = np.zeros((len(labels), class_count), np.float32)

    def evaluate_fold(fold: int) -> KernelRidgeClassifier | LinearSvm | None:
        is_train = folds != fold
        model = fit(features[is_train], labels[is_train], class_count, part_weights)
        if fold == EMPTY_FOLD:
            return model
        for chunk in split_into_chunks(np.flatnonzero(~is_train)):
            scores[chunk] = model.compute_scores(features[chunk])
        return None

    models = fit_in_parallel(evaluate_fold, [EMPTY_FOLD] * refit + _list_folds(folds))
    return OutOfFoldScores(scores[folds >= 0], labels[folds >= 0], models[0] if refit else None)


def cross_validate_mahalanobis(
    features: Array, labels: Array, class_count: int, folds: Array, out_of_fold: OutOfFoldScores
) -> tuple[MahalanobisScorer, Array]:
    """Return a scorer fitted on all photos, and out-of-fold scores for the predicted classes."""
    validated, predictions = np.flatnonzero(folds >= 0), out_of_fold.scores.argmax(axis=1)
    scores = np.zeros(len(validated))

    def evaluate_fold(fold: int) -> MahalanobisScorer:
        scorer = fit_mahalanobis_scorer(features[folds != fold], labels[folds != fold], class_count)
        for row in np.flatnonzero(folds[validated] == fold):
            scores[row] = scorer.score_features(features[validated[row]], predictions[row])
        return scorer

    return fit_in_parallel(evaluate_fold, [EMPTY_FOLD, *_list_folds(folds)])[0], scores


def select_most_discriminative_part(features: Array, labels: Array, folds: Array) -> int:
    """Return the index of the part that alone gives the highest out-of-fold log-likelihood."""

    def compute_log_likelihood(part_index: int) -> float:
        embeddings = features[:, part_index]
        axes = compute_principal_axes(embeddings.T @ embeddings, CONFIG.part_selection_dim)
        reduced = (embeddings @ axes)[:, None]
        out_of_fold = cross_validate(reduced, labels, labels.max() + 1, np.ones(1), folds)
        log_probabilities = _calibrate(out_of_fold)
        return float(log_probabilities[np.arange(len(log_probabilities)), out_of_fold.labels].sum())

    return max(range(features.shape[1]), key=compute_log_likelihood)


def estimate_label_quality(
    out_of_fold: OutOfFoldScores, features: Array, labels: Array, folds: Array
) -> LabelQuality:
    """Measure how much the other folds contradict each photo's label."""
    class_count = out_of_fold.scores.shape[1]
    probabilities = np.eye(class_count, dtype=np.float32)[labels]
    probabilities[folds >= 0] = np.exp(_calibrate(out_of_fold))
    predictions = probabilities.argmax(axis=1)
    alternatives = np.where(labels[:, None] == np.arange(class_count), 0, probabilities)
    quality = LabelQuality(
        label_probability=probabilities[np.arange(len(labels)), labels],
        alternative_class=alternatives.argmax(axis=1),
        alternative_probability=alternatives.max(axis=1),
        excess_distance=np.zeros(len(labels)),
    )

    def measure_fold(fold: int) -> None:
        is_train = (folds != fold) & ~quality.is_suspect  # wrong labels would bias the class means
        scorer = fit_mahalanobis_scorer(features[is_train], labels[is_train], class_count)
        for index in np.flatnonzero((folds == fold) & (predictions != labels)):
            to_label = scorer.compute_squared_distance(features[index], labels[index])
            to_prediction = scorer.compute_squared_distance(features[index], predictions[index])
            quality.excess_distance[index] = to_label - to_prediction

    fit_in_parallel(measure_fold, _list_folds(folds))
    return quality


def _list_folds(folds: Array) -> list[int]:
    return np.unique(folds[folds >= 0]).tolist()


def _calibrate(out_of_fold: OutOfFoldScores) -> Array:
    """Return log-probabilities under the calibration that these scores give."""
    calibration = fit_calibration(out_of_fold.scores, out_of_fold.labels)
    return calibration.compute_log_probabilities(out_of_fold.scores)
