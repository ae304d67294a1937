"""The build stages that fit the localization models: keypoints, foreground and regions."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from fieldmark.backbones.base import Backbone, Tokens
from fieldmark.backbones.crops import View, make_whole_view
from fieldmark.classification.cross_validation import assign_folds, select_most_discriminative_part
from fieldmark.config import Preset
from fieldmark.datasets.records import Annotation
from fieldmark.datasets.skeleton import Skeleton
from fieldmark.detection.coarse_localizer import CoarseLocalizer
from fieldmark.detection.foreground import fit_foreground
from fieldmark.detection.pruning import apply_pruner
from fieldmark.errors import CollectionError
from fieldmark.inference.pipeline import Pipeline, pool_region
from fieldmark.keypoints.dataset import AnnotatedSubject, encode_examples
from fieldmark.keypoints.predictor import KeypointPredictor
from fieldmark.regions.discovery import discover_regions, make_half_view
from fieldmark.regions.localization import RegionDetector, detect_regions
from fieldmark.storage.manifest import GuideRegion, derive_id
from fieldmark.training.detection import fit_detection_models, select_labelled_candidates
from fieldmark.training.features import localize_instance
from fieldmark.training.ingest import TrainingInstance, index_labels
from fieldmark.utils.arrays import Array, l2_normalize
from fieldmark.utils.boxes import get_box_size, get_image_box
from fieldmark.utils.cache import Arrays, compute_digest, load_or_compute
from fieldmark.utils.parallel import ordered_map
from fieldmark.utils.progress import track_progress

# Part of the trained network's cache key. Raise it when the crops, network or training change.
TRAINING_VERSION = 5


@dataclass(frozen=True)
class LocalizationTrainingConfig:
    """The sample sizes of region discovery, and the clustering of ungrouped keypoints."""

    sample_size: int = 600  # photos, whose tokens take 240 MB. More gives no better regions
    min_sample_per_class: int = 4  # so that some can be held out
    half_view_count: int = 100
    # Within a group, as a fraction of the largest pair's. It separates a bird's head from its body.
    max_offset_std: float = 0.45
    max_group_count: int = 6
    min_pair_count: int = 3  # subjects that show both keypoints of a pair


CONFIG = LocalizationTrainingConfig()


def group_keypoints_by_motion(
    annotations: Sequence[Annotation], names: list[str]
) -> dict[str, list[int]]:
    """Cluster keypoints by how little their offsets vary.

    Returns:
        Groups of two or more keypoint indices, each named after its medoid, the most rigid first.
    """
    if len(names) < 2:
        return {}
    distances = _compute_offset_stds(annotations)
    if np.isnan(distances)[~np.eye(len(names), dtype=bool)].all():
        return {}
    max_distance = np.nanmax(distances)
    distances = np.nan_to_num(distances, nan=max_distance)
    tree = linkage(squareform(distances, checks=False), "complete")
    cluster_ids = fcluster(tree, CONFIG.max_offset_std * max_distance, "distance")
    clusters = [np.flatnonzero(cluster_ids == cluster_id) for cluster_id in np.unique(cluster_ids)]
    groups = [(distances[np.ix_(group, group)], group) for group in clusters if len(group) > 1]
    groups.sort(key=lambda pair: (len(pair[1]) < 3, pair[0].max()))  # two points span a thin box
    return {
        f"around {names[group[group_distances.sum(axis=1).argmin()]]}": group.tolist()
        for group_distances, group in groups[: CONFIG.max_group_count]
    }


def fit_keypoint_model(
    instances: Sequence[TrainingInstance], skeleton: Skeleton, backbone: Backbone, preset: Preset
) -> bytes:
    """Return the keypoint network as an ONNX model, cached by its photos and annotations."""
    subjects = [
        AnnotatedSubject(
            instance.open_photo(backbone), instance.size, ground_truth, instance.other_boxes
        )
        for instance in instances
        if (ground_truth := instance.entry.annotation)
    ]
    if not any(subject.ground_truth.visible.any() for subject in subjects):
        raise CollectionError(
            "No readable training photo has a visible keypoint. "
            "Add some, or pass `keypoints=False`."
        )

    def train() -> Arrays:
        from fieldmark.keypoints.training import select_augmentation, train_network  # loads torch

        augmentation = select_augmentation(subjects, skeleton, preset)
        examples = encode_examples(subjects, skeleton, preset, augmentation)
        return {"network": np.frombuffer(train_network(examples, preset, cache_key=key), np.uint8)}

    subject_hashes = list(map(_hash_subject, subjects))
    backbone_keys = backbone.cache_key, backbone.pruner_key
    key = compute_digest(TRAINING_VERSION, backbone_keys, preset, skeleton, subject_hashes)
    return load_or_compute("networks", key, train)["network"].tobytes()


def fit_pipeline(
    instances: Sequence[TrainingInstance],
    negatives: Sequence[TrainingInstance],
    skeleton: Skeleton | None,
    backbone: Backbone,
    preset: Preset,
) -> tuple[Pipeline, list[TrainingInstance]]:
    """Fit the detection models and any keypoints, and discover regions after those of `skeleton`.

    Returns:
        The pipeline, and `instances` with the candidates that their labels refer to.
    """
    sample = _sample_instances(instances)

    def encode_all(
        photos: Sequence[TrainingInstance], make_view: Callable[[TrainingInstance], View]
    ) -> list[Tokens]:
        return _map_instances(
            photos, lambda item: item.open_photo(backbone).encode(make_view(item))
        )

    def encode_scenes(photos: Sequence[TrainingInstance]) -> list[Tokens]:
        return encode_all(photos, lambda item: make_whole_view(item.size, preset))

    boxes = [[] if item.box is None else [item.box, *item.other_boxes] for item in sample]
    # Annotated boxes already separate subject from background.
    labels = None if any(boxes) else index_labels(sample)
    foreground = fit_foreground(encode_scenes(sample), encode_scenes(negatives), boxes, labels)
    coarse = CoarseLocalizer(preset, foreground)
    pipeline = fit_detection_models(instances, sample, negatives, coarse, backbone)
    if not pipeline.detection_head:
        return pipeline, list(instances)
    backbone = apply_pruner(backbone, pipeline.pruner)
    if skeleton:
        network = fit_keypoint_model(instances, skeleton, backbone, preset.localization_config)
        pipeline = replace(pipeline, keypoint_predictor=KeypointPredictor(network))
    instances = select_labelled_candidates(instances, pipeline.detector, backbone)
    sample = _sample_instances(instances)

    def encode_subject(instance: TrainingInstance) -> Tokens:
        photo = instance.open_photo(backbone)
        return localize_instance(pipeline, instance, photo).localization.subject

    subjects = _map_instances(sample, encode_subject)
    half_views = {
        instance.id: make_half_view(subjects[index].view, index % 4)
        for index, instance in enumerate(sample)
    }
    detectors = discover_regions(
        subjects,
        encode_all(sample[: CONFIG.half_view_count], lambda item: half_views[item.id]),
        encode_all(
            negatives, lambda item: View(get_image_box(item.size), preset.subject_grid_size)
        ),
        pipeline.foreground,
    )

    groups = skeleton.regions if skeleton else {}
    regions = [
        GuideRegion(id=derive_id(name), name=name, keypoints=indices)
        for name, indices in groups.items()
    ]
    by_id = {derive_id(detector.template.tobytes()): detector for detector in detectors}
    regions += [GuideRegion(id=key, name=f"region-{rank}") for rank, key in enumerate(by_id, 1)]
    close_up_indices = list(range(len(groups)))[: preset.close_up_count]
    if detectors and not groups:
        close_up_indices = [_select_close_up_region(detectors, subjects, sample, pipeline)]
    for index in close_up_indices:
        regions[index] = regions[index].model_copy(update={"close_up": True})
    return replace(pipeline, regions=regions, region_detectors=by_id), instances


def _compute_offset_stds(annotations: Sequence[Annotation]) -> Array:
    """Return each keypoint pair's offset deviation in subject sizes, or NaN for a rare pair."""
    mask = np.array([annotation.has_coordinates for annotation in annotations], float)
    points = np.array(
        [ground_truth.points / get_box_size(ground_truth.box).max() for ground_truth in annotations]
    )
    pair_counts = mask.T @ mask
    pair_counts[pair_counts < CONFIG.min_pair_count] = np.nan
    variance = np.zeros_like(pair_counts)
    for values in (points * mask[..., None]).transpose(2, 1, 0):
        sums, squares = values @ mask, values**2 @ mask
        variance += (squares + squares.T - 2 * values @ values.T) / pair_counts
        variance -= ((sums - sums.T) / pair_counts) ** 2
    return np.sqrt(variance.clip(min=0))


def _hash_subject(subject: AnnotatedSubject) -> str:
    ground_truth = subject.ground_truth
    arrays = (
        ground_truth.box,
        ground_truth.points,
        ground_truth.visible,
        ground_truth.labelled,
        *subject.other_boxes,
    )
    contents = (array.tobytes() for array in arrays)
    return compute_digest(subject.photo.photo_id, ground_truth.has_box, *contents)


def _map_instances(
    instances: Sequence[TrainingInstance], encode: Callable[[TrainingInstance], Tokens]
) -> list[Tokens]:
    outputs = ordered_map(encode, instances)
    return list(track_progress(outputs, "Discovering regions", len(instances)))


def _sample_instances(instances: Sequence[TrainingInstance]) -> list[TrainingInstance]:
    """Return a class-balanced sample in random order, which is the order of the hashed ids."""
    by_label = defaultdict(list)
    for instance in sorted(instances, key=lambda instance: instance.id):
        by_label[instance.entry.label].append(instance)
    ranked = [
        (rank // CONFIG.min_sample_per_class, class_index, instance)
        for class_index, members in enumerate(by_label.values())
        for rank, instance in enumerate(members)
    ]
    selected = sorted(ranked, key=lambda row: row[:2])[: CONFIG.sample_size]
    return sorted((instance for *_, instance in selected), key=lambda instance: instance.id)


def _select_close_up_region(
    detectors: Sequence[RegionDetector],
    subjects: Sequence[Tokens],
    sample: Sequence[TrainingInstance],
    pipeline: Pipeline,
) -> int:
    """Return the index of the region that best predicts the class of held-out photos."""
    features = []
    for subject in subjects:
        regions = detect_regions(detectors, pipeline.center_tokens(subject), subject.view)
        features.append([pool_region(subject, region) * region.is_present for region in regions])
    labels = index_labels(sample)
    folds = assign_folds(np.array([[subject.cls_token] for subject in subjects]), labels)
    return select_most_discriminative_part(l2_normalize(np.array(features)), labels, folds)
