"""Every op: how oprt calls it, how to draw its arguments, and its reference."""

# ruff: noqa: E501  One op, one line.

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from tests.differential import arguments as a
from tests.differential import array_formulas as af
from tests.differential import formulas as f
from tests.differential import images
from tests.differential.arguments import ANY, along_an_axis, binary, point_and_dy, unary
from tests.differential.arithmetic import (
    FLOATS,
    INTEGERS,
    Array,
    cast,
    comparison,
    exact,
    formula,
    matmul,
    reduce_sum,
    rooted,
    selection,
)
from tests.ops import references


class Op(NamedTuple):
    call: str  # The source of a function.
    draw: Callable
    reference: Callable


LEFT_OUT = {
    "FastGeLU",  # Another name of FastGelu.
    "EmptyLike",  # Its contents are open.
    "Dropout",  # torch draws other numbers.
    # Caffe2's, which only spell other ops' attributes in its way.
    *("Conv", "MaxPool", "AveragePool", "SpatialBN", "Flatten", "SoftmaxWithLoss"),
    *("Sum", "WeightedSum"),
}

WHOLE = [*INTEGERS, "bool"]
ALPHA, BETA, LIMITS = [0.5, 1.0, 1.7], [0.7, 1.0, 2.0], {"min": [-1.0, 0.0], "max": [0.5, 6.0]}
FORMS, SLOPED = {"approximate": ["none", "tanh"]}, {"alpha": [0.2, 0.25], "beta": [0.5]}

# fmt: off
# Approximate maths must never reach these.
STEP_FUNCTIONS = {
    "Floor": Op("ops.floor", unary(), exact(torch.floor)),
    "Ceil": Op("ops.ceil", unary(), exact(torch.ceil)),
    "Round": Op("ops.round", unary(), exact(torch.round)),
    "Sign": Op("ops.sign", unary(), exact(f.sign)),
    "Equal": Op("ops.equal", binary(ANY), comparison(torch.eq)),
    "NotEqual": Op("ops.not_equal", binary(ANY), comparison(torch.ne)),
    "Less": Op("ops.less", binary(), comparison(torch.lt)),
    "LessOrEqual": Op("ops.less_equal", binary(), comparison(torch.le)),
    "Greater": Op("ops.greater", binary(), comparison(torch.gt)),
    "GreaterOrEqual": Op("ops.greater_equal", binary(), comparison(torch.ge)),
    "FloorDivide": Op("ops.floor_divide", binary(partners=a.NUMBERS), af.floor_divide),
    "Mod": Op("ops.mod", binary(partners=a.NUMBERS), af.mod),
}

BITS = {
    "BitwiseAnd": Op("ops.bitwise_and", binary(WHOLE, WHOLE), exact(torch.bitwise_and)),
    "BitwiseOr": Op("ops.bitwise_or", binary(WHOLE, WHOLE), exact(torch.bitwise_or)),
    "BitwiseXor": Op("ops.bitwise_xor", binary(WHOLE, WHOLE), exact(torch.bitwise_xor)),
    "BitwiseNot": Op("ops.bitwise_not", unary(WHOLE), exact(torch.bitwise_not)),
    "LeftShift": Op("ops.left_shift", binary(INTEGERS, INTEGERS), af.left_shift),
    "RightShift": Op("ops.right_shift", binary(INTEGERS, INTEGERS), af.right_shift),
}

ARITHMETIC = {
    "Add": Op("ops.add", binary(ANY), exact(torch.add)),
    "Sub": Op("ops.sub", binary(partners=a.NUMBERS), exact(torch.sub)),
    "Mul": Op("ops.mul", binary(ANY), exact(torch.mul)),
    "Div": Op("ops.div", binary(), rooted(torch.div)),
    "Maximum": Op("ops.maximum", binary(), exact(torch.maximum)),
    "Minimum": Op("ops.minimum", binary(), exact(torch.minimum)),
    "Where": Op("ops.where", a.where, f.where),
    "Cast": Op("ops.cast", unary(ANY, dtype=ANY), cast),
}

FUNCTIONS = {
    "Neg": Op("ops.neg", unary(), exact(torch.neg)),
    "Abs": Op("ops.abs", unary(), exact(torch.abs)),
    "Identity": Op("ops.identity", unary(ANY), exact(torch.clone)),
    "StopGradient": Op("ops.stop_gradient", unary(ANY), Array.detached),
    "IsNaN": Op("ops.isnan", unary(), comparison(torch.isnan)),
    "And": Op("ops.logical_and", a.logical, exact(torch.logical_and)),
    "Or": Op("ops.logical_or", a.logical, exact(torch.logical_or)),
    "Xor": Op("ops.logical_xor", a.logical, exact(torch.logical_xor)),
    "Not": Op("ops.logical_not", unary(["bool"]), exact(torch.logical_not)),
    "Pow": Op("ops.pow", a.power, f.power),
    "Reciprocal": Op("ops.reciprocal", unary(), rooted(torch.reciprocal)),
    "Sqrt": Op("ops.sqrt", unary(), rooted(torch.sqrt)),
    "Rsqrt": Op("ops.rsqrt", unary(), formula(torch.rsqrt)),
    "Exp": Op("ops.exp", unary(), formula(torch.exp)),
    "Expm1": Op("ops.expm1", unary(), formula(f.expm1)),
    "Log": Op("ops.log", unary(), formula(torch.log)),
    "Log1p": Op("ops.log1p", unary(), formula(torch.log1p)),
    "Erf": Op("ops.erf", unary(), formula(torch.erf)),
    "Erfc": Op("ops.erfc", unary(), formula(torch.erfc)),
    "Sin": Op("ops.sin", unary(), formula(torch.sin)),
    "Cos": Op("ops.cos", unary(), formula(torch.cos)),
    "Tan": Op("ops.tan", unary(), formula(torch.tan)),
    "Atan": Op("ops.atan", unary(), formula(torch.atan)),
    "Sinh": Op("ops.sinh", unary(), formula(torch.sinh)),
    "Cosh": Op("ops.cosh", unary(), formula(torch.cosh)),
}

# Only those whose attributes vary, or that are exact. The rest are added from their references.
ACTIVATIONS = {
    "Relu": Op("ops.relu", unary(FLOATS), exact(f.relu)),
    "Clip": Op("ops.clip", unary(FLOATS, **LIMITS), exact(f.clip)),
    "LeakyRelu": Op("ops.leaky_relu", unary(alpha=[0.01, 0.25]), formula(f.leaky_relu)),
    "Elu": Op("ops.elu", unary(alpha=ALPHA), formula(f.elu)),
    "Celu": Op("ops.celu", unary(alpha=ALPHA), formula(f.celu)),
    "HardSigmoid": Op("ops.hard_sigmoid", unary(**SLOPED), formula(f.hard_sigmoid)),
    "Swish": Op("ops.swish", unary(beta=BETA), formula(f.swish)),
    "Gelu": Op("ops.gelu", unary(**FORMS), f.any_gelu),
    "PSmish": Op("ops.psmish", unary(alpha=ALPHA, beta=BETA, precision=["default", "high"]), formula(f.psmish)),
}

REDUCTIONS = {
    "ReduceSum": Op("ops.reduce_sum", a.reduction, reduce_sum),
    "ReduceMean": Op("ops.reduce_mean", a.reduction, f.reduce_mean),
    "ReduceMax": Op("ops.reduce_max", a.extremum, f.reduce_max),
    "ReduceMin": Op("ops.reduce_min", a.extremum, f.reduce_min),
    "ArgMax": Op("ops.argmax", along_an_axis(ANY, keepdims=[False, True]), f.argmax),
    "ArgMin": Op("ops.argmin", along_an_axis(ANY, keepdims=[False, True]), af.argmin),
    "Any": Op("ops.any", a.reduction, af.logical(torch.any)),
    "All": Op("ops.all", a.reduction, af.logical(torch.all)),
    "Prod": Op("ops.prod", a.short_axis, af.prod),
    "Var": Op("ops.var", a.spread, af.var),
    "Std": Op("ops.std", a.spread, af.std),
    "LogSumExp": Op("ops.logsumexp", along_an_axis(), af.logsumexp),
    "Softmax": Op("ops.softmax", along_an_axis(), f.softmax),
    "LogSoftmax": Op("ops.log_softmax", along_an_axis(), f.log_softmax),
    "SoftmaxCrossEntropy": Op("ops.softmax_cross_entropy", a.cross_entropy, f.softmax_cross_entropy),
    "LayerNormalization": Op("ops.layer_norm", a.norm(2), f.layer_norm),
    "RMSNormalization": Op("ops.rms_norm", a.norm(1), f.rms_norm),
    "RoPE": Op("ops.rope", a.rope, f.rope),
}

SHAPES = {
    "Reshape": Op("ops.reshape", a.reshape, f.reshape),
    "Transpose": Op("ops.transpose", a.transpose, f.transpose),
    "Expand": Op("ops.expand", a.expand, f.expand),
    "Squeeze": Op("ops.squeeze", a.squeeze, selection(torch.squeeze)),
    "Unsqueeze": Op("ops.unsqueeze", unary(ANY, axis=[0, -1]), selection(torch.unsqueeze)),
    "Slice": Op("ops.slice", a.slices, f.slice_),
    "Split": Op("ops.split", a.split, f.split),
    "Concat": Op("ops.concat", a.joined, selection(lambda *xs, axis: torch.cat(xs, axis))),
    "Stack": Op("ops.stack", a.joined, selection(lambda *xs, axis: torch.stack(xs, axis))),
    "Gather": Op("ops.gather", a.gather, f.gather),
}

MOVES = {
    "Flip": Op("ops.flip", along_an_axis(ANY), af.moved_by(np.flip)),
    "Roll": Op("ops.roll", along_an_axis(ANY, shift=[1, -1, 8, 35]), af.moved_by(np.roll)),
    "Tile": Op("ops.tile", unary(ANY, reps=[2, (2, 1), (3, 2)]), af.moved_by(np.tile)),
    "Repeat": Op("ops.repeat", a.repeat, af.moved_by(np.repeat)),
    "Tril": Op("ops.tril", a.triangle, af.moved_by(np.tril)),
    "Triu": Op("ops.triu", a.triangle, af.moved_by(np.triu)),
    "TakeAlongAxis": Op("ops.take_along_axis", a.take_along_axis, af.take_along_axis),
    "Scatter": Op("ops.scatter", a.scatter, af.scatter),
    "ScatterAdd": Op("ops.scatter_add", a.scatter, af.scatter_add),
    "pad": Op("ops.pad", a.pad, af.moved_by(np.pad)),
    "assignment": Op("writes.assign", a.assignment, af.assign),
    "+= on a view": Op("writes.add_through_view", a.assignment, af.add_through_view),
}

CREATION = {
    "ZerosLike": Op("ops.zeros_like", unary(ANY), af.filled_like(0)),
    "OnesLike": Op("ops.ones_like", unary(ANY), af.filled_like(1)),
    "FullLike": Op("(lambda x: ops.full_like(x, 3))", unary(), af.filled_like(3)),
    "Arange": Op("(lambda x, axis, step: ops.arange(3, 3 + step * x.shape[axis], step))", along_an_axis(ANY, step=[1, -2]), af.arange),
}

SORTS_AND_SCANS = {
    "Sort": Op("ops.sort", along_an_axis(), af.sort),
    "ArgSort": Op("ops.argsort", along_an_axis(), af.argsort),
    "TopK": Op("ops.topk", a.topk, af.topk),
    "CumSum": Op("ops.cumsum", along_an_axis(ANY), af.cumsum),
}

MATMULS = {
    "MatMul": Op("ops.matmul", a.matmul, matmul),
    "Linear": Op("ops.linear", a.linear, f.linear),
    "LinearCrossEntropy": Op("ops.linear_cross_entropy", a.linear_cross_entropy, f.linear_cross_entropy),
    "FC": Op("ops.fc", a.fc, f.fc),
    "FusedGemmEpilogue": Op("ops.fused_gemm_epilogue", a.gemm, f.fused_gemm_epilogue),
    "einsum": Op("ops.einsum", a.einsum, af.einsum),
    "Attention": Op("ops.attention", a.attention, f.attention),
}

IMAGES = {
    "Convolution": Op("ops.conv", images.convolution, images.conv),
    "ConvolutionTranspose": Op("ops.conv_transpose", images.transposed_convolution, images.conv_transpose),
    "MaxPooling": Op("ops.max_pool", images.pool, images.max_pool),
    "AveragePooling": Op("ops.avg_pool", lambda d: images.pool(d, count_include_pad=[False, True]), images.avg_pool),
    "AdaptiveAveragePooling": Op("ops.adaptive_avg_pool", images.new_size, images.adaptive_avg_pool),
    "Resize": Op("ops.resize", lambda d: images.new_size(d, mode=["nearest", "linear"]), images.resize),
    "BatchNormalization": Op("ops.batch_norm", images.batch_statistics, images.batch_norm),
    "GroupNormalization": Op("ops.group_norm", images.groups_of_channels, images.group_norm),
}

# These are not differentiated again: the accuracy rule ends at first derivatives.
GRADIENTS = {
    "ClipGradient": Op("ops.clip_gradient", point_and_dy(**LIMITS), f.derived(f.clip)),
    "LeakyReluGradient": Op("ops.leaky_relu_gradient", point_and_dy(alpha=[0.25]), f.derived(f.leaky_relu)),
    "CeluGradient": Op("ops.celu_gradient", point_and_dy(alpha=ALPHA), f.derived(f.celu)),
    "HardSigmoidGradient": Op("ops.hard_sigmoid_gradient", point_and_dy(**SLOPED), f.derived(f.hard_sigmoid)),
    "SwishGradient": Op("ops.swish_gradient", point_and_dy(beta=BETA), f.derived(f.swish)),
    "GeluGradient": Op("ops.gelu_gradient", point_and_dy(**FORMS), f.gelu_gradient),
    "FastGeLUGrad": Op("ops.fast_gelu_grad", point_and_dy(-1), lambda dy, x: f.derived(f.fast_gelu)(x, dy)),
    "PSmishGradient": Op("ops.psmish_gradient", point_and_dy(alpha=ALPHA, beta=BETA), f.derived(f.psmish)),
    "ReluGradient": Op("ops.relu_gradient", point_and_dy(), f.derived(f.relu)),
    "EluGradient": Op("ops.elu_gradient", point_and_dy(alpha=ALPHA), f.times_slope(lambda y, alpha: torch.where(y >= 0, 1, y + alpha))),
    "SigmoidGradient": Op("ops.sigmoid_gradient", point_and_dy(), f.times_slope(lambda y: y * (1 - y))),
    "TanhGradient": Op("ops.tanh_gradient", point_and_dy(), f.times_slope(lambda y: (1 - y) * (1 + y))),
    "FCGradient": Op("ops.fc_gradient", a.fc_gradient, f.fc_gradient),
    "FusedGemmEpilogueGradient": Op("ops.fused_gemm_epilogue_gradient", a.gemm_gradient, f.fused_gemm_epilogue_gradient),
}


def _invariant(statement):
    """Of each line of h along an axis, with `top` as its maximum. It holds however h is rounded."""
    unless = "~(abs(h.max(axis)) < math.inf)"
    call = f"(lambda h, axis: ({statement}) | {unless})".replace("top", "h.max(axis, True)")
    return Op(call, along_an_axis(FLOATS), f.holds_along)


INVARIANTS = {
    "has its maximum": _invariant("(h == top).max(axis)"),
    "peaks at zero": _invariant("(h - top).max(axis) == 0"),
    "is within its maximum": _invariant("(h <= top).min(axis)"),
    "is within the maximum of all": _invariant("(~(h > h.max())).min(axis)"),
    "has a finite softmax": _invariant("(ops.softmax(h, axis) <= 1).min(axis)"),
}
# fmt: on


def _add_activation(reference):
    """With the reference's attributes, as literals. Its derived gradient op comes too."""

    def add(table, name, draw, meaning):
        def with_attributes(d):
            return draw(d)[0], dict(reference.attributes)

        table.setdefault(name, Op(f"oprt.get_op({name!r})", with_attributes, meaning))

    function = f.of_reference(reference)
    add(ACTIVATIONS, reference.op, unary(), formula(function))
    add(GRADIENTS, f"{reference.op}Gradient", point_and_dy(), f.derived(function))


for _reference in references.ACTIVATIONS:
    _add_activation(_reference)

OPS = STEP_FUNCTIONS | ARITHMETIC | FUNCTIONS | ACTIVATIONS | REDUCTIONS | SHAPES | MATMULS
OPS |= IMAGES | BITS | MOVES | CREATION | SORTS_AND_SCANS | GRADIENTS | INVARIANTS
