"""Open-set scoring: whether a subject is of an unknown class, or out of distribution altogether."""

import math
from dataclasses import dataclass, field

import numpy as np

from fieldmark.classification import near_duplicates
from fieldmark.classification.lda import compute_scatter_matrices
from fieldmark.utils.arrays import Array, l2_normalize, sigmoid

MIN_SUBJECT_SIMILARITY = 0.65  # the nearest-neighbor score that 99% of CUB's training birds reach
MAX_NEIGHBOR_EXEMPLARS = 1000  # but every class keeps one
MAX_NEIGHBOR_QUERIES = 500  # for the median similarity
EPSILON = 1e-6


@dataclass(frozen=True)
class OpenSetConfig:
    # Mahalanobis terms, added to the log of the top score. The ratio detects a close relative of a
    # class, and the distance a subject far from all. Chosen on CUB's training photos, for 2 to 180
    # classes.
    ratio_weight: float = 5.0
    distance_weight: float = 0.35

    known_recall: float = 0.95  # the fraction of out-of-fold photos that pass the novelty threshold
    median_log_odds: float = 3.0  # gives the median out-of-fold photo a novelty of 0.05
    # Of the top score, from guides with one to four photos of each bird or flower.
    fallback_threshold_and_median: tuple[float, float] = (0.6, 2.0)
    min_top_score: float = 0.02

    # The domain gate's threshold over the median training cosine. Under 0.1% of CUB's training
    # photos fall below it, even with only three other species; dishes and background reach 0.2.
    domain_relative_threshold: float = 0.33
    # For subjects that vary more than birds, the threshold lies below this quantile of the training
    # cosines, by `domain_margin` times its distance from the median.
    domain_quantile: float = 0.001
    domain_margin: float = 0.35
    # A detection under this score needs this cosine to the mean direction. Both were chosen
    # on Kinmen's training photos and crops of their background.
    weak_detection_score: float = 0.6
    weak_detection_min_cosine: float = 0.45

    # Where all photos are similar, so is their background, which lies at this multiple of the
    # median nearest-neighbor distance.
    background_distance_ratio: float = 7.5
    min_median_similarity: float = 0.3  # for a few photos that are all dissimilar


CONFIG = OpenSetConfig()


@dataclass(frozen=True)
class MahalanobisScorer:
    """The relative Mahalanobis distance of Ren et al. 2021, as a ratio.

    It uses every feature direction, and so detects anomalies that the classifier's LDA projection
    discards. `features` has shape (parts, embed_dim), with zeros for a missing part.
    """

    centers: Array = field(metadata={"alias": "centres"})  # (parts, embed_dim)
    # (parts, embed_dim, embed_dim): rows along which the within-class variance is 1
    whitening_axes: Array = field(metadata={"alias": "axes"})
    total_variances: Array = field(metadata={"alias": "spreads"})  # (parts, embed_dim), whitened
    class_means: Array = field(metadata={"alias": "means"})  # (classes, parts, embed_dim), whitened

    def score_features(self, features: Array, class_index: int) -> float:
        """Return a score that rises as the features approach the class."""
        whitened, has_part = self._whiten(features)
        to_all = (whitened**2 / self.total_variances[has_part].clip(min=1)).mean() + EPSILON
        to_class = ((whitened - self.class_means[class_index, has_part]) ** 2).mean() + EPSILON
        ratio_term = CONFIG.ratio_weight * np.log(to_all / to_class)
        return float(ratio_term - CONFIG.distance_weight * np.log(to_class))

    def compute_squared_distance(self, features: Array, class_index: int) -> float:
        """Return the squared Mahalanobis distance to the class mean."""
        whitened, has_part = self._whiten(features)
        return float(((whitened - self.class_means[class_index, has_part]) ** 2).sum())

    def _whiten(self, features: Array) -> tuple[Array, Array]:
        has_part = np.asarray(features.any(axis=1))
        whitened = np.einsum("pw,paw->pa", features - self.centers, self.whitening_axes)
        return whitened[has_part], has_part


def fit_mahalanobis_scorer(features: Array, labels: Array, class_count: int) -> MahalanobisScorer:
    """Fit on (photos, parts, embed_dim) features. A class that lacks a part lies at its center."""
    from scipy.linalg import eigh  # slow to import, and inference does not need it

    shape = features.shape[1:]
    centers, variances = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
    axes = np.zeros((*shape, shape[-1]), np.float32)
    means = np.zeros((class_count, *shape), np.float32)
    for part_index, has_part in enumerate(features.any(axis=-1).T):
        if has_part.any():
            embeddings = features[has_part, part_index].astype(np.float32)
            scatter = compute_scatter_matrices(embeddings, labels[has_part])
            eigenvalues, eigenvectors = eigh(scatter.between, scatter.shrunk_within)
            centers[part_index], axes[part_index] = scatter.center, eigenvectors.T
            variances[part_index] = 1 + eigenvalues
            centered_means = scatter.class_means - scatter.center
            means[scatter.class_indices, part_index] = centered_means @ eigenvectors
    return MahalanobisScorer(centers, axes, variances, means)


@dataclass(frozen=True)
class NoveltyScorer:
    """A sigmoid of familiarity: the log of the top class score plus its Mahalanobis score."""

    threshold: float  # the familiarity at which novelty is 0.5
    scale: float = field(metadata={"alias": "spread"})
    uses_mahalanobis: bool = field(metadata={"alias": "heeds_closeness"})

    def __post_init__(self) -> None:
        if not self.scale > 0:
            raise ValueError(f"spread must be above 0, got {self.scale}")  # its name in a manifest

    def compute_novelty(self, scores: Array, mahalanobis_scores: Array | float) -> Array:
        """Return a novelty in [0, 1] for each row of (..., classes) scores."""
        familiarity = _compute_familiarity(scores, self.uses_mahalanobis * mahalanobis_scores)
        return sigmoid((self.threshold - familiarity) / self.scale)


def fit_novelty_scorer(scores: Array, mahalanobis_scores: Array) -> NoveltyScorer:
    """Fit on out-of-fold (photos, classes) scores and (photos,) Mahalanobis scores.

    Fewer than 19 photos cannot estimate the 5% quantile, and get a fixed threshold.
    """
    familiarities = np.sort(_compute_familiarity(scores, mahalanobis_scores))
    rank = math.floor(round((1 - CONFIG.known_recall) * (len(familiarities) + 1), 9))
    if rank:
        threshold, median = familiarities[rank - 1], np.median(familiarities)
    else:
        threshold, median = np.log(CONFIG.fallback_threshold_and_median)
    scale = max(float(median - threshold) / CONFIG.median_log_odds, 1e-3)
    return NoveltyScorer(float(threshold), scale, uses_mahalanobis=rank > 0)


def _compute_familiarity(scores: Array, mahalanobis_scores: Array | float) -> Array:
    top_scores = scores.max(axis=-1).astype(float).clip(min=CONFIG.min_top_score)
    return np.log(top_scores) + mahalanobis_scores


@dataclass(frozen=True)
class DomainGate:
    """A class-agnostic test of whether a subject is in the guide's domain, such as birds.

    It uses pooled patch tokens: those of wings, legs and tails are similar across birds, even
    where the class tokens have nothing in common.
    """

    mean_direction: Array = field(metadata={"alias": "typical"})  # (embed_dim,), of norm 1
    threshold: Array  # (1,): the minimum cosine

    def is_in_domain(self, region_features: Array, min_cosine: float = -1) -> bool:
        """Test pooled features of shape (regions, embed_dim). Background shows no region."""
        cosine = l2_normalize(region_features.sum(axis=0)) @ self.mean_direction
        return bool(cosine >= max(self.threshold[0], min_cosine) and region_features.any())


def fit_domain_gate(region_features: Array) -> DomainGate:
    """Fit on (photos, regions, embed_dim) features, by each cosine to the leave-one-out mean."""
    descriptors = l2_normalize(region_features.sum(axis=1, dtype=np.float32))
    has_region = descriptors.any(axis=1)
    descriptors = descriptors[has_region | ~has_region.any()]
    total = descriptors.sum(axis=0)
    cosines = (descriptors * l2_normalize(total - descriptors)).sum(axis=1)
    low, median = np.quantile(cosines, [CONFIG.domain_quantile, 0.5], method="lower")
    below_training = low - CONFIG.domain_margin * (median - low)
    threshold = min(CONFIG.domain_relative_threshold * median, below_training)
    return DomainGate(l2_normalize(total), np.array([threshold], np.float32))


@dataclass(frozen=True)
class NearestNeighborScorer:
    """The class-agnostic similarity of a view to the training subjects."""

    exemplars: Array = field(metadata={"alias": "examples"})  # (exemplars, embed_dim), of norm 1
    # (1,): the median cosine from a training subject to its nearest neighbor
    median_similarity: Array = field(metadata={"alias": "usual"})

    def score_embedding(self, embedding: Array) -> float:
        """Return the rescaled cosine similarity of an (embed_dim,) class token to its neighbor.

        It is 1 at the median training similarity, and 0 at the similarity of background.
        """
        cosine = np.einsum("ew,w->e", self.exemplars, l2_normalize(embedding)).max()
        median = self.median_similarity[0]
        background = max(1 - CONFIG.background_distance_ratio * (1 - median), 0)
        return float((cosine - background) / (median - background))


def fit_nearest_neighbor_scorer(embeddings: Array, labels: Array) -> NearestNeighborScorer:
    """Fit on the (photos, embed_dim) class tokens of subject views."""
    embeddings = l2_normalize(embeddings.astype(np.float32))
    rank_in_class = np.zeros(len(labels), int)
    for label in np.unique(labels):
        rank_in_class[labels == label] = np.arange((labels == label).sum())
    exemplar_count = max(MAX_NEIGHBOR_EXEMPLARS, (rank_in_class == 0).sum())
    exemplars = embeddings[rank_in_class.argsort(kind="stable")[:exemplar_count]]
    query_indices = np.arange(0, len(embeddings), len(embeddings) // MAX_NEIGHBOR_QUERIES + 1)
    cosines = embeddings[query_indices] @ exemplars.T
    max_cosine = 1 - near_duplicates.CONFIG.max_threshold  # above it: the photo or a duplicate
    nearest = np.where(cosines > max_cosine, 0, cosines).max(axis=1)
    median = np.median(np.where(nearest > 0, nearest, max_cosine))
    median = median.clip(min=CONFIG.min_median_similarity)
    return NearestNeighborScorer(exemplars, np.array([median], np.float32))
