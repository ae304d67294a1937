"""The record of removed photos, which keeps a later build or addition from restoring them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from fieldmark.errors import GuideError
from fieldmark.results import PixelBox, Record
from fieldmark.storage import guide_files
from fieldmark.storage.guide_files import MAX_BYTES_BY_SUFFIX, REMOVALS_FILE, read_regular_file
from fieldmark.storage.manifest import GuidePhoto, Id, Manifest, derive_id
from fieldmark.utils.boxes import Box, compute_iou
from fieldmark.utils.names import normalize_path_name

SAME_SUBJECT_IOU = 0.3  # above it, two boxes in one photo enclose the same subject


class Removal(Record):
    """A removed photo or subject. It holds hashes only, and neither pixels nor a file name."""

    photo_id: Id
    name_hash: Id  # identifies the photo after a metadata edit has changed `photo_id`
    box: PixelBox | None = None  # set while another subject of the photo remains in the guide


_LIST_ADAPTER = TypeAdapter(list[Removal])


class RemovalIndex:
    """Looks up removals by photo content, or by photo name and size."""

    def __init__(self, removals: Iterable[Removal]) -> None:
        self._by_hash: dict[str, list[Removal]] = defaultdict(list)
        for removal in removals:
            self._by_hash[removal.photo_id].append(removal)
            self._by_hash[removal.name_hash].append(removal)

    def find_matches(
        self, photo_id: str, name: str, size: tuple[int, int], box: Box | None
    ) -> set[Removal]:
        """Return the removals that cover the subject at `box`, which is None if unannotated."""
        return {
            removal
            for key in (photo_id, _hash_name(name, size))
            for removal in self._by_hash.get(key, ())
            if removal.box is None
            or (box is not None and compute_iou(box, np.array(removal.box)) > SAME_SUBJECT_IOU)
        }


def create_removals(
    removed: Iterable[GuidePhoto], remaining: Collection[GuidePhoto]
) -> list[Removal]:
    """Return a record for each removed subject, given the subjects that stay in the guide."""
    remaining_photo_ids = {subject.copy_id for subject in remaining}
    return [
        Removal(
            photo_id=subject.copy_id,
            name_hash=_hash_name(subject.name, (subject.width, subject.height)),
            box=subject.box if subject.copy_id in remaining_photo_ids else None,
        )
        for subject in removed
    ]


def serialize_removals(removals: Sequence[Removal]) -> dict[str, bytes]:
    """Return the data file for `write_data_files`, or no file if `removals` is empty."""
    unique = list(dict.fromkeys(removals))
    return {REMOVALS_FILE: _LIST_ADAPTER.dump_json(unique)} if unique else {}


def read_removals(directory: Path, manifest: Manifest) -> list[Removal]:
    """Return the removals that `manifest` lists, or raise `GuideError` if they are damaged."""
    if REMOVALS_FILE not in manifest.files:
        return []
    content = guide_files.read_verified_file(directory, manifest, REMOVALS_FILE)
    try:
        return _LIST_ADAPTER.validate_json(content)
    except ValidationError as error:
        raise guide_files.create_damage_error(directory, f"{REMOVALS_FILE} is not valid") from error


def recover_removals(directory: Path) -> list[Removal]:
    """Return the removals of the guide that a build replaces, even if its manifest is damaged."""
    try:
        manifest = guide_files.read_manifest(directory)
    except GuideError:
        manifest = None
    try:
        if manifest:
            return read_removals(directory, manifest)
        paths = directory.glob(guide_files.get_data_path(directory, REMOVALS_FILE, "*").name)
        contents = (read_regular_file(path, MAX_BYTES_BY_SUFFIX[".json"]) for path in paths)
        return [removal for content in contents for removal in _LIST_ADAPTER.validate_json(content)]
    except (GuideError, OSError, ValueError) as error:
        raise GuideError(
            f"The list of photos removed from {directory} is damaged. Restore the guide from a "
            "backup, or pass `restore_removed` to build from every photo of the collection."
        ) from error


def _hash_name(name: str, size: tuple[int, int]) -> str:
    """Hash `name` and `size`, without the `#` suffix of a further subject or a duplicate name."""
    directory, _, filename = normalize_path_name(name).rpartition("/")
    stem, dot, extension = filename.rpartition(".")
    return derive_id(f"{directory}/{stem}{dot}{extension.partition('#')[0]} {size[0]}x{size[1]}")
