"""What cannot be traced says why, and what to write instead."""

import re

import numpy as np
import pytest

import oprt
from tests.numpy_code.running import as_function

UNTRACEABLE = {
    "np.unique(i)": "np.unique cannot be traced, since the size of .* depends on the data. Call it",
    "m.nonzero()": r"np.nonzero cannot be traced, .* np.where\(mask, x, 0\)",
    "np.where(m)": "np.where: with one argument, the size of its result depends on the data",
    "x[m].sum()": r"depends on the data.* np.where\(mask, x, 0\)",
    "np.mean(x[m])": r"depends on the data.* np.where\(mask, x, 0\)",
    "np.bincount(labels)": "np.bincount: .* Pass minlength",
    "np.repeat(v[:4], labels)": "np.repeat: .* depends on the data",
    "np.delete(v, labels)": "np.delete: .* depends on the data",
    "np.histogram(x, 'auto')": "np.histogram: .* Pass a number of bins",
    "np.linalg.inv(square)": "np.linalg.inv cannot be traced.* no op for it.* outside jit",
    "np.fft.rfft(v)": "np.fft.rfft cannot be traced.* no complex numbers",
    "x + 1j * y": "complex128.* real and imaginary parts in two arrays",
    "special.gammaln(p)": "scipy.special.gammaln cannot be traced",
    "np.add.reduceat(v, [0, 2])": "np.add.reduceat cannot be traced.* Use np.add.at",
    "np.frompyfunc(np.exp, 1, 1)(x)": "exp .* cannot be traced",
    "np.cov(x, aweights=v)": r"np.cov: aweights=float32\[6\] is not supported",
    "np.pad(x, 1, 'reflect', reflect_type='odd')": "reflect_type='odd' is not supported",
    "np.sum(x, 0, None, None, True)": "np.sum: .* Pass options by name",
    "x.T.ravel('K')": "order is one of 'C', 'F', got 'K'",
    "np.linalg.norm(x, 2)": "a matrix's ord is one of 'fro', 1",
    "np.quantile(x, 0.5, method='hazen')": "method is one of 'linear'",
    "np.asarray(x)": r"NumPy asked for the contents of float32\[4, 6\] at <string>:1.* add like=x",
    "np.array([t, 1])": "add like=x",
    "np.mean([x, y], axis=0)": "join them first, with np.stack",
    "np.arange(6)[labels]": r"np.asarray\(a, like=x\)",
    "special.softmax(x)": "at <string>:1.* use the ufuncs of scipy.special",
    "z = np.zeros(6); z[0] = v[0]; z": r"at <string>:1.* np.zeros\(n, like=x\)",
    "z = np.zeros(6); z[:] = v; z": r"np.zeros\(n, like=x\)",
    "z = np.zeros(6); z += v; z": "np.add: cannot write a traced value into an untraced ndarray",
    "np.add.at(np.zeros(6), labels, 1)": "np.add.at: cannot write .* np.zeros_like",
    "np.copyto(np.zeros(6), v)": "np.copyto: cannot write",
    "np.sum(x, 0, out=np.zeros(6))": "np.sum: cannot write",
    "np.exp(x, out=x)": "mutates",
    "x.sort()": "mutates",
    "z = x.copy(); z.shape = 24; z": "cannot set the shape of .* Use reshape",
    "z = x.copy()[1:]; z.dtype = int; z": "cannot set the dtype",
    "f'{v[0]:.2f}'": "Python asked for the contents",
    "z = labels.copy(); np.add.at(z, [0, 0], -1.5); z": "cannot cast float64 to int64",
    "np.piecewise(x, [m], [lambda z: z - z.mean()])": "depends on the data",
    "np.roll(x, (labels[0], 1), (0, 1))": "a traced shift is one integer",
    "sliding_window_view(v.copy(), 2)[1:].T[0] = 0; 0": "read-only, as in NumPy",
    "np.diag(square.copy())[0] = 0; 0": "read-only, as in NumPy",
    "np.broadcast_to(v, (2, 6))[0] = 0; 0": "read-only, as in NumPy",
    "x.item()": "Python asked for the contents",
    "x if np.any(m) else y": "np.where instead of `if`",
}

WRONG_IN_NUMPY_TOO = """
np.dot(x, y)
np.sum(x, axis=2)
np.sum(v, where=m)
np.max(x[:0])
np.max(x, where=m)
np.average(x, weights=v)
np.quantile(x, 1.5)
np.partition(v, 6)
np.searchsorted(x, v)
np.interp(x, grid, v[:3])
np.bincount(v, minlength=3)
np.bincount(labels, v, minlength=6)
np.split(v, 4)
np.squeeze(x, 0)
np.broadcast_to(x, 6)
np.moveaxis(cube, [0, 1], 0)
np.take(v, 6)
np.take(v, [0, 6])
np.insert(v, 7, 0)
np.put(v.copy(), [6], 0)
np.select([m], [x, y])
np.cross(x, y)
np.block([[v], w])
np.ix_(i, labels)
np.piecewise(x, [m], [0, 1, 2])
np.ravel_multi_index((labels,), (6, 6))
np.diagonal(v)
np.vecdot(x, x[:, :1])
np.linalg.norm(v, "fro")
np.gradient(x, grid)
np.gradient(v[:2], edge_order=2)
np.convolve(x, v)
sliding_window_view(v, 7)
np.add(x, y, out=i.copy())
np.add(x, y, out=v.copy())
np.add(x, y, dtype=int)
np.sum(x, 0, out=x.copy())
np.copyto(i.copy(), x)
"""


@pytest.mark.parametrize("line", UNTRACEABLE)
def test_what_cannot_be_traced_names_the_cause_and_the_way_out(line):
    function, arguments = as_function(line, "float32")
    with pytest.raises(oprt.OprtError, match=re.compile(UNTRACEABLE[line], re.DOTALL)):
        oprt.jit(function)(**arguments)


@pytest.mark.parametrize("line", WRONG_IN_NUMPY_TOO.strip().splitlines())
def test_what_numpy_refuses_is_refused(line):
    function, arguments = as_function(line, "float32")
    with pytest.raises((ValueError, TypeError, IndexError)):
        function(**arguments)
    with pytest.raises(oprt.OprtError, match=r"^np\."):
        oprt.jit(function)(**arguments)


def test_an_attribute_that_needs_memory_says_so():
    with pytest.raises(AttributeError, match="no memory yet, and so no strides"):
        oprt.jit(lambda x: x.strides)(np.ones(2))
