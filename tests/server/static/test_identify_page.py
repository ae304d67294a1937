"""Results, the batch table and checklists in the browser."""

import re
import shutil

from PIL import Image
from playwright.sync_api import expect
from scripted import make_boxed_subject
from server.browser import (
    all_devices,
    assert_accessible,
    click_button,
    consume_console_error,
    download_csv,
    list_posts,
    serve_to_page,
    upload_files,
)

from fieldmark.results import Result
from fieldmark.visualization.reports import encode_data_url


def predict_labels(guide, photo):
    return [subject.candidates[0].label for subject in guide.identify(photo).subjects]


def override_subjects(page, *changes):
    """Override fields of each response's subject in turn. None removes the subject."""
    remaining = list(changes)

    def handle_route(route):
        change, body = remaining.pop(0), route.fetch().json()
        subjects = body["result"]["subjects"]
        body["result"]["subjects"] = [subjects[0] | change] if change is not None else []
        route.fulfill(json=body)

    page.route("**/api/identify*", handle_route)


@all_devices
def test_an_upload_shows_the_label_the_box_and_the_explanation(page, server, finch_photo):
    page.goto(server.url)
    expect(page.get_by_role("heading", name="What did you see?")).to_be_visible()
    assert_accessible(page)
    upload_files(page, finch_photo)
    expect(page.locator("h1")).to_have_text("Golden finch")
    expect(page.locator(".annotated rect.subject")).to_have_count(1)
    expect(page.get_by_role("heading", name="Why Golden finch and not")).to_be_visible()
    assert_accessible(page)
    click_button(page, "Not convinced?")
    page.wait_for_selector(".question")
    page.reload()
    expect(page.get_by_alt_text("Your photo")).to_be_visible()
    expect(page.locator(".candidate").first).to_contain_text("Golden finch")


def test_a_batch_is_sorted_corrected_and_downloaded(page, server, finch_photo, tmp_path):
    (tmp_path / "notes.jpg").write_text("not a photo")
    photos = [shutil.copy(finch_photo, tmp_path / f"{index}.jpg") for index in range(4)]
    page.goto(server.url)
    upload_files(page, [*photos, tmp_path / "notes.jpg"])
    expect(page.get_by_text("The least sure come first")).to_be_visible()
    expect(page.locator("tbody tr").first).to_contain_text("not a photo")
    assert_accessible(page)
    page.get_by_label("Name of 1.jpg").select_option("Spotted finch")
    rows = download_csv(page)
    labels = [row["label"].removesuffix(" finch") for row in rows]
    assert labels == ["Golden", "Spotted", "Golden", "Golden", ""]
    consume_console_error(page, "400")


def test_one_of_several_subjects_is_selected_and_starts_an_interview(
    page, server, finch_guide, two_subject_photo
):
    first, second = predict_labels(finch_guide, two_subject_photo)
    page.goto(server.url)
    upload_files(page, two_subject_photo)
    expect(page.locator("h1")).to_have_text(first)
    page.locator(".annotated rect.subject:not(.selected)").click()
    expect(page.locator("h1")).to_have_text(second)
    expect(page.get_by_role("heading", name=f"Why subject 2 is {second}")).to_be_visible()
    expect(page.get_by_role("radio", name=f"Subject 2: {second}")).to_be_checked()
    assert_accessible(page)
    page.get_by_role("radio", name="Subject 1").click()
    expect(page.locator(".candidate").first).to_contain_text(first)
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("radio", name="Subject 2", checked=True)).to_be_focused()
    click_button(page, re.compile("Not convinced|Narrow it down"))
    page.wait_for_selector(".question")
    page.reload()
    expect(page.locator(".reference")).to_contain_text("Subject 2 of 2")
    expect(page.locator(".candidate").first).to_contain_text(second)
    assert_accessible(page)


def test_several_subjects_in_a_batch_are_corrected_one_by_one(
    page, server, finch_guide, finch_photo, two_subject_photo
):
    first, second = predict_labels(finch_guide, two_subject_photo)
    page.goto(server.url)
    upload_files(page, [two_subject_photo, finch_photo])
    expect(page.locator("tbody tr")).to_have_count(3)
    page.get_by_label("Name of Subject 2 of 2").select_option("Red-capped finch")
    assert_accessible(page)
    rows = download_csv(page)
    assert [(row["subject"], row["label"], row["corrected from"]) for row in rows] == [
        ("1", first, ""),
        ("2", "Red-capped finch", second),
        ("1", "Golden finch", ""),
    ]
    click_button(page, "Open Subject 2 of 2")
    expect(page.locator("h1")).to_have_text(second)


def test_a_deleted_file_does_not_stall_a_batch(page, server, finch_photo, tmp_path):
    photos = [shutil.copy(finch_photo, tmp_path / f"{index}.jpg") for index in range(6)]
    page.goto(server.url)
    page.route("**/api/identify*", lambda route: (photos[4].unlink(True), route.continue_()))
    upload_files(page, photos)
    expect(page.get_by_text("The least sure come first")).to_be_visible()
    expect(page.locator("tbody tr").first).to_contain_text("4.jpg")
    expect(page.locator("tbody select")).to_have_count(5)


def test_an_unknown_or_missing_subject_replaces_the_label(page, server, finch_photo):
    page.goto(server.url)
    override_subjects(page, {"known": False}, None)
    upload_files(page, finch_photo)
    expect(page.locator("h1")).to_have_text("Unknown")
    expect(page.locator(".candidate").first).to_contain_text("Golden finch")
    expect(page.get_by_role("heading", name="Why")).to_have_count(0)
    assert_accessible(page)
    upload_files(page, finch_photo)
    expect(page.locator("h1")).to_have_text("No subject")
    assert_accessible(page)
    click_button(page, "Narrow it down anyway")
    page.wait_for_selector(".question")
    expect(page.get_by_alt_text("Your photo")).to_be_visible()


def test_a_batch_lists_uncertain_rows_first_and_accepts_the_nearest_label(
    page, server, finch_photo, tmp_path
):
    photos = [shutil.copy(finch_photo, tmp_path / f"{index}.jpg") for index in range(4)]
    page.goto(server.url)
    override_subjects(page, {}, {"off_list": True}, {"known": False}, None)
    upload_files(page, photos)
    expected_text = [
        "No subject",
        "Nearest is Golden finch",
        "Not on your checklist",
        "Golden finch",
    ]
    expect(page.locator("tbody tr")).to_contain_text(expected_text)
    select = page.locator("tbody select").first
    expect(select.locator("option:checked")).to_have_text("Unknown")
    assert_accessible(page)
    select.select_option("Golden finch")
    rows = download_csv(page)
    assert {(row["status"], row["corrected from"]) for row in rows} == {
        ("identified", ""),
        ("off list", ""),
        ("corrected", "unknown"),
        ("no subject", ""),
    }


def test_a_checklist_is_set_stored_applied_and_cleared(page, server, finch_photo, tmp_path):
    (path := tmp_path / "list.txt").write_text("Spotted finch\t3\nRed-capped finch\t1", "utf-16")
    page.goto(server.url)
    page.get_by_role("link", name="Checklist: off").click()
    page.get_by_label("One name on each line").fill("Spoted finch")
    click_button(page, "Use this checklist")
    expect(page.get_by_text("did you mean 'Spotted finch'?")).to_be_visible()
    consume_console_error(page, "400")
    assert_accessible(page)
    page.locator("input[type=file]").set_input_files(path)
    expect(page.get_by_text("Your checklist has 2 kinds")).to_be_visible()
    page.goto(server.url)
    upload_files(page, finch_photo)
    expect(page.get_by_text("Off list: not on your checklist")).to_be_visible()
    assert_accessible(page)
    click_button(page, "Narrow it down")
    expect(page.get_by_text("Golden finch is not on your checklist")).to_be_visible()
    page.get_by_role("link", name="Checklist: 2 kinds").click()
    click_button(page, "Clear")
    expect(page.get_by_role("link", name="Checklist: off")).to_be_visible()
    page.get_by_role("link", name="Identify a photo").click()
    expect(page.locator(".overline")).to_contain_text("sure")


def test_an_export_is_reduced_and_its_unmatched_names_are_shown(page, server, tmp_path):
    names = "Golden finch (Northern)", "<b>Dodo</b>", "Spoted finch", "finch sp.", "finch sp."
    rows = "".join(f"S1,{name},X,Home\n" for name in names)
    (path := tmp_path / "MyEBirdData.csv").write_text(f"SubID,Common Name,Count,Location\n{rows}")
    page.goto(server.url)
    page.get_by_role("link", name="Checklist: off").click()
    page.locator("input[type=file]").set_input_files(path)
    expect(page.get_by_text("Your checklist has 1 kind")).to_be_visible()
    page.reload()
    expect(page.get_by_label("One name on each line")).to_have_value("\n".join(names[:4]) + "\n")
    expect(page.get_by_text("Ignored: 3 names that this guide lacks")).to_be_visible()
    expected = "Spoted finch (did you mean Spotted finch?), <b>Dodo</b>, finch sp."
    expect(page.get_by_text(expected)).to_be_visible()
    assert_accessible(page)


def test_a_result_and_a_batch_row_show_that_the_checklist_changed_the_label(
    page, server, finch_photo
):
    page.goto(server.url)
    change = {"without_checklist": {"label": "Spotted finch", "probability": 0.6}}
    override_subjects(page, change, change, {})
    upload_files(page, finch_photo)
    expect(page.get_by_text("Without your checklist: Spotted finch 60%.")).to_be_visible()
    expect(page.locator(".overline")).to_contain_text("Not sure")
    assert_accessible(page)
    upload_files(page, [finch_photo, finch_photo])
    expect(page.locator("tbody select")).to_have_count(2)
    expect(page.locator("tbody .remark")).to_have_text(
        ["Without your checklist: Spotted finch 60%"]
    )


def test_a_guide_without_photos_identifies_and_says_what_it_lacks(page, packed_guide, finch_photo):
    with serve_to_page(page, packed_guide.directory) as server:
        page.goto(server.url)
        expect(page.locator("footer")).to_have_text("Drawn for the tests.")
        upload_files(page, finch_photo)
        expect(page.get_by_role("heading", name="Why Golden finch and not")).to_be_visible()
        assert_accessible(page)
        upload_files(page, [finch_photo, finch_photo])
        expect(page.locator("tbody select")).to_have_count(2)
        for tab in ("Ask", "Teach", "Browse", "Regions", "Audit"):
            page.get_by_role("link", name=tab).click()
            expect(page.locator("nav [aria-current]")).to_have_text(tab)
            expect(page.locator("code")).to_contain_text("--parts-from birds")
        assert_accessible(page)


def mock_truncated_result(page, photo_path):
    """Answer each upload with 200 subjects, and return that result for changes."""
    subjects = [
        make_boxed_subject((x, y, x + 30, y + 30))
        for y in range(0, 400, 40)
        for x in range(0, 800, 40)
    ]
    result = Result(photo=None, width=800, height=400, subjects=subjects, max_subjects_reached=True)
    Image.new("RGB", (8, 4), "gray").save(photo_path)
    picture = encode_data_url(Image.open(photo_path))
    crops = [{"box": subject.box, "picture": picture} for subject in subjects]
    body = {"result": result.model_dump(), "preview": picture, "crops": crops}
    page.route("**/api/identify*", lambda route: route.fulfill(json=body))
    return body["result"]


@all_devices
def test_a_result_with_200_subjects_notes_the_limit(page, keypoint_guide, tmp_path):
    with serve_to_page(page, keypoint_guide.directory) as server:
        mock_truncated_result(page, tmp_path / "sheet.png")
        page.goto(server.url)
        upload_files(page, tmp_path / "sheet.png")
        expect(page.get_by_text("Subject limit reached")).to_be_visible()
        page.locator(".annotated rect.subject").last.click()
        expect(page.locator(".badge")).to_have_text(["200"])
        expect(page.get_by_role("radio", checked=True)).to_be_in_viewport()
        assert page.locator(".subjects").bounding_box()["height"] < 200


def test_a_large_batch_notes_the_limit_and_downloads_in_chunks(page, keypoint_guide, tmp_path):
    with serve_to_page(page, keypoint_guide.directory) as server:
        result = mock_truncated_result(page, tmp_path / "sheet.png")
        result["padding"] = "x" * (3 << 20)  # so that each photo needs its own request
        result["subjects"][0]["without_checklist"] = {"label": "wren", "probability": 0.5}
        page.goto(server.url)
        upload_files(page, [tmp_path / "sheet.png"] * 2)
        expect(page.get_by_text("Subject limit reached")).to_have_count(2)
        expect(page.locator("tbody tr").first).to_contain_text("Subject limit reached")
        rows = download_csv(page)
        assert len(list_posts(page, "results.csv")) == 2
        assert [(row["photo"], row["subject"], row["max_subjects_reached"]) for row in rows] == [
            ("sheet.png", str(number), "True") for number in range(1, 201)
        ] * 2
