"""Linear discriminant analysis (LDA), principal axes and the sensitivity index d'.

`features` has shape (samples, embed_dim).
"""

from dataclasses import dataclass

import numpy as np

from fieldmark.utils.arrays import Array

D_PRIME_EPSILON = 1e-6  # added to the variance, so that a few equal margins give a finite d'


@dataclass(frozen=True)
class LdaConfig:
    # In cross-validation on CUB's training photos, more than 64 dimensions gain nothing for the
    # small backbone. The large one gains a point up to a sixth of its embed_dim.
    min_output_dim: int = 64
    reduction_factor: int = 6
    min_shrinkage: float = 0.15  # of the within-class covariance toward a scaled identity
    # Within-class variance, as between males and females, counts this much beside between-class.
    within_class_weight: float = 0.1
    unit_norm_fraction: float = 0.8  # of the median training norm, which is scaled to 1


CONFIG = LdaConfig()


@dataclass(frozen=True)
class ScatterMatrices:
    class_indices: Array  # (classes,): those that have samples
    class_means: Array  # (classes, embed_dim)
    center: Array  # (embed_dim,): the mean of `class_means`
    between: Array  # (embed_dim, embed_dim)
    within: Array  # (embed_dim, embed_dim)
    shrunk_within: Array  # the fewer the samples, the closer to a scaled identity


def compute_scatter_matrices(features: Array, labels: Array) -> ScatterMatrices:
    """Return the between-class and within-class covariances."""
    from scipy.sparse import csr_array  # slow to import, and inference does not need it

    sample_count, embed_dim = features.shape
    class_indices, inverse, counts = np.unique(labels, return_inverse=True, return_counts=True)
    means = csr_array((1 / counts[inverse], (inverse, np.arange(sample_count)))) @ features
    center = means.mean(axis=0)
    residuals = features - means[inverse].astype(np.float32)
    within = residuals.T @ residuals / sample_count
    between = (means - center).T @ (means - center) / len(means)
    shrinkage = max(CONFIG.min_shrinkage, embed_dim / (embed_dim + sample_count - len(means)))
    isotropic = np.eye(embed_dim) * max(np.trace(within) / embed_dim, 1e-8)
    shrunk_within = (1 - shrinkage) * within + shrinkage * isotropic
    return ScatterMatrices(class_indices, means, center, between, within, shrunk_within)


def fit_lda(features: Array, labels: Array) -> tuple[Array, Array]:
    """Fit shrinkage LDA, and return its (embed_dim,) center and (embed_dim, lda_dim) projection.

    Unlike textbook LDA it keeps more directions than there are classes, so that it works for two
    classes, or one photo per class, as well as for hundreds.
    """
    from scipy.linalg import eigh  # slow to import, and inference does not need it

    embed_dim = features.shape[1]
    lda_dim = max(CONFIG.min_output_dim, embed_dim // CONFIG.reduction_factor)
    if not len(features):
        return np.zeros(embed_dim, np.float32), np.zeros((embed_dim, lda_dim), np.float32)
    scatter = compute_scatter_matrices(features, labels)
    matrices = [
        scatter.between + CONFIG.within_class_weight * scatter.within,
        scatter.shrunk_within,
    ]
    basis = None
    if len(features) < embed_dim / 2:
        # Only directions in the span of the samples get weight, so a smaller problem is equivalent.
        # Unit vectors complete a basis that has fewer than `lda_dim` of them.
        basis, _ = np.linalg.qr(np.c_[features.T, np.eye(embed_dim, lda_dim)])
        basis = basis[:, : max(len(features), lda_dim)]
        matrices = [basis.T @ matrix @ basis for matrix in matrices]
    size = len(matrices[0])
    eigenvalues, eigenvectors = eigh(*matrices, subset_by_index=(size - lda_dim, size - 1))
    directions = eigenvectors if basis is None else basis @ eigenvectors
    # Each direction is weighted by the fraction of its variance that is not within-class noise.
    eigenvalues = eigenvalues.clip(min=0)
    projection = directions * np.sqrt(eigenvalues / (1 + eigenvalues))
    norms = np.linalg.norm((features - scatter.center) @ projection, axis=1)
    projection /= max(CONFIG.unit_norm_fraction * np.median(norms), 1e-6)
    return scatter.center.astype(np.float32), projection.astype(np.float32)


def solve_lda_directions(mean_differences: Array, covariance: Array, ridge: float) -> Array:
    """Return the two-class LDA direction for each of the (..., embed_dim) differences of means.

    These closed-form detectors replace linear SVMs (Hariharan et al. 2012). `ridge` is added to
    the diagonal of `covariance`, against overfitting.
    """
    regularized = covariance + np.eye(len(covariance)) * max(ridge, 1e-6)
    return np.linalg.solve(regularized, mean_differences.T).T.astype(np.float32)


def compute_covariance(features: Array) -> Array:
    """Return the (embed_dim, embed_dim) population covariance, in the dtype of `features`."""
    centered = features - features.mean(axis=0)
    return centered.T @ centered / len(features)


def compute_principal_axes(scatter: Array, axis_count: int) -> Array:
    """Return the leading eigenvectors of a (dim, dim) scatter matrix, as (dim, axis_count).

    The columns are in ascending order of eigenvalue, so the first principal axis is the last.
    """
    return np.linalg.eigh(scatter)[1][:, -axis_count:]


def compute_d_prime(first: Array, second: Array) -> float | None:
    """Return the distance between two (samples, embed_dim) groups, in standard deviations.

    Each sample is projected on the line between the leave-one-out means, so that chance
    differences do not count. Returns None unless each group has two samples.
    """
    if min(len(first), len(second)) < 2:
        return None
    group_margins = [_compute_margins(first, second), _compute_margins(second, first)]
    gap = sum(margins.mean() for margins in group_margins)
    variance = np.mean([margins.var(ddof=1) for margins in group_margins])
    return max(float(gap / np.sqrt(variance + D_PRIME_EPSILON)), 0.0)


def _compute_margins(group: Array, other_group: Array) -> Array:
    leave_one_out_means = (group.sum(axis=0) - group) / (len(group) - 1)
    other_mean = other_group.mean(axis=0)
    midpoints = (leave_one_out_means + other_mean) / 2
    return ((group - midpoints) * (leave_one_out_means - other_mean)).sum(axis=1)
