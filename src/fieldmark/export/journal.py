"""Resumable output files, backed by a SQLite journal beside the output.

The journal is independent of the output's format. It stores the completed results, and checksums by
which a resumed run recognizes its own partial output and so replaces no other file.
"""

import io
import json
import os
import re
import sqlite3
import zlib
from collections.abc import Buffer, Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from pydantic import ValidationError

from fieldmark.errors import OutputError
from fieldmark.media.sources import PhotoFile, format_path
from fieldmark.results import Result
from fieldmark.utils.cache import compute_digest
from fieldmark.utils.files import create_if_missing, read_permissions, write_atomically
from fieldmark.utils.output import check_output_path, translate_write_errors
from fieldmark.utils.progress import log

JOURNAL_SUFFIX = ".unfinished"
_SETTINGS_KEY, _IN_PLACE_KEY = "settings", "in place"  # in the `facts` table

# The exclusive lock excludes a second run, and the OS releases it if the first is killed. It also
# lets the write-ahead log work without shared memory, which network file systems lack.
# `below` is a photo's relative path, and `stamp` the digest of its path, size and mtime.
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS plan (
    position INTEGER PRIMARY KEY, photo BLOB, below BLOB, absolute BLOB, stamp TEXT, done INTEGER
);
CREATE TABLE IF NOT EXISTS results (absolute BLOB, stamp TEXT PRIMARY KEY, result TEXT);
CREATE TABLE IF NOT EXISTS lines (checksum INTEGER PRIMARY KEY);
"""


class Outcome(NamedTuple):
    """A photo's result, and the number of its sidecars that could not be written."""

    result: Result
    failed_sidecar_count: int = 0


class Journal:
    """The photos of a run, the results so far, and a checksum of each line of the output."""

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self._path, self._database = path, database
        database.executescript(_SCHEMA)
        (self.result_count,) = self._fetch_row("SELECT count(*) FROM results")
        self.planned_count = self.done_count = 0

    def get_metadata(self, key: str) -> Any:
        """Return the JSON value stored under `key`, or None."""
        row = self._fetch_row("SELECT value FROM facts WHERE name = ?", key)
        return json.loads(row[0]) if row else None

    def set_metadata(self, key: str, value: object) -> None:
        """Store `value` as JSON under `key`."""
        self._execute("REPLACE INTO facts VALUES (?, ?)", [(key, json.dumps(value))])

    def set_plan(self, photos: Iterable[PhotoFile]) -> None:
        """Store the photos and their order, which later changes to a directory do not affect."""
        self._execute("DELETE FROM plan")
        self._execute(
            "INSERT INTO plan SELECT NULL, :photo, :below, :absolute, :stamp, "
            "EXISTS (SELECT 1 FROM results WHERE stamp = :stamp)",
            map(_make_plan_row, photos),
        )
        query = "SELECT count(*), coalesce(sum(done), 0) FROM plan"
        self.planned_count, self.done_count = self._fetch_row(query)

    def has_unplanned_results(self) -> bool:
        """Return whether there are results for photos that still exist but are not in the plan."""
        query = "SELECT absolute FROM results WHERE absolute NOT IN (SELECT absolute FROM plan)"
        with closing(self._database.execute(query)) as rows:
            return any(os.path.exists(photo) for (photo,) in rows)

    def clear_results(self) -> None:
        """Delete the results, and mark every planned photo as pending."""
        self._execute("UPDATE plan SET done = 0")
        self._execute("DELETE FROM results")
        self.result_count = self.done_count = 0

    def iter_outcomes(
        self, identify: Callable[[Iterable[PhotoFile]], Iterator[Outcome]]
    ) -> Iterator[Outcome]:
        """Yield each planned photo's outcome. `identify` gets those without a stored result."""
        new_outcomes = identify(self._iter_pending())
        query = "SELECT photo, absolute, stamp, done FROM plan WHERE position = ?"
        for position in range(1, self.planned_count + 1):
            photo, absolute_path, stamp, is_done = self._fetch_row(query, position)
            if is_done:
                name = format_path(os.fsdecode(photo))  # this run may name it by another path
                yield Outcome(self._load_result(stamp).model_copy(update={"photo": name}))
                continue
            result, failed_sidecar_count = outcome = next(new_outcomes)
            # A failure is not stored, so a resumed run retries it.
            if not result.error and not failed_sidecar_count:
                row = absolute_path, stamp, result.model_dump_json()
                self.result_count += 1
                self._execute("REPLACE INTO results VALUES (?, ?, ?)", [row])
            yield outcome

    def record_lines(self, lines: Iterable[bytes]) -> None:
        """Store the checksums of output lines, given without their line feeds."""
        rows = ((zlib.crc32(line),) for line in lines)
        self._execute("INSERT OR IGNORE INTO lines VALUES (?)", rows)

    def has_line(self, line: bytes) -> bool:
        """Return whether `line` was recorded."""
        return bool(self._fetch_row("SELECT 1 FROM lines WHERE checksum = ?", zlib.crc32(line)))

    def close(self) -> None:
        """Close the database, and delete it if it has no results."""
        with closing(self._database), suppress(OSError, sqlite3.Error):
            if not self.result_count:
                self._fetch_row("PRAGMA journal_mode = OFF")
                self._path.unlink()  # under the lock, or another run could have opened it
                return
        if not self.result_count:
            with suppress(OSError):  # Windows deletes only closed files
                self._path.unlink()

    def _load_result(self, stamp: str) -> Result:
        (content,) = self._fetch_row("SELECT result FROM results WHERE stamp = ?", stamp)
        try:
            return Result.model_validate_json(content)
        except ValidationError as error:
            raise sqlite3.DatabaseError("a result is not valid") from error

    def _iter_pending(self) -> Iterator[PhotoFile]:
        # One query per photo, because an open cursor prevents reuse of the write-ahead log.
        query = "SELECT position, photo, below FROM plan WHERE position > ? AND NOT done LIMIT 1"
        position = 0
        while row := self._fetch_row(query, position):
            position, path, relative_path = row
            yield PhotoFile(Path(os.fsdecode(path)), Path(os.fsdecode(relative_path)))

    def _fetch_row(self, query: str, *values: object) -> Any:
        return self._database.execute(query, values).fetchone()

    def _execute(
        self, query: str, rows: Iterable[tuple[object, ...] | Mapping[str, Any]] = ((),)
    ) -> None:
        with self._database:
            self._database.executemany(query, rows)


@contextmanager
def open_resumable_output(
    output: Path,
    encoding: str,
    settings: Mapping[str, str],
    photos: Iterable[PhotoFile],
    overwrite: bool,
) -> Iterator[tuple[Journal, TextIO]]:
    """Yield the journal, and the output file to write from its start.

    Stored results are reused only under equal `settings`, whose keys appear in messages.
    """
    check_output_path(output, overwrite=True)
    path = output.resolve()
    with translate_write_errors(output), _open_journal(path) as journal:
        is_partial = _is_partial_output(path, journal)
        if not is_partial:
            check_output_path(output, overwrite)
        elif not journal.result_count:
            path.unlink()  # without its journal, it would look complete
        journal.set_plan(photos)
        if changes := _describe_changes(journal, settings):
            if not overwrite:
                raise OutputError(
                    f"{output} has an unfinished run that differs in {changes}. "
                    "Repeat its command to finish it, or pass `overwrite` to restart."
                )
            log.warning("Restarting %s, because its unfinished run differs in %s.", output, changes)
            journal.clear_results()
            is_partial = False
        elif journal.done_count:
            message = "Resuming %s: %d of %d are done."
            log.info(message, output, journal.done_count, journal.planned_count)
        journal.set_metadata(_SETTINGS_KEY, settings)
        with (
            _open_output(path, journal, in_place=is_partial or not path.exists()) as file,
            io.TextIOWrapper(_JournaledWriter(file, journal), encoding, newline="") as text_file,
        ):
            yield journal, text_file


@contextmanager
def _open_journal(output: Path) -> Iterator[Journal]:
    """Yield the journal of `output`. It is kept only if the block raises and it has results."""
    path = output.with_name(output.name + JOURNAL_SUFFIX)
    path.parent.mkdir(parents=True, exist_ok=True)
    create_if_missing(path, sources=[output])  # SQLite gives its write-ahead log the same mode
    try:
        with (
            closing(sqlite3.connect(path, timeout=1, check_same_thread=False)) as database,
            closing(Journal(path, database)) as journal,
        ):
            try:
                yield journal
            except KeyboardInterrupt:
                if journal.result_count:
                    log.info("Interrupted. Repeat the command to finish %s.", output)
                raise
            journal.result_count = 0
    except sqlite3.DatabaseError as error:
        raise OutputError(_describe_database_error(error, path, output)) from error


def _describe_database_error(error: sqlite3.DatabaseError, path: Path, output: Path) -> str:
    if not isinstance(error, sqlite3.OperationalError):
        return f"{path} is corrupt, or is not a fieldmark journal. Move it away to restart."
    # The journal has been deleted if the other run ended while this one waited for the lock.
    if error.sqlite_errorcode in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_READONLY_DBMOVED):
        return f"Another run is writing {output}. Wait for it, or choose another name."
    return f"Cannot write {path}: {error}. Free disk space, then repeat the command."


def _make_plan_row(photo: PhotoFile) -> dict[str, object]:
    absolute_path = os.fsencode(os.path.abspath(photo.path))
    try:
        status = os.stat(absolute_path)
        stamp = compute_digest(absolute_path, status.st_size, status.st_mtime_ns)
    except OSError:
        stamp = None
    path, relative_path = map(os.fsencode, photo)
    return {"photo": path, "below": relative_path, "absolute": absolute_path, "stamp": stamp}


def _is_partial_output(path: Path, journal: Journal) -> bool:
    """Return whether `path` contains only the unfinished run's lines. The last may be truncated."""
    if not (journal.get_metadata(_IN_PLACE_KEY) and path.is_file()):
        return False
    with path.open("rb") as file:
        return all(
            journal.has_line(line[:-1]) if line.endswith(b"\n") else index > 0
            for index, line in enumerate(file)
        )


def _describe_changes(journal: Journal, settings: Mapping[str, str]) -> str | None:
    """Name what differs from the unfinished run, or return None if its results can be reused."""
    if not journal.result_count:
        return None
    stored_settings = journal.get_metadata(_SETTINGS_KEY) or {}
    keys = ", ".join(key for key, value in settings.items() if stored_settings.get(key) != value)
    # Stored keys spell a parameter as its flag.
    names = re.sub(r"--([\w-]+)", lambda match: f"`{match[1].replace('-', '_')}`", keys)
    return names or ("the photos" if journal.has_unplanned_results() else None)


@contextmanager
def _open_output(path: Path, journal: Journal, in_place: bool) -> Iterator[BinaryIO]:
    """Write `path` in place, or else write a temporary file that replaces it once complete."""
    temporary_path = path.with_name(f".{path.name}.part")
    temporary_path.unlink(missing_ok=True)
    journal.set_metadata(_IN_PLACE_KEY, in_place)
    if not in_place:
        with write_atomically(
            path, temporary_path=temporary_path, sync=True, permissions=read_permissions(path)
        ) as file:
            yield file
        return
    try:
        with path.open("wb") as file:
            yield file
            os.fsync(file.fileno())
    except BaseException:
        with suppress(OSError):
            if not (journal.result_count and _has_complete_line(path)):
                path.unlink()
        raise


def _has_complete_line(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline().endswith(b"\n")


class _JournaledWriter(io.RawIOBase):
    """Records each line in the journal before it writes the line to the file."""

    name = ""

    def __init__(self, file: BinaryIO, journal: Journal) -> None:
        self._file, self._journal, self._partial_line = file, journal, b""
        self._has_failed = False

    def writable(self) -> bool:
        return True

    def write(self, content: Buffer) -> int:
        # After a failure, a format's trailer would complete a line that was never recorded.
        if not self._has_failed:
            self._has_failed = True
            *lines, self._partial_line = (self._partial_line + content).split(b"\n")
            self._journal.record_lines(lines)
            self._file.write(content)
            self._file.flush()
            self._has_failed = False
        return memoryview(content).nbytes
