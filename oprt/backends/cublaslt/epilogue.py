"""Reading a region as one matmul and one of cuBLASLt's epilogues."""

from dataclasses import dataclass

from oprt.backends.contract import Region
from oprt.backends.cublaslt.binding import Epilogue
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Node, Scalar, Value


@dataclass
class Matmul:
    """result = epilogue(a @ b + addend)."""

    a: Value
    b: Value
    result: Value
    epilogue: Epilogue = Epilogue.DEFAULT
    addend: Value | None = None
    vector: Value | None = None  # The bias, or for BGRAD the sum that is written.
    aux: Value | None = None  # GELU's input: written going forward, and read going back.


def read_matmul(region: Region) -> Matmul:
    first, *epilogue = region.graph.nodes
    if first.builtin != "MatMul":
        raise Unsupported("it runs only matmuls")
    matmul = Matmul(first.inputs[0], first.inputs[1], first.outputs[0])
    outputs = set(region.graph.outputs)
    parts: list[str] = []
    for node in epilogue:
        if node.builtin == "ReduceSum" and len(epilogue) == 1:
            if node.outputs[0].dtype is not matmul.result.dtype:
                raise Unsupported("it sums an operand only in the matmul's dtype")
            if 1 in matmul.result.shape:
                raise Unsupported("its sums can be wrong beside a result of one row or column")
            # The matmul is issued transposed, so our b, summed down its rows, is cuBLASLt's A.
            parts.append("BGRADA" if node.attributes["axis"] == (0,) else "BGRADB")
            matmul.vector = node.outputs[0]
            continue
        others = [value for value in node.inputs if value is not matmul.result]
        follows = len(others) == len(node.inputs) - 1 and set(parts) <= {"BIAS"}
        if not follows or any(
            v.dtype is not matmul.result.dtype for v in (*node.arrays, *node.outputs)
        ):
            raise Unsupported(f"it has no epilogue for {node.op.name} here")
        if not set(others).isdisjoint(
            value for each in region.graph.nodes for value in each.outputs
        ):
            raise Unsupported("an epilogue cannot use an earlier result twice")
        parts = _extend(matmul, node, others, parts, keeps_input=matmul.result in outputs)
        matmul.result = node.outputs[0]
    matmul.epilogue = Epilogue["_".join(parts) or "DEFAULT"]
    if "GELU" in matmul.epilogue.name and matmul.result in region.exact:
        raise Unsupported("its GELU is approximate, and this one leads to a step function")
    if not outputs <= {matmul.result, matmul.vector, matmul.aux} or matmul.result not in outputs:
        raise Unsupported("it cannot write these intermediate results")
    return matmul


def _extend(
    matmul: Matmul, node: Node, others: list[Value], parts: list[str], *, keeps_input: bool
) -> list[str]:
    """Take `node` into the epilogue, whose name is made of `parts`."""
    shape = matmul.result.shape
    if node.builtin == "Add" and not isinstance(others[0], Scalar):
        if others[0].shape[-1:] == shape[-1:] == (others[0].size,) and not parts:
            matmul.vector = others[0]
            return ["BIAS"]
        if others[0].shape == shape and matmul.addend is None:
            matmul.addend = others[0]
            return parts
    if node.builtin == "Relu":
        return ["RELU", *parts]
    if node.builtin in ("Gelu", "GeluGradient", "GeluBackward"):
        if node.attributes["approximate"] != "tanh":
            raise Unsupported("its GELU is the tanh form, and this is the erf form")
        if matmul.result.dtype is DType.float64:
            raise Unsupported("its GELU is not exact enough for float64")
        if node.builtin == "Gelu":
            matmul.aux = matmul.result if keeps_input else None
            return ["GELU", *["AUX"] * keeps_input, *parts]
        if (
            not parts
            and matmul.addend is None
            and others[0] is node.inputs[0]
            and others[0].shape == shape
        ):
            if matmul.result.dtype is not DType.float16:
                raise Unsupported("its GELU's slope is NaN at inputs past float16's range")
            matmul.aux = others[0]
            return ["DGELU"]
    raise Unsupported(f"it has no epilogue for {node.op.name}")
