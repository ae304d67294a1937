import numpy as np

from fieldmark.backbones.crops import View
from fieldmark.keypoints.consensus import Pose
from fieldmark.regions.localization import build_keypoint_region


def build_region(confidence):
    pose = Pose(np.array([[10.0, 20], [30, 60], [90, 90]]), np.array(confidence))
    return build_keypoint_region(pose, [0, 1, 2], View(np.array([0.0, 0, 160, 160]), 16))


def test_a_region_is_the_bounding_box_of_two_or_more_visible_keypoints():
    region = build_region([0.9, 0.8, 0.1])
    assert region.is_present
    assert region.box.tolist() == [10, 20, 30, 60]
    assert not build_region([0.9, 0.2, 0.1]).is_present
