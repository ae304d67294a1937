import pytest

from fieldmark.datasets.loader import read_collection


@pytest.fixture
def read_labels(write_file, write_photos):
    def read_labels(labels):
        write_photos(*(f"{index}.jpg" for index in range(len(labels))))
        rows = "".join(f"{index}.jpg,{label}\n" for index, label in enumerate(labels))
        entries = read_collection(write_file("list.csv", f"photo,label\n{rows}")).entries
        return [entry.label for entry in entries]

    return read_labels


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["Coal Tit", "coal tit", "coal tit"], "coal tit"),
        (["COAL TIT", "coal tit", "Coal Tit"], "Coal Tit"),
        (["Coal\xa0Tit", "Coal  Tit", "Coal_Tit", "Coal Tit\u200b"], "Coal Tit"),
        (["Me\u0301sange", "Me\u0301sange", "Mésange"], "Mésange"),
        (["Cetti\u2019s Warbler", "Cetti's Warbler", "CETTI'S WARBLER"], "Cetti's Warbler"),
        (["Pic\xa0e\u0301peiche"], "Pic épeiche"),
        (["fox", "Fox"], "Fox"),
        (["Bird of Paradise", "Bird of Paradise", "Bird Of Paradise"], "Bird of Paradise"),
        (["Type A", "type a"], "Type A"),
    ],
)
def test_spellings_merge_into_the_most_frequent(read_labels, labels, expected):
    assert read_labels(labels) == [expected] * len(labels)


@pytest.mark.parametrize(
    "labels",
    [
        ["A", "a"],
        ["AA", "Aa", "aa"],
        ["AaBb", "AABB", "aabb"],
        ["letter_Q", "letter_q"],
        ["A+", "A-", "A"],
        ["rose", "rosé"],
        ["None", "Na", "Nan"],
        ["+", "-"],
    ],
)
def test_distinct_labels_stay_distinct(read_labels, labels):
    assert read_labels(labels) == labels


def test_merges_and_case_distinctions_are_logged(read_labels, caplog):
    read_labels(["Wren", "wren", "Wren", "B", "b"])
    assert caplog.messages[-2].endswith("Unicode form: read 'wren' as 'Wren'.")
    assert caplog.messages[-1].startswith("Kept labels such as 'B' and 'b' as separate classes")


def test_null_values_are_unlabelled_rows(read_labels):
    labels = ["NA", "#N/A", "n/a", "NaN", "NULL", "<NA>", "#REF!", "?", "-", "", "wren"]
    assert read_labels(labels) == ["wren"]


def test_class_directories_merge_across_the_split(tmp_path, write_photos):
    write_photos(
        "train/Coal Tit/a.jpg", "train/Coal Tit/b.jpg", "train/Wren/a.jpg", "test/coal_tit/a.jpg"
    )
    assert [entry.label for entry in read_collection(tmp_path).select_test_split().entries] == [
        "Coal Tit"
    ]


def test_photo_with_two_spellings_has_one_label(write_file, write_photos):
    write_photos("a.jpg")
    (entry,) = read_collection(write_file("list.csv", "a.jpg,Wren\na.jpg,wren")).entries
    assert entry.label == "Wren"
