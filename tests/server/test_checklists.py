"""Checklists through the API."""

import pytest
from server.api import identify_subject

from fieldmark.server.checklists import MAX_CHECKLIST_LINES


def add_checklist(client, text):
    return client.post("/api/checklists", json={"text": text}).raise_for_status().json()["id"]


def assert_uses_checklist(client, guide, photo, only, **params):
    (expected,) = guide.identify(photo, checklist=guide.checklist(only=only)).subjects
    assert identify_subject(client, photo, **params) == expected


def convert_file(client, content):
    headers = {"Content-Type": "application/octet-stream"}
    return client.post("/api/checklists/text", content=content, headers=headers)


def test_a_checklist_gives_the_results_of_the_python_call(client, finch_guide, finch_photo):
    for text, arguments in [
        ("golden finch\nspotted finch\nspotted finch", {"only": ["Golden finch", "Spotted finch"]}),
        ("Golden finch,1\nSpotted finch,9", {"prior": {"Golden finch": 1, "Spotted finch": 9}}),
    ]:
        expected = finch_guide.identify(finch_photo, checklist=finch_guide.checklist(**arguments))
        key = add_checklist(client, text)
        assert identify_subject(client, finch_photo, checklist=key) == expected.subjects[0]
    assert len(identify_subject(client, finch_photo).candidates) == 3


def test_a_subject_off_the_list_is_flagged_in_its_result_and_its_interview(client, finch_photo):
    key = add_checklist(client, "Spotted finch\nRed-capped finch")
    content = finch_photo.read_bytes()
    assert identify_subject(client, finch_photo, checklist=key).off_list
    assert client.post(f"/api/interviews?checklist={key}", content=content).json()["off_list"]
    assert not client.post("/api/interviews", content=content).json()["off_list"]


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("Dodo\nSpoted finch", "'Spoted finch' (did you mean 'Spotted finch'?), 'Dodo'."),
        ("", "lists no names"),
        ("Golden finch,-1", "line 1: expected a weight"),
        ("a\n" * (MAX_CHECKLIST_LINES + 1), "Shorten it"),
    ],
    ids=["misspelt", "empty", "negative", "long"],
)
def test_a_bad_checklist_is_explained_without_a_path(client, text, expected_text):
    response = client.post("/api/checklists", json={"text": text})
    assert response.status_code == 400
    assert response.json()["detail"].startswith("The checklist")
    assert expected_text in response.json()["detail"]


def test_a_checklist_is_never_read_as_a_path(client, finch_photo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "list.txt").write_text("Golden finch")
    response = client.post("/api/checklists", json={"text": str(path)})
    assert (response.status_code, "matches no class" in response.text) == (400, True)
    response = client.post("/api/identify?checklist=list.txt", content=finch_photo.read_bytes())
    assert (response.status_code, "no longer has that checklist" in response.text) == (409, True)


def test_unmatched_names_are_returned_with_suggestions(client):
    text = "Golden finch\nDodo\nSpoted finch\nDodo"
    body = client.post("/api/checklists", json={"text": text}).json()
    assert (body["labels"], body["unmatched"]) == (["Golden finch"], ["Dodo", "Spoted finch"])
    assert body["suggestions"] == {"Spoted finch": "Spotted finch"}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "Submission ID,Common Name,Scientific Name,Count,Location\n"
            "S1,Dodo,Raphus,40,Home\nS2,Dodo,Raphus,X,Home\nS2,Pinson,Golden finch,,Home\n",
            "Dodo\nGolden finch\n",
        ),
        ("Dodo;2\nRed-capped finch;X\nDodo;3", "name\tweight\nDodo\t5\nRed-capped finch\t1\n"),
        ("Dodo;1,2340\nGolden finch;2", "name\tweight\nDodo\t1.234\nGolden finch\t2.0\n"),
    ],
    ids=["export", "counts", "decimals"],
)
def test_a_file_is_reduced_to_text_that_is_a_checklist(client, content, expected):
    assert convert_file(client, content.encode("utf-16")).json() == {"text": expected}
    assert client.post("/api/checklists", json={"text": expected}).json()["unmatched"] == ["Dodo"]


def test_an_empty_file_is_explained(client):
    assert convert_file(client, b"").json()["detail"].startswith("The checklist lists no names")


def test_checklists_follow_a_change_of_classes(create_client, own_guide, finch_photo):
    only, client = "golden finch,spotted finch", create_client(own_guide.directory)
    client.app.state.app_state.checklists.set_default(own_guide, own_guide.checklist(only))
    valid_key = add_checklist(client, "golden finch\nspotted finch")
    stale_key = add_checklist(client, "Spotted finch")
    assert_uses_checklist(client, own_guide, finch_photo, only)
    assert_uses_checklist(client, own_guide, finch_photo, None, checklist="none")
    renamed = own_guide.rename("Spotted finch", "Spotty finch")
    assert client.get("/api/site").json()["checklist"] == ["Golden finch", "Spotty finch"]
    assert_uses_checklist(client, renamed, finch_photo, "golden finch,spotty finch")
    assert_uses_checklist(client, renamed, finch_photo, "golden finch", checklist=valid_key)
    response = client.post(f"/api/interviews?checklist={stale_key}")
    assert response.status_code == 409
    assert "the guide lacks: 'Spotted finch'." in response.json()["detail"]
