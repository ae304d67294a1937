from types import SimpleNamespace

import numpy as np
import pytest
from drawn import THREE_SPECIES

from fieldmark import FieldmarkError
from fieldmark.classification.priors import Checklist
from fieldmark.inference.checklists import load_checklist
from fieldmark.inference.identifier import InstancePrediction
from fieldmark.inference.reporting import ResultBuilder

GOLDEN, RED, SPOTTED = THREE_SPECIES


def to_probabilities(candidates):
    return {candidate.label: candidate.probability for candidate in candidates}


def report_subject(guide, probabilities, checklist, top=5):
    """Report a subject with these probabilities for GOLDEN, RED and SPOTTED."""
    class_prediction = SimpleNamespace(
        log_probabilities=np.log(probabilities), is_known=True, novelty=0.1
    )
    prediction = InstancePrediction(np.array([0.0, 0, 9, 9]), class_prediction)
    return ResultBuilder(guide.manifest, top, checklist=checklist).build_subject(prediction)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ([0, 0.5, 0.5], [1, 10, 10]),
        ([0, 0.75, 0.25], [1, 15, 5]),
        ([0, 0.999, 0.001], [1, 19.98, 1]),
        ([0.001, 0.998, 0.001], [1, 998, 1]),
    ],
    ids=["equal", "weighted", "never below unlisted", "all listed"],
)
def test_an_unlisted_class_has_a_tenth_of_the_mean_listed_prior(weights, expected):
    prior = Checklist(("a", "b", "c"), np.array(weights)).prior
    np.testing.assert_allclose(prior, np.divide(expected, sum(expected)))


def test_a_changed_answer_stays_uncertain_and_is_reported(finch_guide):
    subject = report_subject(finch_guide, [0.8, 0.19, 0.01], finch_guide.checklist(only=[RED]))
    expected = {RED: 190 / 271, GOLDEN: 80 / 271, SPOTTED: 1 / 271}
    assert to_probabilities(subject.candidates) == pytest.approx(expected)
    assert (subject.candidates[0].label, subject.off_list) == (RED, False)
    assert to_probabilities([subject.without_checklist]) == pytest.approx({GOLDEN: 0.8})


@pytest.mark.parametrize(("odds", "first", "off_list"), [(9.9, RED, False), (10.1, GOLDEN, True)])
def test_off_list_means_that_an_unlisted_class_is_first(finch_guide, odds, first, off_list):
    probabilities = np.array([odds, 1, 0.01]) / (odds + 1.01)
    subject = report_subject(finch_guide, probabilities, finch_guide.checklist(only=[RED]))
    assert (subject.candidates[0].label, subject.off_list) == (first, off_list)
    assert subject.candidates[0].probability == pytest.approx(0.5, abs=0.005)
    assert (subject.without_checklist is None) == off_list


def test_an_unchanged_answer_has_no_checklist_fields(finch_guide):
    for checklist in (None, finch_guide.checklist(only=[GOLDEN])):
        fields = report_subject(finch_guide, [0.8, 0.19, 0.01], checklist).model_dump()
        assert not {"off_list", "without_checklist"} & set(fields)


def test_top_none_reports_every_class(finch_guide):
    subject = report_subject(finch_guide, [0.1, 0.2, 0.7], None, top=None)
    assert list(to_probabilities(subject.candidates)) == [SPOTTED, RED, GOLDEN]


@pytest.mark.parametrize("only", [[GOLDEN], [RED, SPOTTED]])
def test_an_interview_starts_from_the_identified_probabilities(finch_guide, finch_photo, only):
    checklist = finch_guide.checklist(only=only)
    (subject,) = finch_guide.identify(finch_photo, checklist=checklist).subjects
    interview = finch_guide.interview(finch_photo, checklist=checklist)
    assert to_probabilities(interview.candidates()) == pytest.approx(
        to_probabilities(subject.candidates), rel=1e-4
    )


def test_a_subject_that_is_clearly_not_listed_is_flagged_and_keeps_its_name(
    finch_guide, finch_photo
):
    checklist = finch_guide.checklist(only=[RED, SPOTTED])
    (subject,) = finch_guide.identify(finch_photo, checklist=checklist).subjects
    assert subject.off_list
    assert subject.candidates[0].label == GOLDEN
    assert finch_guide.interview(finch_photo, checklist=checklist).off_list


def test_weights_from_a_file_multiply_the_odds(finch_guide, finch_photo, tmp_path):
    (tmp_path / "may.csv").write_text(f"species,count\n{GOLDEN},1\n{RED},30\n{SPOTTED},1\n")
    checklist = finch_guide.checklist(prior=tmp_path / "may.csv")
    unweighted, weighted = (
        to_probabilities(finch_guide.identify(finch_photo, checklist=option).subjects[0].candidates)
        for option in (None, checklist)
    )
    interviewed = to_probabilities(
        finch_guide.interview(finch_photo, checklist=checklist).candidates()
    )
    for probabilities in (weighted, interviewed):
        assert probabilities[RED] / probabilities[GOLDEN] == pytest.approx(
            30 * unweighted[RED] / unweighted[GOLDEN], rel=0.01
        )


def test_an_interview_starts_on_the_list_but_can_leave_it(finch_guide):
    interview = finch_guide.interview(checklist=finch_guide.checklist(only=[RED, SPOTTED]))
    assert to_probabilities(interview.candidates())[GOLDEN] == pytest.approx(1 / 21)
    assert not interview.off_list
    interview.rule_out(RED)
    interview.rule_out(SPOTTED)
    assert finch_guide.resume(interview.save()).off_list


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"only": ["Goldn finch"]}, "matches no class.*did you mean 'Golden finch'"),
        ({"only": ["finch"]}, "1 name that the guide lacks: 'finch'. Give whole"),
        ({"only": [RED], "prior": {"Dodo": 1}}, "matches no class"),
        ({"prior": {RED: 0, "Dodo": 1}}, "No class has a weight above 0"),
        ({"only": ["missing.txt"]}, "missing.txt"),
        ({"only": [""]}, "No class"),
        ({"prior": {RED: -1}}, "0 or more, got -1"),
        ({"prior": {RED: 1}, "only": [GOLDEN]}, "both listed"),
    ],
)
def test_an_invalid_checklist_names_its_cause(finch_guide, arguments, cause):
    with pytest.raises(FieldmarkError, match=cause):
        finch_guide.checklist(**arguments)


def test_names_that_the_guide_lacks_are_logged_once(tmp_path, caplog):
    (path := tmp_path / "list.txt").write_text(f"Dodo\n{RED}\nSpoted finch\ndodo\n")
    checklist = load_checklist(THREE_SPECIES, [path, "Moa,Dodo"], path)
    assert (checklist.listed, checklist.unmatched) == ([RED], ("Dodo", "Spoted finch", "Moa"))
    assert checklist.suggestions == {"Spoted finch": SPOTTED}
    assert caplog.messages == [
        "The checklist matches 1 of the guide's 3 classes. Ignoring 3 names that the guide lacks: "
        "'Spoted finch' (did you mean 'Spotted finch'?), 'Dodo', 'Moa'."
    ]


def test_the_message_is_bounded_and_the_attribute_is_complete(caplog):
    names = [f"{index} {'long ' * 100}name" for index in range(2000)]
    checklist = load_checklist(THREE_SPECIES, None, dict.fromkeys([RED, *names], 1))
    (message,) = caplog.messages
    assert checklist.unmatched == tuple(names)
    assert len(message) < 800
    assert message.endswith(" and 1,990 more.")


def test_counts_add_up_for_a_prior_and_not_for_only(tmp_path, caplog):
    (path := tmp_path / "export.csv").write_text(
        f"Common Name,Count\n{RED},2\n{RED} (Northern),X\n{GOLDEN},\n{SPOTTED},0\n"
    )
    np.testing.assert_allclose(load_checklist(THREE_SPECIES, None, path).weights, [0.25, 0.75, 0])
    np.testing.assert_allclose(load_checklist(THREE_SPECIES, path, None).weights, [0.5, 0.5, 0])
    assert caplog.messages == []


def test_a_label_with_a_comma_is_not_split():
    labels = ["Warbler", "Warbler, Yellow", "Wren"]
    assert load_checklist(labels, "warbler, yellow", None).listed == ["Warbler, Yellow"]
    assert load_checklist(labels, "warbler, wren", None).listed == ["Warbler", "Wren"]
