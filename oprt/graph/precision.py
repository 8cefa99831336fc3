"""Where a kernel may cut corners, so that a value is one value for all its readers.

Kernels keep 16-bit values in float32, approximate their maths, and contract `a * b + c`. Two rules
keep that from showing:

- A value that leaves a kernel, or meets a step function, is rounded for all its readers.
- Nothing that leads to a step function is approximated or contracted.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from oprt.dtypes import DType
from oprt.graph import tracing
from oprt.graph.indexing import Access
from oprt.graph.ir import Binding, Graph, Node, Scalar, Value
from oprt.graph.primitives import Pointwise, Typing
from oprt.graph.tracing import Environment, Values, current_trace, repeat


def _unchanged(x: Value, *, dtype: DType) -> Typing:
    return Typing((x.dtype,), dtype)


BARRIER = Pointwise(
    "Barrier",
    _unchanged,
    lambda x, *, dtype: x,
    "x as `dtype`, unrounded. No contraction crosses it.",
    cuda="{}",
    instructions=0,
    bounds=lambda x: x,
)


class _Demand(NamedTuple):
    """What steps ask of their operands, and how far back."""

    passes: Callable[[Node], bool]  # From the node's result to its operands.
    is_waived: Callable[[Node], bool]  # For the steps inside the node.


# A matmul's operands are rounded, and its sums have no one order.
_EXACT = _Demand(lambda node: not node.op.is_matmul, lambda node: node.op.is_continuous)
# A maximum is one of its operands, so they are rounded with it.
_ROUNDED = _Demand(
    lambda node: node.op.selects, lambda node: node.op.is_continuous or node.op.picks_slope
)


def exact_values(graph: Graph, given: Iterable[Value] = (), has_steps: bool = True) -> set[Value]:
    """The `given` values, and all that leads to them or to a step, back to the nearest matmul."""
    return _upstream(graph, given, has_steps, _EXACT)


def in_primitives(graph: Graph, recomputed: Container[Value], exact: Container[Value]) -> Graph:
    """One kernel's work, with each rounding written as a cast.

    What is left may be approximated if it has 16 bits, and contracted if no barrier is in the way.
    """
    computed = [value for node in graph.nodes for value in node.outputs]
    elsewhere = [value for value in computed if value in recomputed]
    wanted = [value for value in computed if value in exact]
    return tracing.trace(
        lambda *inputs: _decompose(graph, inputs, graph.outputs, elsewhere, wanted, True),
        graph.inputs,
    )


def _decompose(
    graph: Graph,
    inputs: Values,
    leaving: Sequence[Value],
    recomputed: Sequence[Value],
    wanted_exact: Sequence[Value],
    has_steps: bool,
) -> Values:
    readers = collections.Counter([*graph.outputs, *recomputed])
    readers.update(value for node in graph.nodes for value in set(node.inputs))
    exact = exact_values(graph, wanted_exact, has_steps)
    stepped = _upstream(graph, (), has_steps, _ROUNDED)
    visible = _upstream(graph, [*leaving, *recomputed], has_steps, _ROUNDED)
    rounded = {value for value in visible if readers[value] > 1 and has_steps}
    for node in graph.nodes if has_steps else ():
        if _is_step(node) or (_widens(node) and node.outputs[0] in stepped):
            rounded.update(node.arrays)

    def settled(old: Value, new: Value) -> Value:
        producer = current_trace().producers.get(new)
        if producer is None or isinstance(producer.op, Access):
            return new
        if producer.builtin == "Cast" and new.dtype.is_half:
            return new
        if producer.builtin in ("Mul", "Cast") and (readers[old] > 1 or old in exact):
            new = _behind_barrier(new, new)
        if old in rounded and new.dtype.is_half:
            new = new.astype(DType.float32).astype(new.dtype)
        return new

    def of_body(node: Node, body: Graph, marked: Container[Value]) -> list[Value]:
        return [own for own, y in zip(body.outputs, node.outputs, strict=True) if y in marked]

    values = Environment(zip(graph.inputs, map(settled, graph.inputs, inputs), strict=True))
    for node in graph.nodes:
        operands = values.of(node.inputs)
        if body := node.body:
            marks = of_body(node, body, visible), (), of_body(node, body, exact)
            results = _decompose(body, operands, *marks, has_steps and not _ROUNDED.is_waived(node))
        elif node.outputs[0] in exact and (wider := _exact_dtype(node)):
            wide = [x if isinstance(x, Scalar) else x.astype(wider) for x in operands]
            results = (_behind_barrier(*repeat(node, tuple(wide)), *node.outputs),)
        else:
            results = repeat(node, operands)
        values.update(zip(node.outputs, map(settled, node.outputs, results), strict=True))
    return values.of(graph.outputs)


def _upstream(graph: Graph, given: Iterable[Value], has_steps: bool, demand: _Demand) -> set[Value]:
    """The `given` values and the operands of steps, followed back through the nodes that pass."""
    found = set(given)
    for node in reversed(graph.nodes):
        marks = [value in found for value in node.outputs]
        if node.body and not node.op.is_matmul:
            has_own_steps = has_steps and not demand.is_waived(node)
            if has_own_steps or any(marks):
                outputs = itertools.compress(node.body.outputs, marks)
                inner = _upstream(node.body, outputs, has_own_steps, demand)
                pairs = zip(node.inputs, node.body.inputs, strict=True)
                found.update(value for value, own in pairs if own in inner)
        elif (has_steps and _is_step(node)) or (any(marks) and demand.passes(node)):
            found.update(node.arrays)
    return found


def _is_step(node: Node) -> bool:
    truncates = node.builtin == "Cast" and not node.outputs[0].dtype.is_floating
    return node.op.is_step or truncates


def _widens(node: Node) -> bool:
    return node.builtin == "Cast" and node.inputs[0].dtype.is_half


def _exact_dtype(node: Node) -> DType | None:
    """The wider dtype that it must be worked out in to be exact, if there is one."""
    dtype = node.outputs[0].dtype
    if dtype is DType.float32 and node.op.misses_whole_results:
        return DType.float64
    return DType.float32 if dtype.is_half and node.op.may_be_approximated else None


def _behind_barrier(value: Value, like: Value) -> Value:
    binding = Binding((value,), ("x",), {"dtype": like.dtype})
    return current_trace().record(BARRIER, binding, [like], pointwise=True)[0]
