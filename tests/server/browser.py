"""Actions and assertions in a real browser."""

import csv
from contextlib import contextmanager

import pytest
from axe_playwright_python.base import AXE_SCRIPT
from playwright.sync_api import expect
from servers import TIMEOUT_SECONDS, serve_in_thread, wait_until

MARKUP = "<img src=x onerror=document.title='run'><b>\"&amp;"
TIMEOUT_MS = 60_000
JOB_TIMEOUT_MS = 1000 * TIMEOUT_SECONDS
# It filters in the page, because the whole report is slow to transfer.
SERIOUS_VIOLATIONS_SCRIPT = """axe.run({ resultTypes: ["violations"] }).then(({ violations }) => (
    violations.filter(({ impact }) => ["serious", "critical"].includes(impact))
        .map(({ id, nodes }) => [id, nodes[0].html])))"""

# Without one of these marks, a test runs on the phone, and on the desktop as a slow test.
desktop_only = pytest.mark.parametrize("page", ["desktop"], indirect=True)
all_devices = pytest.mark.parametrize("page", ["phone", "desktop"], indirect=True)

expect.set_options(timeout=TIMEOUT_MS)


@contextmanager
def serve_to_page(page, directory=None, port=0):
    """Unload `page` before the server stops, since a pending image would log an error."""
    with serve_in_thread(directory, port) as server:
        yield server
        unload_page(page)


def unload_page(page):
    """Clear the storage of the page's origin, and navigate to an empty document."""
    if page.url.startswith("http"):
        page.evaluate("localStorage.clear(), sessionStorage.clear()")
    page.goto("about:blank")


def assert_accessible(page):
    """Assert that axe reports no serious violation, and that nothing overflows horizontally."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE_SCRIPT)
    assert page.evaluate(SERIOUS_VIOLATIONS_SCRIPT) == []
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def list_posts(page, path):
    """Return the POST requests that the test has made to a URL that contains `path`."""
    return [sent for sent in page.sent_requests if path in sent.url and sent.method == "POST"]


def wait_for_events(page, condition):
    """Poll `condition` while Playwright dispatches the events that it depends on."""
    wait_until(condition, lambda seconds: page.wait_for_timeout(1000 * seconds))


def consume_console_error(page, text):
    """Wait for an expected console error that contains `text`, and remove it from the log."""
    wait_for_events(page, lambda: page.errors)
    assert text in page.errors.pop()


def release_requests(page, routes):
    """Wait for a delayed request, and then let every one continue."""
    wait_for_events(page, lambda: routes)
    for route in routes:
        route.continue_()
    page.unroute_all()


def click_button(page, name):
    page.get_by_role("button", name=name).first.click()


def upload_files(page, files):
    with page.expect_file_chooser() as dialog:
        click_button(page, "Choose photos")
    dialog.value.set_files(files)


def download_csv(page):
    with page.expect_download() as download:
        click_button(page, "Download CSV")
    return list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))


def wait_for_grid(page):
    page.wait_for_selector(".question[data-loaded]")
