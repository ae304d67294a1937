from dataclasses import replace

import numpy as np
import pytest
from synthetic_judgments import make_interview_state, make_points

from fieldmark.experiments.simulation.interviews import InterviewCase, run_interview
from fieldmark.experiments.simulation.users import PaperUser
from fieldmark.interview.session import Answer
from fieldmark.interview.strategies import cluster_by_weight, compute_information_gain

EACH_STRATEGY = pytest.mark.parametrize("strategy", ["information", "paper"])
CLASS_INDICES = np.repeat(np.arange(30), 12)


def sample_positions(seed, scale=2.0):
    """Return a 4-dimensional position for each photo, tightly clustered by class."""
    rng = np.random.default_rng(seed)
    centers = rng.normal(0, scale, (30, 4))[CLASS_INDICES]
    return centers + rng.normal(0, 0.05, centers.shape)


def answer_next(state, picked):
    return state.apply_answer(Answer(state.next_display, picked))


def test_clusters_are_compact_and_have_equal_weight():
    points = make_points([[0], [10], [20], [1], [11], [21]])
    clusters = cluster_by_weight(points, np.array([3, 2, 2, 1, 2, 2.0]), 3)
    assert [sorted(cluster) for cluster in clusters] == [[0, 3], [1, 4], [2, 5]]


def test_two_dominant_classes_get_several_tiles_each_in_the_region_that_separates_them():
    uninformative, informative = sample_positions(0, 0.4), sample_positions(1, 0.4)
    uninformative[CLASS_INDICES == 1] = uninformative[CLASS_INDICES == 0]
    prior = np.where(np.arange(30) < 2, 1, 1e-4)
    state = make_interview_state(CLASS_INDICES, uninformative, informative, prior=prior)
    assert state.next_display.metric_index == 1
    assert np.bincount(CLASS_INDICES[state.next_display.photo_indices])[:2].min() >= 2


@EACH_STRATEGY
def test_tiles_come_from_photos_that_show_the_region(strategy):
    presence = np.array([np.arange(len(CLASS_INDICES)) % 3 == 0], float)
    state = make_interview_state(
        CLASS_INDICES, sample_positions(0), presence=presence, strategy=strategy
    )
    assert len(state.next_display.photo_indices) > 4
    assert presence[0, state.next_display.photo_indices].all()


@EACH_STRATEGY
def test_an_invisible_region_is_never_selected(strategy):
    state = make_interview_state(
        CLASS_INDICES, sample_positions(0, 0.2), sample_positions(1), strategy=strategy
    )
    state = replace(state, visibility=np.array([1.0, 0.0]))
    for _ in range(6):
        assert state.next_display.metric_index == 0
        state = answer_next(state, [])


def test_a_skip_switches_the_region_and_four_skips_end_the_interview():
    state = make_interview_state(CLASS_INDICES, sample_positions(0, 0.5), sample_positions(1))
    assert state.next_display.metric_index == 1
    assert answer_next(state, []).next_display.metric_index == 0
    for _ in range(4):
        assert not state.is_done
        state = answer_next(state, [])
    assert state.is_done


@EACH_STRATEGY
@pytest.mark.parametrize("photo_count", [6, 10, 40])
def test_no_grid_is_repeated(strategy, photo_count):
    class_indices = np.arange(photo_count) % 2
    state = make_interview_state(class_indices, class_indices[:, None], strategy=strategy)
    for _ in range(25):
        state = answer_next(state, [0])
    grids = [answer.display.photo_indices for answer in state.answers]
    assert len(set(map(frozenset, grids))) == 25
    assert all(len(grid) == len(set(grid)) > 1 for grid in grids)


def test_indistinguishable_classes_end_the_interview():
    assert make_interview_state(CLASS_INDICES, np.zeros((len(CLASS_INDICES), 2))).is_done
    assert not make_interview_state(CLASS_INDICES, sample_positions(0)).is_done


def test_the_default_strategy_gains_more_information_than_the_papers():
    prior = np.random.default_rng(0).dirichlet(np.full(30, 0.1))
    positions, gains = (sample_positions(0, 0.5), sample_positions(1, 1)), {}
    for strategy in ("information", "paper"):
        state = make_interview_state(CLASS_INDICES, *positions, prior=prior, strategy=strategy)
        gains[strategy] = compute_information_gain(
            state.index, state.posterior, state.next_display, np.random.default_rng(0)
        )
    assert gains["information"] > gains["paper"]


@EACH_STRATEGY
def test_a_user_who_follows_the_model_reaches_the_true_class(strategy):
    state = make_interview_state(
        CLASS_INDICES, sample_positions(0), sample_positions(1), strategy=strategy
    )
    user = PaperUser(state.index, np.arange(30))
    runs = [run_interview(InterviewCase(index, index, state), user) for index in range(10)]
    assert np.mean([run.correct_by_step[run.stop_step] for run in runs]) >= 0.9
    assert np.mean([run.question_count for run in runs]) < 5
