import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import lxml.html
import numpy as np
import pytest

import fieldmark
from fieldmark.config import PAPER
from fieldmark.datasets.loader import read_collection
from fieldmark.experiments.reproduction import measurements, predictions
from fieldmark.experiments.reproduction.report import draw_consensus_examples
from fieldmark.experiments.reproduction.run import Workspace, format_settings
from fieldmark.keypoints.proposals import select_proposals
from fieldmark.storage.guide_files import write_manifest

SETTINGS = {"photos": 2, "held_out": 1, "teach": 60_000, "seed": 0}
PROPOSAL_COUNT = 20
SMALL_SWEEP = measurements.ExperimentConfig(
    visibility_thresholds=(0.5, 0.99),
    z_score_thresholds=(0.2,),
    proposal_counts=(10,),
    fast_view_budgets=(None, 6),
    paper_view_budgets=(4,),
)


@pytest.fixture(scope="module")
def workspace(paper_guide, keypoint_guide, marked_kinds, tmp_path_factory):
    """A finished run on the stored guides, with few proposals and a small sweep."""
    directory = tmp_path_factory.mktemp("workspace")
    Workspace(directory).claim(format_settings(read_collection(marked_kinds), **SETTINGS))
    shutil.copytree(keypoint_guide.directory, directory / "fast.guide")
    shutil.copytree(paper_guide.directory, directory / "paper.guide")
    preset = paper_guide.manifest.preset
    preset = replace(preset, proposals=replace(preset.proposals, count=PROPOSAL_COUNT))
    manifest = paper_guide.manifest.model_copy(update={"preset": preset})
    write_manifest(directory / "paper.guide", manifest)

    def select_few_proposals(*arguments):
        """The preset's count does not limit the proposals that a given box selects."""
        return select_proposals(*arguments)[:PROPOSAL_COUNT]

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(predictions, "select_proposals", select_few_proposals)
        monkeypatch.setattr(measurements, "CONFIG", SMALL_SWEEP)
        fieldmark.reproduce(marked_kinds, directory, **SETTINGS)
    return directory


@pytest.fixture(scope="module")
def sampled_entry(marked_kinds):
    """A photo of the run's sample, whose predictions are therefore cached."""
    entries = read_collection(marked_kinds).select_test_split().entries
    return entries[np.random.default_rng(SETTINGS["seed"]).permutation(len(entries))[0]]


def read_step(directory, name):
    return json.loads((directory / "steps" / f"{name}.json").read_text())


def read_table(page, heading, table_index=0):
    """Return the cells by row and column title. A "paper" column takes its neighbor's title too."""
    tables = page.xpath("//*[self::h1 or self::h2][starts-with(., $t)]/following::table", t=heading)
    header, *rows = [[cell.text_content() for cell in row] for row in tables[table_index]]
    titles = [
        f"{header[index - 1]}, paper" if title == "paper" else title
        for index, title in enumerate(header)
    ]
    return {row[0]: dict(zip(titles[1:], row[1:], strict=True)) for row in rows}


def format_estimate(estimate):
    values = [100 * estimate[key] for key in ("share", "low", "high")]
    return "{:.1f} ({:.1f} to {:.1f})".format(*values)


def test_the_page_shows_each_measured_and_published_value_in_its_cell(
    workspace, marked_kinds, tmp_path
):
    directory = shutil.copytree(workspace, tmp_path / "workspace")
    rng = np.random.default_rng(0)

    def randomize_estimate(value):
        """A small sample has many equal values, which would hide swapped cells."""
        if value.keys() != {"share", "low", "high"}:
            return value
        return dict(zip(("low", "share", "high"), sorted(rng.random(3)), strict=True))

    for path in sorted(directory.glob("steps/*.json")):
        path.write_text(json.dumps(json.loads(path.read_text(), object_hook=randomize_estimate)))
    html = fieldmark.reproduce(marked_kinds, directory, **SETTINGS).read_text()
    page, localization = lxml.html.fromstring(html), read_step(directory, "localization")
    regions, costs = ["head", "torso"], read_step(directory, "costs")
    conditions = ["True parts", "Box given", "No box"]
    for heading, table_index, rows, columns in [
        ("Table 1", 0, localization["without_box"], ["PCK@0.1", "PCK@0.02", "FVR", "FIR"]),
        ("Table 3", 0, localization["without_box"], [*regions, "body"]),
        ("Table 3", 1, localization["with_box"], regions),
        ("Figure 2", 0, localization["recall"], regions),
        ("Figure 4", 0, read_step(directory, "classification"), conditions),
        ("Accuracy against time", 0, costs, ["Top-1", "PCK@0.05", "body"]),
    ]:
        table = read_table(page, heading, table_index)
        assert list(table) == [row["name"] for row in rows]
        for row in rows:
            for column in columns:
                assert table[row["name"]][column] == format_estimate(row["ours"][column])
    for row in localization["without_box"]:
        expected = format_estimate(row["ours"]["PCK beak"])
        assert read_table(page, "Table 2")["beak"][row["name"]] == expected
    milliseconds = read_table(page, "Accuracy against time")["fast --views 6"]["ms"]
    assert milliseconds == f"{costs[1]['milliseconds']:.0f}"
    question_count = next(
        row["mean_questions"]
        for row in read_step(directory, "simulation")["rows"]
        if (row["start"], row["group"]) == ("weak", "comparison")
    )
    assert read_table(page, "Interviews")["Regions and whole, the paper's user"] == {
        "ours": f"{question_count:.2f}",
        "ours, paper": "9.85",
    }
    assert read_table(page, "Table 3")["Medoid-shift"]["torso, paper"] == "88.7"
    assert read_table(page, "Figure 2")["Top 600"]["head, paper"] == "66.36"
    assert read_table(page, "Figure 4")["head + torso + body"]["True parts, paper"] == "81.5"
    assert all(text in html for text in ("Figure 3", "Figure 5", "PCP and AE are left"))


def test_cached_predictions_equal_those_of_identify(workspace, sampled_entry):
    guide = fieldmark.Guide.open(workspace / "paper.guide")
    (photo,) = predictions.predict_photos(guide, [sampled_entry])
    thresholds = guide.manifest.preset.proposals.without_box
    _, cached = photo.build_pair(guide, *photo.localize_without_box(thresholds, "medoid", 12))
    (fresh,) = next(guide.identify_all([sampled_entry.path], views=12, consensus="medoid")).subjects
    assert (cached.box, cached.keypoints) == (fresh.box, fresh.keypoints)
    assert cached.regions.items() <= fresh.regions.items()


def test_a_second_run_reuses_predictions_and_computes_only_missing_steps(
    run, workspace, marked_kinds, tmp_path, monkeypatch
):
    directory = shutil.copytree(workspace, tmp_path / "workspace")
    for name in ("index.html", "steps/classification.json"):
        (directory / name).unlink()
    monkeypatch.delattr(predictions, "predict_proposals")
    options = ["--photos", SETTINGS["photos"], "--held-out", SETTINGS["held_out"]]
    status, output, _ = run("reproduce", marked_kinds, "-o", directory, *options)
    assert (status, output.strip()) == (0, str(directory / "index.html"))
    assert (directory / "index.html").read_text() == (workspace / "index.html").read_text()


def test_a_directory_with_other_settings_or_files_is_rejected(workspace, marked_kinds, tmp_path):
    (tmp_path / "index.html").write_text("existing")
    for directory in (tmp_path, workspace):
        with pytest.raises(fieldmark.OutputError, match="Choose another directory"):
            fieldmark.reproduce(marked_kinds, directory, **SETTINGS | {"photos": 5})
    assert (tmp_path / "index.html").read_text() == "existing"


def test_a_run_does_not_resume_with_a_changed_collection(workspace, marked_kinds, tmp_path):
    changed = shutil.copytree(marked_kinds, tmp_path / "changed")
    split_path = changed / "train_test_split.txt"
    split_path.write_text(split_path.read_text().replace("1 1", "1 0", 1))
    with pytest.raises(fieldmark.OutputError, match="other settings or photos"):
        fieldmark.reproduce(changed, workspace, **SETTINGS)


def test_an_unreadable_photo_is_logged_and_skipped(workspace, sampled_entry, tmp_path, caplog):
    guide = fieldmark.Guide.open(workspace / "paper.guide")
    missing = replace(sampled_entry, path=tmp_path / "missing.jpg", name="missing.jpg")
    photos = predictions.predict_photos(guide, [missing, sampled_entry])
    assert [photo.entry.name for photo in photos] == [sampled_entry.name]
    assert "missing.jpg" in caplog.text


def test_a_subject_without_visible_keypoints_gives_no_consensus_example():
    photo = SimpleNamespace(annotation=SimpleNamespace(visible=np.zeros(3, bool)))
    sample = SimpleNamespace(photos=[photo])
    assert draw_consensus_examples(sample, PAPER.proposals.without_box) == []


@pytest.mark.slow
def test_a_run_from_scratch_holds_out_photos_and_localizes_and_classifies(marked_kinds, tmp_path):
    page_path = fieldmark.reproduce(marked_kinds, tmp_path, photos=4, held_out=2)
    assert "fast --views 16" in page_path.read_text()
    paper, fast = (fieldmark.Guide.open(tmp_path / f"{name}.guide") for name in ("paper", "fast"))
    assert (paper.info.photos, fast.info.photos) == (25, 27)
    localization, rows = read_step(tmp_path, "localization"), read_step(tmp_path, "classification")
    assert localization["without_box"][1]["ours"]["PCK@0.1"]["share"] > 0.8
    assert [row["name"] for row in rows][-2:] == ["torso + body", "head + torso + body"]
    assert rows[-1]["ours"]["No box"]["share"] >= 0.75
