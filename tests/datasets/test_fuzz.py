"""For any file content, a reader returns or raises a one-line `FieldmarkError`."""

import io
import json
import re
import warnings
from functools import cache

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fieldmark.datasets.checklists import read_checklist
from fieldmark.datasets.formats.cub import read_attributes
from fieldmark.datasets.loader import read_collection
from fieldmark.datasets.skeleton import infer_skeleton, read_regions
from fieldmark.errors import FieldmarkError
from fieldmark.media.image import Photo, read_geometry
from fieldmark.similarity.judgments import read_judgments

KEYPOINT_NAMES = ["beak", "left eye", "right eye"]
CUB = {
    "images.txt": "1 a.png\n2 b.png\n",
    "classes.txt": "1 wren\n2 tit\n",
    "image_class_labels.txt": "1 1\n2 2\n",
    "train_test_split.txt": "1 1\n2 0\n",
    "bounding_boxes.txt": "1 1 2 30 20\n2 3 4 20 10\n",
    "parts/parts.txt": "1 beak\n2 left eye\n",
    "parts/part_locs.txt": "1 1 5.0 6.0 1\n1 2 9 9 1\n2 1 7 8 1\n2 2 0 0 0\n",
    "parts/part_click_locs.txt": "1 1 5 6 1 2.5\n",
}
ATTRIBUTES = {
    "classes.txt": CUB["classes.txt"],
    "attributes.txt": "1 has_wing_color::blue\n2 has_size::small\n",
    "attributes/class_attribute_labels_continuous.txt": "10.5 0\n100 3\n",
}
COCO = {
    "images": [
        {"id": 1, "file_name": "pictures/a.png", "width": 80, "height": 60},
        {"id": 2, "file_name": "pictures/b.png", "width": 40, "height": 30},
    ],
    "categories": [
        {"id": 1, "name": "wren", "keypoints": KEYPOINT_NAMES},
        {"id": 2, "name": "tit"},
    ],
    "annotations": [
        {"id": 1, "image_id": 1, "category_id": 1, "keypoints": [5, 6, 2, 9, 9, 1, 0, 0, 0]},
        {"id": 2, "image_id": 2, "category_id": 2, "bbox": [1, 2, 20, 10], "area": 150},
        {"id": 3, "image_id": 2, "category_id": 2, "bbox": [3, 3, 9, 9], "iscrowd": 1},
    ],
}
DEEPLABCUT = {
    "config.yaml": {"scorer": "me", "bodyparts": KEYPOINT_NAMES},
    "labeled-data/v/CollectedData_me.csv": "scorer,,,me,me,me,me\nindividuals,,,i,i,j,j\n"
    "bodyparts,,,beak,beak,beak,beak\ncoords,,,x,y,x,y\n"
    "labeled-data,v,a.png,5.5,6,9,9\nlabeled-data,v,b.png,7,8,,\n",
}
YOLO = {
    "data.yaml": {
        "train": "pictures",
        "val": ["val.txt"],
        "names": {0: "wren", 1: "tit"},
        "kpt_shape": [3, 3],
        "kpt_names": {0: KEYPOINT_NAMES},
        "flip_idx": [0, 2, 1],
    },
    "val.txt": "pictures/b.png\n",
    "pictures/a.txt": "0 0.5 0.5 0.4 0.4 0.5 0.5 2 0.4 0.6 1 0 0 0\n",
    "pictures/b.txt": "1 0.5 0.5 0.2 0.2\n",
}
PHOTO_TABLE = (
    "photo,label,split,x,y,w,h\npictures/a.png,wren,train,0.1,0.2,0.5,0.5\nb,tit,test,,,,\n"
)
JUDGMENT = {"reference": "a", "shown": ["b", "c"], "picked": ["c"], "person": 7, "seconds": 4.2}


def read_in_both_modes(path):
    return read_collection(path, keypoints=False), read_collection(path)


# For each reader: its files, the path that it is given, and the function.
READERS = {
    "CUB": (CUB, ".", read_in_both_modes),
    "attributes": (ATTRIBUTES, ".", read_attributes),
    "COCO": ({"pictures.json": COCO}, "pictures.json", read_in_both_modes),
    "DeepLabCut": (DEEPLABCUT, ".", read_in_both_modes),
    "YOLO": (YOLO, "data.yaml", read_in_both_modes),
    "photo list": ({"pictures.csv": PHOTO_TABLE}, "pictures.csv", read_in_both_modes),
    "regions": (
        {"r.yaml": {"head": KEYPOINT_NAMES, "eyes": KEYPOINT_NAMES[1:]}},
        "r.yaml",
        lambda path: read_regions(path, infer_skeleton(KEYPOINT_NAMES)),
    ),
    "checklist": ({"c.csv": 'name,count\nwren,12\n"tit, blue",0.5\n'}, "c.csv", read_checklist),
    "headerless checklist": ({"c.txt": "wren;12%\ntit, blue;0,5%\n"}, "c.txt", read_checklist),
    "judgments": ({"j.jsonl": JUDGMENT}, "j.jsonl", lambda path: list(read_judgments(path))),
}

EDGE_CASE_TOKENS = st.sampled_from(
    [
        *("", " ", "0", "-1", "2", "0.5", "1,5", "1e308", "-1e308", "1e-320", "nan", "inf", "²"),
        *("9" * 30, "9" * 5000, "x" * 300, "é", "\0", "\n", "\r", "\t", "\ud800", "\udcff"),
        *(".", "..", "C:", "~", '"', "'", ",", ";", "%", "*a", "&a [*a]", "[" * 2000, "{}"),
        *('"\\0"', '"\\ud800"', '"\\UFFFFFFFF"', "x", "y", "coords", "name"),
    ]
)
EDGE_CASE_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.just(1e308) | EDGE_CASE_TOKENS,
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(EDGE_CASE_TOKENS, inner, max_size=2)
    ),
    max_leaves=4,
)


@st.composite
def mutate_structure(draw, value):
    """Replace or remove one value, at any depth."""
    if not (isinstance(value, dict | list) and value and draw(st.integers(0, 7))):
        return draw(EDGE_CASE_VALUES)
    mutated = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 7)):
        mutated[key] = draw(mutate_structure(value[key]))
    else:
        del mutated[key]
    return mutated


@st.composite
def mutate_tokens(draw, content):
    """Replace, repeat or remove a few lines, or words and separators."""
    tokens = re.findall(draw(st.sampled_from([rb"[\w.]+|[^\w.]", rb".*\n?"])), content)
    for _ in range(draw(st.integers(1, 3))):
        edge_cases = EDGE_CASE_TOKENS.map(lambda token: token.encode(errors="surrogatepass"))
        index = draw(st.sampled_from(range(len(tokens))))
        tokens[index] = draw(edge_cases | st.sampled_from([b"", *tokens]))
    return b"".join(tokens)


@st.composite
def corrupt_bytes(draw, content):
    """Overwrite a few byte ranges, or truncate the content."""
    mutated = bytearray(content)
    for _ in range(draw(st.integers(1, 4))):
        start, replacement = draw(st.sampled_from(range(len(content)))), draw(st.binary(max_size=4))
        # With "/" as the photo directory, the reader would walk the whole file system.
        mutated[start : start + max(len(replacement), 1)] = replacement.replace(b"/", b"0")
    return bytes(mutated[: draw(st.none() | st.integers(0, len(content)))])


def encode_file(name, value):
    if not isinstance(value, str) or not name.endswith((".txt", ".csv")):
        value = yaml.safe_dump(value) if name.endswith(".yaml") else json.dumps(value)
    return value.encode()


@cache
def encode_photo(image_format, mode):
    exif, content = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.radial_gradient("L").resize((30, 40)).convert(mode).save(content, image_format, exif=exif)
    return content.getvalue()


def is_handled(read, path):
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        try:
            read(path)
        except FieldmarkError as error:
            return len(str(error).splitlines()) == 1
    return True


def write_valid_files(root, reader):
    files, source, read = READERS[reader]
    valid = {name: encode_file(name, value) for name, value in files.items()}
    for directory in (
        "pictures",
        {"DeepLabCut": "labeled-data/v", "CUB": "images"}.get(reader, "pictures"),
    ):
        valid |= {f"{directory}/{name}.png": encode_photo("PNG", "L") for name in "ab"}
    for name, content in valid.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    assert read(root / source)
    return valid


@pytest.mark.parametrize(
    ("reader", "name", "old", "new"),
    [
        ("regions", "r.yaml", "beak", '"\\UFFFFFFFF"'),
        ("COCO", "pictures.json", '"image_id": 1', '"image_id": "a\\nb"'),
        ("COCO", "pictures.json", "[1, 2, 20, 10]", "[1e308, 1e308, 1e308, 1e308]"),
        ("COCO", "pictures.json", "[5, 6, 2", "[1e308, 6, 2"),
        ("COCO", "pictures.json", '80, "height": 60', '1e-320, "height": 1e-320'),
        ("DeepLabCut", "labeled-data/v/CollectedData_me.csv", "5.5", "1e308"),
        ("CUB", "bounding_boxes.txt", "1 2 30", "1e308 2 1e308"),
    ],
)
def test_extreme_values_are_rejected(tmp_path, reader, name, old, new):
    _, source, read = READERS[reader]
    (tmp_path / name).write_text(
        write_valid_files(tmp_path, reader)[name].decode().replace(old, new)
    )
    with pytest.raises(FieldmarkError, match=r"\A.*\Z"):
        read(tmp_path / source)


@pytest.mark.parametrize("reader", READERS)
def test_mutated_file_is_read_or_rejected(tmp_path, reader):
    files, source, read = READERS[reader]
    root = tmp_path / "nested" / "root"  # so that a path with `..` stays in `tmp_path`
    valid = write_valid_files(root, reader)

    @given(st.data())
    def check_example(data):
        name = data.draw(st.sampled_from(list(files)))
        mutations = mutate_tokens(valid[name]) | corrupt_bytes(valid[name])
        if not isinstance(files[name], str):
            mutations |= mutate_structure(files[name]).map(lambda value: encode_file(name, value))
        (root / name).write_bytes(data.draw(mutations))
        try:
            assert is_handled(read, root / source)
        finally:
            (root / name).write_bytes(valid[name])

    check_example()


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [
        *(
            (image_format, "RGB")
            for image_format in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "AVIF", "PPM")
        ),
        *[("JPEG", "CMYK"), ("PNG", "I;16"), ("TIFF", "F"), ("GIF", "P")],
    ],
)
def test_corrupted_photo_is_read_or_rejected(tmp_path, image_format, mode):
    def read(path):
        photo = Photo(path)
        assert read_geometry(path).size == photo.size
        return photo.resize(16)

    @given(corrupt_bytes(encode_photo(image_format, mode)))
    def check_example(content):
        (tmp_path / "photo").write_bytes(content)
        assert is_handled(read, tmp_path / "photo")

    check_example()
