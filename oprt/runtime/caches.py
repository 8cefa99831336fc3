"""All that the runtime keeps from one call to the next, and when it lets go."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from oprt.caching import BoundedCache, K, V
from oprt.graph import registry
from oprt.runtime.program import Program, Traced

if TYPE_CHECKING:
    from oprt.cuda.streams import Stream

FINISHED_STREAMS_KEPT = 4  # Some are only a wrapper's, and come back.
_clock = itertools.count()


class LruCache(BoundedCache[K, V]):
    """Drops the entry that `find` has not given for longest. Reordering would hash a key again."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._last_use: dict[int, int] = {}

    def find(self, key: K) -> V | None:
        if (value := self.get(key)) is not None:
            self._last_use[id(value)] = next(_clock)
        return value

    def find_or_add(self, key: K, make: Callable[[], V]) -> V:
        return self.add(key, make()) if (value := self.find(key)) is None else value

    def add(self, key: K, value: V) -> V:
        if len(self._last_use) > 2 * self._capacity:  # Those of entries that have gone.
            self._last_use = {at: self._last_use.get(at, 0) for at in map(id, list(self.values()))}
        self._last_use[id(value)] = next(_clock)
        return super().add(key, value)

    def _next_to_go(self) -> K:
        entries = dict.copy(self)
        return min(entries.items(), key=lambda entry: self._last_use.get(id(entry[1]), 0))[0]


# Each key of these five begins with a program.
traces: LruCache[Any, Traced] = LruCache(1024)
plans: LruCache[Any, Any] = LruCache(1024)
executables: LruCache[Any, Any] = LruCache(1024)
executables_by_shapes: LruCache[Any, Any] = LruCache(1024)  # Guesses, to be confirmed.
derived_programs: LruCache[Any, Any] = LruCache(4096)
# Programs are compared by identity, so each must be made once.
op_programs: LruCache[Any, Any] = LruCache(4096)
graph_programs: LruCache[Any, Any] = LruCache(256)
latest_op_calls: BoundedCache[Any, Any] = BoundedCache(1024)
# The scratch memory that all of a stream's CUDA graphs share.
arenas: dict[Stream, Any] = {}
# Not a WeakSet, which cannot be listed while another thread adds to it.
with_fast_path: weakref.WeakKeyDictionary[Program, None] = weakref.WeakKeyDictionary()

_BY_PROGRAM = (traces, plans, executables, executables_by_shapes, derived_programs)


def _close_fast_paths(is_stale: Callable[[Program], bool] = bool) -> None:
    for reference in with_fast_path.keyrefs():
        if (program := reference()) and is_stale(program):
            program.fast_path = Program.fast_path


def forget_all() -> None:
    for cache in (*_BY_PROGRAM, op_programs, graph_programs, latest_op_calls, arenas):
        cache.clear()
    _close_fast_paths()


def forget_programs(programs: Iterable[Program]) -> None:
    """With all that is derived from them."""
    gone = set(programs)
    for cache in _BY_PROGRAM:
        cache.drop(lambda key: key[0].root in gone)
    _close_fast_paths(lambda program: program.root in gone)


def forget_streams(streams: set[Stream]) -> None:
    if streams:
        for cache in (executables, executables_by_shapes):
            stale = {key for key, each in dict.copy(cache).items() if each.streams & streams}
            cache.drop(stale.__contains__)
        for stream in streams:
            arenas.pop(stream, None)
        _close_fast_paths()


def make_room_for(stream: Stream | None) -> None:
    """As new streams appear, finished ones go."""
    if stream and stream.gpu.has_new_stream:
        finished = stream.gpu.finished_streams()
        if len(finished) > FINISHED_STREAMS_KEPT:
            forget_streams(finished)


registry.on_change.append(forget_all)
os.register_at_fork(after_in_child=forget_all)
