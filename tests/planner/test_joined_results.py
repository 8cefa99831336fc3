"""An op whose results are only concatenated writes them where they end up."""

import numpy as np
import pytest

import oprt
from tests.support import random

# What is done with two results of (4, 6), in NumPy or in a trace, and whether the copy is saved.
JOINS = {
    "rows": (lambda a, b: np.concatenate([a, b]), True),
    "columns, swapped": (lambda a, b: np.concatenate([b, a], 1), True),
    "stacked": (lambda a, b: np.stack([a, b], 1), True),
    "transposed": (lambda a, b: np.concatenate([a.T, b.T]), True),
    "split": (lambda a, b: np.concatenate([a.reshape(4, 2, 3), b.reshape(4, 2, 3)], 1), True),
    "rows cut apart": (lambda a, b: np.concatenate([a.reshape(8, 3), b.reshape(8, 3)], 1), False),
    "reversed": (lambda a, b: np.concatenate([a[::-1], b]), False),
    "in part": (lambda a, b: np.concatenate([a[:2], b[:2]]), False),
    "twice": (lambda a, b: np.concatenate([a, b, a]), False),
    "read again": (lambda a, b: np.concatenate([a, b]) @ a.T, False),
}


@pytest.mark.parametrize("name", JOINS)
def test_values_and_launches(name):
    @oprt.declare_op("BothSums", reference=lambda x: (x.cumsum(0), x.cumsum(1)))
    def both_sums(x):
        return x, x

    (join, is_saved), x = JOINS[name], random(4, 6)
    joined = oprt.jit(lambda x: join(*both_sums(x)))
    with oprt.options(device="cpu"):
        np.testing.assert_allclose(joined(x), join(x.cumsum(0), x.cumsum(1)), 1e-5, 1e-5)
        assert (len(oprt.explain(joined, x).steps) == 1) == is_saved
