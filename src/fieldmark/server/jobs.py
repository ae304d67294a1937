"""Background jobs. Each runs in a worker process, which keeps requests quick and frees its memory.

The worker runs this module. It reads a `JobRequest` from the first line of stdin, since that may
be too long for a command line, writes a `Status` line at each change, and stops when stdin closes.
"""

import _thread
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock, Thread
from typing import Literal

from pydantic import Field

from fieldmark.errors import FieldmarkError
from fieldmark.guide.build import build
from fieldmark.guide.guide import Guide
from fieldmark.guide.revision import Revision
from fieldmark.results import Record
from fieldmark.server.errors import ConflictError
from fieldmark.training.similarity import Lesson
from fieldmark.utils.progress import log, progress_callbacks

MAX_LOG_MESSAGES = 30
CRASH_MESSAGE = "The job stopped. If the server's terminal gives no cause, memory may have run out."


class JobRequest(Record):
    """The input of a job."""

    kind: Literal["build", "learn", "drop", "revise", "add"]
    guide_directory: Path
    device: str = "auto"
    collection: Path = Path()  # this and the next three are for "build"
    keypoints: bool = True
    preset: str = "fast"
    parts_from: str | None = None
    region: str = ""  # for "drop"
    revision: Revision = Field(default_factory=Revision)  # for "revise" and "add"


class Status(Record):
    """The progress or the outcome of a job."""

    kind: str
    state: Literal["running", "done", "failed", "cancelled"] = "running"
    task: str = "Starting"
    done: int = 0
    total: int | None = None
    notes: list[str] = Field(default_factory=list)
    error: str | None = None
    lesson: Lesson | None = None


class Job:
    """A worker process. Its `status` is "running" until it has exited and `on_success` has run."""

    def __init__(self, request: JobRequest, on_success: Callable[[], None]) -> None:
        self.status = Status(kind=request.kind)
        command = [sys.executable, "-P", "-m", __name__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdin
        with suppress(OSError):  # the monitor reports a worker that exited before reading
            self._process.stdin.write(f"{request.model_dump_json()}\n".encode())
            self._process.stdin.flush()
        self._monitor = Thread(target=self._monitor_worker, args=[on_success], daemon=True)
        self._monitor.start()

    def cancel(self) -> None:
        """Interrupt the worker, and wait until it has cleaned up and exited."""
        assert self._process.stdin
        self._process.stdin.close()
        self._monitor.join()

    def _monitor_worker(self, on_success: Callable[[], None]) -> None:
        reported, message = self.status, CRASH_MESSAGE
        try:
            with self._process:
                for line in self._process.stdout or ():
                    if line.endswith(b"\n"):  # a killed worker may leave a partial line
                        reported = Status.model_validate_json(line)
                        self.status = reported.model_copy(update={"state": "running"})
            if reported.state == "done":
                on_success()
            self.status = reported
        except FieldmarkError as error:
            message = str(error)
        finally:
            if self.status.state == "running":
                self.status = reported.model_copy(update={"state": "failed", "error": message})


class JobRunner:
    """Runs one job at a time."""

    def __init__(self) -> None:
        self.latest: Job | None = None
        self._lock = Lock()

    def start(self, request: JobRequest, on_success: Callable[[], None]) -> Status:
        """Start a job, and return its initial status."""
        with self.lock_idle():
            self.latest = Job(request, on_success)
            return self.latest.status

    def cancel(self) -> None:
        """Cancel the running job, if there is one."""
        if self.latest:
            self.latest.cancel()

    def check_idle(self) -> None:
        """Raise if a job is running."""
        if self.latest and self.latest.status.state == "running":
            raise ConflictError("The guide is busy. Wait for that job, or cancel it.")

    @contextmanager
    def lock_idle(self) -> Iterator[None]:
        """Raise if a job is running, and let none start inside the block."""
        with self._lock:
            self.check_idle()
            yield


class StatusReporter(logging.Handler):
    """Writes the worker's status, with its progress and log messages, to stdout."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self._status, self._status_lock = Status(kind=kind), Lock()

    def update_status(self, **fields: object) -> None:
        """Set `fields` of the status, and write it as one line."""
        with self._status_lock, suppress(BrokenPipeError):
            self._status = self._status.model_copy(update=fields)
            os.write(1, f"{self._status.model_dump_json()}\n".encode())

    def report_progress(self, task: str, done: int, total: int | None) -> None:
        """Report that `done` of the `total` steps of `task` are complete."""
        self.update_status(task=task, done=done, total=total)

    def emit(self, record: logging.LogRecord) -> None:
        """Append a log message to the status."""
        self.update_status(notes=[*self._status.notes, record.getMessage()][-MAX_LOG_MESSAGES:])


def run_worker(request: JobRequest) -> None:
    """Execute `request` in this process, and report its outcome."""
    reporter = StatusReporter(request.kind)
    log.addHandler(reporter)
    log.setLevel(logging.INFO)
    progress_callbacks.append(reporter.report_progress)
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a parent may have ignored it
        Thread(target=_interrupt_on_eof, daemon=True).start()
        execute_request(request, reporter.update_status)
        reporter.update_status(state="done")
    except FieldmarkError as error:
        reporter.update_status(state="failed", error=str(error))
    except KeyboardInterrupt:
        reporter.update_status(state="cancelled")
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def execute_request(request: JobRequest, update_status: Callable[..., None]) -> None:
    """Do the work of a job. `update_status` takes fields of its `Status` as keywords."""
    if request.kind == "build":
        build(
            request.collection,
            request.guide_directory,
            preset=request.preset,
            keypoints=request.keypoints,
            parts_from=request.parts_from,
            device=request.device,
        )
        return
    guide = Guide.open(request.guide_directory, device=request.device)
    if request.kind == "learn":
        update_status(lesson=guide.learn())
    elif request.kind == "drop":
        update_status(task="Refitting the classifier")
        guide.edit_regions(drop=[request.region])
    else:
        update_status(task="Changing the guide")
        guide.revise(request.revision)


def _interrupt_on_eof() -> None:
    """EOF means a cancellation or the server's exit. An interrupt lets a build remove its draft."""
    os.read(0, 1)
    _thread.interrupt_main()


if __name__ == "__main__":
    run_worker(JobRequest.model_validate_json(sys.stdin.buffer.readline()))
