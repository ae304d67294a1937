"""Calibration of classifier scores to probabilities, fitted on out-of-fold scores."""

from dataclasses import dataclass

import numpy as np

from fieldmark.utils.arrays import Array


@dataclass(frozen=True)
class Calibration:
    """A softmax over the logits `power * arcsinh(score / knee)`.

    Ridge scores behave like probabilities rather than logits, so the transform is logarithmic,
    and linear within `knee` of zero. The defaults were fitted on CUB's training photos.
    """

    power: float = 3.0
    knee: float = 0.05

    def __post_init__(self) -> None:
        if not (0 < self.power < 1e4 and 1e-6 < self.knee < 1e4):
            raise ValueError(f"power or knee is out of range, got {self.power} and {self.knee}")

    def compute_log_probabilities(self, scores: Array) -> Array:
        """Return the log-probabilities for scores of shape (..., classes)."""
        logits = self.power * np.arcsinh(scores.astype(float) / self.knee)
        logits -= logits.max(axis=-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def fit_calibration(scores: Array, labels: Array) -> Calibration:
    """Minimize the class-balanced cross-entropy of out-of-fold (photos, classes) scores.

    Targets are smoothed as in Platt scaling, and a weak prior is centered on the defaults, so
    that a few correctly classified photos do not give probabilities of 1.
    """
    from scipy.optimize import minimize  # slow to import, and inference does not need it

    if not len(labels) or scores.shape[1] < 2:
        return Calibration()
    smoothing = 1 / (len(labels) + 2)
    rows = np.arange(len(labels))
    is_label = labels[:, None] == np.arange(scores.shape[1])
    alternatives = np.where(is_label, -np.inf, scores).argmax(axis=1)
    sample_weights = 1 / np.bincount(labels)[labels]
    initial = np.log([Calibration.power, Calibration.knee])

    def compute_loss(log_parameters: Array) -> float:
        log_probabilities = Calibration(*np.exp(log_parameters)).compute_log_probabilities(scores)
        log_likelihoods = (1 - smoothing) * log_probabilities[rows, labels]
        log_likelihoods += smoothing * log_probabilities[rows, alternatives]
        penalty = smoothing * ((log_parameters - initial) ** 2).sum() / 2
        return float(penalty - np.average(log_likelihoods, weights=sample_weights))

    bounds = np.stack([initial - 5, initial + 5], axis=1)
    return Calibration(*np.exp(minimize(compute_loss, initial, bounds=bounds).x).tolist())
