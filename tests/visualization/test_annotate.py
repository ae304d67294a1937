from itertools import combinations

import numpy as np
import pytest
from PIL import Image, ImageColor, ImageDraw
from scripted import make_boxed_subject, make_result

import fieldmark
from fieldmark.media.image import Photo
from fieldmark.results import Candidate, Evidence, Explanation, Keypoint, Result, Subject
from fieldmark.utils.boxes import compute_containment, compute_iou, get_image_box, make_square_box
from fieldmark.visualization.annotate import (
    COLUMN_WIDTH_PX,
    MAX_SUBJECTS_NOTICE,
    PANEL_WIDTH_PX,
    draw_subjects,
)
from fieldmark.visualization.canvas import REGION_COLORS


def test_boxes_and_visible_keypoints_are_drawn_at_their_coordinates(keypoint_guide):
    subject = Subject(
        box=(400, 400, 2800, 2000),
        known=True,
        novelty=0,
        candidates=[Candidate(label="Mésange " * 100, probability=1)],
        keypoints={
            "seen": Keypoint(x=2000, y=1600, confidence=1, visible=True),
            "hidden": Keypoint(x=2400, y=1600, confidence=0, visible=False),
        },
        regions={"head": (800, 800, 1200, 1200)},
    )
    image = fieldmark.draw(
        keypoint_guide, Image.new("RGB", (3200, 2400)), Result(photo=None, subjects=[subject])
    )

    assert image.size == (1600, 1200)
    assert image.getpixel((800, 999)) == image.getpixel((1000, 800)) == (255, 255, 255)
    assert image.getpixel((500, 599)) == ImageColor.getrgb(REGION_COLORS[0])
    assert image.getpixel((1200, 800)) == (0, 0, 0)


def test_labels_start_with_their_warnings(monkeypatch):
    texts = []
    monkeypatch.setattr(
        ImageDraw.ImageDraw, "text", lambda _, __, text, *a, **k: texts.append(text)
    )
    for result in (
        make_result(),
        make_result("tit", known=False),
        make_result("tit", off_list=True),
    ):
        draw_subjects(Photo(Image.new("RGB", (500, 60))), result.subjects, 1000)
    labels = [text for text in texts if text != "head"]
    assert labels == ["No subject", "Unknown; nearest is tit 90%", "Off list: tit 90%"]


def test_labels_of_coincident_subjects_do_not_overlap(monkeypatch):
    texts, draw_text = {}, ImageDraw.ImageDraw.text

    def record_and_draw(draw, xy, text, fill, font, anchor):
        texts[text] = np.array(draw.textbbox(xy, text, font, anchor))
        draw_text(draw, xy, text, fill, font, anchor)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record_and_draw)
    image = draw_subjects(Photo(Image.new("RGB", (50, 40))), make_result("tit").subjects * 12, 1000)

    assert {f"{number}: tit 90%" for number in range(1, 13)} < set(texts)
    assert not any(compute_iou(*pair) for pair in combinations(texts.values(), 2))
    assert all(compute_containment(box, get_image_box(image.size)) == 1 for box in texts.values())


def test_an_explanation_shows_the_subjects_part_between_examples(finch_guide, finch_photo):
    result = finch_guide.identify(finch_photo, explain=True)
    (subject,), photo = result.subjects, Photo(finch_photo)
    evidence = next(evidence for evidence in subject.explanation.parts if evidence.part != "scene")
    box = np.array(subject.regions.get(evidence.part, subject.box), float)
    image = fieldmark.draw(finch_guide, finch_photo, result)

    expected_crops = {
        16: finch_guide.album.picture(evidence.like_first[0], 104),
        (PANEL_WIDTH_PX - 104) // 2: photo.crop(make_square_box(box, photo.size), (104, 104)),
        PANEL_WIDTH_PX - COLUMN_WIDTH_PX - 12: finch_guide.album.picture(
            evidence.like_second[0], 104
        ),
    }
    for x, expected in expected_crops.items():
        left = image.width - PANEL_WIDTH_PX + x
        assert np.array_equal(image.crop((left, 85, left + 104, 189)), expected)


@pytest.fixture
def drawn_texts(monkeypatch):
    texts, draw_text = [], ImageDraw.ImageDraw.text

    def record_and_draw(draw, xy, text, *arguments, **options):
        texts.append(text)
        draw_text(draw, xy, text, *arguments, **options)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record_and_draw)
    return texts


@pytest.mark.parametrize("is_reached", [False, True])
def test_the_subject_limit_is_noted_only_if_reached(keypoint_guide, drawn_texts, is_reached):
    result = make_result("tit").model_copy(update={"max_subjects_reached": is_reached})
    fieldmark.draw(keypoint_guide, Image.new("RGB", (500, 60)), result)
    assert (MAX_SUBJECTS_NOTICE in drawn_texts) == is_reached


def test_200_subjects_get_numbers_a_legend_and_12_panels(keypoint_guide, drawn_texts):
    parts = [Evidence(part="subject", share=1, like_first=[], like_second=[])] * 4
    update = {"explanation": Explanation(first="tit", second="wren", gap=4, parts=parts)}
    subjects = [
        make_boxed_subject((x + 10, y + 25, x + 70, y + 85)).model_copy(update=update)
        for y in range(0, 1000, 100)
        for x in range(0, 1600, 80)
    ]
    photo = Image.new("RGB", (1600, 1000), "gray")
    image = fieldmark.draw(keypoint_guide, photo, Result(photo=None, subjects=subjects))
    for number in range(1, 201):
        assert {str(number), f"{number}: tit 90%"} < set(drawn_texts)
    assert sum(text.startswith("Subject ") for text in drawn_texts) == 12
    is_unchanged = (np.asarray(image)[:1000, :1600] == np.asarray(photo)).all(axis=-1)
    assert is_unchanged.mean() > 0.85
