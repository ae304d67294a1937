"""The probability of a person's picks in a grid: equations 1 and 4 of Wah et al. 2015.

`Response` maps a distance to a similarity (equation 1) and then to a utility, which is the
logarithm of φ in equation 4. `ChoiceModel` maps utilities to the likelihood of the picks
(equation 4).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fieldmark.utils.arrays import Array

EPSILON = 1e-30  # keeps a sum of exponentials above zero in float32


@dataclass(frozen=True)
class Response:
    """Parameters of a person's response to distances. Spaces are fitted under the defaults."""

    sigma: float = 1.0
    theta: float = 1e-9  # floor of φ: all tiles less similar than this have the same utility
    tail: float = 0.3  # 0 gives the paper's Gaussian; more tends to an exponential of distance
    lapse: float = 0.05  # fraction of answers that are uniformly random

    def compute_log_similarity(self, squared_distances: Array) -> Array:
        """Return the logarithm of equation 1, elementwise."""
        scaled = squared_distances / self.sigma**2
        return -scaled / (1 + np.sqrt(1 + self.tail * scaled))

    def compute_log_similarity_gradient(self, squared_distances: Array) -> Array:
        """Return the elementwise derivative of `compute_log_similarity`."""
        return -0.5 / self.sigma**2 / np.sqrt(1 + self.tail / self.sigma**2 * squared_distances)

    def compute_utility(self, squared_distances: Array, bias: Array) -> Array:
        """Return the logarithm of φ(s) = max(θ, (1 - θ) s) in equation 4, plus each tile's bias."""
        log_phi = math.log1p(-self.theta) + self.compute_log_similarity(squared_distances)
        return np.maximum(math.log(self.theta), log_phi) + bias


@dataclass(frozen=True)
class ChoiceModel:
    """Equation 4 of Wah et al. 2015, extended to several picks.

    With one pick, the probability of a tile is its φ over the sum of φ in the grid. Ordered picks
    repeat that on the remaining tiles (Plackett-Luce). Each unordered pick competes with the
    unpicked tiles alone. Every field has shape (answer_count,), or (1,) to apply to all answers.
    """

    pick_counts: Array
    ordered: Array
    tile_counts: Array

    def compute_log_likelihood(self, utility: Array, lapse: float) -> Array:
        """Return the log-likelihood of each answer, of shape (answer_count,).

        Args:
            utility: Shape (tile_count, answer_count), with the picked tiles first, and -inf where
                a grid has fewer tiles.
            lapse: Probability that the person picks at random.
        """
        return self._mix_lapses(self._sum_log_ratios(*self._compute_terms(utility)), lapse)

    def compute_log_likelihood_and_gradient(
        self, utility: Array, lapse: float
    ) -> tuple[Array, Array]:
        """Return `compute_log_likelihood` and its gradient with respect to `utility`."""
        phi, denominators = self._compute_terms(utility)
        lapse_free = self._sum_log_ratios(phi, denominators)
        log_likelihood = self._mix_lapses(lapse_free, lapse)
        inverses = self._pick_mask / denominators
        gradient = -phi * inverses.sum(axis=0)
        # A picked tile is in the denominator of its own pick and, if ordered, of the earlier ones.
        inverse_sums = np.where(self.ordered, inverses.cumsum(axis=0), inverses)
        rows = slice(len(denominators))
        gradient[rows] = np.where(self._pick_mask, 1 - phi[rows] * inverse_sums, gradient[rows])
        return log_likelihood, gradient * ((1 - lapse) * np.exp(lapse_free - log_likelihood))

    @cached_property
    def _pick_mask(self) -> Array:
        """Shape (max_picks, answer_count)."""
        return np.arange(self.pick_counts.max())[:, None] < self.pick_counts

    @cached_property
    def _log_uniform(self) -> Array:
        """The log-likelihood of each answer under uniformly random picks."""
        pick_indices = np.arange(len(self._pick_mask))[:, None]
        choices = self.tile_counts - np.where(self.ordered, pick_indices, self.pick_counts - 1)
        return -np.log(np.where(self._pick_mask, choices, 1), dtype=np.float32).sum(axis=0)

    def _compute_terms(self, utility: Array) -> tuple[Array, Array]:
        """Return φ of each tile, up to a factor, and equation 4's denominator for each pick."""
        phi = np.exp(utility - utility.max(axis=0)) + EPSILON
        max_picks = len(self._pick_mask)
        picked = phi[:max_picks] * self._pick_mask
        unpicked = (phi[:max_picks] - picked).sum(axis=0) + phi[max_picks:].sum(axis=0)
        remaining = np.triu(np.ones((max_picks, max_picks), picked.dtype)) @ picked
        return phi, unpicked + np.where(self.ordered, remaining, picked) + EPSILON

    def _sum_log_ratios(self, phi: Array, denominators: Array) -> Array:
        return (np.log(phi[: len(denominators)] / denominators) * self._pick_mask).sum(axis=0)

    def _mix_lapses(self, lapse_free: Array, lapse: float) -> Array:
        ratio = np.exp(lapse_free - self._log_uniform, dtype=float)
        return (self._log_uniform + np.log((1 - lapse) * ratio + lapse)).astype(lapse_free.dtype)


def order_picks_first(picked: Sequence[int], tile_count: int) -> list[int]:
    """Return a grid's tile indices in the order that `ChoiceModel` expects."""
    return [*picked, *(index for index in range(tile_count) if index not in picked)]
