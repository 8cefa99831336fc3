"""Running one op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from oprt.arrays.lookup import library_of
from oprt.arrays.tensor import Tensor
from oprt.backends.registry import get_backend
from oprt.caching import BoundedCache
from oprt.errors import OprtError
from oprt.graph import seam
from oprt.graph.op import Op
from oprt.graph.registry import get_op, on_change, visible
from oprt.graph.tracing import frozen
from oprt.planner.explanation import Explanation
from oprt.runtime import dispatch
from oprt.runtime.bridge import is_being_compiled
from oprt.runtime.program import OpCall
from oprt.settings import this_thread

_programs: BoundedCache[Any, OpCall] = BoundedCache(4096)
on_change.append(_programs.clear)  # They would keep an op that has been replaced.


def run_op(
    name: str,
    /,
    *inputs: Any,
    backend: str | None = None,
    device: Any = None,
    out: Any = None,
    **attributes: Any,
) -> Any:
    """Run the op `name`, and return the same kind of array as was given.

    A named `backend` runs it or raises. `device` says where NumPy arrays and lists are computed.
    `out` takes the result; a pointwise op may be given one of its inputs.
    """
    op = visible[name] if type(name) is str and name in visible else get_op(name)
    if this_thread.trace is None:
        return evaluate(op, inputs, attributes, backend, device, out)
    return op(*inputs, backend=backend, device=device, out=out, **attributes)


def evaluate(
    op: Op,
    inputs: tuple[Any, ...],
    keywords: dict[str, Any],
    backend: str | None,
    device: Any,
    out: Any,
) -> Any:
    if is_being_compiled():
        from oprt.runtime.bridge.dynamo import call, call_between_graphs

        return (call if out is None else call_between_graphs)(
            op._token, inputs, {**keywords, "backend": backend, "device": device, "out": out}
        )
    try:
        program = _programs[
            (op, backend, len(inputs), *keywords) if keywords else (op, backend, len(inputs))
        ]
        operands = (*inputs, *keywords.values()) if keywords else inputs
    except (KeyError, TypeError):
        program, operands = program_for(op, inputs, keywords, backend)
    options, repeat = program.last_call
    if not (
        options is this_thread.options and device is out is None and (results := repeat(operands))
    ):
        results = dispatch.run(program, operands, device, () if out is None else _as_several(out))
    return results[0] if len(results) == 1 else tuple(results)


def explain_op(
    op: Op,
    /,
    *inputs: Any,
    backend: str | None = None,
    device: Any = None,
    out: Any = None,
    **keywords: Any,
) -> Explanation:
    program, operands = program_for(op, inputs, keywords, backend)
    return dispatch.explain(program, operands, device, () if out is None else _as_several(out))


def _as_several(out: Any) -> Sequence[Any]:
    return out if isinstance(out, tuple) and out else (out,)


def program_for(
    op: Op, inputs: tuple[Any, ...], keywords: dict[str, Any], backend: str | None
) -> tuple[OpCall, tuple[Any, ...]]:
    """Split the arguments into those that shape the graph, and the operands."""
    schema, count = op.schema, len(inputs)
    operands: dict[str, Any] = {}
    static: dict[str, Any] = {}
    try:
        inputs, keywords = schema.attributes_by_name(inputs, keywords)
        for name, value in keywords.items():
            attribute = schema.attributes.get(name)
            if attribute is None:
                schema.require_known(name)
            if attribute and attribute.kind is not float:
                static[name] = attribute.checked(value)
            else:
                operands[name] = value
    except OprtError as error:
        error.within(op.name)
        raise
    if backend is not None:
        get_backend(backend)
    # Where the names alone settle the program, this is the key that `evaluate` tries first.
    is_settled = (
        not static and count == len(inputs) and not (schema.by_position and schema.variadic)
    )
    key = (op, backend, count if is_settled else (frozen(static), len(inputs)), *operands)
    program = _programs.get(key) or _programs.add(key, OpCall(op, list(operands), static, backend))
    return program, (*inputs, *operands.values())


class _Evaluator:
    run = staticmethod(evaluate)

    @staticmethod
    def view(array: Any) -> Tensor:
        return library_of(array).view(array)


seam.evaluator = _Evaluator()
