"""The package's logger and progress bars. Both use stderr, and bars show only on a terminal."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import cache
from threading import RLock
from typing import Any, TextIO

log = logging.getLogger("fieldmark")
# Each is called with the task's description, the completed count, and the total if it is known.
progress_callbacks: list[Callable[[str, int, int | None], None]] = []

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def track_progress[Item](
    items: Iterable[Item], task: str, total: int | None = None, unit: str = "photo"
) -> Iterable[Item]:
    """Yield `items` under a progress bar, which appears after one second."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    if total != 1:
        items = _load_bar_class()(items, task, total, unit=unit, disable=None, leave=False, delay=1)
    return _iter_with_callbacks(items, task, total) if progress_callbacks else items


def print_above_progress(line: str, file: TextIO) -> None:
    """Print a line without corrupting any progress bar."""
    _load_bar_class().write(line, file)


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, so that a terminal does not interpret them."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


@cache
def _load_bar_class() -> Any:
    from tqdm.auto import tqdm  # too slow to import for `--help`

    class ProgressBar(tqdm):  # type: ignore[misc]
        """A subclass, so that setting its lock does not affect the calling program's bars."""

    ProgressBar.set_lock(RLock())  # tqdm's default lock would start a resource tracker process
    return ProgressBar


def _iter_with_callbacks[Item](
    items: Iterable[Item], task: str, total: int | None
) -> Iterator[Item]:
    def notify_callbacks(completed_count: int) -> None:
        for callback in progress_callbacks:
            callback(task, completed_count, total)

    notify_callbacks(0)
    for completed_count, item in enumerate(items, 1):
        yield item
        notify_callbacks(completed_count)
