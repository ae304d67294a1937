"""Kernel ridge classification on LDA projections, with one kernel per part.

A part is a view or a region. `features` has shape (photos, parts, embed_dim), with zeros for a
missing part. The kernel is a weighted sum over parts, so each score decomposes into part scores.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fieldmark.classification.lda import fit_lda
from fieldmark.utils.arrays import Array, l2_normalize

MAX_EXEMPLARS = 8000  # the Gram matrix then takes 256 MB
CHUNK_SIZE = 250  # photos scored at a time


@dataclass(frozen=True)
class KernelRidgeConfig:
    """Chosen by cross-validation on CUB's training photos."""

    gamma: float = 3.5  # the kernel is exp(gamma * (cosine - 1))
    ridge_penalty: float = 0.2
    # A class of n photos covers less of its own variance, and would score too low. Its sample
    # weights and its targets are multiplied by 1 + rare_class_boost / n.
    rare_class_boost: int = 5


CONFIG = KernelRidgeConfig()


@dataclass(frozen=True)
class KernelRidgeClassifier:
    """Scores that are linear in the kernel values between a photo and the exemplars."""

    part_weights: Array  # (parts,)
    centers: Array = field(metadata={"alias": "centres"})  # (parts, embed_dim)
    projections: Array  # (parts, embed_dim, lda_dim)
    exemplars: Array  # (exemplars, parts, lda_dim): projected training photos
    coefficients: Array  # (exemplars, classes)

    def compute_scores(self, features: Array) -> Array:
        """Return (photos, classes) scores: the sum of `compute_part_scores` over parts."""
        part_kernels = self.compute_kernel(self.project(features))
        kernel = np.einsum("np,npe->ne", self._normalize_part_weights(features), part_kernels)
        return _contract("ne,ec->nc", kernel, self.coefficients)

    def compute_part_scores(self, features: Array, class_indices: list[int]) -> Array:
        """Return each part's contribution to these classes, as (photos, parts, classes)."""
        weights = self._normalize_part_weights(features)[..., None]
        part_kernels = weights * self.compute_kernel(self.project(features))
        return _contract("npe,ec->npc", part_kernels, self.coefficients[:, class_indices])

    def project(self, features: Array) -> Array:
        """Return (photos, parts, lda_dim) vectors of norm up to 1, with zeros for a missing part.

        An out-of-distribution subject projects to a short vector. That is not normalized, so its
        kernel values stay low for every exemplar.
        """
        projected = _contract("npw,pwd->npd", features - self.centers, self.projections)
        norms = np.linalg.norm(projected, axis=-1, keepdims=True).clip(min=1)
        return projected / norms * features.any(axis=-1, keepdims=True)

    def compute_kernel(self, projected: Array) -> Array:
        """Return (photos, parts, exemplars) values in [0, 1]; 0 if either side lacks the part."""
        kernel = _contract("npd,epd->npe", CONFIG.gamma * projected, self.exemplars)
        kernel -= np.where(projected.any(axis=-1, keepdims=True), CONFIG.gamma, np.inf).astype("f")
        np.exp(kernel, out=kernel)
        kernel *= self._exemplar_mask
        return kernel

    def _normalize_part_weights(self, features: Array) -> Array:
        """Redistribute the weight of missing parts to the present ones."""
        weights = self.part_weights * features.any(axis=-1)
        return weights / weights.sum(axis=1, keepdims=True).clip(min=1e-12)

    @cached_property
    def _exemplar_mask(self) -> Array:
        """(parts, exemplars): 1 where the exemplar has the part."""
        return np.ascontiguousarray(self.exemplars.any(axis=-1).T, np.float32)


def fit_kernel_ridge(
    features: Array,
    labels: Array,
    class_count: int,
    part_weights: Array,
    max_exemplars: int = MAX_EXEMPLARS,
) -> KernelRidgeClassifier:
    """Fit an LDA projection per part, then solve ridge regression on one-hot targets.

    Args:
        features: Shape (photos, parts, embed_dim).
        labels: Class indices below `class_count`, of shape (photos,).
        part_weights: Relative weights of shape (parts,).
        max_exemplars: With more photos, k-means centroids of each class become the exemplars.
    """
    from scipy.linalg import cho_factor, cho_solve  # slow to import, and inference does not need it

    lda_fits = [
        fit_lda(features[has_part, part_index].astype(np.float32), labels[has_part])
        for part_index, has_part in enumerate(np.asarray(features.any(axis=-1)).T)
    ]
    centers, projections = (np.stack(arrays) for arrays in zip(*lda_fits, strict=True))
    weights = (part_weights / part_weights.sum()).astype(np.float32)
    model = KernelRidgeClassifier(weights, centers, projections, np.empty(0), np.empty(0))

    projected = np.vstack([model.project(chunk) for chunk in split_into_chunks(features)])
    exemplars, exemplar_labels, photo_counts = _select_exemplars(projected, labels, max_exemplars)
    model = replace(model, exemplars=exemplars)
    gains = (1 + CONFIG.rare_class_boost / np.bincount(labels)[exemplar_labels]).astype(np.float32)
    gram = _compute_lower_gram(model)
    gram[np.diag_indices_from(gram)] += CONFIG.ridge_penalty / (photo_counts * gains)
    one_hot = (exemplar_labels[:, None] == np.arange(class_count)).astype(np.float32)
    cholesky = cho_factor(gram.T, overwrite_a=True, check_finite=False)
    coefficients = cho_solve(cholesky, one_hot * gains[:, None], check_finite=False)
    return replace(model, coefficients=np.ascontiguousarray(coefficients))


def split_into_chunks(rows: Array) -> list[Array]:
    """Split along the first axis, so that memory use does not grow with the collection."""
    return np.array_split(rows, len(rows) // CHUNK_SIZE + 1)


def _contract(subscripts: str, batch: Array, parameters: Array) -> Array:
    """A single photo avoids BLAS, whose threads would contend with those of other photos."""
    return np.einsum(subscripts, batch, parameters, optimize=len(batch) > 1)


def _compute_lower_gram(model: KernelRidgeClassifier) -> Array:
    """Return the lower triangle of the Gram matrix, computed in blocks that fit the CPU cache."""
    exemplars = model.exemplars
    gram = np.zeros((len(exemplars),) * 2, np.float32)
    blocks = [slice(start, start + CHUNK_SIZE) for start in range(0, len(gram), CHUNK_SIZE)]
    for index, columns in enumerate(blocks):
        column_model = replace(model, exemplars=exemplars[columns])
        for rows in blocks[index:]:
            part_kernels = column_model.compute_kernel(exemplars[rows])
            gram[rows, columns] = np.einsum("p,npe->ne", model.part_weights, part_kernels)
    return gram


def _select_exemplars(projected: Array, labels: Array, limit: int) -> tuple[Array, Array, Array]:
    """Return the exemplars, their labels, and the number of photos that each represents."""
    if len(projected) <= limit:
        return np.ascontiguousarray(projected), labels, np.ones(len(labels))
    from sklearn.cluster import KMeans

    class_sizes = np.bincount(labels)
    quota = next((n for n in range(limit, 1, -1) if class_sizes.clip(max=n).sum() <= limit), 1)
    groups = []
    for label in np.flatnonzero(class_sizes):
        members = np.flatnonzero(labels == label)
        clusters = np.arange(len(members))
        if len(members) > quota:
            flat = projected[members].reshape(len(members), -1)
            clusters = KMeans(quota, init="random", n_init=1, random_state=0).fit_predict(flat)
        groups += [members[clusters == cluster] for cluster in np.unique(clusters)]
    exemplars = l2_normalize(np.stack([projected[group].mean(axis=0) for group in groups]))
    return exemplars, labels[[group[0] for group in groups]], np.array([*map(len, groups)])
