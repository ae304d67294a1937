import pytest

from fieldmark.similarity.judgments import Judgment, compute_study

GRID = list("ihgfedcba")


def make_judgment(pick, person, region=None, shown=GRID, **fields):
    return Judgment(
        reference="r", shown=shown, picked=[shown[pick]], person=person, region=region, **fields
    )


def test_agreement_time_and_co_occurrence_of_a_repeated_grid():
    whole = [make_judgment(pick, person, seconds=10) for person, pick in enumerate([0, 0, 0, 4])]
    head = [
        make_judgment(pick, person, "head", seconds=4) for person, pick in enumerate([0, 0, 8, 8])
    ]
    study = compute_study(whole + head)
    assert (study.whole.agreement, study.by_region.agreement) == (0.75, 0.5)
    assert (study.whole.seconds, study.by_region.seconds) == (10, 4)
    assert study.same_pick == pytest.approx(0.75 * 0.5)
    assert study.co_occurrence[4] == [0.5, 0, 0, 0, 0, 0, 0, 0, 0.5]
    assert study.co_occurrence[1] is None
    assert study.whole.compute_agreement_histogram()[7] == 1


def test_repeated_answers_of_one_person_give_no_agreement():
    assert compute_study([make_judgment(0, "Ann")] * 5).whole.agreement is None


def test_position_bias_ignores_grids_that_were_sorted_afterwards():
    assert compute_study([make_judgment(6, None)] * 50).whole.places[6] == 1
    assert compute_study([make_judgment(6, None, shown=sorted(GRID))] * 50).whole.places is None


def test_unsupported_statistics_are_shown_as_no_data():
    rows = {row[0]: row[1:] for row in compute_study([make_judgment(0, None)]).to_table()}
    for title in ("Maximum agreement", "Seconds", "Most picked position", "Same pick both ways"):
        assert rows[title] == ["no data", "no data"]


def test_times_come_only_from_grids_that_were_answered_in_both_conditions():
    paired = [make_judgment(0, "Ann", seconds=10), make_judgment(0, "Bo", seconds=12)]
    paired.append(Judgment(reference="r", shown=GRID, picked=[], region="head", seconds=4))
    unpaired = [
        make_judgment(0, "Ann", shown=list("zyxwvutsq"), seconds=100),
        make_judgment(0, "Ann", "head", shown=GRID[1:] + GRID[:1], seconds=200),
    ]
    study = compute_study(paired + unpaired)
    assert (study.whole.seconds, study.whole.timed_answer_count) == (11, 2)
    assert study.whole.seconds_deviation == pytest.approx(2**0.5)
    assert (study.by_region.seconds, study.by_region.timed_answer_count) == (4, 1)
    assert compute_study(unpaired).whole.seconds is None
