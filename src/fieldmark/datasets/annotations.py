"""Raw annotations as the format readers parse them, and their conversion to a `Collection`.

A keypoint array has shape (keypoint_count, 3): x, y and COCO's visibility flag.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from fieldmark.datasets.labels import choose_spellings
from fieldmark.datasets.locator import LocatedPhoto
from fieldmark.datasets.records import Annotation, Collection, Entry, Split
from fieldmark.datasets.skeleton import infer_skeleton
from fieldmark.errors import CollectionError, PhotoError
from fieldmark.media.image import PhotoGeometry, read_geometry
from fieldmark.media.sources import format_path
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import (
    Box,
    Points,
    are_inside,
    get_bounding_box,
    get_box_center,
    get_box_size,
    get_image_box,
    make_box,
)
from fieldmark.utils.progress import log
from fieldmark.utils.text import MAX_ABSOLUTE_VALUE

UNLABELLED, HIDDEN, VISIBLE = 0, 1, 2  # COCO's visibility flags
MAX_KEYPOINTS = 500
MAX_KEYPOINT_NAME_LENGTH = 200
# A box derived from keypoints and below this fraction of the median size covers its subject partly.
MIN_DERIVED_BOX_FRACTION = 0.5
DEFAULT_BOX_SIZE_PX = 64  # if every subject has a single keypoint

_SPLIT_PRIORITY: list[Split | None] = ["training", "validation", "test", None]


@dataclass(frozen=True)
class RawAnnotation:
    """One subject as an annotation file lists it, in pixels of the upright photo."""

    photo: LocatedPhoto
    label: str
    split: Split | None = None
    box: Box | None = None
    keypoint_names: tuple[str, ...] = ()
    keypoints: Array = field(default_factory=lambda: np.zeros((0, 3)))
    area: float | None = None
    crowd_boxes: tuple[Box, ...] = ()

    @property
    def is_localized(self) -> bool:
        """Whether the subject has a box, or a keypoint with coordinates."""
        return self.box is not None or has_any_coordinates(self.keypoints)


@dataclass(frozen=True)
class AffineTransform:
    """Maps the row vector `xy` to `xy @ matrix + translation`. The default is the identity."""

    matrix: Array = field(default_factory=lambda: np.eye(2))
    translation: Array = field(default_factory=lambda: np.zeros(2))

    @classmethod
    def from_orientation(cls, photo: PhotoGeometry, scale: Array | float = 1.0) -> AffineTransform:
        """Map stored pixels to the upright photo, with `scale` along the upright axes."""
        matrix = np.diag(np.where(photo.flips, -1.0, 1.0) * scale)
        translation = np.where(photo.flips, photo.size, 0)
        return cls(matrix[::-1] if photo.is_transposed else matrix, translation)

    def transform_points(self, points: Points) -> Points:
        """Transform points of shape (point_count, 2)."""
        return points @ self.matrix + self.translation

    def transform_box(self, box: Box) -> Box:
        """Transform the two corners of `box`."""
        return get_bounding_box(self.transform_points(box.reshape(2, 2)))

    def transform_annotation(self, annotation: RawAnnotation) -> RawAnnotation:
        """Transform the box, the area and the keypoints that have coordinates."""
        keypoints = annotation.keypoints.copy()
        has_coordinates = keypoints[:, :2].any(axis=1)
        keypoints[has_coordinates, :2] = self.transform_points(keypoints[has_coordinates, :2])
        return replace(
            annotation,
            box=None if annotation.box is None else self.transform_box(annotation.box),
            keypoints=keypoints,
            area=annotation.area and annotation.area * abs(float(np.linalg.det(self.matrix))),
        )


def try_read_geometry(path: Path) -> PhotoGeometry | None:
    """Read a photo's header. Return None if it is unreadable, which a later stage reports."""
    try:
        return read_geometry(path)
    except PhotoError:
        return None


def has_any_coordinates(keypoints: Array) -> bool:
    """Return whether a keypoint is visible, or hidden and not at (0, 0)."""
    flags = keypoints[:, 2]
    return bool((flags == VISIBLE).any() or keypoints[flags == HIDDEN, :2].any())


def normalize_keypoints(values: Array, location: str) -> Array:
    """Round the flags, which may be a model's confidences, and zero the unlabelled keypoints."""
    if (values[:, 2] > VISIBLE).any():
        raise CollectionError(
            f"{location}: a keypoint has the visibility {values[:, 2].max():g}. "
            "Use 2 for visible, 1 for hidden and 0 for not labelled."
        )
    keypoints = np.column_stack([values[:, :2], np.rint(values[:, 2])])
    labelled = np.isfinite(keypoints).all(axis=1) & (keypoints[:, 2] > UNLABELLED)
    if (np.abs(keypoints[labelled]) > MAX_ABSOLUTE_VALUE).any():
        raise CollectionError(
            f"{location}: a keypoint coordinate exceeds {MAX_ABSOLUTE_VALUE:g}. Correct it."
        )
    return np.where(labelled[:, None], keypoints, 0.0)


def convert_binary_visibility(annotations: list[RawAnnotation]) -> list[RawAnnotation]:
    """Read flag 1 as visible if no flag is 2, as in the output of tools with only two states."""
    if any((raw.keypoints[:, 2] == VISIBLE).any() for raw in annotations):
        return annotations
    return [replace(raw, keypoints=raw.keypoints * [1, 1, VISIBLE]) for raw in annotations]


def validate_keypoint_names(names: Sequence[str], location: object) -> tuple[str, ...]:
    """Return `names`, after checking their count, lengths and uniqueness."""
    if len(names) > MAX_KEYPOINTS:
        raise CollectionError(
            f"{location}: expected at most {MAX_KEYPOINTS} keypoints, got {len(names)}. Keep fewer."
        )
    for name, count in Counter(names).items():
        if not 0 < len(name) <= MAX_KEYPOINT_NAME_LENGTH or count > 1:
            raise CollectionError(
                f"{location}: the keypoint name {name[:40]!r} is empty, too long or used twice. "
                f"Give each keypoint a unique name of up to {MAX_KEYPOINT_NAME_LENGTH} characters."
            )
    return tuple(names)


def generate_keypoint_names(count: int, location: object) -> tuple[str, ...]:
    """Return "keypoint 1", "keypoint 2" and so on."""
    return validate_keypoint_names([f"keypoint {index + 1}" for index in range(count)], location)


def build_collection(
    root: Path,
    annotations: list[RawAnnotation],
    unannotated_photos: Sequence[str],
    keypoints: bool,
    keypoint_order: Iterable[str] = (),
) -> Collection:
    """Deduplicate raw annotations, and convert them to entries with one shared skeleton.

    Args:
        root: The file or directory that was read.
        annotations: The subjects, including those of missing photos.
        unannotated_photos: Descriptions of the photos without an annotation, for the log.
        keypoints: If False, boxes and keypoints are dropped.
        keypoint_order: Keypoint names that come first in the skeleton.
    """
    if not annotations:
        raise CollectionError(f"{root} has no photo with an annotation. Label some, then save it.")
    if unannotated_photos:
        message = "Skipped %d photos without an annotation, such as %s."
        log.info(message, len(unannotated_photos), unannotated_photos[0])
    groups = _group_by_photo(annotations)
    # A single split, such as a file of training photos, counts as none. Missing photos count
    # here, so that the training split is not taken for the whole when the test split is missing.
    has_split = len({group[0].split for group in groups}) > 1
    missing_photos = tuple(photo for group in groups if (photo := group[0].photo.missing))
    if not (annotations := [raw for raw in annotations if not raw.photo.missing]):
        return Collection(root, [], missing_photos=missing_photos)
    spellings = choose_spellings(raw.label for raw in annotations)
    groups = [group for group in groups if not group[0].photo.missing]
    subjects = _select_subjects(root, groups, keypoints, spellings)
    names = _merge_keypoint_names(root, subjects, keypoint_order) if keypoints else []
    indices = {name: index for index, name in enumerate(names)}
    names_by_class: dict[str, set[str]] = defaultdict(set)
    for raw in subjects:
        names_by_class[spellings[raw.label]].update(raw.keypoint_names)
    directories = {raw.photo.base_directory for raw in annotations}
    common_directory = os.path.commonpath([*map(os.path.abspath, directories)])
    entries = [
        Entry(
            raw.photo.path,
            format_path(Path(os.path.relpath(raw.photo.path, common_directory)).as_posix()),
            raw.label,
            raw.split if has_split else None,
            _convert_annotation(raw, indices, names_by_class[spellings[raw.label]])
            if keypoints and raw.is_localized
            else None,
            raw.crowd_boxes if keypoints else (),
        )
        for raw in subjects
    ]
    skeleton = infer_skeleton(names) if names else None
    return Collection(root, _enlarge_partial_boxes(entries), skeleton, missing_photos)


def hide_outside_keypoints(entries: Iterable[Entry]) -> list[Entry]:
    """Mark each visible keypoint outside its photo as hidden. It keeps its coordinates."""
    get_geometry = cache(try_read_geometry)
    checked_entries, photo_names = [], []
    for entry in entries:
        annotation = entry.annotation
        if annotation and annotation.visible.any() and (photo := get_geometry(entry.path)):
            is_inside = are_inside(annotation.points, get_image_box(photo.size))
            photo_names += [entry.name] * int((annotation.visible & ~is_inside).sum())
            annotation = replace(annotation, visible=annotation.visible & is_inside)
        checked_entries.append(replace(entry, annotation=annotation))
    if photo_names:
        message = "%d keypoints outside their photo count as hidden, as in %s."
        log.info(message, len(photo_names), photo_names[0])
    return checked_entries


def _group_by_photo(annotations: list[RawAnnotation]) -> list[list[RawAnnotation]]:
    """A photo in two splits stays in the earlier one, so that training does not leak into tests."""
    groups: dict[Path, list[RawAnnotation]] = defaultdict(list)
    for raw in annotations:
        groups[raw.photo.path].append(raw)
    shared = [path for path, group in groups.items() if len({raw.split for raw in group}) > 1]
    for path in shared:
        split = min((raw.split for raw in groups[path]), key=_SPLIT_PRIORITY.index)
        groups[path] = [raw for raw in groups[path] if raw.split == split]
    if shared:
        message = "%d photos, such as %s, are in two splits. Each counts in the first only."
        log.warning(message, len(shared), shared[0])
    return list(groups.values())


def _select_subjects(
    root: Path, groups: list[list[RawAnnotation]], keypoints: bool, spellings: dict[str, str]
) -> list[RawAnnotation]:
    """Drop duplicates. Unlocalized subjects are indistinguishable, so their photo needs one class.

    `spellings` maps each label to the canonical spelling of its class.
    """

    def get_key(raw: RawAnnotation) -> object:
        box = None if raw.box is None else raw.box.tobytes()
        return spellings[raw.label], box, raw.keypoint_names, raw.keypoints.tobytes()

    subjects: list[RawAnnotation] = []
    ambiguous = []
    for group in groups:
        if localized := [raw for raw in group if keypoints and raw.is_localized]:
            subjects += {get_key(raw): raw for raw in localized}.values()
        elif len({spellings[raw.label] for raw in group}) == 1:
            subjects.append(group[0])
        else:
            ambiguous.append(group[0].photo.path)
    if not subjects:
        raise CollectionError(
            f"Every photo of {root} has several labels. Use boxes or keypoints to distinguish "
            "its subjects, or give each photo one label."
        )
    if ambiguous:
        message = "Skipped %d photos with several labels, such as %s."
        log.warning(message, len(ambiguous), ambiguous[0])
    return subjects


def _merge_keypoint_names(
    root: Path, annotations: list[RawAnnotation], order: Iterable[str]
) -> list[str]:
    """Return the union of the keypoint names, or no names if no keypoint is labelled."""
    if not any(raw.keypoints[:, 2].any() for raw in annotations):
        return []
    name_lists = dict.fromkeys(raw.keypoint_names for raw in annotations)
    names = dict.fromkeys(name for name_list in name_lists for name in name_list)
    ordered = dict.fromkeys(name for name in order if name in names) | names
    return list(validate_keypoint_names(list(ordered), root))


def _convert_annotation(
    raw: RawAnnotation, indices: dict[str, int], class_keypoints: set[str]
) -> Annotation:
    """Reindex the keypoints by `indices`. Those outside `class_keypoints` count as hidden."""
    rows = np.zeros((len(indices), 3))
    if indices:
        is_foreign = [bool(class_keypoints) and name not in class_keypoints for name in indices]
        rows[:, 2] = np.where(is_foreign, HIDDEN, UNLABELLED)
        rows[[indices[name] for name in raw.keypoint_names]] = raw.keypoints
    arrays = rows[:, :2].copy(), rows[:, 2] == VISIBLE, rows[:, 2] != UNLABELLED
    if raw.box is None:
        return replace(Annotation.from_keypoints(*arrays), area=raw.area)
    return Annotation(raw.box, *arrays, area=raw.area)


def _enlarge_partial_boxes(entries: list[Entry]) -> list[Entry]:
    """Give the median box size to subjects without a box and with few of their keypoints."""
    annotations = [entry.annotation for entry in entries if entry.annotation]
    if all(annotation.has_box for annotation in annotations):
        return entries
    sizes = [
        get_box_size(annotation.box).max()
        for annotation in annotations
        if annotation.has_box or annotation.has_coordinates.sum() > 1
    ]
    median_size = float(np.median(sizes)) if sizes else DEFAULT_BOX_SIZE_PX

    def enlarge_box(annotation: Annotation) -> Annotation:
        is_partial = annotation.has_coordinates.sum() < max(len(annotation.points), 2)
        is_small = get_box_size(annotation.box).max() < MIN_DERIVED_BOX_FRACTION * median_size
        if annotation.has_box or not (is_partial and is_small):
            return annotation
        box = make_box(get_box_center(annotation.box), median_size)
        return replace(annotation, box=box, has_box=True)

    return [
        replace(entry, annotation=entry.annotation and enlarge_box(entry.annotation))
        for entry in entries
    ]
