"""Alike kernels that do not depend on each other run as one."""

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.planner.lifetimes import Lifetimes
from tests.support import plan_on_gpu, spec

SIZES = [1, 3, 5, 127, 128, 515, 1024, 2049, 4100, 70001]


def members(function, *specs):
    return [len(step.members) for step in plan_on_gpu(function, *specs).steps]


def doubled(*xs):
    return [ops.tanh(x) * 2 for x in xs]


def squares(*xs):
    return [(x * x).sum() for x in xs]


def test_arrays_of_any_sizes_take_one_step():
    assert members(doubled, *(spec(size + 8, 3) for size in SIZES)) == [len(SIZES)]
    assert members(squares, *(spec(2**20 + 8 * size) for size in SIZES)) == [len(SIZES)]


def test_each_dtype_has_its_own_and_a_few_are_left_apart():
    dtypes = ["float32", "float16"] * 4 + ["float64"] * 3
    assert members(doubled, *(spec(64, dtype=each) for each in dtypes)) == [4, 4, 0, 0, 0]


def test_a_step_is_not_joined_to_one_whose_result_it_reads():
    def chain(x):
        results = []
        for _ in range(6):
            results.append(x := ops.cumsum(x).sum(keepdims=True) + x)
        return results

    assert not any(members(chain, spec(5000)))


def test_joining_does_not_keep_large_inputs_beside_all_their_results():
    def cast_products(x, *weights):
        products = [ops.cumsum(x * w, 0) for w in weights]
        return [ops.cumsum(y, 1) for y in doubled(*products)]

    assert max(members(cast_products, *[spec(4096, 4096)] * 6)) == 0


def test_no_member_is_given_the_memory_of_anothers_input():
    def function(*xs):
        return [ops.cumsum(y) for y in doubled(*[ops.cumsum(x) for x in xs])]

    plan = plan_on_gpu(function, *[spec(2**20)] * 4)
    assert [len(step.members) for step in plan.steps].count(4) == 1
    assert not any(Lifetimes(plan.steps, plan.inputs, plan.results).donors.values())


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_more_members_than_one_launch_holds(device, dtype):
    rng = np.random.default_rng(0)
    xs = [rng.integers(-4, 4, size).astype(dtype) for size in SIZES + list(range(6, 100))]

    @oprt.jit
    def function(xs, a, b):
        return [x * (a if at % 3 else b) + 1 for at, x in enumerate(xs)]

    for a, b in (2.0, 3.0), (-1.0, 0.5):
        for at, (x, y) in enumerate(zip(xs, function(xs, a, b), strict=True)):
            np.testing.assert_array_equal(y, x * (a if at % 3 else b) + 1)


def test_sums_that_are_split_over_blocks(device):
    rng = np.random.default_rng(0)
    sizes = [8 * size for size in (*SIZES, 9000, 20001, 33000, 12345)] * 2
    xs = [rng.integers(-2, 3, size).astype("float32") for size in sizes]
    assert [float(y) for y in oprt.jit(squares)(*xs)] == [float(x @ x) for x in xs]


def test_rows_and_strided_views_in_place(device):
    rng = np.random.default_rng(0)
    wholes = [rng.normal(size=(rows, 400)).astype("float32") for rows in (3, 50, 7, 19, 33)]
    tensors = [oprt.asarray(x.copy()) for x in wholes]

    @oprt.jit(mutates="xs")
    def function(xs, ys):
        for x in xs:
            x *= 2
        return [ops.softmax(y) for y in ys]

    results = function([x[:, :100:2] for x in tensors], [x[:, 200:] for x in tensors])
    for x, tensor, result in zip(wholes, tensors, results, strict=True):
        grown = np.exp(x[:, 200:])
        np.testing.assert_allclose(result.numpy(), grown / grown.sum(1, keepdims=True), rtol=1e-5)
        x[:, :100:2] *= 2
        np.testing.assert_array_equal(tensor.numpy(), x)


@pytest.mark.gpu
def test_explain_profile_and_debug_see_one_step():
    function, xs = oprt.jit(doubled), [oprt.zeros(size + 8) for size in SIZES]
    assert "for 10 sets of arrays" in str(oprt.explain(function, *xs))
    with oprt.profile() as profile:
        function(*xs)
    assert [step.bytes for step in profile.steps] == [8 * sum(x.size for x in xs)]
    with oprt.options(debug=True), pytest.raises(oprt.OprtError, match="made a NaN"):
        oprt.jit(lambda *xs: [ops.sqrt(x - 1) for x in xs])(*xs)
