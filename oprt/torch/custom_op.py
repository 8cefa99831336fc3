"""oprt inside torch.compile: one custom op, whose second argument names the work."""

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
from oprt.torch.sizes import Rule, shapes_by, size_rule
from oprt.torch.work import Tensors, Work, example_size, gradients


@dataclass
class Entry:
    work: Work
    rule: Rule | None = None  # If its sizes may change.


class _Entries(list[Entry]):
    """Those of one owner, as its attribute. They mean nothing to another process."""

    def __reduce__(self) -> Any:
        return list, ()


# A key is never used by another process, whose graph torch's disk cache would take for this one's.
entries: weakref.WeakValueDictionary[str, Entry] = weakref.WeakValueDictionary()
_ownerless = _Entries()


def apply(work: Work, tensors: Tensors, lease: Any = None) -> Tensors:
    """torch keeps a graph for ever, so its entry lives only as long as the work's owner.

    Such work has one more result, an empty tensor that holds the owner. The backward pass takes
    this lease as an argument, and so torch keeps it for as long as that pass may run.
    """
    if torch.__version__ < "2.7":
        raise MissingPackageError(
            f"{work.program.name}: under torch.compile, oprt needs torch 2.7 or later, got "
            f"{torch.__version__}. Upgrade torch, or run this call uncompiled."
        )
    if torch.compiler.is_exporting():
        raise ArgumentValueError("torch.export cannot save an oprt call. Use oprt.onnx.save.")
    entries[key := f"{work.program.name}-{uuid.uuid4().hex}"] = entry = Entry(work)
    if work.owner is None:
        _ownerless.append(entry)
    else:
        vars(work.owner)["_compiled"] = _Entries([*vars(work.owner).get("_compiled", ()), entry])
    results: Tensors = custom_op(list(tensors), key, lease)
    return results if work.owner is None else results[:-1]


def _entry(key: str) -> Entry:
    if (entry := entries.get(key)) is None:
        raise ArgumentValueError(
            f"{key.rpartition('-')[0]}: it was deleted while a compiled graph still needed it. "
            "Keep a reference to it until the backward pass has run."
        )
    return entry


def _new_lease(tensors: Tensors) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=tensors[0].device)


def _run(tensors: Tensors, key: str, lease: Any) -> list[Any]:
    entry, debug = _entry(key), this_thread.options.debug
    work = entry.work
    if debug != work.options.debug:  # It must be able to examine a model that is already compiled.
        work = replace(work, options=work.options._replace(debug=debug))
    with torch.no_grad():
        results = work.run(tensors)
    if entry.rule and [list(y.shape) for y in results] != shapes_by(entry.rule, tensors):
        raise ArgumentValueError(
            f"{work.program.name}: its results' sizes do not follow its inputs' as they did when "
            "it was compiled. Compile with dynamic=False."
        )
    if work.owner is not None:
        results.append(_new_lease(tensors))
        results[-1].owner = work.owner
    return results


def _outputs(tensors: Tensors, key: str, lease: Any) -> list[Any]:
    """Empty tensors, laid out as the real plan lays its results out."""
    entry, device = _entry(key), device_name(tensors[0].device)
    work = entry.work
    rule = size_rule(work, tensors)
    if any(isinstance(size, torch.SymInt) for x in tensors for size in x.shape):
        entry.rule = rule
    operands: list[Any] = work.types(tensors)
    for at, x in enumerate(tensors):
        strides = tuple(map(example_size, x.stride()))
        operands[at] = Tensor(0, operands[at]._replace(strides=strides, device=device), None, None)
    _, plan = Signature(work.program, operands, [], TENSORS, device, work.options).prepare(())
    results = [
        torch.empty_permuted(
            shape,
            memory_order(value.shape, strides),
            dtype=getattr(torch, value.dtype),
            device=tensors[0].device,
        )
        for shape, (value, strides) in zip(shapes_by(rule, tensors), plan.outputs, strict=True)
    ]
    return results if work.owner is None else [*results, _new_lease(tensors)]


def _save(ctx: Any, inputs: Any, output: Any) -> None:  # torch passes these by name.
    tensors, ctx.key, _ = inputs
    ctx.save_for_backward(*tensors, None if _entry(ctx.key).work.owner is None else output[-1])
    ctx.set_materialize_grads(False)


def _backward(context: Any, cotangents: Tensors) -> tuple[Any, None, None]:
    *tensors, lease = context.saved_tensors
    work, wanted = _entry(context.key).work, context.needs_input_grad[0]
    graph, leased = work.traced(tensors).graph, functools.partial(apply, lease=lease)
    cotangents = cotangents[: len(graph.outputs)]
    return gradients(leased, work, graph, tensors, wanted, cotangents), None, None


_SCHEMA = "(Tensor[] tensors, str key, Tensor? lease) -> Tensor[]"
custom_op = torch.library.custom_op("oprt::run", _run, mutates_args=(), schema=_SCHEMA)
custom_op.register_fake(_outputs)
custom_op.register_autograd(_backward, setup_context=_save)
