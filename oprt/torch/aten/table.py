"""The converters by ATen's names, and how one is called.

A converter takes its operator's arguments, with the defaults filled in, tracers for tensors and
oprt's dtypes for torch's. Its results are cast to the dtypes that torch's would have. It raises
`Unsupported`, with the reason, to leave the call to torch.

oprt differentiates the formula, so that must also have torch's gradient, at kinks and ties too.
An in-place operator, such as `add_`, uses the converter of `add`. An operator that torch's
autograd sees as a formula over others, such as `einsum`, needs none.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from oprt.dtypes import DType, as_dtype
from oprt.layout import Shape

Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}
# The planner decides where a value lies, and a segment gives its results torch's strides.
PLACEMENT = frozenset({"layout", "device", "pin_memory", "non_blocking", "memory_format"})


@dataclass(frozen=True)
class Call:
    """What a converter is given if it has a keyword parameter named `call`."""

    arguments: Mapping[str, Any]  # By name, as torch has them. The tensors have no contents.
    result: Any  # Likewise.
    new_key: Callable[[], Any]  # For random numbers, from torch's generator.
    write: Callable[[str, Any], None]  # Gives the tensor argument of that name new contents.

    @property
    def _first(self) -> Any:
        return self.result[0] if isinstance(self.result, tuple | list) else self.result

    @property
    def dtype(self) -> DType:
        return as_dtype(self._first.dtype)

    @property
    def shape(self) -> Shape:
        return tuple(self._first.shape)


def converts(*names: str) -> Callable[[Converter], Converter]:
    """A name is an overload, such as "max.dim", or stands for all the others, as "max" does."""

    def register(converter: Converter) -> Converter:
        assert CONVERTERS.keys().isdisjoint(names), names
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def _converter(name: str) -> Callable[..., Any] | None:
    return CONVERTERS.get(name) or CONVERTERS.get(name.partition(".")[0])


def has_converter(name: str) -> bool:
    return _converter(name) is not None


def convert(name: str, args: list[Any], kwargs: Mapping[str, Any], call: Call) -> Any:
    converter = _converter(name)
    assert converter
    wanted = {key: value for key, value in kwargs.items() if key not in PLACEMENT}
    if "call" in inspect.signature(converter).parameters:
        wanted["call"] = call
    return converter(*args, **wanted)
