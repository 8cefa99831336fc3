"""Reading a region as one matmul and one of cuBLASLt's epilogues."""

from dataclasses import dataclass

from oprt.backends.contract import Region
from oprt.backends.cublaslt.binding import Epilogue
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Node, Scalar, Value
from oprt.layout import FULL_ALIGNMENT

LONG_SUM = 2**14  # Terms. From here, one more launch costs less than a matmul on a few blocks.
LARGE_OPERAND = 2**22  # Elements. Summing these takes longer than a launch does.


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
    computed = {value for node in region.graph.nodes for value in node.outputs}
    for node in epilogue:
        if node.builtin == "ReduceSum" and len(epilogue) == 1:
            if node.outputs[0].dtype is not matmul.result.dtype:
                raise Unsupported("it sums an operand only in the matmul's dtype")
            if 1 in matmul.result.shape:
                raise Unsupported("its sums can be wrong beside a result of one row or column")
            if matmul.a.shape[-1] >= max(matmul.result.size, LONG_SUM):
                raise Unsupported("so small a result needs split-K, which its sums may rule out")
            # The matmul is issued transposed, so our b, summed down its rows, is cuBLASLt's A.
            matmul.epilogue = Epilogue["BGRADA" if node.attributes["axis"] == (0,) else "BGRADB"]
            matmul.vector = node.outputs[0]
            continue
        others = [value for value in node.inputs if value is not matmul.result]
        has_activation = matmul.epilogue not in (Epilogue.DEFAULT, Epilogue.BIAS)
        converts = any(v.dtype is not matmul.result.dtype for v in (*node.arrays, *node.outputs))
        if has_activation or converts or len(others) != len(node.inputs) - 1:
            raise Unsupported(f"it has no epilogue for {node.op.name} here")
        if not computed.isdisjoint(others):
            raise Unsupported("an epilogue cannot use an earlier result twice")
        matmul.epilogue = _extend(matmul, node, others, keeps_input=matmul.result in outputs)
        matmul.result = node.outputs[0]
    if "GELU" in matmul.epilogue.name and matmul.result in region.exact:
        raise Unsupported("its GELU is approximate, and this one leads to a step function")
    if not outputs <= {matmul.result, matmul.vector, matmul.aux} or matmul.result not in outputs:
        raise Unsupported("it cannot write these intermediate results")
    return matmul


def drawback_of(matmul: Matmul) -> str | None:
    summed = {Epilogue.BGRADA: matmul.b, Epilogue.BGRADB: matmul.a}.get(matmul.epilogue)
    if summed is None or matmul.vector is None or summed.size < LARGE_OPERAND:
        return None
    if matmul.vector.size * summed.dtype.itemsize % FULL_ALIGNMENT == 0:  # Or none is quick.
        return "its sums are a pass of their own, and slower than a generated one"
    return None


def _extend(matmul: Matmul, node: Node, others: list[Value], *, keeps_input: bool) -> Epilogue:
    """Take `node` into an epilogue that has at most a bias so far, and give the new epilogue."""
    shape, bias = matmul.result.shape, "_BIAS" if matmul.epilogue is Epilogue.BIAS else ""
    if node.builtin == "Add" and not isinstance(others[0], Scalar):
        if others[0].shape[-1:] == shape[-1:] == (others[0].size,) and not bias:
            matmul.vector = others[0]
            return Epilogue.BIAS
        if others[0].shape == shape and matmul.addend is None:
            matmul.addend = others[0]
            return matmul.epilogue
    if node.builtin == "Relu":
        return Epilogue[f"RELU{bias}"]
    if node.builtin in ("Gelu", "GeluGradient", "GeluBackward"):
        if node.attributes["approximate"] != "tanh":
            raise Unsupported("its GELU is the tanh form, and this is the erf form")
        if matmul.result.dtype is DType.float64:
            raise Unsupported("its GELU is not exact enough for float64")
        if node.builtin == "Gelu":
            matmul.aux = matmul.result if keeps_input else None
            return Epilogue[f"GELU_AUX{bias}" if keeps_input else f"GELU{bias}"]
        is_bare = not bias and matmul.addend is None
        if is_bare and others[0] is node.inputs[0] and others[0].shape == shape:
            if matmul.result.dtype is not DType.float16:
                raise Unsupported("its GELU's slope is NaN at inputs past float16's range")
            matmul.aux = others[0]
            return Epilogue.DGELU
    raise Unsupported(f"it has no epilogue for {node.op.name}")
