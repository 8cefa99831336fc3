"""Plain NumPy programs under `oprt.jit`, and the same code under `jax.jit`, by the wall clock.

Each takes its `np` and its `scipy.special` as arguments, so that JAX can give its own.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import scipy.special
import torch

import oprt

from .cases import Array, Function, f32
from .checking import widened
from .timing import Result, checked_race, wall_time


def black_scholes(np: Any, special: Any, spot: Any, strike: Any, years: Any) -> Any:
    def cdf(x: Any) -> Any:
        return 0.5 * (1 + special.erf(x / math.sqrt(2)))

    rate, volatility = 0.02, 0.3
    spread = volatility * np.sqrt(years)
    d1 = (np.log(spot / strike) + (rate + volatility**2 / 2) * years) / spread
    return spot * cdf(d1) - strike * np.exp(-rate * years) * cdf(d1 - spread)


def heat_step(np: Any, special: Any, u: Any) -> Any:
    centre = u[1:-1, 1:-1]
    warmed = centre + 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * centre)
    if np is not numpy:  # JAX has no assignment.
        return u.at[1:-1, 1:-1].set(warmed)
    v = u.copy()
    v[1:-1, 1:-1] = warmed
    return v


def ten_nearest(np: Any, special: Any, queries: Any, points: Any) -> Any:
    distances = (queries**2).sum(1)[:, None] - 2 * queries @ points.T + (points**2).sum(1)
    return np.argsort(distances, axis=1, stable=True)[:, :10]


def k_means_step(np: Any, special: Any, points: Any, centres: Any) -> Any:
    # XLA takes over 50 s to compile the argmin of `((points[:, None] - centres) ** 2).sum(-1)`.
    nearest = ((centres**2).sum(1) - 2 * points @ centres.T).argmin(1)
    sums = np.zeros_like(centres)
    if np is numpy:
        np.add.at(sums, nearest, points)
        counts = np.bincount(nearest, minlength=len(centres))
    else:  # JAX has no writes.
        sums, counts = sums.at[nearest].add(points), np.bincount(nearest, length=len(centres))
    return sums / np.maximum(counts, 1)[:, None]


def k_means_in_torch(points: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    nearest = torch.cdist(points, centres).argmin(1)
    members = torch.nn.functional.one_hot(nearest, len(centres)).to(points.dtype)
    return members.T @ points / members.sum(0).clamp(min=1)[:, None]


@dataclass(frozen=True)
class Program:
    work: str
    inputs: list[Array]
    function: Function
    reference: Function | None = None  # By default, JAX runs the function in float64.

    @property
    def ours(self) -> Function:
        return partial(self.function, numpy, scipy.special)

    def __call__(self, compilers: bool, device: str = "cuda") -> Iterator[Result]:
        if not compilers:
            return
        import jax
        import jax.scipy.special

        inputs = [each.draw(device) for each in self.inputs]
        theirs = jax.jit(partial(self.function, jax.numpy, jax.scipy.special))
        if self.reference:
            expected = self.reference(*widened(inputs))
        else:
            with jax.enable_x64(True):
                expected = theirs(*map(jax.dlpack.from_dlpack, widened(inputs))).block_until_ready()
        contenders = {
            "oprt": partial(oprt.jit(self.ours), *inputs),
            "JAX": partial(theirs, *map(jax.dlpack.from_dlpack, inputs)),
        }
        eager = contenders["JAX"]().block_until_ready()
        times = checked_race(contenders, expected, eager=eager, clock=wall_time, calls=50, rounds=5)
        yield Result(self.work, times, "JAX", 1.1)


def _positive(size: int, typical: float) -> Array:
    return f32(size, then=lambda x: typical * torch.exp(x / 4))


def _whole(*shape: int) -> Array:
    """Small whole numbers, whose distances are exact, so that all agree on the nearest."""
    return f32(*shape, then=lambda x: (30 * x).round())


PROGRAMS = [
    Program(
        "Black-Scholes, 2**24 options", [_positive(2**24, x) for x in (100, 100, 1)], black_scholes
    ),
    Program("A heat step, 4096 x 4096", [f32(4096, 4096)], heat_step),
    Program(
        "Distances and top 10, 2048 x 32768 x 64",
        [_whole(2048, 64), _whole(32768, 64)],
        ten_nearest,
    ),
    Program(
        "A k-means step, 2**20 x 64 x 16",
        [_whole(2**20, 16), _whole(64, 16)],
        k_means_step,
        k_means_in_torch,
    ),
]
