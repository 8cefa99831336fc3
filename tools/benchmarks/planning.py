"""Tracing and planning, beside the first release."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .timing import Result

ROOT = Path(__file__).parents[2]
RELEASE = "f9af527"
ROUNDS = 2
BARS = {
    "250 x (Linear + Elu)": 0.25,
    "a 12-layer transformer with gradients": 0.45,
    "40 layers, each of its own width": None,
    "Linear + Elu alone": None,
}


def planning(compilers: bool) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "archive", RELEASE, "oprt"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=release, check=True)
        trees = {"oprt": ROOT, "the release": Path(release)}
        rounds = [{name: _times_in(tree) for name, tree in trees.items()} for _ in range(ROUNDS)]
    for work, bar in BARS.items():
        times = {name: min(each[name][work] for each in rounds) for name in trees}
        yield Result(f"Tracing and planning {work}", times, "the release", bar, "ms")


def _times_in(tree: Path) -> dict[str, float]:
    path = os.pathsep.join([str(tree), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-P", str(Path(__file__).with_name("planned_models.py"))]
    times = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))
    return dict(zip(BARS, times, strict=True))
