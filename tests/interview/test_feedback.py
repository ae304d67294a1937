import json
import shutil

import numpy as np
import pytest
from synthetic_judgments import write_json_lines

import fieldmark
from fieldmark import JudgmentError
from fieldmark.utils.boxes import compute_iou

REFERENCE = "train/Golden finch/0.jpg"
PICKED, UNPICKED = "train/Spotted finch/1.jpg", "train/Spotted finch/2.jpg"
LINE = {
    "reference": REFERENCE,
    "shown": [UNPICKED, PICKED],
    "picked": [PICKED],
    "person": 7,
    "seconds": 4.5,
}


def export_judgments(guide):
    return [judgment.model_dump(exclude_defaults=True) for judgment in guide.judgments]


def test_an_import_round_trips_and_is_idempotent(own_guide, tmp_path):
    region = own_guide.info.regions[0]
    lines = [LINE, LINE, LINE | {"picked": [], "region": region, "person": "Åsa", "ordered": False}]
    path = write_json_lines(tmp_path / "in.jsonl", lines)
    assert [own_guide.judgments.import_file(path) for _ in range(2)] == [3, 0]
    assert export_judgments(own_guide) == lines
    fieldmark.write_judgments(own_guide.judgments, tmp_path / "out.jsonl")
    assert own_guide.judgments.import_file(tmp_path / "out.jsonl") == 0


def test_a_file_saved_on_windows_gives_the_same_judgments(own_guide, tmp_path):
    text = json.dumps(LINE | {"note": "extra"}).replace("/", "\\\\")
    (tmp_path / "in.jsonl").write_bytes(f"\ufeff{text}\r\n\r\n".encode())
    own_guide.judgments.import_file(tmp_path / "in.jsonl")
    assert export_judgments(own_guide) == [LINE]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"reference": ', "one JSON object"),
        ("[" * 5000, "one JSON object"),
        ("x" * 200_000, "too long"),
        (LINE | {"picked": [REFERENCE]}, "picked but not shown"),
        (LINE | {"shown": [PICKED, PICKED]}, "twice"),
        (LINE | {"shown": [PICKED]}, "shown"),
        (LINE | {"seconds": -1}, "seconds"),
        (LINE | {"regoin": "head"}, "misspelling of 'region'"),
        (LINE | {"region": "antenna"}, "no region 'antenna'"),
        (LINE | {"reference": "missing.jpg"}, "'missing.jpg' is not a photo of the guide"),
        (LINE | {"reference": "../a.jpg"}, "below the directory"),
        ({"reference": REFERENCE, "shown": [PICKED, UNPICKED]}, "picked"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_invalid_line_is_reported_and_nothing_is_imported(own_guide, tmp_path, line, cause):
    path = tmp_path / "in.jsonl"
    path.write_text(
        f"{json.dumps(LINE)}\n\n{line if isinstance(line, str) else json.dumps(line)}\n"
    )
    with pytest.raises(JudgmentError, match=f"line 3: .*{cause}"):
        own_guide.judgments.import_file(path)
    assert len(own_guide.judgments) == 0


def test_photos_are_identified_by_content(own_guide, finches, tmp_path):
    write_json_lines(tmp_path / "first.jsonl", [LINE])
    shutil.copy(finches / REFERENCE, tmp_path / "renamed.jpg")
    write_json_lines(tmp_path / "second.jsonl", [LINE | {"reference": "renamed.jpg"}])
    own_guide.judgments.import_file(tmp_path / "first.jsonl")
    assert own_guide.judgments.import_file(tmp_path / "second.jsonl", photos=tmp_path) == 0


def test_an_unreadable_external_photo_reports_its_line(own_guide, tmp_path):
    (tmp_path / "corrupt.jpg").write_bytes(b"corrupt")
    path = write_json_lines(tmp_path / "in.jsonl", [LINE, LINE | {"reference": "corrupt.jpg"}])
    with pytest.raises(JudgmentError, match=r"line 2: .*corrupt\.jpg"):
        own_guide.judgments.import_file(path, photos=tmp_path)
    assert len(own_guide.judgments) == 0


def test_a_missing_photo_directory_is_reported_by_parameter_name(own_guide, tmp_path):
    path = write_json_lines(tmp_path / "in.jsonl", [LINE])
    with pytest.raises(JudgmentError, match=r"`photos` must be .*missing"):
        own_guide.judgments.import_file(path, photos=tmp_path / "missing")


def test_an_answer_to_a_survey_keeps_its_person_time_and_tile_order(own_guide):
    (question,) = own_guide.survey(1, regions=own_guide.info.regions[:1])
    own_guide.judgments.add(question, [4, 0], person="Ann", seconds=3)
    (stored,) = fieldmark.Guide.open(own_guide.directory).judgments
    assert stored.shown == [tile.photo for tile in question.tiles]
    assert stored.picked == [stored.shown[4], stored.shown[0]]
    assert (stored.region, stored.person, stored.seconds) == (question.region, "Ann", 3)


def test_judgments_survive_renaming_and_dropping_their_region(own_guide, tmp_path):
    first, second = own_guide.info.regions[:2]
    path = write_json_lines(
        tmp_path / "in.jsonl", [LINE | {"region": name} for name in (first, second)]
    )
    own_guide.judgments.import_file(path)
    edited = own_guide.edit_regions(rename={first: "cap"}, drop=own_guide.info.regions[1:])
    assert [judgment.region for judgment in edited.judgments] == ["cap", second]
    assert edited.judgments.import_file(path) == 0
    assert edited.learn().unused == 1


def test_a_region_name_is_not_matched_as_a_substring(own_guide, tmp_path):
    first, second = own_guide.info.regions[:2]
    (question,) = own_guide.edit_regions(rename={first: "head"}).survey(1, regions=["head"])
    edited = own_guide.edit_regions(rename={"head": "cap", second: "back of head"})
    with pytest.raises(JudgmentError, match="no region 'head'"):
        edited.judgments.import_file(
            write_json_lines(tmp_path / "a.jsonl", [LINE | {"region": "head"}])
        )
    edited.judgments.add(question, [0])
    assert [judgment.region for judgment in edited.judgments] == ["cap"]
    with pytest.raises(JudgmentError, match="no longer has that region"):
        edited.edit_regions(drop=edited.info.regions).judgments.add(question, [0])


def test_an_export_round_trips_after_its_names_are_reassigned(own_guide, finches, tmp_path):
    first, second, *others = own_guide.info.regions
    (tmp_path / REFERENCE).parent.mkdir(parents=True)
    shutil.copy(finches / "test" / "Golden finch" / "0.jpg", tmp_path / REFERENCE)
    shutil.copy(finches / PICKED, tmp_path / "copy.jpg")
    line = LINE | {"region": first, "shown": [UNPICKED, PICKED, "copy.jpg"]}
    own_guide.judgments.import_file(
        write_json_lines(tmp_path / "in.jsonl", [line]), photos=tmp_path
    )
    edited = own_guide.edit_regions(drop=[first, *others], rename={second: first})
    fieldmark.write_judgments(edited.judgments, tmp_path / "out.jsonl")
    assert edited.judgments.import_file(tmp_path / "out.jsonl") == 0
    assert [judgment.shown for judgment in edited.judgments] == [[UNPICKED, PICKED]]


def test_each_answer_of_an_interview_is_stored_once(own_guide):
    interview, added_counts = own_guide.interview(None), []
    for label in own_guide.info.classes:
        interview.answer([0])
        added_counts.append(own_guide.judgments.add_interview(interview, label, person=label))
    assert (
        sum(added_counts)
        == len({(judgment.region, *judgment.shown) for judgment in own_guide.judgments})
        >= 2
    )
    with pytest.raises(JudgmentError, match=r"person: .*at most 200"):
        own_guide.judgments.add_interview(interview, label, person="x" * 300)


@pytest.mark.slow
def test_judgments_and_region_names_survive_a_rebuild_with_more_photos(
    own_guide, finches, tmp_path
):
    original = own_guide.edit_regions(rename={own_guide.info.regions[0]: "cap"})
    lines = [LINE, *(LINE | {"region": name} for name in original.info.regions)]
    original.judgments.import_file(write_json_lines(tmp_path / "in.jsonl", lines))
    box = original.identify(finches / REFERENCE).subjects[0].regions["cap"]
    extended = shutil.copytree(finches, tmp_path / "extended")
    (extended / "test" / "Golden finch" / "0.jpg").rename(
        extended / "train" / "Golden finch" / "new.jpg"
    )

    rebuilt = fieldmark.build(extended, original.directory, overwrite=True)

    assert export_judgments(rebuilt) == lines
    assert rebuilt.judgments.import_file(tmp_path / "in.jsonl") == 0
    rebuilt_box = rebuilt.identify(finches / REFERENCE).subjects[0].regions["cap"]
    assert compute_iou(np.array(box), np.array(rebuilt_box)) > 0.4
    assert rebuilt.learn().unused < len(lines) / 2
