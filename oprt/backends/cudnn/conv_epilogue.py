"""Reading a region as a convolution and what cuDNN's prebuilt engines do after one.

It compiles any other epilogue, which takes most of a second and is no quicker than two kernels.
"""

from oprt.backends.contract import Region
from oprt.errors import Unsupported
from oprt.graph.ir import Scalar, Value
from oprt.layout import padded, same_strides


def read_epilogue(region: Region) -> tuple[dict[str, Value], bool]:
    """The addends by name, and whether Relu follows: relu(conv + residual + bias)."""
    conv, *epilogue = region.graph.nodes
    (result,), addends, has_relu = conv.outputs, dict[str, Value](), False
    for node in epilogue:
        others = [x for x in node.inputs if x is not result]
        is_of_inputs = all(x in region.graph.inputs and not isinstance(x, Scalar) for x in others)
        converts = any(x.dtype is not result.dtype for x in (*node.arrays, *node.outputs))
        fits = is_of_inputs and len(others) == len(node.inputs) - 1 and not (converts or has_relu)
        name = _role(others[0], result) if fits and node.builtin == "Add" else None
        if name and name not in addends:
            addends[name] = others[0]
        elif fits and node.builtin == "Relu":
            has_relu = True
        else:
            raise Unsupported(f"cuDNN has no prebuilt epilogue with {node.op.name} here")
        (result,) = node.outputs
    if region.graph.outputs != (result,):
        raise Unsupported("cuDNN cannot write these intermediate results")
    if epilogue and not (conv.builtin == "Convolve" and "bias" in addends):
        raise Unsupported("cuDNN's prebuilt epilogues follow a forward convolution with a bias")
    if (residual := addends.get("residual")) is not None:
        strides = (region.layouts[x].strides for x in (residual, result))
        if not same_strides(result.shape, *strides):
            raise Unsupported("cuDNN needs a residual to lie as the result does")
    return addends, has_relu


def _role(addend: Value, result: Value) -> str | None:
    shape = padded(addend.shape, result.ndim)
    if shape[1] == result.shape[1] == addend.size:
        return "bias"
    return "residual" if addend.shape == result.shape else None
