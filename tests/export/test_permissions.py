import shutil

import pytest
from file_permissions import create_with_mode, default_umask, get_mode, posix_only  # noqa: F401
from PIL import Image
from scripted import make_result

from fieldmark import Guide
from fieldmark.export import sorting
from fieldmark.utils.output import (
    TemporaryFiles,
    move_if_absent,
    open_text_output,
    save_image,
    write_text,
)
from fieldmark.visualization.reports import write_audit

pytestmark = posix_only
IMAGE = Image.new("RGB", (4, 4))


@pytest.mark.parametrize(
    ("photo_mode", "sidecar_mode", "expected"),
    [
        (0o600, 0o644, [0o600, 0o600]),
        (0o644, 0o600, [0o644, 0o600]),
        (0o777, 0o444, [0o644, 0o644]),
    ],
)
def test_a_sorted_copy_and_its_temporary_file_are_no_more_readable_than_the_original(
    tmp_path, monkeypatch, photo_mode, sidecar_mode, expected
):
    temporary_modes = []

    def record_and_move(temporary_path, path):
        temporary_modes.append(get_mode(temporary_path))
        return move_if_absent(temporary_path, path)

    monkeypatch.setattr(sorting, "move_if_absent", record_and_move)
    photo = create_with_mode(tmp_path / "a.jpg", photo_mode)
    sidecar = create_with_mode(tmp_path / "a.jpg.xmp", sidecar_mode)
    sorting.PhotoSorter(tmp_path / "sorted", ["tit"], TemporaryFiles()).copy_photo(
        photo, make_result("tit"), [sidecar]
    )
    copies = sorted((tmp_path / "sorted" / "tit").iterdir())
    assert [get_mode(path) for path in copies] == temporary_modes == expected


@pytest.mark.parametrize("mode", [0o600, 0o400, 0o664])
def test_a_replaced_text_file_and_its_temporary_file_keep_the_mode(tmp_path, mode):
    path = create_with_mode(tmp_path / "results.csv", mode)
    with open_text_output(path, overwrite=True) as file:
        file.write("new")
        assert [get_mode(child) for child in tmp_path.iterdir()] == [mode, mode]
    assert (path.read_text(), get_mode(path)) == ("new", mode)


@pytest.mark.parametrize(("name", "expected_format"), [("a.png", "PNG"), ("a.JPG", "JPEG")])
def test_a_replaced_image_keeps_the_mode(tmp_path, name, expected_format):
    path = create_with_mode(tmp_path / name, 0o600)
    save_image(IMAGE, path, path, overwrite=True)
    with Image.open(path) as saved:
        assert (saved.format, get_mode(path)) == (expected_format, 0o600)


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_new_outputs_are_no_more_readable_than_their_sources(tmp_path, mode):
    sources, directory = [create_with_mode(tmp_path / "source", mode)], tmp_path / "outputs"
    write_text("new", directory / "page.html", False, sources)
    save_image(IMAGE, directory / "a.png", directory / "unused.png", False, sources)
    save_image(IMAGE, None, directory / "a.png", False, sources)
    assert [get_mode(path) for path in directory.iterdir()] == [mode] * 3


def test_the_audit_page_of_a_private_guide_is_private(keypoint_guide, tmp_path):
    guide = Guide.open(shutil.copytree(keypoint_guide.directory, tmp_path / "guide"))
    for path in (guide.directory / "photos").iterdir():
        path.chmod(0o644)
    audit = guide.audit()
    write_audit(guide, audit, tmp_path / "public.html")
    guide.directory.chmod(0o700)
    write_audit(guide, audit, tmp_path / "private.html")
    assert get_mode(tmp_path / "public.html") == 0o644
    assert get_mode(tmp_path / "private.html") == 0o600
