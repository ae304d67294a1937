"""Tokens, origin checks, roles and body limits."""

import http.client
import os
import re
import subprocess
import sys

import psutil
import pytest
from playwright.sync_api import expect
from server.browser import assert_accessible, click_button
from servers import OWNER_HEADERS, OWNER_TOKEN, Server, serve_in_subprocess, serve_in_thread
from starlette.testclient import TestClient

import fieldmark
from fieldmark.server.app import STATIC_DIRECTORY, create_app
from fieldmark.server.auth import (
    DEFAULT_MAX_BODY_BYTES,
    MISSING_TOKEN_MESSAGE,
    REJECTED_TOKEN_MESSAGE,
    Tokens,
)
from fieldmark.server.state import AppState
from fieldmark.server.uploads import MAX_PHOTO_BYTES

BASE64_TOKEN = "c2NyaXB0+dG9rZW4/Zm9yLXRlc3Rz=="


@pytest.fixture(scope="module")
def default_server(tmp_path_factory):
    with serve_in_subprocess(cwd=tmp_path_factory.mktemp("home"), token=None) as server:
        yield server


@pytest.fixture(scope="module")
def shared_server(finch_guide):
    with serve_in_subprocess(finch_guide.directory, "--share", "--only", "Golden finch") as server:
        yield server


def get_printed_link(server):
    return re.search(r"http\S+", server.banner)[0]


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "elsewhere.example"},
        {"Host": "127.0.0.1.elsewhere.example"},
        {"Origin": "http://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_other_sites_are_refused(client, server, headers):
    assert client.post("/api/interviews", headers=headers).status_code == 403
    assert client.post("/api/interviews", headers={"Origin": server.url}).status_code == 200


def test_sharing_needs_a_token_even_on_loopback(shared_server):
    with shared_server.create_client(None) as client:
        for path in ("/", "/?token=wrong", "/?token=é", "/api/site", "/static/main.js"):
            assert client.get(path).status_code == 401
        assert client.get(f"/?token={shared_server.tokens.visitor}").headers["location"] == "/"
        assert client.get("/api/site").json()["owner"] is False


def test_a_visitor_can_use_the_guide_but_no_owner_route(shared_server, finch_photo):
    with shared_server.create_client("visitor") as visitor, shared_server.create_client() as owner:
        assert visitor.post("/api/identify", content=finch_photo.read_bytes()).status_code == 200
        assert visitor.post("/api/interviews").status_code == 200
        assert visitor.get("/api/survey").status_code == 200
        statuses = {
            path: visitor.request(method, path, json={}).status_code
            for path, methods in visitor.get("/openapi.json").json()["paths"].items()
            for method, route in methods.items()
            if route["tags"] == ["Owner"]
        }
        assert statuses.keys() >= {"/api/folders", "/api/build", "/api/regions/drop", "/api/learn"}
        assert statuses.keys() >= {"/api/audit", "/api/revise", "/api/additions"}
        assert set(statuses.values()) == {403}
        assert owner.get("/api/additions").status_code == 200


def test_visitors_get_the_checklist_of_the_command_line(shared_server):
    with shared_server.create_client("visitor") as visitor:
        assert visitor.get("/api/site").json()["checklist"] == ["Golden finch"]


def test_no_request_can_name_a_file(client):
    assert client.get("/api/folders").status_code == 403
    for path in ("/api/photos/..%2Fguide.json", "/api/photos/guide.json", "/static/..%2Fauth.py"):
        assert client.get(path).status_code == 404


@pytest.mark.parametrize(
    ("path", "limit"),
    [("/api/identify", MAX_PHOTO_BYTES), ("/api/judgments", DEFAULT_MAX_BODY_BYTES)],
)
def test_a_large_body_is_refused_before_it_is_sent(server, path, limit):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", path, headers=OWNER_HEADERS | {"Content-Length": str(limit + 1)})
    assert connection.getresponse().status == 413
    connection.close()


def test_every_route_and_static_file_requires_the_token(default_server):
    with default_server.create_client() as owner, default_server.create_client(None) as anonymous:
        assert owner.get("/api/folders").status_code == 200
        requests = [
            (method, re.sub(r"\{.*?\}", "0", path))
            for path, methods in owner.get("/openapi.json").json()["paths"].items()
            for method in methods
        ]
        assert {("get", "/api/folders"), ("get", "/api/photos/0")} <= set(requests)
        requests += [("get", f"/static/{path.name}") for path in STATIC_DIRECTORY.iterdir()]
        requests += [("get", "/"), ("head", "/"), ("get", "/openapi.json"), ("get", "/missing")]
        assert {anonymous.request(*request).status_code for request in requests} == {401}


@pytest.mark.parametrize(
    ("headers", "expected_detail"),
    [
        ({}, MISSING_TOKEN_MESSAGE),
        ({"Authorization": "Bearer"}, MISSING_TOKEN_MESSAGE),
        ({"Authorization": "Bearer None"}, REJECTED_TOKEN_MESSAGE),
        ({"Authorization": "Bearer é".encode()}, REJECTED_TOKEN_MESSAGE),
    ],
)
def test_a_script_is_told_how_to_authenticate(default_server, headers, expected_detail):
    with default_server.create_client(None) as client:
        response = client.get("/api/site", headers=headers)
    assert (response.status_code, response.json()) == (401, {"detail": expected_detail})
    assert response.headers["WWW-Authenticate"] == 'Bearer realm="fieldmark"'


def test_a_query_token_is_accepted_only_where_a_redirect_removes_it(default_server):
    query = {"token": default_server.tokens.owner}
    with default_server.create_client(None) as client:
        assert client.get("/openapi.json", params=query).status_code == 401
        assert client.get("/", params=query).headers["Location"] == "/"
        # With the cookie set, an outdated link leads to the page too.
        assert client.get("/?token=outdated").headers["Location"] == "/"
        assert client.get("/api/site").json()["owner"] is True


def test_the_link_sets_a_cookie_and_leaves_no_token_in_the_page(default_server, anonymous_page):
    page = anonymous_page
    page.goto(f"{get_printed_link(default_server)}#/new")
    expect(page.get_by_role("link", name="New guide")).to_be_visible()

    assert page.url == f"{default_server.url}/#/new"
    (cookie,) = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Lax")
    _, *later_requests = page.sent_requests
    visible = [f"{request.url} {request.header_value('referer')}" for request in later_requests]
    assert default_server.tokens.owner not in " ".join(visible)


def test_two_servers_keep_their_cookies_and_a_configured_token_can_be_typed(
    default_server, anonymous_page
):
    page = anonymous_page
    page.goto(get_printed_link(default_server))
    with serve_in_thread(token=BASE64_TOKEN) as second_server:
        assert page.goto(second_server.url).status == 401
        expect(page.locator("h1")).to_have_text("This server requires a token")
        assert_accessible(page)
        page.get_by_label("Token").fill(BASE64_TOKEN)
        click_button(page, "Open")
        expect(page.get_by_role("link", name="New guide")).to_be_visible()
        assert page.goto(default_server.url).status == 200
        assert page.goto(second_server.url).status == 200


def test_tunnels_to_equal_remote_ports_get_different_cookies(default_server):
    with default_server.create_client(None) as client:
        for local_port in (9001, 9002):
            client.get(
                get_printed_link(default_server), headers={"Host": f"localhost:{local_port}"}
            )
        assert sorted(client.cookies) == ["fieldmark-9001", "fieldmark-9002"]


def test_an_open_page_continues_after_a_restart_and_the_new_link(
    anonymous_page, tmp_path, monkeypatch
):
    page = anonymous_page
    monkeypatch.chdir(tmp_path)
    (tmp_path / "moths" / "hawkmoths").mkdir(parents=True)
    with serve_in_thread() as first_server:
        page.goto(first_server.owner_link)
        expect(page.get_by_role("button", name="moths")).to_be_visible()
    with serve_in_thread(port=first_server.port, token="token-after-the-restart") as second_server:
        click_button(page, "moths")
        expect(page.get_by_text(REJECTED_TOKEN_MESSAGE)).to_be_visible()
        page.context.request.get(second_server.owner_link)  # shares cookies, as a new tab does
        click_button(page, "moths")
        expect(page.get_by_role("button", name="hawkmoths")).to_be_visible()


def test_the_owner_token_is_refused_on_a_network_address(temp_root):
    address, tokens = "192.0.2.1", Tokens(OWNER_TOKEN, "visitor-token")  # in process; no socket
    with TestClient(create_app(AppState(None), tokens, [address]), f"http://{address}") as client:
        assert client.get("/", params={"token": tokens.owner}).status_code == 401
        client.get("/", params={"token": tokens.visitor})
        assert client.get("/api/site").json()["owner"] is False


def test_the_token_argument_takes_precedence_and_is_in_no_output_or_command_line(finches, tmp_path):
    script = "import fieldmark; fieldmark.serve(port=0, token=input())"
    environment = os.environ | {"FIELDMARK_TOKEN": "token-from-the-environment"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with psutil.Popen([sys.executable, "-c", script], env=environment, text=True, **pipes) as child:
        try:
            print(OWNER_TOKEN, file=child.stdin, flush=True)
            server = Server.from_banner(child, child.stdout.readline())
            with server.create_client() as client:
                assert client.get(f"/?token={OWNER_TOKEN}").status_code == 303
                body = {"collection": str(finches), "guide": str(tmp_path / "new.guide")}
                assert client.post("/api/build", json=body).status_code == 202
            (worker,) = child.children()
            command_line = " ".join(worker.cmdline())
            with server.create_client(None) as client:
                assert client.get("/?token=token-from-the-environment").status_code == 401
        finally:
            child.terminate()
        output = server.banner + child.stdout.read()
    assert output.startswith(f"fieldmark is at {server.url}/ (with the token that you set)\n")
    assert OWNER_TOKEN not in output + command_line


@pytest.mark.parametrize(
    ("token", "expected_requirement"),
    [
        ("", "have 16 to 512 characters, got 0"),
        ("s" * 15, "have 16 to 512 characters, got 15"),
        ("s" * 513, "have 16 to 512 characters, got 513"),
        *[
            (f"ssssssssssssssss{suffix}", "contain only ASCII letters, digits")
            for suffix in (" s", "\n", "\r", ";", "é")
        ],
    ],
)
def test_an_unusable_token_is_refused(token, expected_requirement, run, monkeypatch):
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: pytest.fail("the server started"))
    with pytest.raises(fieldmark.FieldmarkError, match=f"^token must {expected_requirement}"):
        fieldmark.serve(port=0, token=token)
    monkeypatch.setenv("FIELDMARK_TOKEN", token)
    status, output, errors = run("serve", "--port", 0)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert f"FIELDMARK_TOKEN must {expected_requirement}" in errors
    assert "sss" not in errors
