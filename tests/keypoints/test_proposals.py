import numpy as np
import pytest
from PIL import Image, ImageDraw

from fieldmark.keypoints.proposals import (
    compute_edge_boxes,
    compute_thin_edges,
    expand_to_body_box,
    filter_boxes_on_subject,
    make_proposal_view,
    select_proposals,
)
from fieldmark.media.image import Photo
from fieldmark.utils.boxes import compute_iou

UNIFORM_ATTENTION = np.ones((10, 10), np.float32)
SUBJECT_BOX = np.array([100.0, 100, 200, 200])


def draw_ellipses(size, boxes):
    image = Image.new("RGB", size, "white")
    for box in boxes:
        ImageDraw.Draw(image).ellipse(box.tolist(), "navy")
    return Photo(image)


@pytest.mark.parametrize("scale", [1, 10])
def test_the_first_box_is_the_object_in_pixels_of_the_photo(scale):
    expected_box = np.array([220, 60, 340, 160]) * scale
    photo = draw_ellipses((400 * scale, 300 * scale), [expected_box])
    assert compute_iou(compute_edge_boxes(photo, UNIFORM_ATTENTION)[0], expected_box) > 0.7


@pytest.mark.parametrize("index", [0, 1])
def test_of_two_identical_objects_the_one_with_more_attention_ranks_first(index):
    boxes = np.array([[40, 90, 160, 190], [240, 90, 360, 190]])
    attention = UNIFORM_ATTENTION.copy()
    attention[:, 5 * index : 5 * index + 5] = 5
    proposals = compute_edge_boxes(draw_ellipses((400, 300), boxes), attention)
    assert compute_iou(proposals[0], boxes[index]) > 0.7


@pytest.mark.parametrize("size", [(300, 200), (1, 1), (2000, 3), (2000, 40)])
def test_a_blank_photo_has_no_boxes(size):
    photo = Photo(Image.new("RGB", size, "gray"))
    assert compute_edge_boxes(photo, UNIFORM_ATTENTION).shape == (0, 4)


def test_edges_are_one_pixel_wide_and_their_angle_is_that_of_the_gradient():
    pixels = np.zeros((30, 30, 3), np.float32)
    pixels[15, :, 1], pixels[16:, :, 1] = 100, 200
    magnitude, angle = compute_thin_edges(pixels, UNIFORM_ATTENTION)
    assert np.flatnonzero(magnitude[:, 10] > 0.01).tolist() == [15]
    assert angle[15, 10] == pytest.approx(np.pi / 2)


def test_the_padding_is_16_of_227_pixels_on_each_side():
    view = make_proposal_view(np.array([16.0, 32, 211, 422]), 8)
    np.testing.assert_allclose(view.box, [0, 0, 227, 454], atol=1e-9)


def test_a_box_on_the_subject_lies_half_inside_and_overlaps_a_fifth():
    too_small, mostly_outside = [100, 100, 140, 140], [0, 0, 300, 300]
    half_inside = [150, 100, 250, 200]
    boxes = np.array([too_small, half_inside, mostly_outside], float)
    assert filter_boxes_on_subject(boxes, SUBJECT_BOX).tolist() == [half_inside]


def test_without_edge_boxes_the_proposal_is_the_subject_or_the_whole_photo():
    no_boxes = np.empty((0, 4))
    assert select_proposals(no_boxes, (300, 200), None).tolist() == [[0, 0, 300, 200]]
    assert select_proposals(no_boxes, (300, 200), SUBJECT_BOX).tolist() == [SUBJECT_BOX.tolist()]


def test_the_body_is_the_best_edge_box_that_fits_or_else_the_tight_box():
    truncating, too_loose = [120, 90, 220, 210], [50, 50, 250, 250]
    matching, tighter = [90, 90, 220, 220], [99, 99, 201, 201]
    boxes = np.array([truncating, too_loose, matching, tighter], float)
    assert expand_to_body_box(SUBJECT_BOX, boxes).tolist() == matching
    assert expand_to_body_box(SUBJECT_BOX, boxes[:2]).tolist() == SUBJECT_BOX.tolist()
