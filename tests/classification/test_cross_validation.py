import numpy as np
from synthetic_features import CLASS_COUNT, PART_WEIGHTS, sample_features, score_out_of_fold

from fieldmark.classification.cross_validation import (
    assign_folds,
    cross_validate,
    select_most_discriminative_part,
)
from fieldmark.utils.arrays import l2_normalize


def test_near_duplicates_do_not_inflate_out_of_fold_accuracy():
    features, labels = (array.repeat(4, axis=0) for array in sample_features(8, 8, seed=1))
    noise = np.random.default_rng(0).normal(0, 0.01, features.shape)
    features = l2_normalize(features + noise).astype(np.float32)

    leaky_folds = np.arange(len(features)) % 4
    leaky = cross_validate(features, labels, CLASS_COUNT, PART_WEIGHTS, leaky_folds)

    assert leaky.is_correct.mean() > 0.95
    assert score_out_of_fold(features, labels).is_correct.mean() < 0.5


def test_the_most_discriminative_part_is_the_least_noisy():
    features, labels = sample_features(10, 6, seed=1)
    features[:, 1] = sample_features(10, 2, seed=2)[0][:, 1]
    assert select_most_discriminative_part(features, labels, assign_folds(features, labels)) == 1
