import pytest

from fieldmark.datasets.loader import read_collection
from fieldmark.errors import CollectionError
from fieldmark.results import NO_SUBJECT, OFF_LIST, UNKNOWN


def create_collection(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return read_collection(root)


def list_entries(collection):
    return [(entry.name, entry.label) for entry in collection.entries]


def test_each_directory_is_a_class_and_other_files_are_skipped(tmp_path):
    names = [
        "Mésange/a.JPG",
        "Mésange/._a.JPG",
        "wren/2019/b.heic",
        "wren/notes.txt",
        ".trash/c.jpg",
    ]
    collection = create_collection(tmp_path, *names, "loose.jpg")
    assert list_entries(collection) == [("Mésange/a.JPG", "Mésange"), ("wren/2019/b.heic", "wren")]
    assert collection.select_training_split() == collection.select_test_split()


def test_split_directories_separate_training_and_test_photos(tmp_path):
    collection = create_collection(tmp_path, "Train/a/1.jpg", "valid/a/2.jpg", "test/a/3.jpg")
    assert list_entries(collection.select_training_split()) == [("Train/a/1.jpg", "a")]
    assert list_entries(collection.select_test_split()) == [("test/a/3.jpg", "a")]


def test_validation_split_is_the_fallback_for_test(tmp_path):
    collection = create_collection(tmp_path, "train/a/1.jpg", "val/a/2.jpg")
    assert list_entries(collection.select_test_split()) == [("val/a/2.jpg", "a")]


def test_train_can_be_a_class(tmp_path):
    collection = create_collection(tmp_path, "bus/1.jpg", "train/2.jpg")
    assert [label for _, label in list_entries(collection)] == ["bus", "train"]


def test_symlink_loop_is_walked_once(tmp_path):
    create_collection(tmp_path, "a/1.jpg")
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert list_entries(read_collection(tmp_path)) == [("a/1.jpg", "a")]


@pytest.mark.parametrize(("names", "cause"), [([], "no photos"), (["1.jpg"], "no class directory")])
def test_directory_without_classes_reports_the_cause(tmp_path, names, cause):
    with pytest.raises(CollectionError, match=cause):
        create_collection(tmp_path, *names)


def test_extra_directory_does_not_turn_a_split_into_a_class(tmp_path):
    collection = create_collection(tmp_path, "train/a/1.jpg", "train/b/2.jpg", "extras/logo.png")
    assert [label for _, label in list_entries(collection)] == ["a", "b"]


@pytest.mark.parametrize("prefix", ["", "train/"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.csv", "photo,label\na/1.jpg,x"),
        ("CollectedData_me.csv", "scorer,me,me"),
        ("data.yaml", "train: train\nnames: [a, b]"),
        ("config.yaml", "bodyparts: ["),
        ("export.json", '{"images": [{"file_name": "a/1.jpg"}]}'),
        ("annotations/train.json", "{}"),
    ],
)
def test_unrelated_file_does_not_hide_class_directories(tmp_path, write_file, prefix, name, text):
    write_file(name, text)
    collection = create_collection(tmp_path, f"{prefix}a/1.jpg", f"{prefix}b/2.jpg")
    assert [label for _, label in list_entries(collection)] == ["a", "b"]


@pytest.mark.parametrize("prefix", ["", "train/"])
def test_unlabelled_directories_of_sorted_output_are_not_classes(
    write_photos, tmp_path, caplog, prefix
):
    unlabelled = [f"_{UNKNOWN}", f"_{UNKNOWN}~2", f"_{NO_SUBJECT}", f"_{OFF_LIST}/wren"]
    write_photos(
        *(f"{prefix}{directory}/1.jpg" for directory in ["wren", "unknown", "_tit", *unlabelled])
    )
    labels = [entry.label for entry in read_collection(tmp_path).entries]
    assert labels == ["_tit", "unknown", "wren"]
    assert caplog.text.count("Skipped 1 photos in '_") == 4
