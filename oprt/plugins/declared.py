"""Ops that have no formula, only kernels."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oprt.backends.registry import REFERENCE
from oprt.dtypes import DType, as_dtype, as_result_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph import registry
from oprt.graph.ir import Binding, Origin, Value
from oprt.graph.op import Op, Primitive
from oprt.graph.tracing import Values, current_trace
from oprt.layout import checked_shape
from oprt.ops.define import register_users_op
from oprt.pickling import reduced
from oprt.plugins.functions import register_kernel

_is_judging = contextvars.ContextVar("judging", default=False)


@contextlib.contextmanager
def judging() -> Iterator[None]:
    """For `check`: declared ops run as their references, whose arrays may not just broadcast."""
    outer = _is_judging.set(True)
    try:
        yield
    finally:
        _is_judging.reset(outer)


class Declared(Primitive):
    is_worth_saving = True  # It has a kernel of its own, which nothing could hide in another.
    has_reference = False

    def __reduce_ex__(self, protocol: Any) -> Any:
        # By name, as a copy would have no kernels.
        return reduced(self, self.function, (registry.get_op, (self.name,)))

    def _record(self, binding: Binding) -> Values:
        returned = self._call_function(binding)
        is_several = isinstance(returned, tuple | list) and not _is_shape_and_dtype(returned)
        results = returned if is_several else [returned]
        if not (results and all(isinstance(r, Value) or _is_shape_and_dtype(r) for r in results)):
            raise ArgumentTypeError(
                "a shape rule returns an input or (shape, dtype), or a tuple of them, "
                f"got {returned!r}."
            )
        outputs = [
            r if isinstance(r, Value) else Value(checked_shape(r[0]), as_result_dtype(r[1]))
            for r in results
        ]
        with current_trace().within(Origin(self.name, REFERENCE if _is_judging.get() else None)):
            return current_trace().record(self, binding, outputs)


def _is_shape_and_dtype(result: Any) -> bool:
    is_pair = isinstance(result, tuple) and len(result) == 2
    return is_pair and not (isinstance(result[0], Value) or isinstance(result[1], Value | tuple))


def _as_kernel(reference: Callable[..., Any], input_count: int) -> Callable[..., None]:
    """Like every other kernel, it computes 16-bit floats in float32, and rounds once."""

    def on_cpu(*arrays: Any, **attributes: Any) -> None:
        inputs = [
            x.astype(np.float32) if x is not None and as_dtype(x.dtype).is_half else x
            for x in arrays[:input_count]
        ]
        outputs, returned = arrays[input_count:], reference(*inputs, **attributes)
        is_several = len(outputs) > 1 and isinstance(returned, tuple | list)
        results = returned if is_several else [returned]
        if len(results) != len(outputs):
            raise ArgumentTypeError(
                f"the shape rule has {len(outputs)} results, and the reference {len(results)}. "
                "Return a tuple with an array for each."
            )
        for output, result in zip(outputs, results, strict=True):
            if _is_judging.get() and getattr(result, "size", output.size) != output.size:
                raise ArgumentValueError(
                    f"the shape rule gives {output.shape}, and the reference {result.shape}. "
                    "If it is meant to broadcast, use np.broadcast_to."
                )
            output[...] = result

    return on_cpu


def declare_op(
    name: str, *, reference: Callable[..., Any] | None = None, batches: bool = False
) -> Callable[[Callable[..., Any]], Op]:
    """Make a shape rule into the op `name`, whose kernels come from `register_kernel`.

    The rule takes the op's parameters, and returns the input that the result is like, or its
    `(shape, dtype)`, or for several results a tuple of those. `reference` is the op in NumPy, which
    runs it on the CPU and judges its kernels. `batches` says that it treats a further leading axis
    as a batch, as `vmap` needs. The op must be pure, as `jit` runs equal calls once: take any seed
    as an input.
    """

    def declare(rule: Callable[..., Any]) -> Op:
        op = register_users_op(Declared, name, rule)
        op.takes_batch_axis = batches
        if reference:
            op.has_reference = True
            kernel = _as_kernel(reference, len(op.schema.inputs))
            every = {dtype.widened for dtype in DType}
            register_kernel(op, backend=REFERENCE, device="cpu", dtypes=every)(kernel)
        return op

    return declare
