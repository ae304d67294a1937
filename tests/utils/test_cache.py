import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import pytest
import safetensors.numpy
from file_permissions import default_umask, get_mode, posix_only  # noqa: F401

from fieldmark.errors import FieldmarkError
from fieldmark.utils import cache
from fieldmark.utils.cache import compute_digest, load_or_compute

ENTRY_BYTES = 10 * cache.DISK_BLOCK_BYTES
LIMIT = 10 * ENTRY_BYTES


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty cache with a capacity of ten entries."""
    monkeypatch.setenv("FIELDMARK_CACHE", str(tmp_path))
    monkeypatch.setenv("FIELDMARK_CACHE_LIMIT", f"{LIMIT / 1000}KB")
    cache._warn_too_small.cache_clear()
    return tmp_path


def make_arrays(fill_value):
    return {"x": np.full(ENTRY_BYTES - 200, fill_value, np.uint8)}


def load_value(key, fill_value=1):
    """Return the entry's value: the cached one on a hit, and `fill_value` on a miss."""
    arrays = load_or_compute("tokens", compute_digest(key), lambda: make_arrays(fill_value))
    return np.unique(arrays["x"]).item()


def get_entry_path(cache_directory, key):
    return (
        cache_directory / "tokens" / compute_digest(key)[:2] / f"{compute_digest(key)}.safetensors"
    )


def get_stored_bytes(cache_directory):
    return sum(path.stat().st_size for path in cache_directory.rglob("*.safetensors"))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:-1],
        lambda content: b"",
        lambda content: content[:4096] + bytes(512) + content[4608:],
    ],
    ids=["truncated", "empty", "zeroed sector"],
)
def test_an_entry_is_recomputed_only_if_corrupt(cache_directory, corrupt):
    assert [load_value("a", 1), load_value("a", 2)] == [1, 1]
    get_entry_path(cache_directory, "a").write_bytes(
        corrupt(get_entry_path(cache_directory, "a").read_bytes())
    )
    assert [load_value("a", 3), load_value("a", 4)] == [3, 3]


def test_an_entry_without_a_checksum_is_recomputed(cache_directory):
    load_value("a", 1)
    safetensors.numpy.save_file(make_arrays(1), get_entry_path(cache_directory, "a"))
    assert [load_value("a", 2), load_value("a", 3)] == [2, 2]


def test_least_recently_used_entries_are_evicted_silently(cache_directory, caplog):
    for key in range(10):
        load_value(key)
        os.utime(get_entry_path(cache_directory, key), (1000 + key, 1000 + key))
    load_value(0)
    load_value(10)
    assert [key for key in range(11) if not get_entry_path(cache_directory, key).exists()] == [1, 2]
    assert not caplog.records


def test_a_working_set_above_the_limit_warns_once(cache_directory, caplog):
    assert [load_value(key, key) for key in [*range(30)] * 2] == [*range(30)] * 2
    assert LIMIT / 2 < get_stored_bytes(cache_directory) <= LIMIT
    assert caplog.text.count("FIELDMARK_CACHE_LIMIT") == 1


def test_an_entry_larger_than_the_limit_evicts_nothing(cache_directory):
    load_value("small")
    arrays = load_or_compute("tokens", compute_digest("large"), lambda: {"x": np.zeros(LIMIT)})
    assert len(arrays["x"]) == LIMIT
    assert list(cache_directory.rglob("*.safetensors")) == [
        get_entry_path(cache_directory, "small")
    ]


def test_the_directory_is_not_scanned_below_the_limit(cache_directory, monkeypatch):
    load_value(0)
    monkeypatch.delattr(cache, "_scan_entries")
    assert [load_value(key, 2) for key in range(5)] == [1, 2, 2, 2, 2]


def test_unrelated_files_are_kept_and_a_stale_temporary_file_is_deleted(cache_directory):
    unrelated_names = ["notes.part", "tokens/ab/model.safetensors", f"a/ab/{'c' * 32}.safetensors"]
    for name in [*unrelated_names, cache.TEMPORARY_FILENAME, cache.TOTAL_FILENAME]:
        (cache_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (cache_directory / name).write_bytes(b"?" * LIMIT)
        os.utime(cache_directory / name, (1, 1))
    for key in range(15):
        load_value(key)
    assert all((cache_directory / name).exists() for name in unrelated_names)
    assert not (cache_directory / cache.TEMPORARY_FILENAME).exists()


def test_concurrent_processes_respect_the_limit_and_get_correct_entries(cache_directory):
    fill_values = [*range(40)] * 3
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        computations = [partial(dict, make_arrays(fill_value)) for fill_value in fill_values]
        entries = pool.map(
            partial(load_or_compute, "tokens"), map(compute_digest, fill_values), computations
        )
        assert [np.unique(arrays["x"]).item() for arrays in entries] == fill_values
    assert 0 < get_stored_bytes(cache_directory) <= LIMIT


@pytest.mark.parametrize(("text", "expected"), [("", 10**10), ("20GB", 2e10), (" 1.5 mb", 1.5e6)])
def test_the_limit_is_parsed_with_its_unit(monkeypatch, text, expected):
    monkeypatch.setenv("FIELDMARK_CACHE_LIMIT", text)
    assert cache.get_cache_limit() == expected


@pytest.mark.parametrize("text", ["20", "lots", "-1GB", "GB", "1e3GB"])
def test_a_malformed_limit_names_the_setting(cache_directory, monkeypatch, text):
    monkeypatch.setenv("FIELDMARK_CACHE_LIMIT", text)
    with pytest.raises(FieldmarkError, match=r"FIELDMARK_CACHE_LIMIT.*20GB"):
        load_value("a")


def test_a_cache_that_cannot_be_written_names_the_setting(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FIELDMARK_CACHE", str(tmp_path / "file"))
    with pytest.raises(FieldmarkError, match="FIELDMARK_CACHE"):
        load_value("a")


def test_a_digest_depends_on_value_boundaries():
    assert compute_digest(b"ab", b"c") != compute_digest(b"a", b"bc")


@posix_only
def test_only_entries_that_derive_from_no_photo_are_readable_by_others(cache_directory):
    (cache_directory / cache.TEMPORARY_FILENAME).write_bytes(b"left by a killed process")
    load_value("photo")
    load_or_compute("backbone", compute_digest("model"), lambda: make_arrays(1))
    assert get_mode(get_entry_path(cache_directory, "photo")) == 0o600
    assert [get_mode(path) for path in cache_directory.glob("backbone/*/*")] == [0o644]


@posix_only
@pytest.mark.parametrize(("mode", "expected"), [(0o755, 0o700), (0o775, 0o770), (0o777, 0o777)])
def test_existing_entries_are_hidden_from_accounts_that_cannot_write(
    cache_directory, mode, expected
):
    load_value("photo", 7)
    get_entry_path(cache_directory, "photo").parent.chmod(mode)
    cache._restrict_directories.cache_clear()
    assert load_value("photo") == 7
    assert get_mode(get_entry_path(cache_directory, "photo").parent) == expected
