"""Carries region ids, region names and audit decisions from a guide into its rebuild."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from fieldmark.datasets.records import Entry
from fieldmark.datasets.skeleton import DISCOVERED_REGION_PATTERN
from fieldmark.errors import FieldmarkError, GuideError
from fieldmark.inference.pipeline import Pipeline
from fieldmark.storage.gallery import Gallery
from fieldmark.storage.guide_files import JUDGMENTS_FILE, read_manifest
from fieldmark.storage.judgments import JudgmentStore, preserve_judged_features
from fieldmark.storage.manifest import CASCADE_PREFIX, GuidePhoto, GuideRegion
from fieldmark.utils.boxes import compute_iou
from fieldmark.utils.cache import Arrays
from fieldmark.utils.progress import log


@dataclass(frozen=True)
class RegionMatchingConfig:
    """How the discovered regions of two builds are matched."""

    # From which two detectors count as finding the same region. On drawn birds, a region of two
    # patches can overlap itself by as little as 0.4 after a rebuild, and a neighbor by up to 0.27.
    min_mean_iou: float = 0.35
    max_sample_size: int = 500  # subjects over which the IoU is averaged


REGION_MATCHING = RegionMatchingConfig()


def warn_about_lost_edits(directory: Path, entries: Sequence[Entry]) -> None:
    """Warn if the guide in `directory` has photos or labels that `entries` lack."""
    with suppress(FieldmarkError):
        gallery = Gallery(directory, read_manifest(directory))
        labelled_names = {(entry.name, entry.label) for entry in entries}
        indices = (index for index, photo in enumerate(gallery.photos) if not photo.same_photo_as)
        tiles = (gallery.get_tile(index, "subject") for index in indices)
        if lost := [tile for tile in tiles if (tile.photo, tile.label) not in labelled_names]:
            log.warning(
                "The guide has %d photos that this collection lacks or labels differently, such as "
                "%s in %r. The new guide will follow the collection. To keep them, stop now.",
                *(len(lost), lost[0].photo, lost[0].label),
            )


def has_fitted_similarity(directory: Path) -> bool:
    """Return whether `directory` holds a guide with fitted similarity models."""
    with suppress(GuideError):
        return bool(read_manifest(directory).similarity)
    return False


def inherit_from_previous(
    directory: Path, pipeline: Pipeline, photos: Sequence[GuidePhoto], features: Arrays
) -> tuple[Pipeline, list[GuidePhoto], Arrays]:
    """Update a build's results from the guide in `directory`, which the build will replace.

    Returns:
        `pipeline`, `photos` and `features` with the previous ids of matching regions, to which
        judgments refer, and with the previous region names and audit decisions.
    """
    old_regions: Sequence[GuideRegion] = ()
    matches: dict[str, GuideRegion] = {}
    removed_ids: set[str] = set()
    with suppress(FieldmarkError):  # there is no guide, or it is damaged and this build repairs it
        manifest = read_manifest(directory)
        old_regions, gallery = manifest.regions, Gallery(directory, manifest)
        matches = _match_regions(pipeline.regions, photos, old_regions, gallery.photos)
        photos = [_inherit_audit_decisions(photo, gallery) for photo in photos]
        old_ids = set(gallery.index_by_id if gallery.features_by_part else ())  # reads the features
        removed_ids = old_ids - {photo.id for photo in photos}
    if removed_ids:
        # This write to the old guide must precede the commit: the similarity refit reads it, and a
        # kill just after the commit would lose the features. It has no effect if the build fails.
        preserve_judged_features(directory, manifest, gallery, removed_ids)
    used_names = {
        name for _, name in JudgmentStore(directory / JUDGMENTS_FILE).read_names("region")
    }
    used_names |= {region.name for region in old_regions}
    regions = _inherit_ids_and_names(pipeline.regions, matches, used_names)
    key_map = {built.id: final.id for built, final in zip(pipeline.regions, regions, strict=True)}
    key_map |= {CASCADE_PREFIX + built: CASCADE_PREFIX + final for built, final in key_map.items()}

    def remap_keys[Value](values: dict[str, Value]) -> dict[str, Value]:
        return {key_map.get(key, key): value for key, value in values.items()}

    return (
        replace(pipeline, regions=regions, region_detectors=remap_keys(pipeline.region_detectors)),
        [photo.model_copy(update={"regions": remap_keys(photo.regions)}) for photo in photos],
        remap_keys(features),
    )


def _inherit_audit_decisions(photo: GuidePhoto, old_gallery: Gallery) -> GuidePhoto:
    if photo.id not in old_gallery.index_by_id:
        return photo
    old = old_gallery.photos[old_gallery.index_by_id[photo.id]]
    confirmed = old.confirmed and old.class_id == photo.class_id
    return photo.model_copy(update={"confirmed": confirmed, "distinct_from": old.distinct_from})


def _inherit_ids_and_names(
    regions: Sequence[GuideRegion], matches: Mapping[str, GuideRegion], used_names: set[str]
) -> list[GuideRegion]:
    """Give each region the id and name of its match. A generated name avoids `used_names`."""
    reserved = used_names | {region.name for region in regions}
    free_names = (name for number in count(1) if (name := f"region-{number}") not in reserved)
    explicit_names = {region.name.casefold() for region in regions if _has_explicit_name(region)}

    def update_region(region: GuideRegion) -> GuideRegion:
        old = matches.get(region.id)
        if old and old.name.casefold() not in explicit_names - {region.name.casefold()}:
            name = old.name
        elif _has_explicit_name(region) or region.name not in used_names:
            name = region.name
        else:
            name = next(free_names)
        return region.model_copy(update={"id": (old or region).id, "name": name})

    return [update_region(region) for region in regions]


def _has_explicit_name(region: GuideRegion) -> bool:
    return bool(region.keypoints) or not DISCOVERED_REGION_PATTERN.fullmatch(region.name)


def _match_regions(
    regions: Sequence[GuideRegion],
    photos: Sequence[GuidePhoto],
    old_regions: Sequence[GuideRegion],
    old_photos: Sequence[GuidePhoto],
) -> dict[str, GuideRegion]:
    """Return the old region for each new id that has one: by id, or else by maximum IoU."""
    region_ids = {region.id for region in regions}
    matches = {region.id: region for region in old_regions if region.id in region_ids}
    new, old = (
        [region for region in candidates if not region.keypoints and region.id not in matches]
        for candidates in (regions, old_regions)
    )
    old_photo_by_id = {photo.id: photo for photo in old_photos}
    pairs = [(photo, old_photo_by_id[photo.id]) for photo in photos if photo.id in old_photo_by_id]
    pairs = pairs[:: len(pairs) // REGION_MATCHING.max_sample_size + 1]
    ious = np.zeros((len(new), len(old)))
    for row, column in np.ndindex(ious.shape):
        ious[row, column] = _compute_mean_iou(new[row].id, old[column].id, pairs)
    for row, column in zip(*linear_sum_assignment(ious, maximize=True), strict=True):
        if ious[row, column] >= REGION_MATCHING.min_mean_iou:
            matches[new[row].id] = old[column]
    return matches


def _compute_mean_iou(
    new_id: str, old_id: str, photo_pairs: Sequence[tuple[GuidePhoto, GuidePhoto]]
) -> float:
    """Average two regions' IoU over the (new, old) `photo_pairs` that show either region."""
    detections = [(new.regions.get(new_id), old.regions.get(old_id)) for new, old in photo_pairs]
    box_pairs = [(new.box, old.box) for new, old in detections if new and old]
    boxes = np.array(box_pairs, float).reshape(-1, 2, 4)
    return float(compute_iou(boxes[:, 0], boxes[:, 1]).sum()) / max(sum(map(any, detections)), 1)
