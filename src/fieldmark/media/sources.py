"""Finds the photo files in a list of files and directories."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fieldmark.errors import OutputError, PhotoError
from fieldmark.media.image import PHOTO_SUFFIXES
from fieldmark.utils.files import AnyPath
from fieldmark.utils.progress import log

GUIDE_MANIFEST = "guide.json"
DUPLICATE_LINK = "duplicate directory link"
# Created beside photos by operating systems and network drives.
SYSTEM_FILENAMES = frozenset(
    {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
    | {"lost+found", "system volume information", "$recycle.bin"}
)


def is_hidden_or_system_file(name: str) -> bool:
    """Return whether a file or directory of this name is ignored silently."""
    return name.startswith(".") or name.casefold() in SYSTEM_FILENAMES


def format_path(path: AnyPath) -> str:
    """Return `path` as encodable text, with any bytes that are not valid UTF-8 escaped."""
    return os.fsencode(path).decode(errors="backslashreplace")


def is_empty_directory(path: Path) -> bool:
    """Return whether `path` is a directory without entries."""
    return path.is_dir() and not any(path.iterdir())


class PhotoFinder:
    """Walks directories in name order, and counts the files that it skips.

    It enters no guide, and no directory twice in one walk. It also skips `excluded_directories`
    and their subdirectories, except that a walk may start below one.

    Attributes:
        unreadable_directories: Those that could not be listed.
        skipped_directories: Those of `excluded_directories` that a walk reached.
    """

    def __init__(self, *excluded_directories: Path) -> None:
        self._excluded = {path.resolve(): path for path in excluded_directories}
        self._skipped_counts: Counter[str] = Counter()
        self.unreadable_directories: list[Path] = []
        self.skipped_directories: set[Path] = set()

    def walk(self, directory: Path) -> Iterator[Path]:
        """Yield the photo files and the unreadable directories under `directory`, depth first."""
        root = directory.resolve()
        visited: set[Path] = set()
        # Directories can be nested beyond the recursion limit. Only they have a real path here.
        stack: list[tuple[Path, Path | None]] = [(directory, root)]
        while stack:
            path, real_path = stack.pop()
            if real_path is None:
                yield path
            elif excluded := self._find_excluded(real_path, root):
                self.skipped_directories |= excluded
            elif real_path in visited:
                self._skipped_counts[DUPLICATE_LINK] += 1
            elif not os.path.isfile(path / GUIDE_MANIFEST):
                visited.add(real_path)
                try:
                    stack += reversed(list(self._scan_directory(path, real_path, root)))
                except OSError:
                    self.unreadable_directories.append(path)
                    yield path  # reading it as a photo reports the cause

    def log_skipped(self) -> None:
        """Log the number of skipped files for each suffix or other reason."""
        if counts := self._skipped_counts.most_common():
            summary = ", ".join(f"{count} {reason}" for reason, count in counts)
            log.info("Skipped files that are not photos: %s.", summary)

    def _find_excluded(self, real_path: Path, root: Path) -> set[Path]:
        return {
            path
            for excluded, path in self._excluded.items()
            if real_path == excluded
            or (real_path.is_relative_to(excluded) and not root.is_relative_to(excluded))
        }

    def _scan_directory(
        self, directory: Path, real_path: Path, root: Path
    ) -> Iterator[tuple[Path, Path | None]]:
        """Yield each photo with None, and each subdirectory with its real path."""
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            if is_hidden_or_system_file(entry.name):
                continue
            path = directory / entry.name
            is_link = entry.is_symlink() or entry.is_junction()
            if is_link and os.path.isdir(path):
                target = path.resolve()
                # A directory's own name may be a label, so it takes precedence over a link's.
                if real_path.is_relative_to(target) or _is_reachable_without_links(target, root):
                    self._skipped_counts[DUPLICATE_LINK] += 1
                else:
                    yield path, target
            elif not is_link and entry.is_dir():
                yield path, real_path / entry.name
            elif path.suffix.lower() in PHOTO_SUFFIXES:
                yield path, None
            elif is_link and not os.path.exists(path):
                self._skipped_counts["broken link"] += 1
            else:
                self._skipped_counts[format_path(path.suffix.lower()) or "without extension"] += 1


class PhotoFile(NamedTuple):
    """A photo's path, and that path relative to the input directory."""

    path: Path
    relative_path: Path


class PhotoBatch:
    """The photos in `paths`. Each iteration walks them again, so memory use is constant.

    `output_directories` are not searched.
    """

    def __init__(self, paths: Sequence[Path], output_directories: Sequence[Path] = ()) -> None:
        self._paths, self._outputs = paths, output_directories
        if not paths:
            raise PhotoError("No photo or directory was given. Give at least one.")
        if not any(map(os.path.exists, paths)):
            raise PhotoError(f"There is no photo or directory at {paths[0]}. Check the path.")
        for output in self._outputs:
            if output.resolve() in map(Path.resolve, paths):
                raise OutputError(f"{output} contains the photos. Choose another output directory.")
            if os.path.lexists(output) and not os.path.isdir(output):
                raise OutputError(f"{output} is not a directory. Choose another output directory.")
        finder = PhotoFinder(*self._outputs)
        lengths = Counter(len(str(file.path)) for file in self._walk_paths(finder))
        self.photo_count, self.max_path_length = lengths.total(), max(lengths, default=0)
        if not self.photo_count:
            raise PhotoError(
                f"There are no photos in {paths[0]}. Give photos, or a directory that has some."
            )
        finder.log_skipped()
        for output in sorted(finder.skipped_directories):
            log.warning("Skipped the directory %s, because this run writes there.", output)

    def __iter__(self) -> Iterator[PhotoFile]:
        return self._walk_paths(PhotoFinder(*self._outputs))

    def iter_names(self) -> Iterator[str]:
        """Yield the paths, formatted as in `Result.photo`."""
        return (format_path(file.path) for file in self)

    def _walk_paths(self, finder: PhotoFinder) -> Iterator[PhotoFile]:
        for path in self._paths:
            if os.path.isdir(path):
                yield from (PhotoFile(file, file.relative_to(path)) for file in finder.walk(path))
            else:
                yield PhotoFile(path, Path(path.name))


def _is_reachable_without_links(directory: Path, root: Path) -> bool:
    return directory.is_relative_to(root) and not any(
        map(is_hidden_or_system_file, directory.relative_to(root).parts)
    )
