"""Renaming a class or a field must not change what is stored, or a cache key."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import fieldmark
from fieldmark.backbones.crops import Rotation
from fieldmark.backbones.registry import DINOV2_SMALL
from fieldmark.datasets.skeleton import Skeleton
from fieldmark.utils.cache import compute_digest

FORMAT_1 = Path(__file__).parent / "format-1"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


def copy_guide(name, tmp_path):
    return shutil.copytree(FORMAT_1 / name, tmp_path / name)


def read_photo_list(directory):
    (path,) = directory.glob("photos-*.json")
    return json.loads(path.read_text())


def read_array_keys(directory):
    """Return the keys in the header of each safetensors file."""
    keys = {}
    for path in directory.glob("*.safetensors"):
        content = path.read_bytes()
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        keys[path.name.partition("-")[0]] = set(header)
    return keys


def list_json_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in list_json_paths(item, prefix)}
    if not isinstance(value, dict):
        return {prefix}
    return {path for key in value for path in list_json_paths(value[key], f"{prefix}/{key}")}


@pytest.mark.parametrize("name", ["keypoints", "packed", "accurate", "paper"])
def test_a_released_guide_gives_its_released_result(name):
    """The tolerances cover the int8 kernels of other processors."""
    guide = fieldmark.Guide.open(FORMAT_1 / name)
    result = guide.identify(FORMAT_1 / "photo.jpg", views=40 if name == "paper" else None)
    (subject,), (expected,) = result.subjects, EXPECTED[name]["subjects"]

    assert subject.candidates[0].label == expected["candidates"][0]["label"]
    probability = expected["candidates"][0]["probability"]
    assert subject.candidates[0].probability == pytest.approx(probability, abs=0.05)
    np.testing.assert_allclose(subject.box, expected["box"], atol=8)
    assert list(subject.keypoints) == list(expected["keypoints"])
    beak, expected_beak = subject.keypoints["beak"], expected["keypoints"]["beak"]
    assert (beak.x, beak.y) == pytest.approx((expected_beak["x"], expected_beak["y"]), abs=8)


@pytest.mark.parametrize(
    "name", ["guide", pytest.param("accurate", marks=pytest.mark.slow), "paper"]
)
def test_a_refitted_guide_is_stored_under_the_released_keys(name, tmp_path):
    directory = copy_guide(name, tmp_path)
    released_photos = read_photo_list(directory)
    fieldmark.Guide.open(directory).remove(photos=[released_photos[-1]["name"]])

    assert read_photo_list(directory) == released_photos[:-1]
    assert read_array_keys(directory) == read_array_keys(FORMAT_1 / name)
    released, stored = (
        json.loads((root / "guide.json").read_text()) for root in (FORMAT_1 / name, directory)
    )
    unused_settings = dict.fromkeys(["pruning_recall", "close_up_skip_probability"])
    assert stored["preset"] == released["preset"] | unused_settings
    added = {"/photo_count", "/files/removed.json", *(f"/preset/{key}" for key in unused_settings)}
    assert list_json_paths(stored) == list_json_paths(released) | added


def test_a_released_interview_resumes(tmp_path):
    saved = (FORMAT_1 / "interview.json").read_text()
    interview = fieldmark.Guide.open(copy_guide("keypoints", tmp_path)).resume(saved)

    assert (interview.asked, len(interview.ruled_out)) == (2, 1)
    probabilities = {entry.label: entry.probability for entry in interview.candidates()}
    expected = {entry["label"]: entry["probability"] for entry in EXPECTED["interview"]}
    assert probabilities == pytest.approx(expected, abs=1e-4)
    assert json.loads(interview.save()) == json.loads(saved)


@pytest.mark.parametrize(
    ("value", "released_key"),
    [
        (DINOV2_SMALL, "86e1fe57b334ac2ccbe910e031a57189"),
        (Rotation(0.5, 1.0, 2.0), "dc43d84469e4ba17c4f9d1172a5a15d2"),
        (
            Skeleton(["left eye", "right eye"], [1, 0], {"head": (0, 1)}),
            "407f584b89f2f18c59c83307f5d1b251",
        ),
    ],
)
def test_cache_keys_are_those_of_the_release(value, released_key):
    assert compute_digest(value) == released_key


def test_a_dataclass_without_a_cache_name_is_no_key():
    @dataclass
    class Settings:
        size: int

    with pytest.raises(TypeError, match="cache_name"):
        compute_digest(Settings(1))
