"""Writes a small copy of a guide, with its trained weights and none of its photos."""

from pathlib import Path

import safetensors.numpy

from fieldmark.errors import GuideError
from fieldmark.guide.guide import Guide
from fieldmark.storage import guide_files
from fieldmark.storage.manifest import GuideClass, GuideRegion, derive_id
from fieldmark.storage.transaction import stage_guide
from fieldmark.training.classification import fit_classification_head
from fieldmark.utils.files import AnyPath

# Keeps a guide to 200 classes under 10 MiB. On CUB's training photos it costs no accuracy.
MAX_PACKED_EXEMPLARS = 4400


def pack(
    guide: Guide, output: AnyPath, *, credit: str | None = None, overwrite: bool = False
) -> Guide:
    """Write a copy that identifies and serves as `parts_from`, and open it.

    `credit` is appended to the guide's own.
    """
    directory, manifest, target = guide.directory, guide.manifest, Path(output)
    if (
        any(target.glob(f"{guide_files.PHOTO_DIRECTORY}/*"))
        or (target / guide_files.JUDGMENTS_FILE).exists()
    ):
        raise GuideError(
            f"{target} holds photos or judgments, which would be lost. Name a new directory."
        )
    files = {
        name: guide_files.read_verified_file(directory, manifest, name)
        for name in (guide_files.LOCALIZERS_FILE, guide_files.KEYPOINT_NETWORK_FILE)
        if name in manifest.files
    }
    classifiers = guide_files.read_arrays(directory, manifest, guide_files.CLASSIFIER_FILE)
    if (fraction := MAX_PACKED_EXEMPLARS / guide.info.subjects) < 1 and guide.info.has_photos:
        gallery, settings = guide.album, (manifest.classes, manifest.regions, manifest.preset)
        head = fit_classification_head(
            gallery.features_by_part, gallery.photos, *settings, fraction
        )
        manifest = manifest.model_copy(update=head.manifest_fields)
        classifiers = safetensors.numpy.load(head.serialized_models)
    files[guide_files.CLASSIFIER_FILE] = guide_files.serialize_quantized(classifiers)
    with stage_guide(target, overwrite) as draft:
        changes: dict[str, object] = {
            "files": guide_files.write_data_files(draft, files),
            "classes": _reset_class_history(manifest.classes),
            "regions": _reset_region_history(manifest.regions),
            "similarity": {},
            "unreadable": [],
            # Reused parts keep their licence terms, whatever the credit of the photos.
            "credit": " ".join(dict.fromkeys(filter(None, [manifest.credit, credit]))) or None,
        }
        guide_files.write_manifest(draft, manifest.model_copy(update=changes))
    return Guide.open(output)


def _reset_class_history(classes: list[GuideClass]) -> list[GuideClass]:
    """Drop former names, and replace the ids, each of which is a hash of a first name."""
    new_ids: dict[str | None, str] = {entry.id: derive_id(entry.name) for entry in classes}
    return [
        entry.model_copy(
            update={
                "id": new_ids[entry.id],
                "former_names": [],
                "confused_with": new_ids.get(entry.confused_with),
            }
        )
        for entry in classes
    ]


def _reset_region_history(regions: list[GuideRegion]) -> list[GuideRegion]:
    """The id of a keypoint region is a hash of its first name, and keys no packed array."""
    return [
        region.model_copy(update={"id": derive_id(region.name)}) if region.keypoints else region
        for region in regions
    ]
