"""Maximum a posteriori (MAP) fits of perceptual spaces to judgments: classes, then photos."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.optimize import minimize

from fieldmark.similarity.objective import GridObjective, Grids
from fieldmark.similarity.space import (
    EmbeddedPoints,
    FeatureBatch,
    PerceptualSpace,
    encode_photo_ids,
)
from fieldmark.utils.arrays import Array

Parameters = dict[str, Array]
LossFunction = Callable[[Parameters], tuple[float, Parameters]]  # also returns the gradients


@dataclass(frozen=True)
class FitConfig:
    """Standard deviations of the Gaussian priors, and limits of L-BFGS."""

    # Candidates for an offset along each axis, tried in order on the validation grids.
    class_offset_stds: tuple[float, ...] = (0.03, 0.06, 0.12, 0.24, 0.4)
    photo_offset_stds: tuple[float, ...] = (0.03, 0.06, 0.12, 0.24, 0.4, 0.7)
    # Relative to the class offsets. An offset linear in the features reaches unjudged classes.
    linear_map_std_ratio: float = 0.4
    axis_weight_std: float = 0.3
    depth_std: float = 0.2
    bias_std: float = 0.15
    spread_std: float = 0.3
    axis_spread_std: float = 0.1
    scale_std: float = 0.1
    class_max_iterations: int = 40
    photo_max_iterations: int = 25
    tolerance: float = 1e-5  # the relative decrease of the loss at which L-BFGS stops


CONFIG = FitConfig()


@dataclass(frozen=True)
class GaussianPrior:
    """An isotropic Gaussian prior on one parameter array."""

    mean: Array
    std: float


def fit_map_estimate(
    loss_function: LossFunction,
    priors: Mapping[str, GaussianPrior],
    initial: Parameters,
    max_iterations: int,
) -> Parameters:
    """Minimize a negative log-likelihood plus the priors' penalty by L-BFGS.

    Each parameter is standardized by its prior. One that `initial` lacks starts at its mean.
    """
    boundaries = np.cumsum([prior.mean.size for prior in priors.values()])[:-1]

    def unflatten(vector: Array) -> Parameters:
        segments = np.split(vector.astype(np.float32), boundaries)
        return {
            name: prior.mean + np.float32(prior.std) * segment.reshape(prior.mean.shape)
            for (name, prior), segment in zip(priors.items(), segments, strict=True)
        }

    def compute_objective(vector: Array) -> tuple[float, Array]:
        loss, gradients = loss_function(unflatten(vector))
        scaled = [np.ravel(gradients[name]) * prior.std for name, prior in priors.items()]
        return loss + vector @ vector / 2, np.concatenate(scaled) + vector

    standardized = [
        np.ravel(initial.get(name, prior.mean) - prior.mean) / prior.std
        for name, prior in priors.items()
    ]
    start = np.concatenate(standardized, dtype=float)
    options = {"maxiter": max_iterations, "maxcor": 6, "ftol": CONFIG.tolerance}
    result = minimize(compute_objective, start, jac=True, method="L-BFGS-B", options=options)
    return unflatten(result.x)


def _search_regularization_path(
    train_loss: LossFunction,
    validation_loss: LossFunction,
    prior_path: Iterable[Mapping[str, GaussianPrior]],
    max_iterations: int,
) -> Parameters:
    """Fit under each set of priors with a warm start, until the validation loss stops falling."""
    best_parameters: Parameters = {}
    best_loss = np.inf
    for priors in prior_path:
        parameters = fit_map_estimate(train_loss, priors, best_parameters, max_iterations)
        if (loss := validation_loss(parameters)[0]) >= best_loss:
            break
        best_parameters, best_loss = parameters, loss
    return best_parameters


def fit_class_positions(
    spaces: Mapping[str, PerceptualSpace],
    train: Mapping[str, Grids],
    validation: Mapping[str, Grids],
) -> dict[str, PerceptualSpace]:
    """Fit the positions, depths and biases of the classes jointly over all parts.

    The parts share the class offsets, and each has its own axis weights. So judgments of one region
    also inform the others, which regularizes a region with few judgments.

    Args:
        spaces: The initial space of each part. One without grids is returned unchanged.
        train: Grids of class indices, by part.
        validation: Grids of class indices, by part, which select the offsets' prior.
    """
    parts = [part for part in spaces if len(train[part]) and len(validation[part])]
    if not parts:
        return dict(spaces)
    initial_positions = np.stack([spaces[part].class_positions for part in parts])
    mean_positions = initial_positions.mean(axis=0)
    part_count, class_count, dim = initial_positions.shape
    class_indices = np.arange(class_count)

    def compute_unweighted(parameters: Parameters) -> Array:
        return initial_positions + mean_positions @ parameters["linear_map"] + parameters["offsets"]

    def build_points(parameters: Parameters) -> list[EmbeddedPoints]:
        positions = compute_unweighted(parameters) * parameters["axis_weights"][:, None]
        depths = parameters["depths"] + parameters["mean_depth"][:, None]
        bias = parameters["bias"] + parameters["shared_bias"]
        return [
            EmbeddedPoints(positions[index], class_indices, depths[index], bias[index])
            for index in range(part_count)
        ]

    def compute_loss(
        objectives: list[GridObjective], parameters: Parameters
    ) -> tuple[float, Parameters]:
        pairs = zip(objectives, build_points(parameters), strict=True)
        results = [objective.compute_loss_and_gradient(points) for objective, points in pairs]
        losses, gradients = zip(*results, strict=True)
        position_gradient = np.stack([gradient.positions for gradient in gradients])
        offset_gradient = (position_gradient * parameters["axis_weights"][:, None]).sum(axis=0)
        depth_gradient = np.stack([gradient.depths for gradient in gradients])
        bias_gradient = np.stack([gradient.bias for gradient in gradients])
        return sum(losses), {
            "offsets": offset_gradient,
            "linear_map": mean_positions.T @ offset_gradient,
            "axis_weights": (position_gradient * compute_unweighted(parameters)).sum(axis=1),
            "depths": depth_gradient,
            "mean_depth": depth_gradient.sum(axis=1),
            "bias": bias_gradient,
            "shared_bias": bias_gradient.sum(axis=0),
        }

    zeros, ones = partial(np.zeros, dtype=np.float32), partial(np.ones, dtype=np.float32)
    mean_depths = np.array([spaces[part].class_depths.mean() for part in parts])
    prior_path = (
        {
            "offsets": GaussianPrior(np.zeros_like(mean_positions), std),
            "linear_map": GaussianPrior(zeros((dim, dim)), CONFIG.linear_map_std_ratio * std),
            "axis_weights": GaussianPrior(ones((part_count, dim)), CONFIG.axis_weight_std),
            "depths": GaussianPrior(zeros((part_count, class_count)), CONFIG.depth_std),
            "mean_depth": GaussianPrior(mean_depths, CONFIG.depth_std),
            "bias": GaussianPrior(zeros((part_count, class_count)), CONFIG.bias_std),
            "shared_bias": GaussianPrior(zeros(class_count), CONFIG.bias_std),
        }
        for std in CONFIG.class_offset_stds
    )
    best = _search_regularization_path(
        partial(compute_loss, [GridObjective(train[part], class_indices) for part in parts]),
        partial(compute_loss, [GridObjective(validation[part], class_indices) for part in parts]),
        prior_path,
        CONFIG.class_max_iterations,
    )
    return dict(spaces) | {
        part: replace(
            spaces[part],
            class_positions=points.positions,
            class_depths=points.depths,
            class_bias=points.bias,
        )
        for part, points in zip(parts, build_points(best), strict=True)
    }


def fit_photo_offsets(
    space: PerceptualSpace, features: FeatureBatch, part: str, train: Grids, validation: Grids
) -> PerceptualSpace:
    """Fit the spread of photos around their classes, and each judged photo's offset and bias.

    `space` has no photo offsets yet, and the grids hold indices into `features`.
    """
    judged = np.union1d(train.point_indices, validation.point_indices)
    judged_rows = np.full(len(features.photo_ids), -1)
    judged_rows[judged] = np.arange(len(judged))
    centers = replace(space, spread=0 * space.spread).embed(features, part)[judged]
    residuals = space.compute_residuals(features, part)[judged]

    def compute_loss(objective: GridObjective, parameters: Parameters) -> tuple[float, Parameters]:
        scale, spread = parameters["scale"], parameters["spread"] + parameters["axis_spread"]
        positions = scale * centers.positions + spread * residuals + parameters["offsets"]
        depths, bias = scale * centers.depths, centers.bias + parameters["bias"]
        points = EmbeddedPoints(positions, centers.class_indices, depths, bias)
        loss, gradient = objective.compute_loss_and_gradient(points)
        spread_gradient = np.einsum("nd,nd->d", gradient.positions, residuals)
        depth_term = gradient.depths @ centers.depths
        return loss, {
            "scale": np.vdot(gradient.positions, centers.positions) + depth_term,
            "spread": spread_gradient.sum(),
            "axis_spread": spread_gradient,
            "offsets": gradient.positions,
            "bias": gradient.bias,
        }

    prior_path = (
        {
            "scale": GaussianPrior(np.ones(1, np.float32), CONFIG.scale_std),
            "spread": GaussianPrior(space.spread.mean(keepdims=True), CONFIG.spread_std),
            "axis_spread": GaussianPrior(np.zeros_like(space.spread), CONFIG.axis_spread_std),
            "offsets": GaussianPrior(np.zeros_like(residuals), std),
            "bias": GaussianPrior(np.zeros_like(centers.bias), CONFIG.bias_std),
        }
        for std in CONFIG.photo_offset_stds
    )
    train_loss, validation_loss = (
        partial(compute_loss, GridObjective(grids.map_points(judged_rows), centers.class_indices))
        for grids in (train, validation)
    )
    best = _search_regularization_path(
        train_loss, validation_loss, prior_path, CONFIG.photo_max_iterations
    )
    return replace(
        space,
        spread=best["spread"] + best["axis_spread"],
        class_positions=best["scale"] * space.class_positions,
        class_depths=best["scale"] * space.class_depths,
        photo_ids=encode_photo_ids([features.photo_ids[index] for index in judged]),
        photo_offsets=best["offsets"].astype(np.float16),
        photo_bias=best["bias"],
    )
