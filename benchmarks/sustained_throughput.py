"""The throughput and memory of one long `identify`, for each decile of its photos.

    python sustained_throughput.py GUIDE DIRECTORY COUNT [OPTION...]

The photos under DIRECTORY are symlinked cyclically until there are COUNT. Options go to `identify`.
"""

import random
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import psutil
from tables import print_header, print_row

from fieldmark.media.sources import PhotoFinder

PHOTOS_PER_DIRECTORY = 500


def main(guide: str, directory: str, count: str, *options: str) -> None:
    photos, photo_count = list(PhotoFinder().walk(Path(directory).resolve())), int(count)
    random.Random(0).shuffle(photos)
    with tempfile.TemporaryDirectory() as work_directory:
        for index, photo in enumerate(islice(cycle(photos), photo_count)):
            link = Path(
                work_directory,
                "photos",
                f"{index // PHOTOS_PER_DIRECTORY:04}",
                f"{index:07}{photo.suffix}",
            )
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(photo)
        output = Path(work_directory, "results.jsonl")
        arguments = ["identify", guide, Path(work_directory, "photos"), "-o", output, *options]
        process = psutil.Popen([sys.executable, "-m", "fieldmark", *arguments])
        print_header("Photos done", "Photos/s", "MB")
        for done_count, rate, megabytes in monitor_progress(process, output, photo_count):
            print_row(str(done_count), rate, megabytes)
        sys.exit(process.wait())


def monitor_progress(process: psutil.Popen, output: Path, photo_count: int):
    """Yield the photo count, photos/s and RSS in MB per decile, timed from the first result."""
    while process.poll() is None and not (output.exists() and output.stat().st_size):
        time.sleep(0.05)
    with output.open("rb") as file:
        done_count = previous_count = file.read().count(b"\n")
        start_time, rss_bytes = time.perf_counter(), 0
        for decile in range(1, 11):
            while done_count < photo_count * decile // 10 and process.poll() is None:
                rss_bytes = process.memory_info().rss or rss_bytes
                time.sleep(0.1)
                done_count += file.read().count(b"\n")
            now = time.perf_counter()
            yield (
                done_count,
                (done_count - previous_count) / (now - start_time),
                round(rss_bytes / 1e6),
            )
            previous_count, start_time = done_count, now


if __name__ == "__main__":
    main(*sys.argv[1:])
