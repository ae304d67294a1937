import os
from itertools import count, islice
from threading import Lock

from fieldmark.utils import parallel
from fieldmark.utils.parallel import QUEUED_PER_THREAD, get_cpu_count, ordered_map


def test_an_infinite_input_is_mapped_in_order_with_bounded_read_ahead():
    numbers = count()
    assert list(islice(ordered_map(str, numbers), 50)) == [str(number) for number in range(50)]
    assert next(numbers) <= 50 + QUEUED_PER_THREAD * get_cpu_count()


def test_large_and_unpicklable_items_stay_in_this_process(monkeypatch):
    monkeypatch.setattr(parallel, "THREADED_ITEM_COUNT", 0)
    items = [Lock(), bytes(parallel.MAX_ITEM_BYTES), "path.jpg"]
    is_local = [
        pid == os.getpid() for pid in parallel.map_in_processes(lambda _: os.getpid(), items)
    ]
    assert is_local == [True, True, False]
