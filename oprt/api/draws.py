"""Noticing draws from NumPy's generators, which tracing turns into constants."""

from __future__ import annotations

import contextlib
import inspect
import pickle
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from oprt.graph.ir import users_line


@contextlib.contextmanager
def warning_of_draws(function: Callable[..., Any], arguments: Iterable[Any]) -> Iterator[None]:
    """Around the tracing of `function`."""
    generators = _generators_near(function, arguments)
    before = list(map(pickle.dumps, generators))
    yield
    if before != list(map(pickle.dumps, generators)):
        file, _, line = users_line().rpartition(":")
        text = (
            "this jitted function draws from np.random, which runs only while tracing, so every "
            "call gets the same numbers. Pass them in, or draw them with oprt.random."
        )
        warnings.warn_explicit(text, UserWarning, file, int(line))


def _generators_near(function: Callable[..., Any], arguments: Iterable[Any]) -> list[Any]:
    """NumPy's global one, and those among the arguments, the closure and the module's globals."""
    near = list(arguments)
    if isinstance(function := inspect.unwrap(function), types.FunctionType):
        near += [*function.__globals__.values(), *(function.__defaults__ or ())]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                near.append(cell.cell_contents)
    kinds = np.random.Generator, np.random.RandomState
    shared = np.random.get_bit_generator()  # type: ignore[attr-defined]
    return [shared, *(each for each in near if type(each) in kinds)]
