import numpy as np
import pytest

from fieldmark.datasets.loader import read_collection
from fieldmark.errors import CollectionError

SPLIT_SETTINGS = "train: images/train\nval: images/val\n"
POSE_SETTINGS = "names: [cat, no]\nkpt_shape: [3, 3]\n"
ROW = "0 0.5 0.5 0.2 0.4 0.1 0.2 2 0.3 0.4 1 0.5 0.5 0\n"


@pytest.fixture
def read_dataset(write_file, write_photos):
    def read_dataset(settings=SPLIT_SETTINGS + POSE_SETTINGS, rows=ROW, **options):
        for split in ("train", "val"):
            write_photos(f"images/{split}/a.jpg")
            write_file(f"labels/{split}/a.txt", rows)
        return read_collection(write_file("data.yaml", settings), **options)

    return read_dataset


def list_entries(collection):
    return [(entry.name, entry.split) for entry in collection.entries]


def test_each_line_is_a_subject_in_pixels(read_dataset):
    first, second, *_ = read_dataset(rows=ROW + "\r\n1 0.1 0.1 0.1 0.1\r\n").entries
    assert np.allclose(first.annotation.box, [80, 30, 120, 70])
    assert np.allclose(first.annotation.points, [[20, 20], [60, 40], [0, 0]])
    assert first.annotation.visible.tolist() == [True, False, False]
    assert first.annotation.labelled.tolist() == [True, True, False]
    assert (second.label, second.path) == ("no", first.path)
    assert not second.annotation.labelled.any()


def test_xy_only_keypoints_at_zero_or_below_are_unlabelled(read_dataset):
    settings = SPLIT_SETTINGS + "names: {0: cat}\nkpt_shape: [3, 2]"
    annotation = read_dataset(settings, "0 .5 .5 .2 .4 .1 .2 0 0 -1 -1").entries[0].annotation
    assert annotation.visible.tolist() == annotation.labelled.tolist() == [True, False, False]


def test_coordinates_are_fractions_of_the_upright_photo(tmp_path, read_dataset, write_photos):
    read_dataset()
    write_photos("images/train/a.jpg", orientation=6)
    assert np.allclose(read_collection(tmp_path).entries[0].annotation.points[0], [10, 40])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", None),
        ("flip_idx: [1, 0, 2]", [1, 0, 2]),
        ("flip_idx: [0, 1, 2]", None),
        ("flip_idx: [0, 1, 2]\nkpt_names: {0: [nose, earL, earR]}", [0, 2, 1]),
        ("flip_idx: [1, 0, 2]\nkpt_names: [nose, earL, earR]", [1, 0, 2]),
    ],
)
def test_flip_indices_come_from_the_config_or_the_names(read_dataset, settings, expected):
    assert read_dataset(SPLIT_SETTINGS + POSE_SETTINGS + settings).skeleton.flip_indices == expected


def test_classes_may_have_different_keypoints(read_dataset):
    names = "kpt_names: {0: [a, b, c], 1: [d, e, c]}\nflip_idx: [1, 0, 2]"
    skeleton = read_dataset(SPLIT_SETTINGS + POSE_SETTINGS + names, ROW + "1" + ROW[1:]).skeleton
    assert (skeleton.keypoint_names, skeleton.flip_indices) == (list("abcde"), [1, 0, 2, 4, 3])


@pytest.mark.parametrize(
    "paths",
    [
        "path: ../datasets/cats\n" + SPLIT_SETTINGS + "test:\n",
        "path: C:\\Users\\me\\cats\n" + SPLIT_SETTINGS.replace("/", "\\"),
        "train: /gone/cats/images/train\nval: [/gone/cats/images/val]\n",
        "train: ../images/train\nval: ../images/val\ntest: ../images/test\n",
        "train: train.txt\nval: val.txt\ntest: val.txt\n",
    ],
)
def test_photos_are_found_after_the_dataset_has_moved(read_dataset, write_file, paths):
    write_file("train.txt", "./images/train/a.jpg\r\n\r\n")
    write_file("val.txt", "/gone/cats/images/val/a.jpg")
    assert list_entries(read_dataset(paths + POSE_SETTINGS)) == [
        ("train/a.jpg", "training"),
        ("val/a.jpg", "validation"),
    ]


def test_roboflow_export_is_read_without_background_photos(tmp_path, write_file, write_photos):
    write_file("data.yaml", "train: ../train/images\nval: ../valid/images\nnames: [cat]")
    write_photos(
        "train/images/a.jpg", "train/images/b.jpg", "train/images/c.jpg", "valid/images/a.jpg"
    )
    for name in ("train/labels/a.txt", "valid/labels/a.txt"):
        write_file(name, "0 .5 .5 .2 .4")
    write_file("train/labels/b.txt", "")
    collection = read_collection(tmp_path)
    assert [entry.name for entry in collection.entries] == [
        "train/images/a.jpg",
        "valid/images/a.jpg",
    ]
    assert collection.skeleton is None


def test_same_directory_for_train_and_val_is_no_split(read_dataset):
    assert list_entries(
        read_dataset("train: images/train\nval: images/train\n" + POSE_SETTINGS)
    ) == [("a.jpg", None)]


def test_photo_in_two_splits_stays_in_training(read_dataset):
    collection = read_dataset("train: images/train\nval: images\n" + POSE_SETTINGS)
    assert list_entries(collection) == [("train/a.jpg", "training"), ("val/a.jpg", "validation")]


def test_without_keypoints_only_the_class_is_read(read_dataset):
    entries = read_dataset(rows="0 1 2 3 4 5 6\n" + ROW, keypoints=False).entries
    assert [(entry.label, entry.annotation) for entry in entries] == [("cat", None)] * 2


@pytest.mark.parametrize(
    ("settings", "row", "message"),
    [
        (POSE_SETTINGS, "5 .5 .5 .1 .1", "a.txt, line 2: data.yaml has no class 5"),
        (POSE_SETTINGS, "0 .5 .5 .1 .1 .2 .2", "a.txt, line 2: expected 14 numbers"),
        (POSE_SETTINGS, "0 0,5 0,5 0,1 0,1", "a.txt, line 2: expected numbers"),
        (POSE_SETTINGS, "0 50 50 10 10", "a.txt, line 2: expected coordinates from 0 to 1"),
        ("names: [cat]", "", "a.txt, line 1: .*'kpt_shape'"),
        (POSE_SETTINGS + "flip_idx: [1, 1, 2]", "", "'flip_idx' does not pair"),
        (POSE_SETTINGS + "kpt_names: [a, b]", "", "'kpt_names' has 2 names"),
        (POSE_SETTINGS + "train: gone", "", "cannot find 'train'"),
        (POSE_SETTINGS + "a: b: c", "", "data.yaml, line 5: this is not valid YAML"),
    ],
)
def test_invalid_dataset_reports_the_cause(read_dataset, settings, row, message):
    with pytest.raises(CollectionError, match=message):
        read_dataset(SPLIT_SETTINGS + settings, ROW + row)


def test_yaml_tags_are_not_executed(tmp_path, read_dataset):
    payload = f"download: !!python/object/apply:os.mkdir ['{tmp_path}/ran']"
    read_dataset(SPLIT_SETTINGS + POSE_SETTINGS + payload)
    assert not (tmp_path / "ran").exists()
