"""A bounded dictionary for the caches on the call path, and a weak one of callables."""

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

enrolled: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_serial = itertools.count()


def enrol(function: Any) -> str:
    """A string to find it by, for torch.compile's graphs, which can hold no other object."""
    token = f"#{next(_serial)}"
    enrolled[token] = function
    return token


class BoundedCache(dict[K, V]):
    """Drops its oldest entry when full. A hit is a plain look-up, with no lock or bookkeeping."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._lock = threading.RLock()

    def add(self, key: K, value: V) -> V:
        with self._lock:
            if len(self) >= self._capacity:
                self.pop(self._next_to_go(), None)
            self[key] = value
        return value

    def _next_to_go(self) -> K:
        return next(iter(self))

    def drop(self, is_stale: Callable[[K], bool]) -> None:
        with self._lock:
            for key in filter(is_stale, list(self)):
                self.pop(key, None)

    def clear(self) -> None:
        with self._lock:
            super().clear()
