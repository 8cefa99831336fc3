"""One or more uses of each ONNX op that oprt runs, in a form that suits any opset."""

import numpy as np
from onnx import TensorProto, numpy_helper

from tests.support import random

UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu HardSigmoid
    HardSwish Identity IsInf IsNaN LeakyRelu Log Log1p Mish Neg Reciprocal Relu Round Selu Shape
    Shrink Sigmoid Sign Sin Sinh Size Softplus Softsign Sqrt Squeeze Swish Tan Tanh ThresholdedRelu
    Transpose Trilu
"""
BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul PRelu Sub Sum"
REDUCTIONS = """
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare
"""


def use(op_type, *inputs, **settings):
    return op_type, inputs, settings


def _windows(x, data):
    c, uneven = x.shape[1], {"strides": [1, 2], "pads": [1, 0, 0, 1]}
    yield use("Conv", x, data(6, c // 2, 2, 3) / 8, data(6), group=2, dilations=[2, 1], **uneven)
    yield use("ConvTranspose", x, data(c, 3, 2, 3) / 8, data(3), output_padding=[0, 1], **uneven)
    yield use("MaxPool", x, kernel_shape=[2, 3], ceil_mode=1, **uneven)
    yield use("MaxPool", x, kernel_shape=[2, 2], storage_order=1, outputs=2)
    yield use("AveragePool", x, kernel_shape=[2, 3], **uneven)
    yield use("LpPool", x, kernel_shape=[2, 3], p=3, **uneven)
    yield from (use(f"Global{name}Pool", x) for name in ("Average", "Max", "Lp"))
    yield use("LRN", x, size=3, alpha=0.5)
    whole = {"roi": np.float32([]), "scales": np.float32([1, 1, 2, 0.7])}
    yield from (use("Resize", x, mode=mode, **whole) for mode in ("nearest", "linear"))


def uses(n, c, h, w, dtype):
    """Arguments for `single_node`, on data of shape (n, c, h, w). c is a multiple of 2."""

    def data(*shape, seed=0):
        return (3 * random(*shape, seed=seed)).astype(dtype)

    def positive(*shape):
        return (1 + abs(random(*shape, seed=2))).astype(dtype)

    def indices(size, *shape):
        return np.random.default_rng(0).integers(-size, max(size, 1), shape)

    def number(value):
        return np.array(value).astype(dtype)

    x, matrix, mask = data(n, c, h, w), data(h, w), random(n, c, h, w) > 0

    yield from (use(name, x) for name in UNARY.split())
    yield from (use(name, x, positive(w)) for name in BINARY.split())
    yield from (use(name, mask, random(w) > 0) for name in ("And", "Or", "Xor"))
    yield from (use(name, x, data(n, c, h, w, seed=1)) for name in ("GeGLU", "SwiGLU"))
    yield use("Not", mask)
    yield use("Where", mask, x, matrix)
    yield use("Pow", positive(h, w), positive(w))
    yield use("Pow", x, Y=np.array(5))
    yield from (use("Mod", x.astype("int32"), np.int32([-3]), fmod=fmod) for fmod in (0, 1))
    yield use("Mod", x, positive(w), fmod=1)
    yield use("BitwiseNot", x.astype("int32"))
    for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"):
        yield use(name, x.astype("int32"), data(w).astype("int32"))
    for way in ("LEFT", "RIGHT"):
        yield use("BitShift", x.astype("int32"), np.int32([2]), direction=way)
    yield use("Clip", x, number(-1), number(2))
    yield use("Clip", x, max=number(2))
    yield use("Clip", number(3), number([-1]), number([2]))
    yield use("Shrink", x, lambd=1.5, bias=1.5)
    yield use("Cast", x, to=TensorProto.INT32)
    yield use("CastLike", x, mask)
    yield use("Dropout", x, ratio=np.float32(0.25))

    for name in REDUCTIONS.split():
        terms = abs(x) + 1 if name == "ReduceLogSum" else x.clip(-1, 1) if "Prod" in name else x
        yield use(name, terms)
        yield use(name, terms, axes=[1, -1], keepdims=0)
        yield use(name, terms, noop_with_empty_axes=1)
    for name in ("ArgMax", "ArgMin"):
        yield use(name, x, axis=1)
        yield use(name, x.round(), axis=-1, keepdims=0, select_last_index=1)
    for name in ("CumSum", "CumProd"):
        yield use(name, x, axis=np.array(1))
        yield use(name, x, axis=np.array(-1), exclusive=1, reverse=1)
    yield use("TopK", x.round(), K=[w // 2], outputs=2)
    yield use("TopK", x, K=[c], axis=1, largest=0, outputs=2)
    for name in ("Softmax", "LogSoftmax", "Hardmax"):
        yield use(name, x)
        yield use(name, x, axis=2)

    yield use("MatMul", x, data(w, c))
    yield use("MatMul", x, data(w))
    if x.size:  # Otherwise onnxruntime divides by zero.
        yield use("Einsum", x, data(c, w), equation="n...hw,kw->hk...")
    yield use("Gemm", matrix, data(c, w), data(c), alpha=0.5, beta=2.0, transB=1)
    yield use("Gemm", matrix, data(h, n), transA=1)
    yield use("Attention", x, data(n, c, 5, w), data(n, c, 5, 2), is_causal=1)
    yield use("Attention", data(n, c, 5, w), x, x, softcap=2.0)
    yield use("RotaryEmbedding", data(n, c, h, 2 * w), data(n, h, w), data(n, h, w, seed=1))
    yield use("LayerNormalization", x, data(w), data(w, seed=1), outputs=3)
    yield use("RMSNormalization", x, matrix, axis=2)
    yield use("InstanceNormalization", x, data(c), data(c, seed=1))
    yield use("BatchNormalization", x, data(c), data(c, seed=1), data(c, seed=2), positive(c))
    for size in (2, c):  # Of groups in opset 18, and of channels from 21 on.
        yield use("GroupNormalization", x, data(size), data(size, seed=1), num_groups=2)
    yield use("MeanVarianceNormalization", x)
    yield use("MeanVarianceNormalization", x, axes=[1, 3])
    yield from (use("LpNormalization", x, p=p, axis=1) for p in (1, 2))
    for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
        labels = indices(c, n, h, w) % max(c, 1)
        yield use(name, x, labels)
        yield use(name, x, labels, positive(c), ignore_index=1, reduction="none")

    if c and h and w:  # onnxruntime's kernels expect an image.
        yield from _windows(x, data)

    yield use("Constant", value=numpy_helper.from_array(x))
    yield use("ConstantOfShape", input=x.shape, value=numpy_helper.from_array(number([3])))
    yield use("Range", start=number(1), limit=number(1 + 3 * w), delta=number(2))
    for name in ("BlackmanWindow", "HammingWindow", "HannWindow"):
        yield use(name, size=np.array(w))
    yield use("EyeLike", matrix, k=1)
    yield use("OneHot", indices(3, h, w), data(2), depth=np.array(3), axis=1)
    yield use("Shape", x, start=1, end=-1)
    yield use("Reshape", x, shape=[0, 0, w, h])
    yield use("Reshape", x, shape=[w, h, c, n], allowzero=1)
    yield use("Reshape", x, shape=[-1, 2])
    yield use("Reshape", x, shape=[0, -1])
    yield from (use("Flatten", x, axis=axis) for axis in (0, -1))
    yield use("Squeeze", x[:, :, None], axes=[2])
    yield use("Unsqueeze", x, axes=[-1, 1])
    yield use("Transpose", x, perm=[0, 2, 3, 1])
    yield use("Expand", matrix, shape=[n, c, 1, 1])
    yield use("Tile", matrix, repeats=[n, 2])
    yield use("Concat", x, data(n, 1, h, w), x, axis=1)
    yield use("Split", x, axis=1, outputs=2)
    yield use("Split", x, axis=1, num_outputs=2, outputs=2)
    yield use("Split", x, axis=-1, split=[w // 2, w - w // 2, 0], outputs=3)
    yield use("Slice", x, starts=[1, -1], ends=[2**62, -(2**62)], axes=[1, 3], steps=[2, -1])
    yield use("Trilu", x, k=np.array(1), upper=0)
    for mode in ("constant", "edge", "reflect"):
        yield use("Pad", x, pads=[0, 0, 1, 2, 0, 0, 0, 1], mode=mode)
    yield use("Pad", x, pads=[2, 1], axes=[-1], mode="wrap")
    yield use("Pad", x, number(2), pads=[0, 1, 0, 0, 0, -1, 0, 1])
    yield use("CenterCropPad", x, shape=[2, 7], axes=[2, 3])
    yield use("DepthToSpace", data(n, 4 * c, h, w), blocksize=2, mode="CRD")
    yield use("SpaceToDepth", data(n, c, 2 * h, 2 * w), blocksize=2)
    yield use("Gather", x, indices(h, h, n), axis=2)
    yield use("GatherElements", x, indices(w, n, c, h, w), axis=3)
    yield use("GatherND", x, indices(min(n, c), min(n, c), 2))
    yield use("GatherND", x, indices(c, n, c, 1), batch_dims=1)
    yield use("ScatterElements", x, indices(w, n, c, h, w), -x, axis=3)
    yield use("ScatterElements", x, indices(c, n, c, h, w), -x, axis=1, reduction="add")
    yield use("ScatterND", x, indices(min(n, c), min(n, c), 2), data(min(n, c), h, w))
    yield use("ScatterND", x, indices(n, n, 1), -x, reduction="max")
    yield use("TensorScatter", x, data(n, c, min(h, 2), w), np.arange(n), mode="circular")
