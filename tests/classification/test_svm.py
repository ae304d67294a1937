import numpy as np
import pytest

from fieldmark.classification.svm import fit_linear_svm

CLASS_MEANS = np.random.default_rng(0).normal(size=(5, 3, 24))
PART_WEIGHTS = np.array([0, 1, 1])


def sample_features(labels, seed):
    return np.random.default_rng(seed).normal(CLASS_MEANS[labels], 0.5).astype(np.float32)


@pytest.mark.parametrize("class_indices", [[3], [1, 4], [0, 2, 3, 4]])
def test_any_number_of_classes_is_separated(class_indices):
    labels = np.repeat(class_indices, 10)
    svm = fit_linear_svm(sample_features(labels, seed=1), labels, 5, PART_WEIGHTS)
    scores = svm.compute_scores(sample_features(labels, seed=2))
    assert scores.argmax(axis=1).tolist() == labels.tolist()


def test_a_missing_or_unused_part_scores_zero_and_the_other_parts_decide():
    labels = np.repeat(range(5), 10)
    svm = fit_linear_svm(sample_features(labels, seed=1), labels, 5, PART_WEIGHTS)
    features = sample_features(labels, seed=2)
    features[:, 2] = 0

    scores = svm.compute_scores(features)
    part_scores = svm.compute_part_scores(features, list(range(5)))

    assert not part_scores[:, [0, 2]].any()
    np.testing.assert_allclose(part_scores.sum(axis=1), scores, atol=1e-6)
    assert (scores.argmax(axis=1) == labels).mean() > 0.95
