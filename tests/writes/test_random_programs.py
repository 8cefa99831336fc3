"""Seeded programs of views and writes, against NumPy running the same source."""

import numpy as np
import pytest

import oprt
from tests.writes.programs import Program


def on_a_copy(program):
    return lambda x, i: program.function(x.copy(), i)


def assert_all_equal(results, expected, program):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, program.source, strict=True)


def check_values(program):
    ours, theirs = program.x.copy(), program.x.copy()
    results = oprt.jit(program.function, mutates="x")(ours, program.traced_indices())
    expected = program.function(theirs, program.indices)
    assert_all_equal([ours, *results], [theirs, *expected], program)


def check_gradient(program):
    def loss(x, i):
        arrays = on_a_copy(program)(x, i)
        return sum((y * np.arange(y.size).reshape(y.shape)).sum() for y in arrays)

    x, i = program.x, program.indices
    steps = np.eye(x.size).reshape(-1, *x.shape)
    expected = np.reshape([loss(x + step, i) - loss(x, i) for step in steps], x.shape)
    assert_all_equal([oprt.jit(oprt.grad(loss))(x, program.traced_indices())], [expected], program)


def check_batch(program):
    xs, i = np.stack([program.x, 1 - program.x]), program.traced_indices()
    expected = map(
        np.stack, zip(*(on_a_copy(program)(x, program.indices) for x in xs), strict=True)
    )
    mapped = oprt.jit(oprt.vmap(on_a_copy(program)))
    assert_all_equal(mapped(xs, tuple(np.stack([each] * 2) for each in i)), expected, program)


CHECKS = [check_values, check_gradient, check_batch]


@pytest.mark.parametrize("check", CHECKS)
def test_long_programs_on_the_cpu(check):
    with oprt.options(device="cpu"):
        for seed in range(25):
            check(Program(seed))


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("seed", range(100, 103))
def test_short_programs(check, seed, device):
    check(Program(seed, statements=4))
