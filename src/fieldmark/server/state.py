"""The state that the server holds between requests."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from threading import Condition, Lock
from typing import Annotated

import anyio
from cachetools import LRUCache, cached
from fastapi import Depends, Header, Request
from PIL import Image

from fieldmark.backbones.devices import Hardware
from fieldmark.guide.guide import Guide
from fieldmark.media.sources import GUIDE_MANIFEST
from fieldmark.results import Question
from fieldmark.server.checklists import ChecklistStore
from fieldmark.server.errors import ConflictError
from fieldmark.server.jobs import JobRequest, JobRunner, Status
from fieldmark.server.sessions import SessionStore, get_guide_id
from fieldmark.server.upload_queue import UploadQueues
from fieldmark.storage.guide_files import resolve_guide_path, retry_on_change
from fieldmark.utils.parallel import get_cpu_count

GUIDE_HEADER = "Fieldmark-Guide"
MAX_CONCURRENT_UPLOADS = 16  # further requests are queued before their body is read
UNLIMITED_QUESTIONS = 10**12
WARMUP_SIZE_PX = 64


class ActiveGuide:
    """The guide that is being served, which is reloaded when it changes on disk."""

    def __init__(self, device: str) -> None:
        self.id: str | None = None  # None until a guide is opened
        self._device = device
        self._guide: Guide | None = None
        self._mtime_ns = 0
        self._lock = Lock()

    def open(self, path: Path) -> None:
        """Serve the guide at `path`."""
        with self._lock:
            self._load_guide(resolve_guide_path(path))

    def get(self) -> Guide:
        """Return the guide as it is on disk now, whichever process has changed it."""
        with self._lock:
            if self._guide is None:
                raise ConflictError("There is no guide yet. Build one, or open one.")
            if _read_mtime_ns(self._guide.directory) not in (0, self._mtime_ns):
                self._load_guide(self._guide.directory)
            return self._guide

    def get_with_photos(self) -> Guide:
        """Return the guide, and raise if it has no training photos."""
        guide = self.get()
        guide.album.require_photos()
        return guide

    def check_id(self, expected_id: str | None) -> None:
        """Reject a request that was made for a guide other than the open one."""
        if expected_id and expected_id != self.id:
            raise ConflictError("Another guide has been opened. Reload the page.")

    def _load_guide(self, directory: Path) -> None:
        self._mtime_ns, self._guide = retry_on_change(
            lambda: (_read_mtime_ns(directory), _open_and_warm_up(directory, self._device))
        )
        self.id = get_guide_id(directory)


class SurveyCache:
    """Surveys that all clients share, so that they get different grids and cover the photos."""

    def __init__(self, active_guide: ActiveGuide) -> None:
        self._active_guide = active_guide
        self._guide: Guide | None = None
        self._surveys: dict[tuple[str | None, ...], Iterator[Question]] = {}
        self._lock = Lock()

    def sample_questions(self, regions: tuple[str | None, ...], count: int) -> list[Question]:
        """Return the next `count` questions about `regions`, or about all parts if it is empty."""
        with self._lock:
            if (guide := self._active_guide.get()) is not self._guide:
                self._guide, self._surveys = guide, {}
            key = tuple(guide.region_metrics.resolve_part(region) for region in regions)
            if key not in self._surveys:
                self._surveys[key] = guide.survey(
                    UNLIMITED_QUESTIONS, seed=int.from_bytes(os.urandom(4)), regions=regions or None
                )
            return list(islice(self._surveys[key], count))


class AppState:
    """All state of one server, and the operations that involve both the guide and its jobs."""

    def __init__(self, directory: Path | None, device: str = "auto") -> None:
        self.can_choose_guide = directory is None  # whether the owner may list directories
        self.device = Hardware(device).device
        self.guide = ActiveGuide(self.device)
        self.surveys = SurveyCache(self.guide)
        # Concurrent requests wait for a single audit of each version of the guide.
        self.get_audit = cached(LRUCache(1), condition=Condition())(lambda guide: guide.audit())
        self.sessions = SessionStore()
        self.checklists = ChecklistStore()
        self.upload_queues = UploadQueues()
        self.jobs = JobRunner()
        self.upload_semaphore = anyio.Semaphore(MAX_CONCURRENT_UPLOADS)
        self.photo_limiter = anyio.CapacityLimiter(get_cpu_count())
        if directory is not None:
            self.open_guide(directory)

    def open_guide(self, path: Path) -> None:
        """Serve the guide at `path`, and drop the latest job if it was another guide's."""
        with self.jobs.lock_idle():
            previous_id = self.guide.id
            self.guide.open(path)
            if self.guide.id != previous_id:
                self.jobs.latest = None

    def start_job(
        self, request: JobRequest, on_success: Callable[[], None] = lambda: None
    ) -> Status:
        """Start a job. If it succeeds, call `on_success` and then serve its guide."""

        def finish_job() -> None:
            on_success()
            self.guide.open(request.guide_directory)

        return self.jobs.start(request.model_copy(update={"device": self.device}), finish_job)

    def close(self) -> None:
        """Cancel the running job, and delete the pending photos."""
        self.jobs.cancel()
        self.upload_queues.close()


def _open_and_warm_up(directory: Path, device: str) -> Guide:
    """Open a guide and load its lazy data, so that the first request does not wait for that."""
    guide = Guide.open(directory, device=device)
    image = Image.new("RGB", (WARMUP_SIZE_PX, WARMUP_SIZE_PX))
    # Without a box, a blank photo has no subject, and the later stages would not run.
    guide.identify(image, explain=True, box=(0, 0, *image.size))
    if guide.info.has_photos:
        guide.interview().question()
    return guide


def _read_mtime_ns(directory: Path) -> int:
    """Return the manifest's modification time, or 0 while a build is replacing the guide."""
    with suppress(OSError):
        return (directory / GUIDE_MANIFEST).stat().st_mtime_ns
    return 0


async def _get_state(request: Request) -> AppState:
    return request.app.state.app_state


# The dependency of routes that do not depend on which guide is open.
UncheckedState = Annotated[AppState, Depends(_get_state)]


async def _get_checked_state(
    state: UncheckedState,
    expected_id: Annotated[
        str | None,
        Header(alias=GUIDE_HEADER, description="A `guide_id` from `site`. Any other gives a 409."),
    ] = None,
) -> AppState:
    state.guide.check_id(expected_id)
    return state


CheckedState = Annotated[AppState, Depends(_get_checked_state)]
