"""Writes a guide in today's format, which every later release has to open.

    python tests/released/make.py

Run it once when a format is released, and add the format to test_released.py.
 What it wrote for a released format is never changed.
"""

import sys
import tempfile
from pathlib import Path

RELEASED_DIRECTORY = Path(__file__).parent
sys.path.insert(0, str(RELEASED_DIRECTORY.parent))

from drawn import THREE_SPECIES, write_class_directories  # noqa: E402
from synthetic_judgments import generate_judgments, write_json_lines  # noqa: E402

import fieldmark  # noqa: E402
from fieldmark.storage.manifest import FORMAT_VERSION  # noqa: E402


def main(scratch, directory):
    guide = fieldmark.build(write_class_directories(scratch / "photos", 4), directory / "guide")
    pooled_regions = [name for name in guide.info.regions if name not in guide.info.close_ups]
    guide = guide.edit_regions(rename={pooled_regions[0]: "côté"}, drop=pooled_regions[2:])
    positions = {photo.name: index for index, photo in enumerate(guide.album.photos)}
    judgments = [
        *generate_judgments(positions, 120, person=7),
        *generate_judgments(positions, 3, region="côté", seconds=2.5),
    ]
    guide.learn(write_json_lines(scratch / "judgments.jsonl", judgments))
    guide = guide.remove(photos=[f"{THREE_SPECIES[0]}/3.jpg"]).rename(THREE_SPECIES[1], "Redcap")
    fieldmark.write_judgments(guide.judgments, directory / "judgments.jsonl")
    (directory / "guide" / ".lock").unlink(missing_ok=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), RELEASED_DIRECTORY / f"format-{FORMAT_VERSION}")
