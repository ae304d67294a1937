"""Interview sessions."""

from fieldmark.server.errors import NotFoundError
from fieldmark.server.sessions import MAX_SESSIONS, SESSION_TTL_SECONDS, SessionStore


def test_an_interview_is_about_the_chosen_subject(client, two_subject_photo):
    content = two_subject_photo.read_bytes()
    first, second = client.post("/api/identify", content=content).json()["result"]["subjects"]
    state = client.post("/api/interviews?subject=1", content=content).json()
    assert client.get(f"/api/interviews/{state['id']}").json()["subject"] == 1
    labels = [record["candidates"][0]["label"] for record in (state, second, first)]
    assert labels[0] == labels[1] != labels[2]
    for subject, upload, status in [(2, content, 400), (-1, content, 422), (1, b"", 400)]:
        response = client.post(f"/api/interviews?subject={subject}", content=upload)
        assert response.status_code == status


def test_a_step_applies_once_and_an_invalid_one_changes_nothing(client):
    state = client.post("/api/interviews").json()
    path, step = f"/api/interviews/{state['id']}", {"revision": 0, "picked": [0]}
    assert client.post(f"{path}/answer", json=step | {"picked": [99]}).status_code == 400
    assert client.get(path).json() == state
    assert client.post(f"{path}/answer", json=step).json()["asked"] == 1
    assert client.post(f"{path}/answer", json=step).status_code == 409
    assert client.post(f"{path}/undo", json={"revision": 1}).json() == state | {"revision": 2}


def test_interviews_expire_when_idle_and_are_limited_in_number(finch_guide):
    now = 0
    sessions = SessionStore(lambda: now)
    idle, active = sessions.add(finch_guide, None), sessions.add(finch_guide, None)

    def is_alive(key):
        try:
            with sessions.acquire(finch_guide, key):
                return True
        except NotFoundError:
            return False

    now += SESSION_TTL_SECONDS - 1
    assert is_alive(active)
    now += 2
    assert (is_alive(idle), is_alive(active)) == (False, True)
    newer = [sessions.add(finch_guide, None) for _ in range(MAX_SESSIONS)]
    assert (is_alive(active), is_alive(newer[0])) == (False, True)


def test_an_interview_survives_a_rename_and_ends_when_its_photos_are_removed(
    create_client, own_guide
):
    client = create_client(own_guide.directory)
    state = client.post("/api/interviews").json()
    path, tile = f"/api/interviews/{state['id']}", state["question"]["tiles"][0]
    client.post(f"{path}/answer", json={"revision": 0, "picked": [0]}).raise_for_status()
    guide = own_guide.rename(tile["label"], "Renamed")
    assert client.post(f"{path}/answer", json={"revision": 1, "picked": [0]}).status_code == 409
    state = client.get(path).json()
    assert (state["asked"], state["candidates"][0]["label"]) == (1, "Renamed")
    guide.remove(photos=[tile["photo"]])
    response = client.get(path)
    assert (response.status_code, "Start a new one" in response.json()["detail"]) == (410, True)
