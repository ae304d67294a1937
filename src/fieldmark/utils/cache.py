"""A size-limited LRU disk cache of arrays, keyed by a hash of everything that they depend on."""

import hashlib
import math
import os
import re
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import Field, fields, is_dataclass
from functools import cache
from pathlib import Path
from threading import Lock

import platformdirs
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from fieldmark.errors import FieldmarkError
from fieldmark.utils.arrays import Array
from fieldmark.utils.files import OWNER_ONLY, write_atomically
from fieldmark.utils.progress import log

Arrays = dict[str, Array]

DEFAULT_LIMIT = "10GB"
UNIT_BYTES = {"KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
EVICTION_TARGET = 0.9  # a fraction of the limit, so that one scan frees space for many entries
DISK_BLOCK_BYTES = 4096  # a file occupies a whole number of blocks
LOCK_FILENAME = ".fieldmark.lock"
TOTAL_FILENAME = ".fieldmark.total"
# Only the lock's holder writes, so one name suffices, and a killed writer's file gets replaced.
TEMPORARY_FILENAME = ".fieldmark.part"
ENTRY_FILENAME = re.compile(r"[0-9a-f]{20}([0-9a-f]{12})?\.safetensors")
# Any other entry derives from photos, and is readable only by the account that stored it.
PUBLIC_NAMESPACES = frozenset({"backbone", "vetted"})

_START_TIME = time.time()
_write_lock = Lock()  # threads would poll the file lock, which is slower


def get_cache_directory() -> Path:
    """Return FIELDMARK_CACHE, or else the platform's cache directory."""
    setting = os.environ.get("FIELDMARK_CACHE")
    return Path(setting).expanduser() if setting else platformdirs.user_cache_path("fieldmark")


def get_cache_limit() -> int:
    """Return FIELDMARK_CACHE_LIMIT, or else the default, in bytes."""
    setting = os.environ.get("FIELDMARK_CACHE_LIMIT") or DEFAULT_LIMIT
    # `pydantic.ByteSize` is too lenient: it parses "1,5GB" as 1 byte.
    if match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT]B)", setting.strip().upper()):
        return round(float(match[1]) * UNIT_BYTES[match[2]])
    raise FieldmarkError(
        f"FIELDMARK_CACHE_LIMIT must be a size such as 20GB or 500MB, got {setting!r}."
    )


def compute_digest(*values: object) -> str:
    """Hash bytes, built-in values, and dataclasses that declare a `cache_name`."""
    hasher = hashlib.sha256()
    for value in values:
        content = value if isinstance(value, bytes) else _serialize(value).encode()
        hasher.update(len(content).to_bytes(8))
        hasher.update(content)
    return hasher.hexdigest()[:32]


def get_stored_key(field: Field[object]) -> str:
    """Return a dataclass field's name in files and cache keys, which a rename must not change."""
    return field.metadata.get("alias", field.name)


def load_or_compute(namespace: str, key: str, compute: Callable[[], Arrays]) -> Arrays:
    """Return the cached arrays, or compute and store them if the entry is missing or corrupt.

    Args:
        namespace: The subdirectory of the cache.
        key: A digest or a photo id.
        compute: Returns the arrays on a cache miss.
    """
    directory, limit = get_cache_directory(), get_cache_limit()
    path = directory / namespace / key[:2] / f"{key}.safetensors"
    if is_private := namespace not in PUBLIC_NAMESPACES:
        _restrict_directories(directory / namespace)
    if (cached := _read_entry(path)) is not None:
        with suppress(OSError):  # a read-only cache is still usable
            os.utime(path)
        return cached
    arrays = {name: array.copy(order="C") for name, array in compute().items()}
    content = safetensors.numpy.save(arrays, {"checksum": _compute_checksum(arrays)})
    try:
        _write_entry(directory, path, content, limit, is_private)
    except OSError as error:
        raise FieldmarkError(
            f"Cannot write to the cache in {directory}: {error.strerror}. "
            "Free disk space there, or set FIELDMARK_CACHE to another directory."
        ) from error
    return arrays


def _serialize(value: object) -> str:
    if not is_dataclass(value):
        return repr(value)
    if not (cache_name := getattr(value, "cache_name", None)):
        raise TypeError(f"{type(value).__name__} needs a cache_name to be part of a cache key")
    items = (
        f"{get_stored_key(field)}={_serialize(getattr(value, field.name))}"
        for field in fields(value)
    )
    return f"{cache_name}({', '.join(items)})"


@cache
def _restrict_directories(namespace_directory: Path) -> None:
    """Hide existing entries, whatever their own modes, from accounts that cannot write there."""
    for directory in namespace_directory.glob("[0-9a-f][0-9a-f]/"):
        with suppress(OSError):
            mode = stat.S_IMODE(directory.stat().st_mode)
            if not mode & stat.S_IWOTH:
                directory.chmod(mode & ~(0o007 if mode & stat.S_IWGRP else 0o077))


def _read_entry(path: Path) -> Arrays | None:
    with suppress(OSError, SafetensorError), safe_open(path, "numpy", backend="pread") as file:
        arrays: Arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        if file.metadata() == {"checksum": _compute_checksum(arrays)}:
            return arrays
    return None


def _compute_checksum(arrays: Arrays) -> str:
    """Use Adler-32, which is twice as fast as CRC-32, because every start checks the backbone."""
    checksum = zlib.adler32(b"")
    for name, array in sorted(arrays.items()):
        checksum = zlib.adler32(f"{name} {array.dtype.str} {array.shape}".encode(), checksum)
        checksum = zlib.adler32(array.data, checksum)
    return f"{checksum:08x}"


def _write_entry(directory: Path, path: Path, content: bytes, limit: int, is_private: bool) -> None:
    from filelock import FileLock  # slow to import, and most runs only read

    entry_bytes = _round_to_blocks(len(content))
    if entry_bytes > limit:
        _warn_too_small(limit)
        return
    with _write_lock, FileLock(directory / LOCK_FILENAME):
        total_bytes = _read_total(directory)
        if total_bytes is None or total_bytes + entry_bytes > limit:
            total_bytes = _evict_entries(directory, limit, entry_bytes)
        # Updated first, so that a kill leaves the total too high, which the next scan corrects.
        (directory / TOTAL_FILENAME).write_bytes(b"%d\n" % (total_bytes + entry_bytes))
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(
            path,
            temporary_path=directory / TEMPORARY_FILENAME,
            permissions=OWNER_ONLY if is_private else None,
        ) as file:
            file.write(content)


def _read_total(directory: Path) -> int | None:
    with suppress(FileNotFoundError, ValueError):
        return int((directory / TOTAL_FILENAME).read_bytes())
    return None


def _evict_entries(directory: Path, limit: int, required_bytes: int) -> int:
    """Delete the least recently used entries, and return the size of the remaining ones."""
    entries = sorted(_scan_entries(directory))
    total_bytes = sum(size for _, size, _ in entries)
    for last_used, size, path in entries:
        if total_bytes <= limit * EVICTION_TARGET - required_bytes:
            break
        with suppress(OSError):  # Windows cannot delete a file that another process is reading
            path.unlink()
            total_bytes -= size
        if last_used >= _START_TIME:
            _warn_too_small(limit)
    return total_bytes


def _scan_entries(directory: Path) -> Iterator[tuple[float, int, Path]]:
    """Yield each entry's time of last use, size and path. Unrelated files are skipped."""
    for path in directory.glob("*/??/*.safetensors"):
        if ENTRY_FILENAME.fullmatch(path.name) and path.name.startswith(path.parent.name):
            with suppress(OSError):
                status = path.lstat()
                yield status.st_mtime, _round_to_blocks(status.st_size), path


def _round_to_blocks(byte_count: int) -> int:
    return math.ceil(byte_count / DISK_BLOCK_BYTES) * DISK_BLOCK_BYTES


@cache
def _warn_too_small(limit: int) -> None:
    log.warning(
        "This run exceeds the cache limit of %g GB, so some results are recomputed, which can "
        "make keypoint training many times slower. Raise FIELDMARK_CACHE_LIMIT.",
        limit / UNIT_BYTES["GB"],
    )
