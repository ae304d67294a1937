"""Reading untrusted guides, whose checksums may match their malformed content."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fieldmark import Guide, GuideError
from fieldmark.storage import guide_files
from fieldmark.storage.guide_files import (
    CLASSIFIER_FILE,
    FEATURES_FILE,
    LOCALIZERS_FILE,
    PHOTO_LIST_FILE,
)

DATA_FILES = (CLASSIFIER_FILE, FEATURES_FILE, LOCALIZERS_FILE, PHOTO_LIST_FILE)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda values: st.lists(values, max_size=4) | st.dictionaries(st.text(max_size=5), values),
    max_leaves=4,
)


@pytest.fixture
def directory(own_guide):
    return own_guide.directory


def get_read_error(directory):
    """Read every kind of file, and return the message of the `GuideError`, if any."""
    try:
        guide = Guide.open(directory)
        guide_files.read_photos(directory, guide.manifest)
        guide.album.get_features([0])
        guide.album.picture(guide.album.get_tile(0, "subject"), 16)
    except GuideError as error:
        message = str(error)
    else:
        return ""
    assert message.isprintable()
    return message


def read_data_file(directory, name):
    return guide_files.read_verified_file(directory, guide_files.read_manifest(directory), name)


def replace_data_file(directory, name, content):
    """Store `content` under a valid checksum."""
    manifest = guide_files.read_manifest(directory)
    manifest = guide_files.add_data_files(directory, manifest, {name: content})
    guide_files.write_manifest(directory, manifest)


def mutate_json(data, value):
    """Replace or delete one element of `value`, at any depth."""
    if not (isinstance(value, dict | list) and value and data.draw(st.integers(0, 5))):
        return data.draw(JSON_VALUES)
    key = data.draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value)))))
    if data.draw(st.integers(0, 5)):
        value[key] = mutate_json(data, value[key])
    else:
        del value[key]
    return value


@pytest.mark.parametrize(
    "pattern", ["guide.json", "finders-*", "features-*", "photos-*", "photos", "photos/*", ".lock"]
)
@pytest.mark.parametrize("file_type", ["link", "pipe"])
def test_links_and_pipes_are_rejected(directory, tmp_path, pattern, file_type):
    (directory / guide_files.LOCK_FILE).touch()
    for path in list(directory.glob(pattern)):
        outside = path.rename(tmp_path / path.name)
        path.symlink_to(outside) if file_type == "link" else os.mkfifo(path)
    assert "link or a special file" in get_read_error(directory)


def test_the_guide_directory_itself_may_be_a_link(directory, tmp_path):
    (tmp_path / "link").symlink_to(directory)
    Guide.open(tmp_path / "link").edit_regions(rename={"region-1": "crest"})
    assert not get_read_error(tmp_path / "link")


@pytest.mark.parametrize("name", ["../a.json", "/a.json", "a\\b.json", "c:a.json", "a", "a.json\n"])
def test_an_invalid_data_file_name_is_rejected(own_guide, directory, name):
    files = own_guide.manifest.files | {name: "0" * 20}
    guide_files.write_manifest(directory, own_guide.manifest.model_copy(update={"files": files}))
    assert "cannot name a data file" in get_read_error(directory)


@pytest.mark.parametrize("pattern", ["guide.json", "finders-*", "photos/*"])
def test_an_oversize_file_is_rejected(directory, monkeypatch, pattern):
    monkeypatch.setitem(guide_files.MAX_BYTES_BY_SUFFIX, ".safetensors", 32 << 20)
    for path in directory.glob(pattern):
        os.truncate(path, 65 << 20)
    assert "larger than" in get_read_error(directory)


@pytest.mark.parametrize(("image_format", "width"), [("TIFF", 100), ("JPEG", 5000)])
def test_a_copy_must_be_a_small_jpeg(own_guide, directory, image_format, width):
    path = guide_files.get_copy_path(directory, own_guide.album.photos[0].id)
    Image.new("RGB", (width, 10)).save(path, image_format)
    assert "its copy of" in get_read_error(directory)


@pytest.mark.parametrize(
    ("name", "key", "modify"),
    [
        (CLASSIFIER_FILE, "classifier.centres", None),
        (CLASSIFIER_FILE, "classifier.other", lambda _: np.zeros(1)),
        (CLASSIFIER_FILE, "classifier.centres", lambda array: array[1:]),
        (CLASSIFIER_FILE, "classifier.centres", lambda array: array[0]),
        (CLASSIFIER_FILE, "classifier.centres", lambda array: array * np.nan),
        (CLASSIFIER_FILE, "classifier.centres", lambda array: array.astype(np.int32)),
        (CLASSIFIER_FILE, "classifier.centres:step", lambda _: np.ones(1, np.float32)),
        (LOCALIZERS_FILE, "detector.input_weights", None),
        (LOCALIZERS_FILE, "detector.input_weights", lambda array: array[1:]),
        (LOCALIZERS_FILE, "detector.input_weights", lambda array: array + 1e38),
        (LOCALIZERS_FILE, "detector.input_weights", lambda array: array.astype(np.complex64)),
        (LOCALIZERS_FILE, "detector.conv_weights", lambda array: array[:, 1:].copy()),
        (FEATURES_FILE, "subject", None),
        (FEATURES_FILE, "subject", lambda array: array[1:]),
        (FEATURES_FILE, "subject", lambda array: array + np.inf),
    ],
)
def test_a_missing_unexpected_or_malformed_array_is_rejected(directory, name, key, modify):
    arrays = safetensors.numpy.load(read_data_file(directory, name))
    original = arrays.pop(key, None)
    if modify:
        arrays[key] = modify(original)
    replace_data_file(directory, name, safetensors.numpy.save(arrays))
    assert "is damaged" in get_read_error(directory)


def test_a_dtype_that_numpy_lacks_is_rejected(directory):
    content = read_data_file(directory, FEATURES_FILE)
    content = content.replace(b'"F16","shape"', b'"BF16","shape"', 1)
    header_length = int.from_bytes(content[:8], "little") + 1
    replace_data_file(directory, FEATURES_FILE, header_length.to_bytes(8, "little") + content[8:])
    assert "BF16" in get_read_error(directory)


@pytest.mark.parametrize(
    "update", [{"class_id": "0" * 20}, {"width": 0}, {"box": [9, 9, 1, 1]}, {"id": "../a"}, None]
)
def test_an_invalid_or_duplicate_photo_record_is_rejected(directory, update):
    photos = json.loads(read_data_file(directory, PHOTO_LIST_FILE))
    photos[0] |= update or photos[1]
    replace_data_file(directory, PHOTO_LIST_FILE, json.dumps(photos).encode())
    assert "photos.json is not valid" in get_read_error(directory)


@given(st.sampled_from(DATA_FILES), st.data())
def test_corrupt_bytes_raise_only_a_one_line_error(finch_guide, tmp_path_factory, name, data):
    directory = shutil.copytree(finch_guide.directory, tmp_path_factory.mktemp("bytes") / "guide")
    content = bytearray(read_data_file(directory, name))
    for offset in data.draw(st.lists(st.integers(0, 600), min_size=1, max_size=3)):
        content[offset] = data.draw(st.sampled_from(b'019aF"{}[],:\n\x00\xff'))
    replace_data_file(directory, name, bytes(content))
    get_read_error(directory)


@given(st.booleans(), st.data())
def test_mutated_json_raises_only_a_one_line_error(
    finch_guide, tmp_path_factory, is_manifest, data
):
    directory = shutil.copytree(finch_guide.directory, tmp_path_factory.mktemp("json") / "guide")
    if is_manifest:
        path = directory / "guide.json"
        path.write_text(json.dumps(mutate_json(data, json.loads(path.read_bytes()))))
    else:
        photos = json.loads(read_data_file(directory, PHOTO_LIST_FILE))
        photos[0] = mutate_json(data, photos[0])
        replace_data_file(directory, PHOTO_LIST_FILE, json.dumps(photos).encode())
    get_read_error(directory)


def test_quantized_arrays_take_one_byte_per_value_and_read_as_float32(directory):
    large = np.random.default_rng(0).normal(size=(4, 30, 384)) * np.arange(30)[:, None]
    arrays = {"large": large, "small": large[0, 1], "codes": np.arange(5000, dtype=np.int16)}
    name, content = "quantized.safetensors", guide_files.serialize_quantized(arrays)
    replace_data_file(directory, name, content)
    restored = guide_files.read_arrays(directory, guide_files.read_manifest(directory), name)

    assert len(content) < 1.4 * large.size
    assert (restored.keys(), restored["large"].dtype) == (arrays.keys(), np.float32)
    assert (abs(restored["large"] - large) <= abs(large).max(axis=-1, keepdims=True) / 253).all()
    assert all(np.array_equal(restored[key], arrays[key]) for key in ("small", "codes"))
