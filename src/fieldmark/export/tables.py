"""Tabular output: results as plain CSV or DeepLabCut CSV, and results and audits for a terminal."""

import csv
import json
import tempfile
from collections.abc import Iterable, Sequence
from itertools import product
from typing import TextIO

from fieldmark.guide.audit import Audit
from fieldmark.guide.info import Info
from fieldmark.results import (
    NO_SUBJECT,
    UNKNOWN,
    UNREADABLE,
    Result,
    Subject,
    format_percent,
    format_prediction,
    get_status,
    number_subjects,
)
from fieldmark.storage.manifest import BASE_PARTS
from fieldmark.utils.progress import escape_control_characters, log, print_above_progress
from fieldmark.utils.text import escape_formula
from fieldmark.visualization.annotate import MAX_SUBJECTS_NOTICE

KeypointRow = tuple[str | None, list[float]]  # a photo, and its subjects' flattened keypoints

CSV_ENCODING = "utf-8-sig"  # Excel needs the byte order mark
BOX_EDGES = ("left", "top", "right", "bottom")
KEYPOINT_FIELDS = ("x", "y", "confidence", "visible")
CHECKLIST_COLUMNS = ("label without checklist", "probability without checklist")
DLC_SCORER = "fieldmark"
DLC_COORDS = ("x", "y", "likelihood")
MIN_RUNNER_UP_PROBABILITY = 0.01  # for the terminal table


def write_csv(
    results: Iterable[Result],
    file: TextIO,
    info: Info,
    top: int | None,
    explain: bool,
    corrections: Sequence[Sequence[str | None]] = (),
    *,
    with_checklist: bool = False,
    with_header: bool = True,
) -> None:
    """Write one row per subject, and one for each photo without subjects.

    Args:
        top: The number of candidates that get columns, or None for every class.
        explain: Add a column for each part's contribution.
        corrections: For each subject of each result, the label that a user gave it, or None.
        with_checklist: Add columns for the prediction without the checklist. They are also added
            if `results` is a sequence that needs them.
        with_header: Start with the column names. False continues an earlier table.
    """
    ranks = range(1, len(info.classes) + 1)[:top]
    if isinstance(results, Sequence):
        subjects = (subject for result in results for subject in result.subjects)
        with_checklist |= any(subject.without_checklist for subject in subjects)
    columns = [
        *("photo", "subject", "status", "label", "probability"),
        *(["corrected from"] if corrections else []),
        *("known", "novelty", "off_list"),
        *(CHECKLIST_COLUMNS if with_checklist else []),
        *("error", "width", "height", *BOX_EDGES, "nearest", "nearest probability"),
        *(f"{field} {rank}" for rank in ranks[1:] for field in ("label", "probability")),
        *(f"{name} {edge}" for name in info.regions for edge in BOX_EDGES),
        *(f"{name} {field}" for name in info.keypoints for field in KEYPOINT_FIELDS),
        *(f"{part} share" for part in (*BASE_PARTS, *info.regions) if explain),
        *("score", "max_subjects_reached"),
    ]
    writer = csv.writer(file)
    if with_header:
        writer.writerow(map(escape_formula, columns))
    for index, result in enumerate(results):
        photo_cells = result.model_dump(exclude={"subjects"})
        photo_cells["max_subjects_reached"] = None if result.error else result.max_subjects_reached
        corrected_labels = dict(enumerate(corrections[index], 1)) if corrections else {}
        rows = [
            photo_cells | {"subject": number} | _make_cells(subject, corrected_labels.get(number))
            for number, subject in enumerate(result.subjects, 1)
        ]
        for row in rows or [photo_cells | {"status": UNREADABLE if result.error else NO_SUBJECT}]:
            writer.writerow(escape_formula(row.get(column)) for column in columns)
        file.flush()


def _make_cells(subject: Subject, correction: str | None) -> dict[str, object]:
    cells: dict[str, object] = {"status": get_status(subject)}
    cells |= subject.model_dump(include={"known", "novelty", "score"})
    cells["off_list"] = subject.off_list
    cells |= dict(zip(BOX_EDGES, subject.box, strict=True))
    if original := subject.without_checklist:
        cells |= dict(zip(CHECKLIST_COLUMNS, (original.label, original.probability), strict=True))
    for rank, candidate in enumerate(subject.candidates, 1):
        cells |= {field if rank == 1 else f"{field} {rank}": value for field, value in candidate}
    for name, box in subject.regions.items():
        cells |= {f"{name} {edge}": value for edge, value in zip(BOX_EDGES, box, strict=True)}
    for name, keypoint in subject.keypoints.items():
        cells |= {f"{name} {field}": value for field, value in keypoint}
    for evidence in subject.explanation.parts if subject.explanation else ():
        cells[f"{evidence.part} share"] = evidence.share
    if not subject.known:  # filtering by label must not match an unknown subject
        cells |= {"nearest": cells.pop("label"), "nearest probability": cells.pop("probability")}
    if correction:
        cells["corrected from"] = cells.get("label", UNKNOWN)
        cells |= {"status": "corrected", "label": correction, "probability": None}
    return cells


def write_deeplabcut(
    results: Iterable[Result], file: TextIO, keypoints: list[str], individuals: int | None = None
) -> None:
    """Write one row per photo, with columns for `individuals` subjects, by default the maximum."""
    rows = (_make_keypoint_row(result, keypoints) for result in results)
    if individuals:
        _write_keypoint_rows(rows, file, keypoints, individuals)
        return
    # The header depends on every photo, so the rows are spooled to disk.
    with tempfile.TemporaryFile("w+", encoding="ascii") as spool:
        max_count = 0
        try:
            for photo, values in rows:
                print(json.dumps([photo, values]), file=spool)
                max_count = max(max_count, 1, len(values) // (len(DLC_COORDS) * len(keypoints)))
            max_count = max_count or 1  # without results, only the header is written
        finally:
            if max_count:  # an interrupted run keeps its rows, as in the other formats
                spool.seek(0)
                _write_keypoint_rows(map(json.loads, spool), file, keypoints, max_count)
    if max_count > 1:
        log.info(
            "A photo has %d subjects, so the header has a fourth row, for individuals. "
            "`individuals=1` keeps only the most prominent.",
            max_count,
        )


def _make_keypoint_row(result: Result, keypoints: list[str]) -> KeypointRow:
    points = [subject.keypoints[name] for subject in result.subjects for name in keypoints]
    values = [value for point in points for value in (point.x, point.y, point.confidence)]
    return result.photo, values


def _write_keypoint_rows(
    rows: Iterable[KeypointRow], file: TextIO, keypoints: list[str], individuals: int
) -> None:
    levels = {
        "scorer": [DLC_SCORER],
        "individuals": [f"individual{number}" for number in range(1, individuals + 1)],
        "bodyparts": keypoints,
        "coords": list(DLC_COORDS),
    }
    if individuals == 1:
        del levels["individuals"]
    columns = list(product(*levels.values()))
    writer = csv.writer(file)
    writer.writerows(map(escape_formula, line) for line in zip(levels, *columns, strict=True))
    for index, (photo, values) in enumerate(rows):
        # pandas would read a first row of empty cells as the name of the index.
        padding = ["" if values else "NaN"] * (len(columns) - len(values))
        writer.writerow([escape_formula(photo or index), *values[: len(columns)], *padding])
        file.flush()


def write_table(results: Iterable[Result], file: TextIO, max_path_length: int) -> None:
    """Print one aligned line per subject, and one for each photo without subjects."""
    width = min(max(max_path_length, len("Photo")), 60)
    print_above_progress(f"{'Photo':{width}}  {'Name':44}  Or else", file)
    for result in results:
        name = escape_control_characters(result.photo or "")
        numbered_subjects = number_subjects(result.subjects)
        lines = [_format_subject(subject, number) for number, subject in numbered_subjects]
        fallback = f"Cannot read: {result.error}" if result.error else NO_SUBJECT.capitalize()
        notices = [MAX_SUBJECTS_NOTICE] * result.max_subjects_reached
        for line in map(escape_control_characters, (lines or [fallback]) + notices):
            print_above_progress(f"{name:{width}}  {line}".rstrip(), file)


def _format_subject(subject: Subject, number: int | None) -> str:
    details = [
        f"{candidate.label} {format_percent(candidate.probability)}"
        for candidate in subject.candidates[1:]
        if candidate.probability >= MIN_RUNNER_UP_PROBABILITY
    ]
    if subject.explanation:
        parts = subject.explanation.parts[:3]
        contributions = (f"{evidence.part} {evidence.share:+.1f}" for evidence in parts)
        details.append(f"[{', '.join(contributions)}]")
    return f"{format_prediction(subject, number):44}  {', '.join(details)}"


def format_audit_tables(audit: Audit) -> dict[str, list[list[str]]]:
    """Return the rows of each table by its title. The first row is the header."""
    suspects = [
        [tile.photo, tile.label, f"{tile.suggested} {format_percent(tile.suggested_probability)}"]
        for tile in audit.mislabelled
    ]
    pairs = [
        [pair.first.photo, pair.second.photo, f"{pair.likeness:.3f}"] for pair in audit.duplicates
    ]
    return {
        f"Labels to check: {len(suspects)} of {audit.photos}": [
            ["Photo", "Labelled", "Looks like"],
            *suspects,
        ],
        f"Near-duplicates: {len(pairs)}": [["Photo", "Photo", "Likeness"], *pairs],
    }
