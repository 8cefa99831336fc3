"""The objects that each release pickles, and what they must compute once they are loaded.

Released pickles name this module and its functions, so those must keep their names and meanings.
"""

import copy

import numpy as np
import onnx
import scipy.special

import oprt
from oprt import nn, ops, optim, random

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


IMAGE = np.float32(np.arange(32) * 7 % 11 - 5).reshape(1, 2, 4, 4) / 4
FILTERS = np.float32(np.arange(36) * 5 % 7 - 3).reshape(2, 2, 3, 3) / 8


def windows(x, size):
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3))


padded_image = np.pad(IMAGE.astype(np.float64), [(0, 0), (0, 0), (1, 1), (1, 1)])
convolved = np.einsum("nchwij,kcij->nkhw", windows(padded_image, 3), FILTERS) + b[:, None, None]


def pooled(x):
    return windows(windows(x, 2).max((4, 5)), 2).mean((4, 5))


def image_layers():
    conv = nn.Conv(2, 2, 3, padding=1)
    conv.weight, conv.bias = oprt.asarray(FILTERS), oprt.asarray(B)
    pools = nn.MaxPool(2, stride=1), nn.AvgPool(2, stride=1), nn.AdaptiveAvgPool((1, 2))
    return nn.Sequential(conv, nn.BatchNorm(2, momentum=0.25, epsilon=0.5), *pools)


def image_layer_results(model):
    conv, norm, *_ = model.layers
    _, (mean, _) = norm(conv(IMAGE), norm.init(), training=True)
    return [model(IMAGE), mean]


def text_layers():
    embedding, linear = nn.Embedding(2, 3), nn.Linear(3, 2)
    embedding.weight, linear.weight, linear.bias = map(oprt.asarray, (X, W, B))
    return nn.Sequential(embedding, nn.RMSNorm(3, epsilon=0.5), linear, nn.Dropout(0.25))


def falling_rate(step):
    return 0.5 / (1 + step)


def is_matrix(name, array):
    return array.ndim == 2


def optimizers():
    """Each with its parameters and its state, after one step."""
    sgd = optim.SGD(0.5, momentum=0.5, nesterov=True, weight_decay=0.25, decays=is_matrix)
    adam = optim.AdamW(falling_rate, betas=(0.5, 0.75), eps=0.125, master_weights=True)
    runs = []
    for optimizer, dtype in [(sgd, "float32"), (adam, "float16")]:
        params = {"w": W.astype(dtype)}
        optimizer.step(params, {"w": X}, state := optimizer.init(params))
        runs.append((optimizer, params, state))
    return runs


def optimizer_results(runs):
    for optimizer, params, state in runs:
        optimizer.step(params, {"w": W}, state)
    (_, params, sgd), (_, _, adam) = runs
    moments = sgd["momentum_buffer"], adam["exp_avg"], adam["exp_avg_sq"]
    return [params["w"], adam["master"]["w"], *(each["w"] for each in moments)]


def after_two_steps():
    by_sgd, by_adam, velocity, mean, square = w, w, 0, 0, 0
    for step, g in enumerate([x, w], 1):
        velocity = velocity / 2 + (decayed := g + by_sgd / 4)
        by_sgd = by_sgd - (decayed + velocity / 2) / 2
        mean, square = (mean + g) / 2, 0.75 * square + g * g / 4
        change = mean / (1 - 0.5**step) / (np.sqrt(square / (1 - 0.75**step)) + 0.125)
        by_adam = by_adam - (0.01 * by_adam + change) / (2 * step)
    return [by_sgd, by_adam, velocity, mean, square]


def draws(key, net):
    return [
        random.split(key, 3),
        random.uniform(key, (8,)),
        random.normal(key, (8,)),
        random.bernoulli(key, 0.5, (32,)),
        random.categorical(key, X, shape=(8, 2)),
        ops.dropout(IMAGE, key, rate=0.5),
        net.run({"x": IMAGE})["y"],
    ]


def key_and_its_draws():
    """With a net that draws its own keys, and has run once."""
    key, net = random.key(2**32 + 5), oprt.Net().add("Dropout", "x", "y", ratio=0.25)
    net.run({"x": IMAGE})
    return key, net, list(map(np.asarray, draws(key, copy.copy(net))))


def key_results(saved):
    key, net, drawn = saved
    for now, then in zip(draws(key, net), drawn, strict=True):
        np.testing.assert_allclose(now, then, atol=1e-5, rtol=0)  # For the last bits of `normal`.
    return [key.astype("float32")]


def caffe2_net():
    net = oprt.Net().add("Conv", ["x", "w", "b"], "c", kernel=3, pad=1)
    net.add("SpatialBN", ["c", "b", "b", "b", "variance"], "n", is_test=1, epsilon=1.0)
    net.add("MaxPool", "n", "p", kernel=2).add("AveragePool", "p", "a", kernel=2)
    net.add("Dropout", "a", "d", is_test=1).add("Flatten", "d", "f").add("Sum", ["f", "f"], "s")
    net.add("WeightedSum", ["s", "half", "f", "half"], "logits")
    net.add("SoftmaxWithLoss", ["logits", "label"], ["softmax", "loss"])
    net.add_gradient_ops("loss")
    return net


def caffe2_results(net):
    feeds = {"x": IMAGE, "w": FILTERS, "b": B, "variance": np.float32([3, 3])}
    feeds |= {"half": np.float32([0.5]), "label": np.array([2])}
    return list(net.run(feeds, ["logits", "f_grad"]).values())


def add_to(total, x):
    total += x
    return 2 * total


@oprt.jit(mutates="x")
def clear_first_row(x):
    x[0] = 0


def written_results(functions):
    total, cleared = W.copy(), X.copy()
    functions[1](cleared)
    return [functions[0](total, X), total, cleared]


def energy_and_double(x):
    return energy(x), 2 * x


def halved_score(s, b, h, i, j):
    return s / 2


def onnx_model_with_ops():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "mine": 1]>
        layer (float[2, 3] x) => (float[2, 3] y) { z = mine.Serf<beta = 0.5>(x) y = mine.Act(z) }
    """)
    return oprt.onnx.load(model, ops={"mine.Serf": serf_formula, "mine.Act": ops.elu})


def inplace_modules():
    import torch

    learned = oprt.torch.Activation(ops.elu, alpha=np.float32([0.5, 1, 2]), learnable=["alpha"])
    return torch.nn.Sequential(oprt.torch.LeakyRelu(0.25, inplace=True), learned)


def inplace_results(modules):
    import torch

    y = modules(written := torch.tensor(X))
    return [y.detach(), written, modules.state_dict()["1.alpha"]]


def compiled_state():
    """And the backend, which a compiled module's pickle names. The rest of that is torch's."""
    import torch

    from oprt.torch.backend import compile_graph

    return torch.compile(trained_torch_modules(), backend=compile_graph).state_dict(), compile_graph


def compiled_state_results(saved):
    import torch

    state, backend = saved
    compiled = torch.compile(torch_modules(), backend=backend)
    compiled.load_state_dict(state)
    return [compiled(torch.tensor(X)).detach()]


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
NORMED = standardised(convolved.reshape(2, 16), 0.5).reshape(convolved.shape)
LOGITS = 1.5 * pooled(((convolved.T - b[:, None]) * b[:, None] / 2 + b[:, None]).T).reshape(1, 8)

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
    # Since 0.2.0.
    "image_layers": (
        image_layers,
        image_layer_results,
        [pooled(NORMED).mean(2, keepdims=True), convolved.mean((0, 2, 3)) / 4],
    ),
    "text_layers": (
        text_layers,
        lambda model: [model(np.array([1, 0])), np.float32(model.layers[-1].rate)],
        [(x / np.sqrt((x * x).mean(1, keepdims=True) + 0.5) @ w.T + b)[::-1], 0.25],
    ),
    "optimizers": (optimizers, optimizer_results, after_two_steps()),
    "key": (key_and_its_draws, key_results, [[5, 1]]),
    "caffe2_net": (
        caffe2_net,
        caffe2_results,
        [LOGITS, 1.5 * (scipy.special.softmax(LOGITS) - np.eye(8)[2])],
    ),
    "attention_net": (
        lambda: oprt.Net().add("Attention", ["x"] * 3, "y", lengths="n", score=halved_score),
        lambda net: [net.run({"x": X.T, "n": np.array(2)})["y"]],
        [scipy.special.softmax(x.T @ x[:, :2] / 8**0.5, 1) @ x.T[:2]],
    ),
    "mutating": (
        lambda: [oprt.jit(add_to, mutates="total"), clear_first_row],
        written_results,
        [2 * (w + x), w + x, x * [[0], [1]]],
    ),
    "checkpoint_and_aux": (
        lambda: [
            oprt.grad(oprt.checkpoint(energy)),
            oprt.grad(energy_and_double, has_aux=True),
            oprt.value_and_grad(energy_and_double, has_aux=True),
        ],
        lambda f: [f[0](X), *f[1](X), *f[2](X)[0]],
        [2 * x, 2 * x, 2 * x, (x * x).sum(), 2 * x],
    ),
    "onnx_model_with_ops": (
        onnx_model_with_ops,
        lambda model: [model(x=X)["y"]],
        [elu(serf(x, 0.5))],
    ),
    "torch_inplace": (
        inplace_modules,
        inplace_results,
        [elu(np.maximum(x, x / 4), [0.5, 1, 2]), np.maximum(x, x / 4), [0.5, 1, 2]],
    ),
    "torch_compiled_state": (compiled_state, compiled_state_results, torch_expected()[:1]),
}


def save_onnx_file(path):
    op, weight = oprt.define_op("Serf")(serf_formula), np.arange(6, dtype="float32").reshape(2, 3)

    def example(x):
        return {"y": ops.concat([op(ops.linear(x, weight), beta=0.5), x[:, ::-1]], 1)}

    oprt.onnx.save(example, path, np.ones((4, 3), "float32"))


def image_ops(image, filters):
    y = ops.conv(image, filters, B, padding=1)
    y = ops.conv_transpose(ops.batch_norm(y, B, B, training=True), filters, stride=2)
    y = ops.avg_pool(ops.max_pool(ops.group_norm(y, groups=1), 2, stride=1), 2)
    return ops.adaptive_avg_pool(ops.resize(y, size=(5, 5), mode="linear"), 2)


def newer_ops(image, filters):
    """Those of 0.2.0. A file also names the ops that their formulas and gradients use."""
    rows, picks = image[0, 0], np.array([[3, 0], [1, 1], [2, 0], [0, 3]])
    flags = (4 * rows).astype("int32")

    def attended(q):
        return ops.attention(ops.rope(q), q, q, window=2, score=halved_score)

    def loss(q):
        smoothed = ops.softmax_cross_entropy(q, picks[:, 0], ignore_index=1, label_smoothing=0.25)
        return smoothed.sum() + ops.linear_cross_entropy(q, q, picks[:, 1]).sum()

    return {
        "images": image_ops(image, filters),
        "image_gradients": oprt.grad(lambda *a: energy(image_ops(*a)), (0, 1))(image, filters),
        "attention": (attended(rows), oprt.grad(lambda q: energy(attended(q)))(rows)),
        "losses": oprt.value_and_grad(loss)(rows),
        "caffe2": oprt.run_op("MaxPool", oprt.run_op("Conv", image, filters, pad=1), kernel=2),
        "sorted": (ops.sort(rows), ops.argsort(rows), *ops.topk(rows, 2), ops.argmin(rows, 0)),
        "sums": (ops.cumsum(rows, 1), ops.prod(rows, 0), ops.var(rows), ops.logsumexp(rows, 1)),
        "einsum": ops.einsum("ij,kj->ik", rows, rows),
        "indexed": (
            ops.take_along_axis(rows, picks),
            ops.scatter(rows, picks[:2, 0], rows[:2]),
            ops.scatter_add(rows, picks[:, 1], rows),
            oprt.grad(lambda table: energy(table[picks]))(rows),
        ),
        "moved": ops.tril(ops.tile(ops.roll(ops.flip(ops.pad(rows, 1, "reflect")), 1), 2)),
        "integers": (flags % 3, flags // 2, flags << 1 ^ flags, ops.any(flags > 3, 0)),
    }


def save_newer_onnx_file(path):
    oprt.onnx.save(newer_ops, path, IMAGE, FILTERS)
