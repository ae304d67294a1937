import pytest

from fieldmark.datasets.loader import read_collection

COCO = {
    "a.json": """{"images": [{"id": 1, "file_name": "a.png"}],
    "categories": [{"id": 1, "name": "x"}],
    "annotations": [{"image_id": 1, "category_id": 1, "keypoints": [50, 50, 2, 250, 50, 2]}]}"""
}
YOLO = {
    "data.yaml": "train: images\nnames: [x]\nkpt_shape: [2, 3]",
    "labels/a.txt": "0 0.5 0.5 0.4 0.4 0.25 0.5 2 1.25 0.5 2",
}
CUB = {
    "images.txt": "1 a.png",
    "classes.txt": "1 x",
    "image_class_labels.txt": "1 1",
    "parts/parts.txt": "1 beak\n2 tail",
    "parts/part_locs.txt": "1 1 50 50 1\n1 2 250 50 1",
}


@pytest.mark.parametrize(("files", "source"), [(COCO, "a.json"), (YOLO, ""), (CUB, "")])
def test_keypoint_outside_photo_is_hidden(tmp_path, write_file, write_photos, files, source):
    write_photos("images/a.png")
    for name, text in files.items():
        write_file(name, text)
    (entry,) = read_collection(tmp_path / source).entries
    assert entry.annotation.points.tolist() == [[50, 50], [250, 50]]
    assert entry.annotation.visible.tolist() == [True, False]
    assert entry.annotation.labelled.tolist() == [True, True]
