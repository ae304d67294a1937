"""Interview sessions, and the id that binds server state to one guide."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock

from cachetools import TTLCache

from fieldmark.errors import FieldmarkError
from fieldmark.guide.guide import Guide
from fieldmark.interview.session import Interview
from fieldmark.media.sources import format_path
from fieldmark.server.errors import ConflictError, GoneError, NotFoundError
from fieldmark.storage.guide_files import PHOTO_LIST_FILE
from fieldmark.utils.cache import compute_digest

MAX_SESSIONS = 200  # the least recently used is evicted
SESSION_TTL_SECONDS = 3600  # since its last use

type GuideFingerprint = tuple[str | None, ...]  # the photo list's checksum, then the labels


def get_guide_id(directory: Path) -> str:
    """Return an id that is the same for every path to `directory`, and survives edits."""
    return compute_digest(os.fsencode(os.path.realpath(directory)))


def get_guide_name(directory: Path) -> str:
    """Return the display name of the guide in `directory`. Two guides may share it."""
    return format_path(directory.name).removesuffix(".guide")


@dataclass
class Session:
    """One client's interview."""

    interview: Interview
    guide_id: str
    guide_fingerprint: GuideFingerprint
    subject_index: int | None  # None without a photo
    id: str = field(default_factory=lambda: secrets.token_urlsafe(16))
    revision: int = 0  # incremented by each change
    lock: Lock = field(default_factory=Lock)

    def sync_with_guide(self, guide: Guide) -> None:
        """Resume on `guide` if its photos or classes have changed. The question may then change."""
        if get_guide_id(guide.directory) != self.guide_id:
            raise GoneError("That interview belongs to another guide. Start a new one.")
        if (fingerprint := _get_fingerprint(guide)) == self.guide_fingerprint:
            return
        try:
            self.interview = guide.resume(self.interview.save())
        except FieldmarkError as error:
            raise GoneError(
                "The guide has changed since that interview began. Start a new one."
            ) from error
        self.guide_fingerprint = fingerprint
        self.revision += 1


class SessionStore:
    """A bounded set of sessions, which expire when idle."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._sessions: TTLCache[str, Session] = TTLCache(MAX_SESSIONS, SESSION_TTL_SECONDS, clock)
        self._lock = Lock()

    def add(self, guide: Guide, interview: Interview, subject_index: int | None = None) -> str:
        """Create a session for `interview`, and return its id."""
        guide_id = get_guide_id(guide.directory)
        session = Session(interview, guide_id, _get_fingerprint(guide), subject_index)
        with self._lock:
            self._sessions[session.id] = session
        return session.id

    @contextmanager
    def acquire(self, guide: Guide, session_id: str) -> Iterator[Session]:
        """Lock a session, and synchronize it with `guide`."""
        with self._lock:
            if (session := self._sessions.get(session_id)) is None:
                raise NotFoundError("That interview has expired. Start a new one.")
            self._sessions[session_id] = session  # resets its TTL
        with session.lock:
            session.sync_with_guide(guide)
            yield session

    @contextmanager
    def acquire_for_update(self, guide: Guide, session_id: str, revision: int) -> Iterator[Session]:
        """Lock a session for one change. A stale `revision`, as from a double tap, is rejected."""
        with self.acquire(guide, session_id) as session:
            if revision != session.revision:
                raise ConflictError("That interview has moved on. Read it again.")
            yield session
            session.revision += 1


def _get_fingerprint(guide: Guide) -> GuideFingerprint:
    return guide.manifest.files.get(PHOTO_LIST_FILE), *guide.info.classes
