"""Options that hold for a block of code, on the thread that sets them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from oprt import cuda
from oprt.arrays.devices import device_name
from oprt.backends.registry import get_backend
from oprt.cuda.handles import handle_and_owner, is_lent_by, stream_key
from oprt.errors import ArgumentTypeError
from oprt.settings import ChosenStream, changed, this_thread


@contextlib.contextmanager
def prefer(*backends: str) -> Iterator[None]:
    """Ask these backends first. What they decline still goes to the others."""
    names = [get_backend(name).name for name in backends]
    with changed(prefer=tuple(dict.fromkeys([*names, *this_thread.options.prefer]))):
        yield


def options(
    *,
    device: Any = None,
    stream: Any = None,
    allow_tf32: bool | None = None,
    tune: bool | None = None,
    debug: bool | None = None,
    deterministic: bool | None = None,
    replay: bool | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Change the options that are given, and keep the others.

    `device` is where NumPy arrays, lists and new tensors go. `stream` is a torch, CuPy or cuda.core
    stream, or a handle, to run on. `allow_tf32` lets float32 matmuls round their inputs to TF32.
    `tune` races the GPU backends and algorithms for each new region, and keeps the times on disk.
    `debug` waits after each step, and raises at the first that fails or makes a NaN.
    `deterministic=False` allows quicker and leaner kernels, whose sums vary in order from call to
    call. `replay=False` keeps jitted functions from being captured as CUDA graphs.
    """
    flags = {
        "allow_tf32": allow_tf32,
        "tune": tune,
        "debug": debug,
        "deterministic": deterministic,
        "replay": replay,
    }
    for name, flag in flags.items():
        if not isinstance(flag, bool | None):
            raise ArgumentTypeError(f"{name} must be True or False, got {flag!r}.")
    given = flags | {"device": None if device is None else device_name(device)}
    changes = {name: value for name, value in given.items() if value is not None}
    if stream is None:
        return changed(**changes)
    handle_and_owner(stream)  # Refuses a bad one at once.
    return _on_stream(stream, **changes)


@contextlib.contextmanager
def _on_stream(stream: Any, **changes: Any) -> Iterator[None]:
    handle, owner = handle_and_owner(stream)
    chosen = ChosenStream(stream_key(handle), handle, owner)
    try:
        with changed(stream=chosen, **changes):
            yield
    finally:
        chosen.owner = None
        if is_lent_by(owner):
            for gpu in list(cuda.started.values()):
                gpu.end_loan(handle)
