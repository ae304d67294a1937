"""Double taps, double clicks and repeated keys."""

import pytest
from playwright.sync_api import expect
from server.api import queue_photo
from server.browser import (
    all_devices,
    click_button,
    desktop_only,
    list_posts,
    release_requests,
    upload_files,
    wait_for_grid,
)

CANT_TELL = "Can\u2019t tell"


@pytest.fixture
def clock_page(page):
    """A page whose timers can be paused, so that a second tap is never too late."""
    page.clock.install()
    yield page
    page.clock.resume()


@pytest.fixture
def pending_ids(client, new_class_photos):
    ids = [queue_photo(client, photo, "Golden finch").json()["id"] for photo in new_class_photos]
    yield ids
    client.post("/api/additions/discard", json={"ids": ids}).raise_for_status()


def pause_timers(page):
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)


def prepare_tap(page, name):
    """Return a function that taps or clicks where the first button named `name` is."""
    button = page.get_by_role("button", name=name).first
    button.click(trial=True)
    pause_timers(page)
    box = button.bounding_box()
    tap = page.touchscreen.tap if page.evaluate("navigator.maxTouchPoints") else page.mouse.click
    return lambda: tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def resume_and_wait_for_grid(page):
    page.clock.resume()
    wait_for_grid(page)


@all_devices
def test_a_second_tap_does_not_judge_the_next_grid(clock_page, server):
    page = clock_page
    page.goto(f"{server.url}/#/judge?whole=true")
    tap = prepare_tap(page, CANT_TELL)
    tap()
    expect(page.get_by_text("1 answer saved")).to_be_visible()
    tap()
    resume_and_wait_for_grid(page)
    assert len(list_posts(page, "/api/judgments")) == 1
    assert page.get_by_role("button", pressed=True).count() == 0
    click_button(page, CANT_TELL)
    expect(page.get_by_text("2 answers saved")).to_be_visible()


@desktop_only
def test_a_grid_takes_no_answer_until_it_has_been_visible(clock_page, server):
    page, delayed = clock_page, []
    page.goto(f"{server.url}/#/judge?whole=true")
    resume_and_wait_for_grid(page)
    pause_timers(page)
    page.route("**/api/photos/*", lambda route: delayed.append(route))
    page.keyboard.down("0")
    expect(page.get_by_text("1 answer saved")).to_be_visible()
    page.clock.run_for(5000)
    page.keyboard.up("0")
    page.keyboard.press("0")  # while the images load
    release_requests(page, delayed)
    page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
    page.keyboard.down("0")  # at the moment that they appear
    resume_and_wait_for_grid(page)
    page.keyboard.press("0")  # auto-repeat, since the key is down
    expect(page.get_by_text("1 answer saved")).to_be_visible()
    assert len(list_posts(page, "/api/judgments")) == 1


def test_a_second_tap_does_not_rule_out_the_next_class(clock_page, server):
    page = clock_page
    page.goto(f"{server.url}/#/ask")
    click_button(page, "I have no photo")
    click_button(page, "Photo 1")
    click_button(page, "Next")
    tap = prepare_tap(page, "Not this one")
    tap()
    expect(page.locator(".candidate")).to_have_count(2)
    tap()
    resume_and_wait_for_grid(page)
    assert len(list_posts(page, "/rule-out")) == 1


def test_a_second_tap_does_not_discard_the_next_photo(clock_page, server, pending_ids):
    page = clock_page
    page.goto(f"{server.url}/#/additions")
    tap = prepare_tap(page, "Leave out")
    tap()
    expect(page.locator(".pending-photo")).to_have_count(2)
    tap()
    page.clock.resume()
    click_button(page, "Leave out 2.jpg")
    expect(page.locator(".pending-photo .muted")).to_have_text(["1.jpg"])
    posts = list_posts(page, "/discard")
    assert [post.post_data_json["ids"] for post in posts] == [pending_ids[:1], pending_ids[2:]]


@desktop_only
def test_a_button_is_ignored_while_its_request_is_pending(page, server):
    delayed = []
    page.goto(f"{server.url}/#/ask")
    page.route("**/api/interviews*", lambda route: delayed.append(route))
    for _ in range(2):
        click_button(page, "I have no photo")
    release_requests(page, delayed)
    wait_for_grid(page)
    assert len(list_posts(page, "/api/interviews")) == 1


@desktop_only
def test_a_held_enter_key_activates_a_button_once(page, server, finch_photo):
    page.goto(server.url)
    upload_files(page, [finch_photo, finch_photo])
    expect(page.get_by_role("button", name="Download CSV")).to_be_enabled()
    page.get_by_role("button", name="Download CSV").focus()
    with page.expect_download():
        page.keyboard.down("Enter")
    page.keyboard.press("Enter")  # auto-repeat, since the key is down
    page.get_by_role("link", name="Browse").click()
    expect(page.locator("h1")).to_have_text("3 kinds")
    assert len(list_posts(page, "/api/results.csv")) == 1
