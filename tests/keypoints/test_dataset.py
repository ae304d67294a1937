import numpy as np
import pytest
from PIL import Image, ImageDraw

from fieldmark.backbones.crops import PATCH_SIZE, Rotation, View
from fieldmark.config import FAST, PAPER, PROPOSAL_PADDING
from fieldmark.datasets.records import Annotation
from fieldmark.datasets.skeleton import Skeleton
from fieldmark.keypoints.dataset import build_target, sample_proposal_crops, sample_view_crops
from fieldmark.keypoints.proposals import make_proposal_view
from fieldmark.media.image import Photo
from fieldmark.utils.boxes import clip_box, compute_area

PHOTO_SIZE = (500, 400)
ALL_TRUE = np.ones(3, bool)
SKELETON = Skeleton(["left ear", "right ear", "tail"], [1, 0, 2])
GROUND_TRUTH = Annotation(
    np.array([10.0, 10, 160, 90]),
    np.array([[20.0, 30], [0, 0], [150, 80]]),
    np.array([True, False, True]),
    ALL_TRUE,
)


def sample_many_crops(skeleton):
    rng = np.random.default_rng(0)
    sets = [sample_view_crops(GROUND_TRUTH, PHOTO_SIZE, skeleton, FAST, rng) for _ in range(60)]
    return [view for views in sets for view in views]


def test_mirroring_swaps_left_and_right_and_a_point_outside_the_view_is_not_visible():
    view = View(np.array([0.0, 0, 100, 100]), 10, mirrored=True)
    target = build_target(view, GROUND_TRUTH, SKELETON)
    assert target.visible.tolist() == [False, True, False]
    np.testing.assert_allclose(target.points[1], [8, 3])


@pytest.mark.parametrize("angle", [0.3, -2.0, np.pi])
@pytest.mark.parametrize("mirrored", [False, True])
def test_the_pixels_of_a_rotated_view_match_its_target(angle, mirrored):
    points = np.array([[200.0, 170], [230, 150], [170, 120]])
    image = Image.new("RGB", (400, 300))
    ImageDraw.Draw(image).rectangle([167, 117, 172, 122], "red")  # at the tail
    view = View(np.array([120.0, 90, 280, 210]), 10, mirrored, Rotation(angle, 200, 150))

    target = build_target(view, Annotation.from_keypoints(points, ALL_TRUE, ALL_TRUE), SKELETON)

    is_red = view.extract_pixels(Photo(image))[..., 0] > 128
    expected_xy = np.argwhere(is_red).mean(axis=0)[::-1] + 0.5
    np.testing.assert_allclose(target.points[2] * PATCH_SIZE, expected_xy, atol=0.7)


def test_crops_vary_in_scale_and_include_background_and_mirror_images():
    views = sample_many_crops(SKELETON)
    assert any(compute_area(clip_box(view.box, GROUND_TRUTH.box)) == 0 for view in views)
    assert {view.mirrored for view in views} == {False, True}
    assert len({view.patch_size for view in views}) > 60


def test_no_crop_is_mirrored_without_flip_indices():
    views = sample_many_crops(Skeleton(SKELETON.keypoint_names, None))
    assert not any(view.mirrored for view in views)


def test_the_papers_crops_are_edge_boxes_on_the_subject_and_background():
    on_subject, too_large, too_small = [20.0, 10, 120, 90], [0.0, 0, 500, 400], [20.0, 20, 40, 40]
    boxes, rng = np.array([too_large, on_subject, too_small]), np.random.default_rng(0)
    first, *unfiltered, background = sample_proposal_crops(
        boxes, GROUND_TRUTH, PHOTO_SIZE, SKELETON, PAPER.proposals, rng
    )
    assert len(unfiltered) == 3
    np.testing.assert_allclose(first.box, make_proposal_view(np.array(on_subject), 8).box)
    assert not build_target(background, GROUND_TRUTH, SKELETON, PROPOSAL_PADDING).visible.any()


def test_a_keypoint_in_the_padding_is_not_visible():
    view = make_proposal_view(np.array([25.0, 10, 155, 90]), 8)
    assert build_target(view, GROUND_TRUTH, SKELETON).visible.tolist() == [True, False, True]
    target = build_target(view, GROUND_TRUTH, SKELETON, PROPOSAL_PADDING)
    assert target.visible.tolist() == [False, False, True]
