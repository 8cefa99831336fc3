"""Matmuls that one library call would run badly: uneven batches, and dot products."""

import itertools
import operator

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import (
    FLOATS,
    assert_close_by_norm,
    explain_on_gpu,
    plan_on_gpu,
    random,
    spec,
    wide,
)


def scores(q, k):
    return q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("function", "a", "b", "copies", "calls"),
    [
        (operator.matmul, (64, 1, 32, 32), (1, 64, 32, 32), 2, 1),
        (operator.matmul, (8, 16, 128, 64), (16, 64, 128), 1, 1),
        (scores, (32, 128, 12, 64), (32, 128, 12, 64), 2, 1),
        # These are read in place: copies would cost more than the calls, or there is only one.
        (scores, (2, 2048, 16, 128), (2, 2048, 16, 128), 0, 2),
        (operator.matmul, (4, 1, 1024, 1024), (1, 4, 1024, 1024), 0, 4),
        (operator.matmul, (64, 1, 32, 2**16), (1, 64, 2**16, 32), 0, 64),
        (operator.matmul, (4, 4, 8, 128, 64), (4, 4, 1, 64, 128), 0, 1),
    ],
)
def test_an_uneven_batch_is_copied_where_that_saves_many_calls(function, a, b, copies, calls):
    *before, last = plan_on_gpu(function, *(spec(*x, dtype="bfloat16") for x in (a, b))).steps
    assert (len(before), len(last.kernel.geometry.offsets)) == (copies, calls)


@pytest.mark.parametrize(
    ("rows", "columns", "is_fused"), [(1024, 64, True), (2**15, 64, False), (4096, 4096, False)]
)
def test_a_long_or_large_sum_leaves_the_matmul_bare(rows, columns, is_fused):
    plan = plan_on_gpu(lambda a, b: (a.T @ b, a.sum(0)), spec(rows, columns), spec(rows, 16))
    assert any("BGRAD" in step.kernel.source for step in plan.steps) == is_fused


VIEWS = [
    lambda x: x[..., :6],
    lambda x: x[..., :6].transpose(2, 0, 3, 1, 4),
    lambda x: x[:, :, :1, :, :6],
    lambda x: x[:, :1, :, :, ::2],
    lambda x: x[0, :, :1, :, ::2],
]


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations(VIEWS, 2)))
def test_uneven_batches(first, second, device):
    a, b = random(6, 6, 6, 6, 12), random(6, 6, 6, 6, 12, seed=1)
    result = oprt.jit(lambda a, b: first(a) @ second(b))(a, b)
    assert_close_by_norm(result, first(wide(a)) @ second(wide(b)), "float32")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("a", "b"), [((5000,), (5000,)), ((3, 2, 1, 7), (3, 2, 7, 1))])
def test_dot_products(a, b, dtype, device):
    a, b = abs(random(*a, dtype=dtype)), abs(random(*b, dtype=dtype, seed=1))
    assert_close_by_norm(ops.matmul(a, b), np.asarray(wide(a) @ wide(b)), dtype, factor=2)


def test_a_dot_products_terms_are_not_rounded(device):
    a, b = np.float16([300, 300, 1]), np.float16([300, -300, 1])
    assert ops.matmul(a, b) == 1
    assert ops.matmul(a, a, dtype="float32") == 180001


def test_a_dot_product_is_a_reduction_unless_a_backend_is_named():
    x = spec(2**24, dtype="bfloat16")
    assert [step.backend for step in explain_on_gpu("MatMul", x, x).steps] == ["nvrtc"]
    named = explain_on_gpu("MatMul", x, x, backend="cublaslt")
    assert [step.backend for step in named.steps] == ["cublaslt"]
