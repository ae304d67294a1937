"""One directory per class, optionally below `train`, `val` and `test` directories."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from fieldmark.datasets.locator import PHOTO_DIRECTORY_NAMES
from fieldmark.datasets.records import SPLIT_ALIASES, Collection, Entry
from fieldmark.errors import CollectionError
from fieldmark.media.sources import PhotoFinder, format_path
from fieldmark.utils.progress import log

# Directory names that belong to the layout of an annotation format, and are not labels.
_LAYOUT_DIRECTORY = re.compile(
    rf"({'|'.join([*SPLIT_ALIASES, *PHOTO_DIRECTORY_NAMES])}|default)\d*", re.IGNORECASE
)
# Where sorting by label puts the photos without a label. `~N` resolves a name collision.
_UNLABELLED_DIRECTORY = re.compile(r"_(unknown|no subject|off list)(~\d+)?", re.IGNORECASE)


def has_class_directory(root: Path) -> bool:
    """Return whether a possible class directory, in `root` or in a split, contains a photo."""
    for directory in root.glob("[!.]*/"):
        is_split = directory.name.lower() in SPLIT_ALIASES
        for path in directory.glob("[!.]*/") if is_split else [directory]:
            if not _LAYOUT_DIRECTORY.fullmatch(path.name) and next(PhotoFinder().walk(path), None):
                return True
    return False


def read_class_directories(root: Path) -> Collection:
    """Read the photos below `root`, each labelled with the name of its class directory."""
    finder = PhotoFinder()
    photos = [path.relative_to(root) for path in finder.walk(root)]
    if finder.unreadable_directories:
        raise CollectionError(
            f"Cannot read the directory {format_path(finder.unreadable_directories[0])}. "
            "Grant read permission, shorten its path, or move it out of the collection."
        )
    photos = _drop_unlabelled(photos)
    has_split = _has_split(photos)
    entries, skipped = [], []
    for photo in photos:
        split = SPLIT_ALIASES.get(photo.parts[0].lower()) if has_split else None
        directories = photo.parts[1:-1] if has_split else photo.parts[:-1]
        if directories and (split or not has_split):
            name = format_path(photo.as_posix())
            entries.append(Entry(root / photo, name, format_path(directories[0]), split))
        else:
            skipped.append(photo)
    if not entries:
        cause = (
            f"its {len(photos)} photos are in no class directory" if photos else "it has no photos"
        )
        raise CollectionError(
            f"{root} is not a collection: {cause}. "
            "Put the photos of each class in their own directory, or give the annotation file."
        )
    finder.log_skipped()
    if skipped:
        message = "Skipped %d photos that are in no class directory, such as %s."
        log.warning(message, len(skipped), skipped[0])
    return Collection(root, entries)


def _drop_unlabelled(photos: list[Path]) -> list[Path]:
    """Return the photos outside the directories that sorting creates for uncertain results."""
    labelled, skipped_counts = [], Counter[str]()
    for photo in photos:
        if directory := next(filter(_UNLABELLED_DIRECTORY.fullmatch, photo.parts[:-1]), None):
            skipped_counts[directory] += 1
        else:
            labelled.append(photo)
    for directory, count in skipped_counts.items():
        log.warning(
            "Skipped %d photos in %r, where sorting puts photos without a confident label. "
            "Move each into the directory of its class to use it.",
            count,
            directory,
        )
    return labelled


def _has_split(photos: list[Path]) -> bool:
    """A `train` directory of photos among other names is a class, as in a vehicle collection."""
    children: dict[str, set[str | None]] = defaultdict(set)  # subdirectories, and None for a photo
    for top, *rest in (photo.parts for photo in photos if len(photo.parts) > 1):
        children[top.lower()].add(rest[0] if len(rest) > 1 else None)
    splits = [children[name] for name in children.keys() & SPLIT_ALIASES.keys()]
    if any(len(names) > 1 and None not in names for names in splits):
        return True
    return any(names != {None} for names in splits) and (len(splits) > 1 or len(children) == 1)
