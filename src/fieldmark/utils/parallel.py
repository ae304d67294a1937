"""Order-preserving parallel maps: on local threads or processes, or on a cluster with Ray Data."""

import logging
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import batched, chain, groupby, islice
from operator import length_hint
from pathlib import Path
from typing import Any

from fieldmark.errors import FieldmarkError
from fieldmark.utils.cache import get_cache_directory
from fieldmark.utils.extras import require_extra

QUEUED_PER_THREAD = 4  # enough items that one slow photo does not leave the other threads idle
MAX_CONCURRENT_FITS = 4  # each allocates a large matrix

# For work that waits for a GPU. A process takes about a second to start.
THREADED_ITEM_COUNT = 64  # the first items, which run on threads of this process
THREADS_PER_PROCESS = 6
ITEMS_PER_CHUNK = 12
MAX_PROCESS_COUNT = 16
MAX_ITEM_BYTES = 100_000  # pickled; hundreds of items are read ahead

LOCAL = "local"  # the Ray address that starts a cluster on this machine
ITEMS_PER_TASK = 24  # seconds of work, against milliseconds of scheduling overhead
TASKS_PER_CPU = 200  # in one dataset, so that the driver's memory scales with the cluster only
# Ray Data's executor needs the driver's core worker and streaming tasks; Ray Client has neither.
CLIENT_UNSUPPORTED = (
    "Ray Data does not run over Ray Client. Run fieldmark on a machine of the cluster, "
    "and give the head node's address as HOST:PORT (port 6379 by default)."
)


def get_cpu_count() -> int:
    """Return the CPUs available to this process, within its affinity and its cgroup quota."""
    from joblib import cpu_count  # slow to import, and not needed for a single photo

    return int(cpu_count())


def ordered_map[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], thread_count: int | None = None
) -> Iterator[Output]:
    """Map lazily on `thread_count` threads, by default one per CPU, with a bounded read-ahead."""
    thread_count = 1 if length_hint(items) == 1 else thread_count or get_cpu_count()
    pool = ThreadPoolExecutor(thread_count)
    try:
        # `buffersize` does not count the item that is being awaited.
        yield from pool.map(function, items, buffersize=thread_count * QUEUED_PER_THREAD - 1)
    finally:
        pool.shutdown(cancel_futures=True)


def fit_in_parallel[Item, Output](
    fit: Callable[[Item], Output], items: Sequence[Item]
) -> list[Output]:
    """Run several fits concurrently, each with single-threaded BLAS.

    BLAS threads synchronize by spinning, which is twenty times slower as soon as another process
    competes for a CPU.
    """
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):
        return list(ordered_map(fit, items, min(get_cpu_count(), MAX_CONCURRENT_FITS)))


def map_in_processes[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item]
) -> Iterator[Output]:
    """Map lazily in a worker process per CPU, each with several threads. Few items start none.

    Items that are large or cannot be pickled, such as decoded images, run on local threads.
    """
    for is_portable, group in groupby(items, _is_portable):
        if is_portable:
            yield from _map_portable_items(function, group)
        else:
            yield from ordered_map(function, group, THREADS_PER_PROCESS)


def _is_portable(item: object) -> bool:
    try:
        return len(pickle.dumps(item)) <= MAX_ITEM_BYTES
    except Exception:  # an object's `__reduce__` may raise any type
        return False


def _map_portable_items[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item]
) -> Iterator[Output]:
    import cloudpickle
    from joblib.externals.loky import ProcessPoolExecutor  # needs no `__main__` guard

    iterator = iter(items)
    yield from ordered_map(function, islice(iterator, THREADED_ITEM_COUNT), THREADS_PER_PROCESS)
    chunks = batched(iterator, ITEMS_PER_CHUNK, strict=False)
    if not (first_chunk := next(chunks, None)):
        return
    process_count = min(get_cpu_count(), MAX_PROCESS_COUNT)
    pool = ProcessPoolExecutor(process_count, env={"OPENBLAS_NUM_THREADS": "1"})
    run_chunk = partial(_run_chunk, cloudpickle.dumps(function))
    try:
        # loky's own `map` has no `buffersize`, and would consume every item at once.
        all_chunks = chain([first_chunk], chunks)
        for outputs in Executor.map(pool, run_chunk, all_chunks, buffersize=2 * process_count):
            yield from outputs
    finally:
        pool.shutdown()


def map_on_cluster[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], address: str
) -> Iterator[Output]:
    """Map on a Ray cluster. `function` must be idempotent: Ray retries a dead worker's task."""
    ray = connect_to_ray(address)
    cpu_count = max(int(ray.cluster_resources().get("CPU", 0)), 1)
    run_task = partial(_run_task, ray.put([function]), Path.cwd(), get_cache_directory().absolute())

    def iter_outputs() -> Iterator[Output]:
        all_tasks = batched(items, ITEMS_PER_TASK, strict=False)
        for tasks in batched(all_tasks, TASKS_PER_CPU * cpu_count, strict=False):
            rows = [{"items": pickle.dumps(task)} for task in tasks]
            dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
            for row in dataset.map(run_task, num_cpus=1).iter_rows():
                if isinstance(outputs := pickle.loads(row["outputs"]), FieldmarkError):
                    raise outputs
                yield from outputs

    return iter_outputs()


def connect_to_ray(address: str) -> Any:
    """Initialize Ray, unless the calling program already has, and return the `ray` module."""
    _reject_client_address(address)
    require_extra("ray", "Running on a cluster")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == LOCAL:
        # Read when Ray is imported. Despite its name, it binds Ray to loopback on every system.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    from unittest.mock import patch

    import ray.data

    if ray.util.client.ray.is_connected():  # type: ignore[no-untyped-call]
        raise FieldmarkError(f"This program is connected through Ray Client. {CLIENT_UNSUPPORTED}")
    if not ray.is_initialized():
        try:
            # The API server queries cloud metadata addresses, even with usage statistics off.
            with patch("ray._private.node.Node.start_api_server"):
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError, AttributeError) as error:
            raise FieldmarkError(
                f"Cannot reach Ray at {address} ({str(error).splitlines()[0]}). Check the address."
            ) from error
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars, context.execution_options.preserve_order = False, True
    return ray


def _reject_client_address(address: str) -> None:
    """Resolve `address` as `ray.init` does, where any URL scheme selects Ray Client."""
    source = "The Ray address"
    if address == "auto":
        source, address = "RAY_ADDRESS", os.environ.get("RAY_ADDRESS", "")
    scheme, separator, _ = address.partition("://")
    if separator:  # the rest is not quoted, because it may contain credentials
        raise FieldmarkError(f"{source} must not start with {scheme}://. {CLIENT_UNSUPPORTED}")


_load_function = lru_cache(maxsize=1)(pickle.loads)


def _run_chunk(pickled_function: bytes, items: Sequence[Any]) -> list[Any]:
    return list(ordered_map(_load_function(pickled_function), items, THREADS_PER_PROCESS))


def _run_task(
    function_ref: Any, working_directory: Path, cache_directory: Path, row: dict[str, Any]
) -> dict[str, bytes]:
    """Run in a worker. A `FieldmarkError` is returned, so that Ray does not add a traceback."""
    import ray

    try:
        for directory in (working_directory, cache_directory):
            if not directory.is_dir():
                raise FieldmarkError(
                    f"A node of the cluster has no directory {directory}. Run from a directory "
                    "that all nodes share, and set FIELDMARK_CACHE to a shared directory too."
                )
        os.chdir(working_directory)
        os.environ["FIELDMARK_CACHE"] = str(cache_directory)
        (function,) = ray.get(function_ref)
        return {"outputs": pickle.dumps([function(item) for item in pickle.loads(row["items"])])}
    except FieldmarkError as error:
        return {"outputs": pickle.dumps(error)}
