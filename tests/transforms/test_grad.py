import numpy as np
import pytest

import oprt
from oprt import grad, ops
from tests.support import assert_close_by_norm, random, wide


def test_the_gradient_has_its_arguments_structure(device):
    parameters = {"w": random(3), "rest": [(random(2), 2.0), "name", None]}
    loss, gradient = oprt.value_and_grad(lambda p: p["w"].sum() * p["rest"][0][1])(parameters)
    assert loss == pytest.approx(2 * parameters["w"].sum())
    ((unused, scale), name, nothing) = gradient["rest"]
    assert (gradient["w"].tolist(), unused.tolist(), name, nothing) == (
        [2] * 3,
        [0, 0],
        "name",
        None,
    )
    assert (scale, scale.dtype) == (pytest.approx(loss / 2), np.float32)


def test_floats_alone_are_float64(device):
    assert grad(grad(lambda x: x**3 + ops.sin(x)))(0.1) == pytest.approx(
        0.6 - np.sin(0.1), rel=1e-14
    )


def test_an_inner_gradient_does_not_see_the_outer_variable(device):
    assert grad(lambda x: x * grad(lambda y: x + y)(x))(3.0) == 1


def test_outside_jit_closures_are_read_at_each_call(device):
    data, plans = np.ones(3, np.float32), oprt.runtime.caches.plans
    for scale in (1.5, 2.5):
        data[:] += 1
        known = set(plans)
        assert (
            grad(lambda w, scale=scale: (w * data * scale).sum())(random(3))[0] == scale * data[0]
        )
    assert set(plans) == known


@pytest.mark.parametrize("wrap", [lambda f: f, oprt.jit])
def test_vjp(wrap, device):
    @wrap
    def both_ways(a, b, first, second):
        out, pullback = oprt.vjp(lambda a, b: {"sum": a + b, "product": a * b}, a, b)
        return out, pullback({"sum": first, "product": second})

    a, b, first, second = (random(4, seed=seed) for seed in range(4))
    out, (da, db) = both_ways(a, b, first, second)
    np.testing.assert_allclose(
        [out["product"], da, db], [a * b, first + second * b, first + second * a], 1e-5
    )


@pytest.mark.parametrize(
    ("alpha", "x", "expected"),
    [
        (2, [100, 0, -1], [1, 1, 0.7357588823]),
        (-2, [-3, 1.5], [-0.09957413674, 1]),
        (1, [-20], [2.061153622e-9]),
    ],
)
def test_elus_gradient_reads_the_input(alpha, x, expected, device):
    np.testing.assert_allclose(
        grad(lambda x: ops.elu(x, alpha=alpha).sum())(np.float32(x)), expected, rtol=1e-6
    )


def test_learned_attributes_are_summed_in_float32_and_repeat_exactly(device):
    x = oprt.asarray(abs(random(4096, 64)), "bfloat16")
    gradient = oprt.jit(grad(lambda a: ops.leaky_relu(-x, alpha=a).astype("float32").sum()))
    for alpha, axis in ((np.float32([0.1]), None), (np.full(64, 0.1, np.float32), 0)):
        assert ops.leaky_relu(x, alpha=alpha).dtype == "bfloat16"
        results = [gradient(alpha) for _ in range(5)]
        assert_close_by_norm(results[0], -wide(x).sum(axis).reshape(alpha.shape), "float32")
        assert all((each == results[0]).all() for each in results)


def test_ties_share_the_gradient(device):
    assert grad(lambda x: x.max())(np.float16([1, 3, 3])).tolist() == [0, 0.5, 0.5]


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_hand_written_gradient_survives_every_transform(shape, device):
    doubled = oprt.define_op("Doubled")(lambda x, w: (x * w).sum() + x)
    doubled.define_gradient(lambda x, w, dy: (7 * dy, dy.sum()))
    x, w = random(2, *shape), np.float32([1])[0:1].reshape(())
    dx, dw = grad(lambda x, w: oprt.vmap(doubled, (0, None))(x, w).sum(), (0, 1))(x, w)
    assert (dx == 7).all()
    assert dw == x.size


def test_a_pointwise_rule_may_do_its_own_summing(device):
    scaled = oprt.define_op("Scaled")(lambda x, w: x * w)
    scaled.define_gradient(lambda x, w, dy: (dy * w, (dy * x).sum(0)))
    x = random(5, 3)
    assert_close_by_norm(grad(lambda w: scaled(x, w).sum())(random(3)), wide(x).sum(0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grad(ops.elu)(random(3)), r"return one floating number, got float32\[3\]"),
        (lambda: grad(ops.reduce_sum)(np.arange(3)), "needs a floating array or float, got int64"),
        (lambda: grad(ops.reduce_sum, 1)(random(3)), "argnums is 1, but there are 1 positional"),
        (lambda: oprt.vjp(ops.elu, random(3))[1](random(4)), r"dy has shape \(4,\)"),
        (lambda: grad(3), "grad takes a function"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(oprt.OprtError, match=message):
        call()


def test_a_pullback_differentiates_the_call_that_was_made(device):
    rng, x, scale = np.random.default_rng(0), np.ones(64, np.float32), [2.0]
    out, pullback = oprt.vjp(lambda x: x * x * scale[0] * (rng.random(64) < 0.5), x)
    x[:], scale[0] = 9, 9.0
    np.testing.assert_array_equal(pullback(1.0)[0], 2 * out)


def test_cotangents_follow_the_results_structure(device):
    x = np.float32([1, 2, 3])
    _, pullback = oprt.vjp(lambda x, k: {"b": [x.sum() * k, x.max()], "a": ops.argmax(x)}, x, 3)
    dx, dk = pullback({"a": None, "b": [1.0, 10.0]})
    assert (dx.tolist(), dk) == ([3, 3, 13], 0)
    with pytest.raises(TypeError, match="needs the structure"):
        pullback((1.0, 1.0, 1.0))


def test_a_formula_with_two_outputs_on_sums(device):
    pair = oprt.define_op("Pair")(lambda a, b: (a * 2, ops.tanh(a) + b))
    assert grad(lambda x: pair(x.sum(), x.sum())[0])(np.ones(2)).tolist() == [2, 2]
