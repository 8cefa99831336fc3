"""Racing contenders, and the record of one race."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

Contender = Callable[[], Any]


@dataclass
class Result:
    """`times` is in microseconds, unless `unit` says otherwise. A bar is on oprt over `peer`."""

    work: str
    times: dict[str, float]
    peer: str
    bar: float | None = None
    unit: str = "µs"
    ratio: float = field(init=False)

    def __post_init__(self) -> None:
        self.ratio = self.times["oprt"] / self.times[self.peer]

    @property
    def missed(self) -> bool:
        return self.bar is not None and self.ratio > self.bar


def device_time(contender: Contender, calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    if calls <= 20:  # Not under sustained load, where the card must get no rest.
        # The GPU pauses until the host has queued every call, so that only its own time counts.
        torch.cuda._sleep(int(3000 * calls * wall_time(contender, 1)))
    contender()
    start.record()
    for _ in range(calls):
        contender()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / calls


def wall_time(contender: Contender, calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        result = contender()
    if hasattr(result, "block_until_ready"):  # JAX has streams of its own.
        result.block_until_ready()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def race(
    contenders: Mapping[str, Contender],
    *,
    calls: int = 20,
    rounds: int = 7,
    clock: Callable[[Contender, int], float] = device_time,
    sustained: bool = False,
) -> dict[str, float]:
    """Each one's median time. They take turns in a shuffled order, because the card throttles.

    With `sustained`, a sample lasts 25 ms or more, which is long enough for that to show.
    """
    for contender in contenders.values():
        wall_time(contender, 2)
    if sustained:
        calls = max(calls, round(30_000 / min(clock(each, 3) for each in contenders.values())))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            # JAX's stream cannot hold our events, so many calls hide its one synchronisation.
            own = (wall_time, 5 * calls) if name == "JAX" else (clock, calls)
            samples[name].append(own[0](contenders[name], own[1]))
    return {name: statistics.median(times) for name, times in samples.items()}


def checked_race(
    contenders: Mapping[str, Contender], expected: torch.Tensor, **method: Any
) -> dict[str, float]:
    """A race, with oprt's result compared to `expected` before and after."""

    def check() -> None:
        result = contenders["oprt"]()
        result = torch.from_dlpack(result[0] if isinstance(result, tuple) else result)
        error = torch.dist(result.float(), expected.float()) / expected.float().norm()
        if not error < 8 * torch.finfo(result.dtype).eps:
            raise AssertionError(f"oprt's result is off by {error:.2g}")

    check()
    times = race(contenders, **method)
    check()
    return times


def mean_of(work: str, results: list[Result], bar: float | None) -> Result:
    """The geometric mean of several races."""
    times = {
        name: statistics.geometric_mean(result.times[name] for result in results)
        for name in results[0].times
    }
    return Result(f"{work}, geometric mean", times, results[0].peer, bar)


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = 1000
    return torch.compile(function, dynamic=False, **options)
