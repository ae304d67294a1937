"""Token pruning: only the patches that may show a subject enter the backbone's trunk."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fieldmark.backbones.base import Backbone
from fieldmark.detection.model import DetectionHead
from fieldmark.utils.arrays import Array
from fieldmark.utils.cache import compute_digest

# Of a view's patches. A tiny subject outscores its background, even if it is under the threshold.
MIN_KEPT_FRACTION = 0.12


@dataclass(frozen=True)
class TokenRegressor:
    """A reduced-rank linear map from a patch's stem token to its final token."""

    encoder: Array  # (embed_dim, rank)
    decoder: Array  # (rank, embed_dim)
    bias: Array  # (embed_dim,)

    def predict_tokens(self, stem_tokens: Array) -> Array:
        """Map normalized stem tokens of shape (..., embed_dim)."""
        return stem_tokens @ self.encoder @ self.decoder + self.bias


@dataclass(frozen=True)
class TokenPruner:
    """Selects the patches that go through the trunk, and estimates the tokens of the others."""

    scorer: DetectionHead  # on stem tokens; a calibrated center logit above 0 keeps a patch
    regressor: TokenRegressor

    @cached_property
    def cache_key(self) -> str:
        """A digest of everything that the selection and the estimates depend on."""
        arrays = (*vars(self.scorer).values(), *vars(self.regressor).values())
        return compute_digest(MIN_KEPT_FRACTION, *(array.tobytes() for array in arrays))

    def select_patches(self, stem_tokens: Array) -> Array:
        """Return the (grid_size, grid_size) mask of the patches to keep."""
        slope, intercept = self.scorer.calibration
        logits = slope * self.scorer.forward(stem_tokens[None])[0][0, ..., 0] + intercept
        min_rank = logits.size - 1 - int(MIN_KEPT_FRACTION * logits.size)
        return np.asarray(logits >= min(np.sort(logits, axis=None)[min_rank], 0))


class PrunedBackbone(Backbone):
    """`backbone` with a `pruner` between its stem and its trunk."""

    def __init__(self, backbone: Backbone, pruner: TokenPruner) -> None:
        self._backbone, self._pruner = backbone, pruner
        self.checkpoint, self.device = backbone.checkpoint, backbone.device
        self.cache_key, self.pruner_key = backbone.cache_key, pruner.cache_key

    def encode_pixels(
        self, pixels: Array, prunable: bool = False, patch_mask: Array | None = None
    ) -> tuple[Array, Array]:
        if not prunable:
            return self._backbone.encode_pixels(pixels, prunable, patch_mask)
        hidden = self.run_stem(pixels)
        stem_tokens = normalize_stem_tokens(hidden)
        patch_mask = self._pruner.select_patches(stem_tokens)
        tokens, attention = self.run_masked_trunk(hidden, patch_mask)
        estimates = self._pruner.regressor.predict_tokens(stem_tokens)
        tokens[1:][~patch_mask.ravel()] = estimates[~patch_mask]
        return tokens, attention

    def run_stem(self, pixels: Array) -> Array:
        return self._backbone.run_stem(pixels)

    def run_trunk(self, hidden: Array) -> tuple[Array, Array]:
        return self._backbone.run_trunk(hidden)

    def map[Item, Output](
        self, function: Callable[[Item], Output], items: Iterable[Item]
    ) -> Iterator[Output]:
        return self._backbone.map(function, items)


def apply_pruner(backbone: Backbone, pruner: TokenPruner | None) -> Backbone:
    """Return `backbone` with `pruner`, or unchanged without one."""
    return PrunedBackbone(backbone, pruner) if pruner else backbone


def normalize_stem_tokens(hidden: Array) -> Array:
    """Return the stem's patch tokens RMS-normalized, as (grid_size, grid_size, embed_dim)."""
    patch_tokens, grid_size = hidden[1:], round((len(hidden) - 1) ** 0.5)
    mean_squares = np.einsum("nw,nw->n", patch_tokens, patch_tokens) / hidden.shape[-1]
    return (patch_tokens / np.sqrt(mean_squares + 1e-12)[:, None]).reshape(grid_size, grid_size, -1)
