"""Turns a collection's entries into training instances with content-based ids.

Unreadable photos, exact duplicates and the photos that the user removed are excluded.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fieldmark.backbones.base import Backbone
from fieldmark.backbones.crops import View, make_whole_view, make_window_view
from fieldmark.backbones.feature_cache import CachedPhoto
from fieldmark.config import Preset
from fieldmark.datasets.records import Entry, group_by_photo
from fieldmark.errors import PhotoError
from fieldmark.media.image import Photo, compute_photo_id, read_photo_bytes
from fieldmark.storage.manifest import derive_id
from fieldmark.storage.removals import Removal, RemovalIndex
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import Box, compute_area, get_box_size
from fieldmark.utils.cache import load_or_compute
from fieldmark.utils.progress import log, track_progress


@dataclass(frozen=True)
class TrainingInstance:
    """A subject in a readable training photo.

    A photo's largest subject has the photo's name and id. The others' names are numbered.
    """

    entry: Entry
    id: str
    photo_id: str
    size: tuple[int, int]  # the photo's width and height
    other_boxes: tuple[Box, ...] = ()  # the photo's other subjects and crowds
    candidate_index: int = 0  # of the detected subject that its label refers to, without a box

    @property
    def box(self) -> Box | None:
        """The annotated box, clipped to the photo."""
        return self.entry.annotation.clip_box(self.size) if self.entry.annotation else None

    def open_photo(self, backbone: Backbone) -> CachedPhoto:
        """Return the photo, whose views are encoded through the feature cache."""
        return CachedPhoto(backbone, self.entry.path, self.photo_id)

    def get_scene_view(self, preset: Preset) -> View:
        """Return the whole photo or, if that has other subjects, a window around this one."""
        if self.other_boxes and (box := self.box) is not None:
            return make_window_view(box, self.other_boxes, self.size, preset)
        return make_whole_view(self.size, preset)

    def drop_keypoints(self) -> TrainingInstance:
        """Return a copy without visible keypoints, for a guide whose skeleton may differ."""
        annotation = self.entry.annotation
        box_only = annotation and replace(annotation, visible=np.zeros_like(annotation.visible))
        return replace(self, entry=replace(self.entry, annotation=box_only))


def ingest_entries(
    entries: Sequence[Entry], backbone: Backbone
) -> tuple[list[TrainingInstance], list[str]]:
    """Return the instances of the distinct readable photos, and the unreadable photos' names."""
    photos, unreadable = group_by_photo(entries), []
    files_by_photo_id: dict[str, list[list[TrainingInstance]]] = defaultdict(list)
    results = backbone.map(_ingest_photo, photos)
    tracked_results = track_progress(results, "Reading", len(photos))
    for (entry, *_), result in zip(photos, tracked_results, strict=True):
        if isinstance(result, str):
            log.warning("Left out %s: %s.", entry.name, result)
            unreadable.append(entry.name)
        else:
            files_by_photo_id[result[0].photo_id].append(result)
    instances, duplicate_count = [], 0
    for files in files_by_photo_id.values():  # files with identical content
        if len({frozenset(instance.entry.label for instance in file) for file in files}) > 1:
            names = " and ".join(file[0].entry.name for file in files)
            log.warning(
                "Left out %s: one photo in different classes. Delete the wrong copy.", names
            )
        else:
            instances += files[0]
            duplicate_count += len(files) - 1
    if duplicate_count:
        log.info("Exact copies of other photos, left out: %d.", duplicate_count)
    return instances, unreadable


def index_labels(instances: Sequence[TrainingInstance]) -> Array:
    """Return each instance's index into the sorted labels of `instances`."""
    return np.unique([instance.entry.label for instance in instances], return_inverse=True)[1]


def exclude_removed(
    instances: Sequence[TrainingInstance], removals: Sequence[Removal]
) -> list[TrainingInstance]:
    """Return the instances that no removal covers, and log the others."""
    index = RemovalIndex(removals)
    included: list[TrainingInstance] = []
    excluded: list[TrainingInstance] = []
    for instance in instances:
        (excluded if _find_removals(index, instance) else included).append(instance)
    if excluded:
        log.warning(
            "Left out %d that were removed from the guide, such as %s. "
            "Pass `restore_removed` to include them.",
            *(len(excluded), excluded[0].entry.name),
        )
    return included


def drop_restored(
    removals: Sequence[Removal], restored: Sequence[TrainingInstance]
) -> list[Removal]:
    """Return the removals that cover none of the `restored` instances."""
    index = RemovalIndex(removals)
    revoked = {removal for instance in restored for removal in _find_removals(index, instance)}
    return [removal for removal in removals if removal not in revoked]


def _find_removals(index: RemovalIndex, instance: TrainingInstance) -> set[Removal]:
    return index.find_matches(instance.photo_id, instance.entry.name, instance.size, instance.box)


def _ingest_photo(entries: list[Entry]) -> list[TrainingInstance] | str:
    """Return the instances of one photo's `entries`, or the reason why the photo is unusable."""
    try:
        content = read_photo_bytes(entries[0].path)
        photo_id = compute_photo_id(content)
        entry = load_or_compute("sizes", photo_id, lambda: {"size": np.array(Photo(content).size)})
    except PhotoError as error:
        return str(error)
    width, height = entry["size"].tolist()
    instances = _create_instances(entries, photo_id, (width, height))
    return instances or f"every annotation lies outside its {width} by {height} pixels"


def _create_instances(
    entries: list[Entry], photo_id: str, size: tuple[int, int]
) -> list[TrainingInstance]:
    """Return one photo's instances, largest first. A photo without annotations has one."""
    annotated = [(entry.annotation.clip_box(size), entry) for entry in entries if entry.annotation]
    if not annotated:
        return [TrainingInstance(entry, photo_id, photo_id, size) for entry in entries[:1]]
    annotated = [(box, entry) for box, entry in annotated if get_box_size(box).min() >= 1]
    annotated.sort(key=lambda pair: -compute_area(pair[0]))
    return [
        TrainingInstance(
            replace(entry, name=f"{entry.name}#{rank + 1}") if rank else entry,
            derive_id(f"{photo_id} {rank}") if rank else photo_id,
            photo_id,
            size,
            (*(box for box, other in annotated if other is not entry), *entry.crowd_boxes),
        )
        for rank, (_, entry) in enumerate(annotated)
    ]
