"""Stochastic triplet embedding (van der Maaten and Weinberger 2012), as in Wah et al. 2015."""

from dataclasses import dataclass, replace

import numpy as np

from fieldmark.similarity.fitting import GaussianPrior, Parameters, fit_map_estimate
from fieldmark.similarity.objective import Grids, PairIndex
from fieldmark.similarity.space import FeatureBatch, PerceptualSpace, encode_photo_ids
from fieldmark.utils.arrays import Array

DIMENSIONS = 10  # Wah et al. 2015, section 5.1


@dataclass(frozen=True)
class TripletEmbeddingConfig:
    """Settings of `embed_triplets`."""

    max_iterations: int = 100
    prior_std: float = 1.0  # only keeps a point with few triplets from diverging
    initial_std: float = 0.1


CONFIG = TripletEmbeddingConfig()


def embed_triplets(
    triplets: Array, point_count: int, rng: np.random.Generator, *, heavy_tailed: bool = False
) -> Array:
    """Return the (point_count, DIMENSIONS) positions that best explain (n, 3) `triplets`.

    This is section 3.2 of Wah et al. 2015. A triplet (i, j, l) says that i is more similar to j
    than to l, and has probability K(i, j) / (K(i, j) + K(i, l)). The kernel K is Gaussian (STE) or,
    if `heavy_tailed`, Student's t with DIMENSIONS - 1 degrees of freedom (t-STE).
    """
    pairs = PairIndex(triplets[:, 0], triplets[:, 1:].T, point_count)
    (near, far), dof = np.ascontiguousarray(pairs.pair_indices), DIMENSIONS - 1

    def compute_loss(parameters: Parameters) -> tuple[float, Parameters]:
        positions = parameters["positions"]
        squared_distances = pairs.compute_squared_distances(positions)
        if heavy_tailed:
            log_kernel = -(dof + 1) / 2 * np.log1p(squared_distances / dof)
            kernel_gradient: Array | float = -(dof + 1) / 2 / (dof + squared_distances)
        else:
            log_kernel, kernel_gradient = -squared_distances, -1.0
        odds = np.exp((log_kernel[far] - log_kernel[near]).clip(max=80))
        errors = odds / (1 + odds)  # the probability that each triplet is violated
        pair_errors = np.bincount(far, errors, len(pairs)) - np.bincount(near, errors, len(pairs))
        pair_gradient = (pair_errors * kernel_gradient).astype(np.float32)
        gradient = pairs.compute_position_gradient(pair_gradient, positions)
        return float(np.log(1 + odds).sum(dtype=float)), {"positions": gradient}

    shape = point_count, DIMENSIONS
    priors = {"positions": GaussianPrior(np.zeros(shape, np.float32), CONFIG.prior_std)}
    initial = {"positions": rng.normal(0, CONFIG.initial_std, shape)}
    return fit_map_estimate(compute_loss, priors, initial, CONFIG.max_iterations)["positions"]


def fit_pooled_space(
    space: PerceptualSpace,
    features: FeatureBatch,
    gallery_size: int,
    train: Grids,
    heavy_tailed: bool,
) -> tuple[PerceptualSpace, bool]:
    """Fit the paper's space: a triplet embedding with one point per class (section 5.1).

    The first `gallery_size` photos of `features` are pooled by class. The rest are external and
    unlabelled, so each is a point of its own.

    Returns:
        The space, and whether every class occurs in a triplet.
    """
    class_count, dim = space.class_positions.shape
    external = np.arange(gallery_size, len(features.photo_ids))
    gallery_classes = features.class_indices[:gallery_size]
    point_by_photo = np.concatenate([gallery_classes, class_count + external - gallery_size])
    triplets = train.map_points(point_by_photo).to_triplets()
    triplets = triplets[triplets[:, 1] != triplets[:, 2]]
    positions = embed_triplets(
        triplets, class_count + len(external), np.random.default_rng(0), heavy_tailed=heavy_tailed
    )
    positions = np.pad(positions, [(0, 0), (0, dim - DIMENSIONS)])
    judged = np.intersect1d(external, train.point_indices)
    centers = features.class_probabilities[judged] @ positions[:class_count]
    pooled = replace(
        space,
        spread=0 * space.spread,
        class_positions=positions[:class_count],
        class_depths=0 * space.class_depths,
        photo_ids=encode_photo_ids([features.photo_ids[index] for index in judged.tolist()]),
        photo_offsets=positions[point_by_photo[judged]] - centers,
        photo_bias=np.zeros(len(judged), np.float32),
    )
    return pooled, bool(np.isin(np.arange(class_count), triplets).all())
