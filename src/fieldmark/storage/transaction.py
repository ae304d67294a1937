"""Changes, creates and replaces a guide atomically, and deletes the files that this leaves behind.

A change writes new data files under `lock_guide`, and takes effect in `commit_manifest`. A build
writes a whole guide into the staging directory of `stage_guide`. A file that cannot be deleted,
such as one that Windows holds open, is left for the next cleanup.
"""

import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fieldmark.errors import GuideError
from fieldmark.media.sources import GUIDE_MANIFEST, is_empty_directory
from fieldmark.storage import guide_files
from fieldmark.storage.gallery import find_copy_template
from fieldmark.storage.guide_files import PHOTO_DIRECTORY, find_predecessor, read_manifest
from fieldmark.storage.judgments import JudgmentStore
from fieldmark.storage.manifest import Manifest
from fieldmark.utils.files import (
    PRIVATE_DIRECTORY_MODE,
    apply_permissions,
    create_if_missing,
    read_permissions,
)
from fieldmark.utils.progress import log

LOCK_WARNING_SECONDS = 2  # a longer wait for the lock is logged
STAGING_LOCK_PATTERN = re.compile(r"\.fieldmark-[0-9a-f]{12}\.lock")
STAGING_SUFFIX = ".draft"  # replaces the lock's suffix in the name of the staging directory
TEMPORARY_FILENAME_PATTERN = re.compile(r"\.(?P<target>.+)\.[0-9a-f]{8}\.part")
# Either of these files identifies a directory as a guide, even if its manifest is lost.
GUIDE_MARKER_GLOBS = tuple(
    name.replace(".", f"{guide_files.CHECKSUM_GLOB}.")
    for name in (guide_files.CLASSIFIER_FILE, guide_files.LOCALIZERS_FILE)
)


@contextmanager
def lock_guide(directory: Path) -> Iterator[Manifest]:
    """Yield the current manifest, which no other process changes until the block ends."""
    read_manifest(directory)  # so that no lock file is created in a directory that is no guide
    try:
        with _hold_write_lock(directory):
            yield read_manifest(directory)
    except OSError as error:
        raise GuideError(
            f"Cannot change the guide {directory}: {error.strerror or error}. "
            "Free disk space, or work on a copy."
        ) from error


def commit_manifest(directory: Path, before: Manifest, after: Manifest) -> None:
    """Replace `before` with `after`, inside `lock_guide`, whose exit deletes the unlisted files."""
    if read_manifest(directory).files != before.files:
        raise guide_files.GuideChangedError(directory)
    guide_files.write_manifest(directory, after)


@contextmanager
def stage_guide(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a hidden directory to write a guide in, which becomes `target` if the block succeeds.

    A replaced guide keeps its directory, its permissions and its judgments.
    """
    check_target(target, overwrite)
    destination = Path(os.path.realpath(target))
    initial_state = _read_state(destination)
    store = JudgmentStore(destination / guide_files.JUDGMENTS_FILE)
    store.read_names("region")  # a damaged database fails here, before the build starts
    try:
        with _create_staging_directory(destination) as staging:
            yield staging
            if not _try_rename(staging, destination):
                check_target(target, overwrite)  # it may have been created during the build
                _replace_guide(staging, destination, initial_state)
    except OSError as error:
        raise GuideError(
            f"Cannot write the guide {target}: {error.strerror or error}. "
            "Free disk space, or choose another path."
        ) from error
    if judgment_count := len(store):
        log.info("Kept %d judgments.", judgment_count)


def check_target(target: Path, overwrite: bool) -> None:
    """Raise `GuideError` unless `target` is absent, empty, or a guide and `overwrite` is set.

    So a mistyped path cannot destroy a directory of photos. Every build calls this first, so it
    also deletes the staging directories of killed builds.
    """
    _delete_abandoned_staging(Path(os.path.realpath(target)).parent)
    if not os.path.exists(target):
        return
    if is_empty_directory(target):
        if target.samefile(os.curdir):
            raise GuideError(
                f"The guide cannot replace the working directory, {target}. Name a new directory."
            )
    elif not (any(any(target.glob(glob)) for glob in GUIDE_MARKER_GLOBS) or _read_state(target)):
        raise GuideError(
            f"{target} exists and is not a guide, so it is never replaced. Choose another name."
        )
    elif not overwrite:
        raise GuideError(f"The guide {target} exists. Choose another name, or pass `overwrite`.")


@contextmanager
def _hold_write_lock(directory: Path) -> Iterator[None]:
    """Lock a guide, which may be damaged, and clean up however the block ends."""
    create_if_missing(directory / guide_files.LOCK_FILE, sources=[directory / GUIDE_MANIFEST])
    lock = FileLock(directory / guide_files.LOCK_FILE)
    try:
        acquired = lock.acquire(LOCK_WARNING_SECONDS)
    except Timeout:
        log.info("Waiting for another change to %s to end.", directory)
        acquired = lock.acquire()
    with acquired:
        try:
            yield
        finally:
            _collect_garbage(directory)
            _delete_abandoned_staging(directory.resolve().parent)


@contextmanager
def _create_staging_directory(destination: Path) -> Iterator[Path]:
    """Create a locked directory beside `destination`. It is private if it will replace a guide."""
    lock_path = destination.parent / f".fieldmark-{uuid.uuid4().hex[:12]}.lock"
    staging = lock_path.with_suffix(STAGING_SUFFIX)
    with FileLock(lock_path):
        try:
            permissions = read_permissions(destination)
            staging.mkdir(PRIVATE_DIRECTORY_MODE if permissions else 0o777, parents=True)
            if is_empty_directory(destination):
                apply_permissions(staging, permissions)
            (staging / PHOTO_DIRECTORY).mkdir()
            yield staging
        finally:
            _delete_staging(lock_path)


def _try_rename(staging: Path, destination: Path) -> bool:
    """Rename `staging`, or return False if `destination` has content, which no system replaces."""
    with suppress(OSError):
        destination.rmdir()  # Windows does not rename onto an empty directory either
    try:
        staging.rename(destination)
    except OSError:
        if os.path.exists(destination) and not is_empty_directory(destination):
            return False
        raise
    guide_files.sync_directory(destination.parent)
    return True


def _replace_guide(staging: Path, destination: Path, initial_state: dict[str, Any] | None) -> None:
    """Move the staged files into an existing guide, and then replace its manifest.

    The old data files stay until that commit. A photo's copy may serve both guides.
    """
    manifest = read_manifest(staging)
    for path in guide_files.find_irregular_entries(destination):
        path.unlink()
    with _hold_write_lock(destination):
        if _read_state(destination) not in (initial_state, _read_state(staging), None):
            raise GuideError(
                f"The guide {destination} was changed during this build, and was not replaced. "
                "To replace it anyway, build again; the cache makes that quicker."
            )
        (destination / PHOTO_DIRECTORY).mkdir(exist_ok=True)
        data_files = [guide_files.get_data_path(staging, *item) for item in manifest.files.items()]
        copies = list((staging / PHOTO_DIRECTORY).iterdir())
        _inherit_permissions(destination, data_files, copies)
        for path in (*data_files, *copies):
            path.replace(destination / path.relative_to(staging))
        guide_files.write_manifest(destination, manifest)


def _inherit_permissions(destination: Path, data_files: list[Path], copies: list[Path]) -> None:
    """Give staged files the permissions of their counterparts in the guide at `destination`."""
    for path in data_files:
        counterpart = find_predecessor(destination / path.name) or destination / GUIDE_MANIFEST
        apply_permissions(path, read_permissions(counterpart))
    template = find_copy_template(destination)
    for path in copies:
        counterpart = find_predecessor(destination / PHOTO_DIRECTORY / path.name) or template
        # The staged copy's own permissions carry the limit that the original photo sets.
        if (inherited := read_permissions(counterpart)) and (limit := read_permissions(path)):
            apply_permissions(path, inherited.restrict_to(limit))


def _read_state(directory: Path) -> dict[str, Any] | None:
    """Return the manifest fields that a rebuild would overwrite, or None without a valid manifest.

    Similarity is excluded, because the judgments can restore it.
    """
    with suppress(GuideError):
        exclude: dict[str, Any] = {"similarity": True, "files": {guide_files.SIMILARITY_FILE}}
        return read_manifest(directory).model_dump(exclude=exclude)
    return None


def _collect_garbage(directory: Path) -> None:
    """Delete unlisted files. The caller holds the write lock, so no temporary file is in use.

    A damaged guide is skipped, since an unlisted file may be needed to repair it.
    """
    with suppress(GuideError, OSError):
        manifest = read_manifest(directory)
        paths = [guide_files.get_data_path(directory, *item) for item in manifest.files.items()]
        if all(path.exists() for path in paths):
            _delete_unlisted(directory, guide_files.DATA_FILENAME_PATTERN, paths)
            copies = guide_files.read_copy_paths(directory, manifest)
            _delete_unlisted(directory / PHOTO_DIRECTORY, guide_files.COPY_FILENAME_PATTERN, copies)


def _delete_unlisted(directory: Path, pattern: re.Pattern[str], listed: Collection[Path]) -> None:
    """Delete the files that match `pattern` and are not `listed`, and leftover temporary files."""
    for path in list(directory.iterdir()):
        if match := TEMPORARY_FILENAME_PATTERN.fullmatch(path.name):
            is_garbage = match["target"] == GUIDE_MANIFEST or pattern.fullmatch(match["target"])
        else:
            is_garbage = path not in listed and pattern.fullmatch(path.name)
        if is_garbage:
            with suppress(OSError):
                path.unlink()


def _delete_abandoned_staging(parent: Path) -> None:
    """Delete the staging directories whose lock is free. A running build holds its lock."""
    for path in parent.glob(".fieldmark-*.lock"):
        if STAGING_LOCK_PATTERN.fullmatch(path.name):
            with suppress(OSError), FileLock(path, blocking=False):  # its `Timeout` is an OSError
                _delete_staging(path)


def _delete_staging(lock_path: Path) -> None:
    """Delete a staging directory and, last, the lock file by which cleanups find it."""
    with suppress(OSError):
        with suppress(FileNotFoundError):
            shutil.rmtree(lock_path.with_suffix(STAGING_SUFFIX))
        lock_path.unlink()
