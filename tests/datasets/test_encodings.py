import json

import pytest

from fieldmark.datasets.loader import read_collection
from fieldmark.errors import CollectionError
from fieldmark.utils.text import read_text

CP1252_TEXTS = [
    "Grünspecht",
    "Pic épeiche",
    "Rødstrupe",
    "Ñandú",
    "Cetti\u2019s",
    "ÄÖÜ",
    "Œ\xa0€",
    "à",
]
UNICODE_TEXTS = ["麻雀", "Зяблик", "♂♀", "A→B", "\u200bx", "🐦", "e\u0301", "# coding: cp1252 é"]
TEXTS_AND_ENCODINGS = [(text, "cp1252") for text in CP1252_TEXTS] + [
    (text, encoding)
    for text in CP1252_TEXTS + UNICODE_TEXTS
    for encoding in ("utf-8", "utf-8-sig", "utf-16")
]


@pytest.mark.parametrize(
    "template", ["{}", "a.jpg;{}\r\n", "a.jpg,tit\n" * 999 + "b.jpg,{}\n"], ids=len
)
def test_text_is_decoded_exactly(tmp_path, template):
    decoded = []
    for text, encoding in TEXTS_AND_ENCODINGS:
        (tmp_path / "table").write_bytes(template.format(text).encode(encoding))
        decoded.append(read_text(tmp_path / "table"))
    assert decoded == [template.format(text) for text, _ in TEXTS_AND_ENCODINGS]


@pytest.mark.parametrize(("encoding", "is_logged"), [("cp1252", True), ("utf-8", False)])
def test_only_windows_1252_is_logged(tmp_path, caplog, encoding, is_logged):
    (tmp_path / "table").write_bytes("é".encode(encoding))
    read_text(tmp_path / "table")
    assert ("as Windows-1252" in caplog.text) == is_logged


@pytest.mark.parametrize("content", [b"PK\3\4\0\0", "スズメ、".encode("cp932"), b"\xff\xfea\0b"])
def test_binary_and_unsupported_encodings_are_rejected(tmp_path, content):
    (tmp_path / "table").write_bytes(content)
    with pytest.raises(CollectionError, match="Save it as UTF-8"):
        read_text(tmp_path / "table")


COCO = {
    "images": [{"id": 1, "file_name": "é.jpg"}],
    "annotations": [{"image_id": 1}],
    "categories": [{"id": 1, "name": "Mésange"}],
}
FILES_BY_SOURCE = {
    "list.csv": {"list.csv": "photo;label\r\né.jpg;Mésange\r\n"},
    "data.yaml": {
        "data.yaml": "train: train.txt\nnames: [Mésange]",
        "train.txt": "images/é.jpg",
        "labels/é.txt": "0 .5 .5 .2 .2",
    },
    ".": {"images.txt": "1 é.jpg", "classes.txt": "1 Mésange", "image_class_labels.txt": "1 1"},
    "images/..": {"coco.json": json.dumps(COCO, ensure_ascii=False)},
}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("source", FILES_BY_SOURCE, ids=["CSV", "YOLO", "CUB", "COCO"])
def test_every_format_reads_every_encoding(tmp_path, write_file, write_photos, source, encoding):
    write_photos("images/é.jpg")
    for name, text in FILES_BY_SOURCE[source].items():
        write_file(name, "").write_bytes(text.encode(encoding))
    (entry,) = read_collection(tmp_path / source).entries
    assert (entry.name, entry.label) == ("é.jpg", "Mésange")
