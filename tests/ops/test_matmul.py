import itertools

import numpy as np
import pytest

import oprt
from oprt import ops, run_op
from oprt.backends.registry import get_backend
from tests.ops.references import ACTIVATIONS, NUMPY
from tests.support import FLOATS, assert_close_by_norm, random, wide

REFERENCES = {str(reference): reference for reference in ACTIVATIONS}
EPILOGUES = {
    None: None,
    "none": None,
    "relu": "Relu",
    "gelu": "Gelu-tanh",
    "Gelu": "Gelu",
    "Mish": "Mish",
}


def epilogue(activation, z):
    if EPILOGUES[activation] is None:
        return z, 1
    reference = REFERENCES[EPILOGUES[activation]]
    return reference.value(NUMPY, z), reference.slope(NUMPY, z)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5, 7), (7, 3)),
        ((64, 128), (128, 72)),
        ((7,), (7,)),
        ((7,), (2, 7, 3)),
        ((2, 5, 7), (7,)),
        ((2, 3, 5, 8), (8, 16)),
        ((5, 8), (4, 8, 3)),
        ((4, 5, 8), (4, 8, 3)),
        ((2, 1, 5, 8), (3, 8, 4)),
        ((4, 1, 8), (8, 3)),
        ((4, 1, 8), (4, 8, 1)),
        ((1, 1), (1, 1)),
        ((8, 5000), (5000, 8)),
    ],
)
def test_products(a, b, dtype, device):
    a, b = random(*a, dtype=dtype), random(*b, dtype=dtype, seed=1)
    factor = max(2, a.shape[-1] ** 0.5 / 2) if a.itemsize > 2 else 1  # K roundings, or only one.
    assert_close_by_norm(ops.matmul(a, b), np.asarray(wide(a) @ wide(b)), dtype, factor=factor)


VIEWS = {
    "plain": lambda x: x[:, :8, :8],
    "transposed": lambda x: x[:, :8, :8].transpose(0, 2, 1),
    "stepped": lambda x: x[:, ::2, ::2],
    "reversed": lambda x: x[::-1, 7::-1, :8],
    "batch inside": lambda x: x[:, :8, :8].transpose(1, 0, 2)[:, :, :],
}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(VIEWS, repeat=2)))
def test_products_of_views(first, second, device):
    a, b = random(8, 16, 16), random(8, 16, 16, seed=1)
    result = VIEWS[first](oprt.asarray(a)) @ VIEWS[second](oprt.asarray(b))
    assert_close_by_norm(result.numpy(), VIEWS[first](wide(a)) @ VIEWS[second](wide(b)), "float32")


def test_integer_products(device):
    a, b = np.arange(24).reshape(2, 3, 4) * 2**20, np.arange(20).reshape(4, 5) * 2**20 + 1
    np.testing.assert_array_equal(ops.matmul(a, b), a @ b, strict=True)


@pytest.mark.parametrize(
    ("a", "b"), [((2, 5, 7), (7, 3)), ((2, 1, 5, 7), (3, 7, 4)), ((7,), (7, 3))]
)
def test_product_gradients(a, b, device):
    oprt.define_op("Product")(lambda a, b: a @ b)
    a, b = random(*a, dtype="float64"), random(*b, dtype="float64")
    dy = random(*(a @ b).shape, dtype="float64", seed=1)
    da, db = run_op("ProductGradient", a, b, dy)
    u, v = random(*a.shape, seed=2), random(*b.shape, seed=3)
    np.testing.assert_allclose(
        [(da * u).sum(), (db * v).sum()], [(dy * (u @ b)).sum(), (dy * (a @ v)).sum()]
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", EPILOGUES)
@pytest.mark.parametrize(("trans_x", "trans_y"), list(itertools.product([False, True], repeat=2)))
def test_fused_gemm_and_its_gradient(trans_x, trans_y, activation, dtype, device):
    x, y, bias, dout = (
        random(*shape, dtype=dtype) for shape in [(3, 8, 32), (32, 16), (16,), (3, 8, 16)]
    )
    x = (x / 4).astype(dtype)
    z = wide(x) @ wide(y) + wide(bias)
    expected, slope = epilogue(activation, z)
    dz = wide(dout) * slope
    dx, dy = dz @ wide(y).T, np.einsum("abk,abn->kn", wide(x), dz)
    if trans_x:
        x, dx = np.ascontiguousarray(x.transpose(2, 0, 1)), dx.transpose(2, 0, 1)
    if trans_y:
        y, dy = np.ascontiguousarray(y.T), dy.T

    attributes = {"trans_x": trans_x, "trans_y": trans_y, "activation": activation}
    slack = (
        get_backend("cublaslt").slack("Gelu", None).absolute
        if (activation, dtype, device) == ("gelu", "float32", "cuda")
        else 0
    )
    factor = 4 + slack / np.finfo("float32").eps
    assert_close_by_norm(
        ops.fused_linear_activation(x, y, bias, **attributes), expected, dtype, factor
    )
    out, reserve = run_op("FusedGemmEpilogue", x, y, bias, reserve_space=True, **attributes)
    assert_close_by_norm(out, expected, dtype, factor)
    gradients = run_op("FusedGemmEpilogueGradient", x, y, reserve, dout, **attributes)
    for result, wanted in zip(gradients, (dx, dy, dz.sum((0, 1))), strict=True):
        assert_close_by_norm(result, wanted, dtype)


def test_paddles_functions(device):
    x, y, bias = random(2, 4, 5), random(5, 3), random(3)
    expected = wide(x) @ y + bias
    assert_close_by_norm(ops.fused_matmul_bias(x, y, bias), expected)
    assert_close_by_norm(ops.fused_linear(x, y.T, bias, True, name="layer"), expected)
    assert_close_by_norm(ops.fused_matmul_bias(x, x, transpose_x=True), wide(x).mT @ x)
    assert_close_by_norm(ops.linear(x[0, 0], w=y.T, b=bias), expected[0, 0])
    with pytest.raises(
        ValueError,
        match=r"x \(3, 5\) by y \(4, 5\): inner sizes 5 and 4 differ. Did you mean trans_y=True",
    ):
        ops.fused_linear_activation(random(3, 5), random(4, 5), random(5))


def test_a_users_op_is_an_activation(device):
    oprt.define_op("Cubed")(lambda x: x**3)
    x, y, bias = random(4, 5), random(5, 3), random(3)
    assert_close_by_norm(
        ops.fused_linear_activation(x, y, bias, activation="Cubed"), (wide(x) @ y + bias) ** 3
    )
    with pytest.raises(ValueError, match="must be a pointwise op, and ReduceSum is not"):
        ops.fused_linear_activation(x, y, bias, activation="ReduceSum")


@pytest.mark.parametrize("axis", [1, 2, -1])
def test_fc_flattens(axis, device):
    x = random(2, 3, 4)
    rows = wide(x).reshape(np.prod(x.shape[:axis]), -1)
    w, b, dy = random(5, *x.shape[axis:]), random(5), random(*x.shape[:axis], 5)
    flat_w, flat_dy = wide(w).reshape(5, -1), wide(dy).reshape(-1, 5)
    assert_close_by_norm(run_op("FC", x, w, b, axis=axis), (rows @ flat_w.T + b).reshape(dy.shape))
    dw, db, dx = run_op("FCGradient", x, w, dy, axis=axis)
    assert_close_by_norm(dw, (flat_dy.T @ rows).reshape(w.shape))
    assert_close_by_norm(db, flat_dy.sum(0))
    assert_close_by_norm(dx, (flat_dy @ flat_w).reshape(x.shape))
    assert dw.flags.c_contiguous


@pytest.mark.parametrize(
    ("activation", "expected"), [("Gelu", -0.008194348896), ("gelu", -0.007723144074)]
)
def test_the_two_gelus_are_never_swapped(activation, expected, device):
    x, w = np.full((16, 16), -2.75, np.float32), np.eye(16, dtype=np.float32)
    result = ops.fused_linear_activation(x, w, np.zeros(16, np.float32), activation=activation)
    np.testing.assert_allclose(result, expected, atol=5e-5)


def test_relu_epilogue_passes_nan_on(device):
    x = np.full((16, 16), np.nan, np.float16)
    assert np.isnan(ops.fused_linear_activation(x, x, x[0], activation="relu")).all()


@pytest.mark.parametrize("offset", [1, 2, 4])
@pytest.mark.parametrize("moved", range(4))
def test_misaligned_operands_after_an_aligned_call(moved, offset, device):
    shapes = [(64, 64), (64, 64), (64,), (64, 64)]
    for shifts in ([0] * 4, [offset * (at == moved) for at in range(4)]):
        x, w, b, out = (
            oprt.asarray(np.ones(5000, np.float16))[shift : shift + np.prod(shape)].reshape(shape)
            for shape, shift in zip(shapes, shifts, strict=True)
        )
        assert (ops.linear(x, w, b, out=out).numpy() == 65).all()


def test_a_slice_of_columns(device):
    x = oprt.asarray(np.ones((5, 13), np.float16))[:, 1:8]
    assert (ops.linear(x, np.ones((3, 7), np.float16), np.ones(3, np.float16)).numpy() == 8).all()


def test_empty_products(device):
    bias = np.array([-1, 0, 2], np.float32)
    result = ops.fused_linear_activation(random(4, 0), random(0, 3), bias, activation="relu")
    assert result.tolist() == [[0, 0, 2]] * 4
    dw, db, dx = run_op("FCGradient", random(0, 5), random(3, 5), random(0, 3))
    assert (dw.tolist(), db.tolist(), dx.shape) == ([[0] * 5] * 3, [0] * 3, (0, 5))


def test_a_wider_bias_widens_the_result(device):
    x, w, b = random(16, 32, dtype="bfloat16"), random(8, 32, dtype="bfloat16"), random(8)
    assert_close_by_norm(ops.linear(x, w, b), wide(x) @ wide(w).T + b, "float32")


def test_tf32_is_opt_in(device):
    x, w = np.full((64, 64), 1 + 2**-12, np.float32), np.ones((64, 64), np.float32)
    with oprt.options(allow_tf32=True):
        np.testing.assert_allclose(ops.linear(x, w), 64.015625, rtol=1e-3)
    assert (ops.linear(x, w) == 64.015625).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(16, 1, 16), (1, 8, 16), (24, 16, 5), (24, 16, 129), (128, 64, 256)]
)
def test_backward_epilogues_stay_inside_their_outputs(m, k, n, dtype, device):
    @oprt.define_op("Backward")
    def backward(dy, w, z):
        dz = ops.gelu_gradient(z, dy @ w, approximate="tanh")
        return dz, dy.T @ z, ops.reduce_sum(z, 0)

    dy, w, z = (
        random(m, k, dtype=dtype),
        random(k, n, dtype=dtype),
        random(m, n, dtype=dtype, seed=1),
    )
    expected = [
        (wide(dy) @ wide(w)) * epilogue("gelu", wide(z))[1],
        wide(dy).T @ wide(z),
        wide(z).sum(0),
    ]
    buffers = [oprt.asarray(np.full(each.size + 512, 7, dtype)) for each in expected]
    outs = [
        buffer[256:-256].reshape(each.shape) for buffer, each in zip(buffers, expected, strict=True)
    ]
    backward(*map(oprt.asarray, (dy, w, z)), out=tuple(outs))
    for buffer, out, wanted in zip(buffers, outs, expected, strict=True):
        assert_close_by_norm(
            out.numpy(), wanted, dtype, factor=200 if dtype == "float32" and out is outs[0] else 2
        )
        assert (buffer.numpy()[np.r_[:256, -256:0]] == 7).all()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_residual_is_added_before_the_activation(dtype, device):
    layer = oprt.define_op("Residual")(lambda x, w, b, r: ops.relu(ops.linear(x, w, b) + r))
    x, w, b, r = (
        random(*shape, dtype=dtype) for shape in [(2, 8, 16), (24, 16), (24,), (2, 8, 24)]
    )
    assert_close_by_norm(layer(x, w, b, r), np.maximum(wide(x) @ wide(w).T + b + r, 0))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("result", [None, "float32"])
def test_a_sum_beside_a_product_of_one_array(axis, result, device):
    both = oprt.define_op("Both")(
        lambda x: (ops.matmul(x, x, dtype=result), ops.reduce_sum(x, axis))
    )
    x = random(64, 64, dtype="float16")
    assert_close_by_norm(both(x)[1], wide(x).sum(axis), "float16")


def test_gelus_input_goes_to_rows_of_any_pitch(device):
    x, y = random(3, 64, dtype="float16"), random(64, 8, dtype="float16")
    outs = oprt.zeros((3, 8), "float16"), oprt.zeros((3, 12), "float16")[:, :8]
    run_op("FusedGemmEpilogue", x, y, activation="gelu", reserve_space=True, out=outs)
    assert_close_by_norm(outs[1].numpy(), wide(x) @ wide(y))
