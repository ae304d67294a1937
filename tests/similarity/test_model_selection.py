import numpy as np

from fieldmark.similarity.model_selection import split_grids
from fieldmark.similarity.objective import Grids


def test_a_later_test_set_is_a_subset_of_an_earlier_one():
    grids = Grids.from_answers([(index, [0, 1], [0], True) for index in range(500)])
    hashes = np.random.default_rng(0).random(500)
    earlier, later = (
        set(split_grids(grids, hashes, total_count).test.references)
        for total_count in (500, 60_000)
    )
    assert set() < later < earlier
