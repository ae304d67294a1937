import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fieldmark.backbones.crops import View
from fieldmark.config import ConsensusThresholds
from fieldmark.keypoints.consensus import (
    ProposalPredictions,
    aggregate_proposals,
    aggregate_views,
    compute_modified_z_scores,
    find_inliers,
    find_medoid,
    find_medoid_shift_mode,
    is_confident,
)
from fieldmark.keypoints.predictor import KeypointPrediction

PHOTO_SIZE = (400, 400)


def make_proposal_predictions(x_coordinates, visibility):
    boxes = np.tile([0.0, 0, 100, 100], (len(x_coordinates), 1))
    points = np.array([[[x, 50.0]] for x in x_coordinates])
    return ProposalPredictions(boxes, points, np.array(visibility)[:, None])


def make_view_prediction(x, visibility=0.9, size_px=160):
    view = View(np.array([0.0, 0, size_px, size_px]), 16)
    points, uncertainty = np.array([[x, 50.0]] * 2), np.full(2, view.patch_size / 2)
    return KeypointPrediction(view, points, uncertainty, np.full(2, visibility), view.box)


def test_the_visibility_threshold_is_inclusive():
    assert is_confident(np.array([0.2, 0.6, 0.9]), 0.6).tolist() == [False, True, True]


def test_the_medoid_and_its_inliers_recover_a_point_among_outliers():
    rng = np.random.default_rng(0)
    points = np.vstack([rng.normal((50, 80), 1, (60, 2)), rng.uniform(200, 500, (30, 2))])
    center = points[find_medoid(points)]
    assert np.linalg.norm(center - (50, 80)) < 2
    assert find_inliers(points, center, 3.5).tolist() == [True] * 60 + [False] * 30


def test_z_scores_follow_the_papers_equation():
    points = np.array([[0, 0], [1, 0], [0, 2], [3, 4], [0, 10]])
    expected = 0.6745 * np.array([0, 1, 2, 5, 10]) / 2
    np.testing.assert_allclose(compute_modified_z_scores(points, points[0]), expected)


def test_coincident_points_are_inliers():
    points = np.array([[5.0, 5], [5, 5], [5, 5], [9, 9]])
    assert find_inliers(points, points[0], 0.3).tolist() == [True, True, True, False]


def test_medoid_shift_finds_the_heaviest_cluster_where_the_medoid_does_not():
    rng = np.random.default_rng(1)
    points = np.vstack([rng.normal((x, 0), 1, (n, 2)) for x, n in [(0, 40), (100, 25), (200, 25)]])
    assert points[find_medoid(points), 0] > 90
    assert np.linalg.norm(points[find_medoid_shift_mode(points, bandwidth=5)]) < 2
    assert points[find_medoid_shift_mode(points, 5, np.repeat([1.0, 1, 3], [40, 25, 25])), 0] > 190


@given(st.integers(0, 10_000))
def test_an_integer_weight_equals_repeating_the_point(seed):
    rng = np.random.default_rng(seed)
    points, weights = rng.normal(size=(7, 2)), rng.integers(1, 5, 7)
    repeated = points.repeat(weights, axis=0)
    assert np.array_equal(points[find_medoid(points, weights)], repeated[find_medoid(repeated)])
    np.testing.assert_allclose(
        compute_modified_z_scores(points, points[0], weights).repeat(weights),
        compute_modified_z_scores(repeated, points[0]),
    )


def test_proposals_below_the_threshold_are_dropped_and_the_inliers_span_the_box():
    predictions = make_proposal_predictions(
        [300] * 9 + [80, 90, 99, 100, 102, 110, 120], [0.9] * 9 + [0.95] * 7
    )
    pose = aggregate_proposals(predictions, ConsensusThresholds(0.94, 0.3), "medoid", PHOTO_SIZE)
    assert pose.points.tolist() == [[100, 50]]
    assert pose.visible.all()
    assert pose.compute_box(slice(None)).tolist() == [99, 50, 102, 50]


def test_without_a_confident_proposal_a_keypoint_is_hidden_at_its_best_location():
    predictions = make_proposal_predictions([10, 20], [0.5, 0.93])
    thresholds = ConsensusThresholds(0.94, 0.3)
    pose = aggregate_proposals(predictions, thresholds, "medoid-shift", PHOTO_SIZE)
    assert pose.points.tolist() == [[20, 50]]
    assert pose.confidence[0] < 0.5


@pytest.mark.parametrize(("method", "expected_x"), [("medoid", 200), ("medoid-shift", 21)])
def test_only_medoid_shift_selects_the_largest_cluster_of_proposals(method, expected_x):
    predictions = make_proposal_predictions([20, 21, 22, 200, 300, 301, 390], [1.0] * 7)
    pose = aggregate_proposals(predictions, ConsensusThresholds(0.6, 0.35), method, PHOTO_SIZE)
    assert pose.points[0, 0] == expected_x


def test_the_view_with_the_higher_resolution_dominates():
    predictions = [make_view_prediction(100, size_px=400), make_view_prediction(120)]
    assert aggregate_views(predictions, PHOTO_SIZE).points[0, 0] == pytest.approx(120, abs=1)


def test_an_outlier_view_is_dropped():
    predictions = [make_view_prediction(x) for x in (100, 102, 300)]
    assert aggregate_views(predictions, PHOTO_SIZE).points[0, 0] == pytest.approx(101)


def test_a_hidden_keypoint_is_clipped_to_the_photo():
    predictions = [make_view_prediction(x, visibility=0.0) for x in (500, 420)]
    pose = aggregate_views(predictions, PHOTO_SIZE)
    assert pose.points[0].tolist() == [400, 50]
    assert not pose.visible.any()


def test_a_close_up_affects_only_its_own_keypoints():
    close_up = make_view_prediction(104, visibility=0.2, size_px=20).restrict_to([0])
    pose = aggregate_views([make_view_prediction(100), close_up], PHOTO_SIZE)
    assert pose.points[:, 0] == pytest.approx([104, 100], abs=0.1)
    assert pose.visible.tolist() == [False, True]
