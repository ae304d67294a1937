"""Readers of text, YAML, JSON and delimited tables.

Each failure is a one-line `CollectionError` that names the file and, if possible, the line.
"""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

import yaml
from charset_normalizer import from_bytes
from pydantic import BaseModel, ValidationError

from fieldmark.errors import CollectionError
from fieldmark.utils.progress import log

MB = 1 << 20
MAX_YAML_BYTES = 1 * MB
MAX_TABLE_BYTES = 256 * MB
MAX_JSON_BYTES = 512 * MB  # twice the keypoint annotations of COCO's training split
MAX_ABSOLUTE_VALUE = 1e15  # exceeds any coordinate or count, and products of two cannot overflow
# In order of preference. A short table has too few accents to distinguish more code pages.
ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 30  # allows for a title or a `sep=` line before the header
MISSING_VALUES = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none"})
_SENTINEL = "\0"
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
# A spreadsheet evaluates a cell that starts with one of these signs, also in full-width form
# (OWASP, "CSV Injection"). In locales with semicolon delimiters, Excel also starts a cell after a
# semicolon or a line break. The placeholder is at the position of the escaping apostrophe.
_SIGN = r"""[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20]"""
_FORMULA_PATTERN = rf"^{{0}}(?= *[\t\r\n]|{_SIGN})|(?<=[;\t\r\n]){{0}}(?={_SIGN})"
_FORMULA_START, _FORMULA_ESCAPE = (re.compile(_FORMULA_PATTERN.format(text)) for text in ("", "'"))


def read_text(path: Path, limit: int = MAX_TABLE_BYTES) -> str:
    """Return the text of a UTF-8, UTF-16 or Windows-1252 file of up to `limit` bytes."""
    try:
        if path.exists() and not path.is_file():
            raise CollectionError(f"{path} is not a file. Check the path.")
        if path.stat().st_size > limit:
            raise CollectionError(
                f"{path} is larger than {limit // MB} MB, the limit for this file type. "
                "Check the path, or split the file."
            )
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise CollectionError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from error


def decode_text(content: bytes, source: Path | str) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252. Messages call the content `source`."""
    # The library's ranking is tuned to prose, and mistakes UTF-8 with symbols for Windows-1252.
    matches = from_bytes(
        content, threshold=math.inf, cp_isolation=ENCODINGS, preemptive_behaviour=False
    )
    best = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if best is None or "\0" in (text := str(best)):
        raise CollectionError(f"{source} is not UTF-8 or Windows-1252 text. Save it as UTF-8.")
    if best.encoding == "cp1252":
        log.warning("Read %s as Windows-1252. If its letters look wrong, save it as UTF-8.", source)
    return text


def read_lines(path: Path, limit: int = MAX_TABLE_BYTES) -> Iterator[tuple[str, str]]:
    """Yield the location and the stripped text of each line that is not empty or a comment."""
    for line_number, line in enumerate(read_text(path, limit).splitlines(), 1):
        if (text := line.strip()) and not text.startswith("#"):
            yield f"{path}, line {line_number}", text


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the top-level mapping, without its null values.

    Every scalar stays a string, so that a class named `no` or `007` keeps its name.
    """
    with translate_yaml_errors(path):
        mapping = yaml.load(read_text(path, MAX_YAML_BYTES), yaml.BaseLoader)
    if not isinstance(mapping, dict):
        raise CollectionError(f"{path} has no `name: value` lines. Check the path.")
    return {key: value for key, value in mapping.items() if value not in ("", "~", "null", "None")}


@contextmanager
def translate_yaml_errors(path: Path) -> Iterator[None]:
    """Convert a failure to parse `path` as YAML into a `CollectionError`."""
    try:
        yield
    # An escape beyond the Unicode range fails in `chr`, which PyYAML does not guard.
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise CollectionError(
            f"{location}: this is not valid YAML ({cause}). Correct it."
        ) from error


def read_json(path: Path, ignored_keys: Sequence[str]) -> Any:
    """Parse a JSON file. `ignored_keys` are dropped from each object at once, to save memory."""

    def drop_keys(record: dict[str, Any]) -> dict[str, Any]:
        for key in ignored_keys:
            record.pop(key, None)
        return record

    try:
        return json.loads(read_text(path, MAX_JSON_BYTES), object_hook=drop_keys)
    except (ValueError, RecursionError) as error:
        raise CollectionError(f"{path} is not valid JSON ({error}). Export it again.") from error


def validate_record[Model: BaseModel](
    model: type[Model], record: object, location: object
) -> Model:
    """Return `record` as a `model`, or raise `CollectionError` for its first invalid field."""
    try:
        return model.model_validate(record)
    except ValidationError as error:
        details = error.errors(include_url=False, include_input=False)[0]
        if not details["loc"]:
            message = "expected named fields. Correct it"
        elif details["type"] == "missing" and len(details["loc"]) == 1:
            message = f'"{details["loc"][0]}" is missing. Add it'
        else:
            message = f'"{details["loc"][0]}" is wrong ({details["msg"]}). Correct it'
        raise CollectionError(f"{location}: {message}.") from error


def escape_formula(cell: object) -> object:
    """Escape a string so that no spreadsheet evaluates it. Other values are unchanged."""
    return _FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell


def unescape_formula(cell: str) -> str:
    """Remove the apostrophes that `escape_formula` inserts."""
    return _FORMULA_ESCAPE.sub("", cell)


@dataclass(frozen=True)
class Row:
    """A table row. Indexing past its last cell gives an empty string."""

    location: str  # the file and line, for messages
    cells: list[str]  # without trailing empty cells

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def check_column_count(self, column_count: int) -> None:
        """Raise `CollectionError` if the row has more than `column_count` cells."""
        if len(self.cells) > column_count:
            raise CollectionError(
                f"{self.location}: the row has {len(self.cells)} cells, and the header "
                f"{column_count}. Remove the extra ones, or quote any that contains the delimiter."
            )


class DelimitedTable:
    """A CSV file as spreadsheets export it, with any common delimiter and decimal separator."""

    def __init__(self, path: Path, limit: int = MAX_TABLE_BYTES, text: str | None = None) -> None:
        self.path = path
        self._text = read_text(path, limit) if text is None else text
        self._delimiter = ","
        self._decimal_separator = ""

    @classmethod
    def from_text(cls, text: str, source_name: str) -> DelimitedTable:
        """Create a table from decoded text. Error messages call it `source_name`."""
        if "\0" in text:
            raise CollectionError(f"{source_name} has a NUL character, so it is not text.")
        return cls(Path(source_name), text=text.removeprefix("\ufeff"))

    def iter_rows(self, delimiter: str) -> Iterator[Row]:
        """Yield the non-empty rows."""
        # `csv` accepts an unclosed quote silently. It is detected by consuming the sentinel line.
        lines = chain(io.StringIO(self._text, newline=""), ["\n", _SENTINEL])
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        location = f"{self.path}, line 1"
        try:
            for record in reader:
                if record == [_SENTINEL]:
                    continue
                if record and record[-1].endswith(_SENTINEL):
                    raise CollectionError(f"{location}: a quote is not closed. Close or remove it.")
                cells = [cell.strip() for cell in record]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield Row(location, cells)
                location = f"{self.path}, line {reader.line_num + 1}"
        except csv.Error as error:
            raise CollectionError(
                f"{location}: {error}. Look for a quote that is not closed."
            ) from error

    def iter_rows_from_header(self, is_header: Callable[[Row], bool]) -> Iterator[Row] | None:
        """Return the rows from the header on, with the first delimiter that yields one, or None."""
        for delimiter in DELIMITERS:
            with suppress(CollectionError):
                if any(map(is_header, islice(self.iter_rows(delimiter), HEADER_SEARCH_ROWS))):
                    self._delimiter = delimiter
                    return dropwhile(lambda row: not is_header(row), self.iter_rows(delimiter))
        return None

    def parse_number(self, row: Row, column: int) -> float:
        """Return a cell's value, or NaN if it is missing. A table has one decimal separator."""
        text = row[column]
        if text.lower() in MISSING_VALUES:
            return math.nan
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.inf
        if not abs(value) <= MAX_ABSOLUTE_VALUE:
            raise CollectionError(
                f"{row.location}: expected a number in column {column + 1}, got {text[:40]!r}. "
                "Correct that cell."
            )
        if separator := "," if "," in text else "." if "." in text else "":
            is_ambiguous = self._delimiter == "," and _THOUSANDS.fullmatch(text)
            if self._decimal_separator != separator and (self._decimal_separator or is_ambiguous):
                raise CollectionError(
                    f"{row.location}: the {separator!r} in {text[:40]!r} may mark decimals or "
                    "thousands. Use a decimal point and no thousands separator in every number."
                )
            self._decimal_separator = separator
        return value
