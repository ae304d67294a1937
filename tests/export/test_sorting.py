import ntpath
import os
import sys
from pathlib import Path
from unicodedata import normalize

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scripted import ScriptedGuide, make_result, read_files, write_photos

from fieldmark import OutputError
from fieldmark.export.run import Run
from fieldmark.export.sorting import PhotoSorter, name_class_directories
from fieldmark.utils.output import TemporaryFiles

needs_symlinks = pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "sorted"


@pytest.fixture
def sort_photo(output_directory, tmp_path):
    def sort_photo(result, name="a.jpg", content=b"pixels", sidecars=()):
        photo = tmp_path / "photos" / name
        photo.parent.mkdir(parents=True, exist_ok=True)
        photo.write_bytes(content)
        for sidecar in sidecars:
            photo.with_name(sidecar).write_text(sidecar)
        sorter = PhotoSorter(output_directory, ["tit", "wren", "_unknown"], TemporaryFiles())
        sorter.copy_photo(photo, result, [photo.with_name(sidecar) for sidecar in sidecars])
        return photo

    return sort_photo


@given(st.lists(st.text("aAé\u0301e./\\:_~ \n\0") | st.text(), unique=True))
@example(["..", ".", "", " ", "../../up", "/etc", r"C:\up", "C:", r"\\host\share", "tit.", "tit"])
@example(["CON", "nul.txt", "COM1 ", "_aux", "the CON", "LPT¹", "_unknown", "unknown", "~"])
@example(["Tit", "tit", "é", "e\u0301", "É", "i", "\u0131", "é" * 300, "é" * 301, "a/b", "a\\b"])
def test_any_labels_get_distinct_portable_directory_names(labels):
    names = list(name_class_directories(labels).values())
    assert len({normalize("NFD", name).upper().lower() for name in names}) == len(labels)
    for name in names:
        assert name[0] not in "._"
        assert not set(name) & set("/\\:\0")
        assert not ntpath.isreserved(name)
        assert len(name.encode()) <= 143  # the lowest limit of any common file system


def test_a_safe_label_is_its_directory_name():
    labels = ["013.Bobolink", "Mésange bleue", "Clark's Nutcracker", "山雀"]
    assert list(name_class_directories(labels).values()) == labels


def test_unknown_off_list_and_empty_results_have_reserved_directories(sort_photo, output_directory):
    sort_photo(make_result("tit", "wren", "tit"), "both.jpg")
    sort_photo(make_result("tit", known=False), "novel.jpg")
    sort_photo(make_result("_unknown"), "named.jpg")
    sort_photo(make_result("tit", off_list=True), "unlisted.jpg")
    sort_photo(make_result(), "empty.jpg")
    assert set(read_files(output_directory)) == {
        *("tit/both.jpg", "wren/both.jpg", "_unknown/novel.jpg", "unknown/named.jpg"),
        *("_off list/tit/unlisted.jpg", "_no subject/empty.jpg"),
    }


@pytest.mark.parametrize("has_links", [True, False])
def test_photos_of_one_name_are_each_copied_once(
    sort_photo, output_directory, monkeypatch, has_links
):
    def raise_permission_error(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", raise_permission_error)
    for content in (b"1", b"2", b"3") * 2:
        sort_photo(make_result("tit"), content=content)
    assert sorted(read_files(output_directory).values()) == [b"1", b"2", b"3"]
    assert read_files(output_directory)["tit/a.jpg"] == b"1"


def test_a_copy_has_the_original_mtime_and_is_no_hard_link(tmp_path, output_directory):
    write_photos(tmp_path / "trip", 1)
    list(Run(ScriptedGuide(), tmp_path / "trip", sort=output_directory).results())
    assert (output_directory / "tit" / "0.png").stat().st_mtime == 1e9
    assert not (output_directory / "tit" / "0.png").samefile(tmp_path / "trip" / "day 0" / "0.png")


def test_sidecars_follow_their_photos_name(sort_photo, output_directory):
    sort_photo(make_result("tit"), "a.png", b"1", ["a.xmp"])
    sort_photo(make_result("tit"), "a.jpg", b"2", ["a.xmp", "a.jpg.xmp"])
    stem = next(output_directory.glob("tit/*.jpg")).stem
    assert read_files(output_directory / "tit") == {"a.png": b"1", "a.xmp": b"a.xmp"} | {
        f"{stem}.jpg": b"2",
        f"{stem}.xmp": b"a.xmp",
        f"{stem}.jpg.xmp": b"a.jpg.xmp",
    }


@needs_symlinks
def test_no_symlink_redirects_a_copy_out_of_the_output_directory(
    sort_photo, output_directory, tmp_path
):
    (outside := tmp_path / "outside").mkdir()
    (output_directory / "wren").mkdir(parents=True)
    (output_directory / "tit").symlink_to(outside)
    (output_directory / "wren" / "a.jpg").symlink_to(outside / "a.jpg")
    sort_photo(make_result("tit", "wren"))
    assert os.listdir(outside) == []
    assert list(read_files(output_directory).values()) == [b"pixels"] * 2


def test_the_output_directory_cannot_be_the_input_directory(tmp_path):
    write_photos(tmp_path, 1)
    with pytest.raises(OutputError, match="contains the photos"):
        Run(ScriptedGuide(), tmp_path, sort=tmp_path)


def test_the_output_directory_may_contain_the_input_directory(tmp_path):
    write_photos(tmp_path / "inbox", 1)
    list(Run(ScriptedGuide(), tmp_path / "inbox", sort=tmp_path).results())
    assert Path(tmp_path / "tit" / "0.png").exists()
