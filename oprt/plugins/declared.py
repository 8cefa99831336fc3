"""Ops that have no formula, only kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from oprt.backends.registry import REFERENCE
from oprt.dtypes import DType, as_result_dtype
from oprt.errors import ArgumentTypeError
from oprt.graph.ir import Binding, Value
from oprt.graph.op import Op, Primitive
from oprt.graph.tracing import Values, current_trace
from oprt.layout import checked_shape
from oprt.ops.define import register_users_op
from oprt.plugins.functions import register_kernel
from oprt.transforms.batching import all_batched


class Declared(Primitive):
    has_reference = False

    def _record(self, binding: Binding) -> Values:
        result = self._call_function(binding)
        if not isinstance(result, Value):
            if not (isinstance(result, tuple) and len(result) == 2):
                raise ArgumentTypeError(
                    f"a shape rule returns an input or (shape, dtype), got {result!r}."
                )
            result = Value(checked_shape(result[0]), as_result_dtype(result[1]))
        return current_trace().record(self, binding, [result])


def declare_op(
    name: str, *, reference: Callable[..., Any] | None = None, batches: bool = False
) -> Callable[[Callable[..., Any]], Op]:
    """Make a shape rule into the op `name`, whose kernels come from `register_kernel`.

    The rule takes the op's parameters, and returns the input that the result is like, or its
    `(shape, dtype)`. `reference` is the op in NumPy, which runs it on the CPU and judges its
    kernels. `batches` says that it treats a further leading axis as a batch, as `vmap` needs.
    The op must be pure, as `jit` runs equal calls once: take any seed as an input.
    """

    def declare(rule: Callable[..., Any]) -> Op:
        op = register_users_op(Declared, name, rule)

        def batched(flags: Any, *inputs: Value, **attributes: Any) -> Any:
            return op(*all_batched(inputs, flags), **attributes)

        def on_cpu(*arrays: Any, **attributes: Any) -> None:
            assert reference
            arrays[-1][...] = reference(*arrays[:-1], **attributes)

        if batches:
            op.define_batching(batched)
        if reference:
            op.has_reference = True
            every = {dtype.widened for dtype in DType}
            register_kernel(op, backend=REFERENCE, device="cpu", dtypes=every)(on_cpu)
        return op

    return declare
