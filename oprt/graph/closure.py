"""What traced code takes from its surroundings."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from oprt.dtypes import as_dtype
from oprt.graph import seam
from oprt.graph.ir import Binding, Value

Conversion = Callable[[Any, Binding], Binding]  # Of an op and the operands of a call.


class Captured(NamedTuple):
    value: Value
    array: Any
    fixed: bool  # Whether it is a tensor of ours whose key alone settles its contents.


@dataclass
class Closure:
    """A trace shares this with those inside it."""

    # If this is set, arrays are replaced by the private copies that it gives.
    snapshot: Callable[[Any], Any] | None = None
    # If this is a list, floats are appended to it and become parameters, not literals.
    parameters: list[Any] | None = None
    # If this is set, it may convert the operands of each call of an op, as autocast does.
    convert: Conversion | None = None
    # Built-in ops' bodies and gradients by their operands' types, as a model's layers are alike,
    # and known indices by their contents.
    traced: dict[Hashable, Any] = field(default_factory=dict)
    arrays: dict[Hashable, Captured] = field(default_factory=dict)
    originals: dict[int, Any] = field(default_factory=dict)  # The user's arrays, by their ids.
    _first_seen: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    def value_for(self, array: Any, key: Hashable = None) -> Value:
        fixed = key is not None or self.snapshot is not None
        if key is None:
            self.originals[id(array)] = array
            array = self._as_it_is_now(array)
            key = id(array)
        if key not in self.arrays:
            view = seam.evaluator.view(array)
            value = Value(view.shape, as_dtype(view.dtype))
            self.arrays[key] = Captured(value, view if fixed else array, fixed)
            self._first_seen.setdefault(
                id(array), (array, array)
            )  # Keeps its id from being reused.
        return self.arrays[key].value

    def _as_it_is_now(self, array: Any) -> Any:
        """Traced code may refill a NumPy buffer between two uses of it."""
        if isinstance(array, np.ndarray):
            if id(array) not in self._first_seen:
                self._first_seen[id(array)] = array, array.copy("K")
            first = self._first_seen[id(array)][1]
            if first.tobytes() != array.tobytes():
                array = array.copy("K")
            elif self.snapshot is None:
                array = first
        return self.snapshot(array) if self.snapshot else array
