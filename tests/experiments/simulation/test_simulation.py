import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import fieldmark
from fieldmark.experiments.simulation.interviews import (
    InterviewOutcome,
    degrade_classifier,
    run_ranked_list,
    summarize_outcomes,
)
from fieldmark.experiments.simulation.users import IndependentUser, UserConfig
from fieldmark.interview.strategies import Display


def test_the_weak_classifier_has_the_target_accuracy_and_is_calibrated():
    rng = np.random.default_rng(0)
    class_indices = rng.integers(50, size=3000)
    probabilities = softmax(
        4 * (rng.normal(size=(3000, 50)) + 4 * np.eye(50)[class_indices]), axis=1
    )
    degraded = degrade_classifier(probabilities, class_indices, 0.189, 0)
    is_correct = degraded.argmax(axis=1) == class_indices
    assert is_correct.mean() == pytest.approx(0.189, abs=0.002)
    log_likelihoods = [
        log_softmax(inverse_temperature * np.log(degraded), axis=1)[
            np.arange(3000), class_indices
        ].mean()
        for inverse_temperature in (0.9, 1, 1.1)
    ]
    assert np.argmax(log_likelihoods) == 1


def test_metrics_match_a_worked_example():
    early = InterviewOutcome([True] + [False] * 10, 4, 0.9, [])
    late = InterviewOutcome([False] * 3 + [True] * 8, 6, 0.9, [])
    never = InterviewOutcome([False] * 61, 20, 0.9, [])
    row = summarize_outcomes([early, late, never], "photo", "headline", "", "paper")
    assert (row.mean_questions, row.median_questions, row.stop_questions) == (21, 3, 10)
    assert row.accuracy == pytest.approx({0: 1 / 3, 1: 0, 3: 1 / 3, 5: 1 / 3, 10: 1 / 3})
    assert (row.stop_accuracy, row.solved[-1]) == pytest.approx((1 / 3, 2 / 3))


def test_the_ranked_list_takes_one_question_for_each_better_candidate():
    assert (
        run_ranked_list(np.array([0.2, 0.5, 0.3]), 0, np.random.default_rng(0)).question_count == 2
    )


def test_the_independent_user_compares_what_the_tiles_cover():
    # Keypoint 0 shows attribute 0 and keypoint 1 shows attribute 1. Subject 2 is the reference.
    user = IndependentUser(
        attributes=np.array([[0, 1], [1, 0], [0, 0]], np.float32),
        is_visible=np.ones((3, 2), bool),
        is_in_tile=np.array([[[1, 1]] * 2, [[1, 0]] * 2, [[0, 1]] * 2, [[0, 0]] * 2], bool),
        keypoint_attributes=np.eye(2, dtype=bool),
        config=UserConfig(noise=0.01),
    )

    def get_picks(user, metric_index):
        return user.answer(2, Display(metric_index, np.arange(2)), np.random.default_rng(0))

    assert [get_picks(user, metric_index) for metric_index in (1, 2, 3)] == [[0, 1], [1, 0], []]
    assert get_picks(replace(user, is_visible=np.array([[True, False]] * 3)), 2) == []


def test_without_attributes_only_the_papers_user_answers(finch_guide, finches, tmp_path):
    simulation = fieldmark.simulate(finch_guide, finches, starts=["no-photo"], photos=6, compare=1)
    assert {row.user for row in simulation.rows} == {"paper", None}
    assert "only the paper's simulated user" in simulation.notes[0]
    fieldmark.write_simulation(finch_guide, simulation, report_path := tmp_path / "report.html")
    assert f"<td>{simulation.rows[0].mean_questions:.2f}</td>" in report_path.read_text()
    assert simulation.rows[0].solved[-1] > simulation.rows[0].accuracy[0] + 0.4
    with pytest.raises(fieldmark.FieldmarkError, match="no independent user"):
        fieldmark.simulate(finch_guide, finches, photos=1, teach=100)


@pytest.mark.parametrize(("name", "count"), [("photos", -1), ("compare", -1), ("picks", 0)])
def test_a_count_below_its_minimum_is_rejected(keypoint_guide, marked_kinds, name, count):
    with pytest.raises(fieldmark.FieldmarkError, match=f"`{name}` must be at least"):
        fieldmark.simulate(keypoint_guide, marked_kinds, **{name: count})


@pytest.mark.slow
def test_fitting_to_simulated_judgments_shortens_interviews_about_real_birds(
    bird_guide, ten_species
):
    before = fieldmark.simulate(bird_guide, ten_species, starts=["no-photo"], compare=0)
    after = fieldmark.simulate(
        bird_guide, ten_species, starts=["no-photo"], compare=5, teach=10_000
    )
    assert [row.user for row in after.rows[:4]] == ["independent", None, "independent", "paper"]
    assert after.rows[0].stop_questions < before.rows[0].stop_questions
    assert after.rows[0].stop_accuracy > 0.93
    assert after.rows[0].mean_questions < after.rows[1].mean_questions / 2
    assert len(bird_guide.judgments) == 0


def test_the_independent_user_trains_and_answers_on_a_collection_with_attributes(
    keypoint_guide, marked_kinds, tmp_path
):
    root = shutil.copytree(marked_kinds, tmp_path / "collection")
    (root / "attributes").mkdir()
    (root / "attributes.txt").write_text(
        "1 has_breast_color::yellow\n2 has_crown_color::red\n3 has_breast_pattern::spotted\n"
    )
    frequencies_path = root / "attributes" / "class_attribute_labels_continuous.txt"
    frequencies_path.write_text("100 0 0\n0 100 0\n0 0 100\n")
    simulation = fieldmark.simulate(keypoint_guide, root, starts=["no-photo"], compare=0, teach=300)
    headline = simulation.rows[0]
    assert (headline.user, simulation.taught_with) == ("independent", 300)
    assert headline.stop_accuracy > 0.8 > headline.accuracy[0]
    assert len(keypoint_guide.judgments) == 0
