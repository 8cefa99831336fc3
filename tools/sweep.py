"""Sweeps cuBLASLt's epilogues or cuDNN's routes over awkward shapes and data, on a GPU.

python -m tools.sweep attention --cases 1000

Run it on each new card and library version. What it finds wrong, the backend must decline.
"""

import argparse
import collections
import functools
import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from rich.progress import track


def swept(family: str, device: str, seed: int) -> tuple[Any, list[str], list[str]]:
    """The case, the library routes that it took, and its faults."""
    import torch

    torch.set_num_threads(1)
    module = importlib.import_module(f"tests.routes.{family}")
    case = module.drawn(seed)
    return case, *module.swept(case, device)


def main() -> None:
    parser = argparse.ArgumentParser(description="Look for wrong numbers from NVIDIA's libraries.")
    parser.add_argument("family", choices=["matmul", "attention", "convolution"])
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first case's seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.cases)
    routes, wrong = collections.Counter[str](), 0
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        outcomes = pool.map(functools.partial(swept, arguments.family, arguments.device), seeds)
        for case, taken, faults in track(outcomes, arguments.family, len(seeds)):
            routes.update(taken)
            wrong += bool(faults)
            if faults:
                print(case, taken, *faults, sep="\n  ")
    print(f"{wrong} of {len(seeds)} cases are wrong. Routes: {dict(sorted(routes.items()))}")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
