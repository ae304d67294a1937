import numpy as np
import pytest
from synthetic_features import CLASS_COUNT, fit_classifier, sample_features


def compute_accuracy(classifier, features, labels):
    return (classifier.compute_scores(features).argmax(axis=1) == labels).mean()


@pytest.fixture(scope="module")
def classifier():
    return fit_classifier(*sample_features(30, 1.5, seed=1))


def test_a_score_is_the_sum_of_its_part_scores(classifier):
    features, _ = sample_features(1, 1.5, seed=2)
    scores = classifier.compute_scores(features)
    part_scores = classifier.compute_part_scores(features, [3, 7])
    np.testing.assert_allclose(part_scores.sum(axis=1), scores[:, [3, 7]], atol=1e-4)
    np.testing.assert_allclose(classifier.compute_scores(features[:1]), scores[:1], atol=1e-4)


def test_a_missing_part_scores_zero_and_the_other_parts_take_its_weight(classifier):
    features, labels = sample_features(20, 1.5, seed=2)
    expected_top_score = classifier.compute_scores(features).max(axis=1).mean()
    features[:, 2] = 0
    assert not classifier.compute_part_scores(features, [0, 1])[:, 2].any()
    assert compute_accuracy(classifier, features, labels) > 0.98
    top_score = classifier.compute_scores(features).max(axis=1).mean()
    assert top_score == pytest.approx(expected_top_score, rel=0.1)


def test_photos_are_clustered_above_max_exemplars():
    classifier = fit_classifier(*sample_features(30, 1.5, seed=1), max_exemplars=60)
    assert len(classifier.exemplars) <= 60
    assert compute_accuracy(classifier, *sample_features(20, 1.5, seed=2)) > 0.98


def test_one_photo_per_class_is_enough():
    classifier = fit_classifier(*sample_features(1, 0.7, seed=1))
    assert compute_accuracy(classifier, *sample_features(20, 0.7, seed=2)) > 0.98


def test_rare_classes_keep_their_recall_under_class_imbalance():
    classifier = fit_classifier(*sample_features([1, 2, 3] + [60] * 9, 1.5, seed=1))
    rare = sample_features(30, 1.5, seed=2, class_indices=range(3))
    common = sample_features(30, 1.5, seed=2, class_indices=range(3, CLASS_COUNT))
    assert compute_accuracy(classifier, *rare) > 0.85
    assert compute_accuracy(classifier, *common) > 0.98
