"""Features with planted class means, for the tests of `fieldmark.classification`."""

import numpy as np

from fieldmark.classification.cross_validation import assign_folds, cross_validate
from fieldmark.classification.kernel_ridge import fit_kernel_ridge
from fieldmark.utils.arrays import l2_normalize

CLASS_COUNT, PART_COUNT, EMBED_DIM = 12, 3, 128
UNKNOWN_CLASS = CLASS_COUNT
CLASS_MEANS = np.random.default_rng(0).normal(size=(CLASS_COUNT + 1, PART_COUNT, EMBED_DIM))
PART_WEIGHTS = np.ones(PART_COUNT)


def sample_features(photos_per_class, noise_std, seed, class_indices=range(CLASS_COUNT)):
    labels = np.repeat(class_indices, photos_per_class)
    noise = np.random.default_rng(seed).normal(0, noise_std, (len(labels), PART_COUNT, EMBED_DIM))
    return l2_normalize(CLASS_MEANS[labels] + noise).astype(np.float32), labels


def fit_classifier(features, labels, **options):
    return fit_kernel_ridge(features, labels, CLASS_COUNT, PART_WEIGHTS, **options)


def score_out_of_fold(features, labels):
    folds = assign_folds(features, labels)
    return cross_validate(features, labels, CLASS_COUNT, PART_WEIGHTS, folds)
