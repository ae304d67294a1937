"""Simulated users, and the test subjects that they answer about.

Subject indices cover the guide's training photos first, and then the test photos.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from fieldmark.datasets.formats.cub import ClassAttributes, read_attributes
from fieldmark.datasets.records import Collection, Entry, group_by_photo
from fieldmark.errors import CollectionError, PhotoError
from fieldmark.evaluation.evaluate import match_labels
from fieldmark.guide.guide import Guide
from fieldmark.inference.embeddings import Embedding
from fieldmark.interview.region_metrics import InterviewIndex, RegionMetrics
from fieldmark.interview.strategies import Display
from fieldmark.similarity.sampling import compute_class_centroids
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import are_inside
from fieldmark.utils.cache import compute_digest
from fieldmark.utils.progress import log, track_progress

# The last word of a keypoint's name, and the words in the names of the attributes that it shows.
KEYPOINT_ATTRIBUTE_WORDS = [
    (
        {"beak", "crown", "forehead", "eye", "nape", "throat"},
        {"bill", "crown", "forehead", "eye", "nape", "throat", "head"},
    ),
    ({"breast", "belly"}, {"breast", "belly", "underparts"}),
    ({"back"}, {"back", "upperparts"}),
    *(({word}, {word}) for word in ("wing", "tail", "leg")),
]


@dataclass(frozen=True)
class UserConfig:
    """The choice model of the independent user."""

    pick_count: int = 3
    noise: float = 1.0  # divides `inverse_temperature` and multiplies `lapse_rate`
    # Set so that the user picks the same species about as often as people (docs/interviews.md).
    inverse_temperature: float = 18.0
    lapse_rate: float = 0.05
    pair_count: int = 4000  # random photo pairs, whose mean distance normalizes all distances


class User(Protocol):
    """A source of answers to similarity questions."""

    def answer(self, subject_index: int, display: Display, rng: np.random.Generator) -> list[int]:
        """Return the picked tile indices, most similar first, or none for "can't tell"."""


@dataclass(frozen=True)
class IndependentUser:
    """A user who compares CUB's attributes, and so is independent of the guide's features."""

    attributes: Array  # (subject_count, attribute_count)
    is_visible: Array  # (subject_count, keypoint_count)
    is_in_tile: Array  # (metric_count, train_count, keypoint_count): visible and inside the box
    keypoint_attributes: Array  # (keypoint_count, attribute_count), boolean
    config: UserConfig
    _mean_distances: dict[bytes, float] = field(default_factory=dict)

    def answer(self, subject_index: int, display: Display, rng: np.random.Generator) -> list[int]:
        """Pick by Euclidean distance over the attributes that the tiles show."""
        config, mask = self.config, self._get_attribute_mask(display)
        if not (mask & self.keypoint_attributes[self.is_visible[subject_index]]).any():
            return []
        differences = self.attributes[display.photo_indices] - self.attributes[subject_index]
        distances, mean_distance = np.sqrt(differences**2 @ mask), self._get_mean_distance(mask)
        utilities = -config.inverse_temperature / config.noise * distances / mean_distance
        return _sample_picks(utilities, config.lapse_rate * config.noise, config.pick_count, rng)

    def _get_attribute_mask(self, display: Display) -> Array:
        """Select the attributes of the keypoints in half of the tiles, and of the commonest one."""
        if display.metric_index == 0:
            return np.ones(self.keypoint_attributes.shape[1], bool)
        counts = self.is_in_tile[display.metric_index, display.photo_indices].sum(axis=0)
        keypoint_mask = 2 * counts >= len(display.photo_indices)
        keypoint_mask[counts.argmax()] = counts.any()
        return np.asarray(self.keypoint_attributes[keypoint_mask].any(axis=0))

    def _get_mean_distance(self, mask: Array) -> float:
        if (key := mask.tobytes()) not in self._mean_distances:
            rng, train_count = np.random.default_rng(0), self.is_in_tile.shape[1]
            pairs = rng.integers(train_count, size=(2, self.config.pair_count))
            first, second = self.attributes[:, mask][pairs]
            distances = np.linalg.norm(first - second, axis=1)
            self._mean_distances[key] = max(float(distances.mean()), 1e-9)
        return self._mean_distances[key]


class PaperUser:
    """A user who samples equation 4 of Wah et al. 2015 at the centroid of the true class.

    That is the guide's own response model, so the results are optimistic.
    """

    def __init__(self, index: InterviewIndex, class_indices: Array) -> None:
        self._metrics, self._class_indices = index.metrics, class_indices
        self._centroids = [compute_class_centroids(metric.points) for metric in index.metrics]

    def answer(self, subject_index: int, display: Display, rng: np.random.Generator) -> list[int]:
        """Pick one tile."""
        metric = self._metrics[display.metric_index]
        centroid = self._centroids[display.metric_index][self._class_indices[subject_index, None]]
        utilities = metric.compute_utility(display.photo_indices, centroid)
        return _sample_picks(utilities[:, 0], metric.response.lapse, 1, rng)


@dataclass(frozen=True)
class SubjectSample:
    """Embedded test subjects in random order, so that any prefix is a random sample."""

    collection: Collection
    entries: list[Entry]
    embeddings: list[Embedding]
    class_indices: Array
    unreadable_count: int


def sample_subjects(
    guide: Guide, collection: Collection, limit: int | None, seed: int
) -> SubjectSample:
    """Embed up to `limit` test photos that each show a single subject of a class of `guide`."""
    index_by_class = {label: index for index, label in enumerate(guide.info.classes)}
    groups = group_by_photo(collection.select_test_split().entries)
    entries = [group[0] for group in groups if len(group) == 1]
    class_by_label = match_labels((entry.label for entry in entries), index_by_class)
    entries = [entry for entry in entries if class_by_label[entry.label] in index_by_class]
    order = np.random.default_rng(seed).permutation(len(entries))
    entries = [entries[index] for index in order[:limit]]
    paths = (entry.path for entry in entries)
    outcomes = track_progress(guide.embedder.embed_photos(paths), "Reading", len(entries))
    readable, embeddings = [], []
    for entry, outcome in zip(entries, outcomes, strict=True):
        if isinstance(outcome, PhotoError):
            log.warning("%s", outcome)
        else:
            readable.append(entry)
            embeddings.append(outcome)
    if not readable:
        raise CollectionError(
            f"{collection.root} has no readable test photo with a single subject of a known class. "
            "Name the class directories as `fieldmark info` lists them."
        )
    indices = np.array([index_by_class[class_by_label[entry.label]] for entry in readable])
    return SubjectSample(collection, readable, embeddings, indices, len(entries) - len(readable))


def create_independent_user(
    guide: Guide, sample: SubjectSample, config: UserConfig, seed: int
) -> IndependentUser | str:
    """Return the independent user, or the reason why the collection cannot provide one."""
    collection = sample.collection
    class_attributes = read_attributes(collection.root)
    if not class_attributes or not collection.skeleton:
        return "The collection has no attributes and keypoints"
    entry_by_name = {entry.name: entry for entry in collection.entries}
    if any(photo.name not in entry_by_name for photo in guide.album.photos):
        return "The guide has photos that the collection lacks"
    entries = [*(entry_by_name[photo.name] for photo in guide.album.photos), *sample.entries]
    keypoint_names = collection.skeleton.keypoint_names
    attributes = []
    points = np.zeros((len(entries), len(keypoint_names), 2))
    is_visible = np.zeros(points.shape[:2], bool)
    for index, entry in enumerate(entries):
        rng = np.random.default_rng([seed, int(compute_digest(entry.name), 16)])
        attributes.append(rng.binomial(2, class_attributes.frequencies[entry.label]) / 2)
        if entry.annotation:
            points[index], is_visible[index] = entry.annotation.points, entry.annotation.visible
    return IndependentUser(
        np.array(attributes, np.float32),
        is_visible,
        _find_keypoints_in_tiles(guide.region_metrics, points, is_visible),
        _map_keypoints_to_attributes(keypoint_names, class_attributes),
        config,
    )


def _find_keypoints_in_tiles(metrics: RegionMetrics, points: Array, is_visible: Array) -> Array:
    gallery = metrics.gallery
    is_in_tile = np.zeros((len(metrics.parts), len(gallery.photos), points.shape[1]), bool)
    for rows, part in zip(is_in_tile, metrics.parts, strict=True):
        for index in np.flatnonzero(gallery.get_presence(part)).tolist():
            box = np.array(gallery.get_box(index, part))
            rows[index] = is_visible[index] & are_inside(points[index], box)
    return is_in_tile


def _map_keypoints_to_attributes(
    keypoint_names: Sequence[str], class_attributes: ClassAttributes
) -> Array:
    attribute_words = [set(name.split("::")[0].split("_")) for name in class_attributes.names]
    rows = []
    for name in keypoint_names:
        groups = (words for keys, words in KEYPOINT_ATTRIBUTE_WORDS if name.split()[-1] in keys)
        shown_words = next(groups, set())
        rows.append([bool(words & shown_words) for words in attribute_words])
    return np.array(rows)


def _sample_picks(
    utilities: Array, lapse_rate: float, pick_count: int, rng: np.random.Generator
) -> list[int]:
    """Sample without replacement from a softmax (Gumbel-top-k), or uniformly on a lapse."""
    scores = utilities * (rng.random() >= lapse_rate) + rng.gumbel(size=len(utilities))
    return np.argsort(-scores)[:pick_count].tolist()
