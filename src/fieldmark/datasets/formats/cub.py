"""The layout of CUB-200-2011 (Wah et al. 2011): whitespace-separated tables, one row per line."""

import io
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from types import GenericAlias
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from fieldmark.datasets.labels import clean_label
from fieldmark.datasets.records import Annotation, Collection, Entry, MissingPhoto, Split
from fieldmark.datasets.skeleton import Skeleton, infer_skeleton
from fieldmark.errors import CollectionError
from fieldmark.utils.arrays import Array
from fieldmark.utils.text import MAX_ABSOLUTE_VALUE, read_text

ATTRIBUTE_FREQUENCIES_PATH = Path("attributes", "class_attribute_labels_continuous.txt")


def _parse_photo_path(text: str) -> str:
    """Accept slashes and backslashes, and reject a path that leaves `images/`."""
    path = PureWindowsPath(text)
    if path.anchor or ".." in path.parts:
        raise ValueError(text)
    return path.as_posix()


# The pydantic types of cells.
_Number = Annotated[float, Field(ge=-MAX_ABSOLUTE_VALUE, le=MAX_ABSOLUTE_VALUE)]
_Length = Annotated[float, Field(gt=0, le=MAX_ABSOLUTE_VALUE)]
_Flag = Annotated[float, Field(ge=0, le=1, multiple_of=1)]
_Percentages = Annotated[list[Annotated[float, Field(ge=0, le=100)]], BeforeValidator(str.split)]
_PhotoPath = Annotated[str, BeforeValidator(_parse_photo_path)]
_KEYPOINT_COLUMNS = {"photo_id": int, "part_id": int, "x": _Number, "y": _Number, "visible": _Flag}


@dataclass(frozen=True)
class ClassAttributes:
    """How often each class shows each attribute. Only the simulated user reads these."""

    names: list[str]  # such as "has_wing_color::blue"
    frequencies: dict[str, Array]  # by label: (attribute_count,), from 0 to 1


class _IdTable(dict[int, Any]):
    """A table with one row per id. Looking up an absent id raises an error that names the file."""

    def __init__(self, path: Path, /, **column_types: Any) -> None:
        self.path = path
        self.locations: dict[int, str] = {}  # the file and line of each id
        for location, (row_id, *values) in _parse_rows(path, id=int, **column_types):
            if row_id in self:
                raise CollectionError(f"{location}: id {row_id} has two rows. Remove one.")
            self.locations[row_id] = location
            self[row_id] = values if len(values) > 1 else values[0]

    def __missing__(self, row_id: int) -> Any:
        raise CollectionError(f"{self.path} has no row for id {row_id}, which is in use. Add one.")


def is_cub(root: Path) -> bool:
    """Return whether the directory `root` has the CUB layout."""
    return (root / "images.txt").is_file()


def read_cub(root: Path, keypoints: bool) -> Collection:
    """Read the photos, labels and split and, with `keypoints`, the keypoints and boxes."""
    photo_names = _IdTable(root / "images.txt", path=_PhotoPath)
    if not photo_names:
        raise CollectionError(f"{photo_names.path} lists no photos. Add a line for each photo.")
    labels = _IdTable(root / "classes.txt", label=str)
    class_ids = _IdTable(root / "image_class_labels.txt", class_id=int)
    splits = _read_splits(root / "train_test_split.txt", photo_names)
    has_keypoints = keypoints and (root / "parts").is_dir()
    skeleton, annotations = _read_annotations(root) if has_keypoints else (None, {})
    entries, missing_photos = [], {}
    for photo_id, name in photo_names.items():
        path, label = root / "images" / name, labels[class_ids[photo_id]]
        if os.path.exists(path):
            entries.append(
                Entry(path, name, label, splits.get(photo_id), annotations.get(photo_id))
            )
        else:
            missing_photos[name] = MissingPhoto(name, photo_names.locations[photo_id])
    return Collection(root, entries, skeleton, tuple(missing_photos.values()))


def read_attributes(root: Path) -> ClassAttributes | None:
    """Read the class attributes of a collection, or return None if it has none."""
    # CUB's archive has the attribute names beside the dataset directory.
    directories = [root, root / "attributes", root.resolve().parent]
    names_path = next(filter(Path.is_file, (path / "attributes.txt" for path in directories)), None)
    frequencies_path = root / ATTRIBUTE_FREQUENCIES_PATH
    if not names_path or not frequencies_path.is_file():
        return None
    names = list(_IdTable(names_path, name=str).values())
    percentages = _parse_rows(frequencies_path, percentages=_Percentages)
    rows = [np.array(row) / 100 for _, (row,) in percentages]
    labels = _IdTable(root / "classes.txt", label=str)
    has_all_rows = all(1 <= class_id <= len(rows) for class_id in labels)
    if not has_all_rows or any(len(row) != len(names) for row in rows):
        raise CollectionError(
            f"{frequencies_path} needs a row for each class id, of {len(names)} numbers. "
            "Copy it again."
        )
    frequencies = {clean_label(label): rows[class_id - 1] for class_id, label in labels.items()}
    return ClassAttributes(names, frequencies)


def _read_splits(path: Path, photo_names: _IdTable) -> dict[int, Split]:
    if not path.exists():
        return {}
    is_training = _IdTable(path, is_training=_Flag)
    return {photo_id: "training" if is_training[photo_id] else "test" for photo_id in photo_names}


def _read_annotations(root: Path) -> tuple[Skeleton, dict[int, Annotation]]:
    """Return the skeleton, and an annotation for each photo id that has a visible keypoint."""
    names_by_id = _IdTable(root / "parts" / "parts.txt", name=str)
    names = list(names_by_id.values())
    if len(set(names)) < len(names):
        raise CollectionError(
            f"{names_by_id.path} uses a name twice. Give each keypoint a unique name."
        )
    indices = {part_id: index for index, part_id in enumerate(names_by_id)}
    boxes = None
    if (path := root / "bounding_boxes.txt").exists():
        boxes = _IdTable(path, x=_Number, y=_Number, width=_Length, height=_Length)
    clicks = _read_clicks(root / "parts" / "part_click_locs.txt", indices)
    annotations = {}
    for photo_id, keypoints in _read_keypoints(root / "parts" / "part_locs.txt", indices).items():
        if not (visible := keypoints[:, 2] == 1).any():
            continue
        arrays = keypoints[:, :2] * visible[:, None], visible, np.ones(len(names), bool)
        if boxes is None:
            annotation = Annotation.from_keypoints(*arrays)
        else:
            x, y, width, height = boxes[photo_id]
            annotation = Annotation(np.array([x, y, x + width, y + height]), *arrays)
        annotations[photo_id] = replace(annotation, clicks=clicks.get(photo_id))
    return infer_skeleton(names), annotations


def _read_keypoints(path: Path, indices: dict[int, int]) -> dict[int, Array]:
    """Return (keypoint_count, 3) x, y and visibility by photo id. An absent row means hidden."""
    keypoints: dict[int, Array] = defaultdict(lambda: np.zeros((len(indices), 3)))
    seen = set()
    for location, (photo_id, part_id, *values) in _parse_rows(path, **_KEYPOINT_COLUMNS):
        if part_id not in indices:
            raise CollectionError(
                f"{location}: parts.txt has no part {part_id}. Correct that line."
            )
        if (photo_id, part_id) in seen:
            raise CollectionError(
                f"{location}: part {part_id} of photo {photo_id} has two rows. Remove one."
            )
        seen.add((photo_id, part_id))
        keypoints[photo_id][indices[part_id]] = values
    if not keypoints:
        raise CollectionError(f"{path} is empty. Add the keypoints, or pass `keypoints=False`.")
    return keypoints


def _read_clicks(path: Path, indices: dict[int, int]) -> dict[int, Array]:
    """Return (click_count, 3) keypoint index, x and y by photo id."""
    clicks = defaultdict(list)
    rows = _parse_rows(path, **_KEYPOINT_COLUMNS, time=_Number) if path.exists() else ()
    for _, (photo_id, part_id, x, y, visible, _) in rows:
        if visible and part_id in indices:
            clicks[photo_id].append((indices[part_id], x, y))
    return {photo_id: np.array(photo_clicks) for photo_id, photo_clicks in clicks.items()}


def _parse_rows(path: Path, /, **column_types: Any) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Yield the source location and the values of each row. The last column may contain spaces."""
    if not path.exists():
        raise CollectionError(f"{path} does not exist. The CUB layout needs this file.")
    row_type: Any = GenericAlias(tuple, tuple(column_types.values()))
    adapter = TypeAdapter(row_type)
    for line_number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        if cells := line.strip().split(maxsplit=len(column_types) - 1):
            location = f"{path}, line {line_number}"
            try:
                values = adapter.validate_python(cells)
            except ValidationError as error:
                expected = " ".join(f"<{name}>" for name in column_types)
                raise CollectionError(
                    f"{location}: expected {expected}, got {line.strip()[:80]!r}. "
                    "Correct that line."
                ) from error
            yield location, values
