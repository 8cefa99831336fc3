"""Running a line of NumPy code with and without `jit`, on the same data."""

import ast
import warnings

import numpy as np
import optree
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

import oprt
from tests.support import eps, random

GLOBALS = {"np": np, "special": special, "sliding_window_view": sliding_window_view}
GLOBALS["MODES"] = "full", "same", "valid"


def data(dtype):
    x, y = random(2, 4, 6, dtype=dtype)
    v, w = random(2, 6, dtype=dtype)
    checkered = np.indices((4, 6)).sum(0) % 3 != 1
    return {
        "x": x,
        "y": y,
        "v": v,
        "w": w,
        "p": (0.5 + 0.45 * np.sin(7 * x)).astype(dtype),  # Probabilities.
        "cube": random(2, 3, 4, dtype=dtype),
        "square": random(4, 4, dtype=dtype),
        "grid": np.array([-1.5, -1, 0, 0.25, 1, 1.75], dtype),
        "holes": np.where(checkered, x, np.nan).astype(dtype),
        "edges": np.array([np.nan, -np.inf, -2, -1, -0.0, 0, 0.3, 1, np.inf], dtype),
        "i": (3 * y).astype(np.int64),
        "big": np.array([2**24 + 1, 2**53]),
        "labels": np.array([5, 0, 2, 0]),
        "m": checkered,
        "t": 0.7,
    }


def as_function(line, dtype):
    """The line as a function of the data that it names, and that data."""
    *statements, result = (tree := ast.parse(line)).body
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    arguments = {name: array for name, array in data(dtype).items() if name in names}
    body = "; ".join([*map(ast.unparse, statements), f"return {ast.unparse(result)}"])
    exec(f"def line({', '.join(arguments)}): {body}", scope := dict(GLOBALS))
    return scope["line"], arguments


def assert_same(results, expected, dtype, floating=None, ulps=32):
    """`floating` is the dtype that oprt may give where NumPy gives float64."""
    results, expected = optree.tree_leaves(results), optree.tree_leaves(expected)
    for result, wanted in zip(map(np.asarray, results), map(np.asarray, expected), strict=True):
        assert result.shape == wanted.shape
        assert result.dtype == wanted.dtype or (result.dtype, wanted.dtype) == (floating, float)
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(result, wanted)
        else:
            tolerance = ulps * max(eps(dtype), eps(result.dtype))
            typical = np.quantile(np.append(abs(wanted[np.isfinite(wanted)]), 1), 0.75)
            np.testing.assert_allclose(result, wanted, tolerance, tolerance * max(typical, 1))


def assert_runs_as_in_numpy(line, dtype):
    function, arguments = as_function(line, dtype)
    with warnings.catch_warnings(action="ignore"):
        expected = function(**arguments)
    results = oprt.jit(function)(**arguments)
    assert_same(results, expected, dtype, line.partition("# ")[2] or None)
