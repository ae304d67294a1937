"""The backbone interface that every backend implements, and its output."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
from cachetools import LRUCache, cached
from numpy.lib.stride_tricks import sliding_window_view

from fieldmark.backbones.crops import View
from fieldmark.backbones.registry import Checkpoint
from fieldmark.media.image import Photo
from fieldmark.utils.arrays import Array
from fieldmark.utils.parallel import ordered_map

MEMOIZED_VIEW_COUNT = 16


@dataclass(frozen=True)
class Tokens:
    """The backbone's output for one view."""

    view: View
    cls_token: Array  # (embed_dim,)
    patch_tokens: Array  # (grid_size, grid_size, embed_dim)
    attention: Array  # (grid_size, grid_size), from the class token; 0 for a pruned patch

    def replace_patches(self, target_mask: Array, source_mask: Array) -> Tokens:
        """Return a copy whose patches in `target_mask` are the mean of those in `source_mask`.

        Both masks are boolean, of shape (grid_size, grid_size). An empty one changes nothing.
        """
        if not (target_mask.any() and source_mask.any()):
            return self
        mean = self.patch_tokens[source_mask].mean(axis=0)
        return replace(self, patch_tokens=np.where(target_mask[..., None], mean, self.patch_tokens))

    def resample(self, view: View) -> Tokens:
        """Return these tokens on the grid of `view`, by nearest-neighbor interpolation."""
        indices = self.view.find_nearest_patches(view)
        return Tokens(view, self.cls_token, self.patch_tokens[indices], self.attention[indices])


EncodeFunction = Callable[[View], Tokens]


def memoize_encoder(encode: EncodeFunction) -> EncodeFunction:
    """Return `encode` with an in-memory cache of the most recently used views."""
    return cached(LRUCache(MEMOIZED_VIEW_COUNT), key=attrgetter("key"))(encode)


class Backbone(ABC):
    """A frozen vision transformer, in two stages: the stem and the trunk. Thread-safe."""

    checkpoint: Checkpoint
    cache_key: str  # a digest of everything that the tokens depend on, except the input
    pruner_key: str = ""  # a digest of the pruner, on which a prunable view also depends
    device: str = "cpu"  # as torch names it

    def encode(self, photo: Photo, view: View) -> Tokens:
        """Return the tokens of one view of `photo`."""
        spec, shape = self.checkpoint.spec, (view.grid_size, view.grid_size)
        pixels = view.extract_pixels(photo, spec.patch_size)
        tokens, attention = self.encode_pixels(pixels, view.prunable, view.patch_mask)
        attention = attention[1:].reshape(shape)
        if spec.has_attention_spikes and attention.all():  # a pruned patch has an attention of 0
            attention = _remove_spikes(attention)
        return Tokens(view, tokens[0], tokens[1:].reshape(*shape, -1), attention)

    def encode_pixels(
        self, pixels: Array, prunable: bool = False, patch_mask: Array | None = None
    ) -> tuple[Array, Array]:
        """Run the model on one square crop.

        Args:
            pixels: uint8 RGB of shape (size_px, size_px, 3), a whole number of patches wide.
            prunable: Whether a backbone with a pruner applies it.
            patch_mask: The patches that go through the trunk, of shape (grid_size, grid_size).

        Returns:
            Tokens of shape (1 + patch_count, embed_dim), and the class token's attention to them
            in the last block, of shape (1 + patch_count,). Index 0 is the class token.
        """
        hidden = self.run_stem(pixels)
        if patch_mask is None:
            return self.run_trunk(hidden)
        return self.run_masked_trunk(hidden, patch_mask)

    def run_masked_trunk(self, hidden: Array, patch_mask: Array) -> tuple[Array, Array]:
        """As `run_trunk`, with tokens and attention of 0 outside `patch_mask`."""
        is_kept = np.append(True, patch_mask)
        tokens, attention = np.zeros_like(hidden), np.zeros(len(hidden), np.float32)
        tokens[is_kept], attention[is_kept] = self.run_trunk(hidden[is_kept])
        return tokens, attention

    def map[Item, Output](
        self, function: Callable[[Item], Output], items: Iterable[Item]
    ) -> Iterator[Output]:
        """Map a function that encodes, in order, with enough concurrency to saturate the device."""
        return ordered_map(function, items)

    @abstractmethod
    def run_stem(self, pixels: Array) -> Array:
        """Return the (1 + patch_count, embed_dim) hidden state after the first blocks."""

    @abstractmethod
    def run_trunk(self, hidden: Array) -> tuple[Array, Array]:
        """Return the tokens and attention of the class token's row and any others of `hidden`."""


def _remove_spikes(attention: Array) -> Array:
    """Limit each patch's attention to the median of its 3 x 3 neighborhood."""
    neighborhoods = sliding_window_view(np.pad(attention, 1), (3, 3))
    return np.minimum(attention, np.median(neighborhoods, axis=(2, 3)))
