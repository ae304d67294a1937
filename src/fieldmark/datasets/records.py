"""Format-independent records of a collection: entries, annotations and splits."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from fieldmark.datasets.skeleton import Skeleton
from fieldmark.errors import CollectionError
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import (
    Box,
    Points,
    clip_box,
    get_bounding_box,
    get_box_center,
    get_box_size,
    get_image_box,
    make_box,
)
from fieldmark.utils.progress import log

Split = Literal["training", "validation", "test"]

SPLIT_ALIASES: dict[str, Split] = {
    "train": "training",
    "training": "training",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
# A box derived from keypoints extends past them by this fraction of their longer span.
KEYPOINT_BOX_MARGIN = 0.1

_SPLIT_ALIAS_PATTERN = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_ALIASES)})(?![a-z])")


@dataclass(frozen=True)
class Annotation:
    """The ground-truth box and keypoints of a subject, in pixels of the upright photo.

    A keypoint is visible, hidden or not labelled. One without coordinates is at (0, 0).
    """

    box: Box
    points: Points  # (keypoint_count, 2)
    visible: Array  # (keypoint_count,)
    labelled: Array  # (keypoint_count,): known to be visible, or known to be hidden
    has_box: bool = True  # False if the box was derived from the keypoints
    area: float | None = None  # of the segmentation mask, if recorded
    clicks: Array | None = None  # (click_count, 3): keypoint index, x and y of single annotators

    @classmethod
    def from_keypoints(cls, points: Points, visible: Array, labelled: Array) -> Annotation:
        """Derive the box from the keypoints, of which at least one must have coordinates."""
        annotation = cls(np.zeros(4), points, visible, labelled, has_box=False)
        bounds = get_bounding_box(points[annotation.has_coordinates])
        size = get_box_size(bounds) + 2 * KEYPOINT_BOX_MARGIN * get_box_size(bounds).max()
        return replace(annotation, box=make_box(get_box_center(bounds), np.maximum(size, 1.0)))

    @property
    def has_coordinates(self) -> Array:
        """Mask of shape (keypoint_count,). A hidden keypoint may have coordinates too."""
        return self.visible | (self.labelled & self.points.any(axis=1))

    def clip_box(self, size: tuple[int, int]) -> Box:
        """Return the box clipped to a photo of `size`, which an annotated box can exceed."""
        return clip_box(self.box, get_image_box(size))


@dataclass(frozen=True)
class Entry:
    """One subject. A photo with several subjects has an entry for each."""

    path: Path
    name: str  # the path relative to the collection's photo directory
    label: str
    split: Split | None = None
    annotation: Annotation | None = None
    crowd_boxes: tuple[Box, ...] = ()  # areas whose subjects are not annotated individually


@dataclass(frozen=True)
class MissingPhoto:
    """A photo that an annotation file lists, and that cannot be found."""

    path: str  # as written in the file
    location: str  # the file, and the line or id


@dataclass(frozen=True)
class Collection:
    """A labelled dataset."""

    root: Path  # the directory or file that was read
    entries: list[Entry]
    skeleton: Skeleton | None = None
    missing_photos: tuple[MissingPhoto, ...] = ()  # these have no entries

    def select_training_split(self) -> Collection:
        """Return the training photos, or every photo if there is no split."""
        return self._select_split("training")

    def select_test_split(self) -> Collection:
        """Return the test photos, else the validation photos, or all if there is no split."""
        return self._select_split("test", "validation")

    def exclude_directory(self, directory: Path) -> Collection:
        """Drop the entries below `directory`, if it is a subdirectory of `root`."""
        real_directory, real_root = directory.resolve(), self.root.resolve()
        if real_directory == real_root or not real_directory.is_relative_to(real_root):
            return self
        excluded = self.root / real_directory.relative_to(real_root)
        entries = [entry for entry in self.entries if not entry.path.is_relative_to(excluded)]
        return replace(self, entries=entries)

    def _select_split(self, *splits: Split) -> Collection:
        """Return the first of `splits` that has photos."""
        total_count = len(group_by_photo(self.entries))
        if all(entry.split is None for entry in self.entries):
            log.info("Using all %d photos of %s, which has no split.", total_count, self.root)
            return self
        for split in splits:
            if entries := [entry for entry in self.entries if entry.split == split]:
                counts = len(group_by_photo(entries)), total_count
                log.info("Using the %s part of %s: %d of %d photos.", split, self.root, *counts)
                return replace(self, entries=entries)
        raise CollectionError(
            f"{self.root} has a split, but no photos in its {splits[0]} part. "
            "Add some, or give a directory with one subdirectory per class."
        )


def group_by_photo(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Return the entries of each photo, in order of first appearance."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.path].append(entry)
    return list(groups.values())


def find_split_in_name(name: str) -> Split | None:
    """Return the last split that `name` mentions, as in `person_keypoints_val2017`."""
    aliases = _SPLIT_ALIAS_PATTERN.findall(name.lower())
    return SPLIT_ALIASES[aliases[-1]] if aliases else None


def get_split_aliases(split: Split | None) -> list[str]:
    """Return the names that files and directories use for `split`."""
    return [alias for alias, target in SPLIT_ALIASES.items() if target == split]
