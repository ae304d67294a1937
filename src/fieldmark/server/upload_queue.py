"""The owner's corrected photos, queued in a temporary directory so that one fit adds them all."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

from filelock import FileLock

from fieldmark.errors import FieldmarkError
from fieldmark.guide.guide import Guide
from fieldmark.guide.revision import Addition
from fieldmark.media.image import compute_photo_id
from fieldmark.results import PixelBox
from fieldmark.server.errors import ConflictError, GoneError
from fieldmark.server.sessions import get_guide_id, get_guide_name
from fieldmark.storage.guide_files import write_guide_file
from fieldmark.utils.cache import compute_digest
from fieldmark.utils.names import normalize_path_name
from fieldmark.utils.progress import log

MAX_PENDING_PHOTOS = 500
MAX_PENDING_BYTES = 2 << 30
DIRECTORY_PREFIX = "fieldmark-waiting-"
LOCK_FILE = "in-use"


class LockedTempDirectory:
    """A temporary directory whose lock shows other servers that its process is alive."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=DIRECTORY_PREFIX))
        self._lock = FileLock(self.path / LOCK_FILE, thread_local=False)
        self._lock.acquire()

    def close(self) -> None:
        """Delete the directory."""
        self._lock.release()
        shutil.rmtree(self.path, ignore_errors=True)


def remove_orphaned_directories() -> None:
    """Delete the temporary directories of servers that were killed."""
    for directory in Path(tempfile.gettempdir()).glob(f"{DIRECTORY_PREFIX}*"):
        with suppress(OSError):  # the lock is held, or the directory is another user's
            if not directory.is_symlink() and (directory / LOCK_FILE).is_file():
                with FileLock(directory / LOCK_FILE, blocking=False):
                    pass
                shutil.rmtree(directory)


@dataclass(frozen=True)
class TargetClass:
    """The class of a pending photo, which may be renamed or merged before the photo is added."""

    label: str
    class_id: str | None  # None for a new class
    photo_ids: frozenset[str]  # of its training photos, which a merge moves to the other class

    @classmethod
    def from_label(cls, guide: Guide, label: str) -> TargetClass:
        """Refer to the class of `guide` that is named `label`, or else to a new class."""
        class_id = next((entry.id for entry in guide.manifest.classes if entry.name == label), None)
        photos = guide.album.photos
        photo_ids = frozenset(photo.id for photo in photos if photo.class_id == class_id)
        return cls(label, class_id, photo_ids)

    def resolve_label(self, guide: Guide) -> str:
        """Return the current name of the class, or `label` if the class is new or was removed."""
        classes = {entry.id: entry for entry in guide.manifest.classes}
        if self.class_id in classes:
            return classes[self.class_id].name
        # Several classes can have had one name, so the former name alone does not identify a merge.
        photos = guide.album.photos
        counts = Counter(photo.class_id for photo in photos if photo.id in self.photo_ids)
        candidates = (classes[class_id] for class_id, _ in counts.most_common())
        former_name = normalize_path_name(self.label)
        merged_names = (entry.name for entry in candidates if former_name in entry.former_names)
        return next(merged_names, self.label)


@dataclass(frozen=True)
class PendingPhoto:
    """One subject of an uploaded photo, with the class that the owner has assigned to it."""

    id: str
    path: Path  # a temporary file
    file_name: str
    box: PixelBox | None
    thumbnail: str  # a data URL
    target: TargetClass

    def to_addition(self, guide: Guide) -> Addition:
        """Return the addition to `guide`, under the current name of the class."""
        label = self.target.resolve_label(guide)
        return Addition(path=self.path, label=label, name=f"{label}/{self.file_name}", box=self.box)


class UploadQueue:
    """One guide's pending photos. Subjects of one photo share a file, by which it groups them."""

    def __init__(self, guide_directory: Path) -> None:
        self.guide_directory = guide_directory
        self._added_ids: set[str] = set()
        self._directory: LockedTempDirectory | None = None
        self._pending: dict[str, PendingPhoto] = {}
        self._file_sizes: dict[Path, int] = {}
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._pending)

    def list_photos(self) -> list[PendingPhoto]:
        """Return the pending photos in the order of their upload."""
        with self._lock:
            return list(self._pending.values())

    def add_photo(
        self, content: bytes, name: str, box: PixelBox | None, thumbnail: str, target: TargetClass
    ) -> PendingPhoto:
        """Queue the file `content`, replacing any earlier correction of the same subject."""
        photo_id = compute_photo_id(content)
        key = compute_digest(photo_id, box)
        with self._lock:
            if key not in self._pending and len(self._pending) >= MAX_PENDING_PHOTOS:
                raise _create_full_error(f"{MAX_PENDING_PHOTOS} photos")
            path = self._store_file(photo_id, content)
            self._pending[key] = PendingPhoto(key, path, name, box, thumbnail, target)
            return self._pending[key]

    def discard_photos(self, ids: Collection[str]) -> int:
        """Discard the pending photos in `ids` and return their count. None may have been added."""
        discarded = [photo for photo in self.list_photos() if photo.id in ids]
        if self._added_ids.intersection(ids) - {photo.id for photo in discarded}:
            raise GoneError(
                "That photo has already been added to the guide. "
                "Use `fieldmark relabel` or `fieldmark remove` to change that."
            )
        self._remove_photos(discarded)
        return len(discarded)

    def mark_added(self, photos: Collection[PendingPhoto]) -> None:
        """Remove photos that a job has added to the guide."""
        self._added_ids.update(photo.id for photo in photos)
        self._remove_photos(photos)

    def close(self) -> None:
        """Delete all pending photos."""
        with self._lock:
            if self._directory:
                self._directory.close()
            self._directory, self._pending, self._file_sizes = None, {}, {}

    def _remove_photos(self, photos: Iterable[PendingPhoto]) -> None:
        """Remove `photos`, except those that a later correction has replaced."""
        with self._lock:
            for photo in photos:
                if self._pending.get(photo.id) is photo:
                    del self._pending[photo.id]
            for path in self._file_sizes.keys() - {photo.path for photo in self._pending.values()}:
                path.unlink(missing_ok=True)
                del self._file_sizes[path]

    def _store_file(self, photo_id: str, content: bytes) -> Path:
        try:
            self._directory = self._directory or LockedTempDirectory()
            path = self._directory.path / photo_id
            if path not in self._file_sizes:
                if sum(self._file_sizes.values()) + len(content) > MAX_PENDING_BYTES:
                    raise _create_full_error(f"{MAX_PENDING_BYTES >> 30} GB")
                write_guide_file(path, content)
                self._file_sizes[path] = len(content)
        except OSError as error:
            raise FieldmarkError(
                f"Cannot store the photo: {error.strerror}. Free space in the temporary directory."
            ) from error
        return path


class UploadQueues:
    """One queue for each guide. Its photos stay pending while another guide is open."""

    def __init__(self) -> None:
        remove_orphaned_directories()
        self._queues: dict[str, UploadQueue] = {}

    def get_queue(self, guide: Guide) -> UploadQueue:
        """Return the queue of `guide`."""
        return self._queues.setdefault(get_guide_id(guide.directory), UploadQueue(guide.directory))

    def list_other_queues(self, guide: Guide) -> list[UploadQueue]:
        """Return the non-empty queues of all guides except `guide`."""
        own_queue = self.get_queue(guide)
        return [queue for queue in list(self._queues.values()) if queue and queue is not own_queue]

    def close(self) -> None:
        """Delete all pending photos, with a warning for each guide that had any."""
        for queue in self._queues.values():
            if queue:
                name = get_guide_name(queue.guide_directory)
                log.warning("Pending photos that were not added to %s: %d.", name, len(queue))
            queue.close()


def _create_full_error(limit: str) -> ConflictError:
    return ConflictError(f"No more than {limit} can wait. Add those to the guide first.")
