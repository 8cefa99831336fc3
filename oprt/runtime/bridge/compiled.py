"""oprt inside torch.compile: one custom op, whose second argument names the work."""

from __future__ import annotations

import contextlib
import uuid
from typing import Any

import torch

from oprt.arrays.devices import device_name
from oprt.arrays.lookup import TENSORS
from oprt.arrays.tensor import Tensor
from oprt.errors import OprtError
from oprt.layout import Shape, memory_order
from oprt.runtime.bridge import rules
from oprt.runtime.bridge.rules import Tensors, Work, example_size
from oprt.runtime.site import Site, trace_of

# A compiled graph may run at any later time, so these are kept. A key is never used by another
# process, whose graph torch's disk cache would otherwise take for this one's.
works: dict[str, Work] = {}


def apply(work: Work, tensors: Tensors) -> Tensors:
    results: Tensors = custom_op(list(tensors), key_for(work))
    return results


def key_for(work: Work) -> str:
    key = f"{work.program.name}-{uuid.uuid4().hex}"
    works[key] = work
    return key


def _run(tensors: Tensors, key: str) -> list[Any]:
    with torch.no_grad():
        return works[key].run(tensors)


def _outputs(tensors: Tensors, key: str) -> list[Any]:
    """Empty tensors, laid out as the real plan lays its results out."""
    work, device = works[key], device_name(tensors[0].device)
    operands: list[Any] = work.types(tensors, example_size)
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
        for shape, (value, strides) in zip(
            _symbolic_shapes(work, tensors), plan.outputs, strict=True
        )
    ]


def _symbolic_shapes(work: Work, tensors: Tensors) -> list[list[Any]]:
    """oprt traces plain sizes. Tripling a symbol shows which sizes are multiples of it."""

    def shapes_with_tripled(name: str | None) -> list[Shape]:
        types = work.types(tensors, lambda n: example_size(n) * (3 if str(n) == name else 1))
        return [value.shape for value in trace_of(work.program, types).graph.outputs]

    plain = shapes_with_tripled(None)
    shapes: list[list[Any]] = [list(shape) for shape in plain]
    places = [(at, axis) for at, shape in enumerate(plain) for axis in range(len(shape))]
    symbols = {str(n): n for x in tensors for n in x.shape if isinstance(n, torch.SymInt)}
    for name, symbol in symbols.items():
        size = example_size(symbol)
        with contextlib.suppress(OprtError, IndexError):
            tripled = shapes_with_tripled(name)
            changed = [(at, axis) for at, axis in places if tripled[at][axis] != plain[at][axis]]
            if all(
                tripled[at][axis] == 3 * plain[at][axis] and plain[at][axis] % size == 0
                for at, axis in changed
            ):
                for at, axis in changed:
                    shapes[at][axis] = shapes[at][axis] // size * symbol
                continue
        int(symbol)  # Pins it: another size will compile again.
    return shapes


def _save(ctx: Any, inputs: Any, output: Any) -> None:  # torch passes these by name.
    tensors, ctx.key = inputs
    ctx.save_for_backward(*tensors)


def _backward(context: Any, cotangents: Tensors) -> tuple[Any, None]:
    work, wanted = works[context.key], context.needs_input_grad[0]
    return rules.gradients(apply, work, context.saved_tensors, wanted, cotangents), None


def _batched(_: Any, axes: Any, tensors: Tensors, key: str) -> tuple[Any, Any]:
    results = rules.batched(apply, works[key], tensors, axes[0])
    return results, [0] * len(results)


custom_op = torch.library.custom_op(
    "oprt::run", _run, mutates_args=(), schema="(Tensor[] tensors, str key) -> Tensor[]"
)
custom_op.register_fake(_outputs)
custom_op.register_autograd(_backward, setup_context=_save)
custom_op.register_vmap(_batched)
