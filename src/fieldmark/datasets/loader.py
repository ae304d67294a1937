"""Entry points that detect a collection's format and read it."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fieldmark.datasets.annotations import hide_outside_keypoints
from fieldmark.datasets.formats import deeplabcut
from fieldmark.datasets.formats.coco import find_coco_files, read_coco
from fieldmark.datasets.formats.cub import is_cub, read_cub
from fieldmark.datasets.formats.directories import has_class_directory, read_class_directories
from fieldmark.datasets.formats.table import read_table_collection
from fieldmark.datasets.formats.yolo import is_yolo_config, read_yolo
from fieldmark.datasets.labels import unify_labels
from fieldmark.datasets.locator import report_missing_photos
from fieldmark.datasets.records import Collection, Entry, group_by_photo
from fieldmark.errors import CollectionError
from fieldmark.media.image import PHOTO_SUFFIXES
from fieldmark.media.sources import GUIDE_MANIFEST, PhotoBatch, PhotoFinder, format_path
from fieldmark.utils.files import AnyPath
from fieldmark.utils.text import DelimitedTable, read_yaml

TABLE_SUFFIXES = (".csv", ".tsv")
YAML_SUFFIXES = (".yaml", ".yml")
MAX_NEGATIVES = 300  # their tokens are held in memory
_FORMATS_HINT = (
    "Give a directory with one subdirectory per class, a CSV of photos and labels, a COCO .json "
    "file, a DeepLabCut project, a YOLO data.yaml, or a directory in the CUB layout."
)


def read_collection(
    path: AnyPath,
    *,
    keypoints: bool = True,
    label_column: str | None = None,
    skip_missing: bool = False,
) -> Collection:
    """Read a collection of any format, with one spelling for each class.

    Args:
        path: The collection's file or directory.
        keypoints: If False, keypoints and boxes are ignored, and a photo has one entry.
        label_column: The header of the label column. Only a table of photos has one.
        skip_missing: Skip listed photos that do not exist, instead of raising an error.
    """
    root = Path(path)
    if not os.path.exists(root):
        raise CollectionError(f"There is no collection at {root}. Check the path.")
    if label_column is not None:
        collection = read_table_collection(_open_photo_table(root), keypoints, label_column)
    elif root.is_dir():
        collection = _read_directory(root, keypoints)
    else:
        collection = _read_file(root, keypoints)
    found_count = len(group_by_photo(collection.entries))
    report_missing_photos(
        collection.missing_photos, found_count=found_count, skip_missing=skip_missing
    )
    return replace(collection, entries=hide_outside_keypoints(unify_labels(collection.entries)))


def read_additions(
    path: Path, label: str | None, label_column: str | None = None, skip_missing: bool = False
) -> list[Entry]:
    """Return a collection's training split or, with `label`, every photo at or below `path`."""
    if label is None:
        try:
            collection = read_collection(path, label_column=label_column, skip_missing=skip_missing)
            return collection.select_training_split().entries
        except CollectionError as error:
            if path.is_file() and path.suffix.lower() not in PHOTO_SUFFIXES:
                raise
            raise CollectionError(f"{error} For photos of one class, pass `label`.") from error
    if label_column is not None:
        raise CollectionError("Pass either `label` or `label_column`, not both.")
    return [
        Entry(photo_path, f"{label}/{format_path(relative_path.as_posix())}", label)
        for photo_path, relative_path in PhotoBatch([path])
    ]


def read_negatives(directory: Path, collection: Collection) -> list[Entry]:
    """Return up to `MAX_NEGATIVES` evenly spaced photos of `directory`, with an empty label."""
    photos = list(PhotoFinder(collection.root).walk(directory)) if directory.is_dir() else []
    if collection.root.is_file():  # its photos may be anywhere, including `directory`
        positives = {entry.path.resolve() for entry in collection.entries}
        photos = [photo for photo in photos if photo.resolve() not in positives]
    if not photos:
        raise CollectionError(
            f"{directory} contains no photos besides the collection's. "
            "For `negatives`, give a directory of photos without a subject."
        )
    return [
        Entry(photo, format_path(photo.relative_to(directory).as_posix()), "")
        for photo in photos[:: math.ceil(len(photos) / MAX_NEGATIVES)]
    ]


def _open_photo_table(path: Path) -> DelimitedTable:
    is_table = path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()
    if not is_table or deeplabcut.is_label_table(table := DelimitedTable(path)):
        raise CollectionError(
            f"{path} is not a CSV of photos and labels, so it has no label column. "
            "Omit `label_column`, or give the CSV file."
        )
    return table


def _read_file(path: Path, keypoints: bool) -> Collection:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return read_coco(path, {path: None}, keypoints)
    if suffix in TABLE_SUFFIXES:
        table = DelimitedTable(path)
        if deeplabcut.is_label_table(table):
            return deeplabcut.read_label_table(table, keypoints)
        return read_table_collection(table, keypoints)
    if suffix in YAML_SUFFIXES:
        settings = read_yaml(path)
        if deeplabcut.is_project_config(settings):
            return deeplabcut.read_project(path, keypoints)
        if is_yolo_config(settings):
            return read_yolo(path, path, settings, keypoints)
        raise CollectionError(
            f"{path} has neither YOLO's 'train' and 'names', nor DeepLabCut's 'bodyparts'. "
            "Add them, or give a data.yaml or a config.yaml that has them."
        )
    if path.match(f"{deeplabcut.TABLE_GLOB}.h5"):
        raise deeplabcut.create_hdf5_error(path)
    raise CollectionError(f"{path} is a file, not a collection. {_FORMATS_HINT}")


def _read_directory(root: Path, keypoints: bool) -> Collection:
    """Beside class directories, an annotation file counts only at its format's standard path."""
    if os.path.exists(root / GUIDE_MANIFEST):
        raise CollectionError(f"{root} is a guide, not a collection. {_FORMATS_HINT}")
    if is_cub(root):
        return read_cub(root, keypoints)
    if deeplabcut.is_project(root):
        return deeplabcut.read_project(root, keypoints)
    allow_nonstandard = not has_class_directory(root)
    has_labels = os.path.isdir(root / "labels") or any(root.glob("*/labels/"))
    if (has_labels or allow_nonstandard) and (config_path := _find_yolo_config(root, has_labels)):
        return read_yolo(root, config_path, read_yaml(config_path), keypoints)
    if coco_files := find_coco_files(root, allow_nonstandard):
        return read_coco(root, coco_files, keypoints)
    if allow_nonstandard and (table_paths := sorted(root.glob(f"{deeplabcut.TABLE_GLOB}.csv"))):
        return _read_file(table_paths[0], keypoints)
    return read_class_directories(root)


def _find_yolo_config(root: Path, has_labels: bool) -> Path | None:
    """With `has_labels`, accept `data.yaml` without parsing it, so that its errors are reported."""
    paths = [path for suffix in YAML_SUFFIXES for path in root.glob(f"[!.]*{suffix}")]
    for path in sorted(paths, key=lambda path: (path.stem != "data", path)):
        with suppress(CollectionError):
            if (has_labels and path.stem == "data") or is_yolo_config(read_yaml(path)):
                return path
    return None
