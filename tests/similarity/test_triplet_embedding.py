import numpy as np
import pytest

from fieldmark.similarity.triplet_embedding import embed_triplets


def is_satisfied(positions, triplets):
    anchor, near, far = positions[triplets.T]
    return ((anchor - near) ** 2).sum(axis=1) < ((anchor - far) ** 2).sum(axis=1)


@pytest.mark.parametrize("heavy_tailed", [False, True])
def test_a_planted_embedding_is_recovered_from_triplets(heavy_tailed):
    rng = np.random.default_rng(0)
    ground_truth, triplets = rng.normal(size=(30, 2)), rng.integers(30, size=(6000, 3))
    triplets = triplets[is_satisfied(ground_truth, triplets)]
    positions = embed_triplets(triplets[500:], 30, rng, heavy_tailed=heavy_tailed)
    assert positions.shape == (30, 10)
    assert is_satisfied(positions, triplets[:500]).mean() > 0.93
