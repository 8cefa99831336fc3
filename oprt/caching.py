"""A bounded dictionary for the caches on the call path."""

import threading
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """Drops its oldest entry when full. A hit is a plain look-up, with no lock or bookkeeping."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._lock = threading.RLock()

    def add(self, key: K, value: V) -> V:
        with self._lock:
            if len(self) >= self._capacity:
                del self[next(iter(self))]
            self[key] = value
        return value

    def clear(self) -> None:
        with self._lock:
            super().clear()
