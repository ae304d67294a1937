"""Combines the concurrent calls of many threads into batches."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from itertools import batched
from queue import SimpleQueue
from threading import Thread

from fieldmark.utils.arrays import Array


class DynamicBatcher[Output]:
    """Calls `run_batch` on arrays of equal `get_key`, with about `max_elements` values at most.

    A batch consists of the requests that arrived during the previous one, so none waits for more.
    """

    def __init__(
        self,
        run_batch: Callable[[list[Array]], Sequence[Output]],
        get_key: Callable[[Array], Hashable],
        max_elements: int,
    ) -> None:
        self._run_batch, self._get_key, self._max_elements = run_batch, get_key, max_elements
        self._queue: SimpleQueue[tuple[Array, Future[Output]]] = SimpleQueue()
        Thread(target=self._serve_forever, daemon=True).start()

    def __call__(self, array: Array) -> Output:
        future: Future[Output] = Future()
        self._queue.put((array, future))
        return future.result()

    def _serve_forever(self) -> None:
        while True:
            requests = [self._queue.get()]
            requests += [self._queue.get() for _ in range(self._queue.qsize())]
            requests_by_key = defaultdict(list)
            for array, future in requests:
                requests_by_key[self._get_key(array)].append((array, future))
            for group in requests_by_key.values():
                batch_size = max(self._max_elements // max(array.size for array, _ in group), 1)
                for batch in batched(group, batch_size, strict=False):
                    self._process_batch(batch)

    def _process_batch(self, requests: Sequence[tuple[Array, Future[Output]]]) -> None:
        try:
            outputs = self._run_batch([array for array, _ in requests])
        except Exception as error:  # raised again in each caller
            for _, future in requests:
                future.set_exception(error)
        else:
            for (_, future), output in zip(requests, outputs, strict=True):
                future.set_result(output)
