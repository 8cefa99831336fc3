"""Random programs of index arithmetic, each step written for oprt and for NumPy.

They hold small whole numbers, on which both agree exactly.
"""

import math

import numpy as np

from oprt import ops
from oprt.ops import indexing, views

SIZES = (1, 2, 3, 4, 5, 8, 16, 24)
MOST_ELEMENTS = 5000


class Program:
    def __init__(self, seed, steps=8):
        self.rng = np.random.default_rng(seed)
        self.dtype = np.dtype(self.pick(["float32", "float32", "bfloat16", "int32", "float64"]))
        self.inputs, self.values, self.steps, self.log = [], [], [], []
        self.given(self.numbers(self.rng.choice(SIZES, self.rng.integers(1, 4))))
        for _ in range(steps):
            recent = len(self.values) - 1 - min(self.rng.geometric(0.7) - 1, len(self.values) - 1)
            if self.values[recent].dtype == self.dtype and self.values[recent].size:
                self.pick(MAKERS)(self, recent, self.values[recent])
        self.outputs = sorted({len(self.values) - 1, self.rng.integers(len(self.values))})
        self.outputs = self.outputs[-self.rng.integers(1, 3) :]

    def __call__(self, *inputs):
        values, inputs = [], iter(inputs)
        for step in self.steps:
            values.append(step[0](*(values[at] for at in step[1])) if step else next(inputs))
        return [values[at] for at in self.outputs]

    @property
    def expected(self):
        return [self.values[at] for at in self.outputs]

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def numbers(self, shape):
        array = self.rng.integers(-2, 3, shape).astype(self.dtype)
        return np.asfortranarray(array) if array.ndim and self.rng.random() < 0.2 else array

    def given(self, array):
        self.inputs.append(array)
        self.values.append(array)
        self.steps.append(None)
        self.log.append(f"input {array.dtype}{array.shape}")
        return len(self.values) - 1

    def add(self, text, ours, theirs, *operands):
        with np.errstate(invalid="ignore"):
            result = np.asarray(theirs(*(self.values[at] for at in operands)))
            is_exact = not (abs(result.astype(float)) > 250).any()
        if result.size <= MOST_ELEMENTS and result.ndim <= 5 and is_exact:
            self.values.append(result.astype(self.dtype))
            self.steps.append((ours, operands))
            self.log.append(f"{text} of {operands}: {result.shape}")
            return len(self.values) - 1
        return operands[0]

    def like(self, shape, may_broadcast=True):
        """An earlier value of this shape, a new input, or some arithmetic on one."""
        alike = [
            at for at, x in enumerate(self.values) if (x.shape, x.dtype) == (shape, self.dtype)
        ]
        if alike and self.rng.random() < 0.6:
            return self.pick(alike)
        if may_broadcast and self.rng.random() < 0.4:
            shape = tuple(self.pick([1, size]) for size in shape)[self.rng.integers(2) :]
        at = self.given(self.numbers(shape))
        return self.add("neg", *[lambda x: -x] * 2, at) if self.rng.random() < 0.5 else at

    def window(self, shape):
        def cut(size):
            low, high = sorted(self.rng.integers(0, size + 1, 2))
            steps = [1, 1, 1, 2, 3, -1, -2]
            return self.pick([range(size), range(size)[low : high + 1][:: self.pick(steps)]])

        return tuple(map(cut, shape))


def as_slices(ranges):
    return tuple(
        slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0) for r in ranges
    )


def unary(p, at, x):
    p.add("unary", *[p.pick([lambda x: -x, lambda x: x + 1, abs, lambda x: x * x])] * 2, at)


def binary(p, at, x):
    p.add("binary", *[p.pick([lambda x, y: x + y, lambda x, y: x * y])] * 2, at, p.like(x.shape))


def add_positions(p, at, x):
    def ours(x):
        return x + (views.iota(x.size).reshape(x.shape) % 5).astype(x.dtype)

    p.add("positions", ours, lambda x: x + np.arange(x.size).reshape(x.shape) % 5, at)


def reduce(p, at, x):
    if x.ndim:
        axis, keep = p.pick([-1, int(p.rng.integers(x.ndim))]), p.rng.random() < 0.8
        total = p.add(f"max {axis}", *[lambda x: x.max(axis, keepdims=keep)] * 2, at)
        if keep:
            p.add("sub", *[lambda x, y: x - y] * 2, at, total)


def window(p, at, x):
    index = as_slices(p.window(x.shape))
    p.add(f"window {index}", *[lambda x: x[index]] * 2, at)


def difference(p, at, x):
    if x.ndim:
        p.add("difference", *[lambda x: x[..., 1:] - x[..., :-1]] * 2, at)


def transpose(p, at, x):
    axes = tuple(map(int, p.rng.permutation(x.ndim)))
    p.add(f"transpose {axes}", *[lambda x: x.transpose(axes)] * 2, at)


def reshape(p, at, x):
    shape = []
    for _ in range(p.rng.integers(3)):
        shape.append(p.pick([n for n in SIZES if x.size // math.prod(shape) % n == 0]))
    shape.insert(p.rng.integers(len(shape) + 1), -1)
    p.add("reshape", *[lambda x: x.reshape(shape)] * 2, at)


def expand(p, at, x):
    shape = (p.pick(SIZES[:4]), *(p.pick(SIZES[:6]) if size == 1 else size for size in x.shape))
    p.add("expand", lambda x: ops.expand(x, shape), lambda x: np.broadcast_to(x, shape), at)


def concat(p, at, x):
    if x.ndim:
        axis, is_even = int(p.rng.integers(x.ndim)), p.rng.random() < 0.5
        sizes = [x.shape[axis] if is_even else p.pick(SIZES) for _ in range(p.pick([1, 1, 2, 9]))]
        parts = [p.like((*x.shape[:axis], n, *x.shape[axis + 1 :]), False) for n in sizes]
        parts.insert(p.rng.integers(2), at)
        ours, theirs = (lambda *xs: ops.concat(xs, axis)), (lambda *xs: np.concatenate(xs, axis))
        p.add(f"concat {axis}", ours, theirs, *parts)


def pad(p, at, x):
    steps = [p.pick([1, 1, 1, 2, -1]) for _ in x.shape]
    shape = tuple(n * abs(s) + p.pick([0, 1, 8]) for n, s in zip(x.shape, steps, strict=True))
    ranges = tuple(
        range(full)[::step][p.rng.integers(full // abs(step) - size + 1) :][:size]
        for size, full, step in zip(x.shape, shape, steps, strict=True)
    )

    def theirs(x):
        padded = np.zeros(shape, x.dtype)
        padded[as_slices(ranges)] = x
        return padded

    p.add(
        f"pad {ranges}",
        lambda x: indexing.concat_pad(x, shape=shape, windows=(ranges,)),
        theirs,
        at,
    )


def update(p, at, x):
    ranges = p.window(x.shape)

    def theirs(x, y):
        changed = x.copy()
        changed[as_slices(ranges)] = y
        return changed

    y = p.like(tuple(map(len, ranges)))
    if p.rng.random() < 0.3:
        old = p.add("old", *[lambda x: x[as_slices(ranges)]] * 2, at)
        y = p.add("old + y", *[lambda x, y: x + y] * 2, old, y)
    p.add(f"update {ranges}", lambda x, y: indexing.update(x, y, ranges=ranges), theirs, at, y)


def gather(p, at, x):
    if not x.ndim:
        return
    axis = int(p.rng.integers(x.ndim))
    size, axes = x.shape[axis], tuple(None if a == axis else a for a in range(x.ndim))
    shape = [p.pick(SIZES) if a == axis else p.pick([1, n]) for a, n in enumerate(x.shape)]
    spare = p.rng.random() < 0.3
    index = p.rng.integers(-size - spare, size + spare, shape).astype(p.pick(["int32", "int64"]))

    def theirs(x, index):
        is_inside = (-size <= index) & (index < size)
        taken = np.take_along_axis(x, np.where(is_inside, index, 0), axis)
        return np.where(is_inside, taken, 0 if p.dtype.kind == "i" else np.nan)

    p.add(f"take {axis}", lambda x, i: indexing.take(x, i, axes=axes), theirs, at, p.given(index))


def scatter(p, at, x):
    if not x.ndim:
        return
    axis = int(p.rng.integers(x.ndim))
    size, axes = x.shape[axis], tuple(None if a == axis else a for a in range(x.ndim))
    index = p.rng.permutation(size + 1)[: p.rng.integers(1, size + 1)]
    index = np.where((index < size) & (p.rng.random(len(index)) < 0.3), index - size, index)
    y = p.like((*x.shape[:axis], len(index), *x.shape[axis + 1 :]))

    def theirs(x, y, column):
        changed, kept = x.copy(), index < size
        y = np.broadcast_to(y, np.broadcast_shapes(x.take([0], axis).shape, column.shape))
        changed[(*[slice(None)] * axis, index[kept])] = y.compress(kept, axis)
        return changed

    column = p.given(index.reshape([-1 if a == axis else 1 for a in range(x.ndim)]))
    p.add(
        f"store {axis}", lambda x, y, i: indexing.store(x, y, i, axes=axes), theirs, at, y, column
    )


MAKERS = [
    unary,
    unary,
    binary,
    binary,
    add_positions,
    reduce,
    reduce,
    window,
    difference,
    transpose,
]
MAKERS += [reshape, reshape, expand, concat, pad, update, update, gather, scatter]
