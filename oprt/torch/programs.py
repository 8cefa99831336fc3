"""Programs made from other programs, for a framework that has its own autograd and vmap."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, Generic, Self, TypeVar

from oprt.backends.registry import is_claimed_by_choice
from oprt.dtypes import DType
from oprt.graph import tracing
from oprt.graph.closure import Closure
from oprt.graph.ir import Graph, Parameters, Value
from oprt.graph.tracing import Values, current_trace
from oprt.runtime import caches
from oprt.runtime.program import OperandType, OpProgram, Program, Snapshots, Traced, record_on
from oprt.runtime.signature import trace_of
from oprt.specs import ArraySpec
from oprt.transforms.autocast import autocast
from oprt.transforms.autodiff import backward, or_zeros, spread
from oprt.transforms.batching import all_batched, batch
from oprt.transforms.recognition import recognised
from oprt.transforms.residuals import Flags, Split

Setting = TypeVar("Setting")


class Derived(Program, Generic[Setting]):
    def __init__(self, base: Program, setting: Setting) -> None:
        self.base, self.setting = base, setting
        self.name, self.backend, self.replays = base.name, base.backend, base.replays
        self.mutates = base.mutates

    @classmethod
    def of(cls, base: Program, setting: Setting) -> Self:
        key = (base, cls, setting)
        made: Self = caches.derived_programs.find_or_add(key, lambda: cls(base, setting))
        return made

    @property
    def root(self) -> Program:
        return self.base.root

    @property
    def owner(self) -> object:
        return self.base.owner


class Autocast(Derived[DType]):
    """Its matmuls take their operands in the 16-bit dtype that is its setting."""

    base: OpProgram  # Or another that is not derived.

    def normalised(self, operands: Sequence[Any]) -> Sequence[Any]:
        return self.base.normalised(operands)

    def trace(self, types: Sequence[OperandType]) -> Traced:
        return self.base.trace(types, functools.partial(autocast, self.setting))


class Functional(Derived[None]):
    """Writes nothing. It gives its base's result, and each target's new value by its position."""

    def __init__(self, base: Program, setting: None) -> None:
        super().__init__(base, setting)
        self.mutates = False

    def trace(self, types: Sequence[OperandType]) -> Traced:
        traced = trace_of(self.base, types)
        result_from, in_place = traced.rebuild, traced.in_place
        assert result_from

        def rebuild(arrays: Sequence[Any], parameters: Parameters) -> Any:
            written = {target: arrays[at] for at, target in in_place.items()}
            return result_from(arrays[: len(arrays) - len(written)], parameters), written

        return Traced(traced.graph, traced.constants, rebuild)


class ArraysFirst(Derived[Flags]):
    """Takes the arrays first and then the numbers, and gives a list of arrays.

    Its setting says which of the base's operands are arrays.
    """

    def trace(self, types: Sequence[OperandType]) -> Traced:
        return replace(self.of_base(types), rebuild=None)

    def of_base(self, types: Sequence[OperandType]) -> Traced:
        arrays, numbers = iter(types), iter(types[sum(self.setting) :])
        return trace_of(self.base, [next(arrays if flag else numbers) for flag in self.setting])


class FixedTrace(Derived[Traced]):
    """One trace of its base. A new one, after the caches have let go, might be another function."""

    def trace(self, types: Sequence[OperandType]) -> Traced:
        return self.setting


class Gradient(Derived[tuple[Flags, Flags]]):
    """Of an `ArraysFirst` program: the wanted arrays' gradients. Cotangents follow the arrays.

    Its setting says which arrays are wanted, and which outputs have a cotangent.
    """

    def trace(self, types: Sequence[OperandType]) -> Traced:
        wanted, has_cotangent = self.setting
        count, end = len(wanted), len(wanted) + sum(has_cotangent)
        forward = trace_of(self.base, [*types[:count], *types[end:]])

        def record(*operands: Value) -> Values:
            graph, inputs = with_constants(forward, operands[:count])
            cotangents = spread(operands[count:end], has_cotangent)
            chosen = [v for v, flag in zip(graph.inputs[-count:], wanted, strict=True) if flag]
            graph = recognised(graph, forward.constants, chosen)
            found = backward(graph, tracing.replay(graph, inputs), cotangents, chosen)
            return tuple(map(or_zeros, found, chosen))

        return traced_on(types, record)


class Forward(Derived[tuple[Traced, Flags, tuple[str, ...]]]):
    """One trace of an `ArraysFirst` program, which also gives the residuals that `Backward` takes.

    Its setting is that trace, the arrays whose gradients are wanted, and the preferred backends.
    """

    def __init__(self, base: Program, setting: tuple[Traced, Flags, tuple[str, ...]]) -> None:
        super().__init__(base, setting)
        self.traced, self.wanted, prefer = setting
        self.output_count = len(self.traced.graph.outputs)
        self._backward: dict[Flags, Backward] = {}
        flags = [*[False] * len(self.traced.constants), *self.wanted]
        graph, stays_whole = self.traced.graph, functools.partial(is_claimed_by_choice, prefer)
        self.split = Split(graph, flags, stays_whole, graph.outputs, self.traced.constants)
        self.residual_count = len(self.split.forward.outputs) - self.output_count

    def trace(self, types: Sequence[OperandType]) -> Traced:
        return replace(self.traced, graph=self.split.forward, layouts=[None] * self.output_count)

    def backward(self, has_cotangent: Flags) -> Backward:
        if has_cotangent not in self._backward:
            self._backward[has_cotangent] = Backward(self, has_cotangent)
        return self._backward[has_cotangent]


class Backward(Derived[Flags]):
    """Takes the arrays, residuals and cotangents, and gives the gradients that `gives` marks.

    Its setting says which outputs have a cotangent.
    """

    base: Forward

    def __init__(self, base: Forward, setting: Flags) -> None:
        super().__init__(base, setting)
        used = reached(base.traced.graph, setting)[-len(base.wanted) :]
        self.gives = tuple(map(operator.and_, base.wanted, used))

    def trace(self, types: Sequence[OperandType]) -> Traced:
        forward, count = self.base, len(self.gives)
        end = count + forward.residual_count

        def record(*operands: Value) -> Values:
            _, inputs = with_constants(forward.traced, operands[:count])
            arrays = (*inputs, *[None] * forward.output_count, *operands[count:end])
            gradients = forward.split.record_backward(arrays, spread(operands[end:], self.setting))
            pairs = zip(gradients[-count:], operands[:count], strict=True)
            return tuple(or_zeros(dx, x) for dx, x in compress(pairs, self.gives))

        return traced_on(types, record)


def reached(graph: Graph, outputs: Sequence[bool]) -> list[bool]:
    """The inputs that these outputs use. An optimizer treats no gradient otherwise than zeros."""
    used = set(compress(graph.outputs, outputs))
    for node in reversed(graph.nodes):
        if any(marks := [value in used for value in node.outputs]):
            # A user's rule may give a gradient to an input that the formula does not read.
            body = None if callable(node.op.gradient_rule) else node.body
            used.update(compress(node.inputs, reached(body, marks)) if body else node.inputs)
    return [value in used for value in graph.inputs]


class Batched(Derived[Flags]):
    """Of an `ArraysFirst` program. Its setting says which arrays' first axis is a batch."""

    def trace(self, types: Sequence[OperandType]) -> Traced:
        flags, examples = self.setting, list(types)
        for at, kind in enumerate(types[: len(flags)]):
            if flags[at] and isinstance(kind, ArraySpec):
                size, examples[at] = kind.shape[0], kind._replace(shape=kind.shape[1:])
        one = trace_of(self.base, examples)

        def record(*operands: Value) -> Values:
            graph, inputs = with_constants(one, operands[: len(flags)])
            return all_batched(*batch(graph, inputs, [*[False] * len(one.constants), *flags]), size)

        return traced_on(types, record)


def with_constants(traced: Traced, arrays: Sequence[Value]) -> tuple[Graph, Values]:
    constants = (current_trace().capture(each, ("constant", id(each))) for each in traced.constants)
    return traced.graph, (*constants, *arrays)


def traced_on(types: Sequence[OperandType], record: Any) -> Traced:
    graph, captured = record_on(types, record, Closure(Snapshots().of))
    return Traced(graph, [each.array for each in captured.values()])
