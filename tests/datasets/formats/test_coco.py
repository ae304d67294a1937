import json

import numpy as np
import pytest

from fieldmark.datasets.loader import read_collection
from fieldmark.errors import CollectionError
from fieldmark.media.image import Photo
from fieldmark.utils.text import MAX_JSON_BYTES

CATEGORIES = [
    {"id": 0, "name": "pets"},
    {"id": 1, "name": "cat", "keypoints": ["nose", "left_ear", "right_ear"]},
    {"id": 2, "name": "fish", "keypoints": ["fin", "nose"]},
]
CAT = {"bbox": [10, 5, 30, 40], "keypoints": [20, 10, 2, 30, 15, 1, 7, 7, 0], "area": 600}


def make_coco(*annotations, names=("a.jpg",), size=(200, 100), categories=CATEGORIES):
    images = [
        {"id": record_id, "file_name": name, "width": size[0], "height": size[1]}
        for record_id, name in enumerate(names, 1)
    ]
    subjects = [
        {"id": record_id, "image_id": "1", "category_id": 1} | fields
        for record_id, fields in enumerate(annotations or [CAT], 70)
    ]
    return json.dumps({"images": images, "annotations": subjects, "categories": categories})


@pytest.fixture
def read_json_text(write_file, write_photos):
    write_photos("a.jpg", "b.jpg")
    return lambda text, **options: read_collection(write_file("train.json", text), **options)


def test_visibility_flags_give_visible_hidden_and_unlabelled(read_json_text):
    collection = read_json_text(make_coco())
    (entry,) = collection.entries
    assert (entry.name, entry.label, entry.split) == ("a.jpg", "cat", None)
    assert entry.annotation.points.tolist() == [[20, 10], [30, 15], [0, 0]]
    assert entry.annotation.visible.tolist() == [True, False, False]
    assert entry.annotation.labelled.tolist() == [True, True, False]
    assert (entry.annotation.box.tolist(), entry.annotation.area) == ([10, 5, 40, 45], 600)
    assert collection.skeleton.flip_indices == [0, 2, 1]


def test_flag_one_is_visible_in_a_file_without_twos(read_json_text):
    (entry,) = read_json_text(
        make_coco({"keypoints": [20, 10, 1, 30, 15, 1, 0, 0, 0], "bbox": []})
    ).entries
    assert entry.annotation.visible.tolist() == [True, True, False]
    assert not entry.annotation.has_box


def test_category_keypoints_are_merged_by_name(read_json_text):
    text = make_coco(CAT, {"category_id": 2, "keypoints": [1, 2, 2, 3, 4, 2]})
    collection = read_json_text(text)
    assert collection.skeleton.keypoint_names == ["nose", "left_ear", "right_ear", "fin"]
    assert collection.entries[1].annotation.points.tolist() == [[3, 4], [0, 0], [0, 0], [1, 2]]
    assert collection.entries[1].annotation.labelled.all()


def test_crowds_and_empty_annotations_are_not_subjects(read_json_text, caplog):
    caplog.set_level("INFO", "fieldmark")
    crowd, box_only = {"iscrowd": 1, "bbox": [1, 2, 3, 4]}, {"bbox": [50, 50, 9, 9]}
    empty = {"image_id": 2, "keypoints": [0] * 9, "bbox": [0] * 4}
    entries = read_json_text(
        make_coco(CAT, crowd, box_only, empty, names=["a.jpg", "b.jpg", "gone.jpg"])
    ).entries
    assert [entry.annotation.labelled.sum() for entry in entries] == [2, 0]
    assert all(np.array_equal(entry.crowd_boxes, [[1, 2, 4, 6]]) for entry in entries)
    assert "Skipped 2 photos without an annotation" in caplog.text


def test_boxes_alone_give_no_skeleton(read_json_text):
    collection = read_json_text(make_coco({"bbox": [1, 2, 3, 4]}))
    assert collection.skeleton is None
    assert collection.entries[0].annotation.points.shape == (0, 2)


def test_keypoints_without_names_are_numbered(read_json_text):
    skeleton = read_json_text(make_coco(categories=[{"id": 1, "name": "cat"}])).skeleton
    assert skeleton.keypoint_names == ["keypoint 1", "keypoint 2", "keypoint 3"]
    assert skeleton.flip_indices is None


def test_photo_needs_a_single_label_without_keypoints(read_json_text):
    others = {"image_id": 2}, {"image_id": 2, "category_id": 2}
    text = make_coco(CAT, {"keypoints": "broken"}, *others, names=["a.jpg", "b.jpg"])
    (entry,) = read_json_text(text, keypoints=False).entries
    assert (entry.name, entry.annotation) == ("a.jpg", None)


@pytest.mark.parametrize(
    ("file", "file_name", "photo", "name"),
    [
        ("set/x.json", "a.jpg", "set/images/a.jpg", "a.jpg"),
        ("set/annotations/x.json", "day\\a.jpg", "set/images/day/a.jpg", "day/a.jpg"),
        ("set/annotations/keypoints_val2017.json", "a.jpg", "set/val2017/a.jpg", "a.jpg"),
        ("set/annotations/keypoints_default.json", "a.jpg", "set/images/default/a.jpg", "a.jpg"),
        ("set/x.json", "C:\\old\\day\\a.JPG", "set/images/day/a.jpg", "day/a.jpg"),
    ],
)
def test_photos_are_found_in_conventional_directories(
    tmp_path, write_file, write_photos, file, file_name, photo, name
):
    write_photos(photo)
    for source in (write_file(file, make_coco(names=[file_name])), tmp_path / "set"):
        (entry,) = read_collection(source).entries
        assert (entry.path, entry.name) == (tmp_path / photo, name)


@pytest.mark.parametrize("file", ["annotations/keypoints_{}.json", "{}/_annotations.coco.json"])
def test_file_names_give_the_split(tmp_path, write_file, write_photos, file):
    for split in ("train", "valid"):
        write_photos(f"{split}/a.jpg")
        write_file(file.format(split), make_coco())
    assert [(entry.name, entry.split) for entry in read_collection(tmp_path).entries] == [
        ("train/a.jpg", "training"),
        ("valid/a.jpg", "validation"),
    ]


def test_annotations_are_scaled_to_a_resized_photo(read_json_text):
    annotation = read_json_text(make_coco(size=(400, 200))).entries[0].annotation
    assert annotation.points.tolist() == [[10, 5], [15, 7.5], [0, 0]]
    assert (annotation.box.tolist(), annotation.area) == ([5, 2.5, 20, 22.5], pytest.approx(150))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_annotations_in_stored_pixels_are_rotated_upright(
    read_json_text, write_photos, name, orientation
):
    write_photos(name, orientation=orientation)
    (entry,) = read_json_text(make_coco(names=[name])).entries
    x, y = entry.annotation.points[0]
    assert min(Photo(entry.path).downscale(200).getpixel((int(x), int(y)))) > 200
    assert entry.annotation.points[2].tolist() == [0, 0]


def test_annotations_that_fit_only_the_upright_photo_are_unchanged(read_json_text, write_photos):
    write_photos("a.jpg", orientation=6)
    (entry,) = read_json_text(make_coco({"bbox": [10, 150, 20, 20]})).entries
    assert entry.annotation.box.tolist() == [10, 150, 30, 170]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_coco(names=["gone.jpg"]), "image 1: cannot find the photo 'gone.jpg'"),
        (make_coco(size=(100, 200)), "image 1: .* rotated"),
        (make_coco(size=(150, 100)), "image 1: .* cropped"),
        (make_coco({"image_id": 9}), "annotation 70: there is no image 9"),
        (make_coco({"category_id": 9}), "annotation 70: there is no category 9"),
        (make_coco({"keypoints": [1, 2, 2]}), "annotation 70: 'keypoints' has 3 numbers"),
        (make_coco({"keypoints": [1, 2, 7] * 3}), "annotation 70: .* visibility 7"),
        (make_coco({"bbox": [1, 2, "wide", 4]}), 'annotation 70: "bbox" is wrong'),
        (make_coco({"bbox": [1, 2, -3, 4]}), "annotation 70: 'bbox'"),
        (make_coco()[:-5], "not valid JSON .* line 1"),
        ("[]", "not a COCO file"),
        ('{"images": []}', '"annotations" is missing'),
    ],
)
def test_invalid_file_is_reported_in_one_line(read_json_text, text, message):
    with pytest.raises(CollectionError, match=rf"^\S+train.json.*{message}.*\.\Z"):
        read_json_text(text)


def test_oversized_file_is_rejected_without_reading(write_file):
    path = write_file("huge.json", "")
    with path.open("r+b") as file:
        file.truncate(MAX_JSON_BYTES + 1)
    with pytest.raises(CollectionError, match="larger than 512 MB"):
        read_collection(path)
