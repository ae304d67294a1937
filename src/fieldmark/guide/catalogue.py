"""Read-only views of a guide: its classes, its regions, a similarity map and class comparisons."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fieldmark.classification.lda import compute_d_prime, compute_principal_axes
from fieldmark.errors import FieldmarkError
from fieldmark.results import Record, Tile
from fieldmark.similarity.sampling import compute_class_centroids
from fieldmark.similarity.space import SUBJECT_PART
from fieldmark.storage.gallery import Gallery
from fieldmark.storage.manifest import Manifest
from fieldmark.utils.arrays import Array
from fieldmark.utils.names import resolve_name

if TYPE_CHECKING:
    from fieldmark.interview.region_metrics import RegionMetrics

CLASS_EXAMPLE_COUNT = 3
REGION_EXAMPLE_COUNT = 8
COMPARISON_EXAMPLE_COUNT = 3  # per class and part
SIMILAR_CLASS_COUNT = 6
MAP_COLUMNS, MAP_ROWS = 18, 12


class ClassSummary(Record):
    """A class with its most typical subjects."""

    label: str
    examples: list[Tile]


class ClassPage(Record):
    """A class with all its subjects and its most similar classes."""

    label: str
    photos: list[Tile]  # the most typical first
    look_alikes: list[str]  # the most similar first


class RegionSummary(Record):
    """A region with its most confident detections."""

    name: str
    share: float  # the fraction of the training subjects that show it
    from_keypoints: bool
    close_up: bool
    examples: list[Tile]


class MapCell(Record):
    """An occupied cell of a similarity map."""

    column: int
    row: int
    tile: Tile


class SimilarityMap(Record):
    """Training subjects on a grid, with similar ones close together."""

    columns: int
    rows: int
    cells: list[MapCell]


class Difference(Record):
    """How two classes differ in one part."""

    part: str  # "subject", or the name of a region
    separation: float | None  # d', or None if either class has fewer than two examples
    first: list[Tile]  # the most typical first
    second: list[Tile]


class Comparison(Record):
    """How two classes differ as whole subjects and in each region."""

    first: str
    second: str
    subject: Difference
    regions: list[Difference]  # the most discriminative first


class Catalogue:
    """Summarizes a gallery. Only `page` and `map` call `get_metrics`, which is slow at first."""

    def __init__(
        self, manifest: Manifest, gallery: Gallery, get_metrics: Callable[[], RegionMetrics]
    ) -> None:
        self._manifest, self._gallery, self._get_metrics = manifest, gallery, get_metrics
        self._labels = [guide_class.name for guide_class in manifest.classes]

    @cached_property
    def classes(self) -> list[ClassSummary]:
        """A summary of each class."""
        rankings = map(self._rank_by_typicality, self._labels)
        return [
            ClassSummary(label=label, examples=self._list_tiles(indices[:CLASS_EXAMPLE_COUNT]))
            for label, indices in zip(self._labels, rankings, strict=True)
        ]

    @cached_property
    def regions(self) -> list[RegionSummary]:
        """A summary of each region."""
        gallery = self._gallery
        return [
            RegionSummary(
                name=region.name,
                share=len(ranked := gallery.rank_detections(region.id)) / len(gallery.photos),
                from_keypoints=bool(region.keypoints),
                close_up=region.close_up,
                examples=self._list_tiles(ranked[:REGION_EXAMPLE_COUNT], region.id),
            )
            for region in self._manifest.regions
        ]

    def page(self, label: str) -> ClassPage:
        """Return a class's subjects, and its nearest classes under the whole-subject metric."""
        label = resolve_name(label, self._labels, "class")
        class_index = self._labels.index(label)
        centroids = compute_class_centroids(self._get_metrics().get_metric(SUBJECT_PART).points)
        distances = centroids[class_index : class_index + 1].compute_squared_distances(centroids)[0]
        nearest = [self._labels[index] for index in distances.argsort() if index != class_index]
        tiles = self._list_tiles(self._rank_by_typicality(label))
        return ClassPage(label=label, photos=tiles, look_alikes=nearest[:SIMILAR_CLASS_COUNT])

    def map(self, region: str | None = None) -> SimilarityMap:
        """Lay the subjects out on the first two principal components of a part's metric.

        Each cell shows the subject that is nearest to its center and most clearly shows the part.
        """
        metrics = self._get_metrics()
        part = metrics.resolve_part(region)
        metric, cells = metrics.get_metric(part), []
        if len(indices := np.flatnonzero(metric.presence)):
            positions = metric.points.positions[indices]
            positions = positions - positions.mean(axis=0)
            xy = positions @ compute_principal_axes(positions.T @ positions, 2)[:, ::-1]
            xy = (xy - xy.min(axis=0)) / (np.ptp(xy, axis=0) + 1e-9)
            xy *= np.array([MAP_COLUMNS, MAP_ROWS]) - 1
            cell_xy = xy.round().astype(int)
            order = np.argsort(np.linalg.norm(xy - cell_xy, axis=1) - metric.presence[indices])
            for selected in order[np.unique(cell_xy[order], axis=0, return_index=True)[1]]:
                column, row = cell_xy[selected].tolist()
                tile = self._gallery.get_tile(indices[selected], part)
                cells.append(MapCell(column=column, row=row, tile=tile))
        return SimilarityMap(columns=MAP_COLUMNS, rows=MAP_ROWS, cells=cells)

    def compare(self, first: str, second: str) -> Comparison:
        """Compare two classes, part by part."""
        first, second = (resolve_name(label, self._labels, "class") for label in (first, second))
        if first == second:
            raise FieldmarkError(f"Both names mean {first!r}. Give two different classes.")

        def compare_part(part: str, name: str) -> Difference:
            ranked = [self._rank_by_typicality(label, part) for label in (first, second)]
            features = self._gallery.features_by_part[part]
            separation = compute_d_prime(
                *(features[np.sort(rows)].astype(np.float32) for rows in ranked)
            )
            tiles = [self._list_tiles(rows[:COMPARISON_EXAMPLE_COUNT], part) for rows in ranked]
            return Difference(part=name, separation=separation, first=tiles[0], second=tiles[1])

        differences = [compare_part(region.id, region.name) for region in self._manifest.regions]
        visible = [entry for entry in differences if entry.first or entry.second]
        visible.sort(key=lambda difference: -(difference.separation or 0))
        subject = compare_part(SUBJECT_PART, SUBJECT_PART)
        return Comparison(first=first, second=second, subject=subject, regions=visible)

    def _rank_by_typicality(self, label: str, part: str = SUBJECT_PART) -> Array:
        """Return a class's subjects that show `part`, by descending similarity to their mean."""
        indices = np.array(self._gallery.indices_by_label[label])
        embeddings = self._gallery.features_by_part[part][indices].astype(np.float32)
        is_present = embeddings.any(axis=1)
        return indices[is_present][np.argsort(-embeddings[is_present] @ embeddings.sum(axis=0))]

    def _list_tiles(self, indices: Iterable[int], part: str = SUBJECT_PART) -> list[Tile]:
        return [self._gallery.get_tile(index, part) for index in indices]
