from dataclasses import replace

import numpy as np
import pytest

from fieldmark.similarity.objective import GridObjective, Grids
from fieldmark.similarity.space import EmbeddedPoints


@pytest.mark.parametrize("point_count", [8, 300], ids=["dense", "sparse"])
@pytest.mark.parametrize("field", ["positions", "depths", "bias"])
def test_the_gradient_matches_finite_differences(point_count, field):
    rng = np.random.default_rng(0)
    positions, class_indices = rng.normal(size=(point_count, 3)), np.arange(point_count) % 3
    points = EmbeddedPoints(positions, class_indices, *rng.normal(size=(2, point_count)))
    shapes = [(2, 1, True), (6, 3, True), (5, 2, False), (3, 3, True)] * 3
    answers = [
        (0, rng.choice(point_count, tile_count, replace=False), list(range(pick_count)), ordered)
        for tile_count, pick_count, ordered in shapes
    ]
    objective = GridObjective(Grids.from_answers(answers), class_indices)
    value = getattr(points, field)
    step = 1e-5 * rng.normal(size=value.shape)
    upper, lower = (
        objective.compute_loss_and_gradient(replace(points, **{field: value + sign * step}))[0]
        for sign in (1, -1)
    )
    gradient = getattr(objective.compute_loss_and_gradient(points)[1], field)
    assert (upper - lower) / 2 == pytest.approx((gradient * step).sum(), rel=1e-3)


def test_each_pick_makes_a_triplet_with_each_unpicked_tile():
    grids = Grids.from_answers([(9, [1, 2, 3, 4], [2, 0], True), (8, [5, 6], [1], True)])
    expected = [(8, 6, 5), (9, 1, 2), (9, 1, 4), (9, 3, 2), (9, 3, 4)]
    assert sorted(map(tuple, grids.to_triplets().tolist())) == expected


def test_pooling_drops_grids_with_a_photo_of_no_class():
    grids = Grids.from_answers([(0, [1, 2], [0], True), (0, [1, 2, 3], [0], True)])
    pooled = grids.map_points(np.array([5, 5, 6, -1]))
    assert pooled.to_triplets().tolist() == [[5, 5, 6]]
