"""The long run of the differential test: random programs against a float64 reference.

python -m tools.differential --seeds 0:5000 --device cuda --jobs 8 --seconds 300

Each failure is printed as Python, cut down to the steps that matter.
"""

import argparse
import multiprocessing
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from tests.differential.checking import check
from tests.differential.drawing import draw
from tests.differential.routes import routes
from tests.differential.shrinking import report


class Outcome(NamedTuple):
    seed: int
    counts: Counter[str]
    failure: str | None = None


def run_seed(seed: int, device: str) -> Outcome:
    try:
        program = draw(seed)
    except Exception as error:  # A fault of the test's own, which must not end a long run.
        return Outcome(seed, Counter(), f"# Seed {seed} cannot be drawn: {error!r}")
    try:
        return Outcome(seed, check(program, device) + routes(program, device))
    except Exception as error:
        return Outcome(seed, Counter(), report(seed, program, error, device))


def outcomes(seeds: range, device: str, jobs: int, seconds: float) -> Iterator[Outcome]:
    """No seed starts once the time is up. Workers are spawned, as CUDA does not survive a fork."""
    deadline, waiting = time.monotonic() + seconds, iter(seeds)
    running: dict[Future[Outcome], int] = {}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (1,)) as pool:
        while True:
            free = jobs - len(running) if time.monotonic() < deadline else 0
            running |= {pool.submit(run_seed, seed, device): seed for seed in islice(waiting, free)}
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                if isinstance(future.exception(), BrokenProcessPool):
                    suspects = sorted(running.values())
                    yield Outcome(running[future], Counter(), f"# A crash, in one of {suspects}")
                    return
                del running[future]
                yield future.result()


def seed_range(text: str) -> range:
    start, stop = map(int, text.split(":"))
    return range(start, stop)


def summary(counts: Counter[str], failed: list[int]) -> Table:
    table = Table("", "Count", box=None)
    table.columns[1].justify = "right"
    table.add_row("programs", f"{counts['programs']:,}")
    table.add_row("failed", f"{len(failed):,}")
    first = ["elements", "judged", "tight"]
    for name in [*first, *sorted(counts.keys() - {*first, "programs"})]:
        table.add_row(name, f"{counts[name]:,}")
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=seed_range, default="0:1000", metavar="START:STOP")
    parser.add_argument("--device", default="cuda", help="with cpu, routes are an H100's plans'")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--seconds", type=float, default="inf", help="start no seed after this")
    options = parser.parse_args()

    counts: Counter[str] = Counter()
    failed: list[int] = []
    console = Console()
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as bar:
        task = bar.add_task("0 failed", total=len(options.seeds))
        for outcome in outcomes(options.seeds, options.device, options.jobs, options.seconds):
            counts.update(outcome.counts, programs=1)
            if outcome.failure:
                failed.append(outcome.seed)
                console.out(outcome.failure, highlight=False)
            bar.update(task, advance=1, description=f"{len(failed)} failed")
    console.print(summary(counts, failed))
    if failed:
        console.print("Failed seeds:", *sorted(failed))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
