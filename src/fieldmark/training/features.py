"""Runs training photos through the pipeline, for a build or an addition."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fieldmark.backbones.base import Backbone
from fieldmark.backbones.devices import Hardware, load_backbone
from fieldmark.backbones.feature_cache import CachedPhoto
from fieldmark.backbones.registry import Checkpoint
from fieldmark.detection.base import Detection
from fieldmark.inference.pipeline import InstanceFeatures, Pipeline
from fieldmark.storage import guide_files
from fieldmark.storage.gallery import find_copy_template, write_copy
from fieldmark.storage.manifest import GuidePhoto, PhotoRegion, derive_id
from fieldmark.training.ingest import TrainingInstance
from fieldmark.utils.boxes import MIN_MATCH_IOU, compute_iou, get_box_size, round_box
from fieldmark.utils.cache import Arrays
from fieldmark.utils.progress import track_progress


@dataclass(frozen=True)
class FeatureExtractor:
    """A pipeline with the backbones that embed training instances."""

    pipeline: Pipeline
    backbone: Backbone
    cascade_backbone: Backbone | None

    @classmethod
    def load(
        cls, pipeline: Pipeline, backbone: Backbone, cascade: Checkpoint | None, hardware: Hardware
    ) -> FeatureExtractor:
        """Create an extractor, loading the `cascade` backbone if there is one."""
        return cls(pipeline, backbone, load_backbone(cascade, hardware) if cascade else None)

    def extract_features(
        self, instances: Sequence[TrainingInstance], directory: Path
    ) -> tuple[list[GuidePhoto], Arrays]:
        """Embed `instances`, and write a copy of each photo into the guide at `directory`.

        Returns:
            Each instance's record, and float16 arrays of shape (len(instances), embed_dim) by part.
        """
        template = find_copy_template(directory)
        first_ids = {instance.photo_id: instance.id for instance in reversed(instances)}

        def process(instance: TrainingInstance) -> tuple[GuidePhoto, Arrays]:
            photo = instance.open_photo(self.backbone)
            features = self._extract_instance(instance, photo)
            path = guide_files.get_copy_path(directory, instance.photo_id)
            # A further subject writes the copy only if the photo's largest one is not in the guide.
            is_first = instance.id == first_ids[instance.photo_id]
            if instance.id == instance.photo_id or (is_first and not path.exists()):
                boxes = [features.box, *instance.other_boxes]
                smallest_box = min(boxes, key=lambda box: get_box_size(box).max())
                write_copy(photo.photo, smallest_box, path, [instance.entry.path, template])
            embeddings = {part: row.astype(np.float16) for part, row in features.embeddings.items()}
            return _create_record(instance, features), embeddings

        outputs = self.backbone.map(process, instances)
        records, rows = zip(*track_progress(outputs, "Finding parts", len(instances)), strict=True)
        return list(records), {part: np.stack([row[part] for row in rows]) for part in rows[0]}

    def _extract_instance(self, instance: TrainingInstance, photo: CachedPhoto) -> InstanceFeatures:
        features = self.pipeline.extract_features(localize_instance(self.pipeline, instance, photo))
        if not self.cascade_backbone:
            return features
        cascade_photo = instance.open_photo(self.cascade_backbone)
        cascade_photo.photo = photo.photo
        return self.pipeline.add_cascade_embeddings(features, instance.size, cascade_photo.encode)


def localize_instance(
    pipeline: Pipeline, instance: TrainingInstance, photo: CachedPhoto
) -> Detection:
    """Localize as inference does, unless that could find another subject than the annotated."""
    localizer, encode, box = pipeline.localizer, photo.encode, instance.box
    annotation, index = instance.entry.annotation, instance.candidate_index
    if detection := localizer.localize_from_annotation(instance.size, encode, annotation):
        return detection
    if not instance.other_boxes:
        detection = localizer.localize_labelled_subject(
            photo.photo, encode, pipeline.detector, index
        )
        if box is None or compute_iou(detection.localization.box, box) >= MIN_MATCH_IOU:
            return detection
    options = replace(localizer.training_options, box=box)
    window = instance.get_scene_view(pipeline.preset)
    return localizer.localize_subject(photo.photo, encode, options, window)


def _create_record(instance: TrainingInstance, features: InstanceFeatures) -> GuidePhoto:
    return GuidePhoto(
        id=instance.id,
        name=instance.entry.name,
        same_photo_as=None if instance.id == instance.photo_id else instance.photo_id,
        class_id=derive_id(instance.entry.label),
        width=instance.size[0],
        height=instance.size[1],
        box=round_box(features.box),
        regions={
            region_id: PhotoRegion(box=round_box(region.box), presence=region.presence)
            for region_id, region in features.regions.items()
            if region.is_present
        },
    )
