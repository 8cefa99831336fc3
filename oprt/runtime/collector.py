"""Keeping Python's garbage collector from slowing the planning of a large graph."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_MANY_OBJECTS = 10_000
_pausing_threads: set[int] = set()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A large graph is many objects and no garbage, which the collector would keep scanning."""
    if not (gc.isenabled() and gc.get_threshold()[0]):
        yield
        return
    try:
        _pausing_threads.add(threading.get_ident())
        gc.disable()
        yield
        if gc.get_count()[0] > _MANY_OBJECTS:
            gc.collect(1)  # Otherwise generations 0 and 1 would each scan them.
    finally:
        gc.enable()
        _pausing_threads.discard(threading.get_ident())


def _resume_in_child() -> None:
    """The thread that would have ended the pause was left in the parent."""
    if _pausing_threads:
        _pausing_threads.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
