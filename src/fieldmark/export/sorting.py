"""Copies photos into one directory per class, with names that Linux, macOS and Windows accept."""

import filecmp
import hashlib
import ntpath
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain, count
from pathlib import Path
from unicodedata import normalize

from fieldmark.results import NO_SUBJECT, OFF_LIST, UNKNOWN, Result, Subject
from fieldmark.utils.cache import compute_digest
from fieldmark.utils.files import create_file
from fieldmark.utils.output import (
    TemporaryFiles,
    iter_numbered_paths,
    move_if_absent,
    translate_write_errors,
)

MAX_NAME_BYTES = 120  # in UTF-8. File names may have 255, and paths on Windows 260 characters.
# Characters that Windows forbids, invisible ones, and bidirectional controls.
_UNSAFE_CHARACTER = re.compile(
    r'[<>:"/\\|?*\x00-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2060-\u206f\ud800-\udfff\ufeff]'
)


class PhotoSorter:
    """Copies photos into the class directories of `output_directory`, and replaces no file."""

    def __init__(
        self, output_directory: Path, labels: Iterable[str], temporary_files: TemporaryFiles
    ) -> None:
        self._output_directory, self._temporary_files = output_directory, temporary_files
        self._class_directories = name_class_directories(labels)

    def copy_photo(self, photo: Path, result: Result, sidecars: Sequence[Path] = ()) -> None:
        """Copy `photo` and `sidecars` into each subject's directory, unless they are there."""
        relative_paths = dict.fromkeys(map(self._get_path_parts, result.subjects))
        for parts in relative_paths or [(f"_{NO_SUBJECT}",)]:
            directory = reduce(_choose_subdirectory, parts, self._output_directory)
            with (
                translate_write_errors(directory),
                self._temporary_files.reserve_path(directory) as temporary_path,
            ):
                destinations = _iter_destinations(photo, directory)
                copy = next(path for path in destinations if _try_copy(photo, path, temporary_path))
                for sidecar in sidecars:
                    stem = copy.name if sidecar.stem == photo.name else copy.stem
                    if not os.path.lexists(destination := directory / f"{stem}.xmp"):
                        _copy_file(sidecar, destination, temporary_path, photo)

    def _get_path_parts(self, subject: Subject) -> tuple[str, ...]:
        if not subject.known:
            return (f"_{UNKNOWN}",)
        name = self._class_directories[subject.candidates[0].label]
        return (f"_{OFF_LIST}", name) if subject.off_list else (name,)


def name_class_directories(labels: Iterable[str]) -> dict[str, str]:
    """Return a unique name per label. None starts with `_`, and `~` only precedes a suffix."""
    names = {
        label: sanitize_name(sanitize_name(label).replace("~", "_").lstrip("_. "))
        for label in labels
    }
    counts = Counter(map(_fold_name, names.values()))
    return {
        label: name if counts[_fold_name(name)] == 1 else f"{name}~{compute_digest(label)[:8]}"
        for label, name in names.items()
    }


def sanitize_name(text: str) -> str:
    """Return `text` as one path component that is neither hidden nor a Windows device name."""
    name = _UNSAFE_CHARACTER.sub("_", normalize("NFC", text))
    name = name.encode()[:MAX_NAME_BYTES].decode(errors="ignore").strip(". ") or "unnamed"
    return f"the {name}" if ntpath.isreserved(name) else name


def _fold_name(name: str) -> str:
    """Windows compares names in upper case, and macOS case-folded and decomposed."""
    return normalize("NFD", normalize("NFD", name).upper().casefold())


def _choose_subdirectory(parent: Path, name: str) -> Path:
    """Add a suffix if `name` is a file, or a link, which could leave the output directory."""
    paths = chain([parent / name], (parent / f"{name}~{number}" for number in count(2)))
    return next(
        path
        for path in paths
        if not os.path.lexists(path)
        or (path.is_dir() and not path.is_symlink() and not path.is_junction())
    )


def _iter_destinations(photo: Path, directory: Path) -> Iterator[Path]:
    """A checksum suffix, unlike a counter, finds an earlier copy in one step among equal names."""
    stem, suffix = sanitize_name(photo.stem), photo.suffix and f".{sanitize_name(photo.suffix)}"
    yield directory / f"{stem}{suffix}"
    with photo.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()[:8]
    yield from iter_numbered_paths(directory / f"{stem}-{checksum}{suffix}")


def _try_copy(photo: Path, destination: Path, temporary_path: Path) -> bool:
    """Return whether `destination` is now a copy. Another photo's sidecar reserves its name."""
    if os.path.lexists(destination):
        is_regular_file = destination.is_file() and not destination.is_symlink()
        return is_regular_file and filecmp.cmp(photo, destination, shallow=False)
    stems = destination.stem, destination.name
    has_sidecar = any(os.path.lexists(destination.with_name(f"{stem}.xmp")) for stem in stems)
    return not has_sidecar and _copy_file(photo, destination, temporary_path, photo)


def _copy_file(source: Path, destination: Path, temporary_path: Path, photo: Path) -> bool:
    """Copy `photo` or its sidecar, no more readable than either. False if `destination` exists.

    The source's flags and read-only mode are not copied: they could make the copy undeletable.
    """
    status = source.stat()
    temporary_path.unlink(missing_ok=True)  # remains if an earlier destination existed
    with source.open("rb") as file, create_file(temporary_path, sources=[source, photo]) as copy:
        shutil.copyfileobj(file, copy)
    os.utime(temporary_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return move_if_absent(temporary_path, destination)
