import inspect
import logging
import os
import sys
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

from fieldmark.errors import PhotoError
from fieldmark.media.image import Photo
from fieldmark.media.sources import PhotoBatch, PhotoFinder, format_path


def create_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def find_photos(root):
    return [photo.relative_to(root).as_posix() for photo in PhotoFinder().walk(root)]


def test_system_files_are_ignored_and_other_files_are_counted_by_type(tmp_path, caplog):
    system_files = ["._a.jpg", ".DS_Store", "Thumbs.db", "b/THUMBS.DB", "c/thumbs.db"]
    for name in [*system_files, "a.JPG", "a.CR2", "b.cr2", "a.JPG.xmp", "notes"]:
        create_file(tmp_path / name)
    (tmp_path / "other disk").symlink_to("gone")
    finder = PhotoFinder()

    assert list(finder.walk(tmp_path)) == [tmp_path / "a.JPG"]
    with caplog.at_level(logging.INFO, "fieldmark"):
        finder.log_skipped()
    assert caplog.messages[0].endswith(": 2 .cr2, 1 .xmp, 1 without extension, 1 broken link.")


@pytest.mark.parametrize(
    "links",
    [
        {"a/here": "."},
        {"a/self": "self"},
        {"a/x": "y", "a/y": "x"},
        {"a/other": "../b", "b/other": "../a"},
        {"above": ".."},
        {"a/above": "../.."},
        {"0 favourites": "b"},
    ],
    ids=str,
)
def test_symlinks_neither_duplicate_nor_rename_photos(tmp_path, links):
    for name in ("root/a/1.jpg", "root/b/2.jpg", "beside/3.jpg"):
        create_file(tmp_path / name)
    for link, target in links.items():
        (tmp_path / "root" / link).symlink_to(target)
    assert find_photos(tmp_path / "root") == ["a/1.jpg", "b/2.jpg"]


def test_directory_reachable_by_a_million_paths_is_walked_once(tmp_path):
    create_file(tmp_path / "20/1.jpg")
    for level in range(20):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(f"../{level + 1}")
    assert find_photos(tmp_path / "0") == ["a/" * 20 + "1.jpg"]


def test_symlink_into_hidden_directory_is_followed(tmp_path):
    create_file(tmp_path / ".store/1.jpg")
    (tmp_path / "wren").symlink_to(".store")
    assert find_photos(tmp_path) == ["wren/1.jpg"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs paths of over 260 characters")
def test_directories_may_be_nested_past_the_recursion_limit(tmp_path, request):
    photo = create_file(tmp_path / ("d/" * 120) / "1.png")
    request.addfinalizer(partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(len(inspect.stack(0)) + 100)
    assert list(PhotoFinder().walk(tmp_path)) == [photo]


def test_a_symlink_into_an_excluded_directory_is_not_followed(tmp_path):
    create_file(tmp_path / "collection/wren/1.jpg")
    photo = create_file(tmp_path / "negatives/2.jpg")
    (tmp_path / "negatives/link").symlink_to("../collection/wren")
    assert list(PhotoFinder(tmp_path / "collection").walk(tmp_path / "negatives")) == [photo]


def test_a_batch_skips_each_output_directory_with_a_warning(tmp_path, caplog):
    for name in ("1.jpg", "drawn/1.jpg", "sorted/wren/1.jpg"):
        create_file(tmp_path / name)
    outputs = [tmp_path / "drawn", tmp_path / "sorted"]
    assert [photo.path for photo in PhotoBatch([tmp_path], outputs)] == [tmp_path / "1.jpg"]
    assert caplog.messages == [
        f"Skipped the directory {output}, because this run writes there." for output in outputs
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="needs names of any bytes")
@pytest.mark.parametrize(
    "name",
    ["Mésange/鳥 🐦.png", os.fsdecode(b"M\xe9sange/\xff.png"), f"{'x' * 250}/" * 12 + "1.png"],
    ids=len,
)
def test_any_file_name_is_found_decoded_and_formatted(tmp_path, name):
    Image.new("RGB", (200, 100)).save(create_file(tmp_path / name))
    (path,) = PhotoFinder().walk(tmp_path)
    assert Photo(path).size == (200, 100)
    assert format_path(path).encode().endswith(b".png")


def test_path_over_the_system_limit_is_reported_not_skipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(20):
        Path("x" * 250).mkdir()
        os.chdir("x" * 250)
    (path,) = PhotoFinder().walk(tmp_path)
    with pytest.raises(PhotoError, match="too long"):
        Photo(path)
