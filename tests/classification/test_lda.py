import numpy as np
import pytest
from scipy.linalg import eigh

from fieldmark.classification.lda import (
    CONFIG,
    compute_d_prime,
    compute_principal_axes,
    compute_scatter_matrices,
    fit_lda,
)


def test_d_prime_ignores_chance_differences():
    first, second = np.random.default_rng(0).normal(size=(2, 30, 128))
    assert compute_d_prime(first, second) < 0.7
    assert compute_d_prime(first, second + 6 / np.sqrt(128)) == pytest.approx(5.5, abs=1.2)
    assert compute_d_prime(first[:1], second) is None


def test_principal_axes_are_in_ascending_order_of_variance():
    axes = compute_principal_axes(np.diag([9.0, 1, 4]), 2)
    np.testing.assert_allclose(np.abs(axes.T), [[0, 0, 1], [1, 0, 0]])


@pytest.mark.parametrize("sample_count", [9, 70])
def test_few_samples_give_the_metric_of_the_full_eigenproblem(sample_count):
    features = np.random.default_rng(0).normal(size=(sample_count, 160)).astype(np.float32)
    labels = np.arange(sample_count) % 3
    scatter = compute_scatter_matrices(features, labels)
    numerator = scatter.between + CONFIG.within_class_weight * scatter.within
    values, vectors = eigh(numerator, scatter.shrunk_within, subset_by_index=(160 - 64, 159))
    expected = vectors * (values / (1 + values)) @ vectors.T

    _, projection = fit_lda(features, labels)
    metric = projection @ projection.T
    np.testing.assert_allclose(metric / metric.trace(), expected / expected.trace(), atol=1e-5)
