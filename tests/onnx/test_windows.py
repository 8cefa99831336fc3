"""Convolutions, pools, Resize and batch norm, in from ONNX and out to it."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest

import oprt
from oprt import ops
from tests.onnx.support import single_node
from tests.onnx.test_save import assert_round_trip
from tests.onnx.test_sweep import compare, on_the_cpu  # noqa: F401
from tests.support import random

DRAWS = 12


def run(op_type, *inputs, **settings):
    model, feeds = single_node(op_type, 22, *inputs, **settings)
    return list(oprt.onnx.load(model)(feeds).values())


@pytest.mark.parametrize(
    ("auto_pad", "expected"), [("SAME_UPPER", [321, 543, 65]), ("SAME_LOWER", [210, 432, 654])]
)
def test_an_odd_padding_goes_to_the_end_that_is_named(auto_pad, expected):
    x, w = np.float32([[[1, 2, 3, 4, 5, 6]]]), np.float32([[[1, 10, 100]]])
    assert run("Conv", x, w, strides=[2], auto_pad=auto_pad)[0].tolist() == [[expected]]


def test_batch_norm_tracks_the_biased_variance_and_keeps_momentum_of_the_old():
    inputs = np.float32([[0], [4]]), *np.float32([[1], [0], [0], [1]])
    for momentum, running in [(0.5, [[1], [2.5]]), (0.75, [[0.5], [1.75]])]:
        y, *moved = run(
            "BatchNormalization", *inputs, momentum=momentum, training_mode=1, outputs=3
        )
        np.testing.assert_allclose(y, [[-0.99999875], [0.99999875]], 2e-7)
        np.testing.assert_array_equal(moved, running)


def test_batch_norm_of_large_values_does_not_cancel():
    x, vectors = 40_000 + np.float32([[-1], [1]] * 8), np.float32([[1], [0], [0], [1]])
    y, _, _ = run("BatchNormalization", x, *vectors, training_mode=1, outputs=3)
    np.testing.assert_allclose(y, x - 40_000, 1e-5)


def test_a_loaded_pool_passes_nan_on_and_the_first_of_a_tie_gets_the_gradient():
    x = np.float32([[[2, 2, 1, np.nan, -3]]])
    proto, _ = single_node("MaxPool", 22, x, kernel_shape=[2], strides=[2], ceil_mode=1)
    model = oprt.onnx.load(proto)
    y, pullback = oprt.vjp(lambda x: model(x0=x)["y0"], x)
    np.testing.assert_array_equal(y, [[[2, np.nan, -3]]])
    np.testing.assert_array_equal(pullback(np.float32([[[1, 2, 3]]]))[0], [[[1, 0, 0, 2, 3]]])


def drawn_window(op_type, draw):
    rank = draw.integers(1, 4)
    kernel, strides, dilations = draw.integers(1, [[4], [4], [3]], (3, rank))
    x = random(2, 4, *((kernel - 1) * dilations + draw.integers(1, 5, rank)))
    settings = {"kernel_shape": kernel.tolist(), "strides": strides.tolist()}
    if auto_pad := draw.choice(["", "", "", "VALID", "SAME_UPPER", "SAME_LOWER"]):
        # onnxruntime leaves dilations out of this padding, and lets it be negative.
        settings |= {"auto_pad": auto_pad, "strides": np.minimum(strides, kernel).tolist()}
    else:
        pads = draw.integers(0, [*kernel, *kernel])
        settings |= {"pads": pads.tolist(), "dilations": dilations.tolist()}
    if op_type == "Conv":
        return (x, random(6, 2, *kernel), random(6)), settings | {"group": 2}
    if op_type == "ConvTranspose":
        settings["output_padding"] = draw.integers(0, settings["strides"]).tolist()
        if draw.integers(2):
            settings["output_shape"] = (x.shape[2:] * np.array(settings["strides"]) - 1).tolist()
        return (x, random(4, 3, *kernel), random(6)), settings | {"group": 2}
    settings["ceil_mode"], flag = draw.integers(0, 2, 2).tolist()
    if op_type == "MaxPool":
        settings |= {"storage_order": flag, "outputs": draw.integers(1, 3)}
    elif op_type == "AveragePool":
        is_disputed = settings["ceil_mode"] and max(settings.get("dilations", [1])) > 1
        settings["count_include_pad"] = 0 if is_disputed else flag
    return (x,), settings


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"])
def test_drawn_windows_match_onnxruntime(op_type):
    draw = np.random.default_rng(0)
    compared = [compare(op_type, 22, *drawn_window(op_type, draw)) for _ in range(DRAWS)]
    assert sum(compared) > 0.7 * DRAWS


CONVENTIONS = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"
MODES = [
    *(
        {"nearest_mode": way}
        for way in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    ),
    *({"mode": mode, "antialias": flag} for mode in ("linear", "cubic") for flag in (0, 1)),
    {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
]
TARGETS = [{"sizes": [1, 2, 26, 1]}, {"scales": np.float32([1, 1, 0.7, 2.5])}]


@pytest.mark.parametrize("convention", CONVENTIONS.split())
def test_resize_matches_onnxruntime(convention):
    for mode, target in itertools.product(MODES, TARGETS):
        settings = mode | target | {"coordinate_transformation_mode": convention}
        assert compare("Resize", 19, [random(1, 2, 10, 7)], settings)


@pytest.mark.parametrize("convention", CONVENTIONS.split())
@pytest.mark.parametrize("mode", MODES[:4], ids=lambda mode: mode["nearest_mode"])
def test_nearest_resize_breaks_ties_as_onnxruntime_does(convention, mode):
    """Each pair has a position that is whole or a half, but not in float32."""
    pairs = [(22, 13), (7, 2), (14, 19), (28, 38), (96, 112), (7, 31), (14, 39), (7, 38)]
    for size, places in pairs:
        settings = mode | {"sizes": [1, 1, places], "coordinate_transformation_mode": convention}
        assert compare("Resize", 19, [random(1, 1, size)], settings)


X, W = random(2, 4, 5, 6), random(4, 4, 2, 3)
DISPUTED = {"dilations": [2, 2], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}


@pytest.mark.parametrize(
    ("op_type", "inputs", "settings", "message"),
    [
        ("Conv", (X, W), {"kernel_shape": [3, 3]}, r"\[3, 3\], but the filters' is \(2, 3\)"),
        ("Conv", (X, W), {"pads": [1, 1]}, "needs 4 pads"),
        ("Conv", (X, W), {"pads": [1] * 4, "auto_pad": "VALID"}, "either pads or an auto_pad"),
        ("Conv", (X, W), {"group": 2}, "has 4 channels, but"),
        ("Conv", (X[0], W), {}, r"x \(4, 5, 6\) must be"),
        ("Conv", (X[None, None], W[None, None]), {}, "not support windows along 4 axes"),
        ("ConvTranspose", (X, W), {"output_shape": [9, 8]}, "size 9, which is more than"),
        ("ConvTranspose", (X, W), {"auto_pad": "SAME_UPPER", "strides": [3, 3]}, "size 15, which"),
        ("MaxPool", (X,), {"kernel_shape": [2, 2], "pads": [2] * 4}, "hold nothing of x"),
        ("MaxPool", (X,), {"kernel_shape": [6, 6]}, "larger than x"),
        ("AveragePool", (X,), {"kernel_shape": [2, 2], **DISPUTED}, "count it differently"),
        ("Resize", (X,), {"sizes": [5, 5]}, "either 4 scales or as many sizes"),
        ("Resize", (X,), {"sizes": X.shape, "mode": "area"}, "'area' is none of"),
        ("Resize", (X.astype("i4"),), {"sizes": X.shape, "mode": "linear"}, "Resize of int32"),
    ],
)
def test_a_refusal_gives_its_reason(op_type, inputs, settings, message):
    with pytest.raises(oprt.OprtError, match=message):
        run(op_type, *inputs, **settings)


def conv(x, **how):
    return ops.conv(x, W[:, :2].astype(x.dtype), x[0, :, 0, 0], groups=2, **how)


def conv_transpose(x, **how):
    return ops.conv_transpose(x, W.astype(x.dtype), groups=2, **how)


def batch_norm(x, **how):
    return ops.batch_norm(x, None, *(abs(x[0, :, 0, at]) for at in range(3)), epsilon=0.1, **how)


# Each use, and ONNX's op for it if that means the same.
SAVED = [
    (conv, {"stride": (2, 3), "padding": ((0, 3), 1), "dilation": (1, 2)}, "Conv"),
    (conv, {"padding": "same"}, "Conv"),
    (conv_transpose, {"stride": 2, "padding": (1, 2), "output_padding": (0, 1)}, "ConvTranspose"),
    (conv_transpose, {"dilation": 3, "output_padding": 2}, "ConvTranspose"),
    (ops.max_pool, {"kernel": 2, "padding": 1, "ceil_mode": True}, "MaxPool"),
    (ops.max_pool, {"kernel": 2, "stride": 3, "dilation": 2, "ceil_mode": True}, "MaxPool"),
    (ops.max_pool, {"kernel": 2, "dilation": 3, "padding": 2}, None),
    (ops.avg_pool, {"kernel": 3, "stride": 2, "padding": 1}, "AveragePool"),
    (ops.avg_pool, {"kernel": 4, "ceil_mode": True}, "AveragePool"),
    (ops.avg_pool, {"kernel": 3, "padding": 1, "ceil_mode": True}, None),
    (ops.adaptive_avg_pool, {"size": 1}, "GlobalAveragePool"),
    (ops.adaptive_avg_pool, {"size": (None, 2)}, "AveragePool"),
    (ops.adaptive_avg_pool, {"size": 4}, None),
    (ops.resize, {"scale": 2}, "Resize"),
    (ops.resize, {"size": (7, 4), "mode": "nearest-exact"}, "Resize"),
    (ops.resize, {"size": (7, 4), "mode": "linear"}, "Resize"),
    (ops.resize, {"size": (1, 9), "mode": "linear", "align_corners": True}, "Resize"),
    (ops.resize, {"scale": 1.7, "mode": "linear"}, None),
    (ops.resize, {"scale": 1.7}, None),
    (batch_norm, {}, "BatchNormalization"),
    (lambda x: sum(each.mean() for each in batch_norm(x, training=True)) + x, {}, None),
    (ops.group_norm, {"groups": 4}, "InstanceNormalization"),
    (ops.group_norm, {"groups": 2}, None),
]
STANDARD = {op_type for *_, op_type in SAVED}


def standard_ops(path):
    model = onnx.load(path)
    nodes = itertools.chain(model.graph.node, *(each.node for each in model.functions))
    return {node.op_type for node in nodes if not node.domain} & STANDARD


@pytest.mark.parametrize(("op", "how", "op_type"), SAVED)
def test_an_op_is_saved_as_onnxs_own_where_that_means_the_same(op, how, op_type, tmp_path):
    def with_gradient(x):
        y, pullback = oprt.vjp(lambda x: op(x, **how), x)
        return y, *pullback(ops.cos(y))

    assert_round_trip(lambda x: [op(x, **how)], path := tmp_path / "saved.onnx", X)
    assert standard_ops(path) == {op_type} - {None}
    assert_round_trip(with_gradient, path, X)


def gradients(x, w):
    loss = lambda x, w: ops.sin(ops.conv(x, w, stride=(2, 3), padding=1, groups=2)).sum()  # noqa: E731
    return oprt.grad(loss, (0, 1))(x, w)


@pytest.mark.parametrize("batch", [2, 0])
def test_a_convolutions_gradients_are_saved_as_convolutions(batch, tmp_path):
    assert_round_trip(gradients, path := tmp_path / "saved.onnx", X[:batch], W[:, :2])
    assert not batch or standard_ops(path) == {"Conv", "ConvTranspose"}


def test_bfloat16_comes_back_unwidened_unless_the_file_is_damaged(tmp_path):
    x, w = (each.astype(ml_dtypes.bfloat16) for each in (X, W[:, :2]))
    oprt.onnx.save(gradients, path := tmp_path / "saved.onnx", x, w)
    onnx.checker.check_model(path, full_check=True)
    results = oprt.onnx.load(path)(x=x, w=w).values()
    for result, expected in zip(results, oprt.jit(gradients)(x, w), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
    for name in ("ConvolveDataGradient", "ConvolveFilterGradient"):
        model = onnx.load(path)
        (entry,) = next(each for each in model.functions if each.name == name).metadata_props
        entry.value = entry.value.replace("[2, 2, 1, 1, 1]", "[2, 2, -1, 1, 1]")
        with pytest.raises(oprt.OprtError, match="is damaged"):
            oprt.onnx.load(model)(x=x, w=w)
