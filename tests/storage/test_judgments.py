import os
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from fieldmark import GuideError
from fieldmark.similarity.judgments import StoredJudgment
from fieldmark.storage.judgments import JOURNAL_MAGIC, JudgmentStore

JUDGMENT = StoredJudgment(
    "a", ("b", "c", "d"), (2, 0), True, "subject", "Åsa'); DROP TABLE names", 1.5
)
NAME_ROW = ("a", "a.jpg", "photo")
EXTERNAL_FEATURES = {"a": safetensors.numpy.save({"subject": np.ones(384, np.float16)})}
WRITER_SCRIPT = """
import itertools, pathlib, sys
from fieldmark.similarity.judgments import StoredJudgment
from fieldmark.storage.judgments import JudgmentStore
for batch in itertools.count(1):
    rows = [StoredJudgment("a", ("b", "c"), (0,), True, "subject", batch)] * 200
    JudgmentStore(pathlib.Path(sys.argv[1])).add(rows, [], {})
    print(batch, flush=True)
"""


@pytest.fixture
def store(tmp_path):
    return JudgmentStore(tmp_path / "judgments.sqlite")


def test_a_judgment_round_trips(store):
    store.add([JUDGMENT], [], {})
    assert store.read_judgments() == [JUDGMENT]


def test_reading_creates_no_file(store):
    assert (len(store), store.read_judgments(), store.path.exists()) == (0, [], False)


def test_a_batch_keeps_its_repeats_and_is_idempotent(store):
    assert [store.add([JUDGMENT, JUDGMENT], [], {}) for _ in range(2)] == [2, 0]
    assert store.add([JUDGMENT, JUDGMENT, JUDGMENT], [], {}) == 1


def test_an_integer_person_equals_its_string(store):
    assert [store.add([replace(JUDGMENT, person=person)], [], {}) for person in (7, "7", 8)] == [
        1,
        0,
        1,
    ]


def test_concurrent_equal_judgments_with_distinct_tickets_are_all_stored(store):
    tickets = map(str, range(12))
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(lambda ticket: store.add([replace(JUDGMENT, ticket=ticket)], [], {}), tickets)
        )
    assert len(store) == 12


def test_a_killed_writer_loses_nothing_acknowledged_and_leaves_no_partial_batch(store):
    command = [sys.executable, "-c", WRITER_SCRIPT, store.path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        acknowledged = [int(writer.stdout.readline()) for _ in range(10)][-1]
        writer.send_signal(signal.SIGKILL)
    assert len(store) >= 200 * acknowledged
    assert len(store) % 200 == 0


def test_a_damaged_file_is_reported_and_not_modified(store):
    store.path.write_bytes(b"not a database" * 100)
    with pytest.raises(GuideError, match=r"judgments\.sqlite"):
        store.add([JUDGMENT], [], {})
    assert store.path.read_bytes() == b"not a database" * 100


def create_populated_store(path):
    store = JudgmentStore(path)
    store.add([JUDGMENT], [NAME_ROW], EXTERNAL_FEATURES)
    return store


def execute_sql(store, statement, *values):
    with closing(sqlite3.connect(store.path)) as database, database:
        database.execute(statement, values)


def read_all_tables(store):
    return (
        store.read_judgments(),
        store.read_names("photo"),
        store.read_external_features(),
        store.count_by_part(),
        len(store),
    )


def test_names_and_external_features_are_stored_without_any_judgment(store):
    store.add([], [NAME_ROW], EXTERNAL_FEATURES)
    assert read_all_tables(store) == ([], [NAME_ROW[:2]], EXTERNAL_FEATURES, {}, 0)


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE TRIGGER t AFTER INSERT ON judgments BEGIN DELETE FROM judgments; END",
        "CREATE VIEW v AS SELECT 1",
        "CREATE INDEX i ON names (length(name))",
        "CREATE TABLE other (x)",
        "ALTER TABLE names ADD COLUMN other",
    ],
)
def test_an_unexpected_schema_is_neither_read_nor_written(store, statement):
    execute_sql(create_populated_store(store.path), statement)
    before = store.path.read_bytes()
    for access in (store.read_judgments, lambda: store.add([replace(JUDGMENT, person=1)], [], {})):
        with pytest.raises(GuideError, match="does not match the expected schema"):
            access()
    assert store.path.read_bytes() == before


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [
        *(("judgments", "picked", value) for value in ("3", "-1", "0 0", "x", b"0")),
        *(("judgments", "person", value) for value in ("{}", "NaN", "Åsa")),
        pytest.param("judgments", "person", "[" * 200_000, id="nested"),
        *(("judgments", "seconds", value) for value in (-1, "soon", np.inf)),
        ("judgments", "shown", ""),
        ("names", "name", b"a"),
        ("strangers", "features", "text"),
        ("strangers", "features", b"junk"),
        ("strangers", "features", safetensors.numpy.save({"subject": np.ones((3, 2), np.float16)})),
    ],
)
def test_a_malformed_row_is_rejected(store, table, column, value):
    execute_sql(create_populated_store(store.path), f"UPDATE {table} SET {column} = ?", value)
    with pytest.raises(GuideError, match="Restore it"):
        read_all_tables(store)


@pytest.mark.parametrize("suffix", ["", "-journal", "-wal", "-shm"])
@pytest.mark.parametrize("file_type", ["link", "pipe"])
def test_nothing_is_written_through_a_link_or_a_pipe(store, tmp_path, suffix, file_type):
    path, outside = tmp_path / f"{store.path.name}{suffix}", tmp_path / "outside"
    path.symlink_to(outside) if file_type == "link" else os.mkfifo(path)
    with pytest.raises(GuideError, match="link or a special file"):
        store.add([JUDGMENT], [], {})
    assert not outside.exists()


def test_a_journal_that_names_another_file_is_rejected(store, tmp_path):
    name = os.fsencode(tmp_path / "outside")
    record = bytes(4) + name + len(name).to_bytes(4) + sum(name).to_bytes(4) + JOURNAL_MAGIC
    create_populated_store(store.path)
    (tmp_path / f"{store.path.name}-journal").write_bytes(JOURNAL_MAGIC + bytes(504) + record)
    with pytest.raises(GuideError, match="another file"):
        store.read_judgments()


@given(st.data())
def test_corrupt_bytes_raise_only_a_one_line_error(tmp_path_factory, data):
    store = create_populated_store(tmp_path_factory.mktemp("store") / "judgments.sqlite")
    content = bytearray(store.path.read_bytes())
    for offset in data.draw(st.lists(st.sampled_from(np.flatnonzero(content)), min_size=1)):
        content[offset] = data.draw(st.integers(0, 255))
    store.path.write_bytes(content)
    message = ""
    try:
        read_all_tables(store)
        store.add([replace(JUDGMENT, person=1)], [], {})
    except GuideError as error:
        message = str(error)
    assert message.isprintable()
