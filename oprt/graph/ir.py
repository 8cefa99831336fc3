"""Values, nodes and graphs: the one representation of all work."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import operator
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from oprt.dtypes import DType, promote
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.operators import Operators
from oprt.graph.registry import builtins
from oprt.layout import Shape
from oprt.settings import this_thread

if TYPE_CHECKING:
    from oprt.graph.op import Op

Parameters = Sequence[bool | int | float]
SCALAR_DTYPES = {bool: DType.bool_, int: DType.int64, float: DType.float64}


def users_line() -> str:
    frame, libraries = sys._getframe(), ("oprt", "numpy", "scipy")
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in libraries:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def frozen(attribute: Any) -> Any:
    """A key for an attribute, under which 1, 1.0 and True differ."""
    if type(attribute) is Attributes:
        return attribute.key
    if isinstance(attribute, dict):
        return Attributes(attribute).key
    if isinstance(attribute, (list, tuple)):
        are_integers = {int}.issuperset(map(type, attribute))
        return tuple(attribute if are_integers else map(frozen, attribute))
    return type(attribute), attribute


class Attributes(dict[str, Any]):
    """A node's. Each pass hands them on, and so need not make their key again."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        super().__init__(attributes)
        self.key = tuple([(name, frozen(value)) for name, value in attributes.items()])


class Value(Operators):
    """An array in a graph: a shape and a dtype, but no contents. It equals only itself.

    Traced code holds a subclass, whose `==` compares elements.
    """

    __slots__ = ("dtype", "key", "ndim", "shape", "size", "weak")
    shape: Shape
    ndim: int
    size: int
    _serial = itertools.count()

    def __init__(self, shape: Shape, dtype: DType, weak: bool = False) -> None:
        self.shape, self.ndim, self.size = shape, len(shape), math.prod(shape)
        self.dtype = dtype
        self.weak = weak  # Whether it has its floats from Python numbers alone, as 0.1 * mask does.
        self.key: Hashable = next(self._serial)  # Equal keys mean equal contents.

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def __eq__(self, other: object) -> Any:
        return self is other

    def __ne__(self, other: object) -> Any:
        return self is not other

    __hash__ = object.__hash__

    def _op(self, name: str) -> Any:
        if this_thread.trace is None and not isinstance(self, Scalar):  # As in `accepts=`.
            self._has_no_contents()
        return builtins[name].emit

    def astype(self, dtype: Any) -> Any:
        # Most casts only make sure of a dtype, and so need not go the whole way.
        return self if dtype is self.dtype and not self.weak else super().astype(dtype)

    @property
    def _type(self) -> Hashable:
        """All that tracing can tell of it."""
        return self.shape, self.dtype, self.weak

    def _has_no_contents(self, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentTypeError(
            f"Python asked for the contents of {self!r} at {users_line()}, but they are not known "
            "while tracing. Use ops.where or np.where instead of `if`, and NumPy instead of math. "
            "To assign it to an array, make that one traced too, as by np.zeros(n, like=x)."
        )

    __bool__ = __float__ = __int__ = __index__ = __array__ = _has_no_contents


class Scalar(Value):
    """A number that the host works out from the call's parameters, and passes at launch.

    Scalars belong to no graph, and arithmetic on them alone records no node. A `literal` one is
    known while tracing, and is written into generated source.
    """

    __slots__ = ("_function", "_operands", "literal", "varies")

    def __init__(
        self,
        dtype: DType,
        function: Callable[..., Any],
        operands: Sequence[Scalar] = (),
        *,
        weak: bool,
        literal: bool = False,
        key: Hashable = None,
    ) -> None:
        """`function` takes the operands' numbers or, if there are none, the call's parameters."""
        super().__init__((), dtype, weak)
        self._function, self._operands, self.literal = function, operands, literal
        self.varies: bool = any(each.varies for each in operands)  # From one call to the next.
        if literal:
            with np.errstate(all="ignore"):
                number = self.evaluate(())
            self._function, self._operands = (lambda _: number), ()
            self.key = (dtype, weak, str(number))
        elif key is not None:  # A digest, as nested keys would grow with each operation.
            self.key = hashlib.sha256(
                repr((key, [each.key for each in operands])).encode()
            ).digest()

    @staticmethod
    def of(number: bool | int | float, *, key: Hashable = None) -> Scalar:
        """A literal or, with a `key`, a number that is passed at launch."""
        return _number(number, str(number), key)

    @staticmethod
    def of_size(size: int) -> Scalar:
        """It is passed at launch. As a literal, each size would compile."""
        return Scalar.of(size, key="size")

    @classmethod
    def parameter(cls, index: int, kind: type) -> Scalar:
        scalar = cls(SCALAR_DTYPES[kind], operator.itemgetter(index), weak=True, key=(index, kind))
        scalar.varies = True
        return scalar

    def evaluate(self, parameters: Parameters, known: dict[Scalar, Any] | None = None) -> Any:
        """The number, for one call. `known` holds those already worked out for it."""
        known, pending = {} if known is None else known, [self]
        while pending:
            scalar = pending[-1]
            if missing := [each for each in scalar._operands if each not in known]:
                pending += missing
            elif pending.pop() not in known:
                arguments = [known[each] for each in scalar._operands] or [parameters]
                known[scalar] = scalar._function(*arguments)
        return known[self]

    @property
    def _type(self) -> Hashable:
        return self.key

    def __repr__(self) -> str:
        return str(self.evaluate(())) if self.literal else f"<{self.dtype} scalar>"


@functools.lru_cache(maxsize=1024, typed=True)
def _number(number: bool | int | float, text: str, key: Hashable) -> Scalar:
    """`text` tells -0.0 from 0.0."""
    dtype, key = SCALAR_DTYPES[type(number)], key and (key, text)
    return Scalar(dtype, lambda _: number, weak=True, literal=key is None, key=key)


def held_in(dtype: DType, number: Any) -> Any:
    """`number` as a NumPy scalar. An integer that does not fit is an error, never wrapped."""
    try:
        return dtype.numpy.type(number if dtype.is_floating else int(number))
    except OverflowError:
        raise ArgumentValueError(
            f"the number {number} does not fit in {dtype}. Cast the array."
        ) from None


def common_dtype(*values: Value) -> DType:
    """Weak values adopt the dtype of the floating array that they meet."""
    strong = {value.dtype for value in values if not value.weak}
    if len(strong) == 1 and (dtype := next(iter(strong))).is_floating:
        return dtype
    if not strong and not all(isinstance(value, Scalar) for value in values):
        return DType.float32
    return promote(strong, [value.dtype for value in values if value.weak])


class Check(NamedTuple):
    """A condition on the call's parameters. `message` has one {} for each of `shown`."""

    condition: Scalar
    message: str
    shown: tuple[Scalar, ...]

    def enforce(self, parameters: Parameters) -> None:
        if not self.condition.evaluate(parameters):
            numbers = [scalar.evaluate(parameters) for scalar in self.shown]
            raise ArgumentValueError(self.message.format(*numbers))


class Binding(NamedTuple):
    """A call's tensors and float attributes, the parameter that each fills, and the rest."""

    operands: tuple[Any, ...]
    names: tuple[str, ...]
    attributes: Mapping[str, Any]


@dataclass(eq=False, slots=True)
class Origin:
    """The call that a node stems from: the op's name, and the backend that it asked for."""

    name: str
    backend: str | None = None


@dataclass(eq=False, slots=True)  # Not frozen, which would make it four times slower to build.
class Node:
    """One use of an op.

    `inputs` holds the tensors and then the float attributes, and `names` the parameter that each
    fills. `attributes` holds the others. A composite's `body` is its formula, traced.
    """

    op: Op
    inputs: tuple[Value, ...]
    names: tuple[str, ...]
    attributes: Mapping[str, Any]
    outputs: tuple[Value, ...]
    body: Graph | None = None
    pointwise: bool = False
    origin: Origin = field(default_factory=lambda: Origin(""))
    arrays: list[Value] = field(init=False, repr=False)  # The inputs that live in memory.
    primitives: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.arrays = [value for value in self.inputs if type(value) is not Scalar]
        self.primitives = self.body.primitives if self.body else 1

    @property
    def builtin(self) -> str | None:
        """The op's name, or None for a user's op, which may have a built-in's name."""
        return self.op.name if self.op.builtin else None

    @property
    def operands(self) -> tuple[Value, ...]:
        """The inputs that fill a parameter. The others, which come last, its body closes over."""
        return self.inputs[: len(self.names) - self.names.count("")]

    @property
    def is_all_builtin(self) -> bool:
        """A built-in op may call a user's op by name, as an epilogue does."""
        return self.op.builtin and (self.body is None or self.body.is_all_builtin)

    @property
    def convolves(self) -> bool:
        return self.op.is_convolution or bool(self.body and self.body.convolves)

    def argument(self, name: str) -> Any:
        """The value of one input or attribute, or None if it was left out."""
        if name in self.names:
            return self.inputs[self.names.index(name)]
        return self.attributes.get(name)


class _Numbers(dict[Value, Hashable]):
    """A graph's own values are known by their places in it, and others by their keys."""

    def __missing__(self, value: Value) -> Hashable:
        return (value.key,)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run. Immutable."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    checks: tuple[Check, ...] = field(default=(), repr=False)

    @functools.cached_property
    def primitives(self) -> int:
        return sum(node.primitives for node in self.nodes)

    @functools.cached_property
    def is_all_builtin(self) -> bool:
        return all(node.is_all_builtin for node in self.nodes)

    @functools.cached_property
    def convolves(self) -> bool:
        return any(node.convolves for node in self.nodes if not node.pointwise)

    @functools.cached_property
    def producers(self) -> Mapping[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @functools.cached_property
    def structure(self) -> Hashable:
        """Equal for graphs that do the same work. It is the key of whatever is derived from one."""
        made = [*self.inputs, *[value for node in self.nodes for value in node.outputs]]
        numbers = _Numbers({v: at for at, v in enumerate(made) if type(v) is not Scalar})
        nodes = [
            (
                # A formula is known by its traced body, since transforms make their ops afresh.
                (node.op.name, node.op.builtin, node.body.structure) if node.body else node.op,
                node.names,
                frozen(node.attributes),
                node.origin.backend,
                *map(numbers.__getitem__, node.inputs),
            )
            for node in self.nodes
        ]
        checks = tuple([(check.condition.key, check.message) for check in self.checks])
        types = tuple([value._type for value in made])
        outputs = tuple(map(numbers.__getitem__, self.outputs))
        return frozenset([(types, len(self.inputs), *nodes, outputs, checks)])  # It keeps its hash.

    def needed_for(self, wanted: Iterable[Value], given: Collection[Value] = ()) -> list[Node]:
        """The nodes that compute `wanted`, when the `given` values are at hand."""
        known = set(given)
        live = set(wanted) - known
        needed = []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs):
                needed.append(node)
                live.update(set(node.inputs) - known if known else node.inputs)
        return needed[::-1]

    def pruned(self) -> Graph:
        return Graph(self.inputs, tuple(self.needed_for(self.outputs)), self.outputs, self.checks)

    def free_values(self) -> list[Value]:
        """The arrays that the graph uses but neither receives nor computes."""
        used = [value for node in self.nodes for value in node.inputs] + list(self.outputs)
        known = {*self.inputs, *[value for node in self.nodes for value in node.outputs]}
        return [v for v in dict.fromkeys(used) if v not in known and not isinstance(v, Scalar)]

    def __str__(self) -> str:
        names: dict[Hashable, str] = {}

        def name(value: Value) -> str:
            if isinstance(value, Scalar) and value.literal:
                return repr(value)
            prefix = "s" if isinstance(value, Scalar) else "v"
            return names.setdefault(value.key, f"{prefix}{len(names)}")

        def declared(values: Iterable[Value]) -> str:
            return ", ".join(f"{name(value)}: {value!r}" for value in values)

        lines = [f"graph({declared(self.inputs)}):"]
        for node in self.nodes:
            settings = [f"{key}={value!r}" for key, value in node.attributes.items()]
            arguments = ", ".join([*map(name, node.inputs), *settings])
            lines.append(f"  {declared(node.outputs)} = {node.op.name}({arguments})")
        lines.append(f"  return {', '.join(map(name, self.outputs))}")
        return "\n".join(lines)
