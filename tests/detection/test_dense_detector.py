"""Several subjects in a photo, and small ones, with and without keypoints."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from drawn import THREE_SPECIES, write_class_directories
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import fieldmark
from fieldmark.backbones.base import Tokens
from fieldmark.config import FAST
from fieldmark.datasets.loader import read_collection
from fieldmark.detection.base import SubjectCandidate
from fieldmark.detection.dense_detector import DenseDetector
from fieldmark.detection.model import ScoredBox
from fieldmark.experiments.drawn_birds import IMAGE_SIZE, SPECIES, draw_bird
from fieldmark.utils.boxes import (
    are_inside,
    compute_containment,
    compute_iou,
    get_box_center,
    get_box_size,
)

KEYPOINT_NAMES = ["beak", "crown", "eye", "breast", "tail"]


def draw_pair(rng, names):
    """Return the image, and each bird's box and keypoints in it."""
    image, birds = Image.new("RGB", (2 * IMAGE_SIZE[0], IMAGE_SIZE[1])), []
    for index, name in enumerate(names):
        bird, shift = draw_bird(SPECIES[name], rng), np.array([index * IMAGE_SIZE[0], 0])
        image.paste(bird.image, tuple(shift.tolist()))
        birds.append(
            (bird.box + np.tile(shift, 2), [bird.keypoints[n] + shift for n in KEYPOINT_NAMES])
        )
    return image, birds


def encloses_bird(subject, box, max_side):
    """A guide without keypoints takes a drawn twig for part of the bird that it crosses."""
    found = np.array(subject.box, float)
    is_loose = compute_containment(box, found) > 0.8 and get_box_size(found).max() < max_side
    return compute_iou(found, box) > 0.5 or (is_loose and not subject.keypoints)


def write_coco(path, photos, seed, keypoints=True):
    """Two birds in each photo. Two in five keypoints are not labelled."""
    rng, images, annotations = np.random.default_rng(seed), [], []
    for index in range(photos):
        class_indices = [index % 3, (index + 1) % 3]
        image, birds = draw_pair(rng, [THREE_SPECIES[class_index] for class_index in class_indices])
        image.save(path.with_name(name := f"{path.stem}-{index}.jpg"), quality=92)
        images.append({"id": 50 + index, "file_name": name})
        for class_index, ((left, top, right, bottom), points) in zip(
            class_indices, birds, strict=True
        ):
            keypoint_rows = np.c_[points, np.full(5, 2)] * (rng.permutation(5) < 3)[:, None]
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": 50 + index,
                    "category_id": 7 + class_index,
                    "bbox": [left, top, right - left, bottom - top],
                    "area": (right - left) * (bottom - top) / 2,
                    "iscrowd": 0,
                }
                | (
                    {"keypoints": keypoint_rows.ravel().tolist(), "num_keypoints": 3}
                    if keypoints
                    else {}
                )
            )
    names = {"keypoints": KEYPOINT_NAMES} if keypoints else {}
    categories = [
        {"id": 7 + class_index, "name": name} | names
        for class_index, name in enumerate(THREE_SPECIES)
    ]
    content = {"images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(content))
    return path


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("pairs") / "pairs.json", 6, seed=2)


@pytest.fixture(scope="module")
def trained_pair_guide(tmp_path_factory):
    directory = tmp_path_factory.mktemp("coco")
    (directory / "regions.yaml").write_text("face: [beak, crown, eye]\n")
    path = write_coco(directory / "marks.json", 12, seed=1)
    return fieldmark.build(path, directory / "pairs.guide", regions=directory / "regions.yaml")


@pytest.fixture(params=["finch_guide", "keypoint_guide"])
def guide(request):
    return request.getfixturevalue(request.param)


def test_each_of_two_birds_gets_its_own_box_name_and_skeleton(guide):
    image, birds = draw_pair(np.random.default_rng(5), THREE_SPECIES[:2])
    subjects = sorted(guide.identify(image).subjects, key=lambda subject: subject.box)
    labels = [subject.candidates[0].label.split(".")[-1] for subject in subjects]
    assert labels == list(THREE_SPECIES[:2])
    for subject, (box, _), (other, _) in zip(subjects, birds, birds[::-1], strict=True):
        assert encloses_bird(subject, box, IMAGE_SIZE[0] * 1.6)
        assert compute_containment(other, np.array(subject.box, float)) < 0.5
        for point in filter(lambda keypoint: keypoint.visible, subject.keypoints.values()):
            assert are_inside(np.array([point.x, point.y]), box + np.array([-20, -20, 20, 20]))


def test_a_single_bird_is_one_subject(guide, finches):
    results = guide.identify_all(sorted(finches.glob("test/*/*.jpg")))
    assert sum(len(result.subjects) == 1 for result in results) >= 11


def test_a_small_bird_in_a_large_photo_is_found(guide):
    bird = draw_bird(SPECIES[THREE_SPECIES[1]], np.random.default_rng(6))
    large = bird.image.crop((0, 0, 40, 30)).resize((6 * IMAGE_SIZE[0], 6 * IMAGE_SIZE[1]))
    large.paste(bird.image, (1300, 200))
    (subject,) = guide.identify(large).subjects
    assert encloses_bird(subject, bird.box + np.array([1300, 200] * 2), IMAGE_SIZE[0] * 2)
    assert subject.candidates[0].label.endswith(THREE_SPECIES[1])


def test_an_interview_is_about_the_chosen_subject(finch_guide):
    image, _ = draw_pair(np.random.default_rng(5), THREE_SPECIES[:2])
    identified = [subject.candidates[0].label for subject in finch_guide.identify(image).subjects]
    interviewed = [finch_guide.interview(image, subject=n).candidates()[0].label for n in (0, 1)]
    assert interviewed == identified
    with pytest.raises(fieldmark.FieldmarkError, match="between 0 and 1"):
        finch_guide.interview(image, subject=2)


@pytest.mark.slow
def test_every_annotated_subject_is_learned_and_scored(trained_pair_guide, pairs):
    figures = fieldmark.evaluate(trained_pair_guide, pairs).figures
    assert len({photo.name for photo in trained_pair_guide.album.photos}) == 24
    assert (figures.photos, figures.subjects) == (6, 12)
    assert figures.names.top1 > 0.9
    assert figures.keypoints.pck["0.1"] > 0.9
    assert "face" in figures.boxes


@pytest.mark.slow
def test_keypoints_that_were_often_unlabelled_are_still_called_visible(trained_pair_guide, pairs):
    figures = fieldmark.evaluate(trained_pair_guide, pairs).figures.keypoints
    assert figures.fir < 0.05
    assert figures.fvr is None


@pytest.mark.slow
def test_pycocotools_scores_the_results_as_evaluate_does(run, trained_pair_guide, pairs, tmp_path):
    output = tmp_path / "results.json"
    assert (
        run("identify", trained_pair_guide.directory, pairs.parent, "-o", output, "--ids", pairs)[0]
        == 0
    )
    ground_truth = COCO(pairs)
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(str(output)), "keypoints")
    evaluator.params.kpt_oks_sigmas = np.full(len(KEYPOINT_NAMES), 0.067)
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert evaluator.stats[0] > 0.5
    measured = fieldmark.evaluate(trained_pair_guide, pairs).figures.oks_ap
    assert measured == pytest.approx(evaluator.stats[0], abs=0.01)


@pytest.mark.slow
def test_boxes_without_keypoints_assign_each_subject_its_label(pairs, tmp_path):
    boxes = write_coco(tmp_path / "boxes.json", 12, seed=1, keypoints=False)
    guide = fieldmark.build(boxes, tmp_path / "boxes.guide")
    figures = fieldmark.evaluate(guide, pairs).figures
    assert guide.info.keypoints == []
    assert figures.names.top1 > 0.9
    assert figures.boxes["body"] > 0.8


def draw_sheet(column_count, row_count):
    """Return a grid of drawings, and each bird's box in it."""
    rng, boxes = np.random.default_rng(7), []
    sheet = Image.new("RGB", (column_count * IMAGE_SIZE[0], row_count * IMAGE_SIZE[1]))
    for index, cell in enumerate(np.ndindex(column_count, row_count)):
        bird = draw_bird(SPECIES[THREE_SPECIES[index % 3]], rng)
        corner = np.multiply(cell, IMAGE_SIZE)
        sheet.paste(bird.image, tuple(corner.tolist()))
        boxes.append(bird.box + np.tile(corner, 2))
    return sheet, np.array(boxes)


def test_a_sheet_of_twenty_gives_one_scored_subject_per_bird(finch_guide):
    sheet, boxes = draw_sheet(5, 4)
    result = finch_guide.identify(sheet, names_only=True)
    found = np.array([subject.box for subject in result.subjects], float)
    matches = are_inside(get_box_center(boxes), found[:, None])

    assert (matches.sum(axis=0) == 1).sum() >= 18
    assert len(found) <= 22
    assert all(0.3 <= subject.score <= 1 for subject in result.subjects)
    assert not result.max_subjects_reached


@pytest.mark.parametrize(("limit", "is_reached"), [(1, True), (2, False)])
def test_the_result_says_when_max_subjects_left_some_out(finch_guide, limit, is_reached):
    image, _ = draw_pair(np.random.default_rng(5), THREE_SPECIES[:2])
    result = finch_guide.identify(image, max_subjects=limit)
    assert (len(result.subjects), result.max_subjects_reached) == (limit, is_reached)


def test_the_larger_of_two_birds_comes_first(finch_guide):
    rng = np.random.default_rng(8)
    small, large = (draw_bird(SPECIES[name], rng) for name in THREE_SPECIES[:2])
    image = small.image.crop((0, 0, 20, 20)).resize((3 * IMAGE_SIZE[0], 2 * IMAGE_SIZE[1]))
    image.paste(small.image.resize((300, 225)), (40, 200))
    image.paste(large.image.resize((2 * IMAGE_SIZE[0], 2 * IMAGE_SIZE[1])), (IMAGE_SIZE[0], 0))
    labels = [subject.candidates[0].label for subject in finch_guide.identify(image).subjects]
    assert labels[0] == THREE_SPECIES[1]
    assert THREE_SPECIES[0] in labels[1:]


def test_the_habitat_beside_a_real_bird_has_no_subject(ten_species):
    entries = read_collection(ten_species).select_test_split().entries
    entries = [entry for entry in entries if entry.annotation.box[0] > 150][:8]
    images = [Image.open(entry.path) for entry in entries]
    strips = [
        image.crop((0, 0, entry.annotation.box[0] - 10, image.height))
        for image, entry in zip(images, entries, strict=True)
    ]
    counts = [
        len(result.subjects)
        for result in fieldmark.Guide.open(":birds").identify_all(images + strips)
    ]
    assert counts == [1] * 8 + [0] * 8


@pytest.mark.parametrize(
    ("score", "box_count", "options", "tile_count"),
    [
        (0.9, 1, {}, 1),
        (0.9, 1, {"min_level": 3}, 1 + 4 + 9),
        (0.1, 1, {"min_level": 3}, 1 + 4),  # an empty photo does not get the last level
        (0.9, 8, {}, 1 + 4),
        (0.9, 8, {"max_count": 3}, 1),  # the first level has enough candidates
    ],
)
def test_tiles_are_searched_only_when_called_for(score, box_count, options, tile_count):
    boxes = [ScoredBox(np.array([0.0, 0, 250, 250]) + 260 * n, score) for n in range(box_count)]
    head, views = SimpleNamespace(predict_boxes=lambda _: boxes), []

    def encode(view):
        views.append(view)
        return Tokens(view, None, None, None)

    DenseDetector(head, FAST).detect_subjects((2400, 2400), encode, **{"max_count": 200} | options)
    assert (
        sum(view.grid_size == DenseDetector.config.fine_grid_size for view in views) == tile_count
    )


def test_parts_from_lends_the_detector(finch_guide, tmp_path):
    collection = write_class_directories(tmp_path / "photos", 1, seed=4)
    guide = fieldmark.build(collection, tmp_path / "guide", parts_from=finch_guide.directory)
    lent, original = (entry.identifier.pipeline.detection_head for entry in (guide, finch_guide))
    np.testing.assert_array_equal(lent.conv_weights, original.conv_weights)


def test_a_small_subject_is_found_beside_a_large_object_of_another_kind(finch_guide, monkeypatch):
    """The scene view is made to end the first search on the empty left half."""
    bird = draw_bird(SPECIES[THREE_SPECIES[1]], np.random.default_rng(6))
    image = bird.image.crop((0, 0, 40, 30)).resize((4 * IMAGE_SIZE[0], 4 * IMAGE_SIZE[1]))
    image.paste(bird.image, (1200, 200))
    distractor = np.array([0.0, 0, 900, image.height])
    monkeypatch.setattr(
        DenseDetector,
        "_select_single",
        lambda _, boxes, scene: SubjectCandidate(distractor, 0.9, scene),
    )
    subject = finch_guide.identify(image).subjects[0]
    assert encloses_bird(subject, bird.box + np.array([1200, 200] * 2), IMAGE_SIZE[0] * 2)
