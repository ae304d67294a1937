"""A guide's judgments: adding, importing and exporting them.

Files refer to photos and regions by name, and the store by id. A name that now resolves to another
id is exported as NAME#ID, so that an export round-trips.
"""

import os
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy
from pydantic import ValidationError

from fieldmark.errors import FieldmarkError, JudgmentError, PhotoError
from fieldmark.inference.embeddings import Embedder
from fieldmark.media.image import compute_photo_id, read_photo_bytes
from fieldmark.results import Question, Record
from fieldmark.similarity.judgments import (
    Judgment,
    StoredJudgment,
    Study,
    compute_study,
    create_import_error,
    format_validation_error,
    read_judgments,
)
from fieldmark.similarity.space import SUBJECT_PART
from fieldmark.storage.gallery import Gallery
from fieldmark.storage.judgments import JudgmentStore, NameRow, decode_external_features
from fieldmark.storage.manifest import Manifest
from fieldmark.utils.files import AnyPath
from fieldmark.utils.names import normalize_path_name, resolve_name
from fieldmark.utils.progress import log, track_progress

if TYPE_CHECKING:
    from fieldmark.interview.session import Interview


class Coverage(Record):
    """Judgment counts of one region."""

    region: str | None  # None for the whole subject
    judgments: int
    people: int  # distinct values of `person`
    references: int  # photos that have been the reference
    photos: int  # photos that could be the reference


class Judgments:
    """The judgments of one guide."""

    def __init__(
        self, store: JudgmentStore, manifest: Manifest, gallery: Gallery, embedder: Embedder
    ) -> None:
        self.store = store
        self._manifest, self._gallery, self._embedder = manifest, gallery, embedder

    def __len__(self) -> int:
        return len(self.store)

    def __iter__(self) -> Iterator[Judgment]:
        """Yield every judgment, oldest first, with the current names of photos and regions."""
        judgments = self.store.read_judgments()
        photo_names = PhotoNameResolver(self._gallery, self.store, None).get_export_names()
        region_names = RegionNameResolver(self._manifest, self.store).get_export_names()
        for judgment in judgments:
            shown = [photo_names.get(photo_id, photo_id) for photo_id in judgment.shown]
            yield Judgment.model_construct(
                reference=photo_names.get(judgment.reference, judgment.reference),
                shown=shown,
                picked=[shown[index] for index in judgment.picked],
                ordered=judgment.ordered,
                region=region_names.get(judgment.part),
                person=judgment.person,
                seconds=judgment.seconds,
            )

    def add(
        self,
        question: Question,
        picked: Sequence[int],
        *,
        ordered: bool = True,
        person: int | str | None = None,
        seconds: float | None = None,
        ticket: str | None = None,
    ) -> None:
        """Store an answer to a question of `Guide.survey`. It is durable once this returns.

        `ticket` is an idempotency key: of the answers that share one, only the first is stored.
        """
        if question.reference is None:
            raise JudgmentError("`question` has no reference. Take one from `guide.survey`.")
        judgment = StoredJudgment(
            question.reference.photo_id,
            tuple(tile.photo_id for tile in question.tiles),
            tuple(question.validate_picks(picked)),
            ordered,
            question.region_id or RegionNameResolver(self._manifest, None).resolve(question.region),
            person,
            seconds,
            ticket or uuid.uuid4().hex,
        )
        self._add_gallery_judgments([judgment])

    def add_interview(
        self, interview: Interview, label: str, *, person: int | str | None = None
    ) -> int:
        """Store the answers of an interview whose true class is `label`, and count the new ones."""
        judgments = [replace(judgment, person=person) for judgment in interview.to_judgments(label)]
        return self._add_gallery_judgments(judgments)

    def import_file(self, path: AnyPath, *, photos: AnyPath | None = None) -> int:
        """Import a JSON Lines file atomically, and count the new judgments.

        `photos` is the directory of any photos that are not in the guide.
        """
        photo_resolver = PhotoNameResolver(self._gallery, self.store, photos)
        region_resolver, judgments = RegionNameResolver(self._manifest, self.store), []
        first_locations: dict[str, str] = {}  # by photo id
        for location, judgment in read_judgments(Path(path)):
            try:
                photo_ids = list(map(photo_resolver.resolve, [judgment.reference, *judgment.shown]))
                part = region_resolver.resolve(judgment.region)
                judgments.append(_to_stored_judgment(judgment, photo_ids, part))
            except FieldmarkError as error:
                raise create_import_error(location, str(error)) from error
            for photo_id in photo_ids:
                first_locations.setdefault(photo_id, location)
        if not judgments:
            raise JudgmentError(f"{path} holds no judgments. Write one JSON object on each line.")
        names = [*photo_resolver.get_name_rows(), *self._get_region_name_rows(judgments)]
        features = self._embed_new_photos(photo_resolver.files, first_locations)
        added_count = self.store.add(judgments, names, features)
        skipped_count = len(judgments) - added_count
        log.info("Imported %d judgments; %d were there already.", added_count, skipped_count)
        return added_count

    def study(self) -> Study:
        """Return agreement, answer times and position bias, by region and for the whole subject."""
        return compute_study(self)

    def coverage(self) -> list[Coverage]:
        """Return the counts of the whole subject, and then of each region."""
        counts_by_part, rows = self.store.count_by_part(), []
        regions = [(region.id, region.name) for region in self._manifest.regions]
        for part, name in [(SUBJECT_PART, None), *regions]:
            judgments, people, references = counts_by_part.get(part, (0, 0, 0))
            photo_count = np.count_nonzero(self._gallery.get_presence(part))
            counts = {"judgments": judgments, "people": people, "references": references}
            rows.append(Coverage(region=name, photos=max(photo_count, references), **counts))
        return rows

    def _add_gallery_judgments(self, judgments: Sequence[StoredJudgment]) -> int:
        """Store judgments of the guide's own photos, under the guide's names for them."""
        photos, index_by_id = self._gallery.photos, self._gallery.index_by_id
        photo_ids = {judgment.reference for judgment in judgments}
        photo_ids.update(*(judgment.shown for judgment in judgments))
        if not photo_ids <= index_by_id.keys():
            raise JudgmentError("The question is from another guide. Take one from this guide.")
        if not {judgment.part for judgment in judgments} <= set(self._manifest.parts) - {"scene"}:
            raise JudgmentError("The guide no longer has that region. Take a new question.")
        judgments = [_validate_judgment(judgment) for judgment in judgments]
        names = [
            (photo_id, photos[index_by_id[photo_id]].name, "photo")
            for photo_id in sorted(photo_ids)
        ]
        return self.store.add(judgments, names + self._get_region_name_rows(judgments), {})

    def _get_region_name_rows(self, judgments: Sequence[StoredJudgment]) -> list[NameRow]:
        parts, regions = {judgment.part for judgment in judgments}, self._manifest.regions
        return [(region.id, region.name, "region") for region in regions if region.id in parts]

    def _embed_new_photos(
        self, files: dict[str, Path], locations: dict[str, str]
    ) -> dict[str, bytes]:
        """Return serialized features of the external photos that lack those of any part.

        A photo that was embedded before is included if a rebuild has added parts since.
        """
        parts, embed_dim = self._manifest.parts, self._manifest.backbone.embed_dim
        stored = decode_external_features(self.store.read_external_features(), embed_dim)
        known = {photo_id for photo_id, by_part in stored.items() if by_part.keys() >= set(parts)}
        known.update(self._gallery.index_by_id)
        files = {photo_id: path for photo_id, path in files.items() if photo_id not in known}
        results = track_progress(self._embedder.embed_photos(files.values()), "Reading", len(files))
        features = {}
        for photo_id, result in zip(files, results, strict=True):
            if isinstance(result, PhotoError):
                raise create_import_error(locations[photo_id], str(result))
            by_part = dict(zip(parts, result.features.astype(np.float16), strict=True))
            features[photo_id] = safetensors.numpy.save(by_part)
        return features


class PhotoNameResolver:
    """Resolves a name to a file below `directory`, else a gallery photo, else a judged one."""

    def __init__(self, gallery: Gallery, store: JudgmentStore, directory: AnyPath | None) -> None:
        if directory and not os.path.isdir(directory):
            raise JudgmentError(f"`photos` must be an existing directory, got {directory}.")
        self._directory, history = Path(directory) if directory else None, store.read_names("photo")
        self._ids_by_name: dict[str, set[str]] = defaultdict(set)
        for photo_id, name in history:
            self._ids_by_name[_normalize_name(name)].add(photo_id)
            self._ids_by_name[_normalize_name(f"{name}#{photo_id}")].add(photo_id)
        self._ids_by_name |= {_normalize_name(photo.name): {photo.id} for photo in gallery.photos}
        self._name_by_id = dict(history) | {photo.id: photo.name for photo in gallery.photos}
        self._resolved: dict[str, str] = {}
        self.files: dict[str, Path] = {}  # the files that were resolved, by photo id

    def resolve(self, name: str) -> str:
        """Return the photo id of `name`."""
        if name not in self._resolved:
            self._resolved[name] = self._resolve_file(name) or self._resolve_known_name(name)
        return self._resolved[name]

    def get_name_rows(self) -> list[NameRow]:
        """Return the names resolved so far, for the store's history."""
        return [
            (photo_id, _to_posix(name).removesuffix(f"#{photo_id}"), "photo")
            for name, photo_id in self._resolved.items()
        ]

    def get_export_names(self) -> dict[str, str]:
        """Return an unambiguous name for each photo id."""
        return {
            photo_id: name
            if self._ids_by_name[_normalize_name(name)] == {photo_id}
            else f"{name}#{photo_id}"
            for photo_id, name in self._name_by_id.items()
        }

    def _resolve_file(self, name: str) -> str | None:
        relative_path = PureWindowsPath(name)
        if relative_path.anchor or ".." in relative_path.parts:
            raise JudgmentError(f"{name!r} must be a relative path below the directory `photos`")
        if not self._directory or not os.path.isfile(path := self._directory / _to_posix(name)):
            return None
        try:
            photo_id = compute_photo_id(read_photo_bytes(path))
        except PhotoError as error:
            raise JudgmentError(f"cannot read {path}: {error}") from error
        self.files[photo_id] = path
        return photo_id

    def _resolve_known_name(self, name: str) -> str:
        photo_ids = self._ids_by_name.get(_normalize_name(name), set())
        if len(photo_ids) == 1:
            return next(iter(photo_ids))
        if self._directory:
            raise JudgmentError(
                f"{name!r} is neither in {self._directory} nor a photo of the guide"
            )
        cause = "has referred to several photos" if photo_ids else "is not a photo of the guide"
        raise JudgmentError(f"{name!r} {cause}. Pass its directory as `photos`")


class RegionNameResolver:
    """Resolves a region's current name, or one under which it was judged before."""

    def __init__(self, manifest: Manifest, store: JudgmentStore | None) -> None:
        history = [] if store is None else store.read_names("region")
        self._id_by_name = {name: part for part, name in history}
        self._id_by_name |= {region.name: region.id for region in manifest.regions}
        self._id_by_qualified_name = {f"{name}#{part}": part for part, name in history}
        self._name_by_id = dict(history) | {region.id: region.name for region in manifest.regions}

    def resolve(self, name: str | None) -> str:
        """Return the part of `name`. None is the whole subject."""
        if name is None:
            return SUBJECT_PART
        if name in self._id_by_qualified_name:
            return self._id_by_qualified_name[name]
        return self._id_by_name[resolve_name(name, self._id_by_name, "region", whole_name=True)]

    def get_export_names(self) -> dict[str, str]:
        """Return an unambiguous name for each region id."""
        return {
            part: name if self._id_by_name[name] == part else f"{name}#{part}"
            for part, name in self._name_by_id.items()
        }


def _to_posix(name: str) -> str:
    return PureWindowsPath(name).as_posix()


def _normalize_name(name: str) -> str:
    return normalize_path_name(_to_posix(name))


def _to_stored_judgment(judgment: Judgment, photo_ids: list[str], part: str) -> StoredJudgment:
    """`photo_ids` has the reference and then the tiles. Copies of a photo merge into one tile."""
    reference, *tile_ids = photo_ids
    id_by_name = dict(zip(judgment.shown, tile_ids, strict=True))
    shown = tuple(dict.fromkeys(tile_ids))
    if len(shown) < 2:
        raise JudgmentError("shown has only copies of one photo")
    picked = tuple(dict.fromkeys(shown.index(id_by_name[name]) for name in judgment.picked))
    return StoredJudgment(
        reference, shown, picked, judgment.ordered, part, judgment.person, judgment.seconds
    )


def _validate_judgment(judgment: StoredJudgment) -> StoredJudgment:
    """Apply the validation of a file's line, so that the judgment can be exported and imported."""
    try:
        valid = Judgment.model_validate(
            {"reference": judgment.reference, "shown": judgment.shown, "picked": []}
            | {"ordered": judgment.ordered, "person": judgment.person, "seconds": judgment.seconds}
        )
    except ValidationError as error:
        cause = format_validation_error(error)
        raise JudgmentError(f"Cannot store that judgment: {cause}.") from error
    return replace(judgment, ordered=valid.ordered, person=valid.person, seconds=valid.seconds)
