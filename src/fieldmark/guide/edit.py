"""Edits a stored guide's photos, classes and regions, and refits the models that depend on them.

Only added photos go through the backbone. A refit uses the stored features.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from fieldmark.backbones.devices import Hardware, load_backbone
from fieldmark.datasets.records import Annotation, Entry
from fieldmark.datasets.skeleton import MAX_REGION_NAME_LENGTH, RESERVED_REGION_NAMES
from fieldmark.detection.pruning import apply_pruner
from fieldmark.errors import CollectionError, FieldmarkError
from fieldmark.guide.revision import Addition, AdditionPolicy, LabelEditor, Revision
from fieldmark.inference.pipeline import load_localizers
from fieldmark.media.sources import format_path
from fieldmark.storage import guide_files
from fieldmark.storage.gallery import Gallery
from fieldmark.storage.judgments import JudgmentStore, preserve_judged_features
from fieldmark.storage.manifest import GuidePhoto, GuideRegion, Manifest, count_photos, derive_id
from fieldmark.storage.removals import (
    SAME_SUBJECT_IOU,
    Removal,
    create_removals,
    read_removals,
    serialize_removals,
)
from fieldmark.storage.transaction import commit_manifest, lock_guide
from fieldmark.training.classification import fit_classification_head
from fieldmark.training.detection import select_labelled_candidates
from fieldmark.training.features import FeatureExtractor
from fieldmark.training.ingest import (
    TrainingInstance,
    drop_restored,
    exclude_removed,
    ingest_entries,
)
from fieldmark.training.similarity import refit_similarity
from fieldmark.utils.boxes import compute_iou
from fieldmark.utils.names import resolve_name, validate_name
from fieldmark.utils.progress import log


def apply_revision(
    directory: Path,
    revision: Revision,
    entries: Sequence[Entry],
    policy: AdditionPolicy,
    hardware: Hardware,
) -> None:
    """Add `entries` to the guide in `directory` and apply `revision`, in one transaction."""
    entries = [*entries, *map(_create_entry, revision.add)]
    with lock_guide(directory) as before:
        gallery, unreadable = Gallery(directory, before), before.unreadable
        editor, features = LabelEditor(before.classes, gallery.photos), gallery.features_by_part
        removals = read_removals(directory, before)
        if entries:
            labels = sorted({entry.label for entry in entries})
            class_ids = editor.resolve_added_labels(labels, policy.former_names)
            backbone = load_backbone(before.backbone, hardware)
            instances, unreadable = ingest_entries(entries, backbone)
            if added := _select_additions(instances, gallery, class_ids, removals, policy):
                pipeline = load_localizers(directory, before)
                backbone = apply_pruner(backbone, pipeline.pruner)
                added = select_labelled_candidates(added, pipeline.detector, backbone)
                extractor = FeatureExtractor.load(
                    pipeline, backbone, before.cascade_backbone, hardware
                )
                unannotated = [instance.drop_keypoints() for instance in added]
                new_photos, new_rows = extractor.extract_features(unannotated, directory)
                for photo, instance in zip(new_photos, added, strict=True):
                    editor.add_photo(photo, class_ids[instance.entry.label])
                features = {part: np.vstack([features[part], new_rows[part]]) for part in new_rows}
                removals = drop_restored(removals, added)
        row_by_id = {photo_id: row for row, photo_id in enumerate(editor.photos)}
        editor.apply_revision(revision)
        photos, classes = list(editor.photos.values()), editor.get_classes()
        if len(classes) < (minimum := min(len(before.classes), 1 if before.keypoints else 2)):
            raise FieldmarkError(f"This edit leaves too few classes. Keep at least {minimum}.")
        removed = [photo for photo in gallery.photos if photo.id not in editor.photos]
        removals += create_removals(removed, photos)
        after = before.model_copy(update={"classes": classes, "unreadable": unreadable})
        after = _write_photo_lists(directory, after, photos, removals)
        if _list_assignments(photos) != _list_assignments(gallery.photos):
            preserve_judged_features(directory, before, gallery, {photo.id for photo in removed})
            rows = [row_by_id[photo.id] for photo in photos]
            content = safetensors.numpy.save({part: features[part][rows] for part in features})
            files = {guide_files.FEATURES_FILE: content}
            after = _refit_models(directory, guide_files.add_data_files(directory, after, files))
        commit_manifest(directory, before, after)
    _log_class_difference("New classes", after, before)
    _log_class_difference("Removed classes", before, after)


def edit_regions(directory: Path, rename: Mapping[str, str], drop: Sequence[str]) -> None:
    """Rename and drop regions in one transaction. Both arguments use the current names."""
    with lock_guide(directory) as before:
        regions = _apply_region_edits(before.regions, rename, drop)
        after = before.model_copy(update={"regions": regions})
        if len(regions) < len(before.regions):
            after = _refit_models(directory, after)
        commit_manifest(directory, before, after)


def _refit_models(directory: Path, manifest: Manifest) -> Manifest:
    """Refit and write the classification head and any similarity models, without committing."""
    gallery = Gallery(directory, manifest)
    features, photos = gallery.features_by_part, gallery.photos
    head = fit_classification_head(
        features, photos, manifest.classes, manifest.regions, manifest.preset
    )
    manifest = manifest.model_copy(update=head.manifest_fields)
    files = {guide_files.CLASSIFIER_FILE: head.serialized_models}
    manifest = guide_files.add_data_files(directory, manifest, files)
    store = JudgmentStore(directory / guide_files.JUDGMENTS_FILE)
    return refit_similarity(directory, manifest, store) if manifest.similarity else manifest


def _write_photo_lists(
    directory: Path, manifest: Manifest, photos: list[GuidePhoto], removals: Sequence[Removal]
) -> Manifest:
    """Write the lists of photos and removals, and return a manifest that refers to them."""
    checksums = dict(manifest.files)
    checksums.pop(guide_files.REMOVALS_FILE, None)  # an empty list has no file
    files = {guide_files.PHOTO_LIST_FILE: guide_files.PHOTO_LIST_ADAPTER.dump_json(photos)}
    checksums |= guide_files.write_data_files(directory, files | serialize_removals(removals))
    return manifest.model_copy(update={"photo_count": count_photos(photos), "files": checksums})


def _create_entry(addition: Addition) -> Entry:
    name = addition.name or f"{addition.label}/{format_path(addition.path.name)}"
    annotation = addition.box and Annotation(
        np.array(addition.box, float), np.zeros((0, 2)), np.zeros(0, bool), np.zeros(0, bool)
    )
    return Entry(addition.path, name, addition.label, annotation=annotation)


def _select_additions(
    instances: Sequence[TrainingInstance],
    gallery: Gallery,
    class_ids: Mapping[str, str],
    removals: Sequence[Removal],
    policy: AdditionPolicy,
) -> list[TrainingInstance]:
    """Return the instances to add.

    Input that includes photos of the guide repeats an earlier build or addition, and is no request
    to restore what has been removed since.
    """
    if not instances:
        raise CollectionError("None of those photos can be used. Check the files.")
    new_instances = _exclude_existing(instances, gallery, class_ids)
    if existing_count := len(instances) - len(new_instances):
        photo_count = len({instance.photo_id for instance in instances})
        unit = "Photos" if photo_count == len(instances) else "Subjects"
        log.info("%s that the guide has already, left out: %d.", unit, existing_count)
        if not policy.restore_removed:
            return exclude_removed(new_instances, removals)
    return new_instances


def _exclude_existing(
    instances: Sequence[TrainingInstance], gallery: Gallery, class_ids: Mapping[str, str]
) -> list[TrainingInstance]:
    """Return the instances that `gallery` lacks, which may be further subjects of its photos."""
    subjects_by_photo, new_instances = defaultdict(list), []
    for subject in gallery.photos:
        subjects_by_photo[subject.copy_id].append(subject)
    for instance in instances:
        box, subjects = instance.box, subjects_by_photo[instance.photo_id]
        matches = [
            subject
            for subject in subjects
            if box is None or compute_iou(box, np.array(subject.box)) > SAME_SUBJECT_IOU
        ]
        if not matches:
            instance_id = derive_id(f"{instance.photo_id} {box}") if subjects else instance.id
            new_instances.append(replace(instance, id=instance_id))
        elif class_ids[instance.entry.label] not in {match.class_id for match in matches}:
            log.warning(
                "Left out %s: the guide has it in another class, as %s. `relabel` changes that.",
                *(instance.entry.name, matches[0].name),
            )
    return new_instances


def _list_assignments(photos: Sequence[GuidePhoto]) -> list[tuple[str, str]]:
    return [(photo.id, photo.class_id) for photo in photos]


def _log_class_difference(title: str, manifest: Manifest, other: Manifest) -> None:
    """Log the classes of `manifest` that `other` lacks."""
    other_ids = {guide_class.id for guide_class in other.classes}
    if labels := [record.name for record in manifest.classes if record.id not in other_ids]:
        log.info("%s: %s.", title, ", ".join(labels))


def _apply_region_edits(
    regions: list[GuideRegion], rename: Mapping[str, str], drop: Sequence[str]
) -> list[GuideRegion]:
    names = [region.name for region in regions]
    dropped = {resolve_name(name, names, "region") for name in drop}
    renamed = {
        resolve_name(old, names, "region"): validate_name(new, "region", MAX_REGION_NAME_LENGTH)
        for old, new in rename.items()
    }
    if conflicts := dropped & renamed.keys():
        raise FieldmarkError(f"{min(conflicts)!r} is in both `rename` and `drop`. Choose one.")
    edited = [
        region.model_copy(update={"name": renamed.get(region.name, region.name)})
        for region in regions
        if region.name not in dropped
    ]
    used_names = [*RESERVED_REGION_NAMES, *(region.name.casefold() for region in edited)]
    for name in renamed.values():
        if used_names.count(name.casefold()) > 1:
            raise FieldmarkError(f"The name {name!r} is in use. Choose another.")
    if any(region.close_up for region in regions if region.name in dropped):
        log.warning("That region had the close-up view. Only a new build gives the guide another.")
    return edited
