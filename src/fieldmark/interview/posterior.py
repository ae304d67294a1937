"""The posterior over classes and its update by an answer: equations 2 to 5 of Wah et al. 2015.

Each training photo z has a weight: the probability that the subject looks like z. A class's
probability is the sum over its photos, so a class may be multimodal (males, females, juveniles).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fieldmark.interview.region_metrics import RegionMetric
from fieldmark.similarity.choice_model import ChoiceModel, order_picks_first
from fieldmark.utils.arrays import Array, l2_normalize


@dataclass(frozen=True)
class TemperingConfig:
    """Corrections of overconfidence, tuned in simulated interviews about training photos."""

    # A subject's idiosyncrasies recur in every answer, so answers are not independent as the paper
    # assumes. This is the correlation of any two answers.
    answer_correlation: float = 0.015
    overlap_correlation: float = 0.14  # added for two grids of the same classes
    uniform_prior_overlap_correlation: float = 0.08  # replaces it for a fitted metric


CONFIG = TemperingConfig()


@dataclass(frozen=True)
class AnswerLikelihood:
    """The evidence of one answer u."""

    log_likelihoods: Array  # (photo_count,), log p(u | z) times the metric's likelihood exponent
    class_histogram: Array  # (class_count,), of the grid's tiles, L2-normalized
    overlap_correlation: float


@dataclass(frozen=True)
class Posterior:
    """An immutable distribution over the training photos, given the answers so far."""

    class_indices: Array  # (photo_count,)
    log_prior: Array  # (photo_count,), log p(c, z | x)
    has_uniform_prior: bool  # over the classes
    likelihoods: tuple[AnswerLikelihood, ...] = ()

    @classmethod
    def from_prior(
        cls, class_indices: Array, class_prior: Array, photo_prior: Array | None = None
    ) -> Posterior:
        """Return the distribution before any answer (section 4.2).

        Args:
            class_indices: The class of each photo, of shape (photo_count,).
            class_prior: Unnormalized weights of shape (class_count,).
            photo_prior: Weights within each class, of shape (photo_count,). Uniform by default.
        """
        photo_prior = np.ones(len(class_indices)) if photo_prior is None else photo_prior
        with np.errstate(divide="ignore"):
            fractions = photo_prior / np.bincount(class_indices, photo_prior)[class_indices]
            log_prior = np.log(class_prior[class_indices] * fractions)
        return cls(class_indices, log_prior, bool(np.ptp(class_prior) == 0))

    def update(self, metric: RegionMetric, tiles: Array, picked: Sequence[int]) -> Posterior:
        """Return the posterior after one answer: equations 4 and 5.

        `ChoiceModel` evaluates equation 4 with each training photo as the reference.

        Args:
            metric: The metric of the region that was shown.
            tiles: Photo indices of the grid, of shape (tile_count,).
            picked: Indices into `tiles`, most similar first.
        """
        utility = metric.compute_utility(
            tiles[order_picks_first(picked, len(tiles))], metric.points
        )
        model = ChoiceModel(np.array([len(picked)]), np.array([True]), np.array([len(tiles)]))
        histogram = np.bincount(self.class_indices[tiles], minlength=self.class_indices.max() + 1)
        likelihood = AnswerLikelihood(
            metric.likelihood_exponent
            * model.compute_log_likelihood(utility, metric.response.lapse),
            l2_normalize(histogram.astype(np.float32)),
            CONFIG.uniform_prior_overlap_correlation
            if self.has_uniform_prior and metric.is_fitted
            else CONFIG.overlap_correlation,
        )
        return replace(self, likelihoods=(*self.likelihoods, likelihood))

    def exclude_class(self, class_index: int) -> Posterior:
        """Return the posterior in which that class has probability 0."""
        is_excluded = self.class_indices == class_index
        return replace(self, log_prior=np.where(is_excluded, -np.inf, self.log_prior))

    @cached_property
    def photo_weights(self) -> Array:
        """The prior times the tempered likelihoods, normalized. Shape (photo_count,)."""
        log_weights = self.log_prior
        if self.likelihoods:
            rows = [likelihood.log_likelihoods for likelihood in self.likelihoods]
            log_weights = log_weights + np.einsum("a,an->n", self._compute_discounts(), rows)
        weights = np.exp(log_weights - log_weights.max())
        return weights / weights.sum()

    @cached_property
    def class_probabilities(self) -> Array:
        """Equations 2 and 3: `photo_weights` summed by class. Shape (class_count,)."""
        return np.bincount(self.class_indices, self.photo_weights)

    def _compute_discounts(self) -> Array:
        """Return each answer's weight, which falls with its correlation to the other answers."""
        histograms = np.array([likelihood.class_histogram for likelihood in self.likelihoods])
        correlations = [likelihood.overlap_correlation for likelihood in self.likelihoods]
        overlaps = (histograms @ histograms.sum(axis=0) - 1) * correlations
        return 1 / (1 + CONFIG.answer_correlation * (len(histograms) - 1) + overlaps)
