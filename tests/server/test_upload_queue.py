"""The queue of pending photos."""

import os
import stat

import pytest
from server.api import get_class_sizes, queue_photo, run_job
from servers import serve_in_subprocess

import fieldmark
from fieldmark.server import upload_queue
from fieldmark.server.upload_queue import LockedTempDirectory


def list_pending_files(temp_root):
    return [path for path in temp_root.glob("fieldmark-waiting-*/*") if path.name != "in-use"]


@pytest.mark.usefixtures("in_process_jobs")
def test_queued_corrections_are_added_in_one_job(
    create_client, own_guide, new_class_photos, two_subject_photo, temp_root
):
    client = create_client(own_guide.directory)
    queue_photo(client, new_class_photos[0], "Golden finch")
    ids = [queue_photo(client, photo, "Blue", new=True).json()["id"] for photo in new_class_photos]
    client.post("/api/additions/discard", json={"ids": ids[2:]}).raise_for_status()
    for subject in own_guide.identify(two_subject_photo).subjects:
        box = ",".join(map(str, subject.box))
        queue_photo(
            client, two_subject_photo, subject.candidates[0].label, box=box
        ).raise_for_status()
    assert (client.get("/api/site").json()["waiting"], len(list_pending_files(temp_root))) == (4, 3)
    own_guide.rename("Golden finch", "Gold finch")
    run_job(client, "/api/additions/apply")
    expected_sizes = {"Gold finch": 11, "Red-capped finch": 10, "Spotted finch": 11, "Blue": 2}
    assert get_class_sizes(client) == expected_sizes
    names = {photo.name for photo in fieldmark.Guide.open(own_guide.directory).album.photos}
    assert {"Blue/0.jpg", "Blue/1.jpg"} <= names
    assert (client.get("/api/additions").json(), list_pending_files(temp_root)) == ([], [])


def test_an_invalid_addition_is_rejected_before_it_is_queued(client, finch_photo, tmp_path):
    (text_file := tmp_path / "words.jpg").write_text("words")
    for response, expected_text in [
        (queue_photo(client, finch_photo, "Goldn finch"), "Did you mean 'Golden finch'?"),
        (queue_photo(client, finch_photo, " ", new=True), "cannot name a class"),
        (
            queue_photo(client, finch_photo, "Golden finch", box="9000,0,9100,10"),
            "none of the photo",
        ),
        (queue_photo(client, text_file, "Golden finch"), "Cannot read the photo"),
        (client.post("/api/additions/apply"), "No photo is waiting"),
    ]:
        assert expected_text in response.json()["detail"]


@pytest.mark.parametrize("limit", ["MAX_PENDING_PHOTOS", "MAX_PENDING_BYTES"])
def test_the_queue_is_limited_in_photos_and_bytes(
    create_client, finch_guide, new_class_photos, temp_root, monkeypatch, limit
):
    first, second, _ = new_class_photos
    monkeypatch.setattr(
        upload_queue, limit, 1 if limit == "MAX_PENDING_PHOTOS" else first.stat().st_size
    )
    client = create_client(finch_guide.directory)
    responses = [queue_photo(client, photo, "Golden finch") for photo in (first, second, first)]
    assert [response.status_code for response in responses] == [200, 409, 200]
    assert len(list_pending_files(temp_root)) == 1


@pytest.mark.parametrize("is_killed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_pending_photos_are_deleted_after_a_stop_or_a_kill(
    create_client, finch_guide, finch_photo, temp_root, is_killed
):
    with serve_in_subprocess(finch_guide.directory, env={"TMPDIR": str(temp_root)}) as server:
        with server.create_client() as client:
            queue_photo(client, finch_photo, "Golden finch")
        create_client(None)
        assert len(list_pending_files(temp_root)) == 1
        if is_killed:
            server.kill()
    assert len(list_pending_files(temp_root)) == is_killed
    create_client(None)
    assert list_pending_files(temp_root) == []


def test_a_starting_server_deletes_a_queue_directory_whose_lock_is_free(create_client, temp_root):
    (directory := temp_root / "fieldmark-waiting-0").mkdir()
    for name in ("in-use", "photo"):
        (directory / name).touch()
    create_client(None)
    assert not directory.exists()


@pytest.mark.usefixtures("in_process_jobs")
def test_a_pending_photo_follows_its_class_through_a_merge(
    create_client, own_guide, new_class_photos
):
    # Two classes end up with the former name "Golden finch".
    guide = own_guide.rename("Golden finch", "Gold").rename("Spotted finch", "Golden finch")
    client = create_client(guide.directory)
    queue_photo(client, new_class_photos[0], "Golden finch").raise_for_status()
    guide.revise(fieldmark.Revision(merge={"Golden finch": "Red-capped finch"}))
    assert [photo["label"] for photo in client.get("/api/additions").json()] == ["Red-capped finch"]
    run_job(client, "/api/additions/apply")
    assert get_class_sizes(client) == {"Gold": 10, "Red-capped finch": 21}


def test_stopping_the_server_reports_pending_photos(create_client, own_guide, finch_photo, caplog):
    client = create_client(own_guide.directory)
    queue_photo(client, finch_photo, "Golden finch").raise_for_status()
    client.app.state.app_state.close()
    assert "Pending photos that were not added to own: 1." in caplog.messages


def test_the_directory_of_pending_uploads_is_private(temp_root):
    previous_umask = os.umask(0)
    try:
        directory = LockedTempDirectory()
    finally:
        os.umask(previous_umask)
    assert [stat.S_IMODE(path.stat().st_mode) for path in temp_root.iterdir()] == [0o700]
    directory.close()
