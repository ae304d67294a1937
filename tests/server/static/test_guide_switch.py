"""The page's state when another guide is opened."""

from playwright.sync_api import expect
from server.api import open_guide
from server.browser import (
    assert_accessible,
    click_button,
    consume_console_error,
    desktop_only,
    serve_to_page,
    upload_files,
    wait_for_grid,
)


def open_guide_on_page(page, directory):
    page.get_by_role("link", name="New guide").click()
    page.get_by_label("Folder", exact=True).fill(str(directory))
    page.keyboard.press("Enter")
    click_button(page, "Open this guide")
    expect(page.locator("nav [aria-current]")).to_have_text("Identify")


def test_a_table_and_its_pending_photos_stay_with_their_guide(
    page, guide_directories, new_class_photos
):
    first, second = guide_directories
    with serve_to_page(page) as server:
        page.goto(server.url)
        open_guide_on_page(page, first)
        upload_files(page, new_class_photos[:2])
        page.once("dialog", lambda dialog: dialog.accept("Blue"))
        page.get_by_label("Name of 1.jpg").select_option(label="A new name…")
        click_button(page, "Add corrections to the guide")
        expect(page.get_by_text("1 photo waits to join the guide")).to_be_visible()
        open_guide_on_page(page, second)
        expect(page.locator("h1")).to_have_text("What did you see?")
        expect(page.locator(".note")).to_contain_text(["1 photo waits to join another guide"])
        assert_accessible(page)
        click_button(page, "Open that guide")
        expect(page.locator(".pending-photo strong")).to_have_text(["Blue"])
        page.get_by_role("link", name="Identify").click()
        expect(page.get_by_label("Name of 1.jpg")).to_have_value("Blue")


@desktop_only
def test_the_position_in_the_study_is_kept_for_each_guide(page, guide_directories):
    with serve_to_page(page) as server, server.create_client() as client:
        for directory in guide_directories:
            open_guide(client, directory)
            page.goto(f"{server.url}/#/study")
            page.reload()
            expect(page.get_by_text("Grid 1 of 40")).to_be_visible()
            click_button(page, "Can\u2019t tell")
            expect(page.get_by_text("Grid 2 of 40")).to_be_visible()
            wait_for_grid(page)


@desktop_only
def test_a_stale_tab_changes_nothing_and_guides_with_equal_names_share_no_checklist(
    page, guide_directories
):
    first, second = guide_directories
    with serve_to_page(page) as server, server.create_client() as client:
        open_guide(client, first)
        page.goto(f"{server.url}/#/checklist")
        page.locator("textarea").fill("Golden finch")
        click_button(page, "Use this checklist")
        expect(page.locator("#checklist")).to_have_text("Checklist: 1 kind")
        page.get_by_role("link", name="Regions").click()
        page.get_by_label("New name for").first.fill("cap")
        regions = open_guide(client, second)["guide"]["regions"]
        click_button(page, "Rename")
        expect(page.locator("#alert")).to_contain_text("Another guide has been opened")
        consume_console_error(page, "409")
        site = client.get("/api/site").json()
        assert site["guide"]["regions"] == regions
        page.get_by_role("link", name="Browse").click()
        expect(page.locator("h1")).to_have_text("3 kinds")
        expect(page.locator("#checklist")).to_have_text("Checklist: off")
