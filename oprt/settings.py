"""What is in force on each thread: its options, and the trace or profile that is recording."""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(unsafe_hash=True)
class ChosenStream:
    """`owner` is dropped as the block ends, so that no cache's key keeps the stream alive."""

    key: Hashable
    handle: int
    owner: object = field(compare=False)


class Leeway(NamedTuple):
    """The options that let a kernel trade exactness for speed."""

    allow_tf32: bool
    deterministic: bool


class Options(NamedTuple):
    device: str | None = None
    stream: ChosenStream | None = None
    allow_tf32: bool = False
    prefer: tuple[str, ...] = ()
    tune: bool = False
    debug: bool = False
    is_profiled: bool = False
    deterministic: bool = True
    replay: bool | None = None  # None leaves it to OPRT_REPLAY.
    convolutions: Leeway | None = None  # Where they have switches of their own, as in torch.


class _Thread(threading.local):
    options = Options()
    trace: Any = None
    profile: Any = None


this_thread = _Thread()


@contextlib.contextmanager
def changed(**changes: Any) -> Iterator[None]:
    outer = this_thread.options
    try:
        this_thread.options = outer._replace(**changes)
        yield
    finally:
        this_thread.options = outer


def plain_options(device: str | None = None) -> contextlib.AbstractContextManager[None]:
    """No preference and no tuning, whatever the caller has set."""
    return changed(**Options(device=device)._asdict())
