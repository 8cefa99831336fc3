"""What a plugin costs, and whether tuning chooses well."""

import os
import runpy
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812

import oprt
from oprt.graph.registry import announce_change

from .checking import assert_right, widened
from .matmul import layer
from .timing import Result, checked_race, wall_time


def plugins(compilers: bool) -> Iterator[Result]:
    runpy.run_path(str(Path(__file__).parents[2] / "examples/elu_plugin.py"))
    x = oprt.asarray(np.linspace(-2, 2, 1024, dtype=np.float32))
    contenders = {
        "oprt": lambda: oprt.run_op("Elu", x, backend="mine"),
        "built-in": lambda: oprt.run_op("Elu", x, backend="nvrtc"),
    }
    expected = F.elu(torch.from_dlpack(x).double())
    times = checked_race(
        contenders, expected, others={"built-in": expected}, calls=2000, rounds=15, clock=wall_time
    )
    yield Result("One call of a plugin's Elu", times, "built-in", 1.3)

    start = time.perf_counter()
    assert oprt.testing.check("GeluGradient", backend="nvrtc")
    seconds = {"oprt": time.perf_counter() - start, "limit": 20}
    yield Result("Checking GeluGradient in four dtypes", seconds, "limit", 1, "s")


def tuning(compilers: bool) -> Iterator[Result]:
    """Tunes twice, each time with no records, and looks the first winner up in the second race."""
    for shape in [(16384, 768, 3072), (8192, 1024, 4096), (64, 8192, 1024)]:
        inputs, races = layer(*shape), []
        for _ in range(2):
            announce_change()
            with (
                tempfile.TemporaryDirectory() as cache,
                mock.patch.dict(os.environ, OPRT_CACHE_DIR=cache),
                oprt.options(tune=True),
            ):
                races.append(oprt.explain("Linear", *inputs).steps[0].timings)
                assert_right(oprt.run_op("Linear", *inputs), F.linear(*widened(inputs)))
        first, second = races
        seconds = {
            "oprt": second[min(first, key=first.__getitem__)],
            "the best": min(second.values()),
            "untuned": second["cublaslt"],
        }
        times = {name: each * 1e6 for name, each in seconds.items()}
        yield Result(f"Tuned Linear, timed again, {shape}", times, "the best", 1.03)
