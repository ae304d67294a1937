from functools import partial

import numpy as np
import pytest
from PIL import Image

from fieldmark.backbones.base import Tokens
from fieldmark.backbones.crops import View, make_whole_view
from fieldmark.backbones.devices import load_backbone
from fieldmark.config import FAST
from fieldmark.detection.coarse_localizer import CoarseLocalizer
from fieldmark.detection.foreground import ForegroundModel, fit_foreground, refit_foreground
from fieldmark.experiments.drawn_birds import SPECIES, draw_bird
from fieldmark.media.image import Photo
from fieldmark.utils.boxes import compute_area, compute_iou

PHOTO_COUNT = 24


def fit_and_predict_boxes(images):
    backbone, photos = load_backbone(), [Photo(image) for image in images]
    scenes = [backbone.encode(photo, make_whole_view(photo.size, FAST)) for photo in photos]
    localizer = CoarseLocalizer(FAST, fit_foreground(scenes))
    return np.array(
        [localizer.localize(photo.size, partial(backbone.encode, photo)).box for photo in photos]
    )


@pytest.mark.parametrize("position", ["random", "corner"])
def test_a_small_subject_on_a_plain_background_is_boxed_at_any_position(position):
    rng, images, expected_boxes = np.random.default_rng(0), [], []
    for species in list(SPECIES.values()) * (PHOTO_COUNT // len(SPECIES)):
        bird = draw_bird(species, rng, background=False)
        offset = rng.integers(0, 400, 2) * (position == "random")
        image = Image.new("RGB", (850, 740), bird.image.getpixel((0, 0)))
        image.paste(bird.image, tuple(offset.tolist()))
        images.append(image)
        expected_boxes.append(bird.box + np.tile(offset, 2))
    assert (compute_iou(fit_and_predict_boxes(images), np.array(expected_boxes)) > 0.5).mean() > 0.9


def test_a_texture_that_fills_the_frame_gets_a_full_frame_box():
    rng, images = np.random.default_rng(0), []
    for row_count in [6, 12, 24, 48] * (PHOTO_COUNT // 4):
        texture = rng.uniform(0.3, 1, (row_count, 40, 1)) * rng.uniform(90, 255, 3)
        images.append(Image.fromarray(texture.astype(np.uint8)).resize((300, 300)))
    assert (compute_area(fit_and_predict_boxes(images)) / 300**2 > 0.9).mean() > 0.9


def test_negatives_exclude_a_distractor_from_the_foreground():
    rng, size = np.random.default_rng(0), (100, 100)
    subject, distractor = 0, 1  # on the left and on the right

    def make_scene(*objects):
        grid, attention = rng.normal(size=(10, 10, 32)).astype(np.float32), rng.random((10, 10))
        for index in objects:
            patches = np.s_[4:7, 1 + 5 * index : 4 + 5 * index]
            grid[patches][..., index] += 8
            attention[patches] += 20 - index / 2
        return Tokens(make_whole_view(size, FAST), grid[0, 0], grid, attention)

    scenes = [make_scene(subject, distractor) for _ in range(30)]
    negatives = [make_scene(distractor) for _ in range(30)]
    query = make_scene(subject, distractor)
    assert fit_foreground(scenes).predict_box(query, size)[2] > 80
    assert fit_foreground(scenes, negatives).predict_box(query, size)[2] < 50


def test_labels_move_the_foreground_from_an_attended_host_to_the_subject_on_it():
    """Dimension 0 marks the host, 1 the subject, and each later one a class."""
    rng, labels, scenes = np.random.default_rng(0), np.arange(80) % 4, []
    for label in labels:
        tokens, attention = rng.normal(scale=0.3, size=(10, 10, 16)), rng.random((10, 10)) / 50
        tokens[2:6, 2:6, 0] += 3
        attention[2:6, 2:6] += 1
        tokens[7:9, 6:9, [1, 2 + label]] += 3
        view = View(np.array([0.0, 0, 10, 10]), 10)
        scenes.append(Tokens(view, None, tokens.astype(np.float32), attention))

    for given_labels, expected_box in ((None, [2, 2, 6, 6]), (labels, [6, 7, 9, 9])):
        box = fit_foreground(scenes, labels=given_labels).predict_box(scenes[0], (10, 10))
        assert compute_iou(box, np.array(expected_box, float)) > 0.5


def test_hosts_that_leak_the_label_are_still_distractors():
    """Each of eight hosts has its own dimension, and every token carries a little of the class."""
    rng, labels, scenes = np.random.default_rng(0), np.arange(120) % 6, []
    for label in labels:
        tokens, attention = rng.normal(scale=0.5, size=(10, 10, 24)), rng.random((10, 10)) / 50
        tokens[..., 10 + label] += 0.25
        tokens[2:6, 2:6, [0, 2 + rng.integers(8)]] += 3
        attention[2:6, 2:6] += 1
        tokens[7:9, 6:9, [1, 10 + label]] += 3, 1.5
        view = View(np.array([0.0, 0, 10, 10]), 10)
        scenes.append(Tokens(view, None, tokens.astype(np.float32), attention))

    model = fit_foreground(scenes, labels=labels)
    boxes = np.array([model.predict_box(scene, (10, 10)) for scene in scenes])
    assert (compute_iou(boxes, np.array([6.0, 7, 9, 9])) > 0.4).mean() > 0.9


def test_a_detected_box_is_viewed_again_only_within_an_extra_view_budget():
    """The foreground lies in a corner of every view, so each box calls for another view."""
    patch_tokens, views = np.full((14, 14, 1), -1.0), []
    patch_tokens[1:6, 1:6] = 1

    def encode(view):
        views.append(view)
        return Tokens(view, None, patch_tokens, None)

    localizer = CoarseLocalizer(FAST, ForegroundModel(np.ones(1), np.zeros(1)))
    for budget, expected_count in ((0, 2), (1, 3)):
        views.clear()
        box = np.array([100.0, 100, 200, 200])
        localizer.localize((900, 900), encode, extra_view_budget=budget, detected_box=box)
        assert len(views) == expected_count


def test_a_refit_removes_a_perch_that_the_first_model_was_uncertain_of():
    """Dimension 0 marks the subject, and 1 the perch below it."""
    rng, view, subjects = np.random.default_rng(0), View(np.array([0.0, 0, 10, 10]), 10), []
    for _ in range(30):
        tokens = rng.normal(scale=0.1, size=(10, 10, 8)).astype(np.float32)
        tokens[2:6, 3:7, 0] += 2
        tokens[6:9, 1:9, 1] += 2
        subjects.append(Tokens(view, None, tokens, np.ones((10, 10))))
    first = ForegroundModel(np.array([1, 0.43, *[0] * 6]), np.array([-1.0]))

    expected_box = np.array([3.0, 2, 7, 6])
    assert compute_iou(first.predict_box(subjects[0], (10, 10)), expected_box) < 0.5
    refitted = refit_foreground(first, subjects)
    assert compute_iou(refitted.predict_box(subjects[0], (10, 10)), expected_box) > 0.8
