import collections
import functools

import pytest

import oprt
from oprt import ops
from tests.support import run_python
from tests.torch_bridge.test_autograd import CALLS, block, leaves

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


def with_gradients(function, inputs):
    y = function(*inputs)
    return y, torch.autograd.grad(y.sin().sum(), inputs)


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_both_ways(device, name):
    ours, theirs, shapes = CALLS[name]
    compiled = torch.compile(lambda *xs: ours(*xs) * 2, fullgraph=True, backend="aot_eager")
    inputs = leaves(device, *shapes)
    expected = with_gradients(lambda *xs: theirs(*xs) * 2, inputs)
    torch.testing.assert_close(with_gradients(compiled, inputs), expected)


def test_new_batch_sizes_share_one_graph(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    _, theirs, (_, *weights) = CALLS["jitted"]
    ours = oprt.jit(lambda x, w, b: block({"w": w, "b": b}, x, 0.5)["y"])
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours, fullgraph=True, backend=counter)
    for rows in range(2, 14):
        inputs = leaves(device, (rows, 7, 4), *weights)
        torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(theirs, inputs))
    assert counter.frame_count == 2


def test_sizes_that_follow_no_simple_rule_and_changing_floats(device):
    halves = oprt.jit(lambda x, factor: ops.concat([x[1:], x]) * factor)
    compiled = torch.compile(lambda x, f: halves(x, f).sum(0), fullgraph=True, backend="aot_eager")
    for rows in (3, 4, 5):
        (x,) = leaves(device, (rows, 2))
        torch.testing.assert_close(compiled(x, rows / 2), (x[1:].sum(0) + x.sum(0)) * rows / 2)


def test_nested_results_of_several_calls(device):
    pair = collections.namedtuple("Pair", "left right")
    nested = oprt.jit(lambda x: {"pair": pair(-x, [x * 2, None]), "count": len(x)})
    net = oprt.Net().add("Relu", "x", "y")

    def function(x):
        return nested(x), ops.split(x, 2), nested(x[:2]), net.run({"x": x})

    (x,) = leaves(device, (4,))
    results = torch.compile(function, fullgraph=True, backend="aot_eager")(x)
    assert torch.utils._pytree.tree_structure(results) == torch.utils._pytree.tree_structure(
        function(x)
    )
    torch.testing.assert_close(results, function(x))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_what_is_not_used_has_no_gradient(device, is_compiled):
    both = oprt.jit(lambda x, y: (x * 2, ops.sqrt(x * y)))
    x, y = (torch.zeros(2, device=device, requires_grad=True) for _ in range(2))
    first = torch.compile(lambda: both(x, y)[0], backend="aot_eager", disable=not is_compiled)
    first().sum().backward()
    assert (x.grad.tolist(), y.grad) == ([2, 2], None)


@pytest.mark.parametrize(
    "function", [lambda x: (x * 2, len(x)), lambda x: (x[:512] * 2,), lambda x: (x[:16] * 2,)]
)
def test_sizes_are_never_guessed_wrong(function):
    def mean(x, jitted=oprt.jit(function)):  # noqa: B008
        y, *count = jitted(x)
        return y.sum() / (count[0] if count else len(y))

    compiled = torch.compile(mean, fullgraph=True, backend="aot_eager")
    assert [compiled(torch.ones(n)).item() for n in (3, 4, 40, 1000, 900, 100)] == [2] * 6


def test_a_size_that_breaks_the_rule_later_is_an_error():
    jitted = oprt.jit(lambda x: x[:1] * 2 if len(x) == 7 else x * 2)
    compiled = torch.compile(lambda x: jitted(x).mean(), backend="aot_eager", dynamic=True)
    assert compiled(torch.ones(5)) == 2
    with pytest.raises(ValueError, match="dynamic=False"):
        compiled(torch.ones(7))


def test_debug_and_a_changing_tensor_attribute_need_no_compiling():
    beta = torch.tensor(1.0)
    compiled = torch.compile(
        lambda x: ops.sqrt(ops.swish(x, beta=beta)), fullgraph=True, backend="aot_eager"
    )
    for step in range(12):
        expected = torch.sigmoid(beta.fill_(step)).sqrt()
        torch.testing.assert_close(compiled(torch.ones(())), expected)
    with oprt.options(debug=True), pytest.raises(FloatingPointError, match="Sqrt"):
        compiled(-torch.ones(()))


@pytest.mark.parametrize("elu", [ops.elu, functools.partial(oprt.run_op, "Elu")])
def test_a_call_with_out_runs_between_two_graphs(device, elu):
    def function(x, out):
        return elu(2 * x, out=out) + 1

    x, out = torch.randn(2, 5, device=device)
    reason = "cannot join a graph" if torch.__version__ >= "2.8" else "call_between_graphs"
    with pytest.raises(Exception, match=reason):
        torch.compile(function, fullgraph=True, backend="aot_eager")(x, out)
    compiled = torch.compile(function, backend="aot_eager")
    for each in (x, -x):
        expected = torch.nn.functional.elu(2 * each)
        torch.testing.assert_close((compiled(each, out), out), (expected + 1, expected))


@pytest.mark.parametrize("given", ["a key", "a layer", "a function"])
def test_so_does_one_with_what_a_graph_cannot_hold(device, given):
    layer, key, apply = oprt.nn.Linear(5, 5), oprt.random.key(0), oprt.jit(lambda x, f: f(x))
    call = {
        "a key": lambda x: ops.dropout(x, key, rate=0.5),
        "a layer": lambda x: apply(x, layer),
        "a function": lambda x: apply(x, ops.tanh),
    }[given]
    x = torch.randn(2, 5, device=device)
    compiled = torch.compile(lambda x: call(2 * x) + 1, backend="aot_eager")
    torch.testing.assert_close(compiled(x), call(2 * x) + 1)


def test_a_type_is_no_such_function():
    cast = torch.compile(lambda x: ops.cast(x, dtype=float), fullgraph=True, backend="aot_eager")
    assert cast(torch.ones(2)).dtype is torch.float64


def test_func_grad_inside(device):
    x = torch.randn(5, device=device)
    slope = torch.func.grad(lambda x: ops.tanh(x).sum())
    compiled = torch.compile(slope, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), 1 - x.tanh() ** 2)


def test_vmap_inside(device):
    (x,) = leaves(device, (3, 4, 5))
    compiled = torch.compile(
        torch.vmap(lambda x: ops.softmax(x, 0), 1), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(compiled(x), x.softmax(0).movedim(1, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_with_autocast_and_channels_last(mode):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(8, 16, 1),
        oprt.torch.PSmish(learnable=True),
        oprt.torch.FusedLinear(16, 32, activation="Mish"),
    ).cuda()
    x = torch.randn(4, 8, 16, 16, device="cuda").to(memory_format=torch.channels_last)

    def step(function):
        with torch.autocast("cuda", torch.bfloat16):
            loss = function(x).float().square().mean()
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    compiled, expected = torch.compile(model, fullgraph=True, mode=mode), step(model)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(step(compiled), expected, rtol=0.03, atol=1e-3)


def test_opcheck(device):
    from oprt.torch import custom_op as compiled

    x, w, b = leaves(device, (4, 3), (5, 4), (5,))
    torch.compile(lambda: block({"w": w, "b": b}, x.T, 0.5), fullgraph=True, backend="eager")()
    key = list(compiled.entries)[-1]
    inputs = [w, b, x.detach().T.requires_grad_()]
    assert set(torch.library.opcheck(compiled.custom_op, (inputs, key, None)).values()) == {
        "SUCCESS"
    }


def test_the_first_call_of_a_process_may_be_a_compiled_one():
    printed = run_python("""
        import oprt, torch, warnings
        warnings.simplefilter("ignore")
        plus = torch.compile(lambda x: oprt.ops.relu(x) + 1, fullgraph=True, backend="aot_eager")
        print(plus(torch.tensor([-1.0, 2.0])).tolist())
    """)
    assert printed == "[1.0, 3.0]"


def test_a_torch_that_is_too_old_is_named(monkeypatch):
    compiled = torch.compile(lambda x: ops.relu(x), fullgraph=True, backend="eager")
    compiled(torch.ones(2))  # So that nothing is first imported under the wrong version.
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0"))
    with pytest.raises(Exception, match=r"needs torch 2\.7 or later, got 2\.6\.0"):
        compiled(torch.ones(2, 2))


def test_compiling_does_not_read_the_table_of_modules():
    """An import on another thread would change it under the compiler."""
    guards = []
    function = oprt.jit(lambda x: ops.elu(x))
    compiled = torch._dynamo.optimize("eager", guard_export_fn=guards.extend, nopython=True)
    assert compiled(lambda x: function(ops.neg(x)))(torch.zeros(2)).tolist() == [0, 0]
    assert guards
    assert [guard.name for guard in guards if "sys.modules" in guard.name] == []
