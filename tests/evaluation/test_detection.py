import json
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scripted import make_boxed_entry, make_boxed_subject

from fieldmark.datasets.annotations import _enlarge_partial_boxes
from fieldmark.datasets.records import Annotation
from fieldmark.evaluation.average_precision import compute_detection_metrics
from fieldmark.utils.boxes import make_box, round_box

LEFT, RIGHT = (0, 0, 100, 100), (200, 0, 300, 100)


def make_random_photo(rng):
    """Boxes overlap, scores tie, and some subjects are missed, repeated or inside a crowd."""
    crowds = tuple(make_box(rng.uniform(100, 300, 2), 150.0) for _ in range(rng.poisson(0.5)))
    boxes = [
        make_box(rng.uniform(100, 300, 2), rng.uniform(30, 120, 2))
        for _ in range(rng.integers(1, 7))
    ]
    subjects = [
        make_boxed_subject(round_box(box + rng.normal(0, 7, 4)), score=round(rng.random(), 1))
        for box in boxes
        for _ in range(rng.integers(0, 4))
    ]
    return [make_boxed_entry(box, crowd_boxes=crowds) for box in boxes], subjects


def run_pycocotools(photos, directory):
    annotations, detections = [], []

    def make_record(image_id, box):
        left, top, right, bottom = map(float, box)
        bbox = [left, top, right - left, bottom - top]
        return {"image_id": image_id, "category_id": 1, "bbox": bbox, "area": bbox[2] * bbox[3]}

    for image_id, (entries, subjects) in enumerate(photos):
        boxes = [(entry.annotation.box, 0) for entry in entries]
        for box, is_crowd in boxes + [(box, 1) for box in entries[0].crowd_boxes]:
            fields = {"id": len(annotations) + 1, "iscrowd": is_crowd}
            annotations.append(make_record(image_id, box) | fields)
        detections += [
            make_record(image_id, subject.box) | {"score": subject.score} for subject in subjects
        ]
    images = [{"id": image_id} for image_id in range(len(photos))]
    content = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
    (directory / "ground_truth.json").write_text(json.dumps(content))
    coco = COCO(directory / "ground_truth.json")
    coco_eval = COCOeval(coco, coco.loadRes(detections), "bbox")
    coco_eval.params.iouThrs = np.array([0.5])
    coco_eval.params.areaRng, coco_eval.params.maxDets = [[0, 1e10]], [100]
    coco_eval.evaluate()
    coco_eval.accumulate()
    return coco_eval


@pytest.mark.parametrize("seed", range(3))
def test_detection_metrics_equal_those_of_pycocotools(seed, tmp_path):
    rng = np.random.default_rng(seed)
    photos = [make_random_photo(rng) for _ in range(40)]
    reference = run_pycocotools(photos, tmp_path)
    is_matched, is_ignored = (
        np.hstack([image[key] for image in reference.evalImgs]) > 0
        for key in ("dtMatches", "dtIgnore")
    )
    expected = (
        is_matched[~is_ignored].mean(),
        reference.eval["recall"].item(),
        reference.eval["precision"].mean(),
    )
    assert is_ignored.any()
    assert all(0.1 < value < 0.9 for value in expected)
    metrics = compute_detection_metrics(photos)
    assert (metrics.precision, metrics.recall, metrics.average_precision) == pytest.approx(
        expected, abs=1e-12
    )


def test_without_detections_recall_is_zero_and_precision_is_undefined():
    metrics = compute_detection_metrics([([make_boxed_entry(LEFT)], [])])
    assert (metrics.precision, metrics.recall, metrics.average_precision) == (None, 0, 0)


def test_subjects_without_a_score_keep_their_order():
    subjects = [make_boxed_subject(box, score=None) for box in (RIGHT, LEFT)]
    metrics = compute_detection_metrics([([make_boxed_entry(LEFT)], subjects)])
    assert metrics.average_precision == 0.5


def test_photos_with_a_derived_or_absent_box_are_excluded():
    boxed, points = make_boxed_entry(LEFT), np.array([[10.0, 10], [90, 70]])
    derived = [
        replace(boxed, annotation=Annotation.from_keypoints(points, mask, mask))
        for mask in (np.array([True, True]), np.array([True, False]))
    ]
    complete, enlarged = _enlarge_partial_boxes(derived)
    assert enlarged.annotation.has_box
    subjects = [make_boxed_subject(LEFT)]
    photos = [([boxed, other], subjects) for other in (complete, enlarged, make_boxed_entry(None))]
    assert compute_detection_metrics(photos) is None
    metrics = compute_detection_metrics([*photos, ([boxed], subjects)])
    assert (metrics.photos, metrics.true_boxes, metrics.recall) == (1, 1, 1)
