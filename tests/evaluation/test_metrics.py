from dataclasses import replace

import numpy as np
import pytest
from scripted import make_boxed_entry, make_boxed_subject

from fieldmark.datasets.records import Annotation
from fieldmark.datasets.skeleton import Skeleton
from fieldmark.evaluation.matching import MatchedSubject, make_placeholder
from fieldmark.evaluation.metrics import (
    compute_box_accuracy,
    compute_calibration_error,
    compute_classification_metrics,
    compute_keypoint_metrics,
    compute_region_nmi,
    compute_reliability_bins,
)
from fieldmark.results import Keypoint, Subject

SKELETON = Skeleton(["a", "b", "c", "d"], None)
ANNOTATION = Annotation(
    np.array([0.0, 0, 200, 100]),
    np.array([[10.0, 10], [50, 50], [150, 90], [0, 0]]),
    np.array([True, True, True, False]),
    np.ones(4, bool),
)


def make_subject(
    x_offsets=(0, 0, 0, 0), predicted_visible=(True,) * 4, box=(0, 0, 200, 100), **regions
):
    keypoints = {
        name: Keypoint(x=x + x_offset, y=y, confidence=0.5, visible=visible)
        for name, (x, y), x_offset, visible in zip(
            "abcd", ANNOTATION.points, x_offsets, predicted_visible, strict=True
        )
    }
    return Subject(
        box=box, known=True, novelty=0, candidates=[], keypoints=keypoints, regions=regions
    )


def test_keypoint_metrics_match_a_worked_example():
    metrics = compute_keypoint_metrics(
        [(ANNOTATION, make_subject((3, 15, 20, 99), (True, False, True, True)))], SKELETON
    )
    assert metrics.pck == pytest.approx({"0.1": 2 / 3, "0.05": 1 / 3, "0.02": 1 / 3})
    assert (metrics.fvr, metrics.fir) == pytest.approx((1, 1 / 3))
    assert metrics.pck_by_keypoint == {"a": 1, "b": 1, "c": 0, "d": None}
    assert metrics.pcp_estimated is None


def test_pcp_and_ae_are_in_units_of_the_click_standard_deviation():
    clicks = np.array([(keypoint_index, x, 0.0) for keypoint_index in (0, 1) for x in (-4, 0, 4)])
    metrics = compute_keypoint_metrics(
        [(replace(ANNOTATION, clicks=clicks), make_subject((4, 40, 0, 0)))], SKELETON
    )
    assert (metrics.pcp_estimated, metrics.ae_estimated) == pytest.approx((0.5, (1 + 5) / 2))


def test_a_missed_region_is_wrong_and_one_with_a_single_keypoint_is_not_counted():
    pairs = [
        (ANNOTATION, make_subject(front=(10, 10, 50, 45))),
        (ANNOTATION, make_subject(box=(0, 0, 100, 100))),
    ]
    assert compute_box_accuracy(pairs, {"front": [0, 1], "rear": [2, 3]}) == {
        "front": 0.5,
        "rear": None,
        "body": 0.5,
    }


def test_nmi_is_one_when_each_keypoint_has_its_own_region():
    subject = make_subject(x=(0, 0, 20, 20), y=(40, 40, 60, 60), z=(140, 80, 160, 100))
    assert compute_region_nmi([(ANNOTATION, subject)]) == pytest.approx(1)
    assert compute_region_nmi([(ANNOTATION, make_subject(x=(0, 0, 20, 20)))]) == 0


def test_calibration_error_weights_bins_by_photo_count():
    bins = compute_reliability_bins(
        np.array([1.0, 1.0, 1.0, 0.5]), np.array([True, True, False, True])
    )
    assert compute_calibration_error(bins) == pytest.approx(3 / 4 * (1 / 3) + 1 / 4 * 0.5)


def test_a_missed_subject_fails_pck_at_the_origin_and_improves_no_metric():
    detected = ANNOTATION, make_subject((3, 3, 3, 0))
    missed = ANNOTATION, make_placeholder(SKELETON.keypoint_names)
    metrics = compute_keypoint_metrics([detected, missed], SKELETON)
    assert metrics.pck_by_keypoint["a"] == metrics.pck["0.1"] == metrics.fir == 0.5
    assert (metrics.mean_error, metrics.fvr) == (3, 1)


def make_match(true_label, label):
    subject = make_boxed_subject((0, 0, 9, 9), label) if label else make_placeholder([])
    return MatchedSubject(make_boxed_entry(None, true_label), subject)


def test_class_metrics_match_a_worked_example():
    pairs = [("a", "a"), ("a", "a"), ("b", "a"), ("b", "b"), ("b", None), ("b", "c")]
    metrics = compute_classification_metrics([make_match(*pair) for pair in pairs])
    assert [(row.label, row.precision, row.recall, row.missed) for row in metrics.classes] == [
        ("c", 0, None, 0),
        ("b", 1, 1 / 4, 1),
        ("a", 2 / 3, 1, 0),
    ]
    assert (metrics.top1, metrics.top5) == (0.5, 0.5)
    assert metrics.calibration_error == pytest.approx(0.9 - 3 / 5)
    title, rows = metrics.format_class_table(2)
    assert (title, [row[0] for row in rows[1:]]) == ("Classes, weakest first: 2 of 3", ["c", "b"])


def test_calibration_is_undefined_if_every_subject_is_missed():
    metrics = compute_classification_metrics([make_match("a", None)])
    assert (metrics.top1, metrics.calibration_error, metrics.reliability) == (0, None, [])
