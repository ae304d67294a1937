import json

import pytest

from fieldmark.datasets.loader import read_collection
from fieldmark.errors import CollectionError


def write_csv(write_file, paths):
    return write_file("set/list.csv", "photo,label\n" + "".join(f"{path},tit\n" for path in paths))


def write_coco(write_file, paths):
    content = {
        "images": [{"id": index, "file_name": path} for index, path in enumerate(paths)],
        "annotations": [{"image_id": index, "bbox": [1, 2, 3, 4]} for index in range(len(paths))],
        "categories": [{"id": 1, "name": "tit"}],
    }
    return write_file("set/list.json", json.dumps(content))


def write_yolo(write_file, paths):
    write_file("set/list.txt", "\n".join(paths))
    return write_file("set/data.yaml", "train: list.txt\nnames: [tit]")


@pytest.fixture(params=[write_csv, write_coco, write_yolo])
def resolve_paths(request, tmp_path, write_file, write_photos):
    """Return the found files and the missing paths. Files are relative to the listing."""

    def resolve_paths(paths, files):
        for index, name in enumerate(files):
            write_photos(f"set/{name}", size=(200 + index, 100))
            write_file(f"set/{name.removesuffix('.jpg')}.txt", "0 .5 .5 .2 .2")
        collection = read_collection(request.param(write_file, paths), skip_missing=True)
        found = [entry.path.relative_to(tmp_path / "set") for entry in collection.entries]
        missing = [photo.path for photo in collection.missing_photos]
        return [path.as_posix() for path in found], missing

    return resolve_paths


@pytest.mark.parametrize(
    ("paths", "files"),
    [
        (["/old/a.jpg", "/old/day/b.jpg"], ["a.jpg", "day/b.jpg"]),
        (["C:\\old\\a.jpg", "C:\\old\\b.jpg"], ["a.jpg", "b.jpg"]),
        (["/old/x/a.jpg", "/old/y/a.jpg"], ["x/a.jpg", "y/a.jpg"]),
        (["/old/x/a.jpg", "/old/y/b.jpg"], ["a.jpg", "b.jpg"]),
        (["/old/day/a.jpg", "D:\\new\\day\\b.jpg"], ["day/a.jpg", "day/b.jpg"]),
        (["day/a.jpg", "/old/day/b.jpg"], ["day/a.jpg", "day/b.jpg"]),
        (["old/day/a.jpg", "old/day/b.jpg"], ["day/a.jpg", "day/b.jpg"]),
        (["JPEGImages/a.jpg", "JPEGImages/b.jpg"], ["a.jpg", "b.jpg"]),
        (["../../old/a.jpg"], ["a.jpg"]),
        (["DAY/A.JPG", "e\u0301te\u0301/b.jpg"], ["day/a.jpg", "été/b.jpg"]),
    ],
)
def test_paths_from_another_machine_resolve(resolve_paths, paths, files):
    assert resolve_paths(paths, files) == (files, [])


@pytest.mark.parametrize(
    ("missing", "present", "files"),
    [
        (["2020/a.jpg"], "b.jpg", ["b.jpg", "a.jpg"]),
        (["2020/cam/a.jpg"], "cam/b.jpg", ["cam/b.jpg", "cam/a.jpg"]),
        (["/old/2020/a.jpg"], "b.jpg", ["b.jpg", "a.jpg"]),
        (["/old/2020/a.jpg"], "/old/b.jpg", ["b.jpg", "a.jpg"]),
        (["/old/2020/a.jpg"], "/old/2021/b.jpg", ["2021/b.jpg", "a.jpg"]),
        (["/old/x/a.jpg", "/old/y/a.jpg"], "day/b.jpg", ["day/b.jpg", "a.jpg"]),
        (
            ["/x/cam/a.jpg", "/y/cam/a.jpg", "/y/cam/c.jpg"],
            "b.jpg",
            ["b.jpg", "cam/a.jpg", "cam/c.jpg"],
        ),
        (["a.jpg"], "b.jpg", ["b.jpg", "images/a.jpg", "../a.jpg"]),
        (["a.jpg"], "b.jpg", ["b.jpg", "images/a.jpg", "images/b.jpg"]),
    ],
)
def test_same_file_name_does_not_replace_missing_photo(resolve_paths, missing, present, files):
    assert resolve_paths([*missing, present], files) == (files[:1], missing)


def test_same_file_name_does_not_replace_deleted_photo_at_absolute_path(resolve_paths, tmp_path):
    paths = [str(tmp_path / "set" / "day" / name) for name in ("a.jpg", "b.jpg")]
    assert resolve_paths(paths, ["a.jpg", "day/b.jpg"]) == (["day/b.jpg"], paths[:1])


def test_relative_path_keeps_its_last_directory(resolve_paths):
    with pytest.raises(CollectionError, match="Missing photos: 2 of 2"):
        resolve_paths(["2020/a.jpg", "2020/b.jpg"], ["a.jpg", "b.jpg"])


def test_external_path_with_two_different_matches_is_missing(write_file, write_photos):
    write_photos("set/images/a.jpg")
    write_photos("set/photos/a.jpg", size=(50, 50))
    with pytest.raises(CollectionError, match="Missing photos: 1 of 1"):
        read_collection(write_csv(write_file, ["/old/a.jpg"]))


def test_duplicate_file_does_not_hide_the_photo_directory(tmp_path, write_file, write_photos):
    write_photos("set/a.jpg", "set/images/a.jpg", "set/images/b.jpg")
    entries = read_collection(write_csv(write_file, ["a.jpg", "b.jpg"])).entries
    assert [entry.path.parent for entry in entries] == [tmp_path / "set" / "images"] * 2


def test_one_directory_may_be_written_in_two_ways(write_file, write_photos):
    write_photos("set/images/a.jpg", "set/images/b.jpg")
    entries = read_collection(write_csv(write_file, ["images/a.jpg", "b.jpg"])).entries
    assert [entry.name for entry in entries] == ["images/a.jpg", "images/b.jpg"]


def test_class_directories_are_found_under_any_spelling(write_file, write_photos):
    write_photos("set/Blue Tit/a.jpg", "set/Blue Tit/b.jpg", "set/Blue Tit/c.jpg", "a.jpg")
    table = write_file("set/list.csv", "a.jpg,Blue Tit\nb.jpg,Blue Tit\nc.jpg,blue  tit")
    names = [entry.name for entry in read_collection(table).entries]
    assert names == ["Blue Tit/a.jpg", "Blue Tit/b.jpg", "Blue Tit/c.jpg"]


def test_missing_yolo_test_directory_does_not_resolve_to_another(write_file, write_photos):
    write_photos("set/train/images/a.jpg", "set/images/b.jpg")
    for name in ("set/train/labels/a.txt", "set/labels/b.txt"):
        write_file(name, "0 .5 .5 .2 .2")
    settings = write_file(
        "set/data.yaml", "train: ../train/images\ntest: ../test/images\nnames: [tit]"
    )
    assert [entry.name for entry in read_collection(settings).entries] == ["a.jpg"]


def test_one_error_counts_missing_photos_and_lists_the_first(write_file, write_photos, caplog):
    write_photos("a.jpg")
    rows = "".join(f"{index}.jpg,tit\n" for index in [*range(7), 0])
    table = write_file("list.csv", f"photo,label\na.jpg,tit\n{rows}")
    listing = (
        f"{table}, line 3: cannot find the photo '0.jpg', nor '1.jpg' (line 4), "
        "nor '2.jpg' (line 5), nor '3.jpg' (line 6), nor '4.jpg' (line 7), nor 2 more."
    )
    with pytest.raises(CollectionError) as raised:
        read_collection(table)
    assert str(raised.value) == (
        f"{listing} Missing photos: 7 of 8. Restore the files or correct their paths, "
        "or pass `skip_missing` to continue without them."
    )
    assert [entry.name for entry in read_collection(table, skip_missing=True).entries] == ["a.jpg"]
    assert caplog.messages[-1] == f"Skipped 7 of 8 photos. {listing}"


def test_skipping_every_photo_is_an_error(write_file):
    with pytest.raises(
        CollectionError, match=r"1 of 1\. Restore the files or correct their paths\.$"
    ):
        read_collection(write_file("list.csv", "a.jpg,tit"), skip_missing=True)


def test_training_photos_do_not_replace_a_missing_test_split(write_file, write_photos):
    write_photos("a.jpg")
    table = write_file("list.csv", "photo,label,split\na.jpg,tit,train\nb.jpg,tit,test")
    with pytest.raises(CollectionError, match="no photos in its test part"):
        read_collection(table, skip_missing=True).select_test_split()


CUB = {
    "images.txt": "1 b.jpg\n2 a.jpg\n3 c.jpg\n",
    "classes.txt": "1 tit\n",
    "image_class_labels.txt": "1 1\n2 1\n3 1\n",
}
DEEPLABCUT = {
    "labeled-data/v/CollectedData_me.csv": "scorer,me,me\nbodyparts,beak,beak\ncoords,x,y\n"
    + "".join(f"labeled-data/v/{name}.jpg,5,6\n" for name in "bac")
}


@pytest.mark.parametrize(
    ("files", "photo", "lines"),
    [(CUB, "images/a.jpg", (1, 3)), (DEEPLABCUT, "labeled-data/v/a.jpg", (4, 6))],
)
def test_other_formats_report_and_skip_missing_photos(
    tmp_path, write_file, write_photos, files, photo, lines
):
    write_photos(photo)
    for name, text in files.items():
        write_file(name, text)
    message = (
        rf"line {lines[0]}: .*b.jpg', nor .*c.jpg' \(line {lines[1]}\)\. Missing photos: 2 of 3"
    )
    with pytest.raises(CollectionError, match=message):
        read_collection(tmp_path)
    entries = read_collection(tmp_path, skip_missing=True).entries
    assert [entry.path for entry in entries] == [tmp_path / photo]
