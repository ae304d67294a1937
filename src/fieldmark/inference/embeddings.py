"""Embeds the photos that similarity queries, interviews and judgments refer to."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from threading import Lock

import numpy as np
from cachetools import LRUCache

from fieldmark.errors import FieldmarkError, PhotoError
from fieldmark.inference.identifier import Identifier, InstancePrediction
from fieldmark.inference.options import InferenceOptions
from fieldmark.media.image import Photo, PhotoSource, compute_photo_id, read_photo_bytes
from fieldmark.media.sources import format_path
from fieldmark.results import Tile
from fieldmark.storage.gallery import Gallery
from fieldmark.utils.arrays import Array
from fieldmark.utils.parallel import ordered_map

MAX_CACHED_PHOTOS = 2000  # at 25 KB each


@dataclass(frozen=True)
class Embedding:
    """One subject's part embeddings and class probabilities."""

    photo_id: str  # empty for a photo without a file, and for a photo's further subjects
    features: Array  # (part_count, embed_dim), in the order of `Manifest.parts`
    presence: dict[str, float]  # of the present regions, by id
    probabilities: Array  # (class_count,)


class Embedder:
    """Embeds photos, with an in-memory cache by file content. Threads may share it."""

    def __init__(self, identifier: Identifier, gallery: Gallery) -> None:
        self._identifier, self._gallery = identifier, gallery
        self._cache: LRUCache[str, list[Embedding]] = LRUCache(MAX_CACHED_PHOTOS)
        self._lock = Lock()

    def embed_photos(self, sources: Iterable[PhotoSource]) -> Iterator[Embedding | PhotoError]:
        """Yield each photo's first subject as `identify` finds it, or its error."""

        def embed(source: PhotoSource) -> Embedding | PhotoError:
            try:
                return self._embed_source(source)[0]
            except PhotoError as error:
                return error

        return ordered_map(embed, sources)

    def embed_or_look_up(self, sources: Sequence[PhotoSource | Tile]) -> Iterator[Embedding]:
        """Yield each first subject. A training photo gets its stored embedding and true class."""
        return ordered_map(lambda source: self._embed_source(source, look_up=True)[0], sources)

    def embed_subject(self, source: PhotoSource, subject: int) -> Embedding:
        """Return the embedding of the photo's subject with this index."""
        embeddings = self._embed_source(source, single_photo=True)
        if subject not in range(len(embeddings)):
            raise FieldmarkError(
                f"`subject` must be between 0 and {len(embeddings) - 1} for this photo, "
                f"got {subject}."
            )
        return embeddings[subject]

    def _embed_source(
        self, source: PhotoSource | Tile, *, single_photo: bool = False, look_up: bool = False
    ) -> list[Embedding]:
        if isinstance(source, Tile):
            return [self._look_up(source.photo_id)]
        name = format_path(source) if isinstance(source, str | os.PathLike) else "the photo"
        try:
            content = read_photo_bytes(source) if isinstance(source, str | os.PathLike) else source
            if not isinstance(content, bytes):
                return self._embed_photo("", Photo(content), single_photo)
            photo_id = compute_photo_id(content)
            if look_up and photo_id in self._gallery.index_by_id:
                return [self._look_up(photo_id)]
            with self._lock:
                embeddings = self._cache.get(photo_id)
            embeddings = embeddings or self._embed_photo(photo_id, Photo(content), single_photo)
            with self._lock:
                return self._cache.setdefault(photo_id, embeddings)
        except PhotoError as error:
            raise PhotoError(f"Cannot read {name}: {error}.") from error

    def _embed_photo(self, photo_id: str, photo: Photo, single_photo: bool) -> list[Embedding]:
        """A photo without a subject is embedded as a whole."""
        identifier, backbones = self._identifier, self._identifier.load_backbones(single_photo)
        options = InferenceOptions(needs_close_up=True)
        predictions = identifier.predict_photo(photo, backbones, options).subjects
        first, *others = predictions or [identifier.predict_whole_photo(photo, backbones)]
        return [_to_embedding(photo_id, first), *(_to_embedding("", other) for other in others)]

    def _look_up(self, photo_id: str) -> Embedding:
        gallery = self._gallery
        if (index := gallery.index_by_id.get(photo_id)) is None:
            raise PhotoError("That tile belongs to another guide. Pass the photo itself.")
        presence = {part: region.presence for part, region in gallery.photos[index].regions.items()}
        one_hot = np.arange(len(gallery.indices_by_label)) == gallery.class_indices[index]
        return Embedding(photo_id, gallery.get_features([index])[0], presence, one_hot)


def _to_embedding(photo_id: str, prediction: InstancePrediction) -> Embedding:
    instance = prediction.instance
    assert instance
    regions = instance.regions.items()
    presence = {part: region.presence for part, region in regions if region.is_present}
    probabilities = np.exp(prediction.class_prediction.log_probabilities)
    return Embedding(photo_id, instance.stack_embeddings(), presence, probabilities)
