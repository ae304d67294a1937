import numpy as np
from synthetic_features import (
    CLASS_COUNT,
    UNKNOWN_CLASS,
    fit_classifier,
    sample_features,
    score_out_of_fold,
)

from fieldmark.classification.cross_validation import assign_folds, cross_validate_mahalanobis
from fieldmark.classification.open_set import fit_domain_gate, fit_novelty_scorer


def test_novelty_is_low_for_most_known_photos_and_high_for_an_unknown_class():
    features, labels = sample_features(30, 1.5, seed=1)
    classifier, out_of_fold = fit_classifier(features, labels), score_out_of_fold(features, labels)
    mahalanobis_scorer, out_of_fold_mahalanobis = cross_validate_mahalanobis(
        features, labels, CLASS_COUNT, assign_folds(features, labels), out_of_fold
    )
    novelty_scorer = fit_novelty_scorer(out_of_fold.scores, out_of_fold_mahalanobis)

    def compute_novelties(queries):
        scores = classifier.compute_scores(queries)
        predictions = scores.argmax(axis=1)
        mahalanobis = map(mahalanobis_scorer.score_features, queries, predictions, strict=True)
        return novelty_scorer.compute_novelty(scores, np.array(list(mahalanobis)))

    known, _ = sample_features(50, 1.5, seed=2)
    unknown, _ = sample_features(50, 1.5, seed=3, class_indices=[UNKNOWN_CLASS])
    assert 0.92 < np.mean(compute_novelties(known) <= 0.5) < 0.995
    assert compute_novelties(unknown).min() > 0.5


def compute_acceptance_rate(gate, region_features):
    return np.mean([gate.is_in_domain(features) for features in region_features])


def test_the_domain_gate_accepts_new_in_domain_subjects_and_rejects_most_others():
    rng = np.random.default_rng(0)
    domain_mean = 2 * rng.normal(size=64)
    gate = fit_domain_gate(rng.normal(domain_mean, size=(50, 1, 64)))
    assert compute_acceptance_rate(gate, rng.normal(domain_mean, size=(1000, 1, 64))) == 1
    assert compute_acceptance_rate(gate, rng.normal(size=(1000, 1, 64))) < 0.05


def test_the_domain_gate_of_unrelated_subjects_accepts_nearly_everything():
    rng = np.random.default_rng(0)
    gate = fit_domain_gate(rng.normal(size=(50, 1, 64)))
    assert compute_acceptance_rate(gate, rng.normal(size=(1000, 1, 64))) > 0.98


def test_subjects_without_regions_are_outside_the_domain_and_do_not_widen_it():
    rng = np.random.default_rng(0)
    features = rng.normal(2 * rng.normal(size=64), size=(50, 1, 64))
    gate = fit_domain_gate(np.concatenate([features, np.zeros((5, 1, 64))]))
    assert gate.threshold == fit_domain_gate(features).threshold
    assert not fit_domain_gate(rng.normal(size=(50, 1, 64))).is_in_domain(np.zeros((1, 64)))
