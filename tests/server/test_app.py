"""Startup errors and error responses."""

import pytest

import fieldmark
from fieldmark.storage.guide_files import GuideChangedError


def test_a_port_in_use_is_a_one_line_error(server, run):
    status, _, errors = run("serve", "--port", server.port)
    assert (status, errors.count("\n")) == (2, 1)
    assert "Choose another port" in errors


def test_bad_options_stop_the_server_from_starting(finch_guide, run):
    for arguments, expected_text in [
        ([finch_guide.directory, "--only", "Goldn finch"], "did you mean 'Golden finch'?"),
        (["--only", "Golden finch"], "Give the guide too"),
        (["--device", "abacus"], "abacus"),
    ]:
        status, _, errors = run("serve", *arguments)
        assert (status, expected_text in errors) == (2, True)


def test_a_concurrent_guide_change_is_a_409_without_a_path(create_client, finch_guide, monkeypatch):
    def raise_changed(guide):
        raise GuideChangedError(guide.directory)

    monkeypatch.setattr(fieldmark.Guide, "audit", raise_changed)
    response = create_client(finch_guide.directory).get("/api/audit")
    assert (response.status_code, str(finch_guide.directory) in response.text) == (409, False)


@pytest.mark.parametrize(("role", "has_path"), [("owner", True), ("visitor", False)])
def test_a_guide_error_is_a_500_whose_path_only_the_owner_sees(server, monkeypatch, role, has_path):
    def raise_error(guide, first, second):
        raise fieldmark.GuideError("/guides/private is damaged.")

    monkeypatch.setattr(fieldmark.Guide, "compare", raise_error)
    with server.create_client(role) as client:
        response = client.get("/api/comparison?first=golden&second=spotted")
    assert (response.status_code, "/guides/private" in response.text) == (500, has_path)
