"""Audits, and changes to a guide's photos and classes, in the browser."""

import pytest
from playwright.sync_api import expect
from server.api import wait_for_job
from server.browser import (
    JOB_TIMEOUT_MS,
    MARKUP,
    assert_accessible,
    click_button,
    consume_console_error,
    desktop_only,
    download_csv,
    serve_to_page,
    upload_files,
    wait_for_grid,
)

import fieldmark


def read_class_sizes(guide):
    return fieldmark.Guide.open(guide.directory).info.classes


def list_pending(client):
    return [(photo["file_name"], photo["label"]) for photo in client.get("/api/additions").json()]


@pytest.mark.usefixtures("in_process_jobs")
def test_decisions_survive_a_reload_and_are_applied_together(page, noisy_guide_copy):
    with serve_to_page(page, noisy_guide_copy.directory) as server:
        page.goto(f"{server.url}/#/audit")
        page.get_by_label("Move wrong.jpg to another").select_option("Spotted finch")
        click_button(page, "Move to Red-capped finch")
        page.reload()
        expect(page.get_by_role("button", pressed=True)).to_have_text("Move to Red-capped finch")
        assert_accessible(page)
        page.get_by_role("link", name="Near-duplicates: 1").click()
        click_button(page, "Remove the right")
        expect(page.get_by_text("2 decisions")).to_be_visible()
        assert_accessible(page)
        page.once("dialog", lambda dialog: dialog.accept())
        click_button(page, "Apply")
        expect(page.get_by_text("No two photos are nearly the same")).to_be_visible(
            timeout=JOB_TIMEOUT_MS
        )
        expect(page.get_by_role("button", name="Apply")).to_have_count(0)
    expected_sizes = {"Golden finch": 10, "Red-capped finch": 11, "Spotted finch": 10}
    assert read_class_sizes(noisy_guide_copy) == expected_sizes


@desktop_only
def test_a_long_audit_is_paginated(page, server):
    with server.create_client() as client:
        tiles = client.get("/api/class?label=golden").json()["photos"]
    pairs = [{"first": first, "second": second} for first in tiles[:2] for second in tiles[2:]]
    audit = {"photos": 30, "mislabelled": [], "duplicates": pairs}
    page.route("**/api/audit", lambda route: route.fulfill(json=audit))
    page.goto(f"{server.url}/#/audit?list=duplicates")
    expect(page.locator("li.card")).to_have_count(12)
    click_button(page, "Keep both")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("li.card")).to_have_count(4)
    click_button(page, "Keep both")
    expect(page.get_by_text("2 decisions")).to_be_visible()


@pytest.mark.usefixtures("in_process_jobs")
def test_corrections_from_every_page_are_added_to_the_guide(
    page, own_guide, new_class_photos, finch_photo
):
    with serve_to_page(page, own_guide.directory) as server:
        page.goto(server.url)
        upload_files(page, new_class_photos[0])
        page.get_by_text("Know what it is?").click()
        page.get_by_label("It is").select_option(label="A new name…")
        page.get_by_role("textbox", name="New name").fill(MARKUP)
        click_button(page, "Add this photo")
        expect(page.get_by_text("1 photo waits")).to_be_visible()
        assert_accessible(page)
        upload_files(page, finch_photo)
        click_button(page, "Not convinced?")
        click_button(page, "That\u2019s it: Golden finch")
        click_button(page, "Add this photo to the guide")
        expect(page.get_by_text("2 photos wait")).to_be_visible()
        page.get_by_role("link", name="Identify").click()
        upload_files(page, new_class_photos[1:])
        page.once("dialog", lambda dialog: dialog.accept(MARKUP))
        page.get_by_label("Name of 1.jpg").select_option(label="A new name…")
        assert download_csv(page)[0]["label"] == MARKUP
        click_button(page, "Add corrections to the guide")
        expect(page.get_by_text("3 photos wait")).to_be_visible()
        assert_accessible(page)
        page.get_by_role("link", name="Review and add").click()
        expect(page.locator(".pending-photo strong")).to_have_text([MARKUP, "Golden finch", MARKUP])
        assert_accessible(page)
        click_button(page, "Add 3 photos")
        expect(page.get_by_text("The guide now has 33 photos")).to_be_visible(
            timeout=JOB_TIMEOUT_MS
        )
    class_sizes = read_class_sizes(own_guide)
    assert (class_sizes[MARKUP], class_sizes["Golden finch"]) == (2, 11)


@pytest.mark.slow
def test_a_class_is_renamed_merged_and_removed(page, own_guide, new_class_photos):
    guide = own_guide.add(new_class_photos[0].parent, label="Blue")
    with serve_to_page(page, guide.directory) as server:
        page.goto(f"{server.url}/#/ask")
        click_button(page, "I have no photo")
        wait_for_grid(page)
        page.goto(f"{server.url}/#/class?label=Golden finch")
        page.get_by_text("Rename, merge or remove").click()
        page.get_by_label("Name", exact=True).fill("Gold")
        assert_accessible(page)
        click_button(page, "Rename")
        expect(page.locator("h1")).to_have_text("Gold", timeout=JOB_TIMEOUT_MS)
        page.get_by_text("Rename, merge or remove").click()
        page.once("dialog", lambda dialog: dialog.dismiss())
        click_button(page, "Remove this kind")
        page.get_by_label("Merge into").select_option("Blue")
        page.once("dialog", lambda dialog: dialog.accept())
        click_button(page, "Merge")
        expect(page.get_by_role("heading", name="13 photos")).to_be_visible(timeout=JOB_TIMEOUT_MS)
        page.get_by_text("Rename, merge or remove").click()
        page.once("dialog", lambda dialog: dialog.accept())
        click_button(page, "Remove this kind")
        expect(page.locator("h1")).to_have_text("2 kinds", timeout=JOB_TIMEOUT_MS)
        page.get_by_role("link", name="Ask").click()
        expect(page.locator("h1")).to_contain_text("what you saw")
    assert list(read_class_sizes(guide)) == ["Red-capped finch", "Spotted finch"]


def test_a_visitor_is_offered_no_change(page, finch_guide, finch_photo):
    page.context.set_extra_http_headers({})  # removes the owner's token
    with serve_to_page(page, finch_guide.directory) as server:
        page.goto(f"{server.url}/?token={server.tokens.visitor}")
        upload_files(page, finch_photo)
        expect(page.locator("h1")).to_have_text("Golden finch")
        expect(page.get_by_text("Know what it is?")).to_have_count(0)
        page.get_by_role("link", name="Golden finch").click()
        expect(page.get_by_role("heading", name="Look-alikes")).to_be_visible()
        expect(page.get_by_text("Rename, merge or remove")).to_have_count(0)
        expect(page.get_by_role("link", name="Audit")).to_have_count(0)


@desktop_only
@pytest.mark.usefixtures("in_process_jobs")
def test_pending_photos_follow_later_changes_in_the_table(page, own_guide, finches):
    photos = [finches / "test" / "Golden finch" / f"{index}.jpg" for index in range(3)]
    with serve_to_page(page, own_guide.directory) as server, server.create_client() as client:
        page.goto(server.url)
        upload_files(page, photos)
        undone, changed, kept = (page.get_by_label(f"Name of {photo.name}") for photo in photos)
        for row in (undone, changed, kept):
            row.select_option("Spotted finch")
        click_button(page, "Add corrections to the guide")
        expect(page.get_by_text("3 photos wait")).to_be_visible()
        changed.select_option("Red-capped finch")
        undone.select_option("Golden finch")
        expect(page.get_by_text("2 photos wait")).to_be_visible()
        assert list_pending(client) == [("2.jpg", "Spotted finch"), ("1.jpg", "Red-capped finch")]

        page.route("**/discard", lambda route: route.abort(), times=1)
        kept.select_option("Golden finch")
        expect(page.locator("#alert")).to_contain_text("2.jpg: Cannot reach fieldmark")
        expect(kept).to_have_value("Spotted finch")
        consume_console_error(page, "ERR_FAILED")

        client.post("/api/additions/apply").raise_for_status()
        assert wait_for_job(client)["state"] == "done"
        kept.select_option("Golden finch")
        expect(page.locator("#alert")).to_contain_text("2.jpg: That photo has already been added")
        consume_console_error(page, "410")
    assert read_class_sizes(own_guide) == {
        "Golden finch": 10,
        "Red-capped finch": 11,
        "Spotted finch": 11,
    }


@desktop_only
def test_a_former_name_in_a_table_does_not_become_a_class(page, own_guide, finch_photo):
    with serve_to_page(page, own_guide.directory) as server, server.create_client() as client:
        page.goto(server.url)
        upload_files(page, [finch_photo, finch_photo])
        expect(page.locator("tbody select")).to_have_count(2)
        page.locator("tbody select").first.select_option("Spotted finch")
        own_guide.rename("Spotted finch", "Dotted finch")
        page.get_by_role("link", name="Browse").click()
        expect(page.get_by_text("Dotted finch")).to_be_visible(timeout=JOB_TIMEOUT_MS)
        page.get_by_role("link", name="Identify").click()
        click_button(page, "Add corrections to the guide")
        expect(page.locator("#alert")).to_contain_text("no class 'Spotted finch'")
        consume_console_error(page, "400")
        assert list_pending(client) == []
