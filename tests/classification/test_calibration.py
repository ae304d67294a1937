import numpy as np
import pytest
from synthetic_features import fit_classifier, sample_features, score_out_of_fold

from fieldmark.classification.calibration import Calibration, fit_calibration
from fieldmark.evaluation.metrics import compute_calibration_error, compute_reliability_bins


def test_probabilities_are_calibrated_on_new_photos():
    training_set = sample_features(60, 5, seed=1)
    out_of_fold = score_out_of_fold(*training_set)
    calibration = fit_calibration(out_of_fold.scores, out_of_fold.labels)
    features, labels = sample_features(200, 5, seed=2)

    scores = fit_classifier(*training_set).compute_scores(features)
    probabilities = np.exp(calibration.compute_log_probabilities(scores))

    is_correct = probabilities.argmax(axis=1) == labels
    assert 0.6 < is_correct.mean() < 0.95
    assert out_of_fold.is_correct.mean() == pytest.approx(is_correct.mean(), abs=0.07)
    bins = compute_reliability_bins(probabilities.max(axis=1), is_correct)
    assert compute_calibration_error(bins) < 0.06


def test_a_few_correct_predictions_do_not_give_certainty():
    labels = np.array([0, 1, 0, 1])
    scores = np.eye(2)[labels]
    assert np.exp(fit_calibration(scores, labels).compute_log_probabilities(scores)).max() < 0.97


def test_one_photo_per_class_gives_the_default_calibration():
    out_of_fold = score_out_of_fold(*sample_features(1, 0.7, seed=1))
    assert fit_calibration(out_of_fold.scores, out_of_fold.labels) == Calibration()
