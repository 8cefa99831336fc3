"""Racing every GPU backend that runs an op."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from oprt import cuda
from oprt.api.arrays import asarray, empty
from oprt.backends.registry import ranked
from oprt.dtypes import DType, as_result_dtype
from oprt.errors import Unsupported
from oprt.graph.op import Op
from oprt.graph.registry import builtins, get_op
from oprt.pickling import portable
from oprt.planner.tuning import race
from oprt.testing import launching
from oprt.testing.inputs import Input, drawn
from oprt.testing.subject import Subject

DEVICE = "cuda:0"
PERIOD = 65521  # Large inputs repeat, as drawing them would take longer than the race.


@portable
@dataclass(frozen=True)
class Timing:
    """In seconds. `spread` is the range over the rounds, and `share` is floor / median."""

    backend: str
    median: float
    spread: float
    share: float
    call: float
    first_call: float


@portable
@dataclass(frozen=True, repr=False)
class Race:
    op: str
    card: str
    work: str
    floor: str
    floor_seconds: float
    timings: list[Timing]
    declined: dict[str, str]

    def __repr__(self) -> str:
        lines = [
            f"{self.op}, {self.work}, on {self.card}",
            f"The floor is {self.floor}: {self.floor_seconds * 1e6:.1f} µs",
            "backend          median µs  spread  of floor  call µs  first call ms",
        ]
        for each in self.timings:
            kernel = f"{each.median * 1e6:10.1f}{each.spread * 1e6:8.1f}{each.share:10.0%}"
            lines.append(
                f"{each.backend:16}{kernel}{each.call * 1e6:9.1f}{each.first_call * 1e3:15.0f}"
            )
        return "\n".join(lines + [f"{name:16}{reason}" for name, reason in self.declined.items()])


def _wall_seconds(call: Callable[[], Any], calls: int) -> float:
    cuda.gpu(DEVICE).synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    cuda.gpu(DEVICE).synchronize()
    return (time.perf_counter() - start) / calls


def bench(
    op: str | Op,
    *,
    dtype: Any = "float32",
    shapes: Sequence[Any] | None = None,
    progress: Callable[[str], None] = lambda backend: None,
    **attributes: Any,
) -> Race:
    """Time each backend's kernels and, apart, a small call and the first, which compiles."""
    subject = Subject(op if isinstance(op, Op) else get_op(op), attributes, shapes)
    dtype, gpu = as_result_dtype(dtype), cuda.gpu(DEVICE)

    def tensors(inputs: Sequence[Input]) -> list[Any]:
        return [asarray(x, device=DEVICE) for x in drawn(inputs, dtype, period=PERIOD)]

    inputs = tensors(subject.inputs(16384, 4096, 1024))
    small = inputs if shapes else tensors(subject.inputs(16, 64, 32))
    outs = [empty(y.shape, y.dtype, DEVICE) for y in launching.results_of(subject, inputs)]
    contenders, first_calls, declined = {}, {}, {}
    for name in (backend.name for backend in ranked("cuda", ())):
        progress(name)
        try:
            first_calls[name] = _wall_seconds(functools.partial(subject, *small, backend=name), 1)
            contenders[name] = launching.prepared(subject, name, inputs, outs)
        except Unsupported as refusal:
            declined[name] = str(refusal)
    floor, at_floor = _floor(subject, inputs, outs)
    stream = gpu.default_stream
    gpu.synchronize()
    with gpu.current():
        samples = race(
            {
                name: functools.partial(run, stream)
                for name, run in (contenders | {"": at_floor}).items()
            },
            stream,
        )
    limit = statistics.median(samples.pop(""))
    calls = {
        name: functools.partial(subject.op, *small, backend=name, **attributes) for name in samples
    }
    rounds = [{name: _wall_seconds(call, 500) for name, call in calls.items()} for _ in range(7)]
    timings = [
        Timing(
            name,
            (median := statistics.median(each)),
            max(each) - min(each),
            limit / median,
            statistics.median(r[name] for r in rounds),
            first_calls[name],
        )
        for name, each in samples.items()
    ]
    work = f"{dtype} {', '.join(str(x.shape) for x in inputs)}"
    return Race(
        subject.op.name,
        gpu.info.name,
        work,
        floor,
        limit,
        sorted(timings, key=lambda t: t.median),
        declined,
    )


def _floor(
    subject: Subject, inputs: list[Any], outs: list[Any]
) -> tuple[str, Callable[[Any], None]]:
    dtype = inputs[0].dtype
    if (
        not subject.is_pointwise
        and len(inputs) > 1
        and inputs[1].dtype == dtype
        and inputs[1].ndim == inputs[0].ndim == outs[0].ndim == 2
    ):
        a, b = inputs[0], inputs[1] if len(inputs[1]) == inputs[0].shape[1] else inputs[1].T
        if (len(a), a.shape[1], b.shape[1]) == (len(outs[0]), len(b), outs[0].shape[1]):
            return "the matmul alone", launching.prepared(
                Subject(builtins["MatMul"], {}), None, [a, b], [empty(outs[0].shape, dtype, DEVICE)]
            )
    half = sum(x.size * x.dtype.itemsize for x in (*inputs, *outs)) // 8 or 1  # In float32.
    source = asarray(drawn([Input((half,))], DType.float32, period=PERIOD)[0], device=DEVICE)
    return "a copy of as many bytes", launching.prepared(
        Subject(builtins["Identity"], {}), None, [source], [empty(half, DType.float32, DEVICE)]
    )
