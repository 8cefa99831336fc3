"""Changing sizes, random numbers, checkpoints, torch's switches and modes, and `explain`."""

import pytest
import torch
from torch.nn import functional as F  # noqa: N812
from torch.utils.checkpoint import checkpoint

import oprt
from oprt import ops
from oprt.runtime import caches
from oprt.torch import aten
from oprt.torch.aten.views import VIEWS
from tests.support import run_python
from tests.torch_backend.support import assert_as_eager, compiled, left_to_torch, report


def rows_and_sizes(x, w):
    y = (x @ w).view(x.shape[0] * 2, -1) * x.size(1) ** -0.5
    count = y.shape[0]
    z = y.cummax(0).values[: count - 1] + torch.arange(count - 1, device=x.device)[:, None]
    return z.softmax(0), count + 1


@pytest.mark.parametrize("dynamic", [None, True])
def test_changing_sizes_share_a_graph(device, dynamic):
    function = compiled(rows_and_sizes, dynamic=dynamic)
    w = torch.randn(5, 6, device=device, requires_grad=True)
    for call, rows in enumerate([3, 4, 7, 4, 9]):
        x = torch.randn(rows, 5, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if call > 1 else "default"):
            results = [each(x, w) for each in (function, rows_and_sizes)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y[0, 0], w) for y, _ in results))


def test_a_changing_float_is_planned_once(device):
    function, x = compiled(lambda x, rate: 1 / rate - x * (1 - rate)), torch.ones(3, device=device)
    for call, rate in enumerate([0.5, 0.25, 0.125, 2.0]):
        plans = set(caches.plans)
        assert function(x, rate).tolist() == [1 / rate - 1 + rate] * 3
        assert call < 2 or set(caches.plans) == plans


def test_a_constant_is_not_taken_for_a_changing_float(device):
    function = compiled(lambda x, rate: x * rate + x * (1 / torch.pi), dynamic=True)
    assert function(torch.ones((), device=device), 2.0).item() == pytest.approx(2 + 1 / torch.pi)


def test_a_float_that_shapes_the_trace(device):
    function = compiled(lambda x, low: x.clamp(min=low), dynamic=True)
    x = torch.arange(3.0, device=device)
    assert [function(x, low).tolist() for low in (0.5, 1.5)] == [[0.5, 1, 2], [1.5, 1.5, 2]]


def test_a_size_that_depends_on_the_data(device):
    def function(x):
        y = x.sin()
        return (y[y > 0] * 2).sum() + y.max().item() * y

    x = torch.randn(20, device=device)
    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
    ):
        assert_as_eager(function, x)


def test_dropout_follows_the_seed(device):
    function = compiled(lambda x: (F.dropout(x, 0.5), F.dropout(x, 0.5)))
    x = torch.ones(4096, device=device, requires_grad=True)
    torch.manual_seed(1)
    (y, twin), (later, _) = function(x), function(x)
    torch.manual_seed(1)
    assert torch.equal(function(x)[0], y)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert all(0.45 < (y != other).float().mean() < 0.55 for other in (twin, later))


def test_random_numbers_with_no_input(device):
    function = compiled(lambda: torch.rand(4096, device=device) * 2)
    first, second = function(), function()
    assert (first.device.type, torch.equal(first, second)) == (device, False)
    assert 0.95 < first.mean() < 1.05


def block(x, w):
    return F.dropout((x @ w).sin(), 0.5) @ w


@pytest.mark.filterwarnings("ignore:.*use_reentrant")
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_saves_only_its_inputs(device, is_reentrant):
    def function(x, w):
        return checkpoint(block, x, w, use_reentrant=is_reentrant)

    x, w = torch.ones(64, 8, device=device), torch.eye(8, device=device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
        y = compiled(function, fullgraph=True)(x.requires_grad_(), w)
    assert sum(each.numel() for each in saved) == x.numel() + w.numel()
    y.sum().backward()
    torch.testing.assert_close(x.grad, y.detach() / x.detach().tan())  # The same mask.
    assert left_to_torch(function, x, w) == []


def test_batch_norm_in_a_checkpoint(device):
    def run(wrap):
        torch.manual_seed(0)
        nn, x = torch.nn, torch.randn(8, 6, device=device)
        model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Tanh()).to(device)
        wrap(lambda x: checkpoint(model, x, use_reentrant=False))(x).sin().sum().backward()
        return model.state_dict(), [each.grad for each in model.parameters()]

    torch.testing.assert_close(run(compiled), run(lambda model: model), atol=1e-4, rtol=1e-4)


def test_oprts_own_ops_fuse_with_their_neighbours(device):
    @oprt.define_op("Bent")
    def bent(x, *, by: float = 1.0):
        return ops.tanh(x * by)

    bent.define_gradient(lambda x, dy, *, by: dy * by)
    shift = torch.arange(6.0, device=device)
    pair = oprt.jit(lambda x: {"z": x + shift, "a": ops.psmish(x)})

    def function(x):
        both = pair(bent(x.sin(), by=2.0))
        return both["a"] * both["z"].cos()

    x = torch.randn(4, 6, device=device, requires_grad=True)
    assert_as_eager(function, x)
    (program,) = report(function, x).programs
    assert (len(program.forward.steps), len(program.backward.steps)) == (1, 1)


def test_oprts_modules_follow_autocast(device):
    layer = oprt.torch.FusedLinear(
        8, 8, activation=oprt.torch.PSmish(learnable=True), device=device
    )
    with torch.autocast(device, torch.bfloat16):
        assert_as_eager(layer, torch.randn(4, 8, device=device), atol=0.02, rtol=0.02)


def test_torchs_switches_reach_the_planner(device):
    function, x = compiled(lambda x: x @ x), torch.ones(8, 8, device=device)

    def planned_with():
        function(x)
        options = list(caches.plans)[-1][4]
        return options.allow_tf32, options.deterministic

    assert planned_with() == (False, False)
    torch.set_float32_matmul_precision("high")
    torch.use_deterministic_algorithms(True)
    try:
        assert planned_with() == (True, True)
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("is_on", [False, True])
def test_cudnns_switches_reach_convolutions_alone(is_on, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", is_on)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", is_on)
    compiled(lambda x: torch.conv1d(x, x))(torch.ones(8, 8, 1))
    options = list(caches.plans)[-1][4]
    assert (options.allow_tf32, options.deterministic) == (False, False)
    assert options.convolutions == (is_on, is_on)


@pytest.mark.parametrize("mode", [None, "reduce-overhead", "max-autotune"])
def test_modes(device, mode):
    torch.manual_seed(0)
    layers = [each for _ in range(3) for each in (torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))]
    model = torch.nn.Sequential(*layers).to(device)
    function, kept = compiled(model, mode=mode), []
    for _ in range(6):
        x = torch.randn(4, 8, device=device, requires_grad=True)
        results = [each(x) for each in (function, model)]
        gradients = [torch.autograd.grad(y.sin().sum(), x)[0] for y in results]
        kept += [[y.detach() for y in results], gradients]
    for found, expected in kept:  # No later call has overwritten them.
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    executable = list(caches.executables.values())[-1]
    assert bool(executable._replay) == (device == "cuda" and mode is not None)
    assert executable.signature.options.tune == (mode == "max-autotune")


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"mode": "fast"}, "no mode 'fast'"), ({"options": {"shape_padding": True}}, "no options=")],
)
def test_unknown_settings_are_refused(settings, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, **settings)(torch.ones(2))


def test_a_failure_of_ours_is_an_error(monkeypatch):
    monkeypatch.setitem(aten.CONVERTERS, "add", lambda *_, **__: ops.exp("x", "y"))
    with pytest.raises(Exception, match=r"oprt failed to convert aten\.add"):
        compiled(lambda x: x + 1)(torch.ones(2))


def test_so_is_a_failure_in_a_view(monkeypatch):
    monkeypatch.setitem(VIEWS, "t", lambda *_: [][0])
    with pytest.raises(Exception, match=r"oprt failed to convert aten\.t"):
        compiled(lambda x: x.t() + 1)(torch.ones(2, 3))


def test_explain_prints_and_changes_nothing(device, capsys):
    nn = torch.nn
    model = nn.Sequential(nn.Unfold(1), nn.BatchNorm1d(3), nn.Mish(), nn.Dropout()).to(device)
    x = torch.randn(2, 3, 2, 2, device=device)
    generator = torch.random.get_rng_state()
    result = oprt.torch.explain(model, x)
    assert (text := capsys.readouterr().out) == f"{result}\n"
    assert text.startswith("1 graph, 1 oprt program, 1 op left to torch\ntorch runs unfold: ")
    assert all(part in text for part in ("aten.im2col", "Mish", "and backward"))
    assert (model[1].num_batches_tracked, model[1].running_mean.tolist()) == (0, [0] * 3)
    assert torch.equal(torch.random.get_rng_state(), generator)


def test_the_name_needs_no_import():
    code = """
        import sys, torch
        y = torch.compile(lambda x: x.relu() + 1, backend="oprt")(torch.ones(2, requires_grad=True))
        print(y.tolist(), "oprt" in sys.modules)
    """
    assert run_python(code) == "[2.0, 2.0] True"


@pytest.mark.gpu
def test_tensors_on_the_host_beside_those_on_the_gpu():
    def function(x, steps, scale):
        return (x + (steps * 2).to(x.device)).sin() * scale, steps + 1, x.sum().cpu()

    x = torch.randn(4, device="cuda", requires_grad=True)
    assert_as_eager(function, x, torch.arange(4.0), torch.tensor(3.0))
