"""Running one op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from oprt.api.torch_hooks import intercept, is_being_compiled, without_gradients
from oprt.arrays.lookup import library_of
from oprt.arrays.tensor import Tensor
from oprt.backends.registry import get_backend
from oprt.errors import OprtError
from oprt.graph import seam
from oprt.graph.ir import frozen
from oprt.graph.op import Op
from oprt.graph.registry import get_op, visible
from oprt.picking import picker
from oprt.planner.explanation import Explanation
from oprt.runtime.caches import op_programs as _known
from oprt.runtime.dispatch import explain, run
from oprt.runtime.program import OpProgram
from oprt.settings import this_thread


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
        from oprt.torch.dynamo import call, call_between_graphs

        return (call if out is None else call_between_graphs)(
            op._token, inputs, {**keywords, "backend": backend, "device": device, "out": out}
        )
    arguments = (*inputs, *keywords.values()) if keywords else inputs
    try:
        form = _known[
            (op, backend, len(inputs), *keywords) if keywords else (op, backend, len(inputs))
        ]
        if (program := form.program) is None:
            program = _known[form, frozen(form.static_in(arguments))]
            arguments = form.operands_in(arguments)
    except (KeyError, TypeError):
        program, arguments = program_for(op, inputs, keywords, backend)
    results = run(program, arguments, device, () if out is None else _as_several(out), intercept)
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
    with without_gradients():
        return explain(program, operands, device, () if out is None else _as_several(out))


def _as_several(out: Any) -> Sequence[Any]:
    return out if isinstance(out, tuple) and out else (out,)


class _Form:
    """One way to write a call of an op: which arguments are operands, and which shape its graph."""

    def __init__(self, count: int, static: Sequence[int]) -> None:
        self.operands_in = picker([at for at in range(count) if at not in static])
        self.static_in = picker(static)
        self.program: OpProgram | None = None  # If no argument shapes the graph.


def program_for(
    op: Op, inputs: tuple[Any, ...], keywords: dict[str, Any], backend: str | None
) -> tuple[OpProgram, tuple[Any, ...]]:
    """The program, and its operands. `evaluate` finds both at once the next time."""
    schema, written = op.schema, (op, backend, len(inputs), *keywords)
    static: dict[str, Any] = {}
    try:
        inputs, keywords = schema.attributes_by_name(inputs, keywords)
        for name, value in keywords.items():
            if (attribute := schema.attributes.get(name)) is None:
                schema.require_known(name)
            elif attribute.kind is not float:
                static[name] = attribute.checked(value)
    except OprtError as error:
        error.within(op.name)
        raise
    if backend is not None:
        get_backend(backend)
    names = [name for name in keywords if name not in static]
    key = (op, backend, (frozen(static), len(inputs)), *names)
    program = _known.find_or_add(key, lambda: OpProgram(op, names, static, backend))

    if not (schema.by_position and schema.variadic):  # Its operands may come in a list.
        places = [at for at, name in enumerate(keywords, len(inputs)) if name in static]
        form = _known.find_or_add(written, lambda: _Form(len(inputs) + len(keywords), places))
        if not static:
            form.program = program
        elif all(static[name] is keywords[name] for name in static):
            _known.add((form, frozen(list(static.values()))), program)
    return program, (*inputs, *map(keywords.__getitem__, names))


class _Evaluator:
    run = staticmethod(evaluate)

    @staticmethod
    def view(array: Any) -> Tensor:
        return library_of(array).view(array)


seam.evaluator = _Evaluator()
