"""Times the web page in Chromium, and then the server under load. It serves a copy of the guide.

python web_latency.py GUIDE PHOTO_DIRECTORY
"""

import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from inputs import write_upscaled
from load_test import LoadTest
from playwright.sync_api import Page, sync_playwright
from tables import print_header, print_row

import fieldmark

UPLOAD_COUNT, ANSWER_COUNT = 30, 40
PHONE_PHOTO_SIZE = (4000, 3000)
# From an event to the frame that shows a new element, with its first image decoded.
LATENCY_SCRIPT = """([type, selector]) => {
  const previous = document.querySelector(selector);
  window.latency = new Promise((resolve) => addEventListener(type, ({ timeStamp }) => {
    new MutationObserver(async (_, observer) => {
      const element = document.querySelector(selector);
      if (!element || element === previous) return;
      observer.disconnect();
      await element.querySelector("img").decode();
      requestAnimationFrame(() => resolve(performance.now() - timeStamp));
    }).observe(document.body, { subtree: true, childList: true, attributes: true });
  }, { capture: true, once: true }));
}"""


def print_latency(title: str, milliseconds: list[float]) -> None:
    print_row(title, len(milliseconds), *np.percentile(milliseconds, [50, 95]).round().astype(int))


def time_upload(page: Page, photo: Path) -> float:
    page.evaluate(LATENCY_SCRIPT, ["change", ".result"])
    page.locator("input[multiple]").set_input_files(photo)
    return wait_for_latency(page)


def time_answer(page: Page, tile_number: int) -> float:
    page.keyboard.press(str(tile_number))
    page.evaluate(LATENCY_SCRIPT, ["keydown", ".question[data-loaded]"])
    page.keyboard.press("Enter")
    return wait_for_latency(page)


def wait_for_latency(page: Page) -> float:
    milliseconds = page.evaluate("window.latency")
    page.wait_for_timeout(700)  # a user's think time
    return milliseconds


def time_page(base_url: str, token: str, photos: list[Path], has_photos: bool) -> None:
    with sync_playwright() as playwright:
        browser_arguments = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=browser_arguments
        )
        page = browser.new_page(viewport={"width": 390, "height": 844})
        page.goto(f"{base_url}?token={token}")
        page.wait_for_timeout(2000)
        print_latency(
            "Upload of 12 MP to its result", [time_upload(page, photo) for photo in photos]
        )
        if not has_photos:
            return
        page.goto(f"{base_url}#/ask")
        page.get_by_role("button", name="I have no photo").click()
        page.wait_for_selector(".question[data-loaded]")
        milliseconds = [time_answer(page, 1 + step % 9) for step in range(ANSWER_COUNT)]
        print_latency("Answer to the next grid, tiles loaded", milliseconds)


def main(guide: Path, directory: Path) -> None:
    photos = sorted(directory.iterdir())
    with tempfile.TemporaryDirectory() as work_directory:
        copy = shutil.copytree(fieldmark.Guide.open(guide).directory, Path(work_directory, "guide"))
        large = write_upscaled(
            photos[:UPLOAD_COUNT], Path(work_directory, "large"), PHONE_PHOTO_SIZE
        )
        opened = fieldmark.Guide.open(copy)
        initial_count, has_photos = len(opened.judgments), opened.info.has_photos
        command = [sys.executable, "-m", "fieldmark", "serve", copy, "--port", "0"]
        token = secrets.token_urlsafe()
        environment = os.environ | {"FIELDMARK_TOKEN": token}
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=environment
        ) as server:
            try:
                base_url = re.search(r"http\S+", server.stdout.readline())[0]
                print_header("Page", "Samples", "Median ms", "95th percentile")
                time_page(base_url, token, large, has_photos)
                if not has_photos:  # a packed guide holds no interviews
                    return
                load_test = LoadTest(base_url, token, large)
                load_test.run()
            finally:
                server.kill()
        for title, milliseconds in load_test.milliseconds.items():
            print_latency(f"Under load: {title}", milliseconds)
        stored_count = len(fieldmark.Guide.open(copy).judgments) - initial_count
        error_count, saved_count = len(load_test.errors), sum(load_test.saved_counts)
        print(f"\n{error_count} errors; {stored_count} of {saved_count} judgments stored.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
