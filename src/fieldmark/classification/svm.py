"""One-vs-rest linear SVMs on concatenated part features (Shih et al. 2015, section 3.3).

`features` has shape (photos, parts, embed_dim), with zeros for a missing part.
"""

from dataclasses import dataclass, field
from threading import Lock

import numpy as np

from fieldmark.utils.arrays import Array, l2_normalize

_LIBLINEAR_LOCK = Lock()  # liblinear has one random generator for all threads


@dataclass(frozen=True)
class SvmConfig:
    penalty: float = 1.0  # C, chosen by cross-validation on CUB's training photos
    tolerance: float = 0.01


CONFIG = SvmConfig()


@dataclass(frozen=True)
class LinearSvm:
    """Scores are rescaled to 0 and 1 at the two margins, the range that calibration expects."""

    part_weights: Array  # (parts,): 1 for a part that is used, else 0
    centers: Array = field(metadata={"alias": "centres"})  # (parts, embed_dim)
    coefficients: Array  # (parts, embed_dim, classes)
    biases: Array  # (classes,)

    def compute_scores(self, features: Array) -> Array:
        """Return (photos, classes) scores: the sum of `compute_part_scores` over parts."""
        return self.compute_part_scores(features, slice(None)).sum(axis=1)

    def compute_part_scores(self, features: Array, class_indices: list[int] | slice) -> Array:
        """Return (photos, parts, classes) contributions. The present parts share the bias."""
        bias_fractions = self.part_weights * features.any(axis=-1)
        bias_fractions /= bias_fractions.sum(axis=1, keepdims=True).clip(min=1)
        coefficients = self.coefficients[..., class_indices]
        linear = np.einsum("npw,pwc->npc", self.project(features), coefficients)
        return linear + bias_fractions[..., None] * self.biases[class_indices]

    def project(self, features: Array) -> Array:
        """Center and L2-normalize each part, so that the zeros of a missing one favor no class."""
        return l2_normalize(features - self.centers) * features.any(axis=-1, keepdims=True)


def fit_linear_svm(
    features: Array, labels: Array, class_count: int, part_weights: Array
) -> LinearSvm:
    """Fit on the parts whose weight is above 0. `labels` holds indices below `class_count`."""
    from sklearn.svm import LinearSVC  # slow to import, and inference does not need it

    is_used, class_indices = part_weights > 0, np.unique(labels)
    photo_counts = features.any(axis=-1).sum(axis=0).clip(min=1)
    model = LinearSvm(
        is_used.astype(np.float32),
        (features.sum(axis=0, dtype=np.float32) / photo_counts[:, None]).astype(np.float32),
        np.zeros((*features.shape[1:], class_count), np.float32),
        np.zeros(class_count, np.float32),
    )
    if len(class_indices) == 1:
        model.biases[class_indices] = 1
        return model
    svc = LinearSVC(C=CONFIG.penalty, dual=True, tol=CONFIG.tolerance, random_state=0)
    concatenated = model.project(features)[:, is_used].reshape(len(features), -1)
    with _LIBLINEAR_LOCK:
        svc.fit(concatenated, labels)
    # Two classes give a single SVM, whose positive side is the second class.
    signs = np.array([-1, 1]) if len(class_indices) == 2 else 1
    weights = (svc.coef_.T * signs / 2).reshape(is_used.sum(), -1, len(class_indices))
    model.coefficients[np.ix_(is_used, np.arange(features.shape[2]), class_indices)] = weights
    model.biases[class_indices] = (svc.intercept_ * signs + 1) / 2
    return model
