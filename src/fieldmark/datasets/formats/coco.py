"""COCO annotation files, with or without keypoints."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat

from fieldmark.datasets.annotations import (
    MAX_KEYPOINTS,
    AffineTransform,
    RawAnnotation,
    build_collection,
    convert_binary_visibility,
    generate_keypoint_names,
    has_any_coordinates,
    normalize_keypoints,
    try_read_geometry,
    validate_keypoint_names,
)
from fieldmark.datasets.locator import PhotoLocator, PhotoReference, list_candidate_directories
from fieldmark.datasets.records import Collection, Split, find_split_in_name, get_split_aliases
from fieldmark.errors import CollectionError
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import Box, are_inside, get_box_center, get_image_box
from fieldmark.utils.progress import log, track_progress
from fieldmark.utils.text import MAX_ABSOLUTE_VALUE, read_json, validate_record

SNIFF_BYTES = 1 << 20  # the prefix of a file that is searched for COCO's keys
RESIZE_TOLERANCE_PX = 1.0  # rounding error of a resize that keeps the aspect ratio
_COCO_KEY = re.compile(rb'"(file_name|image_id|categories)"\s*:')
_COORDINATE_KEYS = ("bbox", "keypoints", "area")
_OTHER_TASK_PREFIXES = ("captions", "image_info", "panoptic", "stuff")

# Exporters write the same id as 7 in one list, and as "7" or 7.0 in another.
_Id = Annotated[
    str,
    Field(pattern=r"^\P{Cc}*$"),  # ids appear in error messages, which are one line
    BeforeValidator(lambda value: f"{value:.0f}" if isinstance(value, float) else value),
]
type _Fields = dict[str, Any]  # keyword arguments of `RawAnnotation`
type _Size = tuple[float, float]


class _Record(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class _Document(_Record):
    images: list[Any]
    annotations: list[Any]
    categories: list[Any]


class _Image(_Record):
    id: _Id
    file_name: str = Field(validation_alias=AliasChoices("file_name", "filename", "path"))
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None


class _Category(_Record):
    id: _Id
    name: str = Field(min_length=1)
    keypoints: list[str] | None = None


class _Annotation(_Record):
    image_id: _Id
    category_id: _Id | None = None
    iscrowd: bool | None = None
    bbox: list[FiniteFloat] | None = None
    keypoints: list[float | None] | list[list[float | None]] | None = None
    area: float | None = None


def find_coco_files(directory: Path, allow_nonstandard: bool) -> dict[Path, Split | None]:
    """Return one file per split. `allow_nonstandard` extends the search past the standard paths."""
    patterns = ["annotations/*.json", "*/_annotations.coco.json"]
    patterns += ["*.json", "*/*.json", "*/annotations/*.json"] if allow_nonstandard else []
    for pattern in patterns:
        by_split: dict[Split | None, list[Path]] = defaultdict(list)
        for path in filter(_is_coco_file, sorted(directory.glob(pattern, case_sensitive=False))):
            by_split[find_split_in_name(path.relative_to(directory).as_posix())].append(path)
        if by_split:
            # Beside per-split files, a file without a split in its name is usually their union.
            selected = {split: paths for split, paths in by_split.items() if split} or by_split
            return {_choose_file(paths, split): split for split, paths in selected.items()}
    return {}


def read_coco(root: Path, files: dict[Path, Split | None], keypoints: bool) -> Collection:
    """Read COCO files, each with its split, as one collection."""
    annotations, unannotated_photos = [], []
    for path, split in files.items():
        reader = _CocoReader(path, keypoints)
        annotations += convert_binary_visibility(list(reader.iter_annotations(split)))
        unannotated_photos += reader.unannotated_photos
    return build_collection(root, annotations, unannotated_photos, keypoints)


class _CocoReader:
    def __init__(self, path: Path, keypoints: bool) -> None:
        self._path, self._use_keypoints = path, keypoints
        content = read_json(path, ["segmentation", *(() if keypoints else _COORDINATE_KEYS)])
        if not isinstance(content, dict) or not content.keys() & _Document.model_fields.keys():
            raise CollectionError(
                f"{path} is not a COCO file, which has 'images', 'annotations' and 'categories'. "
                "Export the annotations as COCO."
            )
        document = validate_record(_Document, content, path)
        self._images = self._index_by_id(_Image, document.images, "image")
        self._categories = self._index_by_id(_Category, document.categories, "category")
        self._keypoint_names = {
            category_id: validate_keypoint_names(names, f"{path}, category {category_id}")
            for category_id, category in self._categories.items()
            if (names := category.keypoints)
        }
        self._records = document.annotations
        self.unannotated_photos: list[str] = []

    def iter_annotations(self, split: Split | None) -> Iterator[RawAnnotation]:
        """Yield the subjects of each image, and add the other images to `unannotated_photos`."""
        subjects, crowds = self._group_by_image()
        references = [PhotoReference(self._images[image_id].file_name) for image_id in subjects]
        directories = _list_photo_directories(self._path, split)
        locator = PhotoLocator(directories, references, allow_renamed=False)
        for image_id, image in track_progress(self._images.items(), "Reading annotations"):
            if image_id not in subjects:
                self.unannotated_photos.append(image.file_name)
                continue
            location = f"{self._path}, image {image_id}"
            photo = locator.locate(image.file_name, location)
            group = [RawAnnotation(photo, split=split, **fields) for fields in subjects[image_id]]
            transform = AffineTransform()
            if image.width and image.height and self._use_keypoints:
                transform = _find_upright_transform(group, (image.width, image.height), location)
            crowd_boxes = tuple(map(transform.transform_box, crowds[image_id]))
            for raw in group:
                yield replace(transform.transform_annotation(raw), crowd_boxes=crowd_boxes)

    def _group_by_image(self) -> tuple[dict[str, list[_Fields]], dict[str, list[Box]]]:
        """Return the fields of each subject, and the crowd boxes, by image id."""
        localized: dict[str, list[_Fields]] = defaultdict(list)
        label_only: dict[str, list[_Fields]] = defaultdict(list)
        crowds: dict[str, list[Box]] = defaultdict(list)
        for location, record in self._validate_records(_Annotation, self._records, "annotation"):
            if record.image_id not in self._images:
                raise CollectionError(
                    f"{location}: there is no image {record.image_id}. "
                    "Add it, or remove the annotation."
                )
            box = _parse_box(record.bbox, location)
            if record.iscrowd:
                crowds[record.image_id] += [] if box is None else [box]
                continue
            category = self._get_category(record.category_id, location)
            names, keypoints = self._parse_keypoints(record, category, location)
            fields: _Fields = {"label": category.name}
            if is_localized := box is not None or has_any_coordinates(keypoints):
                area = record.area if record.area and 0 < record.area < np.inf else None
                fields.update(box=box, keypoint_names=names, keypoints=keypoints, area=area)
            (localized if is_localized else label_only)[record.image_id].append(fields)
        # Annotations without coordinates are ignored, unless the file has only those.
        return localized or label_only, crowds

    def _get_category(self, category_id: str | None, location: str) -> _Category:
        if category_id is None and len(self._categories) == 1:
            return next(iter(self._categories.values()))
        if category_id not in self._categories:
            raise CollectionError(
                f"{location}: there is no category {category_id}. Add it, or correct 'category_id'."
            )
        return self._categories[category_id]

    def _parse_keypoints(
        self, record: _Annotation, category: _Category, location: str
    ) -> tuple[tuple[str, ...], Array]:
        rows = [item if isinstance(item, list) else [item] for item in record.keypoints or []]
        values = [value for row in rows for value in row]
        names = self._keypoint_names.get(category.id, ())
        if not any(values):
            return names, np.zeros((len(names), 3))
        if not names:
            count = min(len(values) // 3, MAX_KEYPOINTS + 1)
            names = self._keypoint_names[category.id] = generate_keypoint_names(count, location)
        if len(values) != 3 * len(names):
            raise CollectionError(
                f"{location}: 'keypoints' has {len(values)} numbers, and {category.name!r} has "
                f"{len(names)} keypoints. Give x, y and visibility for each."
            )
        return names, normalize_keypoints(np.array(values, float).reshape(-1, 3), location)

    def _validate_records[Model: _Record](
        self, model: type[Model], records: list[Any], record_type: str
    ) -> Iterator[tuple[str, Model]]:
        """Yield the source location and the validated form of each record."""
        for number, record in enumerate(records, 1):
            record_id = record.get("id") if isinstance(record, dict) else None
            name = f"number {number}" if record_id is None else str(record_id)[:80]
            location = f"{self._path}, {record_type} {' '.join(name.split())}"
            yield location, validate_record(model, record, location)

    def _index_by_id[Model: (_Image, _Category)](
        self, model: type[Model], records: list[Any], record_type: str
    ) -> dict[str, Model]:
        by_id: dict[str, Model] = {}
        for location, record in self._validate_records(model, records, record_type):
            if by_id.setdefault(record.id, record) != record:
                raise CollectionError(
                    f"{location}: the id is used twice. Give each {record_type} a unique id."
                )
        return by_id


def _is_coco_file(path: Path) -> bool:
    if path.name.startswith((".", *_OTHER_TASK_PREFIXES)) or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            # Without its zero bytes, UTF-16 matches too.
            return bool(_COCO_KEY.search(file.read(SNIFF_BYTES).replace(b"\0", b"")))
    except OSError:
        return False


def _choose_file(paths: list[Path], split: Split | None) -> Path:
    first, *others = [path for path in paths if "keypoint" in path.name.lower()] or paths
    if others and not split:
        raise CollectionError(
            f"{first} and {others[0]} are both COCO files, and their names give no split. "
            "Give the one to use."
        )
    if others:
        log.warning("Of %d files for the %s split, using %s.", len(others) + 1, split, first)
    return first


def _list_photo_directories(path: Path, split: Split | None) -> list[Path]:
    """`person_keypoints_train2017.json` has its photos in `train2017`, or else in `train`."""
    starts = [0, *(match.end() for match in re.finditer(r"[-_.]", path.stem))]
    aliases = get_split_aliases(split or find_split_in_name(path.stem))
    return list_candidate_directories(path, [*(path.stem[start:] for start in starts), *aliases])


def _parse_box(bbox: list[float] | None, location: str) -> Box | None:
    """Return None for an empty list or a zero size, which files without boxes often have."""
    if not bbox:
        return None
    if len(bbox) != 4 or min(bbox[2:]) < 0 or max(map(abs, bbox)) > MAX_ABSOLUTE_VALUE:
        raise CollectionError(
            f"{location}: 'bbox' is {bbox[:8]}, not a left, top, width and height. Correct it."
        )
    left, top, width, height = bbox
    return np.array([left, top, left + width, top + height]) if width and height else None


def _find_upright_transform(
    annotations: list[RawAnnotation], declared_size: _Size, location: str
) -> AffineTransform:
    """Map one photo's annotations from `declared_size` to the upright photo.

    The photo may have been resized since, or annotated without its EXIF orientation.
    """
    path = annotations[0].photo.path
    if (photo := try_read_geometry(path)) is None:
        return AffineTransform()
    size, transposed_size = photo.size, declared_size[::-1]
    if _has_same_aspect_ratio(declared_size, size):
        return AffineTransform(np.diag(np.divide(size, declared_size)))
    # Some tools show the photo upright, but record its stored size. Others swap the two by mistake.
    if (
        transposed_size == size
        and _are_all_inside(annotations, size)
        and not _are_all_inside(annotations, declared_size)
    ):
        return AffineTransform()
    is_transposed = _has_same_aspect_ratio(transposed_size, size)
    if is_transposed and photo.is_transposed:
        return AffineTransform.from_orientation(photo, np.divide(size, transposed_size))
    raise CollectionError(
        f"{location}: it was annotated at {declared_size[0]:g} x {declared_size[1]:g} pixels, but "
        f"{path} is {size[0]} x {size[1]}, as if "
        f"{'rotated' if is_transposed else 'cropped or stretched'} since. "
        "Use the original photo, or correct 'width' and 'height'."
    )


def _has_same_aspect_ratio(declared_size: _Size, size: tuple[int, int]) -> bool:
    smaller, larger = sorted([declared_size, size], key=max)
    scaled = np.multiply(larger, max(smaller) / max(larger))
    return min(declared_size) >= 1 and bool(np.abs(scaled - smaller).max() <= RESIZE_TOLERANCE_PX)


def _are_all_inside(annotations: list[RawAnnotation], size: _Size) -> bool:
    points = [raw.keypoints[:, :2] for raw in annotations]
    points += [get_box_center(raw.box)[None] for raw in annotations if raw.box is not None]
    bounds = get_image_box((round(size[0]), round(size[1])))
    return bool(are_inside(np.concatenate(points), bounds).all())
