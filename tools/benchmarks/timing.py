"""Racing contenders, and the record of one race."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import oprt

from .checking import assert_right

Contender = Callable[[], Any]
MEAN = "geometric mean"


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


def _race(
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
            is_odd_one = name == "JAX" and clock is not wall_time
            own = (wall_time, 5 * calls) if is_odd_one else (clock, calls)
            samples[name].append(own[0](contenders[name], own[1]))
    return {name: statistics.median(times) for name, times in samples.items()}


def checked_race(
    contenders: Mapping[str, Contender],
    expected: Any,
    *,
    eager: Any = None,
    others: Mapping[str, Any] | None = None,
    **method: Any,
) -> dict[str, float]:
    """A race, with all of oprt's outputs checked before and after, as `assert_right` does.

    `others` holds what is expected of any further contenders that are to be checked.
    """

    def check(when: str) -> None:
        for name, outputs in {"oprt": expected, **(others or {})}.items():
            try:
                assert_right(contenders[name](), outputs, eager)
            except AssertionError as error:
                raise AssertionError(f"{name}, {when} the race: {error}") from None

    check("before")
    times = _race(contenders, **method)
    check("after")
    return times


def unchecked_race(contenders: Mapping[str, Contender], **method: Any) -> dict[str, float]:
    """For work whose results are random."""
    return _race(contenders, **method)


def quickest(times: Mapping[str, float]) -> str:
    """The quickest contender that is not named after oprt."""
    return min((name for name in times if not name.startswith("oprt")), key=times.__getitem__)


def peak_mebibytes(contender: Contender) -> float:
    """What one call adds to torch's pool and to oprt's."""
    oprt.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() + oprt.memory_stats()["allocated"]
    contender()
    ours = max(oprt.memory_stats()[name] for name in ("peak_allocated", "allocated"))
    return (torch.cuda.max_memory_allocated() + ours - before) / 2**20


def mean_of(work: str, results: list[Result], bar: float | None) -> Result:
    """The geometric mean of several races."""
    times = {
        name: statistics.geometric_mean(result.times[name] for result in results)
        for name in results[0].times
    }
    return Result(f"{work}, {MEAN}", times, results[0].peer, bar)


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = 1000
    return torch.compile(function, dynamic=False, **options)
