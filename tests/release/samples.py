"""The objects that each release pickles, and what they must compute once they are loaded.

Released pickles name this module and its functions, so those must keep their names and meanings.
"""

import numpy as np
import onnx
import scipy.special

import oprt
from oprt import nn, ops

X = np.float32([[-1.5, -0.25, 0.5], [2, -3, 0.75]])
W = np.float32([[0.5, -1, 0.25], [1.5, 0.5, -0.75]])
B = np.float32([0.125, -0.5])
DTYPES = ["bool", "int32", "int64", "float16", "bfloat16", "float32", "float64"]

x, w, b = (each.astype(np.float64) for each in (X, W, B))
z = x @ w.T + b


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


def elu_slope(x, alpha=1.0):
    return np.where(x > 0, 1, alpha * np.exp(x))


def psmish(x, alpha=1.0, beta=1.0):
    return alpha * x * np.tanh(np.logaddexp(0, beta * x))


def serf(x, beta):
    return x * scipy.special.erf(np.logaddexp(0, beta * x))


def standardised(x, epsilon):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)


def serf_formula(x, *, beta: float = 1.0):
    return x * ops.erf(ops.softplus(beta * x))


def energy(x):
    return (x * x).sum()


@oprt.jit
def doubled(x):
    return 2 * x


class Scale(nn.Layer):
    def __init__(self, factor):
        self.factor = oprt.asarray(factor, device="cpu")

    def __call__(self, x):
        return x * self.factor


def onnx_model():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        layer (float[N, 3] x) => (float[N, 2] y) {
            z = Gemm<transB = 1>(x, w, b)
            y = Elu<alpha = 0.5>(z)
        }
    """)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (W, B), "wb"))
    return oprt.onnx.load(model)


def tensor_results(tensors):
    assert [each.dtype.name for each in tensors] == DTYPES
    return [each.astype("float32") for each in tensors]


def net():
    net = oprt.Net().add("FC", ["x", "w", "b"], "z").add("Elu", "z", "y", alpha=0.5)
    net.add_gradient_ops("y")
    return net


def net_results(net):
    results = net.add("Neg", "y", "minus_y").run({"x": X, "w": W, "b": B})
    return [results[name] for name in ("minus_y", "x_grad", "w_grad", "b_grad")]


def layers():
    linear = nn.FusedLinear(3, 2, "PSmish")
    linear.weight, linear.bias = oprt.asarray(W), oprt.asarray(B)
    return nn.Sequential(linear, nn.LayerNorm(2, epsilon=0.5), nn.Elu(alpha=0.5), Scale(B))


def torch_modules():
    import torch

    return torch.nn.Sequential(
        oprt.torch.FusedLinear(3, 2, activation="Elu"),
        oprt.torch.PSmish(learnable=True),
        oprt.torch.Activation(ops.leaky_relu, alpha=0.25),
        oprt.torch.Elu(alpha=torch.tensor(1.0)),
    )


def trained_torch_modules():
    import torch

    values = {"0.weight": W, "0.bias": B, "1.alpha": 1.5, "1.beta": 0.75, "3.alpha": 0.5}
    modules = torch_modules()
    modules.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    return modules


def torch_results(modules):
    import torch

    y = modules(torch.tensor(X))
    y.sum().backward()
    return [y.detach(), modules[1].alpha.grad]


def state_dict_results(state):
    modules = torch_modules()
    modules.load_state_dict(state)
    return torch_results(modules)


def torch_expected():
    gated = psmish(elu(z), 1.5, 0.75)
    leaked = np.where(gated > 0, gated, gated / 4)
    return [elu(leaked, 0.5), (elu_slope(leaked, 0.5) * leaked / 1.5).sum()]


def torch_activation_results(modules):
    import torch

    return [module(torch.tensor(X)) for module in modules]


# With their default attributes.
ACTIVATIONS = {
    "Celu": elu(x),
    "Clip": x,
    "Elu": elu(x),
    "FastGelu": x * scipy.special.expit(1.702 * x),
    "Gelu": x * scipy.special.ndtr(x),
    "HardSigmoid": (0.2 * x + 0.5).clip(0, 1),
    "HardSwish": x * (x / 6 + 0.5).clip(0, 1),
    "LeakyRelu": np.maximum(x, x / 100),
    "Mish": psmish(x),
    "PSmish": psmish(x),
    "Relu": x.clip(0),
    "Selu": 1.0507009873554805 * elu(x, 1.6732632423543772),
    "Sigmoid": scipy.special.expit(x),
    "Softplus": np.logaddexp(0, x),
    "Softsign": x / (1 + abs(x)),
    "Swish": x * scipy.special.expit(x),
    "Tanh": np.tanh(x),
}
LAYERED = elu(standardised(psmish(z), 0.5), 0.5) * b
SLOPE = elu_slope(z, 0.5)

# For each file: what is pickled, what is done with it when it is loaded, and the right results.
PICKLES = {
    "tensors": (
        lambda: [oprt.asarray(X, dtype).T for dtype in DTYPES],
        tensor_results,
        [(x != 0).T, np.trunc(x).T, np.trunc(x).T, *[x.T] * 4],
    ),
    "ops": (
        lambda: [ops.elu, ops.linear, ops.add, ops.reduce_sum, ops.psmish_gradient],
        lambda f: [f[0](X, alpha=0.5), f[1](X, W, B), f[2](X, W), f[3](X, 0), f[4](0 * X, W)],
        [elu(x, 0.5), z, x + w, x.sum(0), 0.6 * w],
    ),
    "own_op": (
        lambda: oprt.define_op("Serf")(serf_formula),
        lambda op: [op(X, beta=0.5), oprt.jit(op)(X)],
        [serf(x, 0.5), serf(x, 1)],
    ),
    "jitted": (
        lambda: [oprt.jit(ops.elu), oprt.jit(energy), oprt.jit(layers()), doubled],
        lambda functions: [f(X) for f in functions],
        [elu(x), (x * x).sum(), LAYERED, 2 * x],
    ),
    "transformed": (
        lambda: [
            oprt.grad(energy),
            oprt.value_and_grad(ops.reduce_mean),
            oprt.vmap(ops.reduce_sum, in_axes=1),
            oprt.jit(oprt.vmap(oprt.vmap(oprt.grad(ops.elu)))),
            oprt.GradOperation(get_all=True, sens_param=True)(ops.mul),
        ],
        lambda f: [f[0](X), *f[1](X), f[2](X), f[3](X), *f[4](X, W, X)],
        [2 * x, x.mean(), np.full_like(x, 1 / 6), x.sum(0), elu_slope(x), x * w, x * x],
    ),
    "net": (net, net_results, [-elu(z, 0.5), SLOPE @ w, SLOPE.T @ x, SLOPE.sum(0)]),
    "layers": (
        layers,
        lambda model: [model(X), model.parameters()["layers.0.weight"]],
        [LAYERED, w],
    ),
    "activations": (
        lambda: [getattr(nn, name)() for name in ACTIVATIONS],
        lambda layers: [layer(X) for layer in layers],
        list(ACTIVATIONS.values()),
    ),
    "onnx_model": (
        onnx_model,
        lambda model: [model(x=X)["y"], model.weights["w"]],
        [elu(z, 0.5), w],
    ),
    "torch_modules": (trained_torch_modules, torch_results, torch_expected()),
    "torch_state_dict": (
        lambda: trained_torch_modules().state_dict(),
        state_dict_results,
        torch_expected(),
    ),
    "torch_activations": (
        lambda: [getattr(oprt.torch, name)() for name in ACTIVATIONS],
        torch_activation_results,
        list(ACTIVATIONS.values()),
    ),
}


def save_onnx_file(path):
    op, weight = oprt.define_op("Serf")(serf_formula), np.arange(6, dtype="float32").reshape(2, 3)

    def example(x):
        return {"y": ops.concat([op(ops.linear(x, weight), beta=0.5), x[:, ::-1]], 1)}

    oprt.onnx.save(example, path, np.ones((4, 3), "float32"))
