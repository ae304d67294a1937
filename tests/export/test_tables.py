import codecs
import csv
import io
import re

import pytest
from scripted import make_boxed_subject, make_result

import fieldmark
from fieldmark.export.tables import write_csv, write_table
from fieldmark.results import Candidate, Result

FIRST_SUBJECT_CELLS = ["5.0", "6.0", "0.8", "7.0", "-8.0", "0.2"]
SECOND_SUBJECT_CELLS = ["105.0", "6.0", "0.8", "107.0", "-8.0", "0.2"]


@pytest.fixture
def export_deeplabcut(info, tmp_path):
    def export_deeplabcut(*results, info=info, **options):
        fieldmark.write_results(iter(results), tmp_path / "out.csv", info, format="dlc", **options)
        with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.reader(file))

    return export_deeplabcut


def test_single_subjects_get_three_header_rows(export_deeplabcut):
    assert export_deeplabcut(
        Result(photo="bad.jpg", error="empty"), make_result("tit", photo="é, 1.jpg")
    ) == [
        ["scorer", *["fieldmark"] * 6],
        ["bodyparts", *["beak"] * 3, *["left eye"] * 3],
        ["coords", *["x", "y", "likelihood"] * 2],
        ["bad.jpg", *["NaN"] * 6],
        ["é, 1.jpg", *FIRST_SUBJECT_CELLS],
    ]


def test_a_photo_without_a_subject_keeps_its_row(export_deeplabcut):
    assert export_deeplabcut(make_result())[3:] == [["a.jpg", *["NaN"] * 6]]


def test_a_late_photo_with_two_subjects_adds_the_individuals_row(export_deeplabcut):
    _, individuals, parts, _, first_row, second_row = export_deeplabcut(
        make_result("tit"), make_result("tit", "wren")
    )
    assert individuals == ["individuals", *["individual1"] * 6, *["individual2"] * 6]
    assert parts[1::3] == ["beak", "left eye"] * 2
    assert (first_row[1:], second_row[1:]) == (
        FIRST_SUBJECT_CELLS + [""] * 6,
        FIRST_SUBJECT_CELLS + SECOND_SUBJECT_CELLS,
    )


@pytest.mark.parametrize(("individuals", "header_count"), [(1, 3), (3, 4)])
def test_the_number_of_individuals_can_be_fixed(export_deeplabcut, individuals, header_count):
    (row,) = export_deeplabcut(make_result("tit", "wren"), individuals=individuals)[header_count:]
    assert row[1:] == [*FIRST_SUBJECT_CELLS, *SECOND_SUBJECT_CELLS, *[""] * 6][: 6 * individuals]


def test_deeplabcut_names_are_not_formulas(export_deeplabcut, info):
    result = make_result("tit", photo="=1+1.jpg")
    (subject,) = result.subjects
    subject.keypoints["@beak"] = subject.keypoints["beak"]
    _, parts, _, row = export_deeplabcut(
        result, info=info.model_copy(update={"keypoints": ["@beak"]})
    )
    assert (parts[1], row[0]) == ("'@beak", "'=1+1.jpg")


@pytest.fixture
def export_csv(info, tmp_path):
    def export_csv(*results):
        fieldmark.write_results(results, tmp_path / "out.csv", info)
        with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    return export_csv


def test_csv_has_a_row_for_each_photo(export_csv):
    failed_row, row = export_csv(
        Result(photo="b.jpg", error="empty"), make_result('Mésange, "bleue"\n')
    )
    assert (
        failed_row["photo"],
        failed_row["error"],
        failed_row["label"],
        failed_row["subject"],
    ) == ("b.jpg", "empty", "", "")
    expected = {
        "subject": "1",
        "label": 'Mésange, "bleue"\n',
        "label 2": "wren",
        "right": "30",
        "head top": "4",
        "tail top": "",
        "beak y": "6.0",
    }
    assert expected.items() <= row.items()


def test_csv_has_a_numbered_row_for_each_subject(export_csv):
    rows = [
        (row["subject"], row["label"], row["left"])
        for row in export_csv(make_result("tit", "robin"))
    ]
    assert rows == [("1", "tit", "1"), ("2", "robin", "101")]


def test_csv_gives_unknown_subjects_no_label(export_csv):
    rows = export_csv(
        make_result("tit"),
        make_result("tit", off_list=True),
        make_result("tit", known=False),
        make_result(),
        Result(photo="b.jpg", error="empty"),
    )
    assert list(rows[0])[:4] == ["photo", "subject", "status", "label"]
    columns = "status", "label", "probability", "nearest", "nearest probability", "off_list"
    assert [tuple(row[column] for column in columns) for row in rows] == [
        ("identified", "tit", "0.9", "", "", "False"),
        ("off list", "tit", "0.9", "", "", "True"),
        ("unknown", "", "", "tit", "0.9", "False"),
        ("no subject", "", "", "", "", ""),
        ("unreadable", "", "", "", "", ""),
    ]


@pytest.fixture
def changed_result():
    """A result in which a checklist put "tit" before "wren"."""
    update = {"without_checklist": Candidate(label="wren", probability=0.52)}
    subjects = [make_result("tit").subjects[0].model_copy(update=update)]
    return make_result().model_copy(update={"subjects": subjects})


def test_csv_has_checklist_columns_only_with_a_checklist(export_csv, info, changed_result):
    columns = "label without checklist", "probability without checklist"
    results = make_result("tit"), changed_result
    write_csv(iter(results), text := io.StringIO(), info, 5, False, with_checklist=True)
    for table in (export_csv(*results), csv.DictReader(text.getvalue().splitlines())):
        assert [[row[name] for name in columns] for row in table] == [["", ""], ["wren", "0.52"]]
    write_csv([make_result("tit")], text := io.StringIO(), info, 5, False)
    assert "checklist" not in text.getvalue()


def test_the_table_gives_the_prediction_without_the_checklist(changed_result):
    write_table([changed_result], table := io.StringIO(), 5)
    assert table.getvalue().splitlines()[1][7:51].strip() == "tit 90% (without list: wren 52%)"


def test_top_none_gives_csv_columns_for_every_class(info, tmp_path):
    large_info = info.model_copy(update={"classes": dict.fromkeys("abcdefg", 1)})
    fieldmark.write_results([make_result("a")], tmp_path / "out.csv", large_info, top=None)
    ranks = re.findall(r"label (\d)", (tmp_path / "out.csv").read_text(encoding="utf-8"))
    assert ranks == list("234567")


def test_a_correction_labels_an_unknown_subject(info):
    write_csv([make_result("tit", known=False)], text := io.StringIO(), info, 5, False, [["robin"]])
    (row,) = csv.DictReader(text.getvalue().splitlines())
    assert (row["status"], row["label"], row["corrected from"]) == ("corrected", "robin", "unknown")


def test_csv_has_a_byte_order_mark_and_no_header_is_a_formula(info, tmp_path):
    formula_info = info.model_copy(update={"regions": ["=tête"], "keypoints": ["@bec"]})
    fieldmark.write_results([make_result("Mésange")], tmp_path / "out.csv", formula_info)
    content = (tmp_path / "out.csv").read_bytes()
    assert content.startswith(codecs.BOM_UTF8 + b"photo,")
    assert all(text in content.decode() for text in (",'=tête left,", ",'@bec x,", ",Mésange,"))


@pytest.mark.parametrize("text", ["a;=1+1", "a\n=1+1", 'a; "@b', "\t=1"])
def test_no_formula_appears_where_excel_splits_at_semicolons(export_csv, text):
    (row,) = export_csv(make_result(text, photo=text))
    assert row["photo"].replace("'", "") == text
    assert not re.search(r'[;\n\t][ "]*[=@]', row["photo"] + row["label"])


def test_the_table_starts_each_line_with_its_warnings():
    results = (
        make_result(),
        make_result("tit", off_list=True),
        make_result("tit", known=False, off_list=True),
    )
    write_table(results, table := io.StringIO(), 5)
    assert [line[7:51].strip() for line in table.getvalue().splitlines()[1:]] == [
        "No subject",
        "Off list: tit 90%",
        "Unknown, off list; nearest is tit 90%",
    ]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1", "\uff1d1"])
def test_text_does_not_become_a_formula(export_csv, text):
    (row,) = export_csv(make_result(text, photo=text))
    assert row["label"] == row["photo"] == f"'{text}"


def test_the_table_marks_unknown_subjects_and_escapes_control_characters():
    write_table(
        [make_result("\x1b[2Jtit", photo="a\nb.jpg", known=False)], table := io.StringIO(), 10
    )
    _, line = table.getvalue().splitlines()
    assert line.split()[:6] == [r"a\nb.jpg", "Unknown;", "nearest", "is", r"\x1b[2Jtit", "90%"]


def test_the_table_numbers_subjects_only_where_there_are_several():
    write_table([make_result("tit", "robin"), make_result("tit")], table := io.StringIO(), 10)
    starts = [line.split()[1:3] for line in table.getvalue().splitlines()[1:]]
    assert starts == [["1:", "tit"], ["2:", "robin"], ["tit", "90%"]]


@pytest.fixture
def truncated_result():
    subjects = [make_boxed_subject((0, 0, 9, 9), score=0.75)]
    return Result(photo="a.jpg", subjects=subjects, max_subjects_reached=True)


def test_csv_ends_with_the_score_and_the_subject_limit(export_csv, truncated_result):
    rows = export_csv(truncated_result, make_result("tit"), Result(photo="b.jpg", error="empty"))
    assert list(rows[0])[-2:] == ["score", "max_subjects_reached"]
    assert [list(row.values())[-2:] for row in rows] == [["0.75", "True"], ["", "False"], ["", ""]]


def test_the_table_has_a_line_for_the_subject_limit(truncated_result):
    write_table([truncated_result, make_result("tit")], table := io.StringIO(), 5)
    lines = table.getvalue().splitlines()[1:]
    assert ["Subject limit reached" in line for line in lines] == [False, True, False]


def test_deeplabcut_has_columns_for_200_subjects(export_deeplabcut):
    _, individuals, _, _, row = export_deeplabcut(make_result(*["tit"] * 200))
    assert (individuals[-1], row[-3]) == ("individual200", "19907.0")
