"""Results without a model: a result factory, and a stub guide that classifies by gray level."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from fieldmark.datasets.records import Annotation, Entry
from fieldmark.guide.info import Info
from fieldmark.results import Candidate, Keypoint, Result, Subject

LABELS_BY_GRAY_LEVEL = [["tit"], ["wren", "tit"], [], ["robin"]]


def make_result(*labels, photo="a.jpg", known=True, off_list=False):
    """Return a result with a subject for each label, each 100 pixels right of the previous."""

    def make_subject(label, left):
        return Subject(
            box=(left + 1, 2, left + 30, 40),
            known=known,
            novelty=0.1,
            off_list=off_list,
            candidates=[
                Candidate(label=label, probability=0.9),
                Candidate(label="wren", probability=0.1),
            ],
            keypoints={
                "beak": Keypoint(x=left + 5, y=6, confidence=0.8, visible=True),
                "left eye": Keypoint(x=left + 7, y=-8, confidence=0.2, visible=False),
            },
            regions={"head": (left + 3, 4, left + 9, 10)},
        )

    subjects = [make_subject(label, 100 * index) for index, label in enumerate(labels)]
    return Result(photo=str(photo), width=500, height=60, subjects=subjects)


def make_boxed_subject(box, label="tit", score=0.5):
    """Return a subject without parts."""
    candidates = [Candidate(label=label, probability=0.9)]
    return Subject(
        box=box, score=score, known=True, novelty=0, candidates=candidates, keypoints={}, regions={}
    )


def make_boxed_entry(box, label="tit", crowd_boxes=()):
    """Return a ground-truth entry without keypoints, and without an annotation if `box` is None."""
    annotation, mask = None, np.zeros(0, bool)
    if box is not None:
        annotation = Annotation(np.array(box, float), np.zeros((0, 2)), mask, mask)
    return Entry(Path("a.jpg"), "a.jpg", label, annotation=annotation, crowd_boxes=crowd_boxes)


class ScriptedGuide:
    """Records each photo's name in `identified`, after calling `on_photo` with its index."""

    def __init__(self, on_photo=lambda _: None):
        self.on_photo, self.identified, self.fingerprint = on_photo, [], "first"
        classes = {"tit": 1, "wren": 1, "robin": 1}
        self.info = Info.model_construct(classes=classes, keypoints=["beak"], regions=[])

    def identify_all(self, photos, **_):
        for photo in photos:
            self.on_photo(len(self.identified))
            self.identified.append(photo.name)
            yield _identify_photo(photo)


def _identify_photo(photo):
    try:
        with Image.open(photo) as image:
            level = image.getpixel((0, 0))
    except OSError:
        return Result(photo=str(photo), error="junk")
    subjects = [
        Subject(
            box=(1, 2, 30, 4),
            known=label != "robin",
            novelty=level / 255,
            candidates=[Candidate(label=label, probability=1 / (3 + level))],
            keypoints={"beak": Keypoint(x=level / 7, y=2, confidence=1, visible=True)},
            regions={},
        )
        for label in LABELS_BY_GRAY_LEVEL[level % len(LABELS_BY_GRAY_LEVEL)]
    ]
    return Result(photo=str(photo), width=200, height=8, subjects=subjects)


def write_photo(path, gray_level):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (200, 8), gray_level).save(path)
    os.utime(path, (1e9 + gray_level,) * 2)


def write_photos(directory, count=8):
    for index in range(count):
        write_photo(Path(directory) / f"day {index // 4}" / f"{index % 4}.png", index)


def read_files(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}
