"""Timing the ways to run one region, on scratch memory, and remembering the times on disk."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from oprt import cuda
from oprt.arrays.tensor import Tensor, from_numpy, moved
from oprt.backends.registry import get_backend
from oprt.dtypes import DType
from oprt.graph.ir import Value
from oprt.layout import extent
from oprt.planner.steps import Step, Target

FORMAT = 1
ROUNDS = 7
SAMPLE_SECONDS = 4e-3


class _Ones:
    """Stands in for a call's floats, which planning does not know."""

    def __getitem__(self, index: int) -> int:
        return 1


def race(contenders: Mapping[str, Callable[[], None]], stream: Any) -> dict[str, list[float]]:
    """Each one's seconds a call, in every round. Turns are shuffled, as the card throttles."""
    from oprt.cuda.timing import timed

    def sample(launch: Callable[[], None], calls: int) -> float:
        def many() -> None:
            for _ in range(calls):
                launch()

        return timed(stream, many, calls)() / calls

    quickest = min(min(sample(launch, 1) for _ in range(2)) for launch in contenders.values())
    calls = min(max(round(SAMPLE_SECONDS / quickest), 1), 20)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for _ in range(ROUNDS):
        for name in shuffler.sample(list(contenders), len(contenders)):
            samples[name].append(sample(contenders[name], calls))
    return samples


def measure(candidates: Mapping[str, Sequence[Step]], device: str) -> dict[str, float]:
    stream = cuda.gpu(device).side_stream
    steps = [step for each in candidates.values() for step in each]
    spans: dict[Value, tuple[int, int]] = {}
    for step in steps:
        for shape, place in step.operands:
            low, high = (place.offset + end for end in extent(shape, place.strides))
            known = spans.get(place.root, (0, 0))
            spans[place.root] = min(known[0], low // 16 * 16), max(known[1], high)

    def scratch(size: int, dtype: Any) -> Tensor:
        # Zeros would run faster than real data does. As indices they are always in range.
        noise = np.random.default_rng(0).standard_normal(65521) * dtype.is_floating
        return moved(from_numpy(np.resize(noise.astype(dtype.numpy), size), dtype), device, stream)

    memory = {root: scratch(high - low, root.dtype) for root, (low, high) in spans.items()}
    workspace = scratch(max(step.kernel.workspace_bytes for step in steps) + 1, DType.uint8)

    def addresses(places: Sequence[Any]) -> list[int]:
        return [
            memory[p.root]._address + (p.offset - spans[p.root][0]) * p.root.dtype.itemsize
            for p in places
        ]

    def launches(steps: Sequence[Step]) -> Callable[[], None]:
        ones: Any = _Ones()
        with np.errstate(all="ignore"):
            bound = [
                partial(
                    s.kernel.launch,
                    addresses(s.inputs),
                    addresses(s.outputs),
                    [x.evaluate(ones) for x in s.kernel.scalars],
                    workspace._address,
                    stream,
                )
                for s in steps
            ]

        def launch_all() -> None:
            for launch in bound:
                launch()

        return launch_all

    samples = race({name: launches(each) for name, each in candidates.items()}, stream)
    return {name: float(np.median(each)) for name, each in samples.items()}


def _described(step: Step) -> Any:
    region, version = step.region, get_backend(step.backend).version()
    return (
        step.kernel.source,
        str(region.graph),
        [*region.layouts.values()],
        region.allow_tf32,
        region.deterministic,
        version,
    )


def timings(candidates: Mapping[str, Sequence[Step]], target: Target) -> dict[str, float]:
    """Seconds for each candidate: from disk, if this card and these libraries have raced them."""
    from oprt.cuda import cache

    device = target.device or ""
    if not all(get_backend(s.backend).version() for each in candidates.values() for s in each):
        return measure(candidates, device)  # Its author's next edit would leave a record stale.
    described = {name: [_described(s) for s in each] for name, each in candidates.items()}
    key = cache.digest(repr((FORMAT, cuda.gpu(device).info, described)).encode())
    seconds: dict[str, float] = json.loads(
        cache.remembered(key, lambda: json.dumps(measure(candidates, device)).encode())
    )
    return seconds
