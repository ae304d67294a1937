from dataclasses import replace

import numpy as np
import pytest

from fieldmark.datasets.records import Annotation
from fieldmark.datasets.skeleton import Skeleton
from fieldmark.evaluation.metrics import compute_keypoint_metrics
from fieldmark.experiments.reproduction.measurements import bootstrap_mean, estimate_localization
from fieldmark.results import Keypoint, Subject

SKELETON = Skeleton(["a", "b", "c"], None)


def make_subject(visible):
    point = Keypoint(x=5, y=5, confidence=0.5, visible=visible)
    keypoints = dict.fromkeys(SKELETON.keypoint_names, point)
    return Subject(
        box=(0, 0, 9, 9), known=True, novelty=0, candidates=[], keypoints=keypoints, regions={}
    )


def test_the_interval_matches_a_binomial_and_photos_are_weighted():
    estimate = bootstrap_mean([1] * 240 + [0] * 60)
    assert (estimate.fraction, estimate.low, estimate.high) == pytest.approx(
        (0.8, 0.755, 0.845), abs=0.007
    )
    assert bootstrap_mean([1, 0], [3, 1]).fraction == 0.75


def test_unlabelled_keypoints_give_a_photo_no_weight_in_fvr():
    visible = np.array([True, False, False])
    complete = Annotation(np.array([0.0, 0, 9, 9]), np.full((3, 2), 5.0), visible, np.ones(3, bool))
    incomplete = replace(complete, labelled=np.array([True, True, False]))
    pairs = [(complete, make_subject(visible=False)), (incomplete, make_subject(visible=True))]
    assert estimate_localization(pairs, SKELETON)["FVR"].fraction == pytest.approx(1 / 3)
    assert compute_keypoint_metrics(pairs, SKELETON).fvr == pytest.approx(1 / 3)
