"""Batch identification, as in the `identify` command: results, images, sidecars and copies."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import chain, islice, starmap, tee
from pathlib import Path

from fieldmark.classification.priors import Checklist
from fieldmark.config import DEFAULT_MAX_SUBJECTS
from fieldmark.errors import PhotoError
from fieldmark.export.journal import Outcome, open_resumable_output
from fieldmark.export.sorting import PhotoSorter
from fieldmark.export.writers import OutputConfig, ResultWriter
from fieldmark.guide.guide import Guide
from fieldmark.inference.options import validate_options
from fieldmark.media.sources import PhotoBatch, PhotoFile
from fieldmark.results import Result
from fieldmark.utils.cache import compute_digest
from fieldmark.utils.files import AnyPath, create_file
from fieldmark.utils.output import (
    JPEG_QUALITY,
    TemporaryFiles,
    iter_numbered_paths,
    move_if_absent,
    translate_write_errors,
)
from fieldmark.utils.parallel import ordered_map
from fieldmark.utils.progress import log, track_progress
from fieldmark.visualization.annotate import draw


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `Guide.identify_all`. `top=None` lists every class."""

    top: int | None = 5
    explain: bool = False
    checklist: Checklist | None = None
    names_only: bool = False
    box: Sequence[float] | None = None
    views: int | None = None
    consensus: str | None = None
    max_subjects: int = DEFAULT_MAX_SUBJECTS

    def __post_init__(self) -> None:
        """Reject invalid values before any file is written."""
        validate_options(self.box, self.views, self.consensus, self.names_only, self.max_subjects)


class Run:
    """Identifies photos and directories, and writes each photo's files as its result arrives.

    Args:
        draw: The output directory for annotated images.
        sort: The output directory for copies of the photos, by class.
        xmp: Write XMP sidecars.
        lightroom: Write XMP sidecars under Lightroom's file names.

    Attributes:
        unreadable: The number of results with an error.
        failed_sidecar_count: The number of sidecars that could not be written.
    """

    def __init__(
        self,
        guide: Guide,
        photos: AnyPath | Iterable[AnyPath],
        options: Options | None = None,
        *,
        draw: AnyPath | None = None,
        sort: AnyPath | None = None,
        xmp: bool = False,
        lightroom: bool = False,
    ) -> None:
        self._guide, self._options = guide, options or Options()
        self._draw, self._sort = (None if path is None else Path(path) for path in (draw, sort))
        self._xmp, self._lightroom = xmp or lightroom, lightroom
        paths = [photos] if isinstance(photos, str | os.PathLike) else photos
        output_directories = [path for path in (self._sort, self._draw) if path]
        self.batch = PhotoBatch([Path(path) for path in paths], output_directories)
        self.unreadable = self.failed_sidecar_count = 0

    def results(self) -> Iterator[Result]:
        """Yield the results lazily, in input order."""
        outcomes = self._process_photos(self.batch, TemporaryFiles())
        return self._track_outcomes(outcomes, self.batch.photo_count)

    def write(
        self,
        output: AnyPath,
        *,
        format: str | None = None,
        ids: AnyPath | None = None,
        individuals: int | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write the results as `write_results` does, resuming an equal run that was interrupted."""
        path, options = Path(output), self._options
        config = OutputConfig(
            format=format,
            ids=ids,
            individuals=individuals,
            top=options.top,
            explain=options.explain,
            with_checklist=options.checklist is not None,
            names_only=options.names_only,
        )
        writer = ResultWriter(path, self._guide.info, self.batch.iter_names, config)
        photos = (photo for photo in self.batch if ids is None or writer.includes_photo(photo.path))
        process = partial(self._process_photos, temporary_files=TemporaryFiles(path))
        settings, encoding = self._get_settings(), writer.encoding
        with open_resumable_output(path, encoding, settings, photos, overwrite) as (journal, file):
            outcomes = journal.iter_outcomes(process)
            writer.write(self._track_outcomes(outcomes, journal.planned_count), file)

    def _get_settings(self) -> dict[str, str]:
        """Return what a photo's result and files depend on. Journals store these keys."""
        options = self._options
        parameters = vars(options) | {
            "box": None if options.box is None else [float(edge) for edge in options.box],
            "draw": self._draw and os.path.realpath(self._draw),
            "sort": self._sort and os.path.realpath(self._sort),
            "xmp": self._xmp,
            "lightroom": self._lightroom,
        }
        del parameters["checklist"]
        return {
            "fieldmark's version": version("fieldmark"),
            "the guide": self._guide.fingerprint,
            "--only or --prior": options.checklist.key if options.checklist else "",
        } | {f"--{name.replace('_', '-')}": repr(value) for name, value in parameters.items()}

    def _process_photos(
        self, photos: Iterable[PhotoFile], temporary_files: TemporaryFiles
    ) -> Iterator[Outcome]:
        """Identify each photo and write its files. This is idempotent, so a run can resume."""
        if not (self._xmp or self._sort):
            return map(Outcome, self._identify_and_draw(photos, temporary_files))
        from fieldmark.export.xmp.sidecars import SidecarWriter  # lxml is slow to import

        inputs, photos = tee(photos)
        results = self._identify_and_draw(inputs, temporary_files)
        sidecars = SidecarWriter(temporary_files, self._lightroom)
        sorter = self._sort and PhotoSorter(self._sort, self._guide.info.classes, temporary_files)

        def export_photo(photo: PhotoFile, result: Result) -> Outcome:
            if result.error:
                return Outcome(result)
            failed_sidecar_count = sidecars.write_result(photo.path, result) if self._xmp else 0
            if sorter:
                sorter.copy_photo(photo.path, result, sidecars.find_existing(photo.path))
            return Outcome(result, failed_sidecar_count)

        return map(export_photo, photos, results, strict=True)

    def _identify_photos(self, photos: Iterable[PhotoFile], options: Options) -> Iterator[Result]:
        paths = (photo.path for photo in photos)
        head = list(islice(paths, 2))  # given as a list, a single photo uses every CPU core
        return self._guide.identify_all(chain(head, paths) if head[1:] else head, **vars(options))

    def _identify_and_draw(
        self, photos: Iterable[PhotoFile], temporary_files: TemporaryFiles
    ) -> Iterator[Result]:
        """Yield results in order. An annotated image goes to its photo's path below `draw`."""
        options, directory = self._options, self._draw
        if directory is None:
            return self._identify_photos(photos, options)
        inputs, photos = tee(photos)
        drawing_options = options if options.names_only else replace(options, explain=True)
        pairs = zip(photos, self._identify_photos(inputs, drawing_options), strict=True)
        with translate_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)

        def save_image(photo: PhotoFile, result: Result, jpeg: bytes | None) -> Result:
            if jpeg:
                path = directory / photo.relative_path.with_suffix(".jpg")
                _save_jpeg(jpeg, path, photo.path, temporary_files)
            return result if options.explain else _remove_explanations(result)

        # Saving in input order gives a photo's image the same numeric suffix in every run.
        return starmap(
            save_image, ordered_map(lambda pair: _render_jpeg(self._guide, *pair), pairs)
        )

    def _track_outcomes(self, outcomes: Iterable[Outcome], total: int) -> Iterator[Result]:
        """Yield the results under a progress bar, and count failures and truncated results."""
        self.unreadable = self.failed_sidecar_count = 0
        truncated_count, first_truncated = 0, None
        for result, failed_sidecar_count in track_progress(outcomes, "Identifying", total):
            self.failed_sidecar_count += failed_sidecar_count
            if result.error:
                self.unreadable += 1
                log.warning("Cannot read %s: %s.", result.photo, result.error)
            if result.max_subjects_reached:
                truncated_count += 1
                first_truncated = first_truncated or result.photo
            yield result
        if truncated_count:
            log.warning(
                "Photos that reached the limit of %d subjects: %d, such as %s. "
                "Raise `max_subjects` to identify the rest.",
                self._options.max_subjects,
                truncated_count,
                first_truncated,
            )


def _render_jpeg(
    guide: Guide, photo: PhotoFile, result: Result
) -> tuple[PhotoFile, Result, bytes | None]:
    if result.error:
        return photo, result, None
    try:
        image = draw(guide, photo.path, result)
    except PhotoError as error:  # the file changed after it was identified
        return photo, Result(photo=result.photo, error=str(error)), None
    # The comment distinguishes the images of two photos with the same pixels.
    comment = compute_digest(result.photo)
    image.save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY, comment=comment)
    return photo, result, buffer.getvalue()


def _save_jpeg(jpeg: bytes, path: Path, photo: Path, temporary_files: TemporaryFiles) -> None:
    """Save at the first unused numbered variant of `path`, unless an earlier one equals `jpeg`."""
    with translate_write_errors(path), temporary_files.reserve_path(path.parent) as temporary_path:
        with create_file(temporary_path, sources=[photo]) as file:
            file.write(jpeg)
        for destination in iter_numbered_paths(path):
            if move_if_absent(temporary_path, destination):
                return
            if destination.is_file() and destination.read_bytes() == jpeg:
                return


def _remove_explanations(result: Result) -> Result:
    subjects = [subject.model_copy(update={"explanation": None}) for subject in result.subjects]
    return result.model_copy(update={"subjects": subjects})
