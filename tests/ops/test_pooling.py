"""Pools and resizing against torch's."""

import functools
import random

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import assert_rounded_once, channels_last

torch = pytest.importorskip("torch")
F = torch.nn.functional
NAN, INF = np.nan, np.inf


def pair(name, rank, *arguments, **how):
    """Our function, and torch's."""
    ours = functools.partial(lambda x: getattr(ops, name)(x, *arguments, **how))
    if name != "resize":
        return ours, lambda x: getattr(F, f"{name}{rank}d")(x, *arguments, **how)
    theirs = {"scale_factor" if key == "scale" else key: value for key, value in how.items()}
    if how.get("mode") == "linear":
        theirs["mode"] = ["linear", "bilinear", "trilinear"][rank - 1]
    return ours, lambda x: F.interpolate(x, *arguments, **theirs)


def drawn(seed):
    """Both functions, and an input. One in four has windows too large to unroll."""
    rng, name = (
        random.Random(seed),
        ["max_pool", "avg_pool", "adaptive_avg_pool", "resize"][seed % 4],
    )
    rank = rng.choice([1, 2, 2, 3])
    most = [24, 6, 4][rank - 1] if seed // 4 % 4 == 3 else 3

    def several(low, high):
        return tuple(rng.randint(low, high) for _ in range(rank))

    sizes, kernel = several(2 * most, 3 * most + 2), several(most // 2, most)
    padding = tuple(rng.randint(0, each // 2) for each in kernel)
    how = {"stride": several(1, most + 1), "padding": padding, "ceil_mode": rng.random() < 0.5}
    if name == "max_pool":
        functions = pair(name, rank, kernel, dilation=several(1, 2), **how)
    elif name == "avg_pool":
        functions = pair(name, rank, kernel, count_include_pad=rng.random() < 0.5, **how)
    elif name == "adaptive_avg_pool":
        functions = pair(name, rank, several(1, 3 if most > 3 else 12))
    else:
        mode = rng.choice(["nearest", "nearest-exact", "linear", "linear"])
        scale = tuple(rng.choice([0.5, 0.7, 1.0, 1.7, 2.0, 3.0]) for _ in range(rank))
        how = rng.choice([{"size": several(1, 25)}, {"scale": scale}])
        how |= {"align_corners": rng.random() < 0.5} if mode == "linear" else {}
        functions = pair(name, rank, mode=mode, **how)
    return *functions, np.random.default_rng(seed).standard_normal((2, 3, *sizes))


def on(device, x):
    """In x's memory order."""
    order = np.argsort(x.strides, kind="stable")[::-1]
    moved = torch.tensor(x.transpose(order).copy(), device=device)
    return moved.permute(*np.argsort(order).tolist())


def assert_all_close(results, expected):
    for result, exact in zip(results, expected, strict=True):
        np.testing.assert_allclose(result.detach().cpu(), exact.detach(), 1e-10, 1e-10)


def both_ways(function, x, dy=None):
    """Through torch's autograd, with small whole cotangents, whose sums are exact."""
    y = function(x := x.detach().requires_grad_())
    dy = (torch.arange(y.numel()) % 7 + 1).reshape(y.shape).to(y)
    return y.detach(), *torch.autograd.grad(y, x, dy)


@pytest.mark.parametrize("seed", range(16))
def test_values_and_gradients_to_the_second_order(seed, device):
    ours, theirs, x = drawn(seed)
    x = channels_last(x) if seed % 3 else x

    def derivatives(function, grad, x):
        first = grad(lambda x: (function(x) ** 3).sum())
        return function(x), first(x), grad(lambda x: (first(x) * x).sum())(x)

    results = oprt.jit(functools.partial(derivatives, ours, oprt.grad))(on(device, x))
    assert_all_close(results, derivatives(theirs, torch.func.grad, torch.tensor(x)))


@pytest.mark.parametrize("seed", range(4))
def test_a_batch_of_results_and_gradients(seed, device):
    ours, theirs, x = drawn(seed)
    batch = np.stack([x, -x, x * x])

    def both(function, grad, x):
        return function(x), grad(lambda x: (function(x) ** 2).sum())(x)

    results = oprt.vmap(functools.partial(both, ours, oprt.grad))(on(device, batch))
    expected = zip(*(both(theirs, torch.func.grad, torch.tensor(x)) for x in batch), strict=True)
    assert_all_close(results, map(torch.stack, expected))


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
def test_a_pool_of_a_group_norm(name, device):
    ours, theirs = pair(name, 2, 3, 2, 1)
    x = channels_last(np.random.default_rng(0).standard_normal((2, 6, 8, 7)))
    layer = oprt.jit(lambda x: ours(ops.tanh(ops.group_norm(x, groups=2))))
    expected = both_ways(lambda x: theirs(F.group_norm(x, 2).tanh()), torch.tensor(x.copy()))
    assert_all_close(both_ways(layer, on(device, x)), expected)


MAXIMA = {
    "3 x 3 by 2": (3, {"stride": 2, "padding": 1, "ceil_mode": True}),
    "by phases": ((3, 2), {"stride": (2, 1), "padding": 1}),
    "dilated": (2, {"stride": 1, "padding": 1, "dilation": 2}),
    "an axis at a time": (5, {"stride": 1, "padding": 2}),
    "reduced": ((3, 17), {"padding": (1, 2), "ceil_mode": True}),
    "past a byte": (17, {"padding": 1}),
}


@pytest.mark.parametrize(("name", "dtype"), [*zip(MAXIMA, ["float16", "float32"] * 3, strict=True)])
def test_ties_nan_and_infinities_go_as_in_torch(name, dtype, device):
    ours, theirs = pair("max_pool", 2, MAXIMA[name][0], **MAXIMA[name][1])
    rng, shape = np.random.default_rng(0), (2, 18, 19)
    planes = [[-0.0, 0, 1], [-0.0, 0], [-INF], [-INF, -INF, -1], [NAN, 1, INF], [NAN] + [1] * 30]
    x = np.stack([rng.choice(each, shape) for each in planes + planes[:2]], 1).astype(dtype)
    expected = both_ways(theirs, torch.tensor(x).float())
    x = on(device, channels_last(x) if dtype == "float16" else x)
    for result, exact in zip(both_ways(ours, x), expected, strict=True):
        np.testing.assert_array_equal(result.cpu().float(), exact)


COMMON = {
    "max": pair("max_pool", 2, 3, 2, 1),
    "wide max": pair("max_pool", 2, 5, 1, 2),
    "average": pair("avg_pool", 2, 2),
    "average of what is inside": pair("avg_pool", 2, 3, 1, 1, count_include_pad=False),
    "wide average": pair("avg_pool", 2, 5, 1, 2),
    "adaptive": pair("adaptive_avg_pool", 2, (5, None)),
    "nearest": pair("resize", 2, scale=2),
    "linear": pair("resize", 2, scale=2, mode="linear"),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*zip(COMMON, ["bfloat16", "float16"] * 4, strict=True)]
)
def test_results_are_rounded_once_and_stay_channels_last(name, dtype, device):
    ours, theirs = COMMON[name]
    x = on(device, channels_last(np.random.default_rng(0).standard_normal((2, 16, 12, 14))))
    x = x.to(getattr(torch, dtype))
    for result, exact in zip(both_ways(ours, x), both_ways(theirs, x.cpu().double()), strict=True):
        assert_rounded_once(oprt.asarray(result).numpy(), exact.numpy(), dtype)
    assert ours(x).stride(1) == 1


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_resize_into_another_order(mode, device):
    _, theirs = pair("resize", 2, scale=2, mode=mode)
    x = np.random.default_rng(0).standard_normal((2, 32, 32, 36))
    out = torch.empty(2, 32, 64, 72, dtype=torch.float64, device=device)
    ops.resize(on(device, channels_last(x)), scale=2, mode=mode, out=out)
    assert_all_close([out], [theirs(torch.tensor(x))])


@pytest.mark.parametrize("length", [24, 67])
@pytest.mark.parametrize(
    "functions",
    [pair("max_pool", 2, 2), pair("max_pool", 2, 3, 2), pair("avg_pool", 2, 4), COMMON["nearest"]],
)
def test_packs_along_the_rows_of_an_image(functions, length, device):
    ours, theirs = functions
    x = torch.tensor(np.random.default_rng(0).integers(-9, 9, (2, 3, 5, length))).half()
    assert_all_close(both_ways(ours, x.to(device)), both_ways(theirs, x.float()))


@pytest.mark.parametrize("name", ["average", "wide average", "adaptive", "linear"])
def test_an_infinity_reaches_only_its_own_windows(name, device):
    ours, theirs = COMMON[name]
    x = np.ones((1, 1, 12, 14))
    x[..., 6, 7] = INF
    np.testing.assert_allclose(ours(on(device, x)).cpu(), theirs(torch.tensor(x)))


@pytest.mark.parametrize("name", COMMON)
def test_an_empty_batch(name, device):
    ours, theirs = COMMON[name]
    x = torch.ones(0, 3, 12, 14)
    y, dx = both_ways(ours, x.to(device))
    assert (y.shape, dx.shape) == (theirs(x).shape, x.shape)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["max", "average"])
def test_images_past_two_billion_elements(name):
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB")
    ours, theirs = COMMON[name]
    x = torch.empty(2100, 128, 128, 64, dtype=torch.float16, device="cuda").normal_()
    y = ours(x := x.permute(0, 3, 1, 2).requires_grad_())
    (dx,) = torch.autograd.grad(y, x, y)
    last = x[-1:].detach().cpu().double().requires_grad_()
    (expected,) = torch.autograd.grad(exact := theirs(last), last, exact)
    for result, wanted in (y, exact), (dx, expected):
        np.testing.assert_allclose(result[-1:].detach().cpu(), wanted.detach(), 2e-3, 1e-6)


def test_integers_keep_their_dtype_where_elements_are_chosen(device):
    x = oprt.asarray(np.array([[[-(2**62) - 1, -(2**62) - 3, 5]]]), device=device)
    assert ops.max_pool(x, 2, padding=1).numpy().tolist() == [[[-(2**62) - 1, 5]]]
    assert ops.resize(x, 4).numpy().tolist() == [[[-(2**62) - 1] * 2 + [-(2**62) - 3, 5]]]
    assert ops.avg_pool(x, 2).dtype == ops.resize(x, 4, mode="linear").dtype == "float32"


def test_uneven_padding(device):
    x = [[[1.0, 2, 3, 4]]]
    y = ops.avg_pool(x, 2, stride=1, padding="same", count_include_pad=False, device=device)
    assert oprt.asarray(y).numpy().tolist() == [[[1.5, 2.5, 3.5, 4]]]


@pytest.mark.parametrize(
    ("op", "shape", "how", "message"),
    [
        (ops.max_pool, (8, 8), {"kernel": 2}, r"rank 3, 4 or 5, got \(8, 8\)"),
        (ops.max_pool, (3, 8, 8), {"kernel": (2, 2)}, r"x \(3, 8, 8\) has 1 axes.*x\[None\]"),
        (ops.max_pool, (1, 3, 4), {"kernel": 3, "dilation": 2}, r"spans \(5,\).*x \(1, 3, 4\)"),
        (ops.max_pool, (1, 3, 4), {"kernel": 0}, "kernel is one integer or 1, of at least 1"),
        (ops.avg_pool, (1, 3, 4), {"kernel": 2, "padding": 2}, r"less than the \(2,\)"),
        (ops.avg_pool, (1, 3, 0), {"kernel": 2, "padding": 1}, r"may be empty, got \(1, 3, 0\)"),
        (ops.adaptive_avg_pool, (1, 3, 4), {"size": 0}, "of at least 1, got 0"),
        (ops.resize, (1, 3, 4), {}, "either size or scale"),
        (ops.resize, (1, 3, 4), {"size": 2, "scale": 2}, "either size or scale"),
        (ops.resize, (1, 3, 4), {"scale": 0.1}, r"each axis of x \(1, 3, 4\) an element"),
        (ops.resize, (1, 3, 4), {"scale": (2, 2)}, "one plain number or 1"),
        (ops.resize, (1, 3, 4), {"size": 8, "align_corners": True}, 'is for mode "linear"'),
    ],
)
def test_bad_arguments(op, shape, how, message):
    with pytest.raises(ValueError, match=message):
        op(np.ones(shape), **how)
