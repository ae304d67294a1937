"""Caches the tokens of training photos on disk, by backbone, photo content and view."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fieldmark.backbones.base import Backbone, Tokens
from fieldmark.backbones.crops import View
from fieldmark.errors import CollectionError, PhotoError
from fieldmark.media.image import Photo, compute_photo_id, read_photo_bytes
from fieldmark.utils.arrays import quantize_int8
from fieldmark.utils.cache import Arrays, compute_digest, load_or_compute


@dataclass
class CachedPhoto:
    """A photo file that is decoded only on a cache miss."""

    backbone: Backbone
    path: Path
    photo_id: str

    @cached_property
    def photo(self) -> Photo:
        """The decoded file, verified so that a changed one is not cached under `photo_id`."""
        with suppress(PhotoError):
            if compute_photo_id(content := read_photo_bytes(self.path)) == self.photo_id:
                return Photo(content)
        raise CollectionError(f"{self.path} was changed or moved during the build. Build again.")

    def encode(self, view: View) -> Tokens:
        """Return dequantized tokens, on a miss too, so that a guide never depends on the cache."""
        entry = self.encode_quantized(view)
        return Tokens(view, entry["summary"], entry["grid"] * entry["step"], entry["attention"])

    def encode_quantized(self, view: View) -> Arrays:
        """Return the cache entry of `view`.

        Returns:
            `summary`, the class token (embed_dim,); `grid`, the int8 patch tokens
            (grid_size, grid_size, embed_dim); `step`, their scales (grid_size, grid_size, 1);
            and `attention` (grid_size, grid_size).
        """
        pruner_key = self.backbone.pruner_key if view.prunable else ""
        key = compute_digest(self.backbone.cache_key, pruner_key, self.photo_id, *view.key)
        return load_or_compute("tokens", key, lambda: self._compute_entry(view))

    def _compute_entry(self, view: View) -> Arrays:
        tokens = self.backbone.encode(self.photo, view)
        values, scales = quantize_int8(tokens.patch_tokens)
        entry = {"summary": tokens.cls_token, "grid": values, "step": scales}
        return entry | {"attention": tokens.attention}
