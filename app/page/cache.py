"""A bounded cache that computes each value once, even when several threads ask for it together."""

import threading
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T")


class OnceCache:
    """`lru_cache` alone would start the work again for every call that comes before the first has returned."""

    def __init__(self, size: int) -> None:
        self._lock = threading.Lock()
        self._cell: Callable[[Hashable], tuple[threading.Lock, list[Any]]]
        self._cell = lru_cache(size)(lambda _: (threading.Lock(), []))

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        """If `compute` raises, nothing is stored."""
        with self._lock:
            lock, result = self._cell(key)
        with lock:
            if not result:
                result.append(compute())
            return result[0]
