"""Assignment inside a trace."""

import warnings

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import random


def traced(source):
    """A function of x, which runs these statements and returns y."""

    def function(x):
        exec(source, globals(), scope := {"x": x})
        return scope["y"]

    return function


@pytest.mark.parametrize(
    "source",
    [
        "y = x * 1; w = y[1:-1]; w *= 0",
        "y = x * 1; y[1:] = y[:-1]",
        "y = x * 1; y[:-1] += y[::-1][1:]",
        "v = x * 1; y = v[::2]; v += 1",
        "y = x * 1; alias = y; alias -= 1",
        "y = x * 1; y[0], y[1] = y[1], y[0]",
        "y = x * 1; s = y[0]; s += 1",
        "y = x.sum(); s = y; s += 1",
        "y = x * 1; s = y[0, ...]; s += 1",
        "y = x * 1; w = y[[0, 1]]; w += 1",
        "y = x * 1; y[[0, 0, 1]] += 1",
        "y = x * 1; y[:2] = x[3], 5",
        "y = x * 1; y[:2] = x[None, None, 2:]",
        "y = x.reshape(2, 2) * 1\nfor row in y: row /= row[0]",
        "y = x.reshape(2, 2) * 1; y.T.reshape(-1)[1] = 0",
        "y = x.reshape(2, 2).T * 1; y.reshape(-1)[1] = 0; y.T.reshape(-1)[0] = 0",
        "y = x.reshape(2, 2).T.copy() * 1; y.reshape(-1)[1] = 0",
        "y = x.reshape(2, 2).T.reshape(-1); y[1] = 0",
        "y = x.reshape(2, 2) * 1; y @= y",
        "y = x.astype('int32'); y[1:] = x[1:] * -0.75; y //= 2",
        "y = x > 2; y[0] = 3; y |= x == 2",
        "y = x * 1; y += x.astype('float64') / 3",
    ],
)
def test_as_in_numpy(source, device):
    x = np.float32([1, 2, 3, 4])
    np.testing.assert_array_equal(oprt.jit(traced(source))(x), traced(source)(x), strict=True)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("y = x[:1] * 1; y += x", np.int32([2, 3])),
        ("y = x * 1; y /= 2", np.float32([0.5, 1])),
        ("y = (x > 1) * 0.1; y += x.astype('float64')", np.float64([1, 2.1])),
        ("y = x; x += 1; y = y * x", np.int32([2, 6])),
        ("y = x[::-1]; y *= 2; y = y + x", np.int32([5, 4])),
        ("y = x * 1; w = ops.reshape(y, (1, 2)); w += 1", np.int32([1, 2])),
    ],
)
def test_an_operator_that_cannot_write_rebinds(source, expected):
    x = np.int32([1, 2])
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(oprt.jit(traced(source))(x), expected, strict=True)
    assert x.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("x[0] = 1", ValueError, "mutates"),
        ("x[1:] += 1", ValueError, "mutates"),
        ("x.reshape(1, 2).T[0] = 1", ValueError, "mutates"),
        ("x[x > 1] = 1", ValueError, "mutates"),
        ("y = x * 1; y[:1] = x", ValueError, r"shape \(2,\) to elements of shape \(1,\)"),
        ("y = x * 1; y[1:] += 0.5", TypeError, "float32 result does not fit in int32"),
        ("y = x * 1; y[[1]] /= 2", TypeError, "float32 result does not fit in int32"),
        ("y = x * 1; y[y > 1] /= 2", TypeError, "float32 result does not fit in int32"),
        ("y = x * 1; y[0] = np.nan", ValueError, "nan does not fit in int32"),
        ("y = x * 1; y[0] = 2**31", ValueError, "does not fit in int32"),
    ],
)
def test_a_bad_write_is_refused(source, error, message):
    with pytest.raises(error, match=message):
        oprt.jit(traced(source))(np.int32([1, 2]))


@pytest.mark.parametrize("outer", [lambda f: f, oprt.jit, oprt.vmap])
def test_a_lost_write_warns_at_its_line(outer):
    def step(p):
        p["w"] -= 1
        return p["b"]

    with pytest.warns(UserWarning, match="never used.*mutates") as caught:
        outer(lambda p: oprt.jit(step)(p))({"w": np.ones(2), "b": np.ones(2)})
    assert [(w.filename, w.lineno) for w in caught] == [
        (__file__, step.__code__.co_firstlineno + 1)
    ]


TRANSFORMS = {
    "jit": oprt.jit,
    "vmap": oprt.vmap,
    "checkpoint": oprt.checkpoint,
    "vjp": lambda f: lambda x: oprt.vjp(f, x)[0],
    "op": oprt.define_op("Inner"),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_an_inner_function_leaves_its_callers_arrays_alone(name):
    def inner(x):
        x += 1
        x[0] = 0
        return x

    def outer(x):
        v = x * 1
        same = TRANSFORMS[name](lambda x: x)(v)
        same[...] = 7
        return v, TRANSFORMS[name](inner)(v)

    v, y = oprt.jit(outer)(np.ones((2, 2)))
    assert (v == 1).all()
    assert y.tolist() == ([[0, 2], [0, 2]] if name == "vmap" else [[0, 0], [2, 2]])
    with pytest.raises(ValueError, match="is an argument"):
        oprt.jit(lambda x: TRANSFORMS[name](traced("x[0] = 1"))(x * 1))(np.ones((2, 2)))


@pytest.mark.parametrize("name", ["vmap", "checkpoint", "vjp", "op"])
def test_an_inner_trace_reads_outer_views_and_cannot_write_them(name):
    def outer(x, writes):
        v = x * 1
        row = v[0]
        v += 1

        def inner(x):
            if writes:
                row[0] = 5
            return x * row

        return TRANSFORMS[name](inner)(x) + row

    assert oprt.jit(outer)(np.ones((2, 2)), False).tolist() == [[4, 4], [4, 4]]
    with pytest.raises(ValueError, match="comes from outside"):
        oprt.jit(outer)(np.ones((2, 2)), True)


def test_a_long_chain_of_views():
    def function(x):
        rest = y = x * 1
        for _ in range(600):
            rest = rest[1:]
        y += 1
        return rest

    assert oprt.jit(function)(np.arange(602.0)).tolist() == [601, 602]


def stencil(x, rows, p):
    y = x * x
    inner = y[1:-1].T
    inner *= x[2:].T + x[:-2].T
    y[rows, 1] = x[rows, 0] ** 3
    y[p : p + 2, ::2] += x[0, 0] * x[1, ::2]
    y[y > 0.5] *= 3
    return (y * x).sum()


def test_gradients_as_torchs(torch, device):
    xs, rows, p = random(2, 5, 4, dtype="float64"), np.array([[3, 0], [-1, 2]]), np.array([1, 3])
    leaf = torch.tensor(xs, requires_grad=True)
    sum(map(stencil, leaf, torch.tensor(rows), p.tolist())).backward()
    gradients = oprt.jit(oprt.vmap(oprt.grad(oprt.checkpoint(stencil))))(xs, rows, p)
    np.testing.assert_allclose(gradients, leaf.grad, 1e-12)


def test_ops_give_no_views():
    def function(x):
        y = x * 1
        for same in (ops.transpose(y), ops.identity(y), y.astype(y.dtype), +y):
            same += 1
        return y

    assert oprt.jit(function)(np.ones(2)).tolist() == [1, 1]
