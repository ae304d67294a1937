from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_judgments import make_points

from fieldmark.similarity.choice_model import ChoiceModel, Response, order_picks_first
from fieldmark.similarity.objective import GridObjective, Grids


def compute_probability(utility, picked, lapse=0.0):
    model = ChoiceModel(np.array([len(picked)]), np.array([True]), np.array([len(utility)]))
    reordered = np.array(utility)[order_picks_first(picked, len(utility))]
    return np.exp(model.compute_log_likelihood(reordered[:, None], lapse))[0]


def compute_log_likelihoods(*answers):
    """Each tile's utility is its point index."""
    grids = Grids.from_answers(answers)
    utility = np.where(grids.tile_mask, grids.tiles, -np.inf)
    return grids.choice_model.compute_log_likelihood(utility, 0.05)


def sample_grids(points, response, count, rng):
    """Sample two ordered picks from each of `count` random grids, by the Gumbel-max trick."""
    squared_distances, answers = points.compute_squared_distances(points), []
    for _ in range(count):
        reference, *tiles = rng.choice(len(points), 7, replace=False)
        utility = response.compute_utility(squared_distances[reference, tiles], 0)
        utility *= rng.random() > response.lapse
        picked = list(np.argsort(-utility - rng.gumbel(size=6))[:2])
        answers.append((reference, tiles, picked, True))
    return Grids.from_answers(answers)


def test_similarity_without_a_tail_is_equation_1():
    assert Response(sigma=2, tail=0).compute_log_similarity(np.array(9.0)) == pytest.approx(-9 / 8)


def test_the_probability_of_one_pick_is_equation_4():
    phi = np.array([0.5, 0.2, 0.05])
    assert compute_probability(np.log(phi), [1]) == pytest.approx(0.2 / 0.75)


@given(st.lists(st.floats(-8, 8), min_size=3, max_size=5), st.integers(1, 3), st.floats(0, 1))
def test_the_probabilities_of_all_ordered_answers_sum_to_one(utility, pick_count, lapse):
    answers = permutations(range(len(utility)), pick_count)
    total = sum(compute_probability(utility, picked, lapse) for picked in answers)
    assert total == pytest.approx(1, abs=1e-5)


def test_the_lapse_rate_is_a_lower_bound_on_the_probability():
    assert compute_probability([0.0, -500.0, -500.0, -500.0], [3], 0.1) == pytest.approx(0.025)


def test_unordered_picks_are_permutation_invariant():
    first, second = compute_log_likelihoods(
        (0, [1, 2, 3, 4], [0, 2], False), (0, [1, 2, 3, 4], [2, 0], False)
    )
    assert first == pytest.approx(second)


def test_padding_does_not_change_the_likelihood_of_a_small_grid():
    small, large = (0, [1, 2], [1], True), (0, [1, 2, 3, 4], [3, 0, 1], True)
    expected = compute_log_likelihoods(small)[0]
    assert compute_log_likelihoods(small, large)[0] == pytest.approx(expected)


def test_a_planted_response_is_recovered():
    rng = np.random.default_rng(0)
    points = make_points(rng.normal(size=(60, 2)))
    expected = Response(sigma=0.4, theta=0.003, tail=0.01, lapse=0.2)
    grids = sample_grids(points, expected, 6000, rng)
    fitted = GridObjective(grids, points.class_indices).predict(points).fit_response()
    assert fitted.sigma == pytest.approx(expected.sigma, rel=0.15)
    assert fitted.lapse == pytest.approx(expected.lapse, abs=0.04)
    assert np.log(fitted.theta) == pytest.approx(np.log(expected.theta), abs=1)
