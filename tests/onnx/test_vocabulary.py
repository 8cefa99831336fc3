"""Indexing, sorting, scans and integer arithmetic, out to ONNX and back in."""

import operator
from pathlib import Path

import numpy as np
import onnx
import pytest

import oprt
from oprt import ops
from oprt.ops import indexing, scans, ufuncs
from oprt.ops.scatter import add_at, maximum_at, minimum_at, multiply_at, put
from tests.onnx.support import in_onnxruntime, single_node
from tests.ops.test_ufuncs import SPECIAL, awkward_integers
from tests.ops.test_vocabulary import MOVES, SHAPE, SUMS, cases
from tests.support import random


@pytest.fixture
def round_trip(tmp_path):
    """Checks that a file gives the function's results, in onnxruntime and when it is loaded."""

    def check(function, *inputs, tolerance=0):
        oprt.onnx.save(function, path := tmp_path / "saved.onnx", *inputs)
        onnx.checker.check_model(path, full_check=True)
        model = oprt.onnx.load(path)
        feeds = dict(zip(model.input_names, inputs, strict=True))
        expected = oprt.jit(function)(*inputs)
        for results in (in_onnxruntime(path, feeds), model(feeds)):
            for result, right in zip(results.values(), expected, strict=True):
                if tolerance:
                    np.testing.assert_allclose(result, right, tolerance, tolerance, strict=True)
                else:
                    np.testing.assert_array_equal(result, right, strict=True)

    with oprt.options(device="cpu"):
        yield check


@cases(MOVES | SUMS)
def test_numpys_ops_with_their_gradients_in_a_batch(function, round_trip):
    both = oprt.value_and_grad(lambda x: ops.sin(function(ops, x)).sum())
    round_trip(oprt.vmap(both), random(2, *SHAPE), tolerance=1e-4)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_arithmetic_is_exact(dtype, round_trip):
    def function(x):
        binary = [ops.mod, ops.floor_divide, ufuncs.fmod, ops.left_shift, ops.right_shift]
        binary += [operator.and_, operator.or_, operator.xor]
        return ~x, ops.prod(x[1:-2] | 1), *(op(x[:, None], x) for op in binary)

    round_trip(function, awkward_integers(dtype))


def test_floats_divide_exactly(round_trip):
    divisions = ops.mod, ops.floor_divide, ufuncs.fmod
    round_trip(lambda x: [op(x[:, None], x) for op in divisions], np.float32(SPECIAL))


@pytest.mark.parametrize("dtype", ["float16", "float64", "int64", "bool"])
def test_ties_and_nan_keep_their_places(dtype, round_trip):
    def function(x):
        orders = ops.argsort(x), *ops.topk(x, 3), *ops.topk(x, 2, 0, False), *ops.topk(x, 0)
        extremes = ops.argmin(x, 0), ops.argmax(x, None, True), oprt.vmap(ops.argmax)(x)
        return *orders, *extremes, ops.cumsum(x, 1), scans.accumulate(x[:, :3], "maximum", 0)

    choices = np.array([0, -0.0, 1, -2, *[np.inf, -np.inf, np.nan] * ("float" in dtype)], dtype)
    round_trip(function, np.random.default_rng(0).choice(choices, (6, 7)))


@pytest.mark.parametrize("dtype", ["float32", "int32", "bool"])
def test_writes_and_indices_out_of_range(dtype, round_trip):
    def function(x, distinct, repeated):
        return (
            indexing.take(x, repeated, repeated[::-1], axes=(None, None)),
            indexing.store(x, x[::-1], distinct[:, None], axes=(None, 1)),
            *(op(x, x[::-1], repeated[None], axes=(0, None)) for op in (add_at, multiply_at)),
            *(op(x, x[::-1], repeated[None], axes=(0, None)) for op in (maximum_at, minimum_at)),
            put(x, x[::-1], repeated[:, None], axes=(None, 1)),
            indexing.update(x, x[0, :2], ranges=(range(1, 3), range(3, 0, -2))),
            ops.arange(7, -3, -3, np.float32) + ops.zeros_like(x, float),
        )

    x = np.arange(16).reshape(4, 4).astype(dtype)
    x[0, 1] = np.nan if dtype == "float32" else 0
    round_trip(function, x, np.int32([-1, 9, 0, -5]), np.int64([1, -3, 4, 1]))


def test_the_gradient_of_a_write_goes_to_the_last_of_repeats(round_trip):
    def gradients(x, values, at):
        return oprt.grad(lambda x, v: (ops.scatter(x, at, v) ** 2).sum(), (0, 1))(x, values)

    round_trip(gradients, random(4, 2), random(3, 2), np.int64([1, -3, 2]))


def test_random_numbers_are_refused(round_trip):
    with pytest.raises(oprt.Unsupported, match="no random numbers with a key"):
        round_trip(lambda key: [oprt.random.normal(key, (3,))], oprt.random.key(0))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_a_scatter_that_spans_part_of_its_target(reduction, device):
    x, indices, updates = random(4, 3), np.int64([[2, -1], [2, 0], [-2, 0]]), random(3, 2)
    model, feeds = single_node("ScatterElements", 18, x, indices, updates, reduction=reduction)
    np.testing.assert_allclose(
        oprt.onnx.load(model)(feeds)["y0"], in_onnxruntime(model, feeds)["y0"], 1e-6
    )


def test_the_internal_ops_of_a_released_file(device):
    path = Path(__file__).with_name("indexing_0.1.0.onnx")
    assert {"Take", "ScatterAdd", "Assemble"} <= {each.name for each in onnx.load(path).functions}
    x, ids = np.arange(12, dtype="float32").reshape(3, 4), np.int64([[2, 0], [-1, 2], [0, 2]])
    results, dx = oprt.onnx.load(path)(x=x, ids=ids), x * np.float32([[4], [0], [8]])
    dx[1:, ::2] += 1
    np.testing.assert_array_equal(results["picked"], np.take_along_axis(x, ids, 1), strict=True)
    np.testing.assert_array_equal(results["dx"], dx, strict=True)


def test_a_gather_at_a_number_runs_in_onnxruntime(tmp_path):
    x, path = np.float32([[3, 1, 2], [4, 6, 5]]), str(tmp_path / "gather.onnx")
    oprt.onnx.save(lambda x: ops.gather(x, 1, 1) + np.median(x, 1), path, x)
    assert in_onnxruntime(path, {"x": x})["output"].tolist() == [3, 11]
