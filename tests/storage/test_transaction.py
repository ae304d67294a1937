"""Atomic changes, staged builds, cleanup and concurrent readers."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fieldmark import Guide, GuideError
from fieldmark.storage import guide_files
from fieldmark.storage.guide_files import JUDGMENTS_FILE, LOCK_FILE
from fieldmark.storage.transaction import check_target, commit_manifest, lock_guide, stage_guide

STAGING_SCRIPT = """
import pathlib, sys
from fieldmark.storage.transaction import stage_guide
with stage_guide(pathlib.Path(sys.argv[1]), False) as staging:
    print(staging, flush=True)
    input()
"""


@pytest.fixture
def directory(own_guide):
    return own_guide.directory


def list_entries(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*")} - {LOCK_FILE}


def commit_file(directory, name="extra.json", content=b"1"):
    with lock_guide(directory) as before:
        after = guide_files.add_data_files(directory, before, {name: content})
        commit_manifest(directory, before, after)


def simulate_build(staging, guide):
    shutil.copytree(guide.directory, staging, dirs_exist_ok=True)


def test_a_replaced_guide_keeps_concurrent_judgments(own_guide, finch_guide, directory):
    commit_file(directory)
    first, second, third = own_guide.survey(3)
    own_guide.judgments.add(first, [0])
    with stage_guide(directory, True) as staging:
        simulate_build(staging, finch_guide)
        own_guide.judgments.add(second, [0])
    own_guide.judgments.add(third, [0])
    assert len(Guide.open(directory).judgments) == 3
    assert list_entries(directory) == list_entries(finch_guide.directory) | {JUDGMENTS_FILE}


def test_a_build_does_not_overwrite_a_concurrent_change(finch_guide, directory):
    expected_error = pytest.raises(GuideError, match="changed during")
    with expected_error, stage_guide(directory, True) as staging:
        simulate_build(staging, finch_guide)
        commit_file(directory)
    assert "extra.json" in guide_files.read_manifest(directory).files


@pytest.mark.parametrize(("overwrite", "cause"), [(False, "exists"), (True, "changed during")])
def test_the_first_of_two_concurrent_builds_to_finish_wins(finch_guide, tmp_path, overwrite, cause):
    target, expected_error = tmp_path / "guide", pytest.raises(GuideError, match=cause)
    with expected_error, stage_guide(target, overwrite) as slow_staging:
        simulate_build(slow_staging, finch_guide)
        with stage_guide(target, overwrite) as fast_staging:
            simulate_build(fast_staging, finch_guide)
            commit_file(fast_staging)
    assert "extra.json" in Guide.open(target).manifest.files
    assert [path.name for path in tmp_path.iterdir()] == ["guide"]


@pytest.mark.parametrize("pattern", ["guide.json", "classifier-*", "photos", LOCK_FILE])
@pytest.mark.parametrize("is_link", [False, True])
def test_a_damaged_guide_can_be_replaced(finch_guide, directory, tmp_path, pattern, is_link):
    (directory / LOCK_FILE).touch()
    (path,) = directory.glob(pattern)
    path.rename(tmp_path / "moved")
    (outside := tmp_path / "outside").mkdir()
    if is_link:
        path.symlink_to(outside)
    with stage_guide(directory, True) as staging:
        simulate_build(staging, finch_guide)
    Guide.open(directory).album.check()
    assert not list_entries(outside)


def test_damaged_judgments_stop_a_build_at_its_start(directory):
    (directory / JUDGMENTS_FILE).write_bytes(b"junk" * 100)
    with pytest.raises(GuideError, match="move it out"):
        stage_guide(directory, True).__enter__()


def test_a_staging_directory_is_deleted_only_after_its_build_is_killed(tmp_path):
    command = [sys.executable, "-c", STAGING_SCRIPT, tmp_path / "guide"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        staging = tmp_path / process.stdout.readline().decode().strip()
        check_target(tmp_path / "other", False)
        assert (staging / "photos").is_dir()
        process.kill()
    check_target(tmp_path / "other", False)
    assert not list_entries(tmp_path)


def test_cleanup_deletes_only_the_files_of_a_failed_change(directory):
    for name in ("notes.json", ".notes.txt.0123abcd.part", "photos/mine.jpg"):
        (directory / name).touch()
    expected = list_entries(directory)
    expected_error = pytest.raises(KeyboardInterrupt)
    with expected_error, lock_guide(directory):
        guide_files.write_data_files(directory, {"extra.json": b"1"})
        guide_files.get_copy_path(directory, "0" * 20).touch()
        (directory / ".guide.json.0123abcd.part").touch()
        (directory / "photos" / f".{'0' * 20}.jpg.0123abcd.part").touch()
        raise KeyboardInterrupt
    assert list_entries(directory) == expected


def test_cleanup_skips_a_guide_with_a_wrong_checksum(own_guide, directory):
    manifest, expected = own_guide.manifest, list_entries(directory)
    files = manifest.files | {guide_files.FEATURES_FILE: "0" * 20}
    guide_files.write_manifest(directory, manifest.model_copy(update={"files": files}))
    with lock_guide(directory):
        pass
    assert list_entries(directory) == expected


def test_concurrent_changes_are_all_committed(directory):
    names = [f"file{index}.json" for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: commit_file(directory, name), names))
    manifest = guide_files.read_manifest(directory)
    assert {guide_files.read_verified_file(directory, manifest, name) for name in names} == {b"1"}


def test_an_open_guide_reports_a_concurrent_change_and_not_damage(own_guide, directory):
    gallery, unread_gallery = own_guide.album, Guide.open(directory).album
    content = guide_files.PHOTO_LIST_ADAPTER.dump_json(gallery.photos[1:])
    commit_file(directory, guide_files.PHOTO_LIST_FILE, content)
    for read in (
        lambda: unread_gallery.photos,
        lambda: gallery.picture(gallery.get_tile(0, "subject"), 16),
        gallery.check,
    ):
        with pytest.raises(GuideError, match="was changed while it was open"):
            read()
    guide_files.get_copy_path(directory, gallery.photos[1].id).unlink()
    with pytest.raises(GuideError, match="damaged"):
        gallery.picture(gallery.get_tile(1, "subject"), 16)


def test_a_read_is_retried_after_a_concurrent_change(directory):
    commit_file(directory)
    pending_contents = [b"3", b"2"]

    def read_file():
        manifest = guide_files.read_manifest(directory)
        if pending_contents:
            commit_file(directory, content=pending_contents.pop())
        return guide_files.read_verified_file(directory, manifest, "extra.json")

    assert guide_files.retry_on_change(read_file) == b"3"
