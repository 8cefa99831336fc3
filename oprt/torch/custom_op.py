"""oprt inside torch.compile: one custom op, whose second argument names the program."""

from __future__ import annotations

import functools
import uuid
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch

from oprt.arrays.devices import device_name
from oprt.arrays.lookup import TENSORS
from oprt.arrays.tensor import Tensor
from oprt.errors import ArgumentValueError, MissingPackageError
from oprt.layout import memory_order
from oprt.runtime.signature import Signature
from oprt.settings import this_thread
from oprt.torch.bound_program import (
    BoundProgram,
    Tensors,
    example_size,
    gradients_by_recomputing,
    gradients_from_residuals,
)
from oprt.torch.programs import Forward
from oprt.torch.sizes import Rule, shapes_by, size_rule


@dataclass
class Entry:
    bound: BoundProgram
    rule: Rule | None = None  # If its sizes may change.


class _Entries(list[Entry]):
    """Those of one owner, as its attribute. They mean nothing to another process."""

    def __reduce__(self) -> Any:
        return list, ()


# A key is never used by another process, whose graph torch's disk cache would take for this one's.
entries: weakref.WeakValueDictionary[str, Entry] = weakref.WeakValueDictionary()
_ownerless = _Entries()


def apply(bound: BoundProgram, tensors: Tensors, keepalive: Any = None) -> Tensors:
    """torch keeps a graph for ever, so its entry lives only as long as the program's owner.

    If it has an owner, one more result is an empty tensor that holds it. The backward pass takes
    this `keepalive` as an argument, and so torch keeps it for as long as that pass may run.
    """
    if torch.__version__ < "2.7":
        raise MissingPackageError(
            f"{bound.program.name}: under torch.compile, oprt needs torch 2.7 or later, got "
            f"{torch.__version__}. Upgrade torch, or run this call uncompiled."
        )
    # At another size the trace may differ, and with it the residuals that the graph must hold.
    needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if needs_gradients and not _has_symbolic_sizes(tensors):
        bound = bound.with_residuals(tensors)
    entries[key := f"{bound.program.name}-{uuid.uuid4().hex}"] = entry = Entry(bound)
    if bound.owner is None:
        _ownerless.append(entry)
    else:
        vars(bound.owner)["_compiled"] = _Entries([*vars(bound.owner).get("_compiled", ()), entry])
    results: Tensors = custom_op(list(tensors), key, keepalive)
    if isinstance(bound.program, Forward):
        return results[: bound.program.output_count]
    return results if bound.owner is None else results[:-1]


def _has_symbolic_sizes(tensors: Tensors) -> bool:
    return any(isinstance(size, torch.SymInt) for x in tensors for size in x.shape)


def _entry(key: str) -> Entry:
    if (entry := entries.get(key)) is None:
        raise ArgumentValueError(
            f"{key.rpartition('-')[0]}: it was deleted while a compiled graph still needed it. "
            "Keep a reference to it until the backward pass has run."
        )
    return entry


def _new_keepalive(tensors: Tensors) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=tensors[0].device)


def _run(tensors: Tensors, key: str, keepalive: Any) -> list[Any]:
    entry, debug = _entry(key), this_thread.options.debug
    bound = entry.bound
    if debug != bound.options.debug:  # It must be able to examine a model that is already compiled.
        bound = replace(bound, options=bound.options._replace(debug=debug))
    with torch.no_grad():
        results = bound.run(tensors)
    if entry.rule and [list(y.shape) for y in results] != shapes_by(entry.rule, tensors):
        raise ArgumentValueError(
            f"{bound.program.name}: its results' sizes do not follow its inputs' as they did when "
            "it was compiled. Compile with dynamic=False."
        )
    if bound.owner is not None:
        results.append(_new_keepalive(tensors))
        results[-1].owner = bound.owner
    return results


def _outputs(tensors: Tensors, key: str, keepalive: Any) -> list[Any]:
    """Empty tensors, laid out as the real plan lays its results out."""
    entry, device = _entry(key), device_name(tensors[0].device)
    bound = entry.bound
    rule = size_rule(
        lambda size_of: [y.shape for y in bound.traced(tensors, size_of).graph.outputs], tensors
    )
    if _has_symbolic_sizes(tensors):
        entry.rule = rule
    operands: list[Any] = bound.types(tensors)
    for at, x in enumerate(tensors):
        strides = tuple(map(example_size, x.stride()))
        operands[at] = Tensor(0, operands[at]._replace(strides=strides, device=device), None, None)
    _, plan = Signature(bound.program, operands, [], TENSORS, device, bound.options).prepare(())
    results = [
        torch.empty_permuted(
            shape,
            memory_order(value.shape, strides),
            dtype=getattr(torch, value.dtype),
            device=tensors[0].device,
        )
        for shape, (value, strides) in zip(shapes_by(rule, tensors), plan.outputs, strict=True)
    ]
    return results if bound.owner is None else [*results, _new_keepalive(tensors)]


def _save(ctx: Any, inputs: Any, output: Any) -> None:  # torch passes these by name.
    tensors, ctx.key, _ = inputs
    bound = _entry(ctx.key).bound
    results, keepalive = (output, None) if bound.owner is None else (output[:-1], output[-1])
    ctx.count = bound.program.output_count if isinstance(bound.program, Forward) else len(results)
    ctx.save_for_backward(*tensors, *results[ctx.count :], keepalive)
    ctx.set_materialize_grads(False)


def _backward(context: Any, cotangents: Tensors) -> tuple[Any, None, None]:
    *saved, keepalive = context.saved_tensors
    bound, cotangents = _entry(context.key).bound, cotangents[: context.count]
    run = functools.partial(apply, keepalive=keepalive)
    if isinstance(bound.program, Forward):
        return gradients_from_residuals(run, bound, saved, cotangents), None, None
    graph, wanted = bound.traced(saved).graph, context.needs_input_grad[0]
    return gradients_by_recomputing(run, bound, graph, saved, wanted, cotangents), None, None


_SCHEMA = "(Tensor[] tensors, str key, Tensor? keepalive) -> Tensor[]"
custom_op = torch.library.custom_op("oprt::run", _run, mutates_args=(), schema=_SCHEMA)
custom_op.register_fake(_outputs)
custom_op.register_autograd(_backward, setup_context=_save)
