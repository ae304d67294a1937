"""Selects the format of an output file, and streams results or judgments into it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from fieldmark.errors import OutputError
from fieldmark.export.coco import PhotoLister, resolve_ids, write_coco
from fieldmark.export.tables import CSV_ENCODING, write_csv, write_deeplabcut
from fieldmark.guide.info import Info
from fieldmark.media.sources import format_path
from fieldmark.results import Record, Result
from fieldmark.similarity.judgments import Judgment
from fieldmark.utils.files import AnyPath
from fieldmark.utils.output import open_text_output

# Of two formats with the same suffix, the first is the default.
FORMAT_SUFFIXES = {"jsonl": ".jsonl", "csv": ".csv", "coco": ".json", "dlc": ".csv"}
KEYPOINT_FORMATS = {"coco": "COCO results", "dlc": "DeepLabCut files"}


@dataclass(frozen=True)
class OutputConfig:
    """The format arguments of `write_results`, and whether the results will lack keypoints."""

    format: str | None
    ids: AnyPath | None
    individuals: int | None
    top: int | None
    explain: bool
    with_checklist: bool
    names_only: bool = False


class ResultWriter:
    """Writes results in the format of `path`. The constructor validates `config`."""

    def __init__(
        self, path: Path, info: Info, list_photos: PhotoLister, config: OutputConfig
    ) -> None:
        self._info, self._config, self._format = info, config, _resolve_format(path, info, config)
        self.encoding = CSV_ENCODING if self._format == "csv" else "utf-8"
        self._ids = None
        if self._format == "coco":
            annotations = None if config.ids is None else Path(config.ids)
            self._ids = resolve_ids(info, annotations, list_photos)
            self._ids.check_output_path(path)

    def includes_photo(self, photo: AnyPath) -> bool:
        """Return False for a photo that the output would omit, which need not be identified."""
        return self._ids is None or self._ids.get_image_id(format_path(photo)) is not None

    def write(self, results: Iterable[Result], file: TextIO) -> None:
        """Write `results` to `file` as they arrive."""
        info, config = self._info, self._config
        if self._ids:
            write_coco(results, file, self._ids)
        elif self._format == "dlc":
            write_deeplabcut(results, file, info.keypoints, config.individuals)
        elif self._format == "csv":
            top, explain = config.top, config.explain
            write_csv(results, file, info, top, explain, with_checklist=config.with_checklist)
        else:
            write_jsonl(results, file)


def write_results(
    results: Iterable[Result],
    path: AnyPath,
    info: Info,
    *,
    top: int | None = 5,
    explain: bool = False,
    with_checklist: bool = False,
    format: str | None = None,
    ids: AnyPath | None = None,
    photos: Iterable[AnyPath] = (),
    individuals: int | None = None,
    overwrite: bool = False,
) -> None:
    """Write `.jsonl`, `.csv` or COCO `.json`, or with `format="dlc"` DeepLabCut's `.csv`.

    A plain CSV's columns follow `info`, `top` (None for every class), `explain` and
    `with_checklist`, which a list of results does not need. DeepLabCut's follow `individuals`.
    COCO's ids come from the annotation file `ids`, or else from one near `photos`, the paths that
    were identified, or else from file names and order.
    """
    config = OutputConfig(format, ids, individuals, top, explain, with_checklist)
    names = [format_path(photo) for photo in photos]
    writer = ResultWriter(Path(path), info, lambda: names, config)
    with open_text_output(Path(path), overwrite, writer.encoding) as file:
        writer.write(results, file)


def write_judgments(
    judgments: Iterable[Judgment], path: AnyPath, *, overwrite: bool = False
) -> None:
    """Write the JSON lines that `learn` reads."""
    with open_text_output(Path(path), overwrite) as file:
        write_jsonl(judgments, file)


def write_jsonl(records: Iterable[Record], file: TextIO) -> None:
    """Write and flush one line of ASCII JSON per record."""
    for record in records:
        print(record.model_dump_json(ensure_ascii=True), file=file, flush=True)


def _resolve_format(path: Path, info: Info, config: OutputConfig) -> str:
    """Return `config.format`, or else the format of the suffix. Raise if an option conflicts."""
    candidates = [name for name, suffix in FORMAT_SUFFIXES.items() if suffix == path.suffix.lower()]
    if not config.format and not candidates:
        raise OutputError(
            f"Cannot infer the format of {path}. End its name with .jsonl, .csv or .json."
        )
    name = config.format.lower() if config.format else candidates[0]
    if name not in FORMAT_SUFFIXES:
        choices = ", ".join(FORMAT_SUFFIXES)
        raise OutputError(f"`format` must be one of {choices}, got {config.format!r}.")
    if name not in candidates:
        raise OutputError(
            f"{path} is not a {name} file. End its name with {FORMAT_SUFFIXES[name]}."
        )
    if config.ids is not None and name != "coco":
        raise OutputError("`ids` is for COCO results. End the output's name with .json.")
    if config.individuals is not None and name != "dlc":
        raise OutputError('`individuals` is for DeepLabCut files. Pass `format="dlc"`.')
    if config.individuals is not None and config.individuals < 1:
        raise ValueError(f"`individuals` must be at least 1, got {config.individuals}.")
    if name in KEYPOINT_FORMATS and not info.keypoints:
        raise OutputError(
            f"{KEYPOINT_FORMATS[name]} need keypoints, and this guide has none. "
            "Write .jsonl or plain .csv, or build from a collection with keypoints."
        )
    if name in KEYPOINT_FORMATS and config.names_only:
        raise OutputError(f"{KEYPOINT_FORMATS[name]} need keypoints. Omit `names_only`.")
    return name
