"""What can be run: anything that becomes a graph once its operands' types are known."""

from __future__ import annotations

import abc
import contextlib
import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from oprt.arrays.lookup import library_of
from oprt.arrays.tensor import Tensor, copied
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph import tracing
from oprt.graph.closure import Captured, Closure, Conversion
from oprt.graph.ir import Graph, Parameters, Scalar, Value
from oprt.graph.op import Op, as_outputs
from oprt.graph.tracing import Values
from oprt.layout import Layout
from oprt.runtime.targets import ClosedOver, Targets
from oprt.specs import ArraySpec

NUMBERS = frozenset({float, int, bool, type(None)})

# An array, or the type of a Python number or of None.
OperandType = ArraySpec | type


@dataclass(eq=False)
class Traced:
    """A program for one set of shapes and dtypes. The graph's first inputs are its `constants`."""

    graph: Graph
    constants: list[Tensor]
    # Makes the caller's result from the graph's outputs and the call's parameters.
    rebuild: Callable[[Sequence[Any], Parameters], Any] | None = None
    # The inputs that it writes. Their new values are the graph's last outputs.
    targets: Targets = field(default_factory=dict)
    closed_over: Sequence[ClosedOver] = ()  # If it has targets.
    # For its outputs, if any must have a certain dense one. Residuals are then left out.
    layouts: Sequence[Layout | None] = ()

    @property
    def in_place(self) -> dict[int, int]:
        """For each of those outputs, the input that it replaces."""
        return dict(enumerate(self.targets, len(self.graph.outputs) - len(self.targets)))


class Snapshots:
    """Private copies of the arrays that a function closes over, each made when first seen."""

    def __init__(self) -> None:
        self._copies: dict[int, Tensor] = {}

    def of(self, array: Any) -> Tensor:
        parameter = getattr(sys.modules.get("torch.nn"), "Parameter", ())
        if getattr(array, "requires_grad", False) or isinstance(array, parameter):
            raise ArgumentValueError(
                "it closes over a torch parameter, or a tensor that needs gradients, which a "
                "snapshot would lose. Pass the tensor as an argument, or close over x.detach()."
            )
        if (copy := self._copies.get(id(array))) is None:
            view = library_of(array).view(array)
            copy = copied(view.reshape(-1)).reshape(view.shape)
            with contextlib.suppress(TypeError):  # A list cannot be watched, so it is copied anew.
                weakref.finalize(array, _forget, weakref.ref(self), id(array)).atexit = False
                self._copies[id(array)] = copy
        return copy


def _forget(snapshots: weakref.ref[Snapshots], key: int) -> None:
    if (alive := snapshots()) is not None:
        alive._copies.pop(key, None)


def record_on(
    types: Sequence[OperandType], record: Callable[..., Iterable[Value]], closure: Closure
) -> tuple[Graph, dict[Hashable, Captured]]:
    """Trace `record` on operands of these types, and find the captured arrays that it needs.

    Arrays are the graph's inputs, after the captured ones. The rest are the call's parameters.
    """

    def on_inputs(*inputs: Value) -> Iterable[Value]:
        arrays: Iterator[Value] = (value.astype(value.dtype.widened) for value in inputs)
        places = itertools.count()

        def operand(kind: OperandType) -> Value | None:
            if isinstance(kind, ArraySpec):
                return next(arrays)
            place = next(places)
            return None if kind is type(None) else Scalar.parameter(place, kind)

        return record(*map(operand, types))

    specs = [kind for kind in types if isinstance(kind, ArraySpec)]
    graph = tracing.trace(on_inputs, tuple(Value(s.shape, s.dtype) for s in specs), closure)
    free = set(graph.free_values())
    fixed_first = sorted(closure.arrays.items(), key=lambda item: not item[1].fixed)
    captured = {key: each for key, each in fixed_first if each.value in free}
    if strays := free - {each.value for each in captured.values()}:
        raise ArgumentTypeError(
            f"the traced value {strays.pop()!r} comes from a function that has returned."
        )
    inputs = tuple(each.value for each in captured.values()) + graph.inputs
    return replace(graph, inputs=inputs), captured


class Program(abc.ABC):
    """Programs are compared by identity, as part of each cache key."""

    name: str
    backend: str | None = None
    # The options of the latest call, and the executable that ran it.
    fast_path: tuple[Any, Any] = (None, None)
    replays = False  # Whether its launches may be captured as a CUDA graph.
    mutates = False  # Whether its traces may have targets.

    @property
    def root(self) -> Program:
        """The program that it is derived from, or else itself."""
        return self

    @property
    def owner(self) -> object:
        """What must stay alive for it to be traced again."""
        return None

    def normalised(self, operands: Sequence[Any]) -> Sequence[Any]:
        """The operands, with each that should count as a number or as an array made one."""
        return [x.item() if isinstance(x, np.generic) else x for x in operands]

    @abc.abstractmethod
    def trace(self, types: Sequence[OperandType]) -> Traced: ...


class GraphProgram(Program):
    """A graph that has already been traced."""

    def __init__(self, name: str, traced: Traced) -> None:
        self.name, self._traced = name, traced

    def trace(self, types: Sequence[OperandType], convert: Conversion | None = None) -> Traced:
        return self._traced


_snapshots_of_op: weakref.WeakKeyDictionary[Op, Snapshots] = weakref.WeakKeyDictionary()


class OpProgram(Program):
    """One op, with the attributes that shape its graph. The last operands fill `keywords`."""

    def __init__(
        self, op: Op, keywords: Sequence[str], static: dict[str, Any], backend: str | None
    ) -> None:
        if (attribute := op.schema.formula) and (formula := static.get(attribute.name)):
            keywords = [*keywords, *[attribute.name] * len(formula.captured)]
        self.name, self._op, self._keywords = op.name, op, keywords
        self._static, self.backend = static, backend

    @property
    def owner(self) -> Op | None:
        return None if self._op.builtin else self._op

    def normalised(self, operands: Sequence[Any]) -> Sequence[Any]:
        """NumPy numbers count as Python ones, unless no input is an array: then all are."""
        attributes = self._op.schema.attributes
        names = [*[""] * (len(operands) - len(self._keywords)), *self._keywords]
        floats = [
            name for name in self._keywords if name in attributes and attributes[name].is_float
        ]
        operands = [
            attributes[name].checked(x) if name in floats and type(x) not in NUMBERS else x
            for name, x in zip(names, operands, strict=True)
        ]
        inputs = [at for at, name in enumerate(names) if name not in attributes]
        if not all(
            type(x) in NUMBERS or isinstance(x, np.generic)
            for x in map(operands.__getitem__, inputs)
        ):
            return super().normalised(operands)
        return [
            np.asarray(x) if at in inputs and x is not None else x for at, x in enumerate(operands)
        ]

    def trace(self, types: Sequence[OperandType], convert: Conversion | None = None) -> Traced:
        snapshots = _snapshots_of_op.setdefault(self._op, Snapshots())
        graph, captured = record_on(types, self._record, Closure(snapshots.of, convert=convert))
        return Traced(graph, [each.array for each in captured.values()])

    def _record(self, *operands: Value | None) -> Values:
        count = len(operands) - len(self._keywords)
        named = list(zip(self._keywords, operands[count:], strict=True))
        keywords = self._op.schema.keywords(named, self._static)
        return as_outputs(self._op(*operands[:count], backend=self.backend, **keywords))
