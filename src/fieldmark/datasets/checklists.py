"""Checklist parsing: plain names, tables of names and weights, and eBird exports.

A weight that has two possible interpretations is an error.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise, takewhile
from pathlib import Path

from fieldmark.datasets import headers
from fieldmark.datasets.headers import normalize_header
from fieldmark.errors import CollectionError
from fieldmark.utils.text import HEADER_SEARCH_ROWS, MB, DelimitedTable, Row

MAX_CHECKLIST_BYTES = 64 * MB  # about 300,000 observations of an eBird export
MAX_CHECKLIST_ROWS = 500_000
# The comma comes last, because names and decimals contain commas too.
CHECKLIST_DELIMITERS = "\t;|,"
PRESENCE_MARKER = "X"  # eBird's count for a species that was observed and not counted

_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d[\d.,\s]*+(e[-+]?\d+)?\s*%?", re.IGNORECASE)
_AMBIGUOUS_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)\s(?=\d{3}\b)")
_ZERO = re.compile(r"[.,]?0[0.,\s]*%?")
# A free-form count, which need not parse as a weight.
_COUNT = re.compile(
    rf"{_NUMBER.pattern}|{PRESENCE_MARKER}|(ca?\.? ?|[~<>])?\d+(\+|\?|s| ?- ?\d+)?"
    r"|\?|-|#?n/?a|many|(a )?few|several|lots|present",
    re.IGNORECASE,
)

type _Cell = tuple[str, str]  # source location and text


@dataclass(frozen=True, slots=True)
class ChecklistEntry:
    """One listed name, with its scientific name if the table has both."""

    name: str
    weight: float = 1
    scientific_name: str = ""


@dataclass(frozen=True)
class _NormalizedTable:
    """Rows whose cells are a name, a scientific name and then the counts."""

    rows: list[Row]
    has_weights: bool
    is_ebird_export: bool = False
    weight_column: int = 1  # index in the source table


class _RowLimitError(CollectionError):
    """Too many rows. Unlike a quoting error, this does not depend on the delimiter."""


def read_checklist(path: Path, *, weighted: bool | None = True) -> list[ChecklistEntry]:
    """Read a checklist file. See `parse_checklist` for `weighted` and the result."""
    return _parse_entries(DelimitedTable(path, MAX_CHECKLIST_BYTES), weighted)


def parse_checklist(
    text: str, source_name: str, *, weighted: bool | None = True
) -> list[ChecklistEntry]:
    """Return the entries of a checklist, in order and with any repeated names.

    Args:
        text: One name on each line, or a table.
        source_name: The name of the checklist in error messages.
        weighted: If False, the weight is 0 for a count of zero and otherwise 1, and no count is
            an error. If None, weights are read if the table has them and is not an eBird export,
            whose names all get weight 1, except that those with a count of zero are dropped.

    Raises:
        CollectionError: If the text lists no names, or has an ambiguous weight.
    """
    return _parse_entries(DelimitedTable.from_text(text, source_name), weighted)


def _parse_entries(source: DelimitedTable, weighted: bool | None) -> list[ChecklistEntry]:
    table = _parse_table(source, strict=bool(weighted))
    if weighted is None and table.has_weights and not table.is_ebird_export:
        table, weighted = _parse_table(source, strict=True), True
    rows = [row for row in table.rows if weighted or row[0]]
    if table.has_weights and len(rows) > 1 and _is_total_row(rows[-1]):
        rows.pop()
    if not rows:
        raise CollectionError(f"{source.path} lists no names. Write one name on each line.")
    for row in rows:
        if not row[0]:
            raise CollectionError(f"{row.location}: the row has no name. Add one, or remove it.")
    if weighted and table.has_weights:
        weights = _parse_weights(source, rows, table.weight_column)
    else:
        weights = _parse_presence(rows)
    entries = [
        ChecklistEntry(row[0], weight, row[1]) for row, weight in zip(rows, weights, strict=True)
    ]
    return [entry for entry in entries if entry.weight] if weighted is None else entries


def _parse_table(source: DelimitedTable, *, strict: bool) -> _NormalizedTable:
    """With `strict`, raise unless each row has at most one cell that can be its weight."""
    for delimiter in CHECKLIST_DELIMITERS:
        rows, header = _iter_rows(source, delimiter), None
        with suppress(CollectionError):
            header = next(filter(_is_header, islice(rows, HEADER_SEARCH_ROWS)), None)
        if header:
            return _parse_table_with_header(header, rows, delimiter, strict)
    parses = _parse_with_each_delimiter(source)
    votes = {delimiter: _count_weighted_rows(rows, delimiter) for delimiter, rows in parses.items()}
    delimiter = max(votes, key=votes.__getitem__)
    if votes[delimiter]:
        return _parse_headerless_table(parses[delimiter], delimiter, strict)
    # A spreadsheet may end each line with delimiters, which only the correct parse strips.
    single_column = [rows for rows in parses.values() if all(len(row.cells) == 1 for row in rows)]
    names = min(single_column, key=lambda rows: sum(len(row[0]) for row in rows), default=[])
    has_header = names and normalize_header(names[0][0]) in headers.NAME_HEADERS
    return _NormalizedTable(names[1:] if has_header else names, has_weights=False)


def _iter_rows(source: DelimitedTable, delimiter: str) -> Iterator[Row]:
    for row_count, row in enumerate(source.iter_rows(delimiter), 1):
        if row_count > MAX_CHECKLIST_ROWS:
            raise _RowLimitError(
                f"{source.path} has over {MAX_CHECKLIST_ROWS:,} rows. Remove the repeated names."
            )
        if not row[0].startswith(("# ", "sep=", "```")):
            yield row


def _parse_with_each_delimiter(source: DelimitedTable) -> dict[str, list[Row]]:
    """Return the rows for each delimiter that parses. A quote may be closed under only some."""
    parses = {}
    for delimiter in CHECKLIST_DELIMITERS:
        try:
            parses[delimiter] = list(_iter_rows(source, delimiter))
        except _RowLimitError:
            raise
        except CollectionError:
            continue
    return parses or {",": list(_iter_rows(source, ","))}


def _count_weighted_rows(rows: list[Row], delimiter: str) -> int:
    """Count the rows with several cells. A comma is part of a name unless the row has a count."""
    split_rows = [row.cells for row in rows if len(row.cells) > 1]
    return sum(delimiter != "," or any(map(_COUNT.fullmatch, cells)) for cells in split_rows)


def _is_header(row: Row) -> bool:
    keys = [normalize_header(cell) for cell in row.cells]
    if len(keys) < 2 or any(map(_NUMBER.fullmatch, row.cells)):
        return False
    has_name = any(key in headers.NAME_HEADERS for key in keys)
    return has_name or (len(keys) == 2 and keys[1] in headers.WEIGHT_HEADERS)


def _is_total_row(row: Row) -> bool:
    return normalize_header(row[0]) in headers.TOTAL_ROW_HEADERS


def _parse_table_with_header(
    header: Row, rows: Iterable[Row], delimiter: str, strict: bool
) -> _NormalizedTable:
    keys = [normalize_header(cell) for cell in header.cells]

    def find_column(aliases: Iterable[str], default: int) -> int:
        return next((keys.index(alias) for alias in aliases if alias in keys), default)

    name_column = find_column(headers.NAME_HEADERS, 0)
    if keys.count(keys[name_column]) > 1:
        raise CollectionError(
            f"{header.location}: two columns are named {header[name_column]!r}. Rename one."
        )
    scientific_column = find_column(headers.SCIENTIFIC_NAME_HEADERS, len(keys))
    candidates = [column for column, key in enumerate(keys) if key in headers.WEIGHT_HEADERS]
    weight_columns = [column for column in candidates if keys[column] == "weight"] or candidates
    other_columns = [
        column
        for column, key in enumerate(keys)
        if column != name_column and key not in headers.SERIAL_NUMBER_HEADERS
    ]
    ambiguous_columns = weight_columns if len(weight_columns) > 1 else []
    kept_columns, kept_rows = [name_column, scientific_column, *weight_columns], []
    for row in rows:
        if row.cells == header.cells or (not row[name_column] and _is_total_row(row)):
            continue
        if delimiter == "," and not strict:
            row = _join_split_numbers(row, len(keys))
        row.check_column_count(len(keys))
        kept_rows.append(Row(row.location, [row[column] for column in kept_columns]))
        if not (weight_columns or ambiguous_columns):
            ambiguous_columns = [index for index in other_columns if _NUMBER.fullmatch(row[index])]
    if strict and ambiguous_columns:
        raise CollectionError(
            f"{header.location}: the column {header[ambiguous_columns[0]][:40]!r} may or may not "
            "contain the weights. Name one column 'weight', or remove the numbers."
        )
    is_ebird_export = any(key in headers.EBIRD_HEADERS for key in keys)
    has_weights = bool(weight_columns or ambiguous_columns)
    return _NormalizedTable(kept_rows, has_weights, is_ebird_export, min(weight_columns, default=1))


def _join_split_numbers(row: Row, column_count: int) -> Row:
    """Undo the split of an unquoted `1,200` or `0,5` in a row with over `column_count` cells."""
    excess_count = len(row.cells) - column_count
    if excess_count <= 0:
        return row
    cells = row.cells[:1]
    for previous, cell in pairwise(row.cells):
        if excess_count and _NUMBER.fullmatch(previous) and _NUMBER.fullmatch(cell):
            cells[-1] += f",{cell}"
            excess_count -= 1
        else:
            cells.append(cell)
    return Row(row.location, cells)


def _parse_headerless_table(rows: list[Row], delimiter: str, strict: bool) -> _NormalizedTable:
    if strict:
        rows = [_split_name_and_weight(row, delimiter) for row in rows]
        return _NormalizedTable(rows, has_weights=True)
    has_counts = any(_COUNT.fullmatch(cell) for row in rows for cell in row.cells)
    if len(rows) == 1 and not has_counts:  # all names on one line
        rows = [Row(rows[0].location, [cell]) for cell in rows[0].cells]
        return _NormalizedTable(rows, has_weights=False)
    return _NormalizedTable([_split_name_and_counts(row, delimiter) for row in rows], has_counts)


def _split_name_and_weight(row: Row, delimiter: str) -> Row:
    """Without a header, a name may contain unquoted commas, unless a cell of it is a number."""
    if len(row.cells) == 1:
        return row
    *name_cells, weight = row.cells
    has_extra_cells = len(name_cells) > 1 and (
        delimiter != "," or any(map(_NUMBER.fullmatch, name_cells))
    )
    if has_extra_cells or (_NUMBER.fullmatch(name_cells[0]) and not _COUNT.fullmatch(weight)):
        raise CollectionError(
            f"{row.location}: expected a name and then one weight. "
            "Add a header with the columns 'name' and 'weight', and write decimals with a point."
        )
    return Row(row.location, [", ".join(name_cells), "", weight])


def _split_name_and_counts(row: Row, delimiter: str) -> Row:
    """The name is the first text cell of the row, or its first cell if every cell is a count."""

    def is_text(cell: str) -> bool:
        return bool(cell) and not _COUNT.fullmatch(cell)

    start = next((index for index, cell in enumerate(row.cells) if is_text(cell)), 0)
    first, *rest = row.cells[start:]
    name = ", ".join([first, *takewhile(is_text, rest)]) if delimiter == "," else first
    return Row(row.location, [name, "", *filter(_COUNT.fullmatch, rest)])


def _parse_presence(rows: list[Row]) -> list[float]:
    """Return 0 for a row whose counts are zero, else 1. An all-zero table is a blank template."""
    absences = [len(row.cells) > 2 and all(map(_ZERO.fullmatch, row.cells[2:])) for row in rows]
    return [1.0] * len(rows) if all(absences) else [float(not is_absent) for is_absent in absences]


def _parse_weights(source: DelimitedTable, rows: list[Row], column: int) -> list[float]:
    """Return the weight of each normalized row. Among whole numbers, "X" and "" count as 1."""
    cells = [(row.location, _THOUSANDS_SPACE.sub("", row[2])) for row in rows]
    numeric = [cell for cell in cells if cell[1].upper() not in ("", PRESENCE_MARKER)]
    values = {text: _parse_weight(source, location, text, column) for location, text in numeric}
    _check_notation([(location, text) for location, text in numeric if values[text]])
    if len(numeric) < len(cells) and not all(value.is_integer() for value in values.values()):
        location, text = next(cell for cell in cells if cell[1] not in values)
        raise CollectionError(
            f"{location}: expected a weight, got {text!r}, which counts as 1 only among "
            "whole numbers. Write a number there."
        )
    weights = [values.get(text, 1.0) for _, text in cells]
    if not any(weights):
        raise CollectionError(f"{source.path}: every weight is 0. Give a name a positive weight.")
    return weights


def _parse_weight(source: DelimitedTable, location: str, text: str, column: int) -> float:
    if not _NUMBER.fullmatch(text) or text.startswith(("-", "\N{MINUS SIGN}")):
        alternative = ", or name the columns 'name' and 'weight'" if text[:1].isalpha() else ""
        raise CollectionError(
            f"{location}: expected a weight of 0 or more, got {text[:40]!r}. "
            f"Write a number there{alternative}."
        )
    row = Row(location, [""] * column + [text.removesuffix("%")])
    return source.parse_number(row, column) / (100 if text.endswith("%") else 1)


def _check_notation(cells: list[_Cell]) -> None:
    """Raise if the positive weights in `cells` mix notations."""
    for location, text in cells:
        if text.endswith("%") != (first := cells[0][1]).endswith("%"):
            raise CollectionError(
                f"{location}: {text[:40]!r} and {first[:40]!r} mix a "
                "percentage with a plain number. Use one notation for all weights."
            )
    # If every weight has the separator, their ratios are equal under both interpretations.
    separated = [(location, text) for location, text in cells if not text.isdigit()]
    is_ambiguous = all(_AMBIGUOUS_THOUSANDS.fullmatch(text) for _, text in separated)
    if is_ambiguous and 0 < len(separated) < len(cells):
        location, text = separated[0]
        raise CollectionError(
            f"{location}: the separator in {text!r} may mark decimals or "
            "thousands. Remove the thousands separators, or append a 0 to the decimals."
        )
