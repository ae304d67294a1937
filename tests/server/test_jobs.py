"""Background jobs."""

import shutil

import pytest
from server.api import wait_for_job
from servers import serve_in_thread, wait_until
from synthetic_judgments import generate_judgments, write_json_lines


def test_learning_runs_in_the_background_and_updates_the_served_guide(
    create_client, own_guide, tmp_path
):
    positions = {photo.name: int(photo.id, 16) % 1000 for photo in own_guide.album.photos}
    own_guide.judgments.import_file(
        write_json_lines(tmp_path / "in.jsonl", generate_judgments(positions, 800))
    )
    client = create_client(own_guide.directory)
    before = client.get("/api/map").json()
    assert client.post("/api/learn").json()["state"] == "running"
    assert client.post("/api/learn").status_code == 409
    (report,) = wait_for_job(client)["lesson"]["regions"]
    assert report["after"] > report["before"]
    assert client.get("/api/map").json() != before
    own_guide.edit_regions(rename={own_guide.info.regions[0]: "cap"})
    assert client.get("/api/regions").json()[0]["name"] == "cap"


def test_a_cancelled_or_failed_build_leaves_nothing(finches, tmp_path, monkeypatch):
    collection = shutil.copytree(finches, tmp_path / "photos")
    body = {"collection": str(collection), "guide": str(tmp_path / "new.guide")}
    monkeypatch.chdir(tmp_path)
    with serve_in_thread() as server, server.create_client() as client:
        client.post("/api/build", json=body).raise_for_status()
        wait_until(lambda: list(tmp_path.glob(".*.draft")))
        assert client.get("/api/job").json()["state"] == "running"
        client.post("/api/job/cancel").raise_for_status()
        assert client.get("/api/job").json()["state"] == "cancelled"
        client.post("/api/build", json=body | {"collection": "nowhere"})
        assert "There is no collection" in wait_for_job(client)["error"]
        assert client.get("/api/classes").status_code == 409
    assert list(tmp_path.iterdir()) == [collection]


@pytest.mark.slow
def test_a_build_takes_parts_from_another_guide(create_client, packed_guide, finches, tmp_path):
    client = create_client(None)
    body = {"collection": str(finches), "guide": str(tmp_path / "new.guide")}
    client.post("/api/build", json=body | {"parts_from": str(packed_guide.directory)})
    assert wait_for_job(client)["state"] == "done"
    assert client.get("/api/site").json()["guide"]["credit"] == "Drawn for the tests."
