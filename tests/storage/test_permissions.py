"""Edits and rebuilds never make a guide's files more readable."""

import shutil

import pytest
from drawn import THREE_SPECIES, write_class_directories
from file_permissions import default_umask, get_file_modes, get_mode, posix_only  # noqa: F401

import fieldmark
from fieldmark import GuideError
from fieldmark.media.image import compute_photo_id
from fieldmark.storage import gallery, guide_files
from fieldmark.storage.transaction import stage_guide

pytestmark = posix_only


@pytest.fixture(scope="module")
def template_directory(build_with_parts, tmp_path_factory):
    """A small collection and its guide, which every account can read."""
    root = tmp_path_factory.mktemp("permissions")
    for split, photo_count, seed in (("train", 3, 1), ("test", 1, 2)):
        write_class_directories(root / "photos" / split, photo_count, seed, THREE_SPECIES[:2])
    build_with_parts(root / "photos", root / "guide")
    set_modes(root, 0o644, 0o755)
    return root


@pytest.fixture
def directory(template_directory, tmp_path):
    return shutil.copytree(template_directory / "guide", tmp_path / "guide")


@pytest.fixture
def guide(directory):
    return fieldmark.Guide.open(directory)


@pytest.fixture
def collection(template_directory, tmp_path):
    return shutil.copytree(template_directory / "photos", tmp_path / "collection")


def set_modes(directory, file_mode, directory_mode):
    for path in (directory, *directory.rglob("*")):
        path.chmod(directory_mode if path.is_dir() else file_mode)


def get_copy_path(directory, photo):
    return guide_files.get_copy_path(directory, compute_photo_id(photo.read_bytes()))


def list_files_with_mode(directory, mode):
    return [path for path in directory.rglob("*") if path.is_file() and get_mode(path) == mode]


@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_changes_keep_the_modes_of_a_guide(guide, directory, collection, mode):
    set_modes(directory, mode, 0o755)
    (directory / guide_files.LOCK_FILE).unlink(missing_ok=True)
    copy_count = len(gallery.list_copies(directory))
    guide.add(collection / "test").rename("Golden finch", "Goldfinch")
    assert len(gallery.list_copies(directory)) > copy_count
    assert get_file_modes(directory) == {mode}


def test_one_private_data_file_stays_private_under_its_next_checksum(guide, directory):
    (before,) = directory.glob("photos-*.json")
    before.chmod(0o600)
    guide.remove(photos=[guide.album.photos[0].name])
    (after,) = directory.glob("photos-*.json")
    assert after != before
    assert list_files_with_mode(directory, 0o600) == [after]


@pytest.mark.parametrize(("file_mode", "directory_mode"), [(0o600, 0o755), (0o640, 0o750)])
def test_a_rebuild_keeps_the_modes_of_a_guide(
    build_with_parts, directory, collection, file_mode, directory_mode
):
    set_modes(directory, file_mode, directory_mode)
    shutil.copy(collection / "test/Golden finch/0.jpg", collection / "train/Golden finch/new.jpg")
    build_with_parts(collection, directory, overwrite=True)
    assert get_file_modes(directory) == {file_mode}
    assert (
        get_mode(directory) == get_mode(directory / guide_files.PHOTO_DIRECTORY) == directory_mode
    )


def test_only_the_copy_of_a_private_photo_is_private(
    build_with_parts, directory, collection, tmp_path
):
    photo = collection / "train/Golden finch/0.jpg"
    photo.chmod(0o600)
    for target in (directory, tmp_path / "new.guide"):
        build_with_parts(collection, target, overwrite=True)
        assert list_files_with_mode(target, 0o600) == [get_copy_path(target, photo)]
        assert get_file_modes(target) == {0o600, 0o644}


def test_only_the_copy_of_an_added_private_photo_is_private(guide, directory, collection):
    photo = collection / "test/Golden finch/0.jpg"
    photo.chmod(0o600)
    guide.add(collection / "test")
    assert list_files_with_mode(directory, 0o600) == [get_copy_path(directory, photo)]


def test_the_staging_directory_of_a_replacement_is_private(directory):
    with stage_guide(directory, True) as staging:
        assert get_mode(staging) == 0o700
        shutil.copytree(directory, staging, dirs_exist_ok=True)


def test_packing_keeps_the_modes_of_the_target(guide, tmp_path):
    target = tmp_path / "packed.guide"
    target.mkdir(0o750)
    fieldmark.pack(guide, target)
    assert (get_mode(target), get_file_modes(target)) == (0o750, {0o644})
    set_modes(target, 0o600, 0o700)
    fieldmark.pack(guide, target, credit="Drawn.", overwrite=True)
    assert (get_mode(target), get_file_modes(target)) == (0o700, {0o600})


def test_a_private_copy_is_not_reported_as_damage(guide, monkeypatch):
    def deny_access(*_):
        raise PermissionError(13, "Permission denied")

    photo, tile = guide.album.photos[0], guide.album.get_tile(0, "subject")
    monkeypatch.setattr(guide_files, "read_regular_file", deny_access)
    with pytest.raises(GuideError, match=f"This account may not read the copy of {photo.name}"):
        guide.album.picture(tile, 32)


def test_the_first_judgment_in_a_private_guide_is_private(guide, directory):
    set_modes(directory, 0o600, 0o755)
    guide.judgments.add(next(guide.survey(1)), [0])
    assert get_mode(directory / guide_files.JUDGMENTS_FILE) == 0o600


def test_images_and_reports_of_a_private_guide_are_private(directory, collection, run, tmp_path):
    directory.chmod(0o700)
    outputs = tmp_path / "outputs"
    labels = list(fieldmark.Guide.open(directory).info.classes)[:2]
    run("regions", directory, "-o", outputs / "regions.png")
    run("compare", directory, *labels, "-o", outputs / "comparison.png")
    evaluation = fieldmark.evaluate(fieldmark.Guide.open(directory), collection)
    fieldmark.write_report(evaluation, outputs / "report.html")
    assert [get_mode(path) for path in outputs.iterdir()] == [0o600] * 3
