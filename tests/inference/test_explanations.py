import math

import numpy as np
import pytest

import fieldmark
from fieldmark.inference.options import InferenceOptions
from fieldmark.media.image import Photo


def test_shares_sum_to_the_gap_between_the_first_two_candidates(finches, finch_guide):
    for result in finch_guide.identify_all(finches.glob("test/*/*.jpg"), explain=True):
        subject = result.subjects[0]
        (first, second, _), explanation = subject.candidates, subject.explanation
        assert (explanation.first, explanation.second) == (first.label, second.label)
        assert explanation.gap == pytest.approx(math.log(first.probability / second.probability))
        assert sum(evidence.share for evidence in explanation.parts) == pytest.approx(
            explanation.gap
        )
        assert {evidence.part for evidence in explanation.parts} == {
            "scene",
            "subject",
            *subject.regions,
        }


def test_shares_are_the_classifiers_own_terms(finch_guide, finch_photo):
    identifier, photo = finch_guide.identifier, Photo(finch_photo)
    backbones = identifier.load_backbones(single_photo=False)
    options = InferenceOptions(needs_close_up=True)
    (prediction,) = identifier.predict_photo(photo, backbones, options).subjects
    features = prediction.instance.stack_embeddings()[None]
    scores = identifier.head.classifier.compute_scores(features)[0]
    first, second = np.argsort(-prediction.class_prediction.scores)[:2]
    gaps = identifier.head.classifier.compute_part_scores(features, [first, second])[0] @ [1, -1]
    explanation = (
        next(finch_guide.identify_all([finch_photo], explain=True)).subjects[0].explanation
    )

    assert gaps.sum() == pytest.approx(scores[first] - scores[second], abs=1e-4)
    terms = dict(
        zip(["scene", "subject", *finch_guide.info.regions], gaps / gaps.sum(), strict=True)
    )
    for evidence in explanation.parts:
        assert evidence.share / explanation.gap == pytest.approx(terms[evidence.part], abs=1e-4)


def test_a_close_up_that_reverses_the_candidates_is_left_out(finch_guide, finch_photo, monkeypatch):
    identifier, options = finch_guide.identifier, InferenceOptions(needs_close_up=True)
    backbones = identifier.load_backbones(single_photo=False)
    (prediction,) = identifier.predict_photo(Photo(finch_photo), backbones, options).subjects
    first, second = np.argsort(-prediction.class_prediction.scores)[:2]
    part_index = finch_guide.manifest.parts.index(finch_guide.manifest.close_up_region_id)
    compute_part_scores = identifier.head.compute_part_scores

    def boost_second_class_score(embeddings, class_indices):
        scores = compute_part_scores(embeddings, class_indices)
        scores[part_index, 1] += 100 * embeddings[finch_guide.manifest.close_up_region_id].any()
        return scores

    monkeypatch.setattr(identifier.head, "compute_part_scores", boost_second_class_score)
    explanation = finch_guide._explainer.explain_prediction(
        prediction.instance, prediction.class_prediction, first, second
    )
    shares = {evidence.part: evidence.share for evidence in explanation.parts}
    assert shares.keys().isdisjoint(finch_guide.info.close_ups)
    assert shares["subject"] > 0
    assert sum(shares.values()) == pytest.approx(explanation.gap)


def test_a_training_photo_is_its_own_nearest_example(finches, finch_guide):
    name = "train/Spotted finch/3.jpg"
    subject = finch_guide.identify(finches / name, explain=True).subjects[0]
    nearest = {entry.part: entry.like_first[0].photo for entry in subject.explanation.parts}
    assert nearest["scene"] == nearest["subject"] == name
    # The build's tokens are quantized, which can move a region's peak.
    assert list(nearest.values()).count(name) >= len(nearest) - 2
    for evidence in subject.explanation.parts:
        assert {tile.label for tile in evidence.like_second} <= {subject.explanation.second}


def test_a_comparison_puts_the_most_discriminative_region_first(finch_guide):
    comparison = finch_guide.compare("golden", "RED capped")
    separations = [difference.separation or 0 for difference in comparison.regions]
    assert (comparison.first, comparison.second) == ("Golden finch", "Red-capped finch")
    assert separations == sorted(separations, reverse=True)
    assert separations[0] > 2
    assert {tile.label for difference in comparison.regions for tile in difference.first} == {
        "Golden finch"
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("finch", "could be 3"),
        ("Spoted finch", "Did you mean 'Spotted finch'"),
        ("golden", "different"),
    ],
)
def test_an_ambiguous_label_is_an_error(finch_guide, name, message):
    with pytest.raises(fieldmark.FieldmarkError, match=message):
        finch_guide.compare("Golden finch", name)
