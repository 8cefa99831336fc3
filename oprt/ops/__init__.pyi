# Written by tools/generate_reference.py.
from oprt.graph.op import Op
from oprt.ops.activations import (celu, clip, elu, elu_gradient, fast_gelu, fast_gelu_grad, gelu,
    hard_sigmoid, hard_swish, leaky_relu, mish, psmish, relu, relu_gradient, selu, sigmoid,
    sigmoid_gradient, softplus, softsign, swish, tanh_gradient)
from oprt.ops.attention import (attention)
from oprt.ops.channel_norms import (batch_norm, group_norm)
from oprt.ops.contraction import (einsum)
from oprt.ops.convolution import (conv, conv_transpose)
from oprt.ops.creation import (arange, empty_like, full, full_like, ones_like, zeros_like)
from oprt.ops.cross_entropy import (softmax_cross_entropy)
from oprt.ops.indexing import (concat, gather, slice, split, stack)
from oprt.ops.layers import (fc, fc_gradient, fused_gemm_epilogue, fused_gemm_epilogue_gradient,
    fused_linear, fused_linear_activation, fused_matmul_bias, linear)
from oprt.ops.linear_loss import (linear_cross_entropy)
from oprt.ops.matmul import (matmul)
from oprt.ops.norms import (layer_norm, log_softmax, rms_norm, softmax)
from oprt.ops.padding import (pad)
from oprt.ops.pointwise import (abs, add, atan, bitwise_and, bitwise_not, bitwise_or, bitwise_xor,
    cast, ceil, cos, cosh, div, equal, erf, erfc, exp, expm1, floor, floor_divide, greater,
    greater_equal, identity, isnan, left_shift, less, less_equal, log, log1p, logical_and,
    logical_not, logical_or, logical_xor, maximum, minimum, mod, mul, neg, not_equal, pow,
    reciprocal, right_shift, round, rsqrt, sign, sin, sinh, sqrt, stop_gradient, sub, tan, tanh,
    where)
from oprt.ops.pooling import (adaptive_avg_pool, avg_pool, max_pool)
from oprt.ops.random import (dropout)
from oprt.ops.rearranging import (flip, repeat, roll, take_along_axis, tile, tril, triu)
from oprt.ops.reductions import (reduce_max, reduce_mean, reduce_min, reduce_sum)
from oprt.ops.resizing import (resize)
from oprt.ops.rope import (rope)
from oprt.ops.scans import (cumsum)
from oprt.ops.scatter import (scatter, scatter_add)
from oprt.ops.searching import (argmax, argmin)
from oprt.ops.sorting import (argsort, sort, topk)
from oprt.ops.statistics import (all, any, logsumexp, prod, std, var)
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
__all__ = ["abs", "adaptive_avg_pool", "add", "all", "any", "arange", "argmax", "argmin", "argsort",
    "atan", "attention", "avg_pool", "batch_norm", "bitwise_and", "bitwise_not", "bitwise_or",
    "bitwise_xor", "cast", "ceil", "celu", "celu_gradient", "clip", "clip_gradient", "concat",
    "conv", "conv_transpose", "cos", "cosh", "cumsum", "div", "dropout", "einsum", "elu",
    "elu_gradient", "empty_like", "equal", "erf", "erfc", "exp", "expand", "expm1", "fast_gelu",
    "fast_gelu_grad", "fast_gelu_gradient", "fc", "fc_gradient", "flip", "floor", "floor_divide",
    "full", "full_like", "fused_gemm_epilogue", "fused_gemm_epilogue_gradient", "fused_linear",
    "fused_linear_activation", "fused_matmul_bias", "gather", "gelu", "gelu_gradient", "greater",
    "greater_equal", "group_norm", "hard_sigmoid", "hard_sigmoid_gradient", "hard_swish",
    "hard_swish_gradient", "identity", "isnan", "layer_norm", "leaky_relu", "leaky_relu_gradient",
    "left_shift", "less", "less_equal", "linear", "linear_cross_entropy", "log", "log1p",
    "log_softmax", "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp", "matmul",
    "max_pool", "maximum", "minimum", "mish", "mish_gradient", "mod", "mul", "neg", "not_equal",
    "ones_like", "pad", "pow", "prod", "psmish", "psmish_gradient", "reciprocal", "reduce_max",
    "reduce_mean", "reduce_min", "reduce_sum", "relu", "relu_gradient", "repeat", "reshape",
    "resize", "right_shift", "rms_norm", "roll", "rope", "round", "rsqrt", "scatter", "scatter_add",
    "selu", "selu_gradient", "sigmoid", "sigmoid_gradient", "sign", "sin", "sinh", "slice",
    "softmax", "softmax_cross_entropy", "softplus", "softplus_gradient", "softsign",
    "softsign_gradient", "sort", "split", "sqrt", "squeeze", "stack", "std", "stop_gradient", "sub",
    "swish", "swish_gradient", "take_along_axis", "tan", "tanh", "tanh_gradient", "tile", "topk",
    "transpose", "tril", "triu", "unsqueeze", "var", "where", "zeros_like"]
