"""Work done ahead on other threads, by a bounded lead, so that memory does not grow with the input."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_count(most: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(most, cores or 1)


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """`map`, on several threads. `items` is drawn on the caller's."""
    with ThreadPoolExecutor(threads, "warmtalk-frames") as executor:
        yield from results_in_order((executor.submit(function, item) for item in items), lead=2 * threads)


def results_in_order(futures: Iterable[Future[Result]], lead: int) -> Iterator[Result]:
    pending: deque[Future[Result]] = deque()
    for future in futures:
        pending.append(future)
        if len(pending) > lead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
