"""Full builds on ten species of CUB. The bounds leave room for other processors."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fieldmark
from fieldmark.datasets.loader import read_collection
from fieldmark.utils.boxes import compute_iou

pytestmark = pytest.mark.slow


def test_birds_and_their_parts_are_found_and_named(bird_guide, ten_species):
    figures = fieldmark.evaluate(bird_guide, ten_species).figures
    assert figures.in_guide == 0
    assert figures.names.top1 > 0.96
    assert figures.names.known > 0.88
    assert figures.keypoints.pck["0.1"] > 0.93
    assert figures.keypoints.fvr < 0.25
    assert figures.keypoints.fir < 0.06
    assert min(figures.boxes[name] for name in ("head", "torso", "body")) > 0.88


def test_coordinates_are_those_of_the_upright_photo_at_full_size(bird_guide, ten_species):
    small = Image.open(min(ten_species.glob("images/*/*.jpg")))
    exif, content = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    rotated = small.resize((small.width * 8, small.height * 8)).transpose(Image.Transpose.ROTATE_90)
    rotated.save(content, "JPEG", exif=exif, quality=95)

    reference, large = bird_guide.identify_all([small, content.getvalue()])

    assert (large.width, large.height) == (small.width * 8, small.height * 8)
    first, second = reference.subjects[0], large.subjects[0]
    assert first.candidates[0].label == second.candidates[0].label
    assert compute_iou(np.array(first.box) * 8.0, np.array(second.box, float)) > 0.9
    assert abs(first.keypoints["beak"].x - second.keypoints["beak"].x / 8) < 4


def test_labels_alone_give_the_subject_and_its_regions(ten_species, tmp_path):
    guide = fieldmark.build(ten_species, tmp_path / "guide", keypoints=False)
    figures = fieldmark.evaluate(guide, ten_species).figures
    assert figures.keypoints is None
    assert figures.names.top1 > 0.96
    assert figures.boxes["body"] > 0.92
    assert figures.region_nmi > 0.52


def test_a_larger_backbone_boxes_the_subject_from_labels_alone(ten_species, tmp_path):
    entries = {entry.path.name: entry for entry in read_collection(ten_species).entries[::20]}
    for index, entry in enumerate(entries.values()):
        (directory := tmp_path / "photos" / f"kind {index // 6}").mkdir(parents=True, exist_ok=True)
        shutil.copy(entry.path, directory)
    guide = fieldmark.build(tmp_path / "photos", tmp_path / "guide", backbone="base")
    overlaps = [
        compute_iou(np.array(photo.box, float), entries[Path(photo.name).name].annotation.box)
        for photo in guide.album.photos
    ]
    assert np.mean(overlaps) > 0.7


def test_a_guide_with_keypoints_has_discovered_regions_too(bird_guide):
    assert bird_guide.info.regions[:4] == ["head", "torso", "region-1", "region-2"]
    assert bird_guide.info.close_ups == ["head"]


def test_regions_that_are_cut_away_are_absent(bird_guide, ten_species):
    entries = read_collection(ten_species).select_test_split().entries[::5]
    eye_presences, lower_halves = [], []
    for entry, result in zip(
        entries, bird_guide.identify_all(entry.path for entry in entries), strict=True
    ):
        regions, image = result.subjects[0].regions, Image.open(entry.path)
        if "head" in regions and (neck := regions["head"][3] + 20) < entry.annotation.box[3] - 60:
            eye_presences.append(result.subjects[0].presence["region-1"])
            lower_halves.append(image.crop((0, neck, *image.size)))
    headless_presences = [
        result.subjects[0].presence for result in bird_guide.identify_all(lower_halves)
    ]
    assert len(eye_presences) > 10
    assert np.mean(eye_presences) > 0.85
    assert np.mean([presence["region-1"] for presence in headless_presences]) < 0.35
    assert np.mean([presence["head"] for presence in headless_presences]) < 0.35
