"""Audits, revisions and directory listings through the API."""

from server.api import run_job


def test_resolved_findings_leave_the_audit(create_client, noisy_guide_copy):
    client = create_client(noisy_guide_copy.directory)
    audit = client.get("/api/audit").json()
    mislabelled, pair = audit["mislabelled"][0], audit["duplicates"][0]
    assert (mislabelled["photo"], pair["second"]["photo"]) == ("wrong.jpg", "copy.jpg")
    distinct = [[pair[key]["photo_id"] for key in ("first", "second")]]
    # Repeats make the job request longer than the limit of a command-line argument.
    confirm = [finding["photo_id"] for finding in audit["mislabelled"]] * 10_000
    run_job(client, "/api/revise", confirm=confirm, distinct=distinct)
    assert client.get("/api/audit").json() == {"photos": 32, "mislabelled": [], "duplicates": []}


def test_a_revision_cannot_name_a_file_or_create_a_class(client, finch_guide, finch_photo):
    photo = finch_guide.album.photos[0].id
    for changes, status in [
        ({"add": [{"path": str(finch_photo), "label": "Golden finch"}]}, 422),
        ({"relabel": {photo: "Goldn finch"}}, 400),
        ({}, 400),
    ]:
        assert client.post("/api/revise", json=changes).status_code == status
    assert client.get("/api/job").json() is None


def test_a_directory_listing_omits_hidden_and_system_directories(create_client, tmp_path):
    for name in ("owls", ".hidden", "__macosx", "@eaDir"):
        (tmp_path / "photos" / name).mkdir(parents=True)
    response = create_client(None).get("/api/folders", params={"path": str(tmp_path / "photos")})
    assert [entry["name"] for entry in response.json()["folders"]] == ["owls"]
