"""What stands between the brackets means what it does in NumPy."""

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import plan_on_gpu, spec

X = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
ROWS, COLUMNS = np.array([2, 0, -1]), np.array([1, 1, 3], np.int32)
INDICES = [
    "rows, columns",
    "rows, :, columns",
    ":, rows[:, None], columns",
    "1, None, ::-2, columns",
    ":, rows, ..., columns",
    "np.arange(3), columns",
    "np.arange(3), np.arange(3)",
    "np.ix_([0, 2], [3, 0, 1])",
    "[0, 0, 1], [1, 1, 1]",
    "X[:, :, 0] % 3 == 0",
    "np.array([2, 0, 1], '>i2')",
    "[], 1",
    "p, ..., 1",
    ":, p : p + 2",
    "..., 2 * p - 1 : (p + 1) * 2 : 2",
    "[p, 0]",
]


def assert_as_numpy(function, *arguments):
    expected = function(*(each[()] if each.ndim == 0 else each.copy() for each in arguments))
    np.testing.assert_array_equal(oprt.jit(function)(*arguments), expected, strict=True)


@pytest.mark.parametrize("index", INDICES)
def test_reading_and_writing(index, device):
    def function(x, rows, columns, p):
        key = eval(f"np.s_[{index}]", globals(), locals())
        y = x.copy()
        y[key] = -x[key] - np.arange(x[key].size, dtype=np.float32).reshape(x[key].shape)
        return y

    assert_as_numpy(function, X, ROWS, COLUMNS, np.array(1))


def test_a_traced_index_out_of_range_reads_nan_and_writes_nothing(device):
    @oprt.jit
    def function(x, p):
        y = x.copy()
        y[0, 1:3][p] = -1  # Not the view's neighbour either.
        y[1, p : p + 3] = -2
        return y, x[1, p : p + 3]

    y, read = function(np.arange(12.0).reshape(3, 4), np.array(2))
    assert y.tolist() == [[0, 1, 2, 3], [4, 5, -2, -2], [8, 9, 10, 11]]
    np.testing.assert_array_equal(read, [6, 7, np.nan])


def test_a_closed_over_tensor_takes_the_same_subscripts(device):
    table = oprt.asarray(X)
    y = oprt.jit(lambda rows, p: table[rows, COLUMNS] + table[0, p : p + 3])(ROWS, np.array(1))
    np.testing.assert_array_equal(y, X[ROWS, COLUMNS] + X[0, 1:4])


def test_evenly_spaced_indices_are_not_stored():
    plan = plan_on_gpu(lambda x, at: x[np.arange(64), at], spec(64, 9), spec(64, dtype="int32"))
    assert [len(step.inputs) for step in plan.steps] == [2]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ("[0, 3], 0", "index 3 is out of range for size 3"),
        (":, np.arange(-5, 0)", "index -5 is out of range for size 4"),
        ("0, 0, 0, 0", "too many indices"),
        ("[0, 1], [0, 1, 2]", "must broadcast"),
        ("np.ones(4, bool)", r"mask of shape \(4,\) does not match"),
        ("[0.5]", "integers or bool, got float64"),
        ("x[0, 0, 0]", "integers or bool, got float32"),
        ("1.0", "an index is made of"),
        (":p", "length of this slice depends on the data"),
        ("p : 2 * p", "length of this slice depends on the data"),
        ("p : p + 4", "does not fit in an axis of 3"),
        ("x[:, 0, 0] > 0, [0, 1]", "traced mask cannot share an index"),
    ],
)
def test_a_bad_index_is_refused(index, message):
    with pytest.raises(IndexError, match=message):
        oprt.jit(eval(f"lambda x, p: x[{index}]"))(X, np.array(1))


@pytest.mark.parametrize(
    "statement",
    [
        "y[y < 7] = 0",
        "y[y > 7] *= 2",
        "y[m] = s * y[m] - x.max() + x[m] ** 2",
        "y[m] = np.where(x[m] > 9, np.clip(y[m], 0, 20), 1)",
        "y[y[:, 0, 0] > 0] = x[0]",
        "y[1:, x[0, :, 0] > 0, 2] -= 1",
        "y[m[..., 0]] /= x[..., 1][m[..., 0], None] * 0 + 2",
    ],
)
def test_assignment_under_a_traced_mask(statement, device):
    def function(x, m, s):
        exec(statement, globals(), scope := {"x": x, "y": x.copy(), "m": m, "s": s})
        return scope["y"]

    assert_as_numpy(function, X, X % 3 == 0, np.array(2, np.float32))


@pytest.mark.parametrize(
    "statement",
    [
        "y = x[m]",
        "y = x[m].sum()",
        "y = len(x[m])",
        "y[m] = x[~m]",
        "y[m] = x[m] + x[0, 0]",
        "y[m] = np.ones(5)",
        "y[m] = ops.softmax(x[m])",
        "y[m] = x[m][::-1]",
    ],
)
def test_a_traced_mask_gives_no_value(statement):
    def function(x):
        exec(statement, globals(), scope := {"x": x, "y": x.copy(), "m": x > 3})
        return scope["y"]

    with pytest.raises(IndexError, match=r"size depends on the data.*np\.where\(mask, x, 0\)"):
        oprt.jit(function)(X)


def test_what_a_mask_leaves_out_has_no_part_in_the_gradient(device):
    def loss(x, w):
        y = x.copy()
        y[x > 0] = ops.sqrt(x[x > 0] - 3) * w
        return y.sum()

    dx, dw = oprt.grad(loss, (0, 1))(np.array([-1.0, 0.0, 7.0]), np.array(8.0))
    assert (dx.tolist(), dw) == ([1, 1, 2], 2)


def test_a_lone_array_of_rows_reads_nan_out_of_range_as_gather_does(device):
    taken = oprt.jit(lambda x: x[[1, 5, -4]])(np.float32([1, 2, 3]))
    np.testing.assert_array_equal(taken, [2, np.nan, np.nan])
