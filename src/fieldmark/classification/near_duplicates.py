"""Near-duplicate detection: resized, cropped or mirrored copies, and the frames of a burst."""

from dataclasses import dataclass

import numpy as np

from fieldmark.utils.arrays import Array, l2_normalize

BLOCK_ROWS = 500  # descriptors compared with all others at a time


@dataclass(frozen=True)
class NearDuplicateConfig:
    # Resized, cropped, mirrored and brightened copies of birds and flowers lie within this cosine
    # distance, and few distinct photos do.
    max_threshold: float = 0.09
    # Where all photos are similar, the threshold is this fraction of the median distance to the
    # nearest photo of another class.
    interclass_fraction: float = 0.6
    min_threshold: float = 0.025  # covers rounding error


CONFIG = NearDuplicateConfig()


def compute_descriptors(features: Array) -> Array:
    """Flatten (photos, parts, embed_dim) features to one unit vector per photo."""
    return l2_normalize(features.reshape(len(features), -1).astype(np.float32))


def compute_duplicate_threshold(descriptors: Array, labels: Array) -> float:
    """Return the cosine distance below which two photos are near-duplicates."""
    sample = slice(None, None, len(descriptors) // BLOCK_ROWS + 1)
    cosines = np.where(labels[sample, None] != labels, descriptors[sample] @ descriptors.T, -np.inf)
    interclass_distance = 1 - np.median(cosines.max(axis=1)) if labels.min() < labels.max() else 0.0
    threshold = CONFIG.interclass_fraction * interclass_distance
    return float(np.clip(threshold, CONFIG.min_threshold, CONFIG.max_threshold))


def find_nearest_predecessors(descriptors: Array) -> tuple[Array, Array]:
    """Return each photo's nearest neighbor among lower indices, and the cosine distance to it.

    Thus n duplicates give n - 1 pairs, and not every combination of two.
    """
    photo_count = len(descriptors)
    neighbors, distances = np.zeros(photo_count, int), np.zeros(photo_count)
    for start in range(0, photo_count, BLOCK_ROWS):
        rows = np.arange(start, min(start + BLOCK_ROWS, photo_count))
        cosines = descriptors[rows] @ descriptors[: rows[-1] + 1].T
        cosines[rows[:, None] <= np.arange(rows[-1] + 1)] = -np.inf
        neighbors[rows], distances[rows] = cosines.argmax(axis=1), 1 - cosines.max(axis=1)
    return neighbors, distances
