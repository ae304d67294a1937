"""`Guide`, the facade over a stored guide's inference, similarity and editing."""

# Annotations stay strings, so that `inspect.signature` works on those of lazy imports.
from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial
from operator import length_hint
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fieldmark.backbones.devices import Hardware
from fieldmark.classification.priors import Checklist
from fieldmark.config import DEFAULT_MAX_SUBJECTS
from fieldmark.errors import FieldmarkError, JudgmentError, PhotoError
from fieldmark.guide.catalogue import Catalogue, Comparison
from fieldmark.guide.info import describe_manifest
from fieldmark.guide.revision import AdditionPolicy, Revision
from fieldmark.inference.checklists import (
    OnlyArgument,
    PriorArgument,
    load_checklist,
    resolve_class_weights,
)
from fieldmark.inference.embeddings import Embedder
from fieldmark.inference.explanations import Explainer
from fieldmark.inference.identifier import Backbones, Identifier
from fieldmark.inference.options import InferenceOptions, validate_options
from fieldmark.inference.reporting import ResultBuilder
from fieldmark.interview.feedback import Judgments
from fieldmark.media.image import Photo, PhotoSource
from fieldmark.media.sources import format_path
from fieldmark.results import Question, Result, Tile
from fieldmark.storage import guide_files
from fieldmark.storage.gallery import Gallery
from fieldmark.storage.guide_files import resolve_guide_path
from fieldmark.storage.judgments import JudgmentStore
from fieldmark.storage.manifest import Manifest
from fieldmark.utils.arrays import Array
from fieldmark.utils.cache import compute_digest
from fieldmark.utils.files import AnyPath
from fieldmark.utils.names import find_matching_names, resolve_name

# These load scipy, for which `identify` should not wait, so methods import them as they run.
if TYPE_CHECKING:
    from fieldmark.datasets.records import Entry
    from fieldmark.guide.audit import Audit
    from fieldmark.interview.region_metrics import RegionMetrics
    from fieldmark.interview.session import Interview
    from fieldmark.training.similarity import Lesson


class Guide:
    """Finds a photo's subjects and their parts, and names them. Threads may share a guide.

    A method that changes the stored guide returns it newly opened.
    """

    def __init__(self, directory: Path, hardware: Hardware) -> None:
        self.directory, self.hardware = directory.absolute(), hardware
        self.manifest = guide_files.read_manifest(directory)
        self.info = describe_manifest(self.manifest)
        self.album = Gallery(self.directory, self.manifest)
        self.identifier = Identifier(directory, self.manifest, hardware)
        self.embedder = Embedder(self.identifier, self.album)
        store = JudgmentStore(self.directory / guide_files.JUDGMENTS_FILE)
        self.judgments = Judgments(store, self.manifest, self.album, self.embedder)
        self._load_metrics = cache(
            partial(_load_region_metrics, self.directory, self.manifest, self.album)
        )
        self.catalogue = Catalogue(self.manifest, self.album, self._load_metrics)
        self._explainer = Explainer(self.manifest, self.identifier.head, self.album)

    @classmethod
    def open(cls, path: AnyPath, *, device: str = "auto", ray: str | None = None) -> Guide:
        """Open the directory that `build` made, or the packaged `birds`, or raise `GuideError`.

        `device` is "auto", "cpu" or "cuda". `ray` is a cluster's address, or "local".
        """
        return guide_files.retry_on_change(
            lambda: cls(resolve_guide_path(path), Hardware(device, ray))
        )

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle by path, so that a worker process opens the guide once for itself."""
        return _open_in_worker, (self.directory, self.fingerprint)

    @property
    def fingerprint(self) -> str:
        """A hash of everything that results depend on, which excludes similarity and audits."""
        excluded: dict[str, Any] = {
            "format": True,
            "photo_count": True,
            "similarity": True,
            "unreadable": True,
            "files": {
                guide_files.SIMILARITY_FILE,
                guide_files.PHOTO_LIST_FILE,
                guide_files.REMOVALS_FILE,
            },
        }
        return compute_digest(self.manifest.model_dump_json(exclude=excluded))

    def checklist(
        self, only: OnlyArgument | None = None, prior: PriorArgument | None = None
    ) -> Checklist | None:
        """Return a prior from the expected classes (`only`) and their weights (`prior`)."""
        return load_checklist(list(self.info.classes), only, prior)

    def identify(
        self,
        photo: PhotoSource | Photo,
        *,
        top: int | None = 5,
        explain: bool = False,
        checklist: Checklist | None = None,
        names_only: bool = False,
        box: Sequence[float] | None = None,
        views: int | None = None,
        consensus: str | None = None,
        max_subjects: int = DEFAULT_MAX_SUBJECTS,
    ) -> Result:
        """Identify a path, the bytes of a file, a PIL image or an RGB array.

        `top` is the number of candidates, or None for all. `explain` adds why the first won.
        `names_only` exits at the first confident view, and gives no parts. `box` is the
        subject's, if it is known. A hard photo may use up to `views` views, and `consensus` is
        "medoid" or "medoid-shift". The result has up to `max_subjects` subjects.
        Raises `PhotoError` if the photo cannot be read.
        """
        options = validate_options(box, views, consensus, names_only, max_subjects, explain)
        result_builder = self._create_result_builder(top, explain, checklist, names_only)
        result = self._identify_photo(
            self.load_backbones(single_photo=True), result_builder, photo, options
        )
        if result.error:
            raise PhotoError(f"Cannot read {result.photo or 'the photo'}: {result.error}.")
        return result

    def identify_all(
        self,
        photos: Iterable[PhotoSource],
        *,
        top: int | None = 5,
        explain: bool = False,
        checklist: Checklist | None = None,
        names_only: bool = False,
        box: Sequence[float] | None = None,
        boxes: Iterable[Sequence[float] | None] | None = None,
        views: int | None = None,
        consensus: str | None = None,
        max_subjects: int = DEFAULT_MAX_SUBJECTS,
    ) -> Iterator[Result]:
        """Identify lazily, in order, on every core. An unreadable photo's result has an `error`.

        `box` is the subject's in every photo. Alternatively, `boxes` has one or None for each.
        """
        options = validate_options(box, views, consensus, names_only, max_subjects, explain)
        backbones = self.load_backbones(single_photo=length_hint(photos) == 1)
        identify_one = partial(
            self._identify_photo,
            backbones,
            self._create_result_builder(top, explain, checklist, names_only),
        )
        if boxes is None:
            return backbones.primary.map(
                partial(identify_one, options=options), _require_iterable(photos)
            )
        if box is not None:
            raise TypeError("expected box or boxes, got both")
        return backbones.primary.map(
            lambda pair: identify_one(
                pair[0],
                validate_options(pair[1], views, consensus, names_only, max_subjects, explain),
            ),
            zip(_require_iterable(photos), boxes, strict=True),
        )

    def compare(self, first: str, second: str) -> Comparison:
        """Return where two classes differ. A label may be shortened to words unique to it."""
        return self.catalogue.compare(first, second)

    def similarity(
        self,
        photo: PhotoSource | Tile,
        others: Iterable[PhotoSource | Tile],
        region: str | None = None,
    ) -> Array:
        """Return the log-similarity of each of `others` to `photo`, in a region or overall.

        The shape is (len(others),). Identical appearance gives 0, and anything else less.
        """
        part = self.region_metrics.resolve_part(region)
        embeddings = list(self.embedder.embed_or_look_up([photo, *_require_iterable(others)]))
        return self.region_metrics.compute_log_similarities(embeddings, part)

    def interview(
        self,
        photo: PhotoSource | None = None,
        *,
        subject: int = 0,
        prior: PriorArgument | None = None,
        checklist: Checklist | None = None,
        strategy: str = "information",
        seed: int = 0,
    ) -> Interview:
        """Start an interview about `subject`, which is an index into those that `identify` gives.

        `prior` replaces the classifier's probabilities, and `checklist` reweights either.
        """
        from fieldmark.interview.session import Interview, create_initial_state

        metrics, checklist = self.region_metrics, self._check_checklist(checklist)
        weights = None if prior is None else resolve_class_weights(list(self.info.classes), prior)
        embedding = None if photo is None else self.embedder.embed_subject(photo, subject)
        return Interview(
            metrics, create_initial_state(metrics, embedding, weights, strategy, seed, checklist)
        )

    def resume(self, saved: str | bytes) -> Interview:
        """Resume an interview from the JSON that its `save` returned."""
        from fieldmark.interview.session import Interview

        return Interview.resume(self.region_metrics, saved)

    def survey(
        self,
        count: int,
        *,
        seed: int = 0,
        regions: Sequence[str | None] | None = None,
        study: bool = False,
    ) -> Iterator[Question]:
        """Yield questions for collecting judgments. In `regions`, None is the whole subject.

        A `study` gives everyone the same `count` grids, each both by region and whole.
        """
        from fieldmark.interview.region_metrics import generate_survey

        judgments = [] if study else self.judgments.store.read_judgments()
        metrics = self.region_metrics
        grids = generate_survey(
            metrics, judgments, count, seed, regions and _to_list(regions), study
        )
        return (metrics.build_question(part, grid[1:], grid[0]) for part, grid in grids)

    def learn(self, judgments: AnyPath | None = None, *, photos: AnyPath | None = None) -> Lesson:
        """Import a file of judgments if one is given, then learn from all that the guide has."""
        from fieldmark.training.similarity import fit_and_commit_similarity

        self.album.require_photos()
        if judgments is not None:
            self.judgments.import_file(judgments, photos=photos)
        elif photos is not None:
            raise JudgmentError("`photos` is read only with a file of judgments. Pass that too.")
        elif not len(self.judgments):
            raise JudgmentError(f"{self.directory.name} has no judgments yet. Give a file of them.")
        lesson = fit_and_commit_similarity(self.directory, self.judgments.store)
        self._load_metrics.cache_clear()
        return lesson

    def audit(self, *, top: int | None = None) -> Audit:
        """Return the probably mislabelled photos, or the `top` likeliest, and near-duplicates."""
        from fieldmark.guide.audit import audit_gallery

        return audit_gallery(self.manifest, self.album, top)

    def add(
        self,
        collection: AnyPath,
        *,
        label: str | None = None,
        label_column: str | None = None,
        skip_missing: bool = False,
        former_names: str | None = None,
        restore_removed: bool = False,
    ) -> Guide:
        """Add the training photos of a collection or, with `label`, a photo or a directory.

        Args:
            label_column: The label column of a table.
            skip_missing: Leave out listed photos that do not exist.
            former_names: What a label means that a class had before a rename or a merge: "join"
                adds its photos to that class, and "new" creates a class. By default a `label`
                creates one, and a collection with such a label is refused.
            restore_removed: Include removed photos even in a repeat of an earlier addition.
        """
        from fieldmark.datasets.loader import read_additions

        self.album.require_photos()
        label = label and next(iter(find_matching_names(label, self.info.classes)), label)
        policy = AdditionPolicy(former_names or ("new" if label else None), restore_removed)
        entries = read_additions(Path(collection), label, label_column, skip_missing)
        return self._apply_revision(Revision(), entries, policy)

    def remove(self, labels: Sequence[str] = (), *, photos: Sequence[str] = ()) -> Guide:
        """Remove classes, and single photos by name."""
        return self.revise(Revision(remove=_to_list(labels), remove_photos=_to_list(photos)))

    def relabel(self, photos: Sequence[str], label: str, *, new: bool = False) -> Guide:
        """Move photos to a class, which has to exist unless `new` is set."""
        label = label if new else resolve_name(label, self.info.classes, "class")
        return self.revise(Revision(relabel=dict.fromkeys(_to_list(photos), label)))

    def rename(self, old: str, new: str) -> Guide:
        """Rename the class `old` to `new`."""
        return self.revise(Revision(rename={old: new}))

    def merge(self, labels: Sequence[str], into: str, *, new: bool = False) -> Guide:
        """Join classes with the class `into` or, if `new` is set, under that name."""
        names = self.info.classes
        sources = [
            resolve_name(label, names, "class", whole_name=True) for label in _to_list(labels)
        ]
        if not sources:
            raise FieldmarkError("There is nothing to merge. Give one label or more.")
        target = sources[0] if new else resolve_name(into, names, "class", whole_name=True)
        merge = {label: target for label in sources if label != target}
        return self.revise(Revision(merge=merge, rename={target: into} if new else {}))

    def revise(self, revision: Revision) -> Guide:
        """Make several changes in one step, with one fit of the classifier."""
        return self._apply_revision(revision, [], AdditionPolicy("new", restore_removed=True))

    def edit_regions(
        self, *, rename: Mapping[str, str] | None = None, drop: Sequence[str] = ()
    ) -> Guide:
        """Rename or drop regions."""
        from fieldmark.guide.edit import edit_regions

        self.album.require_photos()
        edit_regions(self.directory, rename or {}, _to_list(drop))
        return self._reopen()

    @property
    def region_metrics(self) -> RegionMetrics:
        """The similarity metrics, loaded on first use."""
        return self._load_metrics()

    def load_backbones(self, single_photo: bool) -> Backbones:
        """Load the backbones now, set up for one photo or for a batch."""
        return self.identifier.load_backbones(single_photo)

    def _reopen(self) -> Guide:
        return Guide.open(
            self.directory, device=self.hardware.device, ray=self.hardware.ray_address
        )

    def _apply_revision(
        self, revision: Revision, entries: Sequence[Entry], policy: AdditionPolicy
    ) -> Guide:
        from fieldmark.guide.edit import apply_revision

        self.album.require_photos()
        apply_revision(self.directory, revision, entries, policy, self.hardware)
        return self._reopen()

    def _create_result_builder(
        self, top: int | None, explain: bool, checklist: Checklist | None, names_only: bool
    ) -> ResultBuilder:
        """Validate the options here, before a caller starts to write results."""
        if top is not None and top < 1:
            raise ValueError(f"expected top to be 1 or more, got {top}")
        if explain and names_only:
            raise FieldmarkError("An explanation needs the parts. Leave out `names_only`.")
        self.identifier.pipeline.localizer.check_dependencies()
        return ResultBuilder(
            self.manifest, top, explain, self._check_checklist(checklist), not names_only
        )

    def _identify_photo(
        self,
        backbones: Backbones,
        result_builder: ResultBuilder,
        source: PhotoSource | Photo,
        options: InferenceOptions,
    ) -> Result:
        name = format_path(source) if isinstance(source, str | os.PathLike) else None
        try:
            photo = source if isinstance(source, Photo) else Photo(source)
            prediction = self.identifier.predict_photo(photo, backbones, options)
        except PhotoError as error:
            return Result(photo=name, error=str(error))
        subjects = [
            result_builder.build_subject(entry, self._explainer) for entry in prediction.subjects
        ]
        return Result(
            photo=name,
            width=photo.size[0],
            height=photo.size[1],
            subjects=subjects,
            max_subjects_reached=prediction.max_subjects_reached,
        )

    def _check_checklist(self, checklist: Checklist | None) -> Checklist | None:
        if checklist and checklist.labels != tuple(self.info.classes):
            raise FieldmarkError("That checklist is for other classes. Make it with this guide.")
        return checklist


def _load_region_metrics(directory: Path, manifest: Manifest, gallery: Gallery) -> RegionMetrics:
    from fieldmark.interview.region_metrics import load_region_metrics

    return load_region_metrics(directory, manifest, gallery)


@lru_cache(maxsize=1)
def _open_in_worker(directory: Path, fingerprint: str) -> Guide:
    guide = Guide.open(directory, device="cpu")
    if guide.fingerprint != fingerprint:
        raise guide_files.GuideChangedError(directory)
    return guide


def _require_iterable[Item](photos: Iterable[Item]) -> Iterable[Item]:
    if isinstance(photos, str | bytes | os.PathLike | Tile):
        raise TypeError("expected several photos, got one; pass a list")
    return photos


def _to_list[Name: str | None](names: Sequence[Name]) -> list[Name]:
    """Accept a single name in place of a list."""
    return [names] if isinstance(names, str) else list(names)  # type: ignore[list-item]
