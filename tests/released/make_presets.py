"""Writes a guide of each preset, a packed guide, a saved interview and their results.

    python tests/released/make_presets.py OUTPUT_DIRECTORY

Run it with a release's own code. The files of a released format are never changed.
"""

import json
import sys
import tempfile
from pathlib import Path

from drawn import CUB_KEYPOINTS, THREE_SPECIES, write_cub

import fieldmark


def write_fixtures(collection, output_directory):
    fast = fieldmark.build(collection, output_directory / "keypoints")
    guides = {
        "keypoints": fast,
        "packed": fieldmark.pack(fast, output_directory / "packed", credit="Drawn birds."),
        "accurate": fieldmark.build(
            collection,
            output_directory / "accurate",
            preset="accurate",
            backbone="base",
            parts_from=fast.directory,
        ),
        "paper": fieldmark.build(collection, output_directory / "paper", preset="paper"),
    }
    photo = output_directory / "photo.jpg"
    photo.write_bytes((collection / "images" / "finch" / "28.jpg").read_bytes())
    expected = {}
    for name, guide in guides.items():
        result = guide.identify(photo.read_bytes(), views=40 if name == "paper" else None)
        expected[name] = result.model_dump(mode="json")
        (guide.directory / ".lock").unlink(missing_ok=True)

    interview = fast.interview(photo, seed=3)
    for picked in ([2, 0], []):
        interview.question()
        interview.answer(picked, seconds=1.5)
    interview.rule_out(interview.candidates()[-1].label)
    (output_directory / "interview.json").write_text(interview.save())
    expected["interview"] = [candidate.model_dump() for candidate in interview.candidates()]
    (output_directory / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        birds = write_cub(
            Path(scratch),
            train_count=27,
            test_count=6,
            labels=THREE_SPECIES,
            keypoint_names=CUB_KEYPOINTS,
        )
        write_fixtures(birds, Path(sys.argv[1]))
