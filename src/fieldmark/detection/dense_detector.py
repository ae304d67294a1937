"""The subject detector: a trained head on a coarse-to-fine pyramid of views.

The scene view settles a photo of one large subject. Any other photo gets a finer view, and tiles if
that shows nothing, or only tiny or many subjects. A window around each candidate rescores it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from fieldmark.backbones.base import EncodeFunction, Tokens
from fieldmark.backbones.crops import (
    PATCH_SIZE,
    View,
    is_large_subject,
    make_whole_view,
    make_window_view,
)
from fieldmark.config import Preset
from fieldmark.detection.base import MAJOR_SUBJECT_COUNT, SubjectCandidate
from fieldmark.detection.model import DetectionHead, ScoredBox, find_duplicates
from fieldmark.utils.boxes import (
    Box,
    are_inside,
    compute_area,
    compute_iou,
    get_box_center,
    get_box_size,
    get_image_box,
)


@dataclass(frozen=True)
class DenseDetectorConfig:
    """Chosen on Kinmen's training photos."""

    # The scene view suffices if its best box is large and has this score, and the next scores low.
    single_min_score: float = 0.6
    single_max_second_score: float = 0.2
    fine_grid_size: int = 16
    tile_overlap: float = 0.2  # of a tile's side
    tile_below_score: float = 0.4  # tiles are searched if the finer view's best score is lower
    tile_below_patches: float = 1.3  # or if its best box is smaller
    # The candidates at each level from which the next one is searched. The third is the last.
    next_level_counts: tuple[float, ...] = (6, 30, np.inf)
    min_retry_size_px: int = 896  # from which a photo without a known subject gets 2 x 2 tiles
    min_fine_retry_size_px: int = 1792  # from which one without any subject gets 3 x 3
    max_tile_stretch: float = 3.0  # bounds the number of tiles along a panorama
    min_proposal_score: float = 0.3  # from which a candidate gets a window
    weak_proposal_count: int = 2  # the best candidates get one at any score above `min_weak_score`
    min_weak_score: float = 0.08
    max_part_ratio: float = 16.0  # of a subject's area to that of a box on one of its parts
    window_weight: float = 0.6  # of the window's score in the final one
    min_first_score: float = 0.25  # for a photo's best subject
    min_further_score: float = 0.5
    # Subjects are ranked by score * area ** size_exponent * exp(-center_weight * distance), with
    # the distance from the photo's center in photo sides.
    size_exponent: float = 0.15
    center_weight: float = 1.0


@dataclass(frozen=True)
class DenseDetector:
    """A `Detector` that runs a trained `DetectionHead`."""

    head: DetectionHead
    preset: Preset
    config: ClassVar[DenseDetectorConfig] = DenseDetectorConfig()

    def detect_single_subject(self, scene: Tokens) -> SubjectCandidate | None:
        return self._select_single(self.head.predict_boxes(scene), scene)

    def get_retry_level(self, photo_size: tuple[int, int], has_subjects: bool) -> int:
        if max(photo_size) >= self.config.min_fine_retry_size_px and not has_subjects:
            return 3
        return 2 if max(photo_size) >= self.config.min_retry_size_px else 0

    def detect_subjects(
        self,
        photo_size: tuple[int, int],
        encode: EncodeFunction,
        max_count: int,
        *,
        keep_best: bool = False,
        min_level: int = 0,
    ) -> list[SubjectCandidate]:
        config, scene = self.config, encode(make_whole_view(photo_size, self.preset))
        scene_boxes = self.head.predict_boxes(scene)
        if not min_level and (single := self._select_single(scene_boxes, scene)):
            return [single]
        # The scene view adds its best box, which may be too large for the finer views.
        proposals = self._propose(photo_size, encode, scene_boxes[:1], max_count, min_level)
        strong = [entry for entry in proposals if entry.score >= config.min_proposal_score]
        weak = [entry for entry in proposals if entry.score >= config.min_weak_score]
        selected = max(strong, weak[: config.weak_proposal_count], proposals[:1], key=len)
        prominence = partial(self._compute_prominence, photo_size)
        candidates: list[SubjectCandidate] = []
        # Two windows per subject bound the cost of a photo full of false candidates.
        ranked = sorted(selected, key=prominence, reverse=True)[: 2 * max_count]
        for rank, proposal in enumerate(ranked):
            is_weak = proposal.score < config.min_proposal_score
            if is_weak and any(entry.score >= config.single_min_score for entry in candidates):
                continue
            others = [entry.box for entry in strong if entry is not proposal]
            view = make_window_view(proposal.box, others, photo_size, self.preset)
            window = encode(replace(view, prunable=rank >= MAJOR_SUBJECT_COUNT))
            candidates += self._rescore(proposal, window)
            if len(candidates) >= max_count and len(self._select_subjects(candidates)) >= max_count:
                break
        subjects = sorted(self._select_subjects(candidates), key=prominence, reverse=True)
        if keep_best and not subjects:
            subjects = [max(candidates, key=prominence)]
        if len(subjects) == 1 and is_large_subject(subjects[0].box, photo_size):
            return [SubjectCandidate(subjects[0].box, subjects[0].score, scene)]
        return [
            replace(entry, prominence=prominence(entry), prunable=rank >= MAJOR_SUBJECT_COUNT)
            for rank, entry in enumerate(subjects[:max_count])
        ]

    def _select_single(self, boxes: list[ScoredBox], scene: Tokens) -> SubjectCandidate | None:
        config, (best, *others), photo_size = (
            self.config,
            boxes,
            tuple(get_box_size(scene.view.box)),
        )
        if best.score < config.single_min_score or not is_large_subject(best.box, photo_size):
            return None
        if others and others[0].score > config.single_max_second_score:
            return None
        return SubjectCandidate(best.box, best.score, scene, prunable=True)

    def _propose(
        self,
        photo_size: tuple[int, int],
        encode: EncodeFunction,
        proposals: list[ScoredBox],
        max_count: int,
        min_level: int,
    ) -> list[ScoredBox]:
        """Add the candidates of each pyramid level that the previous one calls for."""
        config = self.config
        for level, min_count in enumerate(config.next_level_counts, 1):
            views = self._make_tiles(photo_size, level)
            for view in views:
                boxes = self.head.predict_boxes(encode(view))
                proposals += [
                    entry for entry in boxes if not _is_truncated(entry.box, view, photo_size)
                ]
            proposals = _suppress(proposals, config.max_part_ratio)
            best, patch_size = proposals[0], views[0].patch_size
            is_tiny = get_box_size(best.box).max() < config.tile_below_patches * patch_size
            count = sum(entry.score >= config.min_proposal_score for entry in proposals)
            is_unclear = level == 1 and (is_tiny or best.score < config.tile_below_score)
            is_unclear |= level < min_level and count > 0  # a distractor can hide a small subject
            has_detail = patch_size > PATCH_SIZE  # or else this level took every pixel
            if not (has_detail and (is_unclear or min_count <= count < max_count)):
                break
        return proposals

    def _make_tiles(self, photo_size: tuple[int, int], level: int) -> list[View]:
        """Cover the photo with about `level` ** 2 overlapping tiles, as square as they can be."""
        config, size = self.config, np.array(photo_size)
        stretch = np.sqrt(size / size[::-1]).clip(max=config.max_tile_stretch)
        counts = np.maximum(np.rint(level * stretch), 1).astype(int)
        tile_size = size / (counts - (counts - 1) * config.tile_overlap)
        corners = [step * tile_size * (1 - config.tile_overlap) for step in np.ndindex(*counts)]
        boxes = [
            np.concatenate([np.floor(xy), np.ceil(xy + tile_size).clip(max=size)]) for xy in corners
        ]
        return [View(box, config.fine_grid_size, prunable=True) for box in boxes]

    def _rescore(self, proposal: ScoredBox, window: Tokens) -> list[SubjectCandidate]:
        """Return what the window shows within the proposal, which may be several subjects."""
        weight = self.config.window_weight
        matches = [
            entry
            for entry in self.head.predict_boxes(window)
            if are_inside(get_box_center(entry.box), proposal.box)
            or compute_iou(entry.box, proposal.box) > 0.2
        ]
        return [
            SubjectCandidate(
                entry.box, weight * entry.score + (1 - weight) * proposal.score, window
            )
            for entry in matches or [ScoredBox(proposal.box, 0)]
        ]

    def _select_subjects(self, candidates: Sequence[SubjectCandidate]) -> list[SubjectCandidate]:
        config, distinct = self.config, _suppress(candidates, self.config.max_part_ratio)
        subjects = [entry for entry in distinct if entry.score >= config.min_further_score]
        return subjects or [
            entry for entry in distinct[:1] if entry.score >= config.min_first_score
        ]

    def _compute_prominence(self, photo_size: tuple[int, int], entry: ScoredBox) -> float:
        size_factor = compute_area(entry.box) ** self.config.size_exponent
        distance = np.linalg.norm(get_box_center(entry.box) / photo_size - 0.5)
        return float(entry.score * size_factor * np.exp(-self.config.center_weight * distance))


def _suppress[Entry: ScoredBox](entries: Sequence[Entry], max_part_ratio: float) -> list[Entry]:
    """Return the entries, best first, without those that repeat a better one or a part of it."""
    kept: list[Entry] = []
    boxes = np.empty((len(entries), 4))
    for entry in sorted(entries, key=lambda entry: -entry.score):
        better = boxes[: len(kept)]
        overlaps = find_duplicates(entry.box, better) | find_duplicates(better, entry.box)
        # A far smaller box within another is a subject in front of it, and not a part.
        area_ratios = compute_area(better) / max(compute_area(entry.box), 1e-6)
        is_comparable = np.abs(np.log(area_ratios + 1e-6)) < np.log(max_part_ratio)
        if not (overlaps & is_comparable).any():
            boxes[len(kept)] = entry.box
            kept.append(entry)
    return kept


def _is_truncated(box: Box, tile: View, photo_size: tuple[int, int]) -> bool:
    """Return whether `box` touches an edge of `tile` that is no edge of the photo."""
    is_inner_edge = tile.box != get_image_box(photo_size)
    return bool((is_inner_edge & (np.abs(box - tile.box) < 0.3 * tile.patch_size)).any())
