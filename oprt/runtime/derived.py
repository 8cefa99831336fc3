"""Programs made from other programs, for a framework that has its own autograd and vmap."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic, Self, TypeVar

from oprt.caching import BoundedCache
from oprt.dtypes import DType
from oprt.graph import tracing
from oprt.graph.closure import Closure
from oprt.graph.ir import Graph, Value
from oprt.graph.tracing import Values, current_trace
from oprt.runtime.program import OperandType, Program, Snapshots, Traced, record_on
from oprt.runtime.site import trace_of
from oprt.settings import this_thread
from oprt.specs import ArraySpec
from oprt.transforms.autodiff import backward, or_zeros
from oprt.transforms.batching import all_batched, batch

# Programs are compared by identity, so each must be made once. A key begins with its base.
programs: BoundedCache[Any, Any] = BoundedCache(4096)


Setting = TypeVar("Setting")
Flags = tuple[bool, ...]


class Derived(Program, Generic[Setting]):
    is_derived = True

    def __init__(self, base: Program, setting: Setting) -> None:
        self.base, self.setting = base, setting
        self.name, self.backend, self.replays = base.name, base.backend, base.replays

    @classmethod
    def of(cls, base: Program, setting: Setting) -> Self:
        key = (base, cls, setting)
        made: Self = programs.get(key) or programs.add(key, cls(base, setting))
        return made

    @property
    def root(self) -> Program:
        return self.base.root

    @property
    def owner(self) -> object:
        return self.base.owner


class Autocast(Derived[DType]):
    """Its products take their operands in the 16-bit dtype that is its setting."""

    def __init__(self, base: Program, setting: DType) -> None:
        super().__init__(base, setting)
        self.has_structured_results = base.has_structured_results

    def normalised(self, operands: Sequence[Any]) -> Sequence[Any]:
        return self.base.normalised(operands)

    def trace(self, types: Sequence[OperandType]) -> Traced:
        outer: DType | None = this_thread.autocast
        try:
            this_thread.autocast = self.setting
            return self.base.trace(types)
        finally:
            this_thread.autocast = outer


class Flat(Derived[Flags]):
    """Takes the arrays first and then the numbers, and gives a list of arrays.

    Its setting says which of the base's operands are arrays.
    """

    def trace(self, types: Sequence[OperandType]) -> Traced:
        return replace(self.unflattened(types), rebuild=None)

    def unflattened(self, types: Sequence[OperandType]) -> Traced:
        arrays, numbers = iter(types), iter(types[sum(self.setting) :])
        return trace_of(self.base, [next(arrays if flag else numbers) for flag in self.setting])


class Pinned(Derived[Traced]):
    """One trace of its base. A new one, after the caches have let go, might be another function."""

    def trace(self, types: Sequence[OperandType]) -> Traced:
        return self.setting


class Gradient(Derived[tuple[Flags, Flags]]):
    """Of a flat program. Cotangents follow the arrays, and it gives the wanted arrays' gradients.

    Its setting says which arrays are wanted, and which outputs have a cotangent.
    """

    def trace(self, types: Sequence[OperandType]) -> Traced:
        wanted, has_cotangent = self.setting
        count, end = len(wanted), len(wanted) + sum(has_cotangent)
        forward = trace_of(self.base, [*types[:count], *types[end:]])

        def record(*operands: Value) -> Values:
            graph, inputs = _with_constants(forward, operands[:count])
            given = iter(operands[count:end])
            cotangents = [next(given) if flag else None for flag in has_cotangent]
            chosen = [v for v, flag in zip(graph.inputs[-count:], wanted, strict=True) if flag]
            found = backward(graph, tracing.replay(graph, inputs), cotangents, chosen)
            return tuple(map(or_zeros, found, chosen))

        return _traced(types, record)


class Batched(Derived[Flags]):
    """Of a flat program. Its setting says which arrays have a batch as their first axis."""

    def trace(self, types: Sequence[OperandType]) -> Traced:
        flags, examples = self.setting, list(types)
        for at, kind in enumerate(types[: len(flags)]):
            if flags[at] and isinstance(kind, ArraySpec):
                size, examples[at] = kind.shape[0], kind._replace(shape=kind.shape[1:])
        one = trace_of(self.base, examples)

        def record(*operands: Value) -> Values:
            graph, inputs = _with_constants(one, operands[: len(flags)])
            return all_batched(*batch(graph, inputs, [*[False] * len(one.constants), *flags]), size)

        return _traced(types, record)


def _with_constants(traced: Traced, arrays: Sequence[Value]) -> tuple[Graph, Values]:
    constants = (current_trace().capture(each, ("constant", id(each))) for each in traced.constants)
    return traced.graph, (*constants, *arrays)


def _traced(types: Sequence[OperandType], record: Any) -> Traced:
    graph, captured = record_on(types, record, Closure(Snapshots().of))
    return Traced(graph, [each.array for each in captured.values()])
