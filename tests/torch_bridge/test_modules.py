import copy
import io

import numpy as np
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


@pytest.mark.parametrize("learnable", [True, ["beta"]])
@pytest.mark.parametrize(
    "beta",
    [
        lambda: 2,
        lambda: torch.tensor([[1.0], [2]]),
        lambda: torch.tensor([[1], [2]]),
        lambda: torch.tensor(2.0, requires_grad=True).expand(2, 1),
        lambda: torch.nn.Parameter(torch.tensor([[1.0], [2]])),
        lambda: np.float32([[2], [1]])[::-1],
        lambda: np.array(2),
        lambda: oprt.asarray(np.float32([[1], [2]]), device="cpu"),
    ],
)
def test_whatever_is_given_for_a_learnable_attribute_learns(beta, learnable):
    def values(array):
        return (array.detach().numpy() if torch.is_tensor(array) else np.asarray(array)).tolist()

    given, start, x = beta(), values(beta()), torch.linspace(-1, 1, 6).reshape(2, 3)
    module = oprt.torch.PSmish(beta=given, learnable=learnable)
    exact = torch.tensor(start, dtype=torch.float32, requires_grad=True)
    for y in (module(x), psmish(x, 1, exact)):
        y.sum().backward()
    torch.optim.SGD(module.parameters(), lr=1).step()
    torch.testing.assert_close(module.state_dict()["beta"], exact - exact.grad)
    assert module.beta is given if isinstance(given, torch.nn.Parameter) else values(given) == start
    for each in (through_a_file(module), copy.deepcopy(module).double(), module):
        each.reset_parameters()
        assert (each.beta.tolist(), each.beta.requires_grad) == (start, True)


def test_integers_learn_in_nn_too():
    layer, x = oprt.nn.Elu(np.array([1, 2])), np.float32([-1, -2])
    np.testing.assert_allclose(oprt.grad(lambda elu: elu(x).sum())(layer).alpha, np.expm1(x), 1e-6)


def test_a_state_dict_may_lack_an_array_only_if_it_is_of_the_first_version():
    module = oprt.torch.PSmish(beta=np.float32([1, 2]), learnable=True)
    state = module.state_dict()
    del state["beta"]
    with pytest.raises(RuntimeError, match=r"Missing key.*beta"):
        module.load_state_dict(state)
    state._metadata[""]["version"] = 1
    module.beta.data += 1
    module.load_state_dict(state)
    assert module.beta.tolist() == [1, 2]


def test_a_learnable_tensor_on_the_meta_device():
    with torch.device("meta"):
        real, meta = (
            oprt.torch.Swish(torch.ones(2, device=where), learnable=True).to_empty(device="cpu")
            for where in ("cpu", None)
        )
    real.reset_parameters()
    assert real.beta.tolist() == [1, 1]
    with pytest.raises(oprt.OprtError, match="beta was given on the meta device"):
        meta.reset_parameters()


@pytest.mark.parametrize(
    ("ours", "theirs", "values", "keywords"),
    [
        ("Mish", "Mish", (), {"inplace": True}),
        ("Relu", "ReLU", (True,), {}),
        ("Selu", "SELU", (True,), {}),
        ("Swish", "SiLU", (False,), {}),
        ("Elu", "ELU", (0.5, True), {}),
        ("Clip", "Hardtanh", (-1, 2, True), {}),
        ("LeakyRelu", "LeakyReLU", (), {"negative_slope": 0.2, "inplace": True}),
        ("Softplus", "Softplus", (1,), {"threshold": 20}),
    ],
)
@pytest.mark.parametrize("needs_gradients", [False, True])
def test_torchs_own_arguments(device, ours, theirs, values, keywords, needs_gradients):
    def results(kind):
        x = torch.linspace(-3, 3, 8, device=device, requires_grad=needs_gradients)
        hidden = x * 1
        y = kind(*values, **keywords)(view := hidden[1:])
        total = (y * hidden[:-1]).sum()
        return y is view, hidden, y, needs_gradients and torch.autograd.grad(total, x)

    torch.testing.assert_close(
        results(getattr(oprt.torch, ours)), results(getattr(torch.nn, theirs))
    )


@pytest.mark.parametrize("journey", [through_a_file, compiled, torch.vmap])
def test_inplace_with_a_learned_attribute(journey):
    module = oprt.torch.Activation(serf, beta=0.5, learnable=True, inplace=True)
    if journey is not through_a_file:
        module = oprt.torch.PSmish(beta=0.5, learnable=True, inplace=True)
    x = torch.linspace(-3, 3, 8, requires_grad=True)
    expected = module.op(x, **module.settings())
    journey(module)(hidden := x * 1)
    ours, theirs = ((y, torch.autograd.grad(y.sum(), x)) for y in (hidden, expected))
    torch.testing.assert_close(ours, theirs)


def test_every_activation_of_nn_has_a_module():
    layers = {"Dropout", "Embedding", "FusedLinear", "LayerNorm", "Linear", "RMSNorm"}
    layers |= {"AdaptiveAvgPool", "AvgPool", "BatchNorm", "Conv", "MaxPool"}
    names = set(oprt.nn.__all__) - layers - {"Layer", "Sequential"}
    x = torch.linspace(-3, 3, 9)
    for name in names:
        kind, overwritten = getattr(oprt.torch, name), x.clone()
        kind(inplace=True)(overwritten)
        torch.testing.assert_close([kind()(x), overwritten], [oprt.run_op(name, x)] * 2)
    assert repr(oprt.torch.PSmish(2, learnable=["beta"])) == (
        "PSmish(alpha=2.0, beta=learnable, precision='default')"
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: oprt.torch.Elu(alpah=1), "Did you mean 'alpha'"),
        (lambda: oprt.torch.Relu(learnable=True), r"float attributes are \[\]"),
        (lambda: oprt.torch.Softplus(2), "beta can only be 1, got 2"),
        (lambda: oprt.torch.Softplus(threshold=5), "threshold can only be 20, got 5"),
        (lambda: oprt.torch.Clip(min_val=0), "no attribute 'min_val'"),
        (lambda: oprt.torch.Activation("ReduceSum", inplace=True)(torch.ones(2)), "inplace=False"),
        (lambda: oprt.torch.FusedLinear(2, 2, "Mish"), "Did you mean activation='Mish'"),
        (lambda: oprt.torch.FusedLinear(2, 2, activation=torch.relu), "an op or a module"),
    ],
)
def test_errors(make, message):
    with pytest.raises(oprt.OprtError, match=message):
        make()
