"""oprt inside torch.compile: one custom op, whose second argument names the work."""

from __future__ import annotations

import uuid
from dataclasses import replace
from typing import Any

import torch

from oprt.arrays.devices import device_name
from oprt.arrays.lookup import TENSORS
from oprt.arrays.tensor import Tensor
from oprt.errors import ArgumentValueError
from oprt.layout import memory_order
from oprt.runtime.bridge import rules
from oprt.runtime.bridge.rules import Tensors, Work, example_size
from oprt.runtime.bridge.sizes import Rule, shapes_by, size_rule
from oprt.runtime.site import Site
from oprt.settings import this_thread

# A compiled graph may run at any later time, so these are kept. A key is never used by another
# process, whose graph torch's disk cache would otherwise take for this one's.
works: dict[str, Work] = {}
_rules: dict[str, Rule] = {}  # For those whose sizes may change.


def apply(work: Work, tensors: Tensors) -> Tensors:
    if torch.compiler.is_exporting():
        raise ArgumentValueError("torch.export cannot save an oprt call. Use oprt.onnx.save.")
    works[key := f"{work.program.name}-{uuid.uuid4().hex}"] = work
    results: Tensors = custom_op(list(tensors), key)
    return results


def _run(tensors: Tensors, key: str) -> list[Any]:
    work, debug = works[key], this_thread.options.debug
    if debug != work.options.debug:  # It must be able to examine a model that is already compiled.
        work = replace(work, options=work.options._replace(debug=debug))
    with torch.no_grad():
        results = work.run(tensors)
    if key in _rules and [list(y.shape) for y in results] != shapes_by(_rules[key], tensors):
        raise ArgumentValueError(
            f"{work.program.name}: its results' sizes do not follow its inputs' as they did when "
            "it was compiled. Compile with dynamic=False."
        )
    return results


def _outputs(tensors: Tensors, key: str) -> list[Any]:
    """Empty tensors, laid out as the real plan lays its results out."""
    work, device = works[key], device_name(tensors[0].device)
    rule = size_rule(work, tensors)
    if any(isinstance(size, torch.SymInt) for x in tensors for size in x.shape):
        _rules[key] = rule
    operands: list[Any] = work.types(tensors)
    for at, x in enumerate(tensors):
        strides = tuple(map(example_size, x.stride()))
        operands[at] = Tensor(0, operands[at]._replace(strides=strides, device=device), None, None)
    _, plan = Site(work.program, operands, [], TENSORS, device, work.options).prepare(())
    return [
        torch.empty_permuted(
            shape,
            memory_order(value.shape, strides),
            dtype=getattr(torch, value.dtype),
            device=tensors[0].device,
        )
        for shape, (value, strides) in zip(shapes_by(rule, tensors), plan.outputs, strict=True)
    ]


def _save(ctx: Any, inputs: Any, output: Any) -> None:  # torch passes these by name.
    tensors, ctx.key = inputs
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _backward(context: Any, cotangents: Tensors) -> tuple[Any, None]:
    work, tensors, wanted = works[context.key], context.saved_tensors, context.needs_input_grad[0]
    return rules.gradients(
        apply, work, work.traced(tensors).graph, tensors, wanted, cotangents
    ), None


custom_op = torch.library.custom_op(
    "oprt::run", _run, mutates_args=(), schema="(Tensor[] tensors, str key) -> Tensor[]"
)
custom_op.register_fake(_outputs)
custom_op.register_autograd(_backward, setup_context=_save)
