"""A large result is written over an intermediate that its kernel is the last to read."""

import pytest
import scipy.special

import oprt
from oprt import ops
from oprt.planner import in_place
from tests.support import assert_close_by_norm, plan_on_gpu, random, spec, wide

SIDE = 2048
ARRAY_BYTES = 2 * SIDE * SIDE


def arrays_in_arena(function, side=SIDE):
    return (
        plan_on_gpu(function, *[spec(side, side, dtype="bfloat16")] * 2).arena_bytes // ARRAY_BYTES
    )


def test_a_sum_of_matmuls_builds_up_in_its_result():
    assert arrays_in_arena(lambda a, b: a @ b + b @ a + a.T @ b) == 0


def test_a_softmax_is_written_over_its_input():
    assert arrays_in_arena(lambda a, b: ops.softmax(a @ b) @ b) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: ops.softmax(c := a @ b) @ c,
        lambda a, b: ops.softmax((a @ b)[::-1]) @ b,
        lambda a, b: ((c := a @ b) + c @ b) @ b,
        lambda a, b: (ops.softmax(c := a @ b) * c[:1]) @ b,
    ],
    ids=["read later", "lies otherwise", "also a factor", "also broadcast"],
)
def test_an_operand_that_is_still_needed_is_kept(function):
    assert arrays_in_arena(function) == 2


@pytest.mark.parametrize("columns", [24, 256, 1001, 4096, 40000])
def test_the_results_are_right(device, monkeypatch, columns):
    monkeypatch.setattr(in_place, "LARGE", 0)
    arrays = random(67, 8), random(8, columns), random(67, 8, seed=1), random(8, columns, seed=1)

    def weights(a, b, c, d, softmax=ops.softmax):
        return softmax(a @ b + c @ d, -1)

    assert plan_on_gpu(weights, *(spec(*each.shape) for each in arrays)).arena_bytes == 0
    expected = weights(*map(wide, arrays), scipy.special.softmax)
    assert_close_by_norm(oprt.jit(weights)(*arrays), expected, factor=32)
