import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fieldmark.datasets.records import Annotation, Entry
from fieldmark.evaluation.average_precision import DEFAULT_SIGMA, MASK_AREA_FRACTION, compute_oks_ap
from fieldmark.export.coco import Category, CocoIds, GeneratedImageIds, write_coco
from fieldmark.results import Candidate, Keypoint, Result, Subject
from fieldmark.utils.boxes import compute_area, get_box_size, make_box

PAIRED_KEYPOINTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
PERSON = [
    "nose",
    *(f"{prefix}_{name}" for name in PAIRED_KEYPOINTS for prefix in ("left", "right")),
]
MOUSE = ["nose", "left ear", "tail"]
LABELS = ("a", "b", "c", "unannotated")


def make_subject(points, names, label="a", probability=1.0):
    return Subject(
        box=(0, 0, 9, 9),
        known=True,
        novelty=0,
        candidates=[Candidate(label=label, probability=probability)],
        keypoints={
            name: Keypoint(x=x, y=y, confidence=0.5, visible=True)
            for name, (x, y) in zip(names, points, strict=True)
        },
        regions={},
    )


def make_random_photo(rng, names):
    """Subjects overlap, scores tie, and some annotations lack keypoints or have many detections."""
    crowds = tuple(make_box(rng.uniform(0, 400, 2), 40.0) for _ in range(rng.poisson(0.4)))
    entries, subjects = [], []
    for _ in range(rng.integers(1, 5)):
        center, size_px = rng.uniform(150, 250, 2), rng.uniform(30, 120)
        points = center + rng.uniform(-size_px, size_px, (len(names), 2)) / 2
        labelled = rng.random(len(names)) < rng.choice([0, 0.6, 1])
        visible = labelled & (rng.random(len(names)) < 0.7)
        annotated_area = rng.choice([None, 0.4 * size_px**2])
        annotation = Annotation(
            make_box(center, size_px),
            points * labelled[:, None],
            visible,
            labelled,
            area=annotated_area,
        )
        label = str(rng.choice(LABELS[:3]))
        entries.append(
            Entry(Path("a.jpg"), "a.jpg", label, annotation=annotation, crowd_boxes=crowds)
        )
        for _ in range(rng.choice([0, 1, 2, 30], p=[0.1, 0.6, 0.27, 0.03])):
            predicted_xy = points + rng.normal(0, size_px * rng.uniform(0, 0.1), points.shape)
            predicted_label = label if rng.random() < 0.8 else str(rng.choice(LABELS))
            subjects.append(
                make_subject(predicted_xy, names, predicted_label, round(rng.random(), 1))
            )
    return entries, subjects


def compute_reference_ap(photos, names, by_class, directory):
    category_ids = {label: index if by_class else 0 for index, label in enumerate(LABELS)}
    annotations = []

    def add_annotation(image_id, category, box, annotated_area, keypoint_rows, is_crowd):
        annotations.append(
            {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": category,
                "iscrowd": is_crowd,
            }
            | {
                "bbox": [*box[:2], *get_box_size(box)],
                "area": annotated_area or MASK_AREA_FRACTION * compute_area(box),
            }
            | {
                "keypoints": keypoint_rows.ravel().tolist(),
                "num_keypoints": int(keypoint_rows[:, 2].sum()),
            }
        )

    for image_id, (entries, _) in enumerate(photos):
        for entry in entries:
            annotation = entry.annotation
            add_annotation(
                image_id,
                category_ids[entry.label],
                annotation.box,
                annotation.area,
                np.c_[annotation.points, annotation.has_coordinates],
                0,
            )
        for box in entries[0].crowd_boxes:
            for category in set(category_ids.values()):
                add_annotation(image_id, category, box, None, np.zeros((len(names), 3)), 1)
    content = {
        "images": [{"id": image_id} for image_id in range(len(photos))],
        "categories": [{"id": category_id} for category_id in set(category_ids.values())],
        "annotations": annotations,
    }
    (directory / "ground_truth.json").write_text(json.dumps(content))
    results = [
        Result(photo=f"{index}.jpg", subjects=subjects)
        for index, (_, subjects) in enumerate(photos)
    ]
    categories = {
        label: Category(category_id, names) for label, category_id in category_ids.items()
    }
    with (directory / "detections.json").open("w") as file:
        write_coco(results, file, CocoIds(GeneratedImageIds(), categories))
    coco = COCO(directory / "ground_truth.json")
    coco_eval = COCOeval(coco, coco.loadRes(str(directory / "detections.json")), "keypoints")
    if names != PERSON:
        coco_eval.params.kpt_oks_sigmas = np.full(len(names), DEFAULT_SIGMA)
    coco_eval.evaluate()
    coco_eval.accumulate()
    coco_eval.summarize()
    return coco_eval.stats[0]


@pytest.mark.parametrize("by_class", [True, False])
@pytest.mark.parametrize("names", [PERSON, MOUSE])
def test_ap_equals_that_of_pycocotools(names, by_class, tmp_path):
    rng = np.random.default_rng([len(names), by_class])
    photos = [make_random_photo(rng, names) for _ in range(30)]
    expected = compute_reference_ap(photos, names, by_class, tmp_path)
    assert 0.02 < expected < 0.9
    assert compute_oks_ap(photos, names, by_class=by_class) == pytest.approx(expected, abs=1e-12)


@pytest.fixture
def mouse():
    points = np.array([[10.0, 10], [20, 20], [90, 90]])
    annotation = Annotation.from_keypoints(points, np.ones(3, bool), np.ones(3, bool))
    return Entry(Path("a.jpg"), "a.jpg", "a", annotation=annotation)


def test_only_shared_keypoints_are_scored(mouse):
    detection = make_subject([(90, 90), (0, 0), (10, 10)], ["tail", "paw", "nose"])
    assert compute_oks_ap([([mouse], [detection])], MOUSE) == 1
    assert compute_oks_ap([([mouse], [make_subject([(0, 0)], ["paw"])])], MOUSE) is None


def test_ap_is_zero_without_detections_and_none_without_ground_truth(mouse):
    assert compute_oks_ap([([mouse], [])], MOUSE) == 0
    assert compute_oks_ap([([replace(mouse, annotation=None)], [])], MOUSE) is None
    assert compute_oks_ap([], MOUSE) is None


def test_an_entry_without_an_annotation_ignores_one_detection(mouse):
    correct = [mouse], [make_subject(mouse.annotation.points, MOUSE, probability=0.5)]
    unannotated, false_positive = (
        [replace(mouse, annotation=None)],
        make_subject(np.zeros((3, 2)), MOUSE),
    )
    assert compute_oks_ap([correct, (unannotated, [false_positive])], MOUSE) == 1
    assert compute_oks_ap([correct, (unannotated, [false_positive, false_positive])], MOUSE) == 0.5
