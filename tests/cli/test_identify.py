import csv
import json
import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import fieldmark
from fieldmark.results import Candidate, Keypoint, Result, Subject


@pytest.fixture
def photo_directory(finch_photo, tmp_path):
    for name in ("a.jpg", "day 2/a.jpg"):
        (tmp_path / "trip" / name).parent.mkdir(exist_ok=True)
        shutil.copy(finch_photo, tmp_path / "trip" / name)
    return tmp_path / "trip"


def test_results_are_json_lines_with_the_fixed_fields(run, finch_guide, finch_photo):
    status, out, err = run("identify", finch_guide.directory, finch_photo, "--top", 2)
    record = json.loads(out)
    assert (status, err) == (0, "")
    assert list(record) == ["photo", "width", "height", "error", "subjects"]
    assert list(record["subjects"][0])[:6] == [
        "box",
        "known",
        "novelty",
        "candidates",
        "keypoints",
        "regions",
    ]
    assert len(record["subjects"][0]["candidates"]) == 2


def test_a_terminal_gets_a_table(run, finch_guide, finch_photo, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    header, line = run("identify", finch_guide.directory, finch_photo)[1].splitlines()
    assert header.split()[:2] == ["Photo", "Name"]
    assert line.count("Golden finch") == 2


def test_a_batch_continues_after_unreadable_photos(run, finch_guide, photo_directory, tmp_path):
    (photo_directory / "b.jpg").write_text("junk")
    output = tmp_path / "new" / "out.jsonl"
    status, out, err = run(
        "identify", finch_guide.directory, photo_directory, tmp_path / "gone.jpg", "-o", output
    )
    records = [json.loads(line) for line in output.read_text().splitlines()]
    assert (status, out) == (1, "")
    assert [bool(record["error"]) for record in records] == [False, True, False, True]
    assert "b.jpg" in err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8_is_escaped(run, finch_guide, photo_directory):
    (photo_directory / "a.jpg").rename(photo_directory / os.fsdecode(b"caf\xe9.jpg"))
    status, out, _ = run("identify", finch_guide.directory, photo_directory)
    assert status == 0
    assert json.loads(out.splitlines()[0])["photo"].endswith(r"caf\xe9.jpg")


def test_results_replace_a_file_only_with_overwrite(run, finch_guide, photo_directory, tmp_path):
    (output := tmp_path / "out.csv").write_text("existing")
    assert run("identify", finch_guide.directory, photo_directory, "-o", output)[0] == 2
    assert output.read_text() == "existing"
    assert (
        run("identify", finch_guide.directory, photo_directory, "-o", output, "--overwrite")[0] == 0
    )
    assert len(output.read_text().splitlines()) == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-o", "out.json"], "this guide has none"),
        (["-o", "out.csv", "--format", "dlc"], "this guide has none"),
        (["--format", "dlc"], "Name it with -o"),
        (["-o", "out.csv", "--only", "Goldn finch"], "Golden finch"),
        (["-o", "out.csv", "--names-only", "--explain"], "Leave out --names-only"),
        (["-o", "out.csv", "--device", "abacus"], "abacus"),
    ],
)
def test_invalid_options_fail_before_any_work(
    run, finch_guide, photo_directory, monkeypatch, options, cause
):
    monkeypatch.chdir(photo_directory.parent)
    status, out, err = run(
        "identify", finch_guide.directory, photo_directory, "--draw", "drawn", *options
    )
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err
    assert os.listdir() == ["trip"]


def test_only_the_photos_of_the_annotations_are_identified(
    run, finch_guide, photo_directory, tmp_path, monkeypatch
):
    identified = []
    subject = Subject(
        box=(0, 0, 9, 9),
        known=True,
        novelty=0,
        candidates=[Candidate(label="Golden finch", probability=1)],
        keypoints={"beak": Keypoint(x=1, y=2, confidence=1, visible=True)},
        regions={},
    )

    def identify_all(photos, **_):
        identified.extend(photos)
        return (Result(photo=str(photo), subjects=[subject]) for photo in identified)

    guide = fieldmark.Guide.open(finch_guide.directory)
    guide.info = guide.info.model_copy(update={"keypoints": ["beak"]})
    guide.identify_all = identify_all
    monkeypatch.setattr(fieldmark.Guide, "open", lambda *_, **__: guide)
    annotations = {
        "images": [{"id": 8, "file_name": "day 2/a.jpg"}],
        "categories": [{"id": 3, "name": "bird", "keypoints": ["beak"]}],
    }
    (ids := tmp_path / "ids.json").write_text(json.dumps(annotations), "utf-8-sig")
    status, _, err = run(
        "identify", guide.directory, photo_directory, "-o", tmp_path / "out.json", "--ids", ids
    )
    (record,) = json.loads((tmp_path / "out.json").read_text())
    assert (status, record["image_id"], record["category_id"]) == (0, 8, 3)
    assert identified == [photo_directory / "day 2" / "a.jpg"]
    assert "does not list: 1" in err


def test_images_and_copies_replace_nothing_and_are_not_read_as_inputs(
    run, finch_guide, photo_directory
):
    (photo_directory / "out").mkdir()
    (photo_directory / "out" / "a.jpg").write_text("existing")
    options = "--draw", photo_directory / "out", "--sort", photo_directory / "sorted", "--xmp"
    for _ in range(2):
        assert (
            len(run("identify", finch_guide.directory, photo_directory, *options)[1].splitlines())
            == 2
        )
    files = {
        path.relative_to(photo_directory).as_posix()
        for path in photo_directory.rglob("*")
        if path.is_file()
    }
    assert files - {"a.jpg", "day 2/a.jpg", "out/a.jpg"} == {
        *("out/a-2.jpg", "out/day 2/a.jpg", "a.jpg.xmp", "day 2/a.jpg.xmp"),
        *("sorted/Golden finch/a.jpg", "sorted/Golden finch/a.jpg.xmp"),
    }
    assert (photo_directory / "out" / "a.jpg").read_text() == "existing"


def test_a_checklist_reaches_the_results(run, finch_guide, finch_photo, tmp_path):
    (prior := tmp_path / "prior.csv").write_text("label,weight\nGolden finch,1\nSpotted finch,9\n")

    def compute_odds(*options):
        (subject,) = json.loads(run("identify", finch_guide.directory, finch_photo, *options)[1])[
            "subjects"
        ]
        probabilities = {
            candidate["label"]: candidate["probability"] for candidate in subject["candidates"]
        }
        return probabilities.get("Spotted finch", 0) / probabilities["Golden finch"]

    assert compute_odds("--only", "golden finch,red-capped finch") == pytest.approx(
        compute_odds() / 10
    )
    assert compute_odds("--prior", prior) == pytest.approx(9 * compute_odds())


def test_a_checklist_with_unknown_names_logs_one_line(run, finch_guide, finch_photo):
    photos = finch_photo, finch_photo.with_name("1.jpg")
    status, out, err = run(
        "identify", finch_guide.directory, *photos, "--only", "Dodo,golden finch"
    )
    assert (status, len(out.splitlines())) == (0, 2)
    assert err == (
        "The checklist matches 1 of the guide's 3 classes. "
        "Ignoring 1 name that the guide lacks: 'Dodo'.\n"
    )


def test_names_only_results_can_be_drawn(run, finch_guide, finch_photo, tmp_path):
    options = "--names-only", "--device", "cpu", "--draw", tmp_path
    status, out, _ = run("identify", finch_guide.directory, finch_photo, *options)
    assert (status, json.loads(out)["subjects"][0]["regions"]) == (0, {})
    assert os.listdir(tmp_path) == [finch_photo.name]


def test_a_run_that_fails_keeps_the_old_results(run, finch_guide, photo_directory, tmp_path):
    damaged_guide = shutil.copytree(
        finch_guide.directory, tmp_path / "broken", ignore=shutil.ignore_patterns("*.jpg")
    )
    (tmp_path / "old.jsonl").write_text("existing")
    for name in ("old.jsonl", "new.jsonl"):
        assert (
            run(
                "identify",
                damaged_guide,
                photo_directory,
                "--draw",
                tmp_path / "out",
                "-o",
                tmp_path / name,
                "--overwrite",
            )[0]
            == 2
        )
    assert [path.read_text() for path in tmp_path.glob("*.jsonl")] == ["existing"]
    assert "damaged" in run("info", damaged_guide)[2]


def test_a_closed_pipe_ends_the_run_quietly(finch_guide, finch_photo):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fieldmark", "identify", finch_guide.directory, finch_photo]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b"")


def test_a_checklist_adds_its_csv_columns(run, finch_guide, finch_photo, tmp_path):
    output = tmp_path / "out.csv"
    run("identify", finch_guide.directory, finch_photo, "--only", "Golden finch", "-o", output)
    assert ",off_list,label without checklist," in output.read_text(encoding="utf-8")


def test_compare_saves_the_sheet_and_prints_its_record(run, finch_guide, tmp_path):
    status, out, _ = run(
        "compare", finch_guide.directory, "golden", "spotted", "-o", tmp_path / "a.png", "--json"
    )
    assert status == 0
    comparison = finch_guide.compare("golden", "spotted")
    assert json.loads(out) == comparison.model_dump(mode="json")
    assert len(comparison.regions) > 2
    expected = fieldmark.draw_comparison(finch_guide, comparison)
    assert np.array_equal(Image.open(tmp_path / "a.png"), expected)


def test_drawn_images_have_explanations_and_records_only_with_explain(
    run, finch_guide, finch_photo, tmp_path
):
    plain = json.loads(run("identify", finch_guide.directory, finch_photo, "--draw", tmp_path)[1])
    explained = json.loads(run("identify", finch_guide.directory, finch_photo, "--explain")[1])
    assert explained["subjects"][0].pop("explanation")["parts"]
    assert explained == plain
    result = finch_guide.identify(finch_photo, explain=True)
    expected = np.asarray(fieldmark.draw(finch_guide, finch_photo, result), float)
    assert np.abs(np.asarray(Image.open(tmp_path / finch_photo.name)) - expected).mean() < 3  # JPEG


def test_csv_has_a_contribution_for_each_part(run, finch_guide, finch_photo, tmp_path):
    run("identify", finch_guide.directory, finch_photo, "--explain", "-o", tmp_path / "out.csv")
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    contributions = [
        float(value) for column, value in row.items() if column.endswith(" share") and value
    ]
    assert sum(contributions) == pytest.approx(
        math.log(float(row["probability"]) / float(row["probability 2"]))
    )
