"""What a call costs besides its kernel."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812

import oprt
from oprt import run_op

from .timing import Contender, Result, checked_race, wall_time

FIRST_CALLS = """
import json, time, oprt
from oprt.cuda import compiler

compiled, run_nvrtc = [], compiler._run_nvrtc
compiler._run_nvrtc = lambda *arguments: compiled.append(1) or run_nvrtc(*arguments)
x = oprt.empty((64, 64), "bfloat16")
oprt.ops.neg(x)  # Starts NVRTC.
seconds = []
for op, inputs in [("PSmish", [x]), ("GeluGradient", [x, x]), ("MishGradient", [x[:, :32]] * 2)]:
    start = time.perf_counter()
    oprt.run_op(op, *inputs)
    seconds.append(time.perf_counter() - start)
print(json.dumps([max(seconds), len(compiled)]))
"""


def calls(compilers: bool) -> Iterator[Result]:
    x = torch.randn(1024, device="cuda")
    ours = oprt.asarray(x.cpu().numpy())
    alphas = itertools.cycle([0.5 + step / 2**40 for step in range(1000)])  # Alike in float32.
    races: dict[str, tuple[Contender, Contender, float]] = {
        "Elu on an oprt Tensor": (lambda: run_op("Elu", ours), lambda: F.elu(x), 1.0),
        "Elu on a torch tensor": (lambda: run_op("Elu", x), lambda: F.elu(x), 1.2),
        "Elu with alpha=0.5": (
            lambda: run_op("Elu", x, alpha=0.5),
            lambda: F.elu(x, alpha=0.5),
            1.2,
        ),
        "Elu with a new alpha each time": (
            lambda: run_op("Elu", x, alpha=next(alphas)),
            lambda: F.elu(x, alpha=next(alphas)),
            1.2,
        ),
        "Gelu with approximate='tanh'": (
            lambda: run_op("Gelu", x, approximate="tanh"),
            lambda: F.gelu(x, approximate="tanh"),
            1.2,
        ),
        "Softmax with axis=-1": (
            lambda: run_op("Softmax", x, axis=-1),
            lambda: F.softmax(x, dim=-1),
            1.2,
        ),
    }
    for work, (call, torchs, bar) in races.items():
        contenders = {"oprt": call, "torch": torchs}
        times = checked_race(contenders, torchs(), calls=3000, rounds=21, clock=wall_time)
        yield Result(f"One call of {work}, 1024 elements", times, "torch", bar)


def host_arrays(compilers: bool) -> Iterator[Result]:
    x = np.random.default_rng(0).standard_normal(2**26, np.float32)
    contenders = {
        "oprt": lambda: run_op("Elu", x),
        "torch": lambda: F.elu(torch.from_numpy(x).cuda()).cpu().numpy(),
    }
    np.testing.assert_allclose(contenders["oprt"](), contenders["torch"](), rtol=1e-6)
    times = checked_race(contenders, contenders["torch"](), calls=1, rounds=5, clock=wall_time)
    yield Result(
        "Elu on a 256 MB NumPy array", {n: t / 1e3 for n, t in times.items()}, "torch", 0.5, "ms"
    )


def compiling(compilers: bool) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as cache:
        command, environment = (
            [sys.executable, "-c", FIRST_CALLS],
            os.environ | {"OPRT_CACHE_DIR": cache},
        )
        (cold, first), (_, second) = (
            json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)
        )
    yield Result(
        "First call of a new kernel, slowest of three",
        {"oprt": cold * 1e3, "limit": 300},
        "limit",
        1,
        "ms",
    )
    yield Result(
        "Compiled by a second process",
        {"oprt": second, "the first": first},
        "the first",
        0,
        "kernels",
    )
