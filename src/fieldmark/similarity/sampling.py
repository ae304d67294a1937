"""Samples grids for people to judge (Wah et al. 2015, sections 4.1 and 5.2)."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fieldmark.similarity.space import SUBJECT_PART, EmbeddedPoints
from fieldmark.utils.arrays import Array

TILES_PER_GRID = 9

SurveyGrid = tuple[str, list[int]]  # a part, and the photo indices of its reference and tiles


@dataclass(frozen=True)
class SamplingConfig:
    """Settings of a survey."""

    # A tile's class has weight 1 / (rank + rank_offset), ranked by distance to the reference.
    # Grids of unrelated classes say little about the similar ones, which interviews must separate.
    rank_offset: float = 1.5
    draws_per_grid: int = 3 * TILES_PER_GRID  # nearly always leaves nine distinct photos
    subject_fraction: float = 1 / 3  # of the questions; regions share the rest by mean presence
    batch_size: int = 64  # grids of one part that are sampled at a time


CONFIG = SamplingConfig()


class GridSampler:
    """Samples one part's grids by presence, and favors photos that have rarely been judged.

    `presence` and `judged_counts` have shape (photo_count,).
    """

    def __init__(self, points: EmbeddedPoints, presence: Array, judged_counts: Array) -> None:
        self._points, self._presence = points, presence
        self._judged_counts = judged_counts.astype(float)
        classes = points.class_indices
        self._order = np.argsort(classes, kind="stable")
        self._class_bounds = np.searchsorted(classes[self._order], np.arange(classes.max() + 2))
        self._centroids = compute_class_centroids(points)

    def generate_grids(self, rng: np.random.Generator) -> Iterator[list[int]]:
        """Yield photo indices without end: a reference, then up to nine tiles in random order."""
        while True:
            weights = self._presence / (1 + self._judged_counts) ** 2
            weights /= weights.sum()
            references = rng.choice(len(weights), CONFIG.batch_size, p=weights)
            cdf = np.concatenate([[0], weights[self._order].cumsum()])
            starts, masses = cdf[self._class_bounds[:-1]], np.diff(cdf[self._class_bounds])
            classes = self._sample_classes(references, np.flatnonzero(masses > 0), rng)
            quantiles = starts[classes] + masses[classes] * rng.uniform(0.001, 0.999, classes.shape)
            draws = np.column_stack([references, self._order[np.searchsorted(cdf, quantiles) - 1]])
            grids = [self._deduplicate(row, rng) for row in draws.tolist()]
            np.add.at(self._judged_counts, np.concatenate(grids), 1)
            yield from grids

    def _sample_classes(self, references: Array, classes: Array, rng: np.random.Generator) -> Array:
        """Return (reference_count, draws_per_grid) of `classes`, mostly near each reference."""
        distances = self._points[references].compute_squared_distances(self._centroids[classes])
        weights = 1 / (np.arange(len(classes)) + CONFIG.rank_offset)
        shape = len(references), CONFIG.draws_per_grid
        ranks = rng.choice(len(classes), shape, p=weights / weights.sum())
        return classes[np.take_along_axis(distances.argsort(axis=1), ranks, axis=1)]

    def _deduplicate(self, draws: list[int], rng: np.random.Generator) -> list[int]:
        """Return a grid of distinct photos, filled up at random if `draws` has too few."""
        if len(set(draws)) <= TILES_PER_GRID:
            draws += rng.permutation(np.flatnonzero(self._presence))[: TILES_PER_GRID + 1].tolist()
        reference, *tiles = list(dict.fromkeys(draws))[: TILES_PER_GRID + 1]
        rng.shuffle(tiles)
        return [reference, *tiles]


def compute_class_centroids(points: EmbeddedPoints) -> EmbeddedPoints:
    """Return the mean of each class's points."""
    class_sizes = np.bincount(points.class_indices).clip(min=1)

    def average_by_class(values: Array) -> Array:
        return (np.bincount(points.class_indices, values) / class_sizes).astype(np.float32)

    positions = np.column_stack([average_by_class(axis) for axis in points.positions.T])
    depths, bias = average_by_class(points.depths), average_by_class(points.bias)
    return EmbeddedPoints(positions, np.arange(len(class_sizes)), depths, bias)


def interleave_parts(
    presence_by_part: Mapping[str, Array],
    generate_grids: Callable[[str], Iterator[list[int]]],
    rng: np.random.Generator,
) -> Iterator[SurveyGrid]:
    """Yield grids for learning similarity without end, each of a random part."""
    parts = list(presence_by_part)
    is_subject = np.array(parts) == SUBJECT_PART
    weights = np.where(is_subject, 0, [presence.mean() for presence in presence_by_part.values()])
    weights *= (1 - CONFIG.subject_fraction) / max(weights.sum(), 1e-9)
    weights += CONFIG.subject_fraction * is_subject
    generators = list(map(generate_grids, parts))
    while True:
        for index in rng.choice(len(parts), CONFIG.batch_size, p=weights / weights.sum()):
            yield parts[index], next(generators[index])


def generate_study_grids(
    presence_by_part: Mapping[str, Array], count: int, rng: np.random.Generator
) -> Iterator[SurveyGrid]:
    """Yield `count` grids in two passes, so that each is asked once by region and once whole.

    The photos come from the top half of a region's presence, independent of any model.
    """
    parts, photo_count, grids = list(presence_by_part), TILES_PER_GRID + 1, []
    for index in rng.integers(len(parts), size=count).tolist():
        presence = presence_by_part[parts[index]]
        ranked = np.argsort(-presence, kind="stable")[: np.count_nonzero(presence)]
        top_half = ranked[: max(len(ranked) // 2, photo_count)]
        grids.append((parts[index], rng.permutation(top_half)[:photo_count].tolist()))
    for pass_index in range(2):
        for index, (part, grid) in enumerate(grids):
            yield part if (index + pass_index) % 2 else SUBJECT_PART, grid
