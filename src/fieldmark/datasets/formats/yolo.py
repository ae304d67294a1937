"""Ultralytics YOLO datasets: a `data.yaml`, and a text file of labels for each photo."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

from fieldmark.datasets.annotations import (
    MAX_KEYPOINTS,
    VISIBLE,
    RawAnnotation,
    build_collection,
    convert_binary_visibility,
    generate_keypoint_names,
    normalize_keypoints,
    try_read_geometry,
    validate_keypoint_names,
)
from fieldmark.datasets.locator import (
    LocatedPhoto,
    PhotoLocator,
    PhotoReference,
    join_normalized,
    list_path_tails,
    parse_portable_path,
)
from fieldmark.datasets.records import SPLIT_ALIASES, Collection, Split
from fieldmark.datasets.skeleton import Skeleton, is_involution
from fieldmark.errors import CollectionError
from fieldmark.media.sources import PhotoFinder
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import make_box
from fieldmark.utils.progress import log, track_progress
from fieldmark.utils.text import MB, read_lines, validate_record

MAX_LABEL_BYTES = 16 * MB
MAX_CLASSES_WITH_KEYPOINT_NAMES = 2000
# A normalized coordinate may be slightly outside the photo. A larger value must be in pixels.
MAX_NORMALIZED_COORDINATE = 2.0

_Paths = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]
_Label = Annotated[str, Field(min_length=1)]
_KeypointNames = Annotated[list[str], Field(max_length=MAX_KEYPOINTS)]
_NamesByClass = Annotated[dict[str, Any], Field(max_length=MAX_CLASSES_WITH_KEYPOINT_NAMES)]


class _PathSettings(BaseModel):
    path: str = "."
    train: _Paths = []
    val: _Paths = []
    valid: _Paths = []
    validation: _Paths = []
    test: _Paths = []


class _LabelSettings(BaseModel):
    names: dict[int, _Label] | list[_Label] | None = None
    nc: int | None = None
    kpt_shape: tuple[Annotated[int, Field(ge=0, le=MAX_KEYPOINTS)], int] = (0, 3)
    kpt_names: _KeypointNames | _NamesByClass = []
    flip_idx: list[int] = []


class _ClassKeypoints(BaseModel):
    kpt_names: _KeypointNames


def is_yolo_config(settings: dict[str, Any]) -> bool:
    """Return whether a parsed YAML file describes a YOLO dataset."""
    return bool(settings.keys() & {"train", "val", "test"} and settings.keys() & {"names", "nc"})


def read_yolo(
    root: Path, config_path: Path, settings: dict[str, Any], keypoints: bool
) -> Collection:
    """Read the dataset that `settings`, the content of `config_path`, describes."""
    reader = _LabelReader(config_path, settings, keypoints)
    annotations, unannotated_photos = [], []
    for photo, split in track_progress(_list_photos(config_path, settings), "Reading annotations"):
        if photo.missing:
            annotations.append(RawAnnotation(photo, "", split))
        elif subjects := list(reader.iter_annotations(photo, split)):
            annotations += subjects
        else:
            unannotated_photos.append(str(photo.path))
    if not annotations:
        raise CollectionError(
            f"No photo of {config_path} has labels. Put them where YOLO expects them, as in "
            f"{_find_label_file(Path(unannotated_photos[0]))}."
        )
    annotations = convert_binary_visibility(annotations)
    collection = build_collection(root, annotations, unannotated_photos, keypoints)
    skeleton = collection.skeleton and reader.apply_flip_indices(collection.skeleton)
    return replace(collection, skeleton=skeleton)


class _LabelReader:
    def __init__(self, config_path: Path, settings: dict[str, Any], keypoints: bool) -> None:
        self._config_path, self._use_keypoints = config_path, keypoints
        keys = _LabelSettings.model_fields.keys() if keypoints else {"names", "nc"}
        selected = {key: settings[key] for key in keys & settings.keys()}
        self._settings = validate_record(_LabelSettings, selected, config_path)
        labels = self._settings.names or {}
        self._labels = labels if isinstance(labels, dict) else dict(enumerate(labels))
        self._keypoint_count, self._keypoint_dim = self._settings.kpt_shape
        if self._keypoint_count and self._keypoint_dim not in (2, 3):
            raise CollectionError(
                f"{config_path}: 'kpt_shape' gives {self._keypoint_dim} numbers for a keypoint. "
                "Use 2 or 3."
            )
        self._keypoint_names: dict[int, tuple[str, ...]] = {}  # by class index

    def iter_annotations(self, photo: LocatedPhoto, split: Split) -> Iterator[RawAnnotation]:
        """Yield the subjects in the label file of `photo`."""
        path = _find_label_file(photo.path)
        lines = list(read_lines(path, MAX_LABEL_BYTES)) if os.path.exists(path) else []
        geometry = try_read_geometry(photo.path) if lines and self._use_keypoints else None
        for location, line in lines:
            class_index, label, values = self._parse_line(line, location)
            if geometry is None:
                yield RawAnnotation(photo, label, split)
                continue
            names = self._get_keypoint_names(class_index, label)
            keypoints = self._parse_keypoints(values, location)
            max_coordinate = np.abs([*values[:4], *keypoints[:, :2].flat]).max()
            if max_coordinate > MAX_NORMALIZED_COORDINATE or min(values[2:4]) < 0:
                raise CollectionError(
                    f"{location}: expected coordinates from 0 to 1. "
                    "Divide them by the photo's width and height."
                )
            size = np.array(geometry.size)
            box = make_box(values[:2] * size, values[2:4] * size) if values[2:4].all() else None
            raw = RawAnnotation(photo, label, split, box, names, keypoints * [*size, 1])
            if raw.is_localized:
                yield raw

    def apply_flip_indices(self, skeleton: Skeleton) -> Skeleton:
        """Use the pairs of `flip_idx`, unless it is the identity, which is often a placeholder."""
        flip_idx = self._settings.flip_idx
        if flip_idx == list(range(len(flip_idx))):
            return skeleton
        if len(flip_idx) != self._keypoint_count or not is_involution(flip_idx):
            raise CollectionError(
                f"{self._config_path}: 'flip_idx' does not pair the {self._keypoint_count} "
                "keypoints. Give the zero-based index of each counterpart, or remove the line."
            )
        indices = {name: index for index, name in enumerate(skeleton.keypoint_names)}
        pairs = {
            (indices[name], indices[names[other]])
            for names in set(self._keypoint_names.values())
            if indices.keys() >= set(names)
            for name, other in zip(names, flip_idx, strict=True)
        }
        if len(pairs) != len(indices):  # classes with their own names disagree about a pair
            return skeleton
        return replace(skeleton, flip_indices=[other for _, other in sorted(pairs)])

    def _parse_line(self, line: str, location: str) -> tuple[int, str, Array]:
        """Return the class index, its label, and the remaining values."""
        try:
            first, *values = map(float, line.split())
            class_index = int(first)
        except (ValueError, OverflowError) as error:
            raise CollectionError(
                f"{location}: expected numbers separated by spaces, got {line[:80]!r}. "
                "Correct that line."
            ) from error
        class_indices = self._labels or range(self._settings.nc or 0)
        if class_index != first or class_index not in class_indices:
            raise CollectionError(
                f"{location}: {self._config_path.name} has no class {first:g}. "
                "Add it to 'names', or correct that line."
            )
        return class_index, self._labels.get(class_index, str(class_index)), np.array(values)

    def _parse_keypoints(self, values: Array, location: str) -> Array:
        """A line may have only a box, and a model's prediction may end with its confidence."""
        length = self._keypoint_count * self._keypoint_dim
        if len(values) - 4 not in (0, 1, length, length + 1) or not np.isfinite(values[:4]).all():
            raise CollectionError(
                f"{location}: expected {5 + length} numbers, for a class, a box and "
                f"{self._keypoint_count} keypoints, got {len(values) + 1}. "
                "Correct that line or 'kpt_shape', or pass `keypoints=False`."
            )
        if not length or len(values) < 4 + length:
            return np.zeros((self._keypoint_count, 3))
        rows = values[4 : 4 + length].reshape(self._keypoint_count, self._keypoint_dim)
        if self._keypoint_dim == 2:
            rows = np.column_stack([rows, VISIBLE * (rows.any(axis=1) & (rows >= 0).all(axis=1))])
        return normalize_keypoints(rows, location)

    def _get_keypoint_names(self, class_index: int, label: str) -> tuple[str, ...]:
        """A class without keypoint names uses those of the first class in `kpt_names`."""
        if class_index not in self._keypoint_names:
            path, count = self._config_path, self._keypoint_count
            names = self._settings.kpt_names if count else []
            if isinstance(names, dict):
                default = next(iter(names.values()), None) or []
                record = {"kpt_names": names.get(str(class_index)) or names.get(label) or default}
                names = validate_record(_ClassKeypoints, record, path).kpt_names
            if names and len(names) != count:
                raise CollectionError(
                    f"{path}: 'kpt_names' has {len(names)} names for {label!r}, and "
                    f"'kpt_shape' has {count} keypoints. Make them equal."
                )
            validated = validate_keypoint_names(names, path)
            self._keypoint_names[class_index] = validated or generate_keypoint_names(count, path)
        return self._keypoint_names[class_index]


def _list_photos(config_path: Path, settings: dict[str, Any]) -> list[tuple[LocatedPhoto, Split]]:
    paths = validate_record(_PathSettings, settings, config_path)
    roots = _list_dataset_roots(config_path, paths.path)
    sources: dict[Path, Split] = {}  # photo directories and list files
    for key, texts in paths.model_dump(exclude={"path"}).items():
        for text in dict.fromkeys(texts):
            if source := _resolve_source(text, roots):
                sources.setdefault(source, SPLIT_ALIASES[key])
            elif key == "train":
                raise CollectionError(
                    f"{config_path}: cannot find 'train', which is {text!r}. "
                    "Correct it or 'path', so that they resolve relative to this file."
                )
            else:  # exporters list all three splits, even if they wrote fewer
                log.warning("Skipped %r of %s, because there is no %s.", key, config_path, text)
    photos = [
        (photo, split) for source, split in sources.items() for photo in _iter_photos(source, roots)
    ]
    if not photos:
        raise CollectionError(f"{config_path} lists no photos. Correct 'train' and 'val' in it.")
    return photos


def _list_dataset_roots(config_path: Path, text: str) -> list[Path]:
    """The key `path` may be relative to YOLO's datasets directory, or from another machine."""
    directory, path = config_path.parent, parse_portable_path(text)
    roots = [join_normalized(directory, path), directory]
    roots += [
        join_normalized(directory / base, tail)
        for base in (".", "..", "datasets")
        for tail in [path, *list_path_tails(path)]
    ]
    return [root for root in dict.fromkeys(roots) if os.path.isdir(root)]


def _resolve_source(text: str, roots: list[Path]) -> Path | None:
    """Try path tails too: Roboflow writes `../train/images` for a directory beside the file."""
    path = parse_portable_path(text)
    tails = list_path_tails(path)
    if not path.is_absolute() and path.parts[:1] != ("..",) and ":" not in text:
        # A plain relative path such as `test/images` must not resolve to `images`.
        tails = [tail for tail in tails if len(tail.parts) > 1]
    held_out = [
        name for name in path.parts if SPLIT_ALIASES.get(name.lower()) in ("validation", "test")
    ]
    if held_out:  # a missing `../test/images` must not resolve to the `images` of another split
        tails = [tail for tail in tails if held_out[-1] in tail.parts]
    candidates = (join_normalized(root, tail) for tail in [path, *tails] for root in roots)
    return next(filter(os.path.exists, candidates), None)


def _iter_photos(source: Path, roots: list[Path]) -> Iterator[LocatedPhoto]:
    if source.is_dir():
        yield from (LocatedPhoto(path, source) for path in PhotoFinder().walk(source))
    else:
        lines = list(read_lines(source))
        references = [PhotoReference(line) for _, line in lines]
        locator = PhotoLocator([source.parent, *roots], references, allow_renamed=False)
        for location, line in lines:
            photo = locator.locate(line, location)
            yield replace(photo, base_directory=photo.path.parent)


def _find_label_file(photo_path: Path) -> Path:
    """Replace the path's last `images` with `labels`. Some tools write beside the photo instead."""
    sibling = photo_path.with_suffix(".txt")
    for parts in (sibling.parts, Path(os.path.abspath(sibling)).parts):
        if indices := [index for index, name in enumerate(parts) if name.lower() == "images"]:
            standard = Path(*parts[: indices[-1]], "labels", *parts[indices[-1] + 1 :])
            return sibling if not os.path.exists(standard) and os.path.exists(sibling) else standard
    return sibling
