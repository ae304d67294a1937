"""Given boxes, extra views and the consensus method, with both localizers."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import fieldmark
from fieldmark.backbones.devices import load_backbone
from fieldmark.datasets.loader import read_collection
from fieldmark.inference.options import InferenceOptions
from fieldmark.inference.pipeline import RefinementConfig
from fieldmark.media.image import Photo
from fieldmark.utils.boxes import compute_iou

VIEW_COUNTS = {"fast": None, "paper": 30}  # fewer proposals keep the tests quick


@pytest.fixture(params=["keypoint_guide", "paper_guide"])
def guide(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def birds(marked_kinds):
    return read_collection(marked_kinds).select_test_split().entries


def count_views(pipeline, source, view_limit):
    photo, views = Photo(source), []

    def encode(view):
        views.append(view)
        return load_backbone().encode(photo, view)

    options = InferenceOptions(views=view_limit)
    pipeline.extract_features(pipeline.localizer.localize_subject(photo, encode, options), options)
    return len(views)


def test_a_given_box_chooses_among_two_subjects(guide, birds):
    first, second = (Image.open(entry.path) for entry in birds[:2])
    pair = Image.new("RGB", (first.width + second.width, max(first.height, second.height)))
    pair.paste(first)
    pair.paste(second, (first.width, 0))
    boxes = [birds[0].annotation.box, birds[1].annotation.box + np.tile([first.width, 0], 2)]

    results = guide.identify_all([pair, pair], boxes=boxes, views=VIEW_COUNTS[guide.info.preset])

    for result, box, entry in zip(results, boxes, birds, strict=False):
        (subject,) = result.subjects
        assert compute_iou(np.array(subject.box, float), box) > 0.98
        assert subject.candidates[0].label == entry.label
        assert box[0] - 20 < subject.keypoints["beak"].x < box[2] + 20


def test_a_given_box_serves_a_guide_without_keypoints(run, finch_guide, finch_photo):
    status, output, _ = run(
        "identify", finch_guide.directory, finch_photo, "--box", "[-5, 20, 90, 99]"
    )
    assert status == 0
    assert json.loads(output)["subjects"][0]["box"] == [0, 20, 90, 99]


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--box", "1,2,3", "not a box"),
        ("--box", "50,50,10,90", "not a box"),
        ("--box", "0,0,nan,9", "not a box"),
        ("--box", "left", "not a box"),
        ("--views", "0", "--views must be between 1 and 3000"),
        ("--views", "3001", "between 1 and 3000, got 3001"),
        ("--consensus", "mean", "medoid-shift"),
    ],
)
def test_a_bad_option_is_named(run, finch_guide, finch_photo, tmp_path, option, value, cause):
    output = tmp_path / "out.csv"
    status, _, error = run(
        "identify", finch_guide.directory, finch_photo, option, value, "-o", output
    )
    assert status == 2
    assert cause in error
    assert not output.exists()


def test_a_box_outside_the_photo_is_that_photos_error(finch_guide, finch_photo):
    with pytest.raises(fieldmark.PhotoError, match="box lies outside"):
        finch_guide.identify(finch_photo, box=(5000, 0, 6000, 100))


def test_evaluation_says_when_boxes_were_given(run, keypoint_guide, marked_kinds):
    guide = keypoint_guide.directory
    figures = json.loads(run("evaluate", guide, marked_kinds, "--given-box", "--json")[1])
    assert figures["given_box"]
    assert "body" not in figures["boxes"]
    assert figures["keypoints"]["pck"]["0.1"] > 0.8


def test_boxes_cannot_be_given_from_class_directories(finch_guide, finches):
    with pytest.raises(fieldmark.CollectionError, match="no ground-truth boxes"):
        fieldmark.evaluate(finch_guide, finches, given_box=True)


def test_extra_views_are_used_up_to_the_limit_until_keypoints_converge(keypoint_guide, birds):
    pipeline = keypoint_guide.identifier.pipeline
    never_converges = replace(pipeline, refinement=RefinementConfig(max_uncertainty=0))
    always_converges = replace(pipeline, refinement=RefinementConfig(max_uncertainty=np.inf))
    path = birds[0].path

    assert [count_views(never_converges, path, limit) for limit in (None, 3, 4, 7)] == [3, 3, 4, 7]
    assert count_views(never_converges, path, 40) == 3 + 14  # seven scales, each also mirrored
    assert count_views(always_converges, path, 40) == 3
    assert min(count_views(pipeline, entry.path, 7) for entry in birds) < 7


def test_the_paper_preset_explains_by_its_three_parts(paper_guide, birds):
    box = birds[0].annotation.box
    explanation = (
        paper_guide.identify(birds[0].path, box=box, explain=True, views=30).subjects[0].explanation
    )
    assert {evidence.part for evidence in explanation.parts} == {"subject", "head", "torso"}
    assert sum(evidence.share for evidence in explanation.parts) == pytest.approx(explanation.gap)


@pytest.mark.usefixtures("accept_any_subject")
def test_a_blank_photo_accepted_as_a_subject_gets_a_record(guide):
    result = guide.identify(Image.new("RGB", (60, 40), "grey"), views=8)
    assert list(result.subjects[0].keypoints) == guide.info.keypoints


def test_the_paper_preset_names_its_missing_requirements(
    finches, marked_finches, tmp_path, monkeypatch
):
    with pytest.raises(fieldmark.CollectionError, match="learns from keypoints"):
        fieldmark.build(finches, tmp_path / "guide", preset="paper")
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(fieldmark.FieldmarkError, match='"paper" extra'):
        fieldmark.build(marked_finches, tmp_path / "guide", preset="paper")
    assert not list(tmp_path.iterdir())
