"""Finds the training subjects that are probably mislabelled, and near-duplicate photos."""

from dataclasses import asdict

import numpy as np

from fieldmark.classification.cross_validation import (
    LabelQuality,
    cross_validate,
    estimate_label_quality,
)
from fieldmark.classification.kernel_ridge import fit_kernel_ridge
from fieldmark.classification.near_duplicates import (
    compute_descriptors,
    compute_duplicate_threshold,
    find_nearest_predecessors,
)
from fieldmark.results import Record, Tile
from fieldmark.storage.gallery import Gallery, stack_features
from fieldmark.storage.guide_files import FEATURES_FILE
from fieldmark.storage.manifest import BASE_PARTS, Manifest, list_view_parts
from fieldmark.utils.arrays import Array
from fieldmark.utils.cache import Arrays, compute_digest, load_or_compute

AUDIT_VERSION = 4  # invalidates the cached audits when the classifier or `LabelQuality` changes
EXAMPLES_PER_CLASS = 2


class Suspect(Tile):
    """A training subject whose label is in doubt. The probabilities are out-of-fold."""

    probability: float  # of its label
    suggested: str
    suggested_probability: float
    like_label: list[Tile]  # its nearest neighbours in its own class
    like_suggested: list[Tile]  # and in the suggested class


class Duplicate(Record):
    """Two training photos that are nearly identical."""

    first: Tile
    second: Tile
    likeness: float  # the cosine similarity of their features


class Audit(Record):
    """A guide's probable label errors and near-duplicates."""

    photos: int  # counts subjects
    mislabelled: list[Suspect]  # the subject that fits its label least comes first
    duplicates: list[Duplicate]  # the most similar pair comes first


def audit_gallery(manifest: Manifest, gallery: Gallery, top: int | None) -> Audit:
    """Audit the labels and photos that no person has confirmed.

    With `top`, list that many of the subjects that fit their labels least, suspect or not.
    """
    if top is not None and top < 0:
        raise ValueError(f"`top` must be at least 0, got {top}.")
    quality = _load_label_quality(manifest, gallery)
    labels = [guide_class.name for guide_class in manifest.classes]
    descriptors = compute_descriptors(stack_features(gallery.features_by_part, BASE_PARTS))
    ranking = [
        index
        for index in quality.ranking.tolist()
        if not gallery.photos[index].confirmed and quality.alternative_probability[index]
    ]
    is_suspect = quality.is_suspect
    listed = [index for index in ranking if is_suspect[index]] if top is None else ranking[:top]

    def find_neighbors(index: int, class_index: int) -> list[Tile]:
        """Return the most similar other subjects of a class, with suspects ranked last."""
        indices = np.array(gallery.indices_by_label[labels[class_index]])
        indices = indices[indices != index]
        order = np.lexsort([-descriptors[indices] @ descriptors[index], is_suspect[indices]])
        return [gallery.get_tile(other, "subject") for other in indices[order[:EXAMPLES_PER_CLASS]]]

    suspects = [
        Suspect(
            **dict(gallery.get_tile(index, "subject")),
            probability=quality.label_probability[index],
            suggested=labels[quality.alternative_class[index]],
            suggested_probability=quality.alternative_probability[index],
            like_label=find_neighbors(index, gallery.class_indices[index]),
            like_suggested=find_neighbors(index, quality.alternative_class[index]),
        )
        for index in listed
    ]
    duplicates = _find_duplicates(gallery, descriptors)
    return Audit(photos=len(gallery.photos), mislabelled=suspects, duplicates=duplicates)


def _load_label_quality(manifest: Manifest, gallery: Gallery) -> LabelQuality:
    """Cross-validate the classifier, or read the result from the cache."""
    # Exporters import this module's records, and must not load the training code.
    from fieldmark.training.classification import TrainingSet, select_classifier

    def compute_arrays() -> Arrays:
        embeddings = gallery.features_by_part
        data = TrainingSet.from_gallery(embeddings, gallery.photos, manifest.classes)
        weights, fit = select_classifier(manifest.preset, manifest.regions, data.class_count)
        features, fit = stack_features(embeddings, manifest.parts), fit or fit_kernel_ridge
        scores = cross_validate(features, data.labels, data.class_count, weights, data.folds, fit)
        view_features = stack_features(embeddings, list_view_parts(manifest.regions))
        return asdict(estimate_label_quality(scores, view_features, data.labels, data.folds))

    gallery.require_photos()
    inputs = manifest.files[FEATURES_FILE], manifest.parts, gallery.class_indices.tobytes()
    arrays = load_or_compute("audits", compute_digest(AUDIT_VERSION, *inputs), compute_arrays)
    return LabelQuality(**arrays)


def _find_duplicates(gallery: Gallery, descriptors: Array) -> list[Duplicate]:
    """Return the pairs of different photos that no person has marked as distinct."""
    neighbors, distances = find_nearest_predecessors(descriptors)
    threshold = compute_duplicate_threshold(descriptors, gallery.class_indices)
    candidates, duplicates = np.flatnonzero(distances < threshold), []
    for index in candidates[np.argsort(distances[candidates], kind="stable")]:
        first, second = gallery.photos[neighbors[index]], gallery.photos[index]
        is_distinct = first.id in second.distinct_from or second.id in first.distinct_from
        if not is_distinct and first.copy_id != second.copy_id:
            tiles = gallery.get_tile(neighbors[index], "scene"), gallery.get_tile(index, "scene")
            similarity = 1 - distances[index]
            duplicates.append(Duplicate(first=tiles[0], second=tiles[1], likeness=similarity))
    return duplicates
