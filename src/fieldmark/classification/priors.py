"""A prior over a guide's classes, from the classes that a user expects and their weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fieldmark.utils.arrays import Array
from fieldmark.utils.cache import compute_digest

# The prior of an unlisted class, relative to the mean listed class. It is per class, so that a
# short list is no stronger evidence against a similar class than a long one. Chosen on held-out
# training photos of CUB; docs/evaluation.md has the method.
UNLISTED_WEIGHT = 0.1


@dataclass(frozen=True, eq=False)
class Checklist:
    """The expected classes and their weights, as `Guide.checklist` returns them.

    Attributes:
        labels: Every class of the guide.
        weights: Shape (classes,). They sum to 1, with 0 for a class that is not listed.
        unmatched: The listed names that match no class, each once, in the list's order.
        suggestions: For each unmatched name that looks like a typo, the label that it is closest
            to. A suggested class is not listed.
    """

    labels: tuple[str, ...]
    weights: Array
    unmatched: tuple[str, ...] = ()
    suggestions: Mapping[str, str] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """A digest of everything that affects results."""
        return compute_digest(self.labels, self.weights.tobytes(), self.prior.tobytes())

    @property
    def listed(self) -> list[str]:
        """The labels that have a weight above 0."""
        return [label for label, weight in zip(self.labels, self.weights, strict=True) if weight]

    @cached_property
    def prior(self) -> Array:
        """The probability of each class before the photo is seen, of shape (classes,).

        The weight of an unlisted class is a floor for the listed ones too, so that listing a
        class never makes it less probable than omitting it.
        """
        is_listed = self.weights > 0
        floor = 0 if is_listed.all() else UNLISTED_WEIGHT * self.weights[is_listed].mean()
        floored = np.maximum(self.weights, floor)
        return floored / floored.sum()

    def apply_prior(self, log_probabilities: Array) -> Array:
        """Return the log-posterior over all classes, given the one under a uniform prior."""
        joint = log_probabilities + np.log(self.prior)
        return joint - np.logaddexp.reduce(joint)
