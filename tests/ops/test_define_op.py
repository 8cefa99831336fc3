import numpy as np
import pytest
import scipy.special

import oprt
from oprt import define_op, ops, run_op
from tests.support import (
    FLOATS,
    assert_close_by_norm,
    assert_rounded_once,
    explain_on_gpu,
    plan_on_gpu,
    random,
    spec,
    wide,
)


def serf(x, *, beta: float = 1.0):
    """x * erf(softplus(beta * x))."""
    return x * ops.erf(ops.softplus(beta * x))


def serf_reference(x, beta):
    return x * scipy.special.erf(np.logaddexp(0, beta * x))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_formula_gets_a_kernel_and_a_gradient(dtype, device):
    op = define_op("Serf")(serf)
    x, dy = random(1000, dtype=dtype), random(1000, dtype=dtype, seed=1)
    assert_rounded_once(op(x, beta=0.7), serf_reference(wide(x), 0.7), dtype)
    slope = (serf_reference(wide(x) + 1e-5, 0.7) - serf_reference(wide(x) - 1e-5, 0.7)) / 2e-5
    factor = 1e7 if dtype == "float64" else 4  # What a finite difference can show.
    assert_rounded_once(run_op("SerfGradient", x, dy, beta=0.7), wide(dy) * slope, dtype, factor)


def test_it_is_one_kernel_each_way():
    define_op("Serf")(serf)
    assert len(explain_on_gpu("Serf", spec(99)).steps) == 1
    assert len(explain_on_gpu("SerfGradient", spec(99), spec(99)).steps) == 1


def test_it_can_be_looked_up():
    op = define_op("Serf")(serf)
    assert oprt.get_op("Serf") is op
    assert {"Serf", "SerfGradient"} <= set(oprt.list_ops())
    assert (str(op.schema), op.doc) == ("(x, *, beta=1.0)", serf.__doc__)
    assert "ops.softplus(beta * x)" in op.formula


def test_a_hand_written_gradient_replaces_the_derived_one(device):
    rounded = define_op("StraightThrough")(lambda x: ops.round(x))
    x = random(5)
    assert not run_op("StraightThroughGradient", x, x).any()
    rounded.define_gradient(lambda x, dy: dy)
    np.testing.assert_array_equal(run_op("StraightThroughGradient", x, x), x)
    rounded.define_gradient(lambda x, dy: (dy, dy))
    with pytest.raises(
        TypeError, match="rule of StraightThrough: returned 2 gradients for 1 inputs"
    ):
        run_op("StraightThroughGradient", x, x)


def test_several_inputs_and_outputs(device):
    @define_op("Both")
    def both(x, y, mask=None):
        return x * y, (x + y if mask is None else ops.where(mask, x, y))

    x, y, mask = random(3, 4), random(4), random(3, 4) > 0
    product, total = both(x, y)
    np.testing.assert_array_equal([product, total], [x * y, x + y])
    dx, dy = run_op("BothGradient", x, y, mask, np.ones_like(x), np.ones_like(x))
    assert_close_by_norm(dx, wide(y) + mask)
    assert_close_by_norm(dy, (wide(x) + ~mask).sum(0))


def test_swapping_two_arrays_in_place(device):
    swap = define_op("Swap")(lambda a, b: (b, a))
    a, b = oprt.asarray([1.0, 2.0]), oprt.asarray([3.0, 4.0])
    swap(a, b, out=(a, b))
    assert (a.numpy().tolist(), b.numpy().tolist()) == ([3, 4], [1, 2])


def test_a_formula_snapshots_the_arrays_that_it_closes_over(device):
    table = np.array([1, 2, 3], np.float32)
    scaled = define_op("Scaled")(lambda x: x * table)
    x = np.ones((2, 3), np.float32)
    assert scaled(x).tolist() == [[1, 2, 3]] * 2
    table[:] = 0
    assert scaled(x[0]).tolist() == [1, 2, 3]
    assert scaled(x, out=x).tolist() == [[1, 2, 3]] * 2


def test_other_attributes_shape_the_graph(device):
    @define_op("Repeated")
    def repeated(x, *, times: int = 1, mode="add"):
        for _ in range(times):
            x = x + x if mode == "add" else x * x
        return x

    assert [repeated([3.0], times=2)[0], repeated([3.0], times=2, mode="mul")[0]] == [12, 81]


def test_redefining_drops_the_old_plan(device):
    for factor in (2, 3):
        define_op("Times")(lambda x, factor=factor: x * factor)
        assert run_op("Times", [1.0])[0] == factor


def test_shadowing_leaves_built_in_formulas_alone(device):
    x = random(9)
    selu = ops.selu(x)
    define_op("Elu")(lambda x: x * 0)
    assert not run_op("Elu", x).any()
    np.testing.assert_array_equal(run_op("Selu", x), selu)
    with pytest.raises(oprt.Unsupported, match="no such activation"):
        explain_on_gpu("Elu", spec(9), backend="cudnn")


def test_any_identifier_is_a_safe_name(device):
    assert define_op("Größe")(lambda x, *, int=2.0: x * int)([1.0])[0] == 2


def branches_on_a_float(x, *, alpha=1.0):
    return x if alpha > 0 else -x


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (branches_on_a_float, "Bad: Python asked for the contents .* Use ops.where"),
        (lambda x: np.unique(x), "Bad: np.unique cannot be traced"),
        (lambda x: None, "Bad: a formula returns an array"),
        (lambda x: ops.exp(x, out=x), "out= cannot be used while tracing"),
    ],
)
def test_a_bad_formula_is_explained_and_leaves_no_trace_open(formula, message):
    with pytest.raises(TypeError, match=message):
        define_op("Bad")(formula)([1.0])
    assert ops.neg([1.0]) == -1


@pytest.mark.parametrize(
    ("name", "formula", "message"),
    [
        ("a b", lambda x: x, "must be a Python identifier"),
        ("Bad", lambda x, *, out=1: x, "uses the name 'out'"),
        ("Bad", lambda x, **rest: x, r"instead of taking \*\*rest"),
        ("Bad", lambda: 1, "at least one"),
        (serf, None, "takes a name"),
    ],
)
def test_a_bad_definition_is_refused(name, formula, message):
    with pytest.raises(oprt.OprtError, match=message):
        define_op(name)(formula)
    assert "Bad" not in oprt.list_ops()


def test_a_nested_op_on_a_broadcast(device):
    inner = define_op("Inner")(lambda a, b: (a * 2, a + b))
    outer = define_op("Outer")(lambda a, b: inner(ops.expand(a, (2, 3)), b))
    a, b = random(3), random(2, 3)
    np.testing.assert_array_equal(outer(a, b), [a * 2 + 0 * b, a + b])


def test_long_arithmetic_on_an_attribute(device):
    @define_op("Root")
    def root(x, *, square=2.0):
        guess = square
        for _ in range(1000):
            guess = (guess + square / guess) / 2
        return x * guess

    assert root([1.0], square=9.0)[0] == 3


def test_a_long_formula_takes_several_kernels(device):
    long = define_op("Long")(lambda x: sum([x] * 600, start=x))
    assert long([1.0])[0] == 601


def test_a_gradient_op_of_ones_own_is_kept():
    own = define_op("FooGradient")(lambda x, dy: dy)
    define_op("Foo")(lambda x, dy: x * dy)
    assert oprt.get_op("FooGradient") is own
    define_op("Bar")(lambda x, dy: (x * dy, x > 0))
    assert [each[0] for each in run_op("BarGradient", [2.0], [3.0], [1.0])] == [3, 2]


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1), (1, 0)])
def test_a_total_that_a_formula_never_reads(axes, device):
    second = oprt.define_op("Second")(lambda total, y: 2 * y)

    def function(x, y):
        unread, *others = (x.sum(axis, keepdims=True) for axis in axes)
        return second(unread, y), *others

    x = np.arange(40 * 48, dtype="float32").reshape(40, 48) % 7
    y = x[:, :1] if axes[0] else x[:1]
    with oprt.options(device=device):
        results = oprt.jit(function)(x, y)
    expected = [2 * y, *(x.sum(axis, keepdims=True) for axis in axes[1:])]
    for result, right in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, right)
    steps = plan_on_gpu(function, spec(*x.shape), spec(*y.shape)).steps
    assert ("Second",) in [step.ops for step in steps]
