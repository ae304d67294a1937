"""Resolution of the photo paths in an annotation file, which may come from another machine."""

import filecmp
import os
import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from pathlib import Path, PurePosixPath

from fieldmark.datasets.records import MissingPhoto
from fieldmark.errors import CollectionError
from fieldmark.media.image import PHOTO_SUFFIXES
from fieldmark.utils.progress import log

PHOTO_DIRECTORY_NAMES = ("images", "Images", "imgs", "img", "photos", "JPEGImages", "data")
MAX_TAIL_LENGTH = 16  # trailing path components that may be unchanged after a move
MAX_PREFIX_LENGTH = 32  # leading path components that may belong to another machine
MAX_CACHED_DIRECTORIES = 4096
MAX_LISTED_PHOTOS = 5  # in one message


def fold_name(name: str) -> str:
    """Return a key that ignores case and Unicode normal form."""
    return unicodedata.normalize("NFC", name).casefold()


class _DirectoryIndex:
    """Finds a name as written, or else the only one that differs in case or normal form."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[str]]] = {}
        self._find_subdirectory = lru_cache(MAX_CACHED_DIRECTORIES)(self._search_subdirectory)

    def find_directory(self, base: Path, parts: Sequence[str]) -> Path | None:
        """Return the directory at the path components `parts` from `base`, if it exists."""
        if parts and parts[0].endswith(("/", ":")):  # a root or a drive
            text = posixpath.join(*parts, "")
            is_local = os.path.isabs(text) and os.path.isdir(text)
            return Path(os.path.normpath(text)) if is_local else None
        directory = base
        for part in parts:
            if (child := self._find_subdirectory(directory, part)) is None:
                return None
            directory = child
        return directory

    def find_photo(self, directory: Path, name: str) -> Path | None:
        """Return the file `name` in `directory`. `name` may lack a photo's extension."""
        if os.path.isfile(path := directory / name):
            return path
        paths = self._find_equivalent_paths(directory, name)
        photos = [
            path for path in paths if path.suffix.lower() in PHOTO_SUFFIXES and os.path.isfile(path)
        ]
        return photos[0] if len(photos) == 1 else None

    def _search_subdirectory(self, directory: Path, name: str) -> Path | None:
        if os.path.isdir(child := Path(os.path.normpath(directory / name))):
            return child
        children = list(filter(os.path.isdir, self._find_equivalent_paths(directory, name)))
        return children[0] if len(children) == 1 else None

    def _find_equivalent_paths(self, directory: Path, name: str) -> list[Path]:
        """Return the entries whose folded name, or folded stem for photos, is that of `name`."""
        if directory not in self._listings:
            listing = self._listings[directory] = defaultdict[str, list[str]](list)
            with suppress(OSError):
                for entry in os.listdir(directory):
                    listing[fold_name(entry)].append(entry)
                    stem, dot, extension = entry.rpartition(".")
                    if f"{dot}{extension}".lower() in PHOTO_SUFFIXES:
                        listing[fold_name(stem)].append(entry)
        return [directory / entry for entry in self._listings[directory].get(fold_name(name), [])]


@dataclass(frozen=True)
class LocatedPhoto:
    """The file that a photo reference resolves to."""

    path: Path
    base_directory: Path  # the photo directory in which it was found
    missing: MissingPhoto | None = None  # if set, `path` cannot be opened


@dataclass(frozen=True)
class PhotoReference:
    """A photo's path as an annotation file gives it."""

    text: str
    subdirectories: tuple[str, ...] = ()  # that may contain the photo, such as that of its class

    @cached_property
    def parts(self) -> tuple[str, ...]:
        """The path's components."""
        return parse_portable_path(self.text).parts or ("",)

    @property
    def is_external(self) -> bool:
        """Whether the path starts outside the collection: at a root, drive, URL, `~` or `..`."""
        return self.parts[0] in ("/", "//", "~", "..") or self.parts[0].endswith(":")


type PhotoMatches = dict[PhotoReference, LocatedPhoto]


def parse_portable_path(text: str) -> PurePosixPath:
    """Parse a path with slashes or backslashes."""
    return PurePosixPath(text.replace("\\", "/"))


def join_normalized(directory: Path, path: str | PurePosixPath) -> Path:
    """Join two paths, and collapse `..` lexically."""
    return Path(os.path.normpath(directory / path))


def list_path_tails(path: PurePosixPath) -> list[PurePosixPath]:
    """Return `path` without its first one, two or more components, longest first."""
    parts = path.parts[1:][-MAX_TAIL_LENGTH:]
    return [PurePosixPath(*parts[start:]) for start in range(len(parts))]


def list_candidate_directories(file: Path, subdirectories: Sequence[str] = ()) -> list[Path]:
    """Return the conventional photo directories for an annotation file, most likely first."""
    ancestors = [file.parent, join_normalized(file.parent, "..")]
    bases = [ancestor / name for ancestor in ancestors for name in ("", *PHOTO_DIRECTORY_NAMES)]
    nested = [base / name for base in bases for name in subdirectories if name]
    # The parent directory may contain another collection, so the file's own directory comes first.
    return sorted([*nested, *bases], key=lambda path: not _is_below(path, file.parent))


class PhotoLocator:
    """Resolves the paths of one annotation file together, to avoid matches by file name alone.

    Paths that share a prefix resolve from one base directory. The shortest prefix whose removal
    finds any photo decides for all paths below it, and those that it does not find are missing.

    Args:
        directories: Candidate base directories, in order of preference.
        references: All paths of the file. A path that is not among them is resolved on its own.
        allow_renamed: Whether a relative path may lose the name of its last directory.
    """

    def __init__(
        self,
        directories: Iterable[Path],
        references: Iterable[PhotoReference] = (),
        *,
        allow_renamed: bool = True,
    ) -> None:
        self._bases = list(filter(os.path.isdir, dict.fromkeys(directories)))
        self._allow_renamed = allow_renamed
        self._index = _DirectoryIndex()
        self._references = dict.fromkeys(references)
        self.matches, remapped = self._resolve_all(list(self._references))
        self._logged_example = next(iter(remapped), None)

    def locate(self, text: str, location: str, subdirectories: Sequence[str] = ()) -> LocatedPhoto:
        """Return the photo at `text`, or one whose `missing` names `text` and `location`."""
        reference = PhotoReference(text, tuple(subdirectories))
        is_listed = reference in self._references
        matches = self.matches if is_listed else self._resolve_all([reference])[0]
        if reference not in matches:
            path = Path(f"{os.devnull}/{'/'.join(subdirectories[:1])}/{parse_portable_path(text)}")
            return LocatedPhoto(path, path.parent, MissingPhoto(text, location))
        if reference == self._logged_example:
            self._logged_example = None
            log.info("Matched paths by suffix, such as %r to %s.", text, matches[reference].path)
        return matches[reference]

    def _resolve_all(self, pending: list[PhotoReference]) -> tuple[PhotoMatches, PhotoMatches]:
        """Return all matches, and those of them that needed a prefix removed."""
        direct: PhotoMatches = {}
        remapped: PhotoMatches = {}
        for depth in range(MAX_PREFIX_LENGTH + 1):
            groups = defaultdict(list)
            for reference in pending:
                anchor = reference.parts[0] if reference.is_external else ""
                groups["" if anchor == ".." else anchor, reference.parts[:depth]].append(reference)
            pending = []
            for group in groups.values():
                if matches := self._choose_base(group, depth):
                    (remapped if depth else direct).update(matches)
                elif matches is not None:
                    pending += filter(partial(self._can_remove_prefix, depth=depth + 1), group)
        remapped = _drop_conflicts(direct, remapped, self._references)
        return direct | remapped, remapped

    def _can_remove_prefix(self, reference: PhotoReference, depth: int) -> bool:
        *directories, _ = reference.parts
        if depth > len(directories):
            return False
        if reference.is_external:
            return True
        if any(self._index.find_directory(base, directories) for base in self._bases):
            return False
        is_generic = fold_name(directories[-1]) in map(fold_name, PHOTO_DIRECTORY_NAMES)
        return depth < len(directories) or is_generic or self._allow_renamed

    def _choose_base(self, group: list[PhotoReference], depth: int) -> PhotoMatches | None:
        """Return the matches from the first base that has any, or None if that is ambiguous.

        A later base is preferred if it has more photos, and identical copies of the earlier ones.
        """
        best: PhotoMatches = {}
        alternatives = []
        variant_count = max(len(reference.subdirectories) for reference in group)
        for base in self._bases:
            for variant in range(variant_count + 1):
                matches = self._match_references(group, depth, base, variant)
                alternatives.append(matches)
                if not best or (len(matches) > len(best) and _has_same_files(matches, best)):
                    best = matches
                elif depth and len(matches) >= len(best) and not _has_same_files(matches, best):
                    return None
                if not depth and len(best) == len(group):
                    return best
        return best if depth else _add_equivalent_paths(best, alternatives)

    def _match_references(
        self, group: list[PhotoReference], depth: int, base: Path, variant: int
    ) -> PhotoMatches:
        """Search below `base`, in each reference's subdirectory number `variant` (0 for none)."""
        by_directory = defaultdict(list)
        for reference in group:
            subdirectory = ("", *reference.subdirectories)[variant : variant + 1]
            by_directory["".join(subdirectory), reference.parts[depth:-1]].append(reference)
        matches = {}
        for (prefix, parts), references in by_directory.items():
            parts = parse_portable_path(prefix).parts + parts
            if directory := self._index.find_directory(base, parts):
                base_directory = base if _is_below(directory, base) else directory
                for reference in references:
                    if photo := self._index.find_photo(directory, reference.parts[-1]):
                        matches[reference] = LocatedPhoto(photo, base_directory)
        return matches


def _add_equivalent_paths(matches: PhotoMatches, alternatives: list[PhotoMatches]) -> PhotoMatches:
    """Add other spellings of a matched directory, such as `b.jpg` beside `images/a.jpg`."""
    referenced = {reference.parts[:-1] for reference in matches}
    files = {photo.path for photo in matches.values()}
    directories = {path.parent for path in files}
    return matches | {
        reference: photo
        for alternative in reversed(alternatives)
        for reference, photo in alternative.items()
        if reference.parts[:-1] not in referenced
        and photo.path.parent in directories
        and photo.path not in files
    }


def _has_same_files(matches: PhotoMatches, others: PhotoMatches) -> bool:
    """Return whether `matches` gives every reference of `others` a file with the same bytes."""
    try:
        return others.keys() <= matches.keys() and all(
            os.path.samefile(photo.path, matches[reference].path)
            or filecmp.cmp(photo.path, matches[reference].path, shallow=False)
            for reference, photo in others.items()
        )
    except OSError:
        return False


def _drop_conflicts(
    direct: PhotoMatches, remapped: PhotoMatches, listed: Iterable[PhotoReference]
) -> PhotoMatches:
    """Drop the `remapped` matches in a directory that several referenced directories map to.

    Such a directory is shared only where the evidence agrees: it has the referenced directory's
    name, or it is a flattened copy that contains every photo, and no two paths match one file.
    """
    if not remapped:
        return {}
    unmatched = set(listed) - direct.keys() - remapped.keys()
    incomplete = {reference.parts[:-1] for reference in unmatched}
    referenced: dict[Path, set[tuple[str, ...]]] = defaultdict(set)
    for reference, photo in (direct | remapped).items():
        referenced[photo.path.parent].add(reference.parts[:-1])
    pairs = {(reference.parts, photo.path) for reference, photo in remapped.items()}
    match_counts = Counter(path for _, path in pairs)
    conflicting = {path.parent for path, count in match_counts.items() if count > 1}
    not_flattened = {photo.path.parent for photo in direct.values()}
    not_flattened |= {path for path, sources in referenced.items() if sources & incomplete}

    def is_unambiguous(reference: PhotoReference, directory: Path) -> bool:
        if len(referenced[directory]) == 1:
            return True
        name = Path(os.path.abspath(directory)).name
        has_same_name = fold_name(reference.parts[-2]) == fold_name(name)
        is_supported = has_same_name or directory not in not_flattened
        return reference.is_external and is_supported and directory not in conflicting

    return {
        reference: photo
        for reference, photo in remapped.items()
        if is_unambiguous(reference, photo.path.parent)
    }


def _is_below(path: Path, directory: Path) -> bool:
    return Path(os.path.abspath(path)).is_relative_to(os.path.abspath(directory))


def report_missing_photos(
    missing: Sequence[MissingPhoto], *, found_count: int, skip_missing: bool
) -> None:
    """Raise one error for all of `missing`, or log a warning if `skip_missing` allows it.

    Args:
        missing: One item for each missing photo.
        found_count: The number of photos that exist. With none, skipping is not possible.
        skip_missing: Whether to continue without the missing photos.
    """
    if not missing:
        return
    total_count, listing = len(missing) + found_count, _format_missing_photos(missing)
    if skip_missing and found_count:
        log.warning("Skipped %d of %d photos. %s.", len(missing), total_count, listing)
        return
    alternative = ", or pass `skip_missing` to continue without them" if found_count else ""
    raise CollectionError(
        f"{listing}. Missing photos: {len(missing)} of {total_count}. "
        f"Restore the files or correct their paths{alternative}."
    )


def _format_missing_photos(missing: Sequence[MissingPhoto]) -> str:
    """Describe the first photos. A file that lists several in a row is named once."""
    text = f"{missing[0].location}: cannot find the photo {missing[0].path[:200]!r}"
    for previous, photo in pairwise(missing[:MAX_LISTED_PHOTOS]):
        file_prefix = previous.location.rpartition(", ")[0] + ", "
        text += f", nor {photo.path[:200]!r} ({photo.location.removeprefix(file_prefix)})"
    omitted_count = len(missing) - MAX_LISTED_PHOTOS
    return f"{text}, nor {omitted_count} more" if omitted_count > 0 else text
