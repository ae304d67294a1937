import shutil

import numpy as np
import pytest
from drawn import DRAWN_KEYPOINTS

from fieldmark.datasets.loader import read_collection
from fieldmark.errors import CollectionError


@pytest.fixture
def cub_copy(marked_finches, tmp_path):
    return shutil.copytree(marked_finches, tmp_path / "cub_copy")


def read_entries(root):
    return [
        (entry.name, entry.label, entry.split, *entry.annotation.box, *entry.annotation.points.flat)
        for entry in read_collection(root).entries
    ]


def test_skeleton_labels_and_split_are_read(marked_finches):
    collection = read_collection(marked_finches)
    assert collection.skeleton.keypoint_names == list(DRAWN_KEYPOINTS)
    assert collection.skeleton.flip_indices == [0, 1, 2, 3, 4, 6, 5]
    assert collection.entries[0].label == "001.Plain finch"
    assert len(collection.select_training_split().entries) == 16
    assert len(collection.select_test_split().entries) == 8


def test_box_is_read_as_corner_and_size(cub_copy):
    (cub_copy / "bounding_boxes.txt").write_text(
        "".join(f"{photo_id} 10 20 30 40\n" for photo_id in range(1, 25))
    )
    assert np.array_equal(read_collection(cub_copy).entries[0].annotation.box, [10, 20, 40, 60])


def test_windows_formatted_tables_are_equivalent(marked_finches, cub_copy):
    for table in cub_copy.rglob("*.txt"):
        lines = [line.replace(" ", "\t", 1) + " " for line in table.read_text().splitlines()]
        table.write_text("\r\n\r\n".join(lines).replace("/", "\\"), "utf-8-sig", newline="")
    assert read_entries(cub_copy) == read_entries(marked_finches)


@pytest.mark.parametrize(
    ("table", "line", "message"),
    [
        ("images.txt", "99 ../../secret.jpg", r"images.txt, line 25"),
        ("images.txt", "1 finch/2.jpg", "id 1 has two rows"),
        ("images.txt", "99 finch/99.jpg", ".txt has no row for id 99"),
        ("bounding_boxes.txt", "99 1 1 nan 5", r"bounding_boxes.txt, line 25"),
        ("bounding_boxes.txt", "99 nan 1 5 5", r"bounding_boxes.txt, line 25"),
        ("bounding_boxes.txt", "99 1 1 0 5", r"bounding_boxes.txt, line 25"),
        ("train_test_split.txt", "99 0.5", "expected <id> <is_training>, got '99 0.5'"),
        ("train_test_split.txt", "99", "expected <id> <is_training>, got '99'"),
        ("parts/part_locs.txt", "1 8 5 5 1", "has no part 8"),
    ],
)
def test_invalid_row_is_reported(cub_copy, table, line, message):
    with (cub_copy / table).open("a") as file:
        print(line, file=file)
    with pytest.raises(CollectionError, match=message):
        read_collection(cub_copy)


@pytest.mark.parametrize("table", ["bounding_boxes.txt", "parts/part_locs.txt"])
def test_empty_table_is_reported(cub_copy, table):
    (cub_copy / table).write_text("")
    with pytest.raises(CollectionError, match=table):
        read_collection(cub_copy)


def test_ignored_keypoints_are_not_read(cub_copy):
    (cub_copy / "parts" / "part_locs.txt").write_text("broken")
    assert read_collection(cub_copy, keypoints=False).skeleton is None
