"""A linear layer and its cross-entropy, as people write them, against torch in float64."""

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.ops import linear_loss
from oprt.ops.patterns import loss as pattern
from tests.planner.test_stock_layers import both_passes
from tests.support import assert_close_by_norm, plan_on_gpu, random, spec

torch = pytest.importorskip("torch")
F = torch.nn.functional

from tests.torch_backend.support import compiled  # noqa: E402
from tools.benchmarks.checking import ops_run_by  # noqa: E402

CLASSES = 13


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(pattern, "LARGE_LOGITS", 1)
    monkeypatch.setattr(linear_loss, "CHUNK_BYTES", 2000)


def flat(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, CLASSES), labels.reshape(-1), **options)


def with_a_z_loss(x, w, b, labels):
    logits = F.linear(x, w)
    return flat(logits, labels) + logits.logsumexp(-1).square().mean()


RECOGNISED = {
    "a bias": lambda x, w, b, y: flat(F.linear(x, w, b), y),
    "a sum": lambda x, w, b, y: flat(x @ w.T + b, y, reduction="sum"),
    "columns": lambda x, w, b, y: flat(x @ w.view(-1, CLASSES), y, label_smoothing=0.1),
    "a cap": lambda x, w, b, y: flat(3 * (F.linear(x, w) / 3).tanh(), y),
    "a learned scale": lambda x, w, b, y: flat(F.linear(x, w) * b[0].exp(), y),
    "two uses": lambda x, w, b, y: flat((z := F.linear(x, w)) * z.sigmoid(), y),
    "a shift": lambda x, w, b, y: flat(F.linear(x, w)[:, :-1].contiguous() / 2, y[:, 1:]),
    "classes second": lambda x, w, b, y: F.cross_entropy(F.linear(x, w).transpose(1, 2), y),
    "all ignored": lambda x, w, b, y: flat(F.linear(x, w), y * 0 - 100),
}
LEFT_ALONE = {
    "a z-loss": with_a_z_loss,
    "class weights": lambda x, w, b, y: flat(F.linear(x, w), y, weight=b.detach().abs()),
    "each row": lambda x, w, b, y: flat(F.linear(x, w), y, reduction="none").square().sum(),
    "row scales": lambda x, w, b, y: flat(F.linear(x, w) * x[..., :1], y),
    "a log of some rows": lambda x, w, b, y: flat(
        F.linear(x.abs() * (7.5 - torch.arange(9))[:, None], w.abs())[:, :-1].log(), y[:, 1:]
    ),
    "some classes": lambda x, w, b, y: F.cross_entropy(F.linear(x, w)[0, :, 1:], y[0].clip(0, 9)),
}


def operands(device):
    labels = np.random.default_rng(0).integers(CLASSES, size=(4, 9))
    labels[:, 2] = -100
    arrays = random(4, 9, 4), random(CLASSES, 4), random(CLASSES), labels
    return [torch.tensor(each, device=device) for each in arrays]


def backward_matmuls(function, device, use=lambda loss: loss):
    """Checks the loss and its gradients."""
    torch.compiler.reset()
    *arrays, labels = operands(device)
    ours, exact = (
        [x.to(t, copy=True).requires_grad_() for x in arrays] for t in (torch.float, torch.double)
    )
    loss, wanted = use(compiled(function)(*ours, labels)), use(function(*exact, labels))
    count = ops_run_by((3 * loss).backward)["MatMul"]
    (3 * wanted).backward()
    for result, reference in [
        (loss, wanted),
        *((x.grad, y.grad) for x, y in zip(ours, exact, strict=True)),
    ]:
        reference = reference if reference is None else reference.float()
        torch.testing.assert_close(result, reference, rtol=1e-4, atol=1e-4, equal_nan=True)
    return count


@pytest.mark.parametrize("name", RECOGNISED)
def test_the_backward_pass_only_scales(device, small, name):
    assert backward_matmuls(RECOGNISED[name], device) == 0


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_other_losses_are_left_alone(small, name):
    assert backward_matmuls(LEFT_ALONE[name], "cpu") == 2


def test_small_logits_are_left_alone():
    assert backward_matmuls(RECOGNISED["a bias"], "cpu") == 2


def test_logits_that_are_returned_may_have_a_cotangent(device, small):
    def model(x, w, b, labels):
        logits = F.linear(x, w, b)
        return flat(logits, labels), logits

    assert backward_matmuls(model, device, lambda pair: pair[0]) == 0
    assert backward_matmuls(model, device, lambda pair: pair[0] + pair[1].square().mean()) == 2


def test_a_learned_float16_scale_does_not_overflow(small, monkeypatch):
    monkeypatch.setattr(linear_loss, "CHUNK_BYTES", 2**20)
    x, w = random(4000, 4, dtype="float16"), random(CLASSES, 4, dtype="float16")

    def loss(scale):
        return ops.softmax_cross_entropy(x @ ops.transpose(w) * scale, np.zeros(4000, int)).mean()

    scale = torch.tensor(2.0, dtype=torch.double, requires_grad=True)
    logits = torch.tensor(x).double() @ torch.tensor(w).double().T * scale
    F.cross_entropy(logits, torch.zeros(4000, dtype=torch.long)).backward()
    assert oprt.grad(loss)(np.array(2, "float16")) == pytest.approx(scale.grad.item(), 0.01)


def shifted_mean(x, w, labels):
    logits = ops.linear(x, w)[:, :-1].astype("float32")
    return ops.softmax_cross_entropy(logits, labels[:, 1:]).mean()


def test_a_mean_under_jit(device, small):
    x, w, _, labels = operands("cpu")
    labels, exact = labels.clip(0), [each.double().requires_grad_() for each in (x, w)]
    wanted = flat(F.linear(*exact)[:, :-1], labels[:, 1:])
    step = oprt.jit(oprt.value_and_grad(shifted_mean, (0, 1)))
    arrays = x.numpy(), w.numpy(), labels.numpy()
    assert any("LinearCrossEntropy" in each.ops for each in oprt.explain(step, *arrays).steps)
    loss, gradients = step(*arrays)
    references = wanted.detach(), *torch.autograd.grad(wanted, exact)
    for result, reference in zip((loss, *gradients), references, strict=True):
        assert_close_by_norm(result, reference.numpy(), factor=8)


@pytest.mark.parametrize("function", [shifted_mean, oprt.value_and_grad(shifted_mean, (0, 1))])
def test_one_chunk_of_large_logits_is_alive(function):
    x, w = spec(16, 2048, 768, dtype="bfloat16"), spec(50257, 768, dtype="bfloat16")
    plan = plan_on_gpu(function, x, w, spec(16, 2048, dtype="int64"))
    assert plan.arena_bytes < 2**30 + 4 * 50257 * 768


@pytest.mark.parametrize(("classes", "cap"), [(32000, None), (32000, 30), (50257, None)])
def test_a_stock_head_passes_over_its_logits_once(classes, cap):
    def head(x, w, labels):
        logits = ops.linear(x, w)
        logits = cap * ops.tanh(logits / cap) if cap else logits
        labels = ops.pad(labels, [(0, 0), (0, 1)], constant_values=-100)[:, 1:].reshape(-1)
        rows = logits.astype("float32").reshape(-1, classes)
        losses = ops.softmax_cross_entropy(rows, labels, ignore_index=-100)
        return losses.sum() / (labels != -100).sum().astype("float32"), logits

    x, w = spec(8, 2048, 768, dtype="bfloat16"), spec(classes, 768, dtype="bfloat16")
    forward, backward = both_passes(head, x, w, spec(8, 2048, dtype="int64"))
    loops = [step for step in forward.steps + backward.steps if step.nodes[0].builtin != "MatMul"]
    assert sum(step.bytes for step in loops) < 2.3 * (8 * 2048 * classes * 2)
    assert forward.arena_bytes <= 2**30
