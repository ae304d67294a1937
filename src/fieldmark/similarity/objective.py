"""The negative log-likelihood of judgments given embedded points, and its gradient."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array

from fieldmark.similarity.choice_model import ChoiceModel, Response, order_picks_first
from fieldmark.similarity.space import EmbeddedPoints
from fieldmark.utils.arrays import Array

NO_TILE = -1
FITTING_RESPONSE = Response()  # held fixed while a space is fitted
# One matrix product is faster than gathering pairs once they fill this fraction of the matrix.
MIN_DENSE_FRACTION = 0.03
PAIRS_PER_CHUNK = 4096  # fits in the CPU cache


@dataclass(frozen=True)
class ResponseFitConfig:
    """Prior and bounds of `GridPredictions.fit_response`."""

    log_prior_stds: tuple[float, ...] = (1.0, 10.0, 1.5, 0.7)  # of sigma, theta, tail and lapse
    bounds: tuple[Response, ...] = (Response(1e-3, 1e-15, 1e-3, 0.01), Response(1e3, 0.5, 1e3, 0.9))
    # The gradient of theta is zero while it is below every similarity, so the fit restarts here.
    restart_theta: float = 0.01


CONFIG = ResponseFitConfig()


@dataclass(frozen=True)
class Grids:
    """Judgments as arrays of point indices."""

    references: Array  # (grid_count,)
    tiles: Array  # (max_tiles, grid_count): the picks in order, the other tiles, then NO_TILE
    pick_counts: Array  # (grid_count,)
    ordered: Array  # (grid_count,)

    @classmethod
    def from_answers(
        cls, answers: Sequence[tuple[int, Sequence[int], Sequence[int], bool]]
    ) -> Grids:
        """Convert tuples of (reference, shown points, picked indices into those, ordered)."""
        references, shown_lists, pick_lists, ordered = zip(*answers, strict=True)
        tiles = np.full((len(answers), max(map(len, shown_lists))), NO_TILE)
        for row, shown, picked in zip(tiles, shown_lists, pick_lists, strict=True):
            row[: len(shown)] = [shown[index] for index in order_picks_first(picked, len(shown))]
        pick_counts = np.array([len(picked) for picked in pick_lists])
        return cls(np.array(references), tiles.T.copy(), pick_counts, np.array(ordered))

    def __len__(self) -> int:
        return len(self.references)

    def __getitem__(self, index: Array) -> Grids:
        tiles = np.ascontiguousarray(self.tiles[:, index])
        return Grids(self.references[index], tiles, self.pick_counts[index], self.ordered[index])

    @cached_property
    def tile_mask(self) -> Array:
        """False where `tiles` is padding."""
        return self.tiles != NO_TILE

    @cached_property
    def choice_model(self) -> ChoiceModel:
        """The likelihood of these grids' picks."""
        return ChoiceModel(self.pick_counts, self.ordered, self.tile_mask.sum(axis=0))

    @property
    def point_indices(self) -> Array:
        """The distinct points of all grids, sorted."""
        return np.union1d(self.references, self.tiles[self.tile_mask])

    def map_points(self, mapping: Array) -> Grids:
        """Replace each point i with `mapping[i]`, and drop grids with a point that maps to -1."""
        references = mapping[self.references]
        tiles = np.where(self.tile_mask, mapping[self.tiles], NO_TILE)
        is_complete = (references >= 0) & ((tiles >= 0) == self.tile_mask).all(axis=0)
        return Grids(references, tiles, self.pick_counts, self.ordered)[is_complete]

    def to_triplets(self) -> Array:
        """Return rows of (reference, picked, unpicked): section 3.2 of Wah et al. 2015."""
        picked = np.arange(len(self.tiles))[:, None] < self.pick_counts
        unpicked = self.tile_mask & ~picked
        near, far, grid = np.nonzero(picked[: self.pick_counts.max(), None] & unpicked)
        return np.stack([self.references[grid], self.tiles[near, grid], self.tiles[far, grid]], 1)


class PairIndex:
    """The distinct unordered pairs of points in a fit, so that each distance is computed once.

    `first` and `second` broadcast together, and `pair_indices` has their broadcast shape.
    """

    def __init__(self, first: Array, second: Array, point_count: int) -> None:
        keys = np.minimum(first, second) * point_count + np.maximum(first, second)
        self._keys, inverse = np.unique(keys, return_inverse=True)
        self.pair_indices = inverse.reshape(keys.shape)
        self.first, self.second = np.divmod(self._keys, point_count)
        self._indptr = np.searchsorted(self.first, np.arange(point_count + 1))
        self._point_count = point_count

    def __len__(self) -> int:
        return len(self._keys)

    def compute_squared_distances(self, positions: Array) -> Array:
        """Return shape (pair_count,) from `positions` of shape (point_count, dim)."""
        if len(self) > MIN_DENSE_FRACTION * self._point_count**2:
            gram = positions @ positions.T
            norms = gram.diagonal()
            return np.maximum(norms[self.first] + norms[self.second] - 2 * gram.take(self._keys), 0)
        squared_distances = np.empty(len(self), positions.dtype)
        for start in range(0, len(self), PAIRS_PER_CHUNK):
            chunk = slice(start, start + PAIRS_PER_CHUNK)
            differences = positions[self.first[chunk]] - positions[self.second[chunk]]
            squared_distances[chunk] = np.einsum("pd,pd->p", differences, differences)
        return squared_distances

    def sum_by_pair(self, values: Array) -> Array:
        """Reduce `values`, in the shape of `pair_indices`, to shape (pair_count,)."""
        sums = np.bincount(self.pair_indices.ravel(), values.ravel(), len(self))
        return sums.astype(values.dtype)

    def sum_by_point(self, first_values: Array, second_values: Array) -> Array:
        """Reduce the values at both ends of each pair to shape (point_count,)."""
        first_sums = np.bincount(self.first, first_values, self._point_count)
        second_sums = np.bincount(self.second, second_values, self._point_count)
        return (first_sums + second_sums).astype(first_values.dtype)

    def compute_position_gradient(self, pair_gradient: Array, positions: Array) -> Array:
        """Backpropagate a gradient with respect to the squared distances to `positions`."""
        adjacency = csr_array((pair_gradient, self.second, self._indptr), (self._point_count,) * 2)
        degrees = self.sum_by_point(pair_gradient, pair_gradient)[:, None]
        return 2 * (degrees * positions - adjacency @ positions - adjacency.T @ positions)


class GridPredictions:
    """Scores of grids under fixed distances, in the shape of `grids.tiles`, and point biases."""

    def __init__(self, grids: Grids, squared_distances: Array, bias: Array) -> None:
        self._grids, self._squared_distances = grids, squared_distances.astype(float)
        self._bias = np.where(grids.tile_mask, bias[grids.tiles], -np.inf)

    def compute_log_likelihoods(self, response: Response) -> Array:
        """Return the log-likelihood of each grid's picks."""
        utility = response.compute_utility(self._squared_distances, self._bias)
        return self._grids.choice_model.compute_log_likelihood(utility, response.lapse)

    def compute_agreement(self) -> Array:
        """Return for each grid how often a pick is nearer than a tile that was ranked after it.

        This has less variance than scoring the first pick alone. A tie counts half.
        """
        grids, distances = self._grids, self._squared_distances
        ranks = np.arange(len(distances))[:, None]
        pick_ranks = ranks[: grids.pick_counts.max(), None]
        is_later = np.where(grids.ordered, ranks > pick_ranks, ranks >= grids.pick_counts)
        compared = (pick_ranks < grids.pick_counts) & is_later & grids.tile_mask
        nearer = (1 + np.sign(distances - distances[: len(pick_ranks), None])) / 2
        return (nearer * compared).sum(axis=(0, 1)) / compared.sum(axis=(0, 1))

    def fit_response(self) -> Response:
        """Return the MAP response under a log-normal prior centered on `FITTING_RESPONSE`."""
        log_mean = np.log(astuple(FITTING_RESPONSE))

        def compute_loss(log_parameters: Array) -> float:
            penalty = (((log_parameters - log_mean) / CONFIG.log_prior_stds) ** 2).sum() / 2
            response = Response(*np.exp(log_parameters).tolist())
            return penalty - self.compute_log_likelihoods(response).sum()

        bounds = np.log([astuple(bound) for bound in CONFIG.bounds]).T
        starts = log_mean, np.log(astuple(replace(FITTING_RESPONSE, theta=CONFIG.restart_theta)))
        fits = [minimize(compute_loss, start, bounds=bounds, tol=1e-6) for start in starts]
        return Response(*np.exp(min(fits, key=lambda fit: fit.fun).x).tolist())


class GridObjective:
    """The loss of fixed grids as a function of points whose classes are `class_indices`."""

    def __init__(self, grids: Grids, class_indices: Array) -> None:
        self._grids = grids
        self._tiles = np.where(grids.tile_mask, grids.tiles, grids.references)
        self._padding = np.where(grids.tile_mask, 0, -np.inf).astype(np.float32)
        self._pairs = PairIndex(grids.references, self._tiles, len(class_indices))
        self._same_class = class_indices[self._pairs.first] == class_indices[self._pairs.second]

    def predict(self, points: EmbeddedPoints) -> GridPredictions:
        """Return the grids' predictions under `points`."""
        squared_distances = self._compute_squared_distances(points)[self._pairs.pair_indices]
        return GridPredictions(self._grids, squared_distances, points.bias)

    def compute_loss_and_gradient(self, points: EmbeddedPoints) -> tuple[float, EmbeddedPoints]:
        """Return the negative log-likelihood, and its gradient for each field of `points`."""
        pairs, response, choice_model = self._pairs, FITTING_RESPONSE, self._grids.choice_model
        squared_distances = self._compute_squared_distances(points)
        log_similarities = response.compute_log_similarity(squared_distances)
        utility = log_similarities[pairs.pair_indices] + points.bias[self._tiles] + self._padding
        log_likelihoods, utility_gradient = choice_model.compute_log_likelihood_and_gradient(
            utility, response.lapse
        )
        kernel_gradient = response.compute_log_similarity_gradient(squared_distances)
        pair_gradient = -pairs.sum_by_pair(utility_gradient) * kernel_gradient
        first, second = points.depths[pairs.first], points.depths[pairs.second]
        return -float(log_likelihoods.sum(dtype=float)), EmbeddedPoints(
            positions=pairs.compute_position_gradient(pair_gradient, points.positions),
            class_indices=points.class_indices,
            depths=pairs.sum_by_point(
                2 * pair_gradient * (first - self._same_class * second),
                2 * pair_gradient * (second - self._same_class * first),
            ),
            bias=-np.bincount(self._tiles.ravel(), utility_gradient.ravel(), len(points)),
        )

    def _compute_squared_distances(self, points: EmbeddedPoints) -> Array:
        first, second = points.depths[self._pairs.first], points.depths[self._pairs.second]
        depth_term = np.where(self._same_class, (first - second) ** 2, first**2 + second**2)
        return self._pairs.compute_squared_distances(points.positions) + depth_term
