"""A program's inputs: their contents, and how they lie in memory."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import oprt

VIEWS = ["dense", "transposed", "stepped", "padded", "reversed", "broadcast", "misaligned"]


def _sprinkled(rng, shape, *specials):
    """A few special values: many would turn every sum into NaN."""
    values = rng.standard_normal(shape)
    values.flat[rng.integers(values.size or 1, size=min(values.size // 2, 3))] = rng.permutation(
        specials
    )
    return values


def _huge(rng, shape, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return rng.uniform(-1, 1, shape) * largest ** rng.choice([0.3, 0.6, 1])


def _mask(rng, shape, _):
    """True at most places, but nowhere in some rows."""
    return (rng.random(shape) < 0.7) & (rng.random((*shape[:-1], 1)[: len(shape)]) < 0.9)


FILLS = {
    "normal": lambda rng, shape, _: rng.standard_normal(shape),
    "positive": lambda rng, shape, _: rng.uniform(0.25, 4, shape),
    "integers": lambda rng, shape, _: rng.integers(-4, 5, shape),
    "counts": lambda rng, shape, _: rng.integers(1, 64, shape),
    "multiples": lambda rng, shape, _: rng.integers(-3, 4, shape) * rng.choice([7, 33, 41], shape),
    "divisors": lambda rng, shape, _: rng.choice([7, 33, 41], shape),
    "positions": lambda rng, shape, _: rng.uniform(-1.2, 1.2, shape),
    "huge": _huge,
    "nan": lambda rng, shape, _: _sprinkled(rng, shape, np.nan),
    "infinite": lambda rng, shape, _: _sprinkled(rng, shape, np.inf, -np.inf, np.nan),
    "mask": _mask,
}


class Input(NamedTuple):
    shape: tuple
    dtype: str
    fill: str = "normal"
    view: str = "dense"
    seed: int = 0
    scale: float = 1

    def contents(self, version=0):
        rng = np.random.default_rng([self.seed, version])
        drawn = (1, *self.shape[1:]) if self.is_broadcast else self.shape
        values = np.asarray(FILLS[self.fill](rng, drawn, self.dtype) * self.scale)
        return np.broadcast_to(values.astype(self.dtype), self.shape)

    def memory(self, version=0):
        """A flat array, and the view of it that holds the contents. Gaps hold NaN, or ones."""
        *outer, last = self.shape or (1,)
        row = {"stepped": 2 * last, "padded": last + 8}.get(self.view, last)
        start = int(self.view == "misaligned")
        size = int(np.prod(outer)) * row
        flat = np.full(start + size + 1, np.nan if "float" in self.dtype else 1, self.dtype)
        rows = flat[start:-1].reshape(*outer, row)
        if self.view == "transposed" and outer:
            rows = rows.reshape(*outer[:-1], last, outer[-1]).swapaxes(-1, -2)
        if self.view == "channels-last" and len(outer) > 1:
            rows = np.moveaxis(rows.reshape(outer[0], *outer[2:], last, outer[1]), -1, 1)
        step = {"stepped": 2, "reversed": -1}.get(self.view, 1)
        view = rows[..., ::step][..., :last].reshape(self.shape)
        view[...] = self.contents(version)
        return flat, np.broadcast_to(view[:1], self.shape) if self.is_broadcast else view

    @property
    def is_broadcast(self):
        return self.view == "broadcast" and bool(self.shape)

    def layout(self):
        """The view's strides and offset, in elements."""
        flat, view = self.memory()
        offset = (view.ctypes.data - flat.ctypes.data) * bool(view.size)
        return tuple(each // flat.itemsize for each in view.strides), offset // flat.itemsize

    def buffer(self, device, version=0):
        return oprt.asarray(self.memory(version)[0], device=device)

    def within(self, buffer):
        # No public call makes a broadcast view on a device.
        return buffer._view(self.shape, *self.layout())

    def on(self, device):
        return self.within(self.buffer(device))
