"""Builds a guide from a collection."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.numpy
from threadpoolctl import threadpool_limits

from fieldmark.backbones.base import Backbone
from fieldmark.backbones.devices import CPU_HARDWARE, Hardware, load_backbone
from fieldmark.backbones.registry import DINOV2_LARGE, DINOV2_SMALL, Checkpoint, get_checkpoint
from fieldmark.config import Preset, get_preset
from fieldmark.datasets.loader import read_collection, read_negatives
from fieldmark.datasets.records import Collection, Entry
from fieldmark.datasets.skeleton import Skeleton, read_regions
from fieldmark.detection.pruning import apply_pruner
from fieldmark.errors import CollectionError, FieldmarkError
from fieldmark.guide.guide import Guide
from fieldmark.inference.pipeline import Pipeline, serialize_localizers
from fieldmark.keypoints.proposals import require_opencv
from fieldmark.storage import guide_files
from fieldmark.storage.judgments import JudgmentStore
from fieldmark.storage.manifest import (
    FORMAT_VERSION,
    GuideClass,
    Manifest,
    count_photos,
    derive_id,
)
from fieldmark.storage.removals import recover_removals, serialize_removals
from fieldmark.storage.transaction import check_target, stage_guide
from fieldmark.training.classification import fit_classification_head
from fieldmark.training.detection import select_labelled_candidates
from fieldmark.training.features import FeatureExtractor
from fieldmark.training.ingest import TrainingInstance, exclude_removed, ingest_entries
from fieldmark.training.localization import (
    fit_pipeline,
    group_keypoints_by_motion,
)
from fieldmark.training.rebuild import (
    has_fitted_similarity,
    inherit_from_previous,
    warn_about_lost_edits,
)
from fieldmark.training.similarity import refit_similarity
from fieldmark.utils.extras import require_extra
from fieldmark.utils.files import AnyPath
from fieldmark.utils.progress import log


@dataclass(frozen=True)
class BuildConfig:
    """The settings of one build."""

    preset: Preset
    backbone: Checkpoint = DINOV2_SMALL
    cascade_backbone: Checkpoint | None = None
    source_guide: Guide | None = None  # whose localization models are reused
    negatives: Sequence[Entry] = ()
    hardware: Hardware = CPU_HARDWARE
    restore_removed: bool = False  # include photos that were removed from the replaced guide


def build(
    collection: AnyPath,
    output: AnyPath,
    *,
    preset: str = "fast",
    keypoints: bool = True,
    regions: AnyPath | None = None,
    negatives: AnyPath | None = None,
    parts_from: AnyPath | None = None,
    backbone: str | None = None,
    device: str = "auto",
    ray: str | None = None,
    overwrite: bool = False,
    label_column: str | None = None,
    skip_missing: bool = False,
    restore_removed: bool = False,
) -> Guide:
    """Build a guide at `output` from the training part of `collection`, and open it.

    With `keypoints` false, the collection's keypoints and boxes are ignored. `regions` is a file
    that groups keypoints, and `negatives` a directory of photos that show no subject. `parts_from`
    is a guide whose keypoints and regions are reused. `backbone` is the size of DINOv2 that
    names the classes. Photos that cannot be read are left out, and listed in `Guide.info`. Only
    `overwrite` replaces a guide, and the photos that were removed from that guide stay out unless
    `restore_removed` is set. `label_column` names the label column of a table, and `skip_missing`
    leaves out listed photos that do not exist.
    """
    target = Path(output)
    config = _create_config(get_preset(preset), backbone, parts_from, Hardware(device, ray))
    config = replace(config, restore_removed=restore_removed)
    check_target(target, overwrite)
    if config.source_guide and (regions or negatives):
        raise FieldmarkError(
            "`parts_from` brings its own regions. Leave out `regions` and `negatives`."
        )
    source = read_collection(
        collection, keypoints=keypoints, label_column=label_column, skip_missing=skip_missing
    ).select_training_split()
    if regions is not None:
        if not source.skeleton:
            raise CollectionError("This build has no keypoints to group. Leave out `regions`.")
        groups = read_regions(Path(regions), source.skeleton)
        source = replace(source, skeleton=replace(source.skeleton, regions=groups))
    if negatives:
        config = replace(config, negatives=read_negatives(Path(negatives), source))
        source = source.exclude_directory(Path(negatives))
    return build_from_collection(source, target, config, overwrite)


def build_from_collection(
    source: Collection, target: Path, config: BuildConfig, overwrite: bool = False
) -> Guide:
    """Build a guide at `target` from every photo of `source`, and open it."""
    preset, source_guide = config.preset, config.source_guide
    skeleton = None if source_guide else _group_keypoints(source)
    _check_requirements(source, config, skeleton)
    warn_about_lost_edits(target, source.entries)
    backbone = load_backbone(config.backbone, config.hardware)
    checkpoint = config.cascade_backbone
    cascade = load_backbone(checkpoint, config.hardware) if checkpoint else None
    # Idle BLAS threads spin, which starves the backbone's threads and any other process.
    with stage_guide(target, overwrite) as draft, threadpool_limits(1, "blas"):
        removals = [] if config.restore_removed else recover_removals(target)
        instances, unreadable = ingest_entries(source.entries, backbone)
        instances = exclude_removed(instances, removals)
        if source_guide:
            instances = [instance.drop_keypoints() for instance in instances]
        classes = _list_classes(source, (instance.entry for instance in instances), config)
        pipeline, instances = _create_pipeline(instances, skeleton, backbone, config)
        extractor = FeatureExtractor(pipeline, apply_pruner(backbone, pipeline.pruner), cascade)
        photos, embeddings = extractor.extract_features(instances, draft)
        if source_guide:
            keypoints, flips = source_guide.manifest.keypoints, source_guide.manifest.flip_indices
        else:
            keypoints = skeleton.keypoint_names if skeleton else []
            flips = skeleton.flip_indices if skeleton else None
        pipeline, photos, embeddings = inherit_from_previous(target, pipeline, photos, embeddings)
        head = fit_classification_head(embeddings, photos, classes, pipeline.regions, preset)
        files = {
            guide_files.PHOTO_LIST_FILE: guide_files.PHOTO_LIST_ADAPTER.dump_json(photos),
            guide_files.FEATURES_FILE: safetensors.numpy.save(embeddings),
            guide_files.CLASSIFIER_FILE: head.serialized_models,
            **serialize_localizers(pipeline),
            **serialize_removals(removals),
        }
        manifest = Manifest(
            format=FORMAT_VERSION,
            backbone=config.backbone,
            cascade_backbone=config.cascade_backbone,
            preset=preset,
            regions=pipeline.regions,
            keypoints=keypoints,
            flip_indices=flips,
            credit=source_guide and source_guide.manifest.credit,
            photo_count=count_photos(photos),
            unreadable=unreadable,
            files=guide_files.write_data_files(draft, files),
            **head.manifest_fields,
        )
        if has_fitted_similarity(target):
            store = JudgmentStore(target / guide_files.JUDGMENTS_FILE)
            manifest = refit_similarity(draft, manifest, store)
        guide_files.write_manifest(draft, manifest)
    guide = Guide.open(target, device=config.hardware.device)
    for line in guide.info.format_accuracy_summary():
        log.info("%s", line)
    return guide


def _create_config(
    preset: Preset, name: str | None, parts_from: AnyPath | None, hardware: Hardware
) -> BuildConfig:
    """`name` selects the cascade's backbone if the preset has one, and else the primary."""
    requested = get_checkpoint(name) if name else None
    source_guide = None if parts_from is None else Guide.open(parts_from)
    default = source_guide.manifest.backbone if source_guide else DINOV2_SMALL
    if source_guide:
        source_preset = source_guide.manifest.preset
        if source_preset.proposals != preset.proposals:
            raise FieldmarkError(
                f"{parts_from} was built with the `{source_preset.name}` preset. Use that one."
            )
        # Its models were trained on the views that it stores.
        preset = replace(source_preset, name=preset.name, cascade=preset.cascade)
    if preset.cascade:
        return BuildConfig(
            preset, default, requested or DINOV2_LARGE, source_guide, hardware=hardware
        )
    if source_guide and requested not in (None, default):
        raise FieldmarkError(
            f"{parts_from} finds parts with the {default.name} backbone. "
            "Leave out `backbone`, or use the `accurate` preset."
        )
    return BuildConfig(preset, requested or default, None, source_guide, hardware=hardware)


def _group_keypoints(source: Collection) -> Skeleton | None:
    if not (skeleton := source.skeleton) or skeleton.regions:
        return skeleton
    annotations = [entry.annotation for entry in source.entries if entry.annotation]
    return replace(
        skeleton, regions=group_keypoints_by_motion(annotations, skeleton.keypoint_names)
    )


def _check_requirements(source: Collection, config: BuildConfig, skeleton: Skeleton | None) -> None:
    """Raise the foreseeable errors before the build's long stages."""
    _list_classes(source, source.entries, config)
    if config.preset.proposals:
        if not (skeleton or config.source_guide):
            raise CollectionError(
                f"The `{config.preset.name}` preset learns from keypoints, and this build has "
                "none. Give a collection with keypoints, without `keypoints=False`, or use `fast`."
            )
        require_opencv()
    if skeleton:
        require_extra(
            "train", "Learning this collection's keypoints", ", or pass `keypoints=False`."
        )


def _list_classes(
    source: Collection, entries: Iterable[Entry], config: BuildConfig
) -> list[GuideClass]:
    """Return the classes of `entries`, or raise `CollectionError` if there is nothing to learn."""
    labels = sorted({entry.label for entry in entries})
    if not labels:
        raise CollectionError(f"No training photo in {source.root} can be used. Check the files.")
    if len(labels) == 1 and not (source.skeleton or config.source_guide):
        raise CollectionError(
            f"{source.root} has one class with readable photos, {labels[0]!r}, and no "
            "keypoints, so there is nothing to tell apart. Add a directory for a second class."
        )
    if empty_labels := sorted({entry.label for entry in source.entries} - set(labels)):
        log.warning(
            "These classes have no photo left, and are not in the guide: %s.",
            ", ".join(empty_labels),
        )
    return [GuideClass(id=derive_id(name), name=name) for name in labels]


def _create_pipeline(
    instances: Sequence[TrainingInstance],
    skeleton: Skeleton | None,
    backbone: Backbone,
    config: BuildConfig,
) -> tuple[Pipeline, list[TrainingInstance]]:
    preset = config.preset
    if source_guide := config.source_guide:
        pipeline = replace(source_guide.identifier.pipeline, preset=preset)
        backbone = apply_pruner(backbone, pipeline.pruner)
        return pipeline, select_labelled_candidates(instances, pipeline.detector, backbone)
    negatives, _ = ingest_entries(config.negatives, backbone)
    return fit_pipeline(instances, negatives, skeleton, backbone, preset)
