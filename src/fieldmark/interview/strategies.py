"""Strategies that select an interview's next display.

Both take `answer_rates` of shape (metric_count,), the probability that a question under each metric
is answered, and `shown_mask` of shape (metric_count, photo_count), the tiles of earlier questions.
"""

from dataclasses import dataclass

import numpy as np

from fieldmark.interview.posterior import Posterior
from fieldmark.interview.region_metrics import InterviewIndex, RegionMetric
from fieldmark.similarity.sampling import TILES_PER_GRID
from fieldmark.similarity.space import EmbeddedPoints
from fieldmark.utils.arrays import Array

EPSILON_FLOAT32 = 1e-30
EPSILON_FLOAT64 = 1e-300


@dataclass(frozen=True)
class StrategyConfig:
    """Sizes of the subsets that keep the strategies fast."""

    unclustered_mass: float = 0.002  # the least probable photos, up to this mass, are skipped
    min_clustered_count: int = 100
    hypothesis_count: int = 32  # classes that approximate the posterior
    shortlist_size: int = 300  # photos from which the pools are drawn
    pool_size: int = 40  # photos from which one metric's tiles are selected
    class_exponent: float = 0.9  # flattens the class probabilities, so runners-up enter the pools
    repeat_weight: float = 0.05  # of a photo already shown, whose idiosyncrasies would only repeat


CONFIG = StrategyConfig()


@dataclass(frozen=True)
class Display:
    """The grid of one question."""

    metric_index: int
    photo_indices: Array


def select_balanced_display(
    index: InterviewIndex,
    posterior: Posterior,
    answer_rates: Array,
    shown_mask: Array,
    rng: np.random.Generator,
) -> Display:
    """The paper's strategy (Wah et al. 2015, section 3.3.2).

    Selects the metric whose cluster weights have the highest entropy, and a tile from each cluster.
    """
    order = rng.permutation(len(posterior.photo_weights))  # breaks ties at random
    order = order[np.argsort(-posterior.photo_weights[order], kind="stable")]
    is_in_bulk = posterior.photo_weights[order].cumsum() < 1 - CONFIG.unclustered_mass
    photos = order[: max(CONFIG.min_clustered_count, int(is_in_bulk.sum()) + 1)]
    weights = posterior.photo_weights[photos]

    def score_metric(metric_index: int) -> tuple[float, Display]:
        metric = index.metrics[metric_index]
        clusters = cluster_by_weight(metric.points[photos], weights)
        presence = metric.presence[photos]
        tiles = [
            photos[cluster[((weights[cluster] + EPSILON_FLOAT64) * presence[cluster]).argmax()]]
            for cluster in clusters
            if presence[cluster].any()
        ]
        masses = np.array([weights[cluster].sum() for cluster in clusters]) + EPSILON_FLOAT64
        entropy = -(masses * np.log(masses)).sum() if len(tiles) > 1 else -1
        return entropy, Display(metric_index, np.array(tiles, int))

    scored = map(score_metric, np.flatnonzero(answer_rates).tolist())
    return max(scored, key=lambda pair: pair[0])[1]


def cluster_by_weight(
    points: EmbeddedPoints, weights: Array, cluster_count: int = TILES_PER_GRID
) -> list[Array]:
    """Partition `points` greedily into clusters of about equal weight, as arrays of indices.

    The heaviest unassigned point seeds a cluster, and its nearest unassigned neighbors fill it.
    The last cluster takes the remainder.
    """
    is_unassigned = np.ones(len(weights), bool)
    clusters: list[Array] = []
    target_weight = weights.sum() / cluster_count
    while is_unassigned.any() and len(clusters) < cluster_count - 1:
        unassigned = np.flatnonzero(is_unassigned)
        seed = unassigned[weights[unassigned].argmax()]
        squared_distances = points[seed : seed + 1].compute_squared_distances(points)[0]
        squared_distances[seed] = -1
        nearest = unassigned[squared_distances[unassigned].argsort()]
        size = int(np.searchsorted(weights[nearest].cumsum(), target_weight)) + 1
        max_size = len(unassigned) - (cluster_count - 1 - len(clusters))  # no later one is empty
        clusters.append(nearest[: max(1, min(size, max_size))])
        is_unassigned[clusters[-1]] = False
    return clusters + [np.flatnonzero(is_unassigned)] * bool(is_unassigned.any())


def select_informative_display(
    index: InterviewIndex,
    posterior: Posterior,
    answer_rates: Array,
    shown_mask: Array,
    rng: np.random.Generator,
) -> Display:
    """The default strategy: maximize the mutual information between the class and the first pick.

    Builds a grid greedily for each metric. If two classes dominate, it has several photos of each.
    """
    metric_indices = np.flatnonzero(answer_rates)
    metrics = [index.metrics[metric_index] for metric_index in metric_indices]
    hypotheses, weights = _sample_hypotheses(index, posterior, rng)
    pools, is_present = _sample_pools(metrics, posterior, shown_mask[metric_indices], rng)
    utilities = [
        metric.compute_utility(pool, metric.points[hypotheses])
        for metric, pool in zip(metrics, pools, strict=True)
    ]
    is_selected, gains = _select_tiles_greedily(np.stack(utilities), weights, is_present)
    # Information scales with the square of the likelihood's exponent.
    scales = [(1 - metric.response.lapse) * metric.likelihood_exponent**2 for metric in metrics]
    best = int((gains * scales * answer_rates[metric_indices]).argmax())
    return Display(int(metric_indices[best]), pools[best][is_selected[best]])


STRATEGIES = {"information": select_informative_display, "paper": select_balanced_display}


def compute_information_gain(
    index: InterviewIndex, posterior: Posterior, display: Display, rng: np.random.Generator
) -> float:
    """Return the mutual information between the class and the first pick in `display`, in nats."""
    metric = index.metrics[display.metric_index]
    hypotheses, weights = _sample_hypotheses(index, posterior, rng)
    utility = metric.compute_utility(display.photo_indices, metric.points[hypotheses])
    phi, lapse = np.exp(utility - utility.max(axis=0)), metric.response.lapse
    pick_probabilities = (1 - lapse) * phi / phi.sum(axis=0) + lapse / len(utility)
    entropy = _compute_entropy_terms(pick_probabilities @ weights).sum()
    return float(entropy - _compute_entropy_terms(pick_probabilities).sum(axis=0) @ weights)


def _sample_hypotheses(
    index: InterviewIndex, posterior: Posterior, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the top photo of each of a few classes, and weights from priority sampling."""
    probabilities, count = posterior.class_probabilities, CONFIG.hypothesis_count
    priorities = probabilities / (1 - rng.random(len(probabilities)))
    ranked = np.argsort(-priorities)
    threshold = priorities[ranked[count]] if len(ranked) > count else 0
    weights = np.maximum(probabilities[ranked[:count]], threshold)
    groups = [index.photo_indices_by_class[class_index] for class_index in ranked[:count]]
    photos = [group[posterior.photo_weights[group].argmax()] for group in groups]
    return np.array(photos), (weights / weights.sum()).astype(np.float32)


def _sample_pools(
    metrics: list[RegionMetric], posterior: Posterior, shown_mask: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Sample (metric_count, pool_size) photos by weight and presence, with a presence mask."""
    flattening = (posterior.class_probabilities + EPSILON_FLOAT32) ** (CONFIG.class_exponent - 1)
    weights = (posterior.photo_weights + EPSILON_FLOAT32) * flattening[posterior.class_indices]
    keys = weights / rng.exponential(size=len(weights))
    shortlist_size = min(CONFIG.shortlist_size, len(keys))
    shortlist = np.argpartition(-keys, shortlist_size - 1)[:shortlist_size]
    presence = np.stack([metric.presence[shortlist] for metric in metrics])
    repeat_weights = np.where(shown_mask[:, shortlist], CONFIG.repeat_weight, 1)
    top = np.argsort(-(keys[shortlist] * presence * repeat_weights), axis=1)[:, : CONFIG.pool_size]
    return shortlist[top], np.take_along_axis(presence, top, axis=1) > 0


def _select_tiles_greedily(
    utility: Array, weights: Array, is_present: Array
) -> tuple[Array, Array]:
    """Build every metric's grid one tile at a time.

    Args:
        utility: Shape (metric_count, pool_size, hypothesis_count).
        weights: Shape (hypothesis_count,).
        is_present: Shape (metric_count, pool_size).

    Returns:
        The mask of selected tiles in the shape of `is_present`, and each grid's information gain.
    """
    utility = np.maximum(utility - utility.max(axis=1, keepdims=True), -30)
    phi = np.exp(utility)
    moments = phi * utility
    rows = np.arange(len(utility))
    is_selected = np.zeros_like(is_present)
    grid_phi, grid_moments = phi[:, :0], np.zeros_like(phi[:, :1])
    gains = np.full(len(rows), -1.0)
    # A single tile carries no information, so the first is the one most likely to be picked.
    scores = phi @ weights
    for _ in range(TILES_PER_GRID):
        scores = np.where(is_present & ~is_selected, scores, -np.inf)
        best = scores.argmax(axis=1)
        is_valid = scores[rows, best] > -np.inf
        is_selected[rows[is_valid], best[is_valid]] = True
        gains[is_valid] = scores[rows, best][is_valid] * (grid_phi.shape[1] > 0)
        grid_phi = np.concatenate([grid_phi, phi[rows, best, None]], axis=1)
        grid_moments += moments[rows, best, None]

        # Score the grid with each photo of the pool as its next tile.
        denominators = grid_phi.sum(axis=1, keepdims=True) + phi
        scaled_weights = weights / denominators
        expected_utility = np.einsum("mph,mph->mp", grid_moments + moments, scaled_weights)
        conditional_entropy = np.log(denominators) @ weights - expected_utility
        p_grid = grid_phi @ scaled_weights.transpose(0, 2, 1)
        p_candidate = np.einsum("mph,mph->mp", phi, scaled_weights)
        entropy = _compute_entropy_terms(p_grid).sum(axis=1) + _compute_entropy_terms(p_candidate)
        # Later picks are informative only if good tiles remain, so the gain is multiplied by the
        # probability that two first picks differ. Without that, dissimilar classes fill the grid.
        gini_impurity = (1 - (p_grid**2).sum(axis=1) - p_candidate**2).clip(min=0)
        scores = (entropy - conditional_entropy) * gini_impurity
    return is_selected, gains


def _compute_entropy_terms(probabilities: Array) -> Array:
    return -probabilities * np.log(probabilities + EPSILON_FLOAT32)
