"""Commands on a guide whose detections are scripted."""

import csv
import json

import lxml.html
import pytest
from PIL import Image
from scripted import make_boxed_subject

from fieldmark import Guide
from fieldmark.results import Result

LABELS = ["001.Golden finch", "002.Red-capped finch", "003.Spotted finch"]
BOXES = [(10, 10, 50, 50), (60, 10, 100, 50), (110, 10, 150, 50)]


@pytest.fixture
def collection(tmp_path, monkeypatch):
    """Two photos with a subject of each class, which the guide finds up to `max_subjects`."""

    def identify_all(_, photos, *, max_subjects, **__):
        subjects = list(map(make_boxed_subject, BOXES, LABELS, strict=True))
        for photo in photos:
            yield Result(
                photo=str(photo),
                subjects=subjects[:max_subjects],
                max_subjects_reached=max_subjects < len(subjects),
            )

    monkeypatch.setattr(Guide, "identify_all", identify_all)
    (directory := tmp_path / "sheets").mkdir()
    for image_id in (1, 2):
        Image.new("L", (160, 60), image_id).save(directory / f"{image_id}.png")
    annotations = [
        {"id": 10 * image_id + index, "image_id": image_id, "category_id": index}
        | {"bbox": [left, top, right - left, bottom - top]}
        for image_id in (1, 2)
        for index, (left, top, right, bottom) in enumerate(BOXES)
    ]
    content = {
        "images": [{"id": image_id, "file_name": f"{image_id}.png"} for image_id in (1, 2)],
        "categories": [{"id": index, "name": name} for index, name in enumerate(LABELS)],
        "annotations": annotations,
    }
    (directory / "annotations.json").write_text(json.dumps(content))
    return directory


def test_identify_warns_once_and_marks_the_rows(run, keypoint_guide, collection, tmp_path):
    command = "identify", keypoint_guide.directory, collection
    status, _, errors = run(*command, "--max-subjects", 2, "-o", tmp_path / "out.csv")
    assert status == 0
    assert errors.count("limit of 2 subjects: 2, such as") == 1
    assert "Raise --max-subjects" in errors
    rows = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert [row["max_subjects_reached"] for row in rows] == ["True"] * 4
    assert "limit" not in run(*command)[2]


def test_an_invalid_limit_writes_no_file(run, keypoint_guide, collection, tmp_path):
    arguments = collection, "--max-subjects", 0, "-o", tmp_path / "out.csv"
    status, _, errors = run("identify", keypoint_guide.directory, *arguments)
    assert (status, list(tmp_path.glob("out*"))) == (2, [])
    assert "--max-subjects must be between 1 and" in errors


def test_evaluate_counts_subjects_past_the_limit_as_missed(run, keypoint_guide, collection):
    command = "evaluate", keypoint_guide.directory, collection, "--json"
    _, output, errors = run(*command, "--max-subjects", 1)
    metrics = json.loads(output)
    assert (metrics["missed_subjects"], metrics["max_subjects_reached"]) == (4, ["1.png", "2.png"])
    assert metrics["names"]["top1"] == metrics["detection"]["recall"] == pytest.approx(1 / 3)
    assert metrics["boxes"]["body"] == pytest.approx(1 / 3)
    assert "Raise --max-subjects" in errors
    assert json.loads(run(*command)[1])["names"]["top1"] == 1
    assert json.loads(run(*command, "--given-box")[1])["detection"] is None


def test_the_terminal_and_the_report_show_detection_and_the_weakest_class_first(
    run, keypoint_guide, collection, tmp_path
):
    arguments = collection, "--max-subjects", 2, "--report", tmp_path / "report.html"
    output = run("evaluate", keypoint_guide.directory, *arguments)[1]
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert {"Missed subjects 2", "Detection precision 100.0%"} < set(lines)
    assert lines[-3] == f"{LABELS[2]} n/a 0.0% 2 2"
    page = lxml.html.fromstring((tmp_path / "report.html").read_text())
    assert page.xpath("//tr[th='Detection recall']/td/text()") == ["66.7%"]
    cells = page.xpath("//table[@id='classes']/tr[2]/*/text()")
    assert cells == [LABELS[2], "n/a", "0.0%", "2", "2"]
