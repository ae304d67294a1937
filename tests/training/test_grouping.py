import numpy as np

from fieldmark.datasets.records import Annotation
from fieldmark.training.localization import group_keypoints_by_motion

KEYPOINT_NAMES = ["left ear", "nose", "right ear", "hip", "tail base", "tail tip"]


def iter_annotations(labelled_fraction=1.0):
    """Yield poses with a rigid head, a rigid rump and an independently moving tail tip."""
    rng = np.random.default_rng(0)
    for _ in range(60):
        head, rump, tip = rng.normal([[100, 100], [200, 100], [260, 100]], 15)
        points = np.array([head - 8, head, head + 8, rump, rump + 12, tip])
        points += rng.normal(0, [[0.5], [0.1], [0.5], [1], [1], [1]], (6, 2))
        labelled = rng.random(6) < labelled_fraction
        yield Annotation(
            np.array([50.0, 50, 300, 150]), points * labelled[:, None], labelled, labelled
        )


def test_keypoints_that_move_together_form_a_region_named_after_the_central_one():
    groups = group_keypoints_by_motion(list(iter_annotations()), KEYPOINT_NAMES)
    assert list(groups.values()) == [[0, 1, 2], [3, 4]]
    assert next(iter(groups)) == "around nose"


def test_unlabelled_keypoints_do_not_count_as_motion():
    groups = group_keypoints_by_motion(list(iter_annotations(0.7)), KEYPOINT_NAMES)
    assert list(groups.values()) == [[0, 1, 2], [3, 4]]


def test_too_few_annotations_give_no_groups():
    assert group_keypoints_by_motion(list(iter_annotations())[:2], KEYPOINT_NAMES) == {}
