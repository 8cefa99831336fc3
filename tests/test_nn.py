"""The layers of a language model, against torch's."""

import pickle

import numpy as np
import pytest

import oprt
from oprt import nn

X = np.random.default_rng(0).normal(size=(2, 3, 6)).astype("float32")


@pytest.mark.parametrize(
    ("name", "arguments", "x"),
    [
        ("Linear", (6, 4), X),
        ("Linear", (6, 4, False), X[0, 0]),
        ("Embedding", (5, 4), np.array([[1, 4], [1, 0]])),
        ("RMSNorm", (6,), X),
    ],
)
def test_a_layer_and_its_gradients_are_torchs(device, torch, name, arguments, x):
    layer = pickle.loads(pickle.dumps(getattr(nn, name)(*arguments).map(lambda p: p + 0.5)))
    theirs = getattr(torch.nn, name)(*arguments, **{"eps": 1e-5} if name == "RMSNorm" else {})
    theirs.load_state_dict({k: torch.tensor(p.numpy()) for k, p in layer.parameters().items()})
    (expected := theirs(torch.tensor(x))).square().sum().backward()
    np.testing.assert_allclose(layer(x), expected.detach(), 1e-5, 1e-5)
    gradients = oprt.grad(lambda layer: (layer(x) ** 2).sum())(layer).parameters()
    for key, p in theirs.named_parameters():
        np.testing.assert_allclose(gradients[key], p.grad, 1e-4, 1e-4)


def test_a_seed_and_a_dtype_decide_the_parameters(device):
    first, again, other = (nn.Embedding(50, 40, dtype="float16", rng=seed) for seed in (1, 1, 2))
    assert first.weight.dtype == "float16"
    assert first.weight.numpy().tolist() == again.weight.numpy().tolist()
    assert first.weight.numpy().tolist() != other.weight.numpy().tolist()
    assert first.weight.numpy().std() == pytest.approx(1, abs=0.1)


def test_dropout_drops_only_with_a_key(device):
    dropout, ones = nn.Dropout(0.75), np.ones(4096, "float32")
    assert dropout(ones) is ones
    dropped = np.asarray(dropout(ones, oprt.random.key(0)))
    assert set(dropped) == {0, 4}
    assert (dropped == 0).mean() == pytest.approx(0.75, abs=0.03)


def test_bad_sizes_and_rates_are_refused():
    rates = [(nn.Dropout, 1.5), (nn.Dropout, None)]
    norms = [(nn.RMSNorm, -3), (nn.LayerNorm, -3), (nn.BatchNorm, 2.5)]
    for kind, *given in *rates, *norms, (nn.Linear, -1, 2), (nn.Embedding, 3, 2.5):
        with pytest.raises(oprt.OprtError):
            kind(*given)


def test_a_conv_net_gives_torchs_results_and_running_statistics(device):
    torch = pytest.importorskip("torch")
    conv, norm = nn.Conv(4, 6, 3, padding=1, groups=2, rng=0), nn.BatchNorm(6)
    pools = nn.Sequential(nn.MaxPool(2), nn.AvgPool(2, 1), nn.AdaptiveAvgPool((2, 1)))
    theirs = torch.nn.Sequential(
        *(torch.nn.Conv2d(4, 6, 3, padding=1, groups=2), torch.nn.BatchNorm2d(6)),
        *(torch.nn.MaxPool2d(2), torch.nn.AvgPool2d(2, 1), torch.nn.AdaptiveAvgPool2d((2, 1))),
    )
    theirs[0].load_state_dict({k: torch.tensor(x.numpy()) for k, x in conv.parameters().items()})
    assert 0.9 < abs(conv.weight.numpy()).max() * 18**0.5 <= 1
    x = np.random.default_rng(0).standard_normal((3, 4, 9, 8), np.float32)

    @oprt.jit
    def results(conv, norm, running, x):
        y, running = norm(conv(x), running, training=True)
        return pools(y), pools(norm(conv(x))), pools(norm(conv(x), running)), *running

    ours = results(conv, norm, norm.init(), oprt.asarray(x, device=device))
    expected = [theirs(torch.tensor(x))] * 2 + [theirs.eval()(torch.tensor(x))]
    expected += [theirs[1].running_mean, theirs[1].running_var]
    for result, exact in zip(ours, expected, strict=True):
        np.testing.assert_allclose(result.numpy(), exact.detach(), 1e-5, 1e-5)
    assert list(norm.parameters()) == ["weight", "bias"]


@pytest.mark.parametrize("how", [{"training": False}, {"running": True}, {"running": [1.0]}])
def test_a_batch_norm_does_not_train_by_mistake(how):
    with pytest.raises(TypeError, match="running must be a mean and a variance"):
        nn.BatchNorm(2)(np.ones((3, 2), np.float32), **how)


def test_a_convs_kernel_gives_its_rank_and_its_arguments_are_checked():
    assert nn.Conv(2, 3, (5,), bias=False)(np.ones((1, 2, 8), np.float32)).shape == (1, 3, 4)
    with pytest.raises(ValueError, match="Conv: groups must divide 4 and 6 channels, got 4"):
        nn.Conv(4, 6, 3, groups=4)
    with pytest.raises(ValueError, match="Conv: stride is one integer or 2"):
        nn.Conv(4, 6, 3, stride=(1, 1, 1))
    with pytest.raises(ValueError, match="Conv: kernel is one to three positive sizes, got 0"):
        nn.Conv(4, 6, 0)
    layer = nn.Conv(2, 3, 2, stride=np.array([1, 2]), padding=[(0, 1), 2])
    assert oprt.jit(nn.Conv.__call__)(layer, np.ones((1, 2, 4, 4), "f")).shape == (1, 3, 4, 4)
