"""Checking one backend's kernel for one op, in the ways that `allclose` does not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oprt import cuda
from oprt.api.arrays import asarray
from oprt.api.grad import grad
from oprt.arrays.tensor import Tensor
from oprt.backends.registry import get_backend
from oprt.dtypes import DType, as_result_dtype
from oprt.errors import ArgumentValueError, OprtError, Unsupported
from oprt.graph.op import Composite, Op
from oprt.graph.registry import builtins, get_op
from oprt.layout import Shape
from oprt.settings import plain_options
from oprt.testing import launching
from oprt.testing.samples import Array, Subject, noise, tails
from oprt.testing.support import FLOATS

GUARD = 4096  # Elements on each side of an array. More than a block of threads would overrun by.
# The byte that fills an output and its guard bands, and another for an input's bands, so that an
# overrun that copies one to the other still shows. As numbers, both are huge.
PATTERN, INPUT_PATTERN = 0x7B, 0x79
LARGE, PERIOD = 2**24 + 2**13, 4099
OFFSET = 96  # Past where exp overflows in float32.


class _WrongError(Exception):
    pass


@dataclass(frozen=True)
class Failure:
    case: str
    dtype: str
    problem: str
    reproducer: str


@dataclass(repr=False)
class Report:
    """`declined` holds the cases that the backend refused, which is no failure unless all are."""

    op: str
    backend: str
    passed: int = 0
    failures: list[Failure] = field(default_factory=list)
    declined: dict[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return self.passed > 0 and not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        counts = f"{self.passed} passed, {len(self.failures)} failed, {len(self.declined)} declined"
        lines = [f"{self.op} on {self.backend}: {'ok' if self.ok else 'FAILED'} ({counts})"]
        lines += [f"  declined: {reason}" for reason in dict.fromkeys(self.declined.values())]
        lines += [f"  {each.case}, {each.dtype}: {each.problem}" for each in self.failures]
        lines += [f"To repeat the first: {each.reproducer}" for each in self.failures[:1]]
        return "\n".join(lines)


class _Guarded:
    """An array on the device between two guard bands, `shift` elements past an aligned address."""

    def __init__(
        self, shape: Shape, dtype: Any, contents: Array | None, device: str, shift: int, step: int
    ) -> None:
        size = int(np.prod(shape))
        self._span = slice(GUARD + shift, GUARD + shift + size * step, step)
        length = (size * step + 2 * GUARD + shift) * dtype.itemsize
        filler = PATTERN if contents is None else INPUT_PATTERN
        self._before = np.full(length, filler, np.uint8).view(dtype)
        if contents is not None:
            self._before[self._span] = contents.ravel()
        self._whole = asarray(self._before.copy(), device=device)
        self.tensor: Tensor = self._whole[self._span].reshape(shape)

    def read(self, name: str, *, is_output: bool) -> Array:
        after = np.array(self._whole.numpy())
        contents = after[self._span].reshape(self.tensor.shape).copy()
        if is_output:
            after[self._span] = self._before[self._span]
        changed = np.flatnonzero(after.view(np.uint8) != self._before.view(np.uint8))
        if changed.size:
            place = changed[0] // after.itemsize - self._span.start
            where = f"outside {name}" if is_output else f"to {name}"
            raise _WrongError(f"it wrote {where}, {place} elements from its start")
        return contents


class _Cases:
    def __init__(
        self, subject: Subject, backend: str, dtype: DType, shapes: Sequence[Shape] | None
    ) -> None:
        self.subject, self.backend, self.dtype, self._given = subject, backend, dtype, shapes
        self.device = "cpu" if get_backend(backend).device_type == "cpu" else "cuda:0"
        self.slack = get_backend(backend).slack(subject.op.name, dtype)

    def inputs(self, m: int = 48, k: int = 64, n: int = 32) -> list[Array]:
        shapes = self._given or self.subject.shapes(m, k, n)
        return [noise(shape, self.dtype, seed) for seed, shape in enumerate(shapes)]

    def all(self) -> Iterator[tuple[str, Callable[[], None]]]:
        run = self.run
        yield "plain", lambda: run(self.inputs())
        yield "misaligned", lambda: run(self.inputs(), shift=1)
        yield "strided", lambda: run(self.inputs(), step=2)
        if (other := self.subject.with_other_floats()).attributes != self.subject.attributes:
            cases = _Cases(other, self.backend, self.dtype, self._given)
            yield "other attributes", lambda: cases.run(self.inputs())
        if not self._given:
            yield "odd sizes", lambda: run(self.inputs(37, 131, 5))
            yield "one element", lambda: run(self.inputs(1, 1, 1))
            yield "empty", self.empty
            yield "large", self.large
        if self.subject.is_pointwise:
            yield "in place", lambda: run(self.inputs(), in_place=True)
            yield "tails", lambda: self.in_each_input(tails(self.dtype))
            if not self.slack.finite_only:
                ends = np.tile([np.inf, -np.inf, np.nan], 33).astype(self.dtype.numpy)
                yield "infinities and NaN", lambda: self.in_each_input(ends)
        else:
            yield "offset", self.offset
            if not self._given:  # Rounding grows as the root of a sum's length.
                yield "long rows", lambda: run(self.inputs(136, 36 * 64, 264), conditioning=6)
        if self.device != "cpu":
            yield "side stream", lambda: run(self.inputs(), how=launching.behind_other_work)
            yield "graph capture", lambda: run(self.inputs(), how=launching.from_a_graph)

    def with_input(self, at: int, special: Array) -> list[Array]:
        return [
            special if seed == at else noise(special.shape, self.dtype, seed)
            for seed in range(self.subject.count)
        ]

    def in_each_input(self, special: Array) -> None:
        for at in range(self.subject.count):
            self.run(self.with_input(at, special))

    def empty(self) -> None:
        try:
            self.subject.reference(inputs := self.inputs(0, 8, 4))
        except OprtError:
            return  # The op itself refuses, as ArgMax does.
        self.run(inputs)

    def offset(self) -> None:
        first, *others = self.inputs()
        self.run([(first + OFFSET).astype(first.dtype), *others], conditioning=OFFSET / 2)

    def large(self) -> None:
        if not self.subject.is_pointwise:
            return self.run(self.inputs(70_000, 8, 8))
        period = self.with_input(0, noise((PERIOD,), self.dtype, 0))
        return self.run(period, repeats=-(-LARGE // PERIOD))

    def run(
        self,
        inputs: list[Array],
        *,
        shift: int = 0,
        step: int = 1,
        repeats: int = 1,
        conditioning: float = 1,
        in_place: bool = False,
        how: Any = launching.plainly,
    ) -> None:
        subject = self.subject
        expected = subject.reference(inputs)
        allowed = subject.allowed_errors(inputs, expected, self.dtype, self.slack)
        given = [np.tile(x, repeats) for x in inputs] if repeats > 1 else inputs
        guarded = functools.partial(_Guarded, device=self.device, shift=shift, step=step)
        sources = [guarded(x.shape, x.dtype, x) for x in given]
        tensors = [each.tensor for each in sources]
        targets = [
            guarded(y.shape, y.dtype.numpy, None) for y in launching.results_of(subject, tensors)
        ]
        if in_place and targets[0].tensor.dtype == tensors[0].dtype:
            targets[0] = sources[0]
        how(subject, self.backend, tensors, [each.tensor for each in targets])
        for number, source in enumerate(sources):
            source.read(f"input {number}", is_output=source is targets[0])
        for number, target in enumerate(targets):
            found = target.read(f"output {number}", is_output=True)
            self.compare(
                found.reshape(repeats, -1),
                expected[number].ravel(),
                allowed[number].ravel() * conditioning,
                inputs,
            )

    def compare(self, found: Array, expected: Array, allowed: Array, inputs: list[Array]) -> None:
        bits = found.view(f"u{found.itemsize}")
        # Repeats that have the first one's bits need no second look.
        for row in (0, *np.flatnonzero((bits != bits[0]).any(1))[-64:]):
            wide, rounded = (
                found[row].astype(np.float64),
                expected.astype(found.dtype).astype(np.float64),
            )
            right = (
                (np.abs(wide - expected) <= allowed)
                | (wide == rounded)
                | (np.isnan(wide) & np.isnan(expected))
            )
            if not right.all():
                at = int(np.flatnonzero(~right)[0])
                element = f"element {row * len(expected) + at}"
                if set(found[row, at].tobytes()) == {PATTERN}:
                    raise _WrongError(f"{element} was never written")
                given = ", ".join(
                    str(float(x.ravel()[at])) for x in inputs if self.subject.is_pointwise
                )
                raise _WrongError(
                    f"{element} is {wide[at]:.9g}, not {expected[at]:.9g}"
                    + f", for ({given})" * bool(given)
                )


def _check_gradient(subject: Subject, shapes: Sequence[Shape] | None) -> None:
    """The op's gradient rule, against finite differences of its reference."""
    inputs = [
        noise(shape, DType.float64, seed)
        for seed, shape in enumerate(shapes or subject.shapes(3, 5, 4))
    ]
    directions = [noise(x.shape, DType.float64, 100 + seed) for seed, x in enumerate(inputs)]

    def loss(inputs: Any) -> Any:
        return sum((y * noise(y.shape, DType.float64, 200)).sum() for y in subject(*inputs))

    def loss_at(step: float) -> float:
        return float(loss([x + step * d for x, d in zip(inputs, directions, strict=True)]))

    with plain_options(device="cpu"):
        if not np.isfinite(loss_at(0)):  # Outside its domain, as for Log.
            inputs = [np.abs(x) + 0.5 for x in inputs]
        slope = sum((g * d).sum() for g, d in zip(grad(loss)(inputs), directions, strict=True))
        expected = (loss_at(1e-7) - loss_at(-1e-7)) / 2e-7
    if not abs(slope - expected) <= 1e-5 * max(abs(expected), 1):
        raise _WrongError(
            f"along a random direction the gradient is {slope:.7g}, not {expected:.7g}"
        )


def check(
    op: str | Op,
    *,
    backend: str,
    dtypes: Iterable[Any] = FLOATS,
    shapes: Sequence[Shape] | None = None,
    only: str | None = None,
    progress: Callable[[str], None] = lambda case: None,
    **attributes: Any,
) -> Report:
    """Check `backend`'s kernel for `op` against float64. In pytest, `assert check(...)` prints why.

    `shapes` are the inputs', for an op whose shapes cannot be guessed. `only` names one case.
    """
    subject = Subject(op if isinstance(op, Op) else get_op(op), attributes)
    report = Report(subject.op.name, get_backend(backend).name)
    if get_backend(backend).device_type == "cuda":
        cuda.gpu("cuda:0")  # So that a missing GPU is not blamed on the kernel.
    kinds = list(map(as_result_dtype, [dtypes] if isinstance(dtypes, str) else dtypes))
    if others := [dtype for dtype in kinds if not dtype.is_floating]:
        raise ArgumentValueError(f"check takes floating dtypes, got {others[0]}.")
    cases = [
        (name, dtype, run)
        for dtype in kinds
        for name, run in _Cases(subject, backend, dtype, shapes).all()
    ]
    subject.reference(
        [noise(shape, DType.float64, 0) for shape in shapes or subject.shapes(2, 3, 4)]
    )
    has_gradient = subject.op.gradient_rule or isinstance(subject.op, Composite)
    if has_gradient and subject.op is not builtins["StopGradient"]:
        cases.append(
            ("gradient", DType.float64, functools.partial(_check_gradient, subject, shapes))
        )
    if only not in (None, *(names := dict.fromkeys(case[0] for case in cases))):
        raise ArgumentValueError(f"there is no case {only!r}. There are: {', '.join(names)}.")
    for name, dtype, run in cases:
        if only not in (None, name):
            continue
        progress(f"{name}, {dtype}")
        try:
            with np.errstate(all="ignore"):
                run()
            # Neither of these launches the kernel, so they alone show nothing.
            report.passed += name not in ("gradient", "empty") or only == name
        except Unsupported as refusal:
            report.declined[f"{name}, {dtype}"] = str(refusal)
        except (_WrongError, OprtError) as error:
            settings = {
                "backend": backend,
                "dtypes": str(dtype),
                "only": name,
                **({"shapes": shapes} if shapes else {}),
                **attributes,
            }
            call = ", ".join(
                [repr(report.op), *(f"{key}={value!r}" for key, value in settings.items())]
            )
            report.failures.append(
                Failure(name, str(dtype), str(error), f"oprt.testing.check({call})")
            )
    return report
