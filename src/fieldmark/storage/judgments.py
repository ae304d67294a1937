"""The SQLite database of a guide's judgments, and of the features of judged external photos.

Each write is one transaction, which is durable when its call returns. The file is untrusted: its
schema and rows are validated, and each private check raises `ValueError`.
"""

import json
import math
import os
import sqlite3
import stat
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from fieldmark.errors import GuideError
from fieldmark.media.sources import GUIDE_MANIFEST
from fieldmark.similarity.judgments import MAX_TILES, StoredJudgment
from fieldmark.storage.gallery import Gallery
from fieldmark.storage.guide_files import JUDGMENTS_FILE, MAX_CAUSE_LENGTH
from fieldmark.storage.manifest import Manifest
from fieldmark.utils.cache import Arrays, compute_digest
from fieldmark.utils.files import create_if_missing
from fieldmark.utils.progress import escape_control_characters

# A stored schema must equal these statements, apart from whitespace.
TABLES = {
    # `shown` holds photo ids and `picked` indices into them, separated by spaces. `person` is JSON.
    # `key` is a hash of the other columns, and `occurrence` numbers equal judgments.
    "judgments": """(key TEXT NOT NULL, occurrence INTEGER NOT NULL, reference TEXT NOT NULL,
        shown TEXT NOT NULL, picked TEXT NOT NULL, ordered INTEGER NOT NULL, part TEXT NOT NULL,
        person TEXT NOT NULL, seconds REAL, ticket TEXT UNIQUE, UNIQUE (key, occurrence))""",
    # The names of photos and regions, so that a judgment stays readable after they are removed.
    "names": "(id TEXT NOT NULL, name TEXT NOT NULL, kind TEXT NOT NULL, UNIQUE (kind, id, name))",
    # External features: those of judged photos that are not in the gallery, as safetensors.
    "strangers": "(id TEXT PRIMARY KEY, features BLOB NOT NULL)",
}
BUSY_TIMEOUT_SECONDS = 120
MAX_FILE_BYTES = 4 << 30  # several million judgments
MAX_VALUE_BYTES = 1 << 20
AUXILIARY_SUFFIXES = ("-journal", "-wal", "-shm")
# A journal that ends with this names a "super-journal", which SQLite may open and delete
# wherever it is (`pager_delsuper` in its source). Only a commit to several databases writes one.
JOURNAL_MAGIC = bytes.fromhex("d9d505f920a163d7")
# Errors that do not indicate a damaged file.
ENVIRONMENT_ERROR_CODES = {
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_FULL),
    *(sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PERM, sqlite3.SQLITE_READONLY),
}

NameRow = tuple[str, str, str]  # an id, a name, and "photo" or "region"


class JudgmentStore:
    """The database at `path`. The first write creates it, so a guide can be read-only."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._write_lock = Lock()  # faster than SQLite's busy handler, which sleeps and retries

    def __len__(self) -> int:
        return sum(count for (count,) in self._select_rows("judgments", "count(*)"))

    def read_judgments(self) -> list[StoredJudgment]:
        """Return the judgments in insertion order."""
        columns = "reference, shown, picked, ordered, part, person, seconds, ticket"
        interned_ids: dict[str, str] = {}  # one string per photo saves memory in a large store
        with self._translate_errors():
            return [
                _parse_row(row, interned_ids) for row in self._select_rows("judgments", columns)
            ]

    def count_by_part(self) -> dict[str, tuple[int, int, int]]:
        """Return each part's numbers of judgments, named people and distinct references."""
        columns = (
            "part, count(*), count(DISTINCT nullif(person, 'null')), count(DISTINCT reference)"
        )
        return {row[0]: row[1:] for row in self._select_rows("judgments", columns, "GROUP BY part")}

    def read_names(self, kind: str) -> list[tuple[str, str]]:
        """Return the (id, name) pairs of `kind`, which is "photo" or "region", oldest first."""
        with self._translate_errors():
            rows = list(self._select_rows("names", "id, name, kind"))
            for row in rows:
                _check_strings(*row)
        return [row[:2] for row in rows if row[2] == kind]

    def read_external_features(self) -> dict[str, bytes]:
        """Return the input of `decode_external_features`: serialized features by photo id."""
        with self._translate_errors():
            features = dict(self._select_rows("strangers", "id, features"))
            for photo_id, content in features.items():
                _check_strings(photo_id)
                _check_features(content)
        return features

    def add(
        self,
        judgments: Sequence[StoredJudgment],
        names: Sequence[NameRow],
        external_features: Mapping[str, bytes],
    ) -> int:
        """Add everything in one transaction, and return the number of new judgments.

        The third of three equal judgments is new only if the store has fewer than three, so a
        batch may hold repeats and still be idempotent. A judgment with a ticket is new unless that
        ticket is stored.
        """
        with self._open_transaction() as database:
            occurrences: Counter[str] = Counter()
            added_count = 0
            for judgment in judgments:
                key = _compute_key(judgment)
                occurrence = occurrences[key] = occurrences[key] + 1
                if judgment.ticket is not None:
                    query = "SELECT count(*) + 1 FROM judgments WHERE key = ?"
                    occurrence = database.execute(query, [key]).fetchone()[0]
                added_count += database.execute(
                    "INSERT OR IGNORE INTO judgments VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    [key, occurrence, *_format_row(judgment)],
                ).rowcount
            database.executemany("INSERT OR IGNORE INTO names VALUES (?, ?, ?)", names)
            database.executemany("REPLACE INTO strangers VALUES (?, ?)", external_features.items())
        return added_count

    def _select_rows(
        self, table: str, columns: str, clause: str = "ORDER BY rowid"
    ) -> Iterator[Any]:
        if not os.path.lexists(self.path):
            return
        with self._open_connection() as database:
            # A crash during the first write leaves a file without tables.
            if database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchone():
                yield from database.execute(f"SELECT {columns} FROM {table} {clause}")

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._write_lock, self._open_connection() as database, database:
            # EXTRA also syncs the removal of the journal, which is the commit point.
            database.execute("PRAGMA synchronous = EXTRA")
            database.execute("PRAGMA fullfsync = ON")  # macOS's fsync stops at the drive's cache
            database.execute("BEGIN IMMEDIATE")
            for table, columns in TABLES.items():
                database.execute(f"CREATE TABLE IF NOT EXISTS {table} {columns}")
            yield database

    @contextmanager
    def _open_connection(self) -> Iterator[sqlite3.Connection]:
        with self._translate_errors():
            _check_files(self.path)
            create_if_missing(self.path, sources=[self.path.with_name(GUIDE_MANIFEST)])
            with closing(
                sqlite3.connect(self.path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None)
            ) as database:
                _harden_connection(database)
                _check_schema(database)
                yield database

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, ValueError) as error:
            primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            advice = (
                "Check that it is writable and that the disk has free space."
                if isinstance(error, OSError) or primary_code in ENVIRONMENT_ERROR_CODES
                else "Restore it from a backup, or move it out of the guide to go on without them."
            )
            message = f"Cannot use the judgments in {self.path}: {str(error)[:MAX_CAUSE_LENGTH]}."
            raise GuideError(escape_control_characters(f"{message} {advice}")) from error


def preserve_judged_features(
    directory: Path, manifest: Manifest, gallery: Gallery, removed_ids: set[str]
) -> None:
    """Store the features of the judged subjects in `removed_ids`, so their judgments stay usable.

    Call this before committing the removal, whose cleanup deletes the old features file. The
    database cannot join that commit, but the write is harmless if no commit follows: it is
    idempotent, and readers ignore the external features of a subject that is in the gallery.
    """
    store, features = JudgmentStore(directory / JUDGMENTS_FILE), {}
    for photo_id in removed_ids & {photo_id for photo_id, _ in store.read_names("photo")}:
        index = gallery.index_by_id[photo_id]
        embeddings = {part: gallery.features_by_part[part][index] for part in manifest.parts}
        features[photo_id] = safetensors.numpy.save(embeddings)
    if features:
        store.add([], [], features)


def decode_external_features(serialized: Mapping[str, bytes], embed_dim: int) -> dict[str, Arrays]:
    """Return (embed_dim,) arrays by photo id and part, without those of another backbone."""
    decoded = {photo_id: safetensors.numpy.load(data) for photo_id, data in serialized.items()}
    return {
        photo_id: features
        for photo_id, features in decoded.items()
        if "subject" in features and all(len(row) == embed_dim for row in features.values())
    }


def _compute_key(judgment: StoredJudgment) -> str:
    """Hash a judgment's canonical form, in which person 7 equals person "7"."""
    picked = judgment.picked if judgment.ordered else sorted(judgment.picked)
    person = None if judgment.person is None else str(judgment.person)
    answer = [judgment.reference, judgment.shown, picked, judgment.ordered, judgment.part]
    return compute_digest(json.dumps([*answer, person, judgment.seconds]).encode())


def _format_row(judgment: StoredJudgment) -> list[object]:
    shown, picked = " ".join(judgment.shown), " ".join(map(str, judgment.picked))
    answer = [judgment.reference, shown, picked, judgment.ordered, judgment.part]
    return [*answer, json.dumps(judgment.person), judgment.seconds, judgment.ticket]


def _parse_row(row: Sequence[Any], interned_ids: dict[str, str]) -> StoredJudgment:
    reference, shown, picked, ordered, part, person, seconds, ticket = row
    _check_strings(reference, shown, picked, part, person, "" if ticket is None else ticket)
    shown = tuple([interned_ids.setdefault(photo_id, photo_id) for photo_id in shown.split()])
    picked, person = tuple(map(int, picked.split())), _parse_person(person)
    if not 2 <= len(shown) <= MAX_TILES:
        raise ValueError(f"a judgment has {len(shown)} tiles, expected 2 to {MAX_TILES}")
    if len({index for index in picked if 0 <= index < len(shown)}) < len(picked):
        raise ValueError("a judgment's picked has a repeated or out-of-range index")
    if not (seconds is None or (type(seconds) is float and 0 <= seconds < math.inf)):
        raise ValueError("a judgment's seconds is not a finite, non-negative number")
    return StoredJudgment(reference, shown, picked, bool(ordered), part, person, seconds, ticket)


def _parse_person(text: str) -> int | str | None:
    with suppress(ValueError, RecursionError):
        if (person := json.loads(text)) is None or type(person) in (int, str):
            return person
    raise ValueError("a judgment's person is neither a string nor an integer")


def _check_strings(*values: object) -> None:
    """SQLite lets any column hold a value of any type."""
    for value in values:
        if not isinstance(value, str):
            raise ValueError(f"expected text in a row, got {type(value).__name__}")


def _check_features(content: object) -> None:
    with suppress(SafetensorError, KeyError):  # `KeyError` is for a dtype that numpy lacks
        if isinstance(content, bytes) and all(
            row.ndim == 1 and row.dtype.kind == "f" and np.isfinite(row).all()
            for row in safetensors.numpy.load(content).values()
        ):
            return
    raise ValueError("the features of a judged photo are malformed")


def _check_files(database_path: Path) -> None:
    for suffix in ("", *AUXILIARY_SUFFIXES):
        path = database_path.with_name(database_path.name + suffix)
        with suppress(FileNotFoundError):  # another writer's journal may vanish at any time
            status = path.lstat()
            if not stat.S_ISREG(status.st_mode):
                raise ValueError(f"{path.name} is a link or a special file")
            if status.st_size > MAX_FILE_BYTES:
                raise ValueError(f"{path.name} is larger than {MAX_FILE_BYTES >> 30} GB")
            if suffix == "-journal" and _has_super_journal(path):
                raise ValueError(f"{path.name} refers to another file")


def _has_super_journal(journal_path: Path) -> bool:
    with journal_path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - len(JOURNAL_MAGIC), 0))
        return file.read(len(JOURNAL_MAGIC)) == JOURNAL_MAGIC


def _harden_connection(database: sqlite3.Connection) -> None:
    """Keep SQLite from executing anything in the file, and from creating temporary files."""
    database.setconfig(sqlite3.SQLITE_DBCONFIG_DEFENSIVE, True)
    database.setconfig(sqlite3.SQLITE_DBCONFIG_TRUSTED_SCHEMA, False)
    database.setconfig(sqlite3.SQLITE_DBCONFIG_ENABLE_TRIGGER, False)
    database.setconfig(sqlite3.SQLITE_DBCONFIG_ENABLE_VIEW, False)
    database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    database.execute("PRAGMA cell_size_check = ON")
    database.execute("PRAGMA temp_store = MEMORY")


def _check_schema(database: sqlite3.Connection) -> None:
    """Allow only `TABLES` and their automatic indexes, which have no SQL statement."""
    expected = [f"CREATE TABLE {table} {columns}".split() for table, columns in TABLES.items()]
    for name, statement in database.execute("SELECT name, sql FROM sqlite_master"):
        if statement is not None and str(statement).split() not in expected:
            raise ValueError(f"{name!r} does not match the expected schema")
