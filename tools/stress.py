"""Six threads that mix jitted calls, waits, `empty_cache` and `define_op`, on a GPU.

python -m tools.stress --seconds 60

It fails on a wrong result or an error. A hang prints each thread's stack.
"""

import argparse
import faulthandler
import itertools
import math
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import oprt
from oprt import ops

THREADS = 6


def layers(tanh: Callable[[Any], Any], x: Any, w: Any) -> Any:
    for _ in range(4):
        x = tanh(x @ w)
    return x


def run(*, rounds: float = math.inf, seconds: float = math.inf) -> int:
    """Each thread stops at either limit. Gives the number of results that were checked."""
    w, end = torch.randn(32, 32, dtype=torch.float64) / 6, time.monotonic() + seconds
    constant = w.float().numpy()
    shared = oprt.jit(lambda x: layers(ops.tanh, x, constant))

    def work(seed: int) -> int:
        pick, checked = random.Random(seed).choice, 0
        disturbances = [
            torch.cuda.synchronize,
            torch.cuda.empty_cache,
            oprt.synchronize,
            oprt.empty_cache,
            lambda: oprt.define_op(f"Op{seed}")(lambda x: x + 1),
            *[lambda: None] * 5,
        ]
        with torch.cuda.stream(torch.cuda.Stream() if seed % 2 else None):
            for _ in itertools.takewhile(lambda n: n < rounds, itertools.count()):
                if time.monotonic() > end:
                    break
                own = oprt.jit(lambda x: layers(ops.tanh, x, constant))
                function, x = pick([shared, shared, own]), torch.randn(pick([8, 16, 4096]), 32)
                right, given = layers(torch.tanh, x.double(), w), pick([oprt.asarray, torch.clone])
                operand = given(x.cuda())
                for _ in range(6):
                    result = torch.from_dlpack(function(operand)).cpu()
                    torch.testing.assert_close(result.double(), right, rtol=1e-3, atol=1e-4)
                    checked += 1
                    torch.cuda.synchronize()
                pick(disturbances)()
        return checked

    with ThreadPoolExecutor(THREADS) as pool:
        return sum(pool.map(work, range(THREADS)))


def main() -> None:
    parser = argparse.ArgumentParser(description="Check that threads leave each other alone.")
    parser.add_argument("--seconds", type=float, default=60)
    seconds = parser.parse_args().seconds
    faulthandler.dump_traceback_later(seconds + 60, exit=True)
    print(f"{run(seconds=seconds):,} results were right.")


if __name__ == "__main__":
    main()
