# Written by tools/generate_reference.py.
from oprt.graph.op import Op
from oprt.ops.activations import (celu, clip, elu, elu_gradient, fast_gelu, fast_gelu_grad, gelu,
    hard_sigmoid, hard_swish, leaky_relu, mish, psmish, relu, relu_gradient, selu, sigmoid,
    sigmoid_gradient, softplus, softsign, swish, tanh_gradient)
from oprt.ops.attention import (attention)
from oprt.ops.indexing import (concat, gather, slice, split, stack)
from oprt.ops.layers import (fc, fc_gradient, fused_gemm_epilogue, fused_gemm_epilogue_gradient,
    fused_linear, fused_linear_activation, fused_matmul_bias, linear)
from oprt.ops.matmul import (matmul)
from oprt.ops.norms import (layer_norm, log_softmax, rms_norm, softmax, softmax_cross_entropy)
from oprt.ops.pointwise import (abs, add, atan, cast, ceil, cos, cosh, div, equal, erf, erfc, exp,
    expm1, floor, greater, greater_equal, identity, isnan, less, less_equal, log, log1p,
    logical_and, logical_not, logical_or, logical_xor, maximum, minimum, mul, neg, not_equal, pow,
    reciprocal, round, rsqrt, sign, sin, sinh, sqrt, stop_gradient, sub, tan, tanh, where)
from oprt.ops.reductions import (argmax, reduce_max, reduce_mean, reduce_min, reduce_sum)
from oprt.ops.views import (expand, reshape, squeeze, transpose, unsqueeze)
celu_gradient: Op
clip_gradient: Op
fast_gelu_gradient: Op
gelu_gradient: Op
hard_sigmoid_gradient: Op
hard_swish_gradient: Op
leaky_relu_gradient: Op
mish_gradient: Op
psmish_gradient: Op
selu_gradient: Op
softplus_gradient: Op
softsign_gradient: Op
swish_gradient: Op
__all__ = ["abs", "add", "argmax", "atan", "attention", "cast", "ceil", "celu", "celu_gradient",
    "clip", "clip_gradient", "concat", "cos", "cosh", "div", "elu", "elu_gradient", "equal", "erf",
    "erfc", "exp", "expand", "expm1", "fast_gelu", "fast_gelu_grad", "fast_gelu_gradient", "fc",
    "fc_gradient", "floor", "fused_gemm_epilogue", "fused_gemm_epilogue_gradient", "fused_linear",
    "fused_linear_activation", "fused_matmul_bias", "gather", "gelu", "gelu_gradient", "greater",
    "greater_equal", "hard_sigmoid", "hard_sigmoid_gradient", "hard_swish", "hard_swish_gradient",
    "identity", "isnan", "layer_norm", "leaky_relu", "leaky_relu_gradient", "less", "less_equal",
    "linear", "log", "log1p", "log_softmax", "logical_and", "logical_not", "logical_or",
    "logical_xor", "matmul", "maximum", "minimum", "mish", "mish_gradient", "mul", "neg",
    "not_equal", "pow", "psmish", "psmish_gradient", "reciprocal", "reduce_max", "reduce_mean",
    "reduce_min", "reduce_sum", "relu", "relu_gradient", "reshape", "rms_norm", "round", "rsqrt",
    "selu", "selu_gradient", "sigmoid", "sigmoid_gradient", "sign", "sin", "sinh", "slice",
    "softmax", "softmax_cross_entropy", "softplus", "softplus_gradient", "softsign",
    "softsign_gradient", "split", "sqrt", "squeeze", "stack", "stop_gradient", "sub", "swish",
    "swish_gradient", "tan", "tanh", "tanh_gradient", "transpose", "unsqueeze", "where"]
