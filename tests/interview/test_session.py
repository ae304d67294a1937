import json

import pytest

import fieldmark
from fieldmark import FieldmarkError


def pick_tiles_of_class(interview, label):
    tiles = interview.question().tiles
    interview.answer([index for index, tile in enumerate(tiles) if tile.label == label][:3])


def get_probabilities(interview):
    return {candidate.label: candidate.probability for candidate in interview.candidates()}


def test_the_classifier_is_the_prior_and_a_confident_one_needs_no_question(
    finch_guide, finch_photo
):
    interview = finch_guide.interview(finch_photo)
    expected = finch_guide.identify(finch_photo).subjects[0].candidates
    assert get_probabilities(interview) == pytest.approx(
        {candidate.label: candidate.probability for candidate in expected}, abs=1e-3
    )
    assert interview.done
    assert len(interview.question().tiles) == 9


@pytest.mark.parametrize("strategy", ["information", "paper"])
def test_answers_alone_identify_each_class(finch_guide, strategy):
    for label in finch_guide.info.classes:
        interview = finch_guide.interview(None, strategy=strategy)
        assert not interview.done
        while not interview.done:
            pick_tiles_of_class(interview, label)
        assert interview.candidates()[0].label == label


def test_an_explicit_prior_overrides_the_classifier(finch_guide, finch_photo):
    interview = finch_guide.interview(finch_photo, prior={"Spotted finch": 3, "golden finch": 1})
    expected = {"Spotted finch": 0.75, "Golden finch": 0.25, "Red-capped finch": 0}
    assert get_probabilities(interview) == pytest.approx(expected)


@pytest.mark.parametrize(
    "prior", [{}, {"Golden finch": -1}, {"Golden finch": float("nan")}, {"Goldn finch": 1}]
)
def test_an_invalid_prior_is_rejected(finch_guide, prior):
    with pytest.raises(FieldmarkError, match=r"weight|did you mean 'Golden finch'"):
        finch_guide.interview(None, prior=prior)


@pytest.mark.parametrize("picked", [[9], [-1], [2, 2]])
def test_an_invalid_answer_leaves_the_state_unchanged(finch_guide, picked):
    interview = finch_guide.interview(None)
    with pytest.raises(ValueError, match="distinct"):
        interview.answer(picked)
    assert interview.asked == 0


def test_undo_restores_the_question_and_the_candidates(finch_guide):
    interview = finch_guide.interview(None)
    expected = interview.question(), get_probabilities(interview)
    interview.answer([0])
    interview.rule_out("Golden finch")
    assert interview.candidates()[-1] == fieldmark.Candidate(label="Golden finch", probability=0)
    interview.undo()
    interview.undo()
    assert (interview.question(), get_probabilities(interview)) == expected
    with pytest.raises(FieldmarkError, match="nothing to undo"):
        interview.undo()


def test_the_last_class_cannot_be_ruled_out(finch_guide):
    interview = finch_guide.interview(None, prior={"golden finch": 1, "spotted finch": 1})
    interview.rule_out("golden")
    with pytest.raises(FieldmarkError, match="'Spotted finch', the last class"):
        interview.rule_out("spotted")
    assert interview.ruled_out == ["Golden finch"]


def test_a_saved_interview_resumes_after_a_region_is_renamed(own_guide, finch_photo):
    interview = own_guide.interview(finch_photo, prior=dict.fromkeys(own_guide.info.classes, 1))
    interview.answer([3, 1])
    interview.answer([])
    interview.rule_out("spotted")
    renamed = own_guide.edit_regions(rename={own_guide.info.regions[0]: "cap"})
    resumed = renamed.resume(interview.save())
    for _ in range(3):
        assert get_probabilities(resumed) == get_probabilities(interview)
        assert resumed.question().tiles == interview.question().tiles
        resumed.undo()
        interview.undo()


@pytest.mark.parametrize("change", [{"tiles": ["0" * 20]}, {"picked": [0, 0]}, {"picked": "x"}])
def test_an_invalid_saved_interview_is_rejected(finch_guide, change):
    interview = finch_guide.interview(None)
    interview.answer([0])
    saved = json.loads(interview.save())
    saved["steps"][0] |= change
    with pytest.raises(FieldmarkError, match="interview"):
        finch_guide.resume(json.dumps(saved))
