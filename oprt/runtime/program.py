"""What can be run: anything that becomes a graph once its operands' types are known."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from oprt.graph import tracing
from oprt.graph.ir import Graph, Scalar, Value
from oprt.graph.op import Op, as_outputs
from oprt.graph.tracing import Values
from oprt.specs import ArraySpec

NUMBERS = frozenset({float, int, bool, type(None)})

# An array, or the type of a Python number or of None.
OperandType = ArraySpec | type


class Program(abc.ABC):
    """Programs are compared by identity, as part of each cache key."""

    name: str
    backend: str | None = None

    def normalised(self, operands: Sequence[Any]) -> Sequence[Any]:
        """The operands, with each that should count as a number or as an array made one."""
        return operands

    @abc.abstractmethod
    def record(self, *operands: Value | None) -> Values: ...

    def graph(self, types: Sequence[OperandType]) -> Graph:
        """The graph whose inputs are the array operands, and whose parameters are the rest."""

        def record(*inputs: Value) -> Values:
            arrays = (value.astype(value.dtype.widened) for value in inputs)
            places = iter(range(len(types)))
            operands: list[Value | None] = []
            for kind in types:
                if isinstance(kind, ArraySpec):
                    operands.append(next(arrays))
                else:
                    place = next(places)
                    operands.append(None if kind is type(None) else Scalar.parameter(place, kind))
            return self.record(*operands)

        specs = [kind for kind in types if isinstance(kind, ArraySpec)]
        graph = tracing.trace(record, tuple(Value(spec.shape, spec.dtype) for spec in specs))
        tracing.require_closed(graph)
        return graph


class OpCall(Program):
    """One op, with the attributes that shape its graph. The last operands fill `keywords`."""

    def __init__(
        self, op: Op, keywords: Sequence[str], static: dict[str, Any], backend: str | None
    ) -> None:
        self.name, self._op, self._keywords = op.name, op, keywords
        self._static, self.backend = static, backend

    def normalised(self, operands: Sequence[Any]) -> Sequence[Any]:
        """A NumPy number given as an attribute is a number. Inputs that all are, are arrays."""
        attributes = self._op.schema.attributes
        names = [*[""] * (len(operands) - len(self._keywords)), *self._keywords]
        operands = [
            attributes[name].checked(x) if name in attributes and type(x) not in NUMBERS else x
            for name, x in zip(names, operands, strict=True)
        ]
        inputs = [at for at, name in enumerate(names) if name not in attributes]
        if not all(type(operands[at]) in NUMBERS for at in inputs):
            return operands
        return [
            np.asarray(x) if at in inputs and x is not None else x for at, x in enumerate(operands)
        ]

    def record(self, *operands: Value | None) -> Values:
        count = len(operands) - len(self._keywords)
        # Defaults are passed at launch too, so that another value finds its kernel compiled.
        defaults = {
            name: Scalar.of(float(attribute.default), literal=False)
            for name, attribute in self._op.schema.attributes.items()
            if attribute.kind is float and isinstance(attribute.default, int | float)
        }
        keywords = (
            defaults | self._static | dict(zip(self._keywords, operands[count:], strict=True))
        )
        return as_outputs(self._op(*operands[:count], backend=self.backend, **keywords))
