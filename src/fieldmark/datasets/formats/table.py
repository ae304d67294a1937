"""A CSV of photos and labels, with or without boxes and a split.

Its columns are chosen by their headers and their values.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fieldmark.datasets import headers
from fieldmark.datasets.annotations import RawAnnotation, build_collection, try_read_geometry
from fieldmark.datasets.headers import normalize_header
from fieldmark.datasets.labels import choose_spellings, find_null_labels
from fieldmark.datasets.locator import (
    PhotoLocator,
    PhotoMatches,
    PhotoReference,
    list_candidate_directories,
    parse_portable_path,
)
from fieldmark.datasets.records import (
    SPLIT_ALIASES,
    Collection,
    Split,
    find_split_in_name,
    get_split_aliases,
)
from fieldmark.errors import CollectionError
from fieldmark.media.image import PHOTO_SUFFIXES
from fieldmark.utils.boxes import Box, get_box_size
from fieldmark.utils.progress import log
from fieldmark.utils.text import DelimitedTable, Row, unescape_formula

# If no box coordinate of a table exceeds this, all are fractions of the photo's size.
MAX_NORMALIZED_BOX_COORDINATE = 1.01
SPLIT_VALUES = SPLIT_ALIASES | {"dev": SPLIT_ALIASES["val"], "eval": SPLIT_ALIASES["test"]}
MAX_LISTED_COLUMNS = 30  # in one message
_ANY_PHOTO_HEADERS = headers.PHOTO_HEADERS + headers.PHOTO_ID_HEADERS
_ANY_LABEL_HEADERS = (
    headers.CLASS_NAME_HEADERS + headers.FALLBACK_LABEL_HEADERS + headers.LABEL_ID_HEADERS
)
_BOX_PREFIX = re.compile(r"^b(ounding|b)?ox(?=.)")

type _ColumnsByKey = dict[str, list[int]]
type _Resolver = Callable[[_PhotoColumns], PhotoMatches]  # the files that these columns match


@dataclass(frozen=True)
class _PhotoTable:
    """A header, and the rows below it."""

    path: Path
    header: Row
    rows: list[Row]

    @cached_property
    def keys(self) -> list[str]:
        """The normalized header of each column."""
        return [normalize_header(cell) for cell in self.header.cells]

    def find_columns(self, keys: Iterable[str]) -> list[int]:
        """Return the indices of the columns with these normalized headers, in order of `keys`."""
        return [index for key in keys for index, other in enumerate(self.keys) if other == key]

    def get_values(self, index: int) -> list[str]:
        """Return the cells of a column."""
        return [row[index] for row in self.rows]

    def has_photo_names(self, index: int) -> bool:
        """Return whether most filled cells of a column end in a photo's extension."""
        values = [value for value in self.get_values(index) if value]
        return 2 * sum(map(_is_photo_name, values)) > len(values)

    def format_names(self, indices: Iterable[int]) -> str:
        """Return the quoted headers of these columns, for a message."""
        return ", ".join([repr(self.header[index][:40]) for index in indices][:MAX_LISTED_COLUMNS])

    def create_ambiguity_error(self, role: str, indices: list[int], fix: str) -> CollectionError:
        """Return the error for columns that could each contain `role`, and that disagree."""
        return CollectionError(
            f"{self.header.location}: the columns {self.format_names(indices)} could each contain "
            f"{role}, and they disagree. {fix}."
        )


class _PhotoColumns(NamedTuple):
    """The column of file names or paths, and the column of their directories if there is one."""

    file: int
    directory: int | None = None

    def get_path(self, row: Row) -> str:
        """Return the photo's path in `row`."""
        directory = "" if self.directory is None else row[self.directory]
        return f"{directory}/{row[self.file]}" if directory else row[self.file]


class _BoxColumns(NamedTuple):
    """The four columns of a box, and whether the last two are a size instead of a corner."""

    indices: tuple[int, ...]
    has_size: bool


def read_table_collection(
    source: DelimitedTable, keypoints: bool, label_column: str | None = None
) -> Collection:
    """Read a table with one row for each subject. `label_column` overrides the automatic choice."""
    table = _read_photo_table(source, label_column)
    label_index = _choose_label_column(table, label_column)
    labels = table.get_values(label_index)
    null_labels, spellings = find_null_labels(labels), choose_spellings(labels)
    has_respellings = any(label != spelling for label, spelling in spellings.items())
    labelled = replace(
        table, rows=[row for row in table.rows if row[label_index] not in null_labels]
    )
    split_index = _choose_split_column(labelled)
    box_columns = _choose_box_columns(labelled) if keypoints else None
    stem = source.path.stem
    subdirectories = [stem, f"{stem}_images", *get_split_aliases(find_split_in_name(stem))]
    # The paths of a results file are relative to the working directory of the run that wrote it.
    directories = [*list_candidate_directories(source.path, subdirectories), Path()]

    def create_reference(row: Row, columns: _PhotoColumns) -> PhotoReference:
        label, split = row[label_index], "" if split_index is None else row[split_index]
        names = (label, spellings[label]) if has_respellings else (label,)
        in_split = (*(f"{split}/{name}" for name in names), split) if split else ()
        return PhotoReference(columns.get_path(row), in_split + names)

    @cache
    def create_locator(columns: _PhotoColumns) -> PhotoLocator:
        references = [create_reference(row, columns) for row in labelled.rows]
        return PhotoLocator(directories, references, allow_renamed=False)

    photo_columns = _choose_photo_columns(
        labelled, label_index, lambda columns: create_locator(columns).matches
    )
    _log_columns(table, photo_columns, label_index, split_index, box_columns)
    locator = create_locator(photo_columns)
    annotations = []
    for row in labelled.rows:
        if not row[photo_columns.file]:
            raise CollectionError(f"{row.location}: the row names no photo. Add one, or remove it.")
        split = None if split_index is None else _parse_split(row, split_index)
        box = _parse_box(source, row, box_columns) if box_columns else None
        reference = create_reference(row, photo_columns)
        photo = locator.locate(reference.text, row.location, reference.subdirectories)
        annotations.append(RawAnnotation(photo, row[label_index], split, box))
    boxes = [raw.box for raw in annotations if raw.box is not None]
    if all(box.max() <= MAX_NORMALIZED_BOX_COORDINATE for box in boxes):
        annotations = [_denormalize_box(raw) for raw in annotations]
    unlabelled = [
        f"{row[photo_columns.file]} ({row.location}, label {row[label_index]!r})"
        for row in table.rows
        if row[label_index] in null_labels
    ]
    return build_collection(source.path, annotations, unlabelled, keypoints)


def _is_photo_name(text: str) -> bool:
    """Return whether `text` ends in a photo's extension."""
    return text[text.rfind(".") :].lower() in PHOTO_SUFFIXES


def _read_photo_table(source: DelimitedTable, label_column: str | None) -> _PhotoTable:
    """Find the header of `source`. Two columns, of photos and labels, need none."""
    requested = set() if label_column is None else {normalize_header(label_column)}

    def is_header(row: Row) -> bool:
        keys = set(map(normalize_header, row.cells))
        photo_keys, label_keys = keys & {*_ANY_PHOTO_HEADERS}, keys & {*_ANY_LABEL_HEADERS}
        if keys & requested and len(row.cells) > 1:
            return not any(map(_is_photo_name, row.cells))
        return bool(photo_keys and label_keys) and len(photo_keys | label_keys) > 1

    if rows := source.iter_rows_from_header(is_header):
        header, *body = rows
    elif not requested and (rows := source.iter_rows_from_header(_is_photo_and_label)):
        header, body = Row(str(source.path), ["photo", "label"]), list(rows)
    elif requested:
        raise CollectionError(
            f"{source.path} has no header with a column {label_column!r}. Correct `label_column`."
        )
    else:
        raise CollectionError(
            f"{source.path} has no header that names a column of photos and one of labels. "
            "Name them 'photo' and 'label', or pass `label_column`."
        )
    for row in body:
        row.check_column_count(len(header.cells))
    body = [row for row in body if row.cells != header.cells]
    # A results file escapes the text that a spreadsheet would evaluate as a formula.
    body = [Row(row.location, list(map(unescape_formula, row.cells))) for row in body]
    return _PhotoTable(source.path, header, body)


def _is_photo_and_label(row: Row) -> bool:
    return len(row.cells) == 2 and _is_photo_name(row[0])


def _choose_photo_columns(
    table: _PhotoTable, label_index: int, resolve: _Resolver
) -> _PhotoColumns:
    """Return the photo columns, chosen by header, by extension and by the files they match."""
    named = [index for index in table.find_columns(_ANY_PHOTO_HEADERS) if index != label_index]
    others = [index for index in range(len(table.keys)) if index not in (*named, label_index)]
    candidates = list(filter(table.has_photo_names, named))
    if not candidates:  # stems, or an unusual header
        stems = next(([index] for index in named if resolve(_PhotoColumns(index))), [])
        is_id = not stems or table.keys[stems[0]] in headers.PHOTO_ID_HEADERS
        candidates = [*stems, *filter(table.has_photo_names, others if is_id else [])] or named
    if not candidates:
        raise CollectionError(f"{table.header.location}: no column names photos. Name one 'photo'.")
    candidates = [
        index
        for index in candidates
        if not any(_is_basename_column(table, index, other, resolve) for other in candidates)
    ]
    choices = [_add_directory_column(table, index, resolve) for index in candidates]
    first, *alternatives = [choice for choice in choices if resolve(choice)] or choices[:1]

    def get_files(choice: _PhotoColumns) -> set[object]:
        return {photo.path for photo in resolve(choice).values()}

    is_explicit = table.keys[first.file] == "photo" and table.keys.count("photo") == 1
    if not is_explicit and any(get_files(choice) - get_files(first) for choice in alternatives):
        indices = sorted(choice.file for choice in (first, *alternatives))
        raise table.create_ambiguity_error("the photos", indices, "Name exactly one 'photo'")
    return first


def _is_basename_column(table: _PhotoTable, index: int, other: int, resolve: _Resolver) -> bool:
    """Return whether column `index` repeats the file names of the paths in column `other`.

    Base names could match other files of the same name. They are needed only if the paths are all
    external, such as URLs, and do not resolve.
    """
    names, paths = table.get_values(index), table.get_values(other)
    if names == paths or names != [parse_portable_path(path).name for path in paths]:
        return False
    is_external = all(PhotoReference(path).is_external for path in paths)
    return (
        not is_external or len(set(names)) < len(set(paths)) or bool(resolve(_PhotoColumns(other)))
    )


def _add_directory_column(table: _PhotoTable, file_index: int, resolve: _Resolver) -> _PhotoColumns:
    """Pair a column of file names with one of directories that finds photos or separates names."""
    name_count = len(set(table.get_values(file_index)))
    for index in table.find_columns(headers.DIRECTORY_HEADERS):
        if index == file_index or not any(table.get_values(index)) or table.has_photo_names(index):
            continue
        columns = _PhotoColumns(file_index, index)
        if resolve(columns) or len(set(map(columns.get_path, table.rows))) > name_count:
            return columns
    return _PhotoColumns(file_index)


def _choose_split_column(table: _PhotoTable) -> int | None:
    """Return the split column. A header such as `dataset` is ambiguous, so values count."""
    splits = {
        index: [SPLIT_VALUES.get(value.lower()) for value in table.get_values(index)]
        for index in table.find_columns(headers.SPLIT_HEADERS)
    }
    explicit = [index for index in table.find_columns(["split"]) if any(table.get_values(index))]
    complete = [index for index, values in splits.items() if all(values)]
    candidates = explicit or complete or [index for index, values in splits.items() if any(values)]
    if any(splits[index] != splits[candidates[0]] for index in candidates):
        raise table.create_ambiguity_error(
            "the split", sorted(candidates), "Name exactly one 'split'"
        )
    return candidates[0] if candidates else None


def _choose_box_columns(table: _PhotoTable) -> _BoxColumns | None:
    """Return the box columns. Corners come first: beside them, a size is that of the photo."""
    plain: _ColumnsByKey = defaultdict(list)
    prefixed: _ColumnsByKey = defaultdict(list)
    for index, key in enumerate(table.keys):
        (prefixed if _BOX_PREFIX.match(key) else plain)[_BOX_PREFIX.sub("", key)].append(index)
    columns = {**plain, **prefixed}  # `bbox_width` overrides the photo's `width`

    def find_boxes(layouts: list[tuple[str, ...]], source: _ColumnsByKey) -> list[list[int]]:
        """Return each complete layout. A repeated header gives its first and its last column."""
        complete = [names for names in layouts if source.keys() >= set(names)]
        boxes = [[source[name][end] for name in names] for names in complete for end in (0, -1)]
        return [box for box in boxes if any(any(table.get_values(index)) for index in box)]

    searches: list[tuple[list[tuple[str, ...]], _ColumnsByKey, bool]] = [
        ([headers.BOX_CORNER_HEADERS[0]], plain, False)
    ]
    for source in (prefixed, columns):
        searches.append(([*headers.BOX_CORNER_HEADERS], source, False))
        searches += [
            ([origin + size for origin in headers.BOX_ORIGIN_HEADERS], source, True)
            for size in headers.BOX_SIZE_HEADERS
        ]
    for layouts, source, has_size in searches:
        if boxes := find_boxes(layouts, source):
            if len({tuple(tuple(table.get_values(index)) for index in box) for box in boxes}) > 1:
                raise table.create_ambiguity_error(
                    "a box",
                    sorted({index for box in boxes for index in box}),
                    "Keep only four of them, or pass `keypoints=False`",
                )
            return _BoxColumns(tuple(boxes[0]), has_size)
    for names in headers.BOX_CORNER_HEADERS:
        if len(absent := set(names) - columns.keys()) == 1:
            raise CollectionError(
                f"{table.header.location}: the box lacks the column {absent.pop()!r}. "
                "Add it, or pass `keypoints=False`."
            )
    return None


def _choose_label_column(table: _PhotoTable, label_column: str | None) -> int:
    """Return the index of the column named `label_column`, or else of the only plausible one.

    Raises:
        CollectionError: If no column has that header, or plausible columns disagree.
    """
    if label_column is not None:
        return _find_named_column(table, label_column)

    @cache
    def get_classes(index: int) -> list[str | None]:
        """Return the class of each row, or None where it is not labelled."""
        values = table.get_values(index)
        null_labels, spellings = find_null_labels(values), choose_spellings(values)
        return [None if value in null_labels else spellings[value] for value in values]

    def find_columns(keys: Iterable[str]) -> list[int]:
        """Return the columns with these headers that contain labels."""
        return [
            index
            for index in table.find_columns(keys)
            if any(get_classes(index)) and not table.has_photo_names(index)
        ]

    def is_function(first: int, second: int) -> bool:
        """Return whether `first` determines `second`, in the rows that both columns label."""
        rows = zip(get_classes(first), get_classes(second), strict=True)
        pairs = {pair for pair in rows if all(pair)}
        return bool(pairs) and len(dict(pairs)) == len(pairs)

    def is_bijection(first: int, second: int) -> bool:
        return is_function(first, second) and is_function(second, first)

    def is_numeric(index: int) -> bool:
        return all(label.removesuffix(".0").isdigit() for label in get_classes(index) if label)

    species, classes = find_columns(headers.SPECIES_HEADERS), find_columns(headers.CLASS_HEADERS)
    categories = find_columns(headers.CATEGORY_HEADERS)
    if explicit := find_columns(["label"]) or find_columns(headers.LABEL_HEADERS):
        candidates = explicit
    elif species:
        # A `class` that only groups the species is a higher rank. A `category` that cuts across
        # them is an attribute, such as age. Either may be the label if it subdivides them.
        candidates = species + [index for index in classes if not is_function(species[0], index)]
        candidates += [
            index
            for index in categories
            if is_function(index, species[0]) and not is_function(species[0], index)
        ]
    else:
        candidates = classes + categories + (find_columns(headers.RANK_HEADERS) if classes else [])
        for keys in (headers.FALLBACK_LABEL_HEADERS, ["name"], headers.LABEL_ID_HEADERS):
            candidates = candidates or find_columns(keys)
    if not candidates:
        raise CollectionError(
            f"{table.path} has no row with a label. Label some, or pass `label_column`."
        )
    best = min(candidates, key=lambda index: get_classes(index).count(None))
    _check_unique_header(table, best)
    if not all(is_bijection(best, index) for index in candidates):
        raise table.create_ambiguity_error(
            "the labels", sorted(candidates), "Choose one with `label_column`"
        )
    if is_numeric(best):  # class ids, whose names another column may contain
        for index in find_columns(headers.CLASS_NAME_HEADERS):
            has_same_rows = [*map(bool, get_classes(index))] == [*map(bool, get_classes(best))]
            if has_same_rows and is_bijection(best, index) and not is_numeric(index):
                return index
    return best


def _find_named_column(table: _PhotoTable, name: str) -> int:
    exact = [index for index, cell in enumerate(table.header.cells) if cell == name]
    indices = exact or table.find_columns([normalize_header(name)])
    if not indices:
        raise CollectionError(
            f"{table.header.location}: there is no column {name!r}. "
            f"For `label_column`, choose from {table.format_names(range(len(table.keys)))}."
        )
    _check_unique_header(table, indices[0])
    if len(indices) > 1:
        raise table.create_ambiguity_error(
            "the labels", indices, "Give `label_column` the exact header"
        )
    return indices[0]


def _check_unique_header(table: _PhotoTable, index: int) -> None:
    if table.header.cells.count(name := table.header[index]) > 1:
        raise CollectionError(
            f"{table.header.location}: two columns are named {name!r}. Rename one."
        )


def _log_columns(
    table: _PhotoTable, photo: _PhotoColumns, label: int, split: int | None, box: _BoxColumns | None
) -> None:
    roles: dict[str, list[int | None]] = {
        "photos": [photo.directory, photo.file],
        "labels": [label],
        "the split": [split],
        "boxes": [*box.indices] if box else [],
    }
    descriptions = [
        f"{role} from {table.format_names(used)}"
        for role, indices in roles.items()
        if (used := [index for index in indices if index is not None])
    ]
    log.info("Reading %s: %s.", table.path, "; ".join(descriptions))


def _parse_split(row: Row, column: int) -> Split:
    if row[column].lower() not in SPLIT_VALUES:
        raise CollectionError(
            f"{row.location}: the split is {row[column][:40]!r}. Write train, val or test there."
        )
    return SPLIT_VALUES[row[column].lower()]


def _parse_box(source: DelimitedTable, row: Row, columns: _BoxColumns) -> Box | None:
    box = np.array([source.parse_number(row, column) for column in columns.indices])
    if np.isnan(box).all() or not box.any():
        return None
    if columns.has_size:
        box[2:] += box[:2]
    if not (get_box_size(box) > 0).all():
        cells = ", ".join(row[column][:20] for column in columns.indices)
        raise CollectionError(
            f"{row.location}: the box ({cells}) is incomplete or has no area. "
            "Correct it, or clear its four cells."
        )
    return box


def _denormalize_box(raw: RawAnnotation) -> RawAnnotation:
    if raw.box is None or (photo := try_read_geometry(raw.photo.path)) is None:
        return raw
    return replace(raw, box=raw.box * np.tile(photo.size, 2))
