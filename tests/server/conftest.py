import re
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest
from drawn import write_class_directories
from PIL import Image
from playwright.sync_api import sync_playwright
from server.browser import TIMEOUT_MS, unload_page
from servers import OWNER_HEADERS, OWNER_TOKEN, serve_in_thread
from starlette.testclient import TestClient

import fieldmark
from fieldmark.server import jobs
from fieldmark.server.app import create_app
from fieldmark.server.auth import Tokens
from fieldmark.server.state import AppState

DEVICES = {
    "phone": {"viewport": {"width": 375, "height": 740}, "has_touch": True, "color_scheme": "dark"},
    "desktop": {"viewport": {"width": 1280, "height": 800}, "color_scheme": "light"},
}
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
LOCAL_URL = re.compile(r"(blob:)?http://127\.0\.0\.1:|data:")


@pytest.fixture(scope="module")
def server(finch_guide, tmp_path_factory):
    """A shared server. Tests may add judgments, but change nothing else."""
    directory = tmp_path_factory.mktemp("server") / "f.guide"
    with serve_in_thread(shutil.copytree(finch_guide.directory, directory)) as server:
        yield server


@pytest.fixture
def client(server):
    with server.create_client() as client:
        yield client


@pytest.fixture
def temp_root(tmp_path, monkeypatch):
    """The system's temporary directory, for a server in this process."""
    (directory := tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


@pytest.fixture
def create_client(temp_root):
    """A function that returns a client of a new application, without a socket."""
    with ExitStack() as stack:

        def create_client(directory):
            app = create_app(AppState(directory), Tokens(OWNER_TOKEN))
            return stack.enter_context(TestClient(app, "http://127.0.0.1", headers=OWNER_HEADERS))

        yield create_client


class InProcessJob:
    """Does a job's work before its request returns, which saves the start of a worker process."""

    def __init__(self, request, on_success):
        fields = {"kind": request.kind, "state": "done"}
        jobs.execute_request(request, fields.update)
        on_success()
        self.status = jobs.Status(**fields)

    def cancel(self):
        pass


@pytest.fixture
def in_process_jobs(monkeypatch):
    monkeypatch.setattr(jobs, "Job", InProcessJob)


@pytest.fixture(scope="session")
def two_subject_photo(finches, tmp_path_factory):
    """A Golden finch and a Spotted finch, side by side."""
    left, right = (
        Image.open(finches / "test" / label / "0.jpg")
        for label in ("Golden finch", "Spotted finch")
    )
    image = Image.new("RGB", (left.width + right.width, min(left.height, right.height)))
    image.paste(left)
    image.paste(right, (left.width, 0))
    image.save(path := tmp_path_factory.mktemp("pair") / "two.jpg", quality=92)
    return path


@pytest.fixture(scope="session")
def new_class_photos(tmp_path_factory):
    """Three photos of a class that the guide lacks."""
    directory = tmp_path_factory.mktemp("blue")
    write_class_directories(directory, 3, labels=["Blue-capped finch"])
    return sorted(directory.glob("*/*.jpg"))


@pytest.fixture(scope="session")
def packed_guide(finch_guide, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained") / "birds"
    return fieldmark.pack(finch_guide, directory, credit="Drawn for the tests.")


@pytest.fixture(scope="session")
def noisy_guide(finch_guide, finches, tmp_path_factory):
    """`wrong.jpg` is a Red-capped finch labelled Golden, and `copy.jpg` is a near-duplicate."""
    directory = tmp_path_factory.mktemp("noisy")
    duplicate = directory / "copy.jpg"
    Image.open(finches / "train" / "Spotted finch" / "0.jpg").save(duplicate, quality=85)
    mislabelled = finches / "test" / "Red-capped finch" / "0.jpg"
    additions = [
        fieldmark.Addition(path=duplicate, label="Spotted finch", name="copy.jpg"),
        fieldmark.Addition(path=mislabelled, label="Golden finch", name="wrong.jpg"),
    ]
    guide = fieldmark.Guide.open(shutil.copytree(finch_guide.directory, directory / "noisy.guide"))
    return guide.revise(fieldmark.Revision(add=additions))


@pytest.fixture
def noisy_guide_copy(noisy_guide, tmp_path):
    return fieldmark.Guide.open(shutil.copytree(noisy_guide.directory, tmp_path / "noisy.guide"))


@pytest.fixture
def guide_directories(finch_guide, tmp_path):
    """Two guides that differ only in their parent directory."""
    return [
        shutil.copytree(finch_guide.directory, tmp_path / name / "finches.guide") for name in "ab"
    ]


@pytest.fixture(scope="session")
def get_device_page():
    """A function that returns the one page of a device. A new page takes seconds to open."""
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (executable := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium on PATH")

    @cache
    def get_device_page(device):
        context = browser.new_context(**DEVICES[device])
        context.set_default_timeout(TIMEOUT_MS)
        page, errors, requests = context.new_page(), [], []
        page.errors, page.sent_requests = errors, requests
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: requests.append(request))
        return page

    with sync_playwright() as playwright:
        flags = [*OFFLINE_FLAGS, "--disable-gpu"]  # an emulated GPU is slower than none
        browser = playwright.chromium.launch(executable_path=executable, args=flags)
        yield get_device_page


@contextmanager
def use_page(page, headers):
    """Give a shared page to one test, which fails on any request that leaves loopback."""
    page.errors.clear()
    page.sent_requests.clear()
    page.context.set_extra_http_headers(headers)
    yield page
    unload_page(page)
    page.unroute_all(behavior="ignoreErrors")
    page.context.clear_cookies()
    assert [sent.url for sent in page.sent_requests if not LOCAL_URL.match(sent.url)] == []


@pytest.fixture(params=["phone", pytest.param("desktop", marks=pytest.mark.slow)])
def page(get_device_page, request):
    """A page with the owner's token, which fails the test on any console error."""
    with use_page(get_device_page(request.param), OWNER_HEADERS) as page:
        yield page
    assert page.errors == []


@pytest.fixture
def anonymous_page(get_device_page):
    with use_page(get_device_page("desktop"), {}) as page:
        yield page
