import pytest

from fieldmark.datasets import checklists
from fieldmark.datasets.checklists import ChecklistEntry, parse_checklist, read_checklist
from fieldmark.errors import CollectionError

EBIRD_MY_DATA = """\
Submission ID,Common Name,Scientific Name,Taxonomic Order,Count,State/Province,Location,Latitude,\
Date,Duration (Min),Observation Details
S1,Wren,Troglodytes,21,3,GB-ENG,"Pond, north",52.1,2026-04-02,40,"One singing;
two; ""maybe"" more"
S1,Robin,Erithacus,27,X,GB-ENG,"Pond, north",52.1,2026-04-02
S2,Wren,Troglodytes,21,,GB-ENG,Lane,52.2,2026-04-03,5
"""
EBIRD_LIFE_LIST = """\
Row #,Taxon Order,Category,Common Name,Scientific Name,Count,Location,S/P,Date,LocID,SubID,Exotic,\
Countable
1,21,species,Wren,Troglodytes,3,Pond,GB-ENG,02 Apr 2026,L1,S1,,1
2,27,species,Robin,Erithacus,X,Pond,GB-ENG,02 Apr 2026,L1,S1,,1
3,21,species,Wren,Troglodytes,,Lane,GB-ENG,03 Apr 2026,L2,S2,,1
"""
EBIRD_CHECKLIST = """\
Species,Count,Location,Observation type,Observation date,Start Time,Duration,Party Size,Details
Wren,3,Pond,Traveling,"Apr 2, 2026",7:05 AM,40 minute(s),1,
Robin,X,Pond,Traveling,"Apr 2, 2026",7:05 AM,40 minute(s),1,
Wren,,Pond,Traveling,"Apr 2, 2026",7:05 AM,40 minute(s),1,
"""


def read_pairs(path, **options):
    return [(entry.name, entry.weight) for entry in read_checklist(path, **options)]


def read_weights(path):
    return dict(read_pairs(path))


@pytest.mark.parametrize(
    "text",
    [
        "Mésange\nWarbler, Yellow",
        '\n Mésange \r\n\r\n"Warbler, Yellow"\r\n',
        "Mésange\rWarbler, Yellow\r",
        "Species\nMésange\nWarbler, Yellow\n",
        "# Spring, 2026\nMésange\nWarbler, Yellow\n",
        'Mésange,,\n"Warbler, Yellow",,\n,,\n',
        "Mésange;\nWarbler, Yellow;\n",
        'id,Scientific Name,Common Name\n7,Parus,Mésange\n9,Setophaga,"Warbler, Yellow"',
    ],
)
def test_names_without_counts_have_weight_one(write_file, text):
    assert read_weights(write_file("list.txt", text)) == {"Mésange": 1, "Warbler, Yellow": 1}


@pytest.mark.parametrize(
    "text",
    [
        'Wren,0.5\n"Warbler, Yellow",2',
        "Wren,0.5\nWarbler, Yellow,2",
        'Wren,"0,5"\n"Warbler, Yellow",2',
        "Wren;0,5\nWarbler, Yellow;2",
        "Wren\t50%\nWarbler, Yellow\t200,0 %",
        "name;count\nWren;0.5\nWarbler, Yellow;2\nTotal;2.5",
        "sep=;\nWren;5e-1\nWarbler, Yellow;2",
        "Spring, 2026\n\nCount;Notes;Species\n0,5;;Wren\n2;shy;Warbler, Yellow",
        "```csv\nid;name;count\n1;Wren;0,5\n2;Warbler, Yellow;2\nTotal;;2,5\n```",
        "Bird|%\nWren|.5\nWarbler, Yellow|2",
        "name\tcount\tweight\nWren\t9\t0.5\nWarbler, Yellow\t9\t2",
    ],
)
def test_table_gives_weights(write_file, text):
    assert read_weights(write_file("list.csv", text)) == {"Wren": 0.5, "Warbler, Yellow": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_byte_order_mark_is_not_part_of_the_header(tmp_path, encoding):
    path = tmp_path / "list.txt"
    path.write_bytes("\ufeffname\tcount\r\n\r\nMésange\t3\r\n".encode(encoding))
    assert read_checklist(path) == [ChecklistEntry("Mésange", 3)]


@pytest.mark.parametrize(
    "text", [EBIRD_MY_DATA, EBIRD_LIFE_LIST, EBIRD_CHECKLIST], ids=["all", "life", "one"]
)
def test_ebird_export_counts_x_and_empty_cell_as_present(write_file, text):
    path = write_file("export.csv", text)
    assert read_pairs(path) == [("Wren", 3), ("Robin", 1), ("Wren", 1)]
    for weighted in (False, None):
        assert read_pairs(path, weighted=weighted) == [("Wren", 1), ("Robin", 1), ("Wren", 1)]


def test_space_may_separate_thousands(write_file):
    assert read_weights(write_file("a.csv", "Wren;1\u00a0200\nRobin;X")) == {
        "Wren": 1200,
        "Robin": 1,
    }


def test_entry_has_scientific_name(write_file):
    assert read_checklist(write_file("a.csv", EBIRD_MY_DATA))[1] == ChecklistEntry(
        "Robin", 1, "Erithacus"
    )


def test_weights_are_detected_in_a_table_that_is_not_an_export(write_file):
    path = write_file("list.csv", "Wren,3\nRobin,X")
    assert read_pairs(path, weighted=None) == [("Wren", 3), ("Robin", 1)]


@pytest.mark.parametrize(
    "text",
    [
        "Wren,X\nRobin,x",
        "Wren,many\nRobin,20+",
        "Wren,-1\nRobin,1e999",
        "Wren,0,5\nRobin",
        "Wren;12%\nRobin;1.234;seen twice",
        "2,Wren\n7,Robin",
        "Wren\t0\t0.3\nRobin\t0.1\t0",
        "Wren;Robin",
        "name,count\nWren,1,200\nRobin,0,5\n,1200",
        "count,name\n1,200,Wren\na flock,Robin",
        "name,count\nWren,0\nRobin,0\nTotal,0",
        "name,May,June\nWren,3,0\nRobin,0,2",
        "name,count,frequency\nWren,3,0.1\nRobin,,",
    ],
)
def test_unweighted_checklist_accepts_any_count(write_file, text):
    assert read_pairs(write_file("list.csv", text), weighted=False) == [("Wren", 1), ("Robin", 1)]


def test_unweighted_checklist_reads_zero_as_absent(write_file):
    path = write_file("list.csv", "name,count\nWren,0\nRobin,4")
    assert read_pairs(path, weighted=False) == [("Wren", 0), ("Robin", 1)]


def test_name_with_comma_and_no_count_is_not_split(write_file):
    path = write_file("list.csv", "Wren,2\nWarbler, Yellow")
    assert read_pairs(path, weighted=False) == [("Wren", 1), ("Warbler, Yellow", 1)]


@pytest.mark.parametrize("text", ["a\nb\nc", "name,count\na,1\nb,2"])
def test_row_limit_is_enforced(write_file, monkeypatch, text):
    monkeypatch.setattr(checklists, "MAX_CHECKLIST_ROWS", 2)
    with pytest.raises(CollectionError, match="over 2 rows"):
        read_checklist(write_file("list.csv", text))


def test_delimiter_is_chosen_by_majority_of_rows(write_file):
    assert read_weights(write_file("list.csv", "a;b,1\nc,2")) == {"a;b": 1, "c": 2}


def test_class_named_like_a_header_hides_no_names(write_file):
    assert list(read_weights(write_file("list.txt", "Cruel\nKind\n7"))) == ["Cruel", "Kind", "7"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no names"),
        ("name,weight\n", "no names"),
        ("a,1\nb,-2", "line 2: expected a weight of 0 or more"),
        ("a,many\nb,2", "line 1: .* got 'many'"),
        ("a\t0.5\nb\tX", "line 2: .* got 'X', which counts as 1 only among whole numbers"),
        ("a,0.1\nb", "line 2: expected a weight"),
        ("a,1\nb,1e999", "line 2: expected a number in column 2"),
        ("id,name,note,count\n1,a,,1.2.3", "line 2: expected a number in column 4"),
        ("a,1\n,2", "line 2: the row has no name"),
        ("a,0\nb,0", "every weight is 0"),
        ("a,0,5", "line 1: expected a name and then one weight"),
        ("1,a\n2,b", "line 1: expected a name and then one weight"),
        ("name,count\na,1,234", "line 2: the row has 3 cells"),
        ("a\t12\nb\t1,234", "line 2: .* decimals or thousands"),
        ("a;12\nb;1.234", "line 2: .* decimals or thousands"),
        ("a,12%\nb,3", "line 2: .* mix a percentage"),
        ("name,May\na,3", "'May' may or may not"),
        ("name,count,frequency\na,3,0.1", "'count' may or may not"),
        ("name,name\na,b", "two columns"),
        ('a\n"b\nc', "line 2: a quote is not closed"),
        ("a\0b\0", "not UTF-8"),
    ],
)
def test_invalid_checklist_reports_the_cause(write_file, text, cause):
    with pytest.raises(CollectionError, match=cause):
        read_checklist(write_file("list.csv", text))


def test_missing_file_is_reported(tmp_path):
    with pytest.raises(CollectionError, match=r"absent\.txt: No such file"):
        read_checklist(tmp_path / "absent.txt")


@pytest.mark.parametrize(
    ("text", "weighted", "expected"),
    [
        ("Tit, blue", None, [ChecklistEntry("Tit, blue")]),
        ("Wren;2\nRobin;0", True, [ChecklistEntry("Wren", 2), ChecklistEntry("Robin", 0)]),
        ("Wren;2\nRobin;0", False, [ChecklistEntry("Wren", 1), ChecklistEntry("Robin", 0)]),
        ("\ufeffname,count\nWren,2", None, [ChecklistEntry("Wren", 2)]),
    ],
)
def test_text_is_parsed_like_a_file(write_file, text, weighted, expected):
    assert parse_checklist(text, "The upload", weighted=weighted) == expected
    assert read_checklist(write_file("list.txt", text), weighted=weighted) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "^The upload lists no names"), ("a,1\nb,-2", "^The upload, line 2: expected a weight")],
)
def test_errors_in_text_use_the_source_name(text, message):
    with pytest.raises(CollectionError, match=message):
        parse_checklist(text, "The upload")
