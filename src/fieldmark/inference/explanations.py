"""Explains a prediction by each part's score term, and the training crops nearest to that part."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from fieldmark.inference.head import ClassificationHead, ClassPrediction
from fieldmark.inference.pipeline import InstanceFeatures
from fieldmark.results import Evidence, Explanation, Tile
from fieldmark.storage.gallery import Gallery
from fieldmark.storage.manifest import BASE_PARTS, Manifest
from fieldmark.utils.arrays import Array

MIN_GAP_FRACTION = 0.5  # of the prediction's score gap, which must remain with the close-up
EXAMPLES_PER_CLASS = 2  # for each part


class Explainer:
    """Attributes the score gap between two classes to the parts."""

    def __init__(self, manifest: Manifest, head: ClassificationHead, gallery: Gallery) -> None:
        self._manifest, self._head, self._gallery = manifest, head, gallery
        self._get_projected_class = lru_cache(maxsize=256)(self._project_class)

    def explain_prediction(
        self, instance: InstanceFeatures, prediction: ClassPrediction, first: int, second: int
    ) -> Explanation:
        """Return each part's score gap between two class indices, scaled to their log odds."""
        log_odds = prediction.log_probabilities[first] - prediction.log_probabilities[second]
        gaps = self._compute_gaps(instance, first, second)
        score_gap = prediction.scores[first] - prediction.scores[second]
        # A prediction may have preceded the close-up. One that contradicts it is left out.
        if gaps.sum() * score_gap < MIN_GAP_FRACTION * score_gap**2:
            close_up_ids = [region.id for region in self._manifest.regions if region.close_up]
            zeros = dict.fromkeys(close_up_ids, np.zeros_like(instance.embeddings["subject"]))
            instance = replace(instance, embeddings=instance.embeddings | zeros)
            gaps = self._compute_gaps(instance, first, second)
        features, classifier = instance.stack_embeddings(), self._head.classifier
        shares = gaps * (log_odds / gaps.sum() if gaps.sum() else 1)
        labels = [self._manifest.classes[index].name for index in (first, second)]
        projected = classifier.project(features[None])[0]
        part_names = [*BASE_PARTS, *(region.name for region in self._manifest.regions)]
        evidence = [
            Evidence(
                part=part_names[index],
                share=shares[index],
                like_first=self._find_nearest_tiles(projected[index], index, labels[0]),
                like_second=self._find_nearest_tiles(projected[index], index, labels[1]),
            )
            for index in np.argsort(-np.abs(shares), kind="stable")
            if features[index].any() and classifier.part_weights[index]
        ]
        return Explanation(first=labels[0], second=labels[1], gap=log_odds, parts=evidence)

    def _compute_gaps(self, instance: InstanceFeatures, first: int, second: int) -> Array:
        scores = self._head.compute_part_scores(instance.embeddings, [first, second]).astype(float)
        return scores[:, 0] - scores[:, 1]

    def _find_nearest_tiles(self, query: Array, part_index: int, label: str) -> list[Tile]:
        if not self._gallery.has_photos:
            return []
        candidates = self._get_projected_class(label)[:, part_index]
        present = np.flatnonzero(candidates.any(axis=1))
        ranking = np.argsort(-np.einsum("nd,d->n", candidates[present], query))
        indices, part = self._gallery.indices_by_label[label], self._manifest.parts[part_index]
        nearest = present[ranking[:EXAMPLES_PER_CLASS]]
        return [self._gallery.get_tile(indices[row], part) for row in nearest]

    def _project_class(self, label: str) -> Array:
        features = self._gallery.get_features(self._gallery.indices_by_label[label])
        return self._head.classifier.project(features)
