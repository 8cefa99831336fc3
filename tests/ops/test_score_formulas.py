"""What a `score` may close over, and each way to call attention with one."""

import functools
import pickle
import types

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.planner.plan import Plan
from tests.ops.attention_reference import attended
from tests.support import assert_close_by_norm, random, wide

Q, K, V, DY = (random(2, 4, 12, 8, seed=seed) for seed in range(4))
SLOPES, WHOLE = 0.5 ** np.arange(1, 5), np.uint16([2, 4, 8, 16])


def alibi(s, b, h, i, j):
    return s + SLOPES[h] * (j - i)


OPTIONS = {"score": alibi, "window": 5, "lengths": [12, 9]}
EXPECTED = attended(Q, K, V, DY, **OPTIONS)


class Layer:
    def __init__(self, slopes):
        self.slopes = slopes

    def __call__(self, s, b, h, i, j):
        return s + self.slopes[h] * (j - i)


def closing_over(holder):
    return lambda s, b, h, i, j: s + holder.weights["slopes"][h] * (j - i)


class Subclass(Layer):
    def __init__(self, slopes):
        self.slopes, self.itself, self.names = slopes, self, np.array(["unread"])

    def __call__(self, *at):
        return super().__call__(*at)


def branching(is_alibi):
    layer, settings, activation = Layer(SLOPES), {"heads": [0, 1], "slopes": SLOPES}, random
    return lambda s, *at: layer(s, *at) if is_alibi(layer, settings, activation) else s


HOLDERS = {
    "a subclass": Subclass(SLOPES),
    "unsigned": lambda s, b, h, i, j, m=WHOLE: s + (j - i) / m[h],
    "a tuple": Layer(tuple(SLOPES.tolist())),
    "a getter": lambda s, b, h, i, j, d={"m": SLOPES}: s + d.get("m")[h] * (j - i),
    "behind isinstance": branching(lambda x, d, _: isinstance(x, Layer) and type(d) is dict),
    "behind in and ==": branching(lambda x, d, _: x and "slopes" in d and d["heads"] == [0, 1]),
    "behind is": branching(lambda x, d, f: f is random and x.slopes is d["slopes"]),
    "a global": alibi,
    "a helper": lambda *at: alibi(*at),
    "a default": lambda s, b, h, i, j, m=SLOPES: s + m[h] * (j - i),
    "a partial": functools.partial(lambda m, s, b, h, i, j: s + m[h] * (j - i), SLOPES),
    "an object": Layer(SLOPES),
    "a method": Layer(SLOPES).__call__,
    "a list": Layer(SLOPES.tolist()),
    "attributes and items": closing_over(types.SimpleNamespace(weights={"slopes": SLOPES})),
    "nothing": lambda s, b, h, i, j: s + 0.5 ** (h + 1) * (j - i),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_where_its_array_may_be(name):
    y = ops.attention(Q, K, V, **OPTIONS | {"score": HOLDERS[name]}, device="cpu")
    assert_close_by_norm(y, EXPECTED[0], "float32")


def test_a_branch_that_a_traced_array_would_miss_is_an_error():
    with pytest.raises(TypeError, match="NumPy asked for the contents"):
        ops.attention(Q, K, V, score=branching(lambda x, *_: isinstance(x.slopes, np.ndarray)))


def test_an_array_that_it_does_not_read_is_not_captured():
    torch, layer = pytest.importorskip("torch"), Layer(SLOPES)
    layer.weight = torch.nn.Parameter(torch.ones(2))  # jit refuses to close over one.
    y = oprt.jit(lambda q: ops.attention(q, K, V, **OPTIONS | {"score": layer}))(Q)
    assert_close_by_norm(y, EXPECTED[0], "float32")
    assert layer.slopes is SLOPES


def test_a_formula_of_the_logits_must_be_pointwise_too():
    with pytest.raises(ValueError, match="logits must be pointwise in x"):  # With 4 classes.
        ops.linear_cross_entropy(
            Q[0, 0], K[0, 0, :4], [0] * 12, logits=lambda z: (z * SLOPES).sum()
        )


def capped(cap, slopes):
    return lambda s, b, h, i, j: cap * ops.tanh(s / cap) + ops.elu(slopes[h] * (j - i), alpha=cap)


def eagerly(cap, slopes, length):
    return ops.attention(Q, K, V, lengths=length, score=capped(cap, slopes))


@pytest.mark.parametrize("call", [eagerly, oprt.jit(eagerly)])
def test_a_new_lambda_float_or_array_plans_nothing(call, device, monkeypatch):
    for cap, slopes, length in [(1.5, SLOPES, 12), (0.25, -SLOPES, 7)]:

        def exact(s, b, h, i, j, cap=cap, slopes=slopes):
            x = slopes[h] * (j - i)
            return cap * np.tanh(s / cap) + np.where(x > 0, x, cap * np.expm1(x))

        expected = attended(Q, K, V, DY, score=exact, lengths=[length] * 2)[0]
        given = length if call is eagerly else np.array(length)
        assert_close_by_norm(call(cap, slopes, given), expected, "float32")
        monkeypatch.setattr(Plan, "__init__", None)


def test_one_function_sees_each_change_to_what_it_closes_over():
    layer = Layer(np.zeros(4))
    for slopes in (2 * SLOPES, SLOPES):
        layer.slopes[:] = slopes
        y = ops.attention(Q, K, V, **OPTIONS | {"score": layer}, device="cpu")
    assert_close_by_norm(y, EXPECTED[0], "float32")


def test_by_name_and_in_a_net(device):
    assert_close_by_norm(oprt.run_op("Attention", Q, K, V, **OPTIONS), EXPECTED[0], "float32")
    net = oprt.Net().add("Attention", ["q", "k", "v"], "y", **OPTIONS | {"lengths": "used"})
    net.add_gradient_ops({"y": "dy"})
    feeds = {"q": Q, "k": K, "v": V, "dy": DY, "used": np.array([12, 9])}
    results = pickle.loads(pickle.dumps(net)).run(feeds)
    assert_close_by_norm(results["y"], EXPECTED[0], "float32")
    assert_close_by_norm(results["k_grad"], EXPECTED[2], "float32")


@pytest.mark.parametrize("options", [OPTIONS, {"starts": [7, 3], "causal": True}])
def test_saved_as_onnx(options, tmp_path):
    runtime, path = pytest.importorskip("onnxruntime"), tmp_path / "attention.onnx"
    oprt.onnx.save(lambda q, k, v: ops.attention(q, k, v, **options), path, Q, K, V)
    expected = attended(Q, K, V, DY, **options)[0]
    (theirs,) = runtime.InferenceSession(path).run(None, {"q": Q, "k": K, "v": V})
    with oprt.options(device="cpu"):
        (ours,) = oprt.onnx.load(path)(q=Q, k=K, v=V).values()
    for y in (theirs, ours):
        assert_close_by_norm(y, expected, "float32")


@pytest.mark.parametrize("how", ["eager", "compiled", "jitted and compiled", "autocast"])
def test_torch_differentiates_what_it_closes_over(how):
    torch = pytest.importorskip("torch")
    q, k, v, slopes = (torch.tensor(x).float().requires_grad_() for x in (Q, K, V, SLOPES))

    def attend(q, k, v, slopes):
        return ops.attention(q, k, v, **OPTIONS | {"score": Layer(slopes)})

    call = oprt.jit(attend) if "jitted" in how else attend
    if "compiled" in how:
        call = torch.compile(
            lambda *xs, f=call: f(*xs), backend="aot_eager", fullgraph="jit" in how
        )
    with torch.autocast("cpu", enabled=how == "autocast"):
        y = call(q, k, v, slopes)
    y.backward(torch.tensor(DY))
    i, j = np.indices((12, 12))
    distances = j - i + np.array([0, 3])[:, None, None, None]
    expected = EXPECTED[0], EXPECTED[1], (EXPECTED[4] * distances).sum((0, 2, 3))
    for result, right in zip((y, q.grad, slopes.grad), expected, strict=True):
        tolerance = 0.03 if how == "autocast" else 1e-5
        assert np.linalg.norm(wide(result.detach().float()) - right) < tolerance * np.linalg.norm(
            right
        )


def test_masks_with_no_array_stay_in_torchs_graph():
    torch = pytest.importorskip("torch")
    options = {"starts": [0, 7], "window": 3}
    attend = torch.compile(
        lambda *xs: ops.attention(*xs, **options), backend="aot_eager", fullgraph=True
    )
    y = attend(*map(torch.tensor, (Q, K, V)))
    assert_close_by_norm(y.numpy(), attended(Q, K, V, DY, **options)[0], "float32")
