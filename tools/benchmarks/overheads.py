"""What a call costs besides its kernel."""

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

from .timing import Result, checked_race, wall_time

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
    for kind, array, bar in [
        ("an oprt Tensor", oprt.asarray(x.cpu().numpy()), 1.0),
        ("a torch tensor", x, 1.2),
    ]:
        contenders = {
            "oprt": lambda array=array: run_op("Elu", array),
            "oprt, alpha given": lambda array=array: run_op("Elu", array, alpha=0.5),
            "torch": lambda: F.elu(x),
        }
        expected, others = F.elu(x.double()), {"oprt, alpha given": F.elu(x.double(), 0.5)}
        times = checked_race(
            contenders, expected, others=others, calls=3000, rounds=21, clock=wall_time
        )
        yield Result(f"One Elu call on {kind} of 1024", times, "torch", bar)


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
