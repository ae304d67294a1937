import json
import subprocess
import sys

import pytest
from drawn import write_class_directories

DEMO_SCRIPT = """
import sys
from fieldmark.cli.main import main
from fieldmark.experiments import demo

vars(demo).update({overrides})
sys.exit(main(["demo"]) or "torch" in sys.modules)
"""


def test_build_names_its_split_and_exits_1_after_an_unreadable_photo(run, finch_guide, tmp_path):
    write_class_directories(tmp_path / "photos" / "train", 2)
    (tmp_path / "photos" / "train" / "Golden finch" / "bad.png").touch()
    options = "-o", tmp_path / "guide", "--parts-from", finch_guide.directory
    status, out, err = run("build", tmp_path / "photos", *options)
    assert (status, out) == (1, "")
    assert all(text in err for text in ("training part", "bad.png", "too few photos to calibrate"))


def test_info_lists_the_classes(run, finch_guide):
    info = json.loads(run("info", finch_guide.directory, "--json")[1])
    assert info["classes"]["Golden finch"] == 10
    rows = [line.split() for line in run("info", finch_guide.directory)[1].splitlines()]
    assert ["Golden", "finch", "10"] in rows


@pytest.mark.parametrize(
    ("overrides", "photo_count", "min_correct_count"),
    [
        pytest.param({"TRAIN_PHOTOS_PER_CLASS": 2, "TEST_PHOTOS_PER_CLASS": 1}, 6, 3, id="small"),
        pytest.param({}, 12, 10, id="full", marks=pytest.mark.slow),
    ],
)
def test_the_demo_classifies_its_birds_without_torch(
    tmp_path, overrides, photo_count, min_correct_count
):
    script = DEMO_SCRIPT.format(overrides=overrides)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    directory = tmp_path / "fieldmark-demo"
    records = [json.loads(line) for line in (directory / "results.jsonl").read_text().splitlines()]
    is_correct = [
        record["subjects"][0]["candidates"][0]["label"] in record["photo"] for record in records
    ]
    assert sum(is_correct) >= min_correct_count
    assert len(list(directory.glob("annotated/*.jpg"))) == len(records) == photo_count
