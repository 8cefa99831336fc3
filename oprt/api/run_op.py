"""Running one op."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oprt.api.torch_hooks import intercept, is_being_compiled, without_gradients
from oprt.arrays.lookup import library_of
from oprt.arrays.tensor import Tensor
from oprt.backends.registry import get_backend
from oprt.errors import OprtError
from oprt.graph import seam
from oprt.graph.ir import frozen
from oprt.graph.op import Op
from oprt.graph.registry import NEWER_NAMES, get_op, visible
from oprt.planner.explanation import Explanation
from oprt.runtime.caches import latest_op_calls, op_programs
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
    # `get_op` may load plugins, which torch.compile cannot follow.
    is_settled = type(name) is str and (name not in NEWER_NAMES or is_being_compiled())
    op = visible[name] if is_settled and name in visible else get_op(name)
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
    # Most calls are written like the op's last one, and that is quicker to confirm than to look up.
    program, last = None, latest_op_calls.get(op)
    if last and last.positional == len(inputs) and last.named == len(keywords):
        try:
            program, operands = last.program, inputs[: last.inputs]
            for at, value in last.static:
                if (keywords[at] if type(at) is str else inputs[at]) is not value:
                    program = None
            for at in last.operands:
                operands += (keywords[at] if type(at) is str else inputs[at],)
        except KeyError:
            program = None
    if program is None or program.backend != backend:
        program, operands = program_for(op, inputs, keywords, backend)
    results = run(program, operands, device, () if out is None else _as_several(out), intercept)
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


@dataclass(slots=True)
class _CallPattern:
    """One way to write a call of an op. Each argument is at a position or at a keyword."""

    program: OpProgram
    positional: int | None  # None if the arguments' identities would not confirm the pattern.
    named: int
    inputs: int  # Those of the positional arguments that are not attributes.
    static: list[tuple[Any, Any]]  # Where each attribute that shapes the graph is, and its value.
    operands: list[Any]  # Where the rest are.


def program_for(
    op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], backend: str | None
) -> tuple[OpProgram, tuple[Any, ...]]:
    """The program, and its operands."""
    schema, static = op.schema, {}
    try:
        inputs, keywords = operands, _ = schema.attributes_by_name(args, kwargs)
        for name, value in keywords.items():
            if name in schema.attributes and schema.attributes[name].kind is not float:
                # A tensor of sizes hashes by identity, which would hide a change to its contents.
                is_array = op.builtin and hasattr(type(value), "__dlpack__")
                static[name] = value.tolist() if is_array else value
            else:
                operands += (value,)
        if (formula := schema.formula) and callable(function := static.get(formula.name)):
            static[formula.name], captured = formula.kind.outside_a_trace(formula.name, function)
            operands += captured
        key = (op, backend, len(kwargs), len(inputs), *keywords, *map(frozen, static.values()))
        try:
            pattern = op_programs[key]
        except (KeyError, TypeError):
            names = [name for name in keywords if name not in static]
            program = _checked_program(op, len(inputs), names, static, backend)
            moved = (name for name in keywords if name not in kwargs)
            at = {name: place for place, name in enumerate(moved, len(inputs))}
            places = [(at.get(name, name), value) for name, value in static.items()]
            pattern = _CallPattern(
                program, None, len(kwargs), len(inputs), places, [at.get(n, n) for n in names]
            )
            with contextlib.suppress(TypeError):  # An array has no key, and a list may be changed.
                op_programs.add(key, pattern)
                hash(tuple(static.values()))
                pattern.positional = None if schema.by_position and schema.variadic else len(args)
    except OprtError as error:
        error.within(op.name)
        raise
    latest_op_calls.add(op, pattern)
    return pattern.program, operands


def _checked_program(
    op: Op, inputs: int, names: list[str], static: dict[str, Any], backend: str | None
) -> OpProgram:
    for name in names:
        op.schema.require_known(name)
    static = {name: op.schema.attributes[name].checked(value) for name, value in static.items()}
    static |= {name: copy.deepcopy(x) for name, x in static.items() if isinstance(x, list | dict)}
    if backend is not None:
        get_backend(backend)
    key = (op, backend, (frozen(static), inputs), *names)
    program: OpProgram = op_programs.find_or_add(key, lambda: OpProgram(op, names, static, backend))
    return program


class _Evaluator:
    run = staticmethod(evaluate)

    @staticmethod
    def view(array: Any) -> Tensor:
        return library_of(array).view(array)


seam.evaluator = _Evaluator()
