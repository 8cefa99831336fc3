"""Caffe2's ops for images, in a net, against torch in float64."""

import pickle

import numpy as np
import pytest

import oprt

torch = pytest.importorskip("torch")
F = torch.nn.functional
X, W, B, C = (2, 4, 7, 6), (6, 4, 3, 2), (6,), (4,)
LABELS = np.array([[3], [0]], np.int32)


def nhwc(function):
    def moved(*arrays):
        return function(*(x.movedim(-1, 1) if x.ndim > 2 else x for x in arrays)).movedim(1, -1)

    return moved


def in_training(x, scale, bias, mean, var):
    mean, var, axes = mean.detach().clone(), var.detach().clone(), (0, 2, 3)
    y = F.batch_norm(x, mean, var, scale, bias, training=True, momentum=0.1)
    return y, mean, var, x.mean(axes), (x.var(axes, correction=0) + 1e-5).rsqrt()


def weighted_loss(x, weights):
    losses = F.cross_entropy(x.flatten(1), torch.tensor([3, 0]), reduction="none")
    loss = 2 * (losses * weights.detach()).sum() / weights.detach().sum()
    return loss, x.flatten(1).softmax(1).reshape(x.shape)


# fmt: off
CASES = [
    ("Conv", [X, W, B], {}, F.conv2d),
    ("Conv", [X, (6, 2, 3, 3)], {"kernel": 3, "stride": 2, "pad": 1, "group": 2},
     lambda x, w: F.conv2d(x, w, stride=2, padding=1, groups=2)),
    ("Conv", [X, W], {"pad_t": 0, "pad_l": 1, "pad_b": 2, "pad_r": 3, "stride_h": 2, "stride_w": 1},
     lambda x, w: F.conv2d(F.pad(x, (1, 3, 0, 2)), w, stride=(2, 1))),
    ("Conv", [(1, 2, 5, 5, 5), (3, 2, 2, 2, 2)],
     {"pads": [1, 0, 0, 0, 0, 2], "dilations": [2, 1, 1]},
     lambda x, w: F.conv3d(F.pad(x, (0, 2, 0, 0, 1, 0)), w, dilation=(2, 1, 1))),
    ("Conv", [X, W], {"legacy_pad": 2, "stride": 2},
     lambda x, w: F.conv2d(F.pad(x, (0, 0, 1, 1)), w, stride=2)),
    ("Conv", [(2, 7, 6, 4), (6, 3, 2, 4), B], {"order": "NHWC"}, nhwc(F.conv2d)),
    ("MaxPool", [X], {"kernel": 2}, lambda x: F.max_pool2d(x, 2, 1)),
    ("MaxPool", [X], {"kernel": 3, "stride": 2, "legacy_pad": 3},
     lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True)),
    ("MaxPool", [X], {"global_pooling": 1, "order": "NHWC"}, lambda x: x.amax((1, 2), True)),
    ("AveragePool", [X], {"kernel_h": 3, "kernel_w": 2, "pad": 1},
     lambda x: F.avg_pool2d(x, (3, 2), 1, 1, count_include_pad=False)),
    ("AveragePool", [X], {"kernel": 3, "pad": 1, "count_include_pad": True},
     lambda x: F.avg_pool2d(x, 3, 1, 1)),
    ("SpatialBN", [X, C, C, C, C], {}, in_training),
    ("SpatialBN", [(2, 7, 6, 4), C, C, C, C], {"is_test": 1, "order": "NHWC"},
     lambda x, scale, bias, mean, var: (x - mean) / (var + 1e-5).sqrt() * scale + bias),
    ("Flatten", [X], {}, lambda x: x.flatten(1)),
    ("Flatten", [X], {"axis": 4}, lambda x: x.reshape(-1, 1)),
    ("Sum", [X, X, X], {}, lambda *xs: sum(xs)),
    ("WeightedSum", [X, (1,), X, ()], {}, lambda x, a, y, b: x * a + y * b),
]
# fmt: on


def assert_as_torch(net, outputs, shapes, reference, device, **further):
    """The outputs, and the gradients of the first."""
    rng = np.random.default_rng(0)
    feeds = {f"x{at}": np.asarray(rng.uniform(0.5, 2, shape)) for at, shape in enumerate(shapes)}
    leaves = [torch.tensor(x, requires_grad=True) for x in feeds.values()]
    expected = reference(*leaves)
    expected = expected if isinstance(expected, tuple) else (expected,)
    dy = np.asarray(rng.standard_normal(expected[0].shape))
    expected += torch.autograd.grad(expected[0], leaves, torch.tensor(dy), materialize_grads=True)
    names = [*outputs, *map(net.add_gradient_ops({outputs[0]: "dy"}).get, feeds)]
    feeds |= {"dy": dy, **further}
    results = net.run({name: oprt.asarray(x, device=device) for name, x in feeds.items()}, names)
    for name, exact in zip(names, expected, strict=True):
        np.testing.assert_allclose(results[name].numpy(), exact.detach(), 1e-9, 1e-12, strict=True)


@pytest.mark.parametrize(("op", "shapes", "attributes", "reference"), CASES)
def test_values_and_gradients(op, shapes, attributes, reference, device):
    outputs = ["y", "mean", "var", "saved_mean", "saved_rstd"][
        : 5 if reference is in_training else 1
    ]
    net = oprt.Net().add(op, [f"x{at}" for at in range(len(shapes))], outputs, **attributes)
    assert_as_torch(net, outputs, shapes, reference, device)


def test_softmax_with_loss(device):
    net = oprt.Net().add("SoftmaxWithLoss", ["x0", "labels", "x1"], ["p", "loss"], scale=2.0)
    assert_as_torch(net, ["loss", "p"], [(2, 3, 2), (2,)], weighted_loss, device, labels=LABELS)


def test_softmax_with_loss_of_probabilities_and_of_no_weight(device):
    logits, labels = np.log([[1.0, 3.0]]), np.array([[0.5, 0.5]])
    _, loss = oprt.run_op("SoftmaxWithLoss", logits, labels, label_prob=1, device=device)
    assert float(loss) == pytest.approx(np.log(16 / 3) / 2)
    assert float(oprt.run_op("SoftmaxWithLoss", logits, [1], [0.0], device=device)[1]) == 0


def test_only_the_logits_of_a_loss_get_a_gradient():
    net = oprt.Net().add("SoftmaxWithLoss", ["z", "l", "w"], ["p", "loss"], label_prob=1)
    gradients = net.add_gradient_ops("loss")
    feeds = {"z": np.log([[1.0, 3], [1, 1]]), "l": np.eye(2), "w": np.array([1.0, 3])}
    dz, *others = map(np.asarray, net.run(feeds, [gradients[name] for name in "zlw"]).values())
    np.testing.assert_allclose(dz, np.array([[-3, 3], [6, -6]]) / 16)
    assert not any(map(np.any, others))
    with pytest.raises(oprt.OprtError, match="Only floating arrays have gradients, and 'l'"):
        net.run(feeds | {"l": np.eye(2, dtype=int)}, "l_grad")


def test_dropout_draws_a_new_mask_for_each_op_and_run(device):
    net = oprt.Net().add("Dropout", "x", ["y", "mask"], ratio=0.75).add("Dropout", "x", "z")
    net.add_gradient_ops("y")
    feeds, names = {"x": oprt.zeros(4096, device=device) + 1}, ["y", "mask", "z", "x_grad"]
    runs = [net.run(feeds, names) for _ in range(5)]
    runs.append(pickle.loads(pickle.dumps(net)).run(feeds, names))
    for y, mask, z, dx in ([run[name].numpy() for name in names] for run in runs):
        assert (y == 4 * mask).all()
        assert (dx == y).all()
        assert mask.mean() == pytest.approx(0.25, abs=0.03)
        assert z[mask].mean() == pytest.approx(1, abs=0.15)
    assert len({run["mask"].numpy().tobytes() for run in runs}) == len(runs)


def test_dropout_in_a_test_and_with_a_key():
    x, key = np.arange(1.0, 65), oprt.random.key(3)
    net = oprt.Net().add("Dropout", "x", ["y", "mask"], is_test=1)
    net.add("Dropout", "x", "z", key="key").add("Dropout", "x", "other", key="key")
    results, again = net.run({"x": x, "key": key}), oprt.jit(net.run)({"x": x, "key": key})
    assert (np.asarray(results["y"]) == x).all()
    assert np.asarray(results["mask"]).all()
    assert set(np.asarray(results["z"]) / x) == {0, 2}
    assert np.array_equal(results["z"], again["z"])
    assert not np.array_equal(results["z"], results["other"])
    assert not np.array_equal(results["z"], net.run({"x": x, "key": oprt.random.key(4)})["z"])
    with pytest.raises(ValueError, match="one mask for ever"):
        oprt.jit(oprt.Net().add("Dropout", "x", "y").run)({"x": x})
    with pytest.raises(TypeError, match="ratio, is_test and key"):
        oprt.Net().add("Dropout", "x", "y", p=0.5)
    with pytest.raises(oprt.OprtError, match="cublaslt"):
        oprt.Net().add("Dropout", "x", "y", backend="cublaslt").run({"x": x})
    with pytest.raises(TypeError, match="name of a blob"):
        oprt.Net().add("Dropout", "x", "y", key=key)


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "message"),
    [
        ("Conv", [X, W], {"kernel": 3}, r"kernel \(3, 2\) must match `kernel`, got \(3, 3\)"),
        ("Conv", [X, W[:3]], {}, r"x \(.*\) and w \(.*\) must have the same rank"),
        ("Conv", [X, W], {"stride": 2, "strides": [2, 2]}, "got both stride and strides"),
        ("Conv", [X, W], {"pad_t": 1}, "give all of pad_t, pad_l, pad_b, pad_r"),
        ("Conv", [X, W], {"pads": [1, 1]}, "pads is one integer or 4"),
        ("Conv", [X, W], {"legacy_pad": 2, "pad": 1}, "take no pads"),
        ("Conv", [X, W], {"padding": 1}, "no attribute 'padding'"),
        ("MaxPool", [X], {}, "needs kernel, or global_pooling"),
        ("MaxPool", [X], {"kernel": 2, "dilation": 2}, "no dilation"),
        ("AveragePool", [X], {"global_pooling": 1, "stride": 2}, "no stride and no padding"),
        ("SoftmaxWithLoss", [(2, 3), (3,)], {}, r"need labels \(2,\), got \(3,\)"),
        ("WeightedSum", [X, X], {}, "a weight of one element after each array"),
    ],
)
def test_bad_arguments(op, shapes, attributes, message):
    with pytest.raises(oprt.OprtError, match=message):
        oprt.run_op(op, *map(np.ones, shapes), **attributes)
