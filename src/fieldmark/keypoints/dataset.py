"""Training crops and targets for the keypoint network (Shih et al. 2015, section 3.1).

The tokens of the crops are kept in the feature cache, and not in memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from fieldmark.backbones.crops import (
    PATCH_SIZE,
    Rotation,
    View,
    is_large_subject,
    make_close_up_view,
    make_subject_view,
    make_whole_view,
    make_window_view,
)
from fieldmark.backbones.feature_cache import CachedPhoto
from fieldmark.config import PROPOSAL_PADDING, Preset, ProposalConfig
from fieldmark.datasets.records import Annotation
from fieldmark.datasets.skeleton import Skeleton
from fieldmark.keypoints import proposals
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import (
    Box,
    Points,
    are_inside,
    clip_box,
    compute_area,
    get_bounding_box,
    get_box_center,
    get_box_size,
    make_box,
)
from fieldmark.utils.cache import Arrays
from fieldmark.utils.progress import track_progress

MAX_BACKGROUND_ATTEMPTS = 20

CropSampler = Callable[[np.random.Generator], list[View]]  # draws one set of crops


@dataclass(frozen=True)
class CropConfig:
    jitter_std: float = 0.06  # of each edge over the box size: just above the network's own error
    # Of each set of crops. The subject view decides most keypoints, so a set has two of those.
    scene_probability: float = 0.65
    close_up_probability: float = 0.5
    random_crop_probability: float = 0.35
    # The second subject crop also prepares for unpruned views and, on a finer grid, for extra ones.
    unpruned_probability: float = 0.45
    fine_probability: float = 0.15
    extra_grid_size: int = 2
    background_fraction: float = 0.25  # of the random crops; the others overlap the subject
    min_box_coverage: float = 0.7  # of the subject's box, for a crop to have a box target
    # The paper trains on all Edge Boxes of a photo. With this many, CUB takes an hour on two cores.
    subject_proposals_per_set: int = 6
    # Most proposals at inference show a detail or a distant subject, unlike the paper's crops.
    unfiltered_proposals_per_set: int = 5


CONFIG = CropConfig()


@dataclass(frozen=True)
class AnnotatedSubject:
    photo: CachedPhoto
    size: tuple[int, int]  # of the photo
    ground_truth: Annotation
    other_boxes: Sequence[Box] = ()  # of the photo's other subjects


@dataclass(frozen=True)
class Augmentation:
    sets_per_subject: int = 1  # of crops
    max_rotation: float = 0.0  # radians


@dataclass(frozen=True)
class KeypointTarget:
    """The ground truth for one view, in its grid coordinates."""

    points: Points  # (keypoints, 2)
    has_location: Array  # (keypoints,): has coordinates, and they are inside the view
    visible: Array  # (keypoints,): visible in the photo, and inside the view
    labelled: Array  # (keypoints,)
    box: Box
    has_box: bool


@dataclass(frozen=True)
class TrainingExample:
    photo: CachedPhoto
    view: View
    target: KeypointTarget

    def load_quantized_tokens(self) -> Arrays:
        """Read the tokens through a copy of `photo`, so that no decoded image is retained."""
        return replace(self.photo).encode_quantized(self.view)


@dataclass(frozen=True)
class TrainingRecipe:
    """The crops, the network and the loss that a preset trains with."""

    make_crop_sampler: Callable[[AnnotatedSubject, Skeleton, Preset, Augmentation], CropSampler]
    padding: float  # a crop's size over that of the box in which keypoints count as visible
    network: Literal["likelihood", "regression"]  # a key of `model.NETWORKS`, named for its loss
    tunes_augmentation: bool


def select_recipe(preset: Preset) -> TrainingRecipe:
    """Return the paper's recipe if the preset localizes by proposals, else that for few views."""
    if preset.proposals:
        make_sampler = partial(_make_proposal_sampler, preset.proposals)
        return TrainingRecipe(make_sampler, PROPOSAL_PADDING, "regression", False)
    return TrainingRecipe(_make_view_sampler, 1.0, "likelihood", True)


def encode_examples(
    subjects: Sequence[AnnotatedSubject],
    skeleton: Skeleton,
    preset: Preset,
    augmentation: Augmentation,
) -> list[TrainingExample]:
    """Sample the crops of every subject, and store their tokens in the feature cache."""
    encode = partial(_encode_subject, skeleton, preset, augmentation)
    outputs = subjects[0].photo.backbone.map(encode, subjects)
    return [
        TrainingExample(subject.photo, view, target)
        for subject, crops in zip(
            subjects, track_progress(outputs, "Cropping", len(subjects)), strict=True
        )
        for view, target in crops
    ]


def sample_view_crops(
    ground_truth: Annotation,
    size: tuple[int, int],
    skeleton: Skeleton,
    preset: Preset,
    rng: np.random.Generator,
    other_boxes: Sequence[Box] = (),
    max_rotation: float = 0.0,
) -> list[View]:
    """Return two jittered subject views, and some of the preset's others and a random crop.

    About half are mirrored, and all share one rotation of up to `max_rotation` radians.
    """
    rotation = None
    if max_rotation:
        pivot = get_box_center(ground_truth.clip_box(size)).tolist()
        rotation = Rotation(rng.uniform(-max_rotation, max_rotation), *pivot)
        ground_truth = _rotate_annotation(ground_truth, rotation)
        other_boxes = [_rotate_box(box, rotation) for box in other_boxes]
    subject_box = ground_truth.clip_box(size)
    is_single = is_large_subject(subject_box, size) and not other_boxes  # as the detector finds it
    views = [make_subject_view(_jitter_box(subject_box, rng), size, preset, is_single)]
    if rng.random() < CONFIG.scene_probability:
        window = make_window_view(_jitter_box(subject_box, rng), other_boxes, size, preset)
        views.append(make_whole_view(size, preset) if is_single else window)
    if rng.random() < CONFIG.random_crop_probability:
        random_box = np.rint(_sample_random_box(subject_box, size, rng))
        if not _contains_any_center(random_box, other_boxes):
            views.append(View(random_box, preset.scene_grid_size))
    region_indices = next(iter(skeleton.regions.values()), [])
    visible = ground_truth.visible[region_indices]
    if visible.any() and rng.random() < CONFIG.close_up_probability:
        region_box = get_bounding_box(ground_truth.points[region_indices][visible])
        close_up = make_close_up_view(region_box, subject_box, preset)
        views.append(replace(close_up, box=np.rint(_jitter_box(close_up.box, rng))))
    views = _mirror_randomly(views, skeleton, rng)
    box, random_value = (
        make_subject_view(_jitter_box(subject_box, rng), size, preset).box,
        rng.random(),
    )
    grid_size = preset.subject_grid_size + CONFIG.extra_grid_size * (
        random_value < CONFIG.fine_probability
    )
    is_mirrored = skeleton.flip_indices is not None and not views[0].mirrored
    views.append(
        View(box, grid_size, is_mirrored, prunable=random_value > CONFIG.unpruned_probability)
    )
    return [replace(view, rotation=rotation) for view in views]


def sample_proposal_crops(
    boxes: Array,
    ground_truth: Annotation,
    size: tuple[int, int],
    skeleton: Skeleton,
    config: ProposalConfig,
    rng: np.random.Generator,
    other_boxes: Sequence[Box] = (),
) -> list[View]:
    """Sample Edge Boxes on the subject, top-ranked ones anywhere, and one background box."""
    subject_box = ground_truth.clip_box(size)
    on_subject = proposals.filter_boxes_on_subject(boxes, subject_box)
    sampled = list(rng.permutation(on_subject)[: CONFIG.subject_proposals_per_set])
    sampled += list(rng.permutation(boxes[: config.count])[: CONFIG.unfiltered_proposals_per_set])
    if (background := _sample_background_box(subject_box, size, rng)) is not None:
        sampled.append(background)
    kept = [box for box in sampled if not _contains_any_center(box, other_boxes)] or [subject_box]
    views = [proposals.make_proposal_view(box, config.grid_size) for box in kept]
    return _mirror_randomly(views, skeleton, rng)


def build_target(
    view: View, ground_truth: Annotation, skeleton: Skeleton, padding: float = 1.0
) -> KeypointTarget:
    """Transform an annotation to the view's grid. A keypoint in the padding is not visible."""
    order = skeleton.flip_indices if view.mirrored else slice(None)
    if view.rotation:
        ground_truth = _rotate_annotation(ground_truth, view.rotation)
    unpadded_box = make_box(get_box_center(view.box), get_box_size(view.box) / padding)
    is_inside = are_inside(ground_truth.points, unpadded_box)
    clipped_box = clip_box(ground_truth.box, view.box)
    min_area = CONFIG.min_box_coverage * compute_area(ground_truth.box)
    return KeypointTarget(
        points=view.to_grid(ground_truth.points)[order],
        has_location=(ground_truth.has_coordinates & is_inside)[order],
        visible=(ground_truth.visible & is_inside)[order],
        labelled=ground_truth.labelled[order],
        box=get_bounding_box(view.to_grid(clipped_box.reshape(2, 2))),
        has_box=bool(compute_area(clipped_box) >= min_area),
    )


def _encode_subject(
    skeleton: Skeleton, preset: Preset, augmentation: Augmentation, subject: AnnotatedSubject
) -> list[tuple[View, KeypointTarget]]:
    """The seed is the photo's id, so its crops stay cached when the collection changes."""
    recipe, rng = select_recipe(preset), np.random.default_rng(int(subject.photo.photo_id, 16))
    decoded = replace(subject, photo=replace(subject.photo))  # only the copy retains the image
    sample_crops = recipe.make_crop_sampler(decoded, skeleton, preset, augmentation)
    crops = []
    for _ in range(augmentation.sets_per_subject):
        for view in sample_crops(rng):
            decoded.photo.encode_quantized(view)
            target = build_target(view, subject.ground_truth, skeleton, recipe.padding)
            crops.append((view, target))
    return crops


def _make_view_sampler(
    subject: AnnotatedSubject, skeleton: Skeleton, preset: Preset, augmentation: Augmentation
) -> CropSampler:
    sample = partial(sample_view_crops, subject.ground_truth, subject.size, skeleton, preset)
    return partial(sample, other_boxes=subject.other_boxes, max_rotation=augmentation.max_rotation)


def _make_proposal_sampler(
    config: ProposalConfig,
    subject: AnnotatedSubject,
    skeleton: Skeleton,
    preset: Preset,
    _augmentation: Augmentation,
) -> CropSampler:
    scene = subject.photo.encode(make_whole_view(subject.size, preset))
    boxes = proposals.compute_edge_boxes(subject.photo.photo, scene.attention)
    return lambda rng: sample_proposal_crops(
        boxes, subject.ground_truth, subject.size, skeleton, config, rng, subject.other_boxes
    )


def _rotate_annotation(annotation: Annotation, rotation: Rotation) -> Annotation:
    points = rotation(annotation.points) * annotation.has_coordinates[:, None]
    if not annotation.has_box:
        return Annotation.from_keypoints(points, annotation.visible, annotation.labelled)
    corners = _rotate_box(annotation.box, rotation).reshape(2, 2)
    box = get_bounding_box(np.vstack([corners, points[annotation.has_coordinates]]))
    return replace(annotation, points=points, box=box)


def _rotate_box(box: Box, rotation: Rotation) -> Box:
    """Return the box of the rotated inscribed ellipse: a subject seldom reaches the corners."""
    sin_squared, size = np.sin(rotation.angle) ** 2, get_box_size(box)
    rotated_size = np.sqrt((1 - sin_squared) * size**2 + sin_squared * size[::-1] ** 2)
    return make_box(rotation(get_box_center(box)), rotated_size)


def _contains_any_center(box: Box, other_boxes: Sequence[Box]) -> bool:
    return any(are_inside(get_box_center(other_box), box) for other_box in other_boxes)


def _mirror_randomly(views: list[View], skeleton: Skeleton, rng: np.random.Generator) -> list[View]:
    if skeleton.flip_indices is None:
        return views
    return [replace(view, mirrored=bool(rng.integers(2))) for view in views]


def _jitter_box(box: Box, rng: np.random.Generator) -> Box:
    noise = rng.normal(0, CONFIG.jitter_std, 4).clip(-0.25, 0.25)
    return box + np.tile(get_box_size(box), 2) * noise


def _sample_background_box(
    subject_box: Box, size: tuple[int, int], rng: np.random.Generator
) -> Box | None:
    for _ in range(MAX_BACKGROUND_ATTEMPTS):
        crop_size = np.maximum(rng.uniform(0.15, 0.6, 2) * size, PATCH_SIZE)
        box = make_box(crop_size / 2 + rng.random(2) * (size - crop_size), crop_size)
        if compute_area(clip_box(box, subject_box)) == 0:
            return box
    return None


def _sample_random_box(subject_box: Box, size: tuple[int, int], rng: np.random.Generator) -> Box:
    """Return background if drawn and available, else a crop of 0.4 to 4 times the subject."""
    is_background = rng.random() < CONFIG.background_fraction
    if is_background and (box := _sample_background_box(subject_box, size, rng)) is not None:
        return box
    subject_size = get_box_size(subject_box)
    scale = np.exp(rng.uniform(np.log(0.4), np.log(4.0))) * rng.uniform(0.8, 1.25, 2)
    crop_size = np.maximum(scale * subject_size.max(), PATCH_SIZE)
    offset_range = np.abs(crop_size - subject_size) + 0.2 * subject_size
    offset = rng.uniform(-0.5, 0.5, 2) * offset_range
    return make_box(get_box_center(subject_box) + offset, crop_size)
