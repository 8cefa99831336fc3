"""torch's autocast: matmuls take 16-bit operands, and losses float32 ones.

It acts as each op is recorded. A finished graph has lost the casts that changed nothing at the
time, such as a user's `.astype("float32")` after a matmul, which would now matter.
"""

from oprt.dtypes import DType
from oprt.graph.ir import Binding, Value
from oprt.graph.op import Op


def autocast(narrow: DType, op: Op, binding: Binding) -> Binding:
    if op.ignores_autocast or not (op.is_matmul or op.is_loss):
        return binding

    def cast(value: Value, name: str) -> Value:
        is_kept = name in op.schema.attributes or value.dtype is DType.float64
        if is_kept or not value.dtype.is_floating:
            return value
        converted: Value = value.astype(narrow if op.is_matmul else DType.float32)
        return converted

    return binding._replace(operands=tuple(map(cast, binding.operands, binding.names)))
