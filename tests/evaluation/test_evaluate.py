import json

import pytest

from fieldmark.evaluation.evaluate import match_labels


def test_a_label_maps_to_its_only_matching_class():
    classes = ["Coal Tit", "073.Blue_Jay", "A", "Wren", "wren"]
    expected = {"coal\xa0tit": "Coal Tit", "Blue Jay": "073.Blue_Jay"}
    expected |= {label: label for label in ("a", "wren", "WREN", "Tit")}
    assert match_labels(expected, classes) == expected


@pytest.fixture
def csv_path(finches, tmp_path):
    """Two test photos of each class in upper case, under an unusual header, and a missing one."""
    photos = sorted(finches.glob("test/*/[01].jpg"))
    rows = [f"{photo},{photo.parent.name.upper()}" for photo in photos]
    path = tmp_path / "list.csv"
    path.write_text("\n".join(["photo,Art", *rows, f"{finches}/missing.jpg,GOLDEN FINCH"]))
    return path


OPTIONS = ["--label-column", "Art", "--skip-missing", "--json"]


def test_evaluate_scores_respelled_labels(run, finch_guide, csv_path):
    status, output, _ = run("evaluate", finch_guide.directory, csv_path, *OPTIONS)
    metrics = json.loads(output)
    expected_count = 2 * len(finch_guide.info.classes)
    assert (status, metrics["names"]["photos"], metrics["unknown_labels"]) == (
        0,
        expected_count,
        {},
    )


def test_simulate_matches_respelled_labels(run, finch_guide, csv_path):
    arguments = ["--start", "photo", "--compare", 0, *OPTIONS]
    status, output, _ = run("simulate", finch_guide.directory, csv_path, *arguments)
    assert status == 0
    assert json.loads(output)["rows"][0]["photos"] == 2 * len(finch_guide.info.classes)


def test_reproduce_accepts_the_csv_options(run, csv_path, tmp_path):
    status, _, errors = run("reproduce", csv_path, "-o", tmp_path / "run", *OPTIONS[:-1])
    assert status == 2
    assert "need keypoints and a test split" in errors
