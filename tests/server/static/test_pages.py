"""Interviews, judgments, browsing, regions and builds in the browser."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect
from server.browser import (
    JOB_TIMEOUT_MS,
    MARKUP,
    assert_accessible,
    click_button,
    consume_console_error,
    desktop_only,
    release_requests,
    serve_to_page,
    upload_files,
    wait_for_grid,
)
from servers import serve_in_subprocess

import fieldmark


def read_tile_labels(page, guide):
    wait_for_grid(page)
    sources = page.locator(".tile img").evaluate_all("images => images.map(image => image.src)")
    indices = [guide.album.index_by_id[re.search(r"photos/(\w+)", source)[1]] for source in sources]
    return [guide.album.get_tile(index, "subject").label for index in indices]


@desktop_only
def test_a_whole_interview_by_keyboard_becomes_judgments(page, own_guide):
    with serve_to_page(page, own_guide.directory) as server:
        page.goto(server.url)
        click_button(page, "I have no photo")
        first_labels = read_tile_labels(page, own_guide)
        page.keyboard.press("0")
        expect(page.get_by_text("Question 2")).to_be_visible()
        expect(page.locator(".candidate")).to_have_count(0)
        wait_for_grid(page)
        page.keyboard.press("u")
        expect(page.get_by_text("Question 1")).to_be_visible()
        assert read_tile_labels(page, own_guide) == first_labels
        answer_count = 0
        while not page.locator(".prediction").count():
            labels = read_tile_labels(page, own_guide)
            for key in [key for key, label in enumerate(labels, 1) if label == "Spotted finch"][:3]:
                page.keyboard.press(str(key))
            page.keyboard.press("Enter" if "Spotted finch" in labels else "0")
            answer_count += 1
            expect(page.get_by_text(f"Question {answer_count + 1}")).to_be_visible()
        page.reload()
        click_button(page, "Not this one: Golden finch")
        expect(page.get_by_text("Ruled out: Golden finch")).to_be_visible()
        expect(page.locator(".prediction")).to_contain_text("Spotted finch")
        assert_accessible(page)
        click_button(page, "That\u2019s it: Spotted finch")
        click_button(page, "Save my answers")
        expect(page.get_by_text(f"Saved {answer_count} answer")).to_be_visible()
        assert_accessible(page)
    reference_labels = [judgment.reference.split("/")[1] for judgment in own_guide.judgments]
    assert reference_labels == ["Spotted finch"] * answer_count


def test_a_judgment_survives_killing_the_server(page, own_guide):
    def submit_picks(*tile_numbers):
        wait_for_grid(page)
        for tile_number in tile_numbers:
            click_button(page, f"Photo {tile_number}")
        page.keyboard.press("Enter")

    with serve_in_subprocess(own_guide.directory) as server:
        page.goto(f"{server.url}/#/teach")
        page.get_by_label("Your name").fill(MARKUP)
        assert_accessible(page)
        click_button(page, "Start")
        submit_picks(5, 1)
        expect(page.get_by_text("1 answer saved")).to_be_visible()
        wait_for_grid(page)
        assert_accessible(page)
        server.kill()
    (stored,) = fieldmark.Guide.open(own_guide.directory).judgments
    assert (stored.picked, stored.person) == ([stored.shown[4], stored.shown[0]], MARKUP)
    assert 0 < stored.seconds < 600
    submit_picks(3)
    expect(page.get_by_text("Cannot reach fieldmark")).to_be_visible()
    consume_console_error(page, "ERR_CONNECTION")
    with serve_to_page(page, own_guide.directory, server.port):
        click_button(page, "Next")
        expect(page.get_by_text("2 answers saved")).to_be_visible()
        page.get_by_text("Stop teaching").click()
        click_button(page, "Learn from the judgments")
        expect(page.get_by_text("Too few judgments").first).to_be_visible(timeout=JOB_TIMEOUT_MS)
        assert_accessible(page)
    assert len(own_guide.judgments) == 2


def test_a_label_with_markup_is_escaped_on_every_page(page, own_guide, finch_photo):
    manifest = own_guide.directory / "guide.json"
    manifest.write_text(manifest.read_text().replace('"Golden finch"', json.dumps(MARKUP)))
    with serve_to_page(page, own_guide.directory) as server:

        def assert_escaped(selector):
            expect(page.locator(selector).filter(has_text=MARKUP).first).to_be_attached()
            assert (page.locator("main b, img[src=x]").count(), page.title() == "run") == (0, False)
            assert_accessible(page)

        page.goto(f"{server.url}/#/regions")
        page.get_by_label("New name for").first.fill(MARKUP)
        click_button(page, "Rename")
        assert_escaped("h2")
        page.get_by_role("link", name="Identify").click()
        upload_files(page, finch_photo)
        assert_escaped("h1")
        click_button(page, "Not convinced?")
        assert_escaped(".interview .candidate")
        page.get_by_role("link", name="Identify").click()
        upload_files(page, [finch_photo, finch_photo])
        assert_escaped("option")
        page.get_by_role("link", name="Browse").click()
        page.get_by_role("link", name=MARKUP).click()
        assert_escaped("h1")
        page.get_by_role("link", name="Compare with").first.click()
        assert_escaped("h2")
        page.get_by_role("link", name="Map").click()
        assert_escaped("option")


@desktop_only
def test_class_sizes_are_called_subjects_if_a_photo_has_several(page, server):
    def add_subject(route):
        site = route.fetch().json()
        site["guide"]["subjects"] += 1
        route.fulfill(json=site)

    page.goto(f"{server.url}/#/browse")
    expect(page.locator(".gallery .muted")).to_have_text(["10 photos"] * 3)
    page.route("**/api/site", add_subject)
    page.reload()
    expect(page.locator(".gallery .muted")).to_have_text(["10 subjects"] * 3)
    page.get_by_role("link", name="Golden finch").click()
    expect(page.get_by_role("heading", name="10 subjects")).to_be_visible()


@pytest.mark.slow
def test_a_guide_is_built_from_a_selected_directory_and_a_region_is_dropped(
    page, finches, tmp_path, monkeypatch
):
    shutil.copytree(finches / "train", tmp_path / "my photos")
    monkeypatch.chdir(tmp_path)
    with serve_to_page(page) as server:
        page.goto(server.url)
        click_button(page, "my photos")
        expect(page.get_by_text("holds 3 folders")).to_be_visible()
        assert_accessible(page)
        click_button(page, "Build from this folder")
        expect(page.get_by_role("button", name="Cancel")).to_be_visible()
        page.get_by_text("Name its regions").click(timeout=JOB_TIMEOUT_MS)
        first, *others = fieldmark.Guide.open(tmp_path / "my photos.guide").info.regions
        page.once("dialog", lambda dialog: dialog.accept())
        click_button(page, f"Drop {first}")
        expect(page.locator(".region h2")).to_have_text(others, timeout=JOB_TIMEOUT_MS)


def test_a_typed_path_is_built_or_opened_without_pressing_go(
    page, finch_guide, finches, tmp_path, monkeypatch
):
    def submit_build():
        with page.expect_request("**/api/build") as request:
            click_button(page, "Build from this folder")
        body = request.value.post_data_json
        return body["collection"], body["guide"], body["preset"]

    train, test = finches / "train", finches / "test"
    monkeypatch.chdir(tmp_path)
    with serve_to_page(page) as server:
        page.route("**/api/build", lambda route: route.fulfill(json={"state": "cancelled"}))
        page.goto(server.url)
        path_field = page.get_by_label("Folder", exact=True)
        page.get_by_label("Preset").select_option("accurate")
        path_field.fill(f'"{train}"')
        assert_accessible(page)
        assert submit_build() == (str(train), f"{train}.guide", "accurate")
        page.get_by_label("Save the guide as").fill("mine.guide")
        path_field.fill(str(test))
        assert submit_build() == (str(test), "mine.guide", "accurate")
        path_field.fill(str(tmp_path / "missing"))
        click_button(page, "Build from this folder")
        expect(page.locator("#alert")).to_contain_text("missing: No such file or directory")
        consume_console_error(page, "400")
        path_field.fill(str(finch_guide.directory))
        click_button(page, "Build from this folder")
        expect(page.locator("#alert")).to_contain_text("That folder is a guide")
        path_field.fill(str(shutil.copytree(finch_guide.directory, tmp_path / "typed.guide")))
        click_button(page, "Open this guide")
        expect(page.locator("#guide-name")).to_have_text("typed")


def test_the_packaged_guide_is_offered_for_use_and_for_its_parts(page, finches, monkeypatch):
    def add_packaged_guide(route):
        route.fulfill(json=route.fetch().json() | {"packaged": ["birds"]})

    monkeypatch.chdir(finches)
    with serve_to_page(page) as server:
        page.route("**/api/site", add_packaged_guide)
        page.route("**/api/build", lambda route: route.fulfill(json={"state": "cancelled"}))
        page.goto(server.url)
        expect(page.get_by_role("button", name="Use the birds guide")).to_be_visible()
        page.get_by_label("Parts").select_option(":birds")
        page.get_by_label("Preset").select_option("accurate")
        assert_accessible(page)
        with page.expect_request("**/api/build") as request:
            click_button(page, "Build from this folder")
        body = request.value.post_data_json
        expect(page.get_by_text("Cancelled.")).to_be_visible()
    assert (body["parts_from"], body["preset"]) == (":birds", "accurate")


@desktop_only
def test_renaming_a_region_keeps_the_names_typed_for_others(page, own_guide):
    first, second = own_guide.info.regions[:2]
    with serve_to_page(page, own_guide.directory) as server:
        page.goto(f"{server.url}/#/regions")
        first_field, second_field = (
            page.get_by_label(f"New name for {name}", exact=True) for name in (first, second)
        )
        delayed = []
        page.route("**/api/regions/rename", lambda route: delayed.append(route))
        first_field.fill("cap")
        first_field.press("Enter")
        second_field.fill("wi")
        release_requests(page, delayed)
        expect(page.locator(".region h2").first).to_have_text("cap")
        page.keyboard.type("ng\n")
        expect(page.locator(".region h2").nth(1)).to_have_text("wing")
    assert fieldmark.Guide.open(own_guide.directory).info.regions[:2] == ["cap", "wing"]
