from dataclasses import replace

import numpy as np
import pytest
from scripted import make_boxed_entry, make_boxed_subject

from fieldmark.evaluation.matching import make_placeholder, match_subjects

LEFT, RIGHT = (100, 100, 200, 200), (400, 100, 500, 200)
LOOSE_LEFT = (50, 50, 250, 250)  # an IoU of 0.25


def match_boxes(entries, boxes, scores=None):
    """Return the box that each entry is scored against, or None if it is missed."""
    subjects = [
        make_boxed_subject(box, score=score)
        for box, score in zip(boxes, scores or [0.5] * len(boxes), strict=True)
    ]
    matches = match_subjects(entries, subjects, make_placeholder([]))
    return [None if match.is_missed else match.subject.box for match in matches]


@pytest.mark.parametrize("box", [LOOSE_LEFT, (120, 120, 160, 160), (150, 100, 250, 200)])
def test_a_single_entry_accepts_a_loose_first_box(box):
    assert match_boxes([make_boxed_entry(LEFT)], [box, LEFT], [0.5, 0.9]) == [box]


@pytest.mark.parametrize("boxes", [[], [RIGHT, LEFT], [(151, 100, 251, 200)]])
def test_a_single_entry_is_missed_if_the_first_subject_is_elsewhere(boxes):
    assert match_boxes([make_boxed_entry(LEFT)], boxes) == [None]


def test_several_true_boxes_need_an_iou_of_one_half():
    entries = [make_boxed_entry(LEFT), make_boxed_entry(RIGHT)]
    assert match_boxes(entries, [RIGHT, LOOSE_LEFT]) == [None, RIGHT]


def test_one_detection_matches_only_one_entry():
    entries = [make_boxed_entry((110, 100, 210, 200)), make_boxed_entry(LEFT)]
    assert match_boxes(entries, [LEFT]) == [None, LEFT]


def test_the_higher_score_takes_a_contested_entry():
    entries, shifted = [make_boxed_entry(LEFT), make_boxed_entry(RIGHT)], (110, 100, 210, 200)
    assert match_boxes(entries, [LEFT, shifted], [0.5, 0.9]) == [shifted, None]


def test_derived_boxes_match_loosely():
    entries = [
        replace(entry, annotation=replace(entry.annotation, has_box=False))
        for entry in map(make_boxed_entry, (LEFT, RIGHT))
    ]
    assert match_boxes(entries, [LOOSE_LEFT]) == [LOOSE_LEFT, None]


def test_a_first_subject_in_a_crowd_does_not_hide_the_annotated_one():
    entry = make_boxed_entry(LEFT, crowd_boxes=(np.array(RIGHT, float),))
    assert match_boxes([entry], [RIGHT, LEFT]) == [LEFT]


def test_an_entry_without_a_box_gets_the_first_unmatched_subject():
    entries = [make_boxed_entry(None), make_boxed_entry(LEFT)]
    assert match_boxes(entries[:1], [RIGHT, LEFT]) == [RIGHT]
    assert match_boxes(entries, [LEFT, RIGHT]) == [RIGHT, LEFT]
    assert match_boxes(entries, [LEFT]) == [None, LEFT]
