import json

from synthetic_judgments import write_json_lines


def make_judgment(question, person):
    tiles = sorted(
        question["tiles"], key=lambda tile: tile["label"] != question["reference"]["label"]
    )
    return {
        "reference": question["reference"]["photo"],
        "shown": [tile["photo"] for tile in question["tiles"]],
        "picked": [tiles[0]["photo"]],
        "region": question["region"],
        "person": person,
        "seconds": 3 if question["region"] else 5,
    }


def test_a_study_goes_from_survey_to_report_and_export(run, own_guide, tmp_path):
    guide = own_guide.edit_regions(rename={own_guide.info.regions[0]: "<b>cap"}).directory
    questions = map(json.loads, run("survey", guide, 40, "--study")[1].splitlines())
    lines = [make_judgment(question, person) for question in questions for person in range(3)]
    path, report = write_json_lines(tmp_path / "in.jsonl", lines), tmp_path / "report.html"
    status, out, _ = run("learn", guide, path, "--report", report)
    rows = {line[:24].strip(): line[24:].split() for line in out.splitlines()}
    assert (status, rows["Maximum agreement"]) == (0, ["100%", "100%"])
    html = report.read_text()
    assert "&lt;b&gt;cap" in html
    assert "<b>cap" not in html
    assert "No data" not in html
    assert "data:image/jpeg" in html  # a region's map
    exported = [json.loads(line) for line in run("judgments", guide)[1].splitlines()]
    assert exported == [line | {"ordered": True} for line in lines]


def test_learning_from_nothing_or_a_bad_file_fails_in_one_line(run, own_guide, tmp_path):
    (tmp_path / "bad.jsonl").write_text("reference,shown\n")
    for arguments, cause in [([], "no judgments"), ([tmp_path / "bad.jsonl"], "line 1")]:
        status, out, err = run("learn", own_guide.directory, *arguments)
        assert (status, out, err.count("\n")) == (2, "", 1)
        assert cause in err
