"""oprt's calls as ATen's operators: torch.export, torch.onnx.export and the meta device."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import oprt  # noqa: E402
from oprt import ops  # noqa: E402
from oprt.graph.op import Primitive  # noqa: E402
from oprt.graph.registry import builtins  # noqa: E402
from oprt.ops import ufuncs  # noqa: E402
from oprt.ops.activations import ACTIVATIONS  # noqa: E402
from oprt.torch import autograd  # noqa: E402
from oprt.torch.exporting.formula import run_in_aten  # noqa: E402
from oprt.torch.exporting.functions import function_for  # noqa: E402
from oprt.torch.exporting.steps import _FORMULAS  # noqa: E402
from tests.differential.checking import compiled, judge  # noqa: E402
from tests.differential.drawing import draw  # noqa: E402
from tests.differential.table import OPS  # noqa: E402
from tests.ops.samples import SAMPLES  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
either_way = pytest.mark.parametrize("strict", [False, True], ids=["not strict", "strict"])
ANY_BATCH = ({0: torch.export.Dim("batch")},)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def in_aten(function, *arguments):
    """On real tensors, by the route that an export takes, which is far quicker than exporting."""
    route = {"needs_torch": lambda _: True, "is_plain": lambda _: False}
    with mock.patch.multiple(autograd, apply=(spy := mock.Mock(wraps=run_in_aten)), **route):
        results = oprt.jit(lambda *each: function(*each))(*arguments)
    spy.assert_called_once()
    return results


def as_tensor(array):
    wide = np.array(array, np.float32 if array.dtype.name == "bfloat16" else None)
    return torch.from_numpy(wide).to(getattr(torch, array.dtype.name))


def assert_program_is_right(program):
    tensors = [as_tensor(program.inputs[name].contents()) for name in program.arguments]
    results = in_aten(compiled(program, "cpu"), *tensors, *program.floats.values())
    judge(program, [np.array(oprt.asarray(y)) for y in results])


@pytest.mark.parametrize("name", OPS)
def test_each_op(name):
    assert_program_is_right(draw(0, name))


def test_each_primitive_has_a_function_or_a_formula():
    only_in_plans = {"ReduceByKey", "ReduceRuns"}
    primitives = [op for op in builtins.values() if isinstance(op, Primitive)]
    lacking = [op for op in primitives if not function_for(op.name) and op not in _FORMULAS]
    assert {op.name for op in lacking if not callable(getattr(op, "onnx", 0))} == only_in_plans


UFUNCS = [op for op in vars(ufuncs).values() if isinstance(op, Primitive) and op is not ops.where]


@pytest.mark.parametrize("op", UFUNCS, ids=lambda op: op.name)
def test_numpys_further_functions(op):
    inputs = torch.randn(len(op.schema.inputs), 50) * 2
    torch.testing.assert_close(in_aten(op, *inputs), op(*inputs), equal_nan=True)


def assert_alike_both_ways(ours, theirs, *inputs):
    inputs = [x.requires_grad_() for x in inputs]
    expected, result = ours(*inputs), theirs(*inputs)
    torch.testing.assert_close(result, expected, equal_nan=True)
    dy = torch.randn_like(expected)
    gradients = [torch.autograd.grad(y, inputs, dy) for y in (result, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", SAMPLES)
def test_torchs_gradient_is_oprts(name):
    call, _, shapes = SAMPLES[name]
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    assert_alike_both_ways(oprt.jit(call), lambda *each: in_aten(call, *each), *inputs)


@pytest.mark.parametrize("op", ACTIVATIONS, ids=lambda op: op.name)
def test_activations_at_their_kinks_and_in_their_tails(op):
    x = torch.tensor([0, 1, 2.5, 3, 6, 30, 100, 1e4])
    assert_alike_both_ways(op, lambda x: in_aten(op, x), torch.cat([x, -x]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_a_key_gives_the_same_numbers(dtype):
    def drawn(key):
        first, second = oprt.random.split(key, 2)
        uniform = oprt.random.uniform(first, (3, 50), dtype=dtype)
        return ops.dropout(uniform, second, rate=0.5), oprt.random.normal(key, (9,), dtype=dtype)

    key = torch.tensor([-5, 2**31 - 1], dtype=torch.int32)
    torch.testing.assert_close(in_aten(drawn, key), oprt.jit(drawn)(key))


def test_no_result_shares_memory():
    x = torch.ones(2, 3)
    results = in_aten(lambda x: (x, x.T, ops.expand(x, (2, 2, 3)), x + 1, x + 1), x)
    assert len({each.untyped_storage().data_ptr() for each in (x, *results)}) == 6


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def net():
    """With a built-in op, a user's, a jitted function that closes over an array, and modules."""

    @oprt.define_op("Serf")
    def serf(x, *, beta: float = 1.0):
        return x * ops.erf(ops.softplus(beta * x))

    gains = np.linspace(1, 2, 6, dtype=np.float32)
    return torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3),
        oprt.torch.PSmish(1.3, 0.7, learnable=["alpha"]),
        oprt.torch.Relu(inplace=True),
        torch.nn.Flatten(),
        oprt.torch.FusedLinear(16, 6, activation=serf),
        Calls(oprt.jit(lambda x: ops.layer_norm(x * gains) - x.mean(0))),
        Calls(lambda x: ops.softmax(serf(x, beta=0.5))),
    ).eval()


@either_way
def test_a_net_is_exported_for_any_batch(net, strict, device):
    net, x = net.to(device), torch.randn(5, 3, 4, 4, device=device)
    program = torch.export.export(net, (x,), dynamic_shapes=ANY_BATCH, strict=strict)
    assert "oprt" not in str(program.graph)
    for batch in (1, 5, 8):
        assert_alike_both_ways(net, program.module(), torch.randn(batch, 3, 4, 4, device=device))


def test_it_loads_in_a_process_without_oprt(net, tmp_path):
    x = torch.randn(5, 3, 4, 4)
    torch.export.save(torch.export.export(net, (x,), dynamic_shapes=ANY_BATCH), tmp_path / "n.pt2")
    torch.save((x[:3], net(x[:3]).detach()), tmp_path / "example.pt")
    script = """import sys, torch
sys.modules["oprt"] = None
x, y = torch.load("example.pt")
torch.testing.assert_close(torch.export.load("n.pt2").module()(x), y)"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_torch_onnx_export(net):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    x = torch.randn(5, 3, 4, 4)
    saved = torch.onnx.export(net, (x,), dynamic_shapes=ANY_BATCH, dynamo=True, verbose=False)
    session = runtime.InferenceSession(saved.model_proto.SerializeToString())
    (y,) = session.run(None, {session.get_inputs()[0].name: x[:3].numpy()})
    torch.testing.assert_close(torch.from_numpy(y), net(x[:3]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.attention(x, x, x, causal=True),
        lambda x: ops.concat([x[..., ::-2], x.reshape(len(x), 4, 3).transpose(0, 2, 1)], -1),
        lambda x: ops.gather(x, ops.argmax(x[0, 0])[None], 2) + ops.arange(len(x))[:, None, None],
        lambda x: ops.rms_norm(x.astype("bfloat16")).mean(0),
    ],
)
def test_sizes_in_a_formula_follow_the_batch(function):
    model, x = Calls(oprt.jit(function)), torch.randn(7, 3, 4)
    exported = torch.export.export(model, (x[:5],), dynamic_shapes=ANY_BATCH).module()
    torch.testing.assert_close(exported(x), model(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / np.sqrt(len(x)),
        lambda x: x if len(x) % 2 else -x,
        lambda x: x + np.full(3, len(x), np.float32),
    ],
)
def test_a_batch_that_the_formula_depends_on_otherwise_is_pinned(function):
    model, x = Calls(oprt.jit(function)), torch.randn(4, 3)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))
    with pytest.raises(Exception, match="specialized it to be a constant"):
        torch.export.export(model, (x,), dynamic_shapes=ANY_BATCH)


def test_a_users_pointwise_gradient_rule_holds():
    @oprt.define_op("Quantise")
    def quantise(x, step):
        return ops.round(x / step) * step

    quantise.define_gradient(lambda x, step, dy: (dy * (abs(x) < 1), dy * x))
    model = Calls(oprt.jit(lambda x: ops.tanh(quantise(x, x[0] ** 2))))
    x = torch.randn(4, 3, requires_grad=True)
    assert_alike_both_ways(model, torch.export.export(model, (x,)).module(), x)


def test_on_the_meta_device(net):
    x = torch.empty(5, 3, 4, 4, device="meta", requires_grad=True)
    y = ops.mul(net.to("meta")(x), np.ones(6, np.float32))
    y.sum().backward()
    assert (y.shape, y.device.type) == ((5, 6), "meta")
    assert all(each.grad.shape == each.shape for each in (x, *net.parameters()))
    assert ops.argmax(x.detach(), 1).dtype == torch.int64


def test_attributes_are_checked():
    with pytest.raises(oprt.OprtError, match="alpha must not be 0"):
        ops.celu(torch.empty(3, device="meta"), alpha=0.0)


def test_an_op_with_no_formula_is_refused():
    twice = oprt.declare_op("Twice", reference=lambda x: 2 * x)(lambda x: x)
    with pytest.raises(oprt.OprtError, match="Twice has kernels but no formula"):
        torch.export.export(Calls(twice), (torch.ones(3),))
