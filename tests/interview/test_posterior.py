import numpy as np
import pytest
from synthetic_judgments import make_interview_state

from fieldmark.interview.session import Answer
from fieldmark.interview.strategies import Display


def test_an_answer_updates_the_weights_by_equation_4():
    state = make_interview_state(np.arange(3), [[0], [1], [3]], prior=[0.5, 0.3, 0.2])
    response = state.index.metrics[0].response
    phi = np.exp(response.compute_log_similarity(np.array([[0, 1, 9], [9, 4, 0]])))
    expected = [0.5, 0.3, 0.2] * (0.95 * phi[1] / phi.sum(axis=0) + 0.05 / 2)
    posterior = state.apply_answer(Answer(Display(0, np.array([0, 2])), [1])).posterior
    assert posterior.class_probabilities == pytest.approx(expected / expected.sum(), rel=1e-4)


def test_a_bimodal_class_is_not_reduced_to_its_mean():
    # Class 0 has two distant modes, and class 1 lies at their mean.
    state = make_interview_state(np.array([0, 0, 1, 1]), [[-6], [6], [0], [0]])
    for _ in range(3):
        state = state.apply_answer(Answer(Display(0, np.arange(3)), [1]))
    assert state.posterior.class_probabilities[0] > 0.95


def test_a_skip_leaves_the_posterior_unchanged():
    state = make_interview_state(np.arange(3), [[0], [1], [3]])
    assert state.apply_answer(Answer(Display(0, np.arange(3)), [])).posterior is state.posterior


def test_answers_about_the_same_classes_count_less_than_independent_ones():
    state = make_interview_state(np.array([0, 1]), [[0], [1]])
    log_odds = []
    for _ in range(8):
        state = state.apply_answer(Answer(Display(0, np.arange(2)), [0]))
        first, second = state.posterior.class_probabilities
        log_odds.append(np.log(first / second))
    assert log_odds == sorted(log_odds)
    assert log_odds[-1] < 4 * log_odds[0]


def test_the_class_prior_is_independent_of_the_photo_count():
    state = make_interview_state(np.array([0, 0, 0, 1]), np.zeros((4, 1)))
    assert state.posterior.class_probabilities == pytest.approx([0.5, 0.5])
