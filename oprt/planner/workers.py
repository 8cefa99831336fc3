"""Threads that compile one plan's kernels. None outlives it, so a fork or an exit finds none."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

MAX_THREADS = 32  # Each takes a compiler's memory.
HEAD_START_SECONDS = 0.03


class Workers:
    def __init__(self) -> None:
        self._pool: ThreadPoolExecutor | None = None
        self._tasks: list[Future[object]] = []

    def start(self, task: Callable[[], object]) -> None:
        """Where no thread can be had, as Python exits, the task is left undone."""
        with contextlib.suppress(RuntimeError):
            from concurrent.futures import ThreadPoolExecutor  # Slow to import.

            # More threads than cores, since a task in the queue needs the GIL to start.
            threads = min(2 * (os.cpu_count() or 1), MAX_THREADS)
            self._pool = self._pool or ThreadPoolExecutor(threads, "oprt-compile")
            self._tasks.append(self._pool.submit(task))

    def give_head_start(self) -> None:
        """Let the last task reach its compiler, before a library holds the GIL for a second."""
        with contextlib.suppress(TimeoutError):
            for task in self._tasks[-1:]:
                task.exception(HEAD_START_SECONDS)

    def wait(self) -> None:
        """Raises the first task's error."""
        for task in self._tasks:
            task.result()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
