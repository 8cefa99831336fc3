import copy
import io

import pytest

import oprt
from oprt import ops
from tests.torch_bridge.test_autograd import psmish

torch = pytest.importorskip("torch")
F = torch.nn.functional


@oprt.define_op("TorchSerf")
def serf(x, *, beta: float = 1.0):
    return x * ops.erf(ops.softplus(beta * x))


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        oprt.torch.FusedLinear(4, 8, activation=oprt.torch.PSmish(1.3, 0.7, learnable=True)),
        oprt.torch.Activation(serf, beta=0.5, learnable=True),
        oprt.torch.FusedLinear(8, 3, bias=False, activation="gelu"),
        oprt.torch.LeakyRelu(0.2),
    )


def in_torch(p, x):
    x = psmish(
        F.linear(x, p["0.weight"], p["0.bias"]), p["0.activation.alpha"], p["0.activation.beta"]
    )
    x = x * torch.erf(F.softplus(p["1.beta"] * x))
    return F.leaky_relu(F.gelu(F.linear(x, p["2.weight"]), approximate="tanh"), 0.2)


def through_a_file(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def compiled(module):
    module.compile(fullgraph=True, backend="aot_eager")
    return module


@pytest.mark.parametrize("journey", [copy.deepcopy, through_a_file, compiled])
def test_modules_survive(device, journey):
    (original := model())(torch.ones(2, 4))
    module, x = journey(original).to(device, torch.float64), torch.randn(5, 4).to(device).double()
    parameters = dict(module.named_parameters())
    ours, theirs = (
        (y, torch.autograd.grad(y.sum(), list(parameters.values())))
        for y in (module(x), in_torch(parameters, x))
    )
    torch.testing.assert_close(ours, theirs)
    assert len(parameters) == 6


def test_fused_linear_has_the_state_of_a_linear(device):
    plain, fused = (
        torch.nn.Linear(4, 8, device=device),
        oprt.torch.FusedLinear(4, 8, activation="Mish"),
    )
    fused.to(device).load_state_dict(plain.state_dict())
    for x in (torch.randn(4, device=device), torch.randn(2, 3, 4, device=device)):
        torch.testing.assert_close(fused(x), F.mish(plain(x)))


@pytest.mark.parametrize("other", [lambda: oprt.torch.Tanh(), torch.nn.Tanh])
def test_a_fused_linears_activation_can_be_replaced(other):
    layer, x = oprt.torch.FusedLinear(4, 3, activation="Relu"), torch.randn(5, 4)
    layer(x)
    layer.activation = other()
    torch.testing.assert_close(layer(x), F.linear(x, layer.weight, layer.bias).tanh())


def test_starting_on_the_meta_device():
    with torch.device("meta"):
        activation = oprt.torch.PSmish(1.5, learnable=True)
        layer = oprt.torch.FusedLinear(4, 3, dtype=torch.float64, activation=activation)
    layer.to_empty(device="cpu").apply(lambda module: module.reset_parameters())
    assert (activation.alpha.item(), activation.alpha.dtype) == (1.5, torch.float64)


def test_every_activation_of_nn_has_a_module():
    names = set(oprt.nn.__all__) - {"Layer", "LayerNorm", "Sequential", "FusedLinear"}
    x = torch.linspace(-3, 3, 9)
    for name in names:
        torch.testing.assert_close(getattr(oprt.torch, name)()(x), oprt.run_op(name, x))
    assert repr(oprt.torch.PSmish(2, learnable=["beta"])) == (
        "PSmish(alpha=2.0, beta=learnable, precision='default')"
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: oprt.torch.Elu(alpah=1), "Did you mean 'alpha'"),
        (lambda: oprt.torch.Relu(learnable=True), r"float attributes are \[\]"),
        (lambda: oprt.torch.FusedLinear(2, 2, "Mish"), "Did you mean activation='Mish'"),
        (lambda: oprt.torch.FusedLinear(2, 2, activation=torch.relu), "an op or a module"),
    ],
)
def test_errors(make, message):
    with pytest.raises(oprt.OprtError, match=message):
        make()
