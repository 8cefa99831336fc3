"""linear_cross_entropy and the options of softmax_cross_entropy, against torch in float64."""

import math

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.ops import linear_loss
from oprt.planner.plan import Plan
from tests.support import AMPERE, HOPPER, assert_close_by_norm, plan_on_gpu, random, spec, wide

torch = pytest.importorskip("torch")
F = torch.nn.functional

MIB = 2**20
both_ways = oprt.value_and_grad(ops.linear_cross_entropy, (0, 1))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(linear_loss, "CHUNK_BYTES", 1500)
    oprt.graph.registry.announce_change()


def problem(rows=(3, 9), width=16, classes=51, dtype="float32"):
    x, w = random(*rows, width, dtype=dtype), (random(classes, width) / width**0.5).astype(dtype)
    labels = np.random.default_rng(0).integers(classes, size=rows)
    labels.flat[1::5] = -100
    return x, w, labels


def in_torch(x, w, labels, formula=lambda z: z, **options):
    logits = formula(x @ w.T)
    return F.cross_entropy(logits.flatten(0, -2), torch.as_tensor(labels).flatten(), **options)


def expected(function, *arrays):
    leaves = [torch.tensor(wide(each), requires_grad=True) for each in arrays]
    loss = function(*leaves)
    return [each.detach().numpy() for each in (loss, *torch.autograd.grad(loss, leaves))]


def assert_agrees(loss, gradients, wanted, dtype="float32", factor=8):
    assert loss.dtype == np.promote_types(dtype, "float32")
    assert_close_by_norm(np.asarray(loss).astype(dtype), wanted[0], dtype, factor)
    for gradient, exact in zip(gradients, wanted[1:], strict=True):
        assert_close_by_norm(gradient, exact, dtype, factor)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_loss_and_its_gradients(device, small_chunks, dtype):
    x, w, labels = problem(dtype=dtype)
    wanted = expected(lambda x, w: in_torch(x, w, labels), x, w)
    factor = 2 if x.itemsize == 2 else 8
    assert_agrees(*oprt.jit(both_ways)(x, w, labels), wanted, dtype, factor)
    assert_agrees(ops.linear_cross_entropy(x, w, labels), [], wanted[:1], dtype, factor)


def test_a_pullback_scales_by_its_cotangent(device, small_chunks):
    x, w, labels = problem()
    loss, pullback = oprt.vjp(lambda x, w: ops.linear_cross_entropy(x, w, labels), x, w)
    wanted = expected(lambda x, w: in_torch(x, w, labels), x, w)
    for dy in (-3.0, 0.5):
        assert_agrees(loss, [each / dy for each in pullback(np.float32(dy))], wanted)


@pytest.mark.parametrize(("ignored", "dtype"), [(0, "int64"), (-100, "uint8")])
def test_other_labels_to_ignore(ignored, dtype):
    x, w, labels = problem()
    labels = labels.clip(0)
    wanted = expected(lambda x, w: in_torch(x, w, labels, ignore_index=ignored), x, w)
    assert_agrees(*both_ways(x, w, labels.astype(dtype), ignore_index=ignored), wanted)


@pytest.mark.parametrize("rows", [4, 0])
def test_with_no_label_left_the_loss_is_nan_and_the_gradients_are_zeros(device, rows):
    x, w, _ = problem((rows,))
    loss, gradients = both_ways(x, w, np.full(rows, -100))
    assert np.isnan(loss)
    assert not any(each.any() for each in gradients)


def test_a_class_out_of_range_gives_nan(device):
    x, w, _ = problem((2,))
    assert all(
        np.isnan(ops.linear_cross_entropy(x, w, np.array([1, at]))) for at in (-1, 51, 2**32)
    )


def test_a_formula_over_the_logits(device, small_chunks):
    x, w, labels = problem()
    wanted = expected(lambda x, w: in_torch(x, w, labels, lambda z: 2 * (z / 2).tanh()), x, w)
    assert_agrees(*both_ways(x, w, labels, logits=lambda z: 2 * ops.tanh(z / 2)), wanted)


def test_a_new_formula_or_float_plans_nothing(monkeypatch):
    x, w, labels = problem()
    for cap in 2.0, 3.0:
        loss = ops.linear_cross_entropy(x, w, labels, logits=lambda z: ops.minimum(z, cap))  # noqa: B023
        wanted = expected(lambda x, w: in_torch(x, w, labels, lambda z: z.clamp(max=cap)), x, w)  # noqa: B023
        assert_agrees(loss, [], wanted[:1])
        monkeypatch.setattr(Plan, "__init__", None)


def test_a_learned_temperature(small_chunks):
    *arrays, labels = problem()
    arrays.append(np.float32(1.5))
    x, w, t = leaves = [torch.tensor(each, requires_grad=True) for each in arrays]
    loss = ops.linear_cross_entropy(x, w, torch.tensor(labels), logits=lambda z: z / t)
    wanted = expected(lambda x, w, t: in_torch(x, w, labels, lambda z: z / t), *arrays)
    assert_agrees(loss.detach().numpy(), torch.autograd.grad(loss, leaves), wanted)


def test_second_derivatives(small_chunks):
    x, w, labels = problem(dtype="float64")

    def ours(x, w):
        return sum((each**2).sum() for each in both_ways(x, w, labels)[1])

    def theirs(x, w):
        gradients = torch.autograd.grad(in_torch(x, w, labels), (x, w), create_graph=True)
        return sum((each**2).sum() for each in gradients)

    assert_agrees(*oprt.value_and_grad(ours, (0, 1))(x, w), expected(theirs, x, w), "float64", 32)


def test_a_batch_of_losses(small_chunks):
    x, w, labels = problem()
    each = oprt.vmap(ops.linear_cross_entropy, (0, None, 0))
    wanted = expected(lambda x, w: sum(in_torch(x[at], w, labels[at]) for at in range(3)), x, w)
    assert_agrees(*oprt.value_and_grad(lambda *xs: each(*xs, labels).sum(), (0, 1))(x, w), wanted)
    losses, (dx, dw) = oprt.vmap(both_ways, (0, None, 0))(x, w, labels)
    assert_agrees(losses.sum(), [dx, dw.sum(0)], wanted)


def test_float16_keeps_small_gradients_for_a_scale_that_comes_later(device):
    x, w, labels = problem((512,), classes=4000, dtype="float16")
    x, w, scale = x / 64, w / 64, 2.0**16
    labels[:] = 0  # So that the other classes' gradients come from small probabilities alone.
    _, pullback = oprt.vjp(lambda x, w: ops.linear_cross_entropy(x, w, labels), x, w)
    _, dx, dw = expected(lambda x, w: in_torch(x, w, labels) * scale, x, w)
    ours = pullback(np.float32(scale))
    assert_close_by_norm(ours[0], dx, "float16", 2)
    assert_close_by_norm(ours[1][1:], dw[1:], "float16", 2)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_torchs_autograd_under_autocast(device, small_chunks, is_frozen):
    from tools.benchmarks.checking import ops_run_by

    arrays = problem((40,))
    x, w, labels = (torch.tensor(each, device=device) for each in arrays)
    leaves = [each.requires_grad_() for each in ((x,) if is_frozen else (x, w))]

    losses = []
    with torch.autocast(device, torch.bfloat16):
        forward = ops_run_by(lambda: losses.append(ops.linear_cross_entropy(x, w, labels)))
    assert (losses[0].dtype, forward["MatMul"]) == (torch.float32, 4 * (1 + len(leaves)))
    assert "MatMul" not in ops_run_by((3 * losses[0]).backward)
    wanted = expected(lambda x, w: 3 * in_torch(x, w, arrays[2]), *arrays[:2])
    for leaf, exact in zip(leaves, wanted[1:], strict=False):
        assert leaf.grad.dtype is torch.float32
        assert_close_by_norm(leaf.grad.cpu().numpy().astype("bfloat16"), exact, factor=2)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.zeros(3, int), r"x \(4, 16\) needs labels \(4,\), got \(3,\)"),
        (np.zeros(4), "class labels must be integers, got float64"),
    ],
)
def test_bad_labels(labels, message):
    with pytest.raises(oprt.OprtError, match=f"LinearCrossEntropy.*{message}"):
        ops.linear_cross_entropy(*problem((4,))[:2], labels)


def planned(function, rows, width, classes, dtype="bfloat16", info=HOPPER):
    specs = spec(rows, width, dtype=dtype), spec(classes, width, dtype=dtype)
    plan = plan_on_gpu(function, *specs, spec(rows, dtype="int64"), info=info)
    matmuls = [node for step in plan.steps for node in step.nodes if node.builtin == "MatMul"]
    work = sum(node.outputs[0].size * node.inputs[0].shape[-1] for node in matmuls)
    loops = [step for step in plan.steps if step.nodes[0].builtin != "MatMul"]
    moved = sum(step.bytes for step in loops) / (2 * rows * classes)
    return work / (rows * width * classes), moved, plan.arena_bytes


@pytest.mark.parametrize("info", [HOPPER, AMPERE], ids=lambda info: info.name)
@pytest.mark.parametrize("sizes", [(8192, 4096, 128256), (16384, 2048, 32000), (40000, 768, 50257)])
def test_three_matmuls_one_pass_and_one_chunk(sizes, info):
    rows, width, classes = sizes
    matmuls, passes, arena = planned(both_ways, *sizes, info=info)
    assert matmuls == 3
    assert passes < 2.1 + 3 * width / rows  # A cast of the weight's gradient may be apart.
    assert arena <= 1030 * MIB + 4 * width * classes


def test_many_rows_of_few_features_take_smaller_chunks():
    *_, arena = planned(both_ways, 32768, 512, 30000)
    assert arena <= 600 * MIB


def test_a_gradient_that_cannot_replace_the_logits_has_smaller_chunks():
    def with_a_temperature(x, w, labels):
        return ops.linear_cross_entropy(x, w, labels, logits=lambda z: z * w[0, 0])

    for loss, classes in (ops.linear_cross_entropy, 262208), (with_a_temperature, 65000):
        *_, arena = planned(oprt.grad(loss, (0, 1)), 8192, 128, classes)
        assert arena <= 1030 * MIB + 2 * 4 * 128 * classes


def test_only_the_wanted_gradients_take_a_matmul():
    for function, count in (ops.linear_cross_entropy, 1), (oprt.grad(ops.linear_cross_entropy), 2):
        matmuls, passes, arena = planned(function, 8192, 4096, 128256, "float16")
        assert (matmuls, round(passes)) == (count, count)
        assert arena <= 1024 * MIB + (count - 1) * 4 * 8192 * 4096


@pytest.mark.gpu
@pytest.mark.parametrize(("classes", "dtype"), [(50257, "bfloat16"), (32000, "float16")])
def test_large_chunks_are_overwritten_in_place(monkeypatch, classes, dtype):
    monkeypatch.setattr(linear_loss, "CHUNK_BYTES", 1100 * 2 * classes)
    arrays = problem((3000,), 256, classes)
    x, w = (torch.tensor(each, device="cuda").to(getattr(torch, dtype)) for each in arrays[:2])
    labels = torch.tensor(arrays[2], device="cuda")
    exact = [each.double().requires_grad_() for each in (x, w)]
    wanted = 1024 * in_torch(*exact, labels)
    leaves = [each.clone().requires_grad_() for each in (x, w)]
    loss = 1024 * ops.linear_cross_entropy(*leaves, labels)
    scaled = oprt.grad(lambda *xs: 1024 * ops.linear_cross_entropy(*xs), (0, 1))
    assert math.isclose(loss.item(), wanted.item(), rel_tol=1e-4)
    gradients = torch.autograd.grad(wanted, exact)
    for ours in torch.autograd.grad(loss, leaves), oprt.jit(scaled)(x, w, labels):
        for result, gradient in zip(ours, gradients, strict=True):
            assert (result - gradient).norm() <= torch.finfo(x.dtype).eps * gradient.norm()


def test_each_rows_loss_may_be_weighted(device):
    x, labels, weights = np.float32([[1], [2], [4]]), np.array([0, 1, -100]), np.float32([1, 3, 5])

    def weighted(w):
        return (
            ops.softmax_cross_entropy(ops.linear(x, w), labels, ignore_index=-100) * weights
        ).sum()

    loss, dw = oprt.jit(oprt.value_and_grad(weighted))(np.zeros((2, 1), "float32"))
    assert loss == pytest.approx(4 * math.log(2))
    np.testing.assert_allclose(dw, [[2.5], [-2.5]])


@pytest.mark.parametrize("has_probabilities", [False, True])
def test_label_smoothing(device, has_probabilities):
    z, labels, dy = random(5, 7), np.array([6, 2, 0, 2, 1]), random(5)
    options = {"label_smoothing": 0.2} | ({} if has_probabilities else {"ignore_index": 2})
    labels = abs(random(5, 7, seed=1)) if has_probabilities else labels

    def theirs(z):
        target = torch.tensor(wide(labels) if has_probabilities else labels)
        return F.cross_entropy(z, target, reduction="none", **options) @ torch.tensor(wide(dy))

    ours = oprt.value_and_grad(lambda z: ops.softmax_cross_entropy(z, labels, **options) @ dy)
    loss, dz = ours(z)
    assert_agrees(loss, [dz], expected(theirs, z))


def test_an_ignored_row_adds_nothing_to_the_gradient_of_the_smoothing():
    def loss(share):
        z = np.float32([[0, 2], [5, 1]])
        return ops.softmax_cross_entropy(z, [1, -100], ignore_index=-100, label_smoothing=share)

    assert oprt.grad(lambda share: loss(share).sum())(np.array(0.2, "float32")) == pytest.approx(1)


def test_no_smoothing_allows_logits_of_minus_infinity(device):
    z = np.float32([[0, -np.inf, 0]])
    loss = ops.softmax_cross_entropy(z, np.array([0]), label_smoothing=0.0)
    np.testing.assert_allclose(loss, [math.log(2)], 1e-6)


def test_bad_options():
    z, labels = random(2, 3), np.array([0, 1])
    with pytest.raises(ValueError, match=r"label_smoothing must be from 0 to 1, got 1\.5"):
        ops.softmax_cross_entropy(z, labels, label_smoothing=1.5)
    with pytest.raises(TypeError, match="ignore_index needs classes"):
        ops.softmax_cross_entropy(z, z, ignore_index=0)
