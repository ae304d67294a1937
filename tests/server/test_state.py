"""The server's state when another guide is opened, and during an audit."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from server.api import get_class_sizes, open_guide, queue_photo, run_job, wait_for_job

import fieldmark


@pytest.mark.usefixtures("in_process_jobs")
def test_pending_photos_join_only_their_own_guide(
    create_client, guide_directories, finch_photo, tmp_path
):
    first, second = guide_directories
    client = create_client(None)
    open_guide(client, first)
    queue_photo(client, finch_photo, "Golden finch").raise_for_status()
    site = open_guide(client, second)
    assert (site["waiting"], client.get("/api/additions").json()) == (0, [])
    assert site["pending_elsewhere"] == [
        {"guide_name": "finches", "guide_path": str(first), "photo_count": 1}
    ]
    assert "No photo is waiting" in client.post("/api/additions/apply").json()["detail"]
    (link := tmp_path / "link.guide").symlink_to(first)
    site = open_guide(client, link)
    assert (site["waiting"], site["pending_elsewhere"]) == (1, [])
    run_job(client, "/api/additions/apply")
    assert get_class_sizes(client)["Golden finch"] == 11
    assert open_guide(client, second)["guide"]["classes"]["Golden finch"] == 10


@pytest.mark.usefixtures("in_process_jobs")
def test_a_job_and_an_interview_do_not_carry_over(create_client, guide_directories):
    first, second = guide_directories
    client = create_client(None)
    open_guide(client, first)
    interview_path = f"/api/interviews/{client.post('/api/interviews').json()['id']}"
    (question,) = client.get("/api/survey").json()
    client.post("/api/judgments", json={"question": question, "picked": [0]}).raise_for_status()
    client.post("/api/learn").raise_for_status()
    assert wait_for_job(client)["lesson"]["judgments"] == 1
    open_guide(client, first)
    assert client.get("/api/job").json()["kind"] == "learn"
    open_guide(client, second)
    assert client.get("/api/job").json() is None
    response = client.post(f"{interview_path}/judgments", json={"label": "Golden finch"})
    assert (response.status_code, "another guide" in response.text) == (410, True)


def test_a_request_for_another_guide_is_refused(create_client, guide_directories, finch_photo):
    client = create_client(None)
    stale, current = (
        {"Fieldmark-Guide": open_guide(client, directory)["guide_id"]}
        for directory in guide_directories
    )
    responses = [
        client.post("/api/revise", json={"remove": ["Golden finch"]}, headers=stale),
        client.post("/api/regions/rename", json={"region": "region-1", "name": "x"}, headers=stale),
        client.post("/api/identify", content=finch_photo.read_bytes(), headers=stale),
        client.get("/api/site", headers=stale),
        client.get("/api/job", headers=stale),
        client.get("/api/regions", headers=current),
    ]
    assert [response.status_code for response in responses] == [409, 409, 409, 200, 200, 200]


def test_an_audit_blocks_no_other_request(create_client, own_guide, finch_photo, monkeypatch):
    started, released, audit = threading.Event(), threading.Event(), fieldmark.Guide.audit

    def block_audit(guide):
        started.set()
        assert released.wait(120)
        return audit(guide)

    monkeypatch.setattr(fieldmark.Guide, "audit", block_audit)
    client = create_client(own_guide.directory)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(client.get, "/api/audit")
        assert started.wait(120)
        client.post("/api/identify", content=finch_photo.read_bytes()).raise_for_status()
        released.set()
        assert future.result().json()["photos"] == 30
