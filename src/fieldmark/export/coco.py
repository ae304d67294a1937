"""COCO keypoint results (cocodataset.org, "Results Format"), and their image and category ids.

The ids come from a given annotation file, from one near the photos, or from file names and order.
Image ids are assigned one photo at a time. If the photos are given in advance, an id taken from a
file name or an annotation file does not depend on their order.
"""

import json
import os
import re
import sqlite3
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from itertools import count, takewhile
from pathlib import Path, PureWindowsPath
from statistics import fmean
from typing import TextIO
from unicodedata import normalize

from pydantic import AliasChoices, BaseModel, Field

from fieldmark.errors import CollectionError, FieldmarkError, OutputError
from fieldmark.guide.info import Info
from fieldmark.results import Keypoint, Result, Subject
from fieldmark.utils.progress import log
from fieldmark.utils.text import read_json, validate_record

Id = int | str  # the format specifies integers, but some tools write strings, as pycocotools allows
PathParts = tuple[str, ...]
PhotoLister = Callable[[], Iterable[str]]  # is called once per pass, so no list is kept in memory

UNLABELLED, HIDDEN, VISIBLE = 0, 1, 2  # the format's keypoint visibility flags
MAX_PARENT_LEVELS = 2  # photos may be beside the annotation file, in `images` or in `images/val`
MAX_CANDIDATE_FILES = 12  # a directory may contain one JSON file per photo
# As in 000000000139.jpg and COCO_val2014_000000000139.jpg.
_NUMERIC_STEM = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{1,18})", re.ASCII)


class _ImageRecord(BaseModel):
    id: Id
    file_name: str = Field(validation_alias=AliasChoices("file_name", "filename", "path"))


class _CategoryRecord(BaseModel):
    id: Id
    name: str = Field(coerce_numbers_to_str=True)
    keypoints: list[str | int] | None = None


class _AnnotationFile(BaseModel):
    images: list[_ImageRecord] = Field(min_length=1)
    categories: list[_CategoryRecord] = Field(min_length=1)


@dataclass(frozen=True)
class Category:
    """A COCO category, with the guide's name for each of its keypoints, or None if it has none."""

    id: Id
    keypoints: list[str | None]


class GeneratedImageIds:
    """A photo with a numeric file name has that id. Others get the unused ids, from 1."""

    def __init__(self, photos: Iterable[str] = ()) -> None:
        # An unnamed database spills to disk, so memory does not grow with the photo count.
        self._ids = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._ids.close)
        self._ids.execute("CREATE TABLE ids (id INTEGER PRIMARY KEY, photo TEXT UNIQUE)")
        self._counter = count(1)
        for photo in photos:
            if (image_id := _parse_image_id(photo)) is not None:
                self._reserve_id(image_id, photo)

    def get_id(self, photo: str | None) -> Id | None:
        """Return the photo's id, which the first call assigns."""
        if row := self._ids.execute("SELECT id FROM ids WHERE photo = ?", [photo]).fetchone():
            return row[0]
        image_id = _parse_image_id(photo or "")
        while image_id is None or not self._reserve_id(image_id, photo):
            image_id = next(self._counter)
        return image_id

    def _reserve_id(self, image_id: int, photo: str | None) -> bool:
        query = "INSERT OR IGNORE INTO ids VALUES (?, ?)"
        return self._ids.execute(query, [image_id, photo or None]).rowcount == 1


class AnnotatedImageIds:
    """A photo has the id of the longest `file_name` that is a suffix of its path.

    Leading directories that all file names share may differ, because a dataset may have moved.
    """

    def __init__(self, images: list[_ImageRecord], photos: Iterable[str] = ()) -> None:
        names = [_split_path(image.file_name) for image in images]
        levels = zip(*(name[:-1] for name in names), strict=False)
        prefix_length = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
        self._ids = {
            name[start:]: image.id
            for start in range(prefix_length, -1, -1)
            for name, image in zip(names, images, strict=True)
        }
        self._owners: dict[Id, tuple[int, str]] = {}  # the suffix length and the photo of each id
        listed_photos = filter(self._match_suffix, photos)
        for photo in sorted(listed_photos, key=lambda photo: -len(self._match_suffix(photo))):
            self.get_id(photo)

    def get_id(self, photo: str | None) -> Id | None:
        """Return the photo's id, or None if the annotation file does not list it."""
        if photo is None:
            raise OutputError("A result has no file name to find its image id by. Identify paths.")
        if not (suffix := self._match_suffix(photo)):
            return None
        image_id, path = self._ids[suffix], os.path.abspath(photo)
        owner_suffix_length, owner = self._owners.setdefault(image_id, (len(suffix), path))
        if owner != path and len(suffix) >= owner_suffix_length:
            raise OutputError(
                f"Both {owner} and {path} match the annotations' {'/'.join(suffix)}. "
                "Give only the directory that they describe."
            )
        return image_id if owner == path else None

    def _match_suffix(self, photo: str) -> PathParts:
        parts = _split_path(os.path.abspath(photo))
        suffixes = (parts[start:] for start in range(len(parts)))
        return next((suffix for suffix in suffixes if suffix in self._ids), ())


@dataclass
class CocoIds:
    """Image and category ids. Results without one are omitted, since pycocotools rejects them."""

    images: GeneratedImageIds | AnnotatedImageIds
    categories: dict[str, Category]
    source: Path | None = None  # the annotation file
    _unlisted_count: int = 0
    _first_unlisted: str | None = None
    _unmatched_labels: Counter[str] = field(default_factory=Counter)

    def get_image_id(self, photo: str | None) -> Id | None:
        """Return the photo's id, or None and count it as omitted."""
        if (image_id := self.images.get_id(photo)) is None:
            self._unlisted_count += 1
            self._first_unlisted = self._first_unlisted or photo
        return image_id

    def get_category(self, label: str) -> Category | None:
        """Return the label's category, or None and count it as omitted."""
        if label not in self.categories:
            self._unmatched_labels[label] += 1
        return self.categories.get(label)

    def check_output_path(self, output: Path) -> None:
        """Raise `OutputError` if writing `output` would replace the annotation file."""
        if self.source and os.path.exists(output) and self.source.samefile(output):
            raise OutputError(f"{output} contains the annotations. Choose another name.")

    def log_omissions(self) -> None:
        """Warn of the omitted photos and subjects, and of keypoints that the guide lacks."""
        if self._unlisted_count:
            message = "Omitted the photos that %s does not list: %d, such as %s."
            log.warning(message, self.source, self._unlisted_count, self._first_unlisted)
        if labels := self._unmatched_labels:
            message = "Omitted the subjects whose label is no category of %s: %d, such as %s."
            log.warning(message, self.source, labels.total(), labels.most_common(1)[0][0])
        categories = self.categories.values()
        if missing_count := max(category.keypoints.count(None) for category in categories):
            message = "The guide lacks %d of the keypoints in %s. They are written as 0, 0, 0."
            log.warning(message, missing_count, self.source)


def write_coco(results: Iterable[Result], file: TextIO, ids: CocoIds) -> None:
    """Write one JSON array, with one line per subject."""
    has_records = False
    try:
        for record in _iter_records(results, ids):
            file.write((",\n" if has_records else "[\n") + json.dumps(record))
            has_records = True
            file.flush()
    finally:
        if has_records:  # the output of an interrupted run is valid JSON too
            file.write("\n]\n")
    if not has_records:
        file.write("[]\n")
    ids.log_omissions()


def get_detector_score(subject: Subject) -> float:
    """Return `subject.score`, or 1 if no detector placed the box."""
    return 1.0 if subject.score is None else subject.score


def compute_detection_score(subject: Subject) -> float:
    """Return the product of the detector score, top-1 probability and mean keypoint confidence."""
    confidences = [keypoint.confidence for keypoint in subject.keypoints.values()]
    probability = subject.candidates[0].probability
    return get_detector_score(subject) * probability * fmean(confidences or [1.0])


def resolve_ids(info: Info, annotations: Path | None, list_photos: PhotoLister) -> CocoIds:
    """Return the ids in `annotations`, else in a nearby file with the photos, else new ones.

    `list_photos` returns those that will be written, or none if they are not known yet.
    """
    if annotations:
        return _read_ids(info, annotations, list_photos)
    partial_match = None
    for path in _find_annotation_files(list_photos()):
        try:
            ids = _read_ids(info, path, list_photos)
        except FieldmarkError:
            continue
        if all(ids.images.get_id(photo) is not None for photo in list_photos()):
            log.info("Taking the ids from %s, which lists these photos.", path)
            return ids
        partial_match = partial_match or path
    if partial_match:
        message = "%s lists only some of these photos. Pass it as `ids` to score those."
        log.warning(message, partial_match)
    log.info("Numbering the photos and labels. To match an annotation file, pass it as `ids`.")
    categories = {
        label: Category(category_id, list(info.keypoints))
        for category_id, label in enumerate(info.classes, 1)
    }
    return CocoIds(GeneratedImageIds(list_photos()), categories)


def match_name(name: str, names: Iterable[str]) -> str | None:
    """Return `name` if it is in `names`, else the only one equal up to case and separators."""
    matches = [other for other in names if _normalize_name(other) == _normalize_name(name)]
    return name if name in matches else matches[0] if len(matches) == 1 else None


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def _find_annotation_files(photos: Iterable[str]) -> list[Path]:
    """Return the JSON files where a dataset would store these photos' annotations, best first."""
    parents = (os.path.dirname(os.path.abspath(photo)) for photo in photos)
    try:
        root = Path(reduce(lambda common, parent: os.path.commonpath([common, parent]), parents))
    except TypeError, ValueError:  # no photos, or several drives
        return []
    directories = [root, *root.parents[:MAX_PARENT_LEVELS]]
    splits = [directory.name.casefold() for directory in directories[:MAX_PARENT_LEVELS]]

    def get_priority(path: Path) -> tuple[bool, ...]:
        name = path.stem.casefold()
        split_matches = [match for split in splits for match in (split == name, split in name)]
        return path.parent == root, *split_matches, "keypoint" in name

    paths = [
        path
        for directory in directories
        for location in (directory / "annotations", directory)
        for path in sorted(location.glob("*.json", case_sensitive=False))
        if os.path.isfile(path) and not path.name.startswith(".")
    ]
    return sorted(paths, key=get_priority, reverse=True)[:MAX_CANDIDATE_FILES]


def _read_ids(info: Info, path: Path, list_photos: PhotoLister) -> CocoIds:
    content = validate_record(_AnnotationFile, read_json(path, ["segmentation"]), path)
    images = AnnotatedImageIds(content.images, list_photos())
    first_photo = next(iter(list_photos()), None)
    if first_photo and all(images.get_id(photo) is None for photo in list_photos()):
        raise CollectionError(
            f"{path} lists none of these photos: it has {content.images[0].file_name!r}, "
            f"but not {first_photo}. Give the annotations of these photos."
        )
    return CocoIds(images, _match_categories(info, content.categories, path), path)


def _match_categories(
    info: Info, records: list[_CategoryRecord], path: Path
) -> dict[str, Category]:
    """Match labels by name. A single category that matches none, such as "bird", gets them all."""
    # Some tools add a parent category of the same name, without keypoints.
    records = [record for record in records if record.keypoints] or records
    records_by_name = {record.name: record for record in records}
    names = {label: match_name(label, records_by_name) for label in info.classes}
    matches = {label: records_by_name[name] for label, name in names.items() if name is not None}
    if not matches and len(records) == 1:
        matches = dict.fromkeys(info.classes, records[0])
    if not matches:
        raise CollectionError(
            f"{path} has no category with a label of the guide: it has {records[0].name!r}, and "
            f"the guide {next(iter(info.classes))!r}. Give a file with the same names."
        )
    categories = {
        label: Category(
            record.id,
            [match_name(str(name), info.keypoints) for name in record.keypoints or info.keypoints],
        )
        for label, record in matches.items()
    }
    if not any(any(category.keypoints) for category in categories.values()):
        raise CollectionError(
            f"{path} has none of the guide's keypoints, such as {info.keypoints[0]!r}. "
            "Give a file with the same names."
        )
    return categories


def _parse_image_id(photo: str) -> int | None:
    match = _NUMERIC_STEM.fullmatch(Path(photo).stem)
    return int(match[1]) if match else None


def _split_path(path: str) -> PathParts:
    """Split at either separator, in NFC because macOS decomposes accents."""
    return PureWindowsPath(normalize("NFC", path)).parts


def _iter_records(results: Iterable[Result], ids: CocoIds) -> Iterator[dict[str, object]]:
    for result in results:
        if (image_id := ids.get_image_id(result.photo)) is None:
            continue
        for subject in result.subjects:
            if not (category := ids.get_category(label := subject.candidates[0].label)):
                continue
            left, top, right, bottom = subject.box
            keypoints = [subject.keypoints[name] if name else None for name in category.keypoints]
            yield {
                "image_id": image_id,
                "category_id": category.id,
                "keypoints": [value for point in keypoints for value in _encode_keypoint(point)],
                "bbox": [left, top, right - left, bottom - top],
                "score": compute_detection_score(subject),
                "label": label if subject.known else None,
                **subject.model_dump(include={"off_list", "without_checklist"}),
                "file_name": result.photo,
            }


def _encode_keypoint(keypoint: Keypoint | None) -> tuple[float, float, int]:
    if keypoint is None:
        return 0, 0, UNLABELLED
    return keypoint.x, keypoint.y, VISIBLE if keypoint.visible else HIDDEN
