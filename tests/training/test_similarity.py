import shutil

import numpy as np
import pytest
from synthetic_judgments import generate_judgments, sample_coordinates, write_json_lines

import fieldmark


def measure_agreement(guide, directory, judgments, region=None):
    """Return the fraction of `judgments` whose first pick is the guide's most similar tile."""

    def is_predicted(judgment):
        shown = [directory / name for name in judgment["shown"]]
        similarities = guide.similarity(directory / judgment["reference"], shown, region)
        return judgment["shown"][similarities.argmax()] == judgment["picked"][0]

    return np.mean([is_predicted(judgment) for judgment in judgments])


def test_learning_changes_only_the_metric_of_the_judged_region(own_guide, finches, tmp_path):
    coordinates, region = sample_coordinates(own_guide), own_guide.info.regions[0]
    photos = [finches / name for name in coordinates]
    subject_similarities = own_guide.similarity(photos[0], photos)
    judgments = generate_judgments(coordinates, 1200, region=region)
    (report,) = own_guide.learn(write_json_lines(tmp_path / "in.jsonl", judgments)).regions
    assert (report.region, report.replaced) == (region, True)
    assert report.after > report.before + 0.3
    held_out = list(generate_judgments(coordinates, 60, seed=1))
    for guide in (own_guide, fieldmark.Guide.open(own_guide.directory)):
        assert measure_agreement(guide, finches, held_out, region) > 0.6
    assert own_guide.similarity(photos[0], photos) == pytest.approx(subject_similarities)


def test_a_learned_class_position_generalizes_to_unseen_photos(own_guide, finches, tmp_path):
    labels = list(own_guide.info.classes)
    photos = [next((finches / "test" / label).iterdir()) for label in labels]
    farthest = 1 + own_guide.similarity(photos[0], photos[1:]).argmin()
    by_label = dict(zip(labels, [0, 3, 3], strict=True)) | {labels[farthest]: 1}
    coordinates = {
        photo.name: by_label[photo.name.split("/")[1]] for photo in own_guide.album.photos
    }
    judgments = generate_judgments(coordinates, 800, tile_count=3)
    own_guide.learn(write_json_lines(tmp_path / "in.jsonl", judgments))
    assert 1 + own_guide.similarity(photos[0], photos[1:]).argmax() == farthest


def test_external_photos_are_fitted_and_identified_after_a_move(own_guide, finches, tmp_path):
    directory, rng = finches / "test", np.random.default_rng(0)
    names = [path.relative_to(directory).as_posix() for path in sorted(directory.glob("*/*"))]
    coordinates = {name: rng.random() for name in names}
    path = write_json_lines(tmp_path / "in.jsonl", generate_judgments(coordinates, 800))
    own_guide.judgments.import_file(path, photos=directory)
    moved = shutil.copytree(directory, tmp_path / "moved")
    held_out = list(generate_judgments(coordinates, 60, seed=1))
    assert measure_agreement(own_guide, moved, held_out) < 0.4
    own_guide.learn()
    assert measure_agreement(own_guide, moved, held_out) > 0.7


def test_noise_does_not_replace_a_model(own_guide, finches, tmp_path):
    coordinates = sample_coordinates(own_guide)
    photos = [finches / name for name in coordinates]
    own_guide.learn(write_json_lines(tmp_path / "in.jsonl", generate_judgments(coordinates, 1000)))
    expected_ranking = np.argsort(own_guide.similarity(photos[0], photos))
    assert not own_guide.learn().regions[0].replaced
    noise = [
        judgment | {"picked": judgment["shown"][:2]}
        for judgment in generate_judgments(coordinates, 600, seed=2)
    ]
    (report,) = own_guide.learn(write_json_lines(tmp_path / "noise.jsonl", noise)).regions
    assert report.after >= report.before
    assert not report.replaced
    assert (np.argsort(own_guide.similarity(photos[0], photos)) == expected_ranking).all()


def test_too_few_judgments_are_stored_but_not_fitted(own_guide, tmp_path):
    judgments = generate_judgments(sample_coordinates(own_guide), 8)
    lesson = own_guide.learn(write_json_lines(tmp_path / "in.jsonl", judgments))
    assert lesson.to_table()[1][-1] == "too few judgments"
    assert len(own_guide.judgments) == 8
    assert not fieldmark.Guide.open(own_guide.directory).manifest.similarity


def test_the_subject_metric_is_refitted_when_the_close_up_region_changes(paper_guide, tmp_path):
    guide = fieldmark.Guide.open(shutil.copytree(paper_guide.directory, tmp_path / "guide"))
    judgments = generate_judgments(sample_coordinates(guide), 600)
    guide.learn(write_json_lines(tmp_path / "in.jsonl", judgments))
    before = guide.edit_regions(drop=[guide.info.regions[-1]]).region_metrics.get_model("subject")
    edited = guide.edit_regions(drop=["head"])
    assert (list(edited.manifest.similarity), len(edited.judgments)) == (["subject"], 600)
    after = edited.region_metrics.get_model("subject")
    assert not np.allclose(before.space.detail_axes, after.space.detail_axes)
