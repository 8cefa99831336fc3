"""Checking one backend's kernel for one op, in the ways that `allclose` does not."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from oprt.layout import Shape, ceil_div
from oprt.pickling import portable
from oprt.settings import plain_options
from oprt.testing import launching
from oprt.testing.inputs import PLAIN_SIZES, Array, drawn, is_floating, noise, tails
from oprt.testing.subject import Subject
from oprt.testing.support import FLOATS
from oprt.testing.tracebacks import plugin_traceback

GUARD = 4096  # Elements on each side of an array. More than a block of threads would overrun by.
# The byte that fills an output and its guard bands, and another for an input's bands, so that an
# overrun that copies one to the other still shows. As numbers, both are huge.
PATTERN, INPUT_PATTERN = 0x7B, 0x79
LARGE, PERIOD = 2**24 + 2**13, 4099
OFFSET = 96  # Past where exp overflows in float32.


class _WrongError(Exception):
    pass


@portable
@dataclass(frozen=True)
class Failure:
    case: str
    dtype: str
    problem: str
    reproducer: str
    traceback: str = ""  # If the plugin's own code raised.


@portable
@dataclass(repr=False)
class Report:
    """`declined` holds what the backend or the op refused, which is no failure unless all is."""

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
        lines += [each.traceback for each in self.failures if each.traceback][:1]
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


@contextlib.contextmanager
def _unless_the_op_refuses() -> Iterator[None]:
    """As ArgMax refuses an empty row, which is no fault of a kernel."""
    try:
        yield
    except OprtError:
        raise Unsupported("the op itself refuses these inputs") from None


def _named(case: str, subject: Subject, variants: Mapping[str, Subject]) -> dict[str, Subject]:
    return {case: subject} | {f"{case} with {name}": each for name, each in variants.items()}


class _Cases:
    def __init__(self, subject: Subject, backend: str, dtype: DType) -> None:
        self.subject, self.backend, self.dtype = subject, backend, dtype
        self.device = "cpu" if get_backend(backend).device_type == "cpu" else "cuda:0"
        self.slack = get_backend(backend).slack(subject.op.name, dtype)

    def inputs(self, *sizes: int) -> list[Array]:
        return drawn(self.subject.inputs(*sizes or PLAIN_SIZES), self.dtype)

    def all(self, variants: Mapping[str, Subject]) -> Iterator[tuple[str, Callable[[], None]]]:
        run = self.run
        yield "plain", self.sized
        yield "misaligned", lambda: run(self.inputs(), shift=1)
        yield "strided", lambda: run(self.inputs(), step=2)
        for name, variant in variants.items():
            yield name, _Cases(variant, self.backend, self.dtype).sized
        if self.subject.has_axis and not self.subject.shapes:
            for name, each in _named("three axes", self.subject, variants).items():
                yield name, _Cases(each, self.backend, self.dtype).three_axes
        if self.subject.drawn_indices:
            yield "index range", self.index_range
        if not self.subject.shapes:
            yield "odd sizes", lambda: self.sized(37, 131, 5)
            yield "one element", lambda: self.sized(1, 1, 1)
            yield "empty", lambda: self.sized(0, 8, 4)
            yield "large", self.large
        if self.subject.may_run_in_place:
            yield "in place", lambda: run(self.inputs(), in_place=True)
        if self.subject.is_pointwise:
            yield "tails", lambda: self.in_each_input(tails(self.dtype))
            if not self.slack.finite_only:
                ends = np.tile([np.inf, -np.inf, np.nan], 33).astype(self.dtype.numpy)
                yield "infinities and NaN", lambda: self.in_each_input(ends)
        else:
            yield "offset", self.offset
            if not self.subject.shapes:  # Rounding grows as the root of a sum's length.
                yield "long rows", lambda: self.sized(136, 36 * 64, 264, conditioning=6)
        if self.device != "cpu":
            yield "side stream", lambda: run(self.inputs(), how=launching.behind_other_work)
            yield "graph capture", lambda: run(self.inputs(), how=launching.from_a_graph)

    def sized(self, *sizes: int, conditioning: float = 1) -> None:
        with _unless_the_op_refuses():
            expected = self.subject.reference(inputs := self.inputs(*sizes))
        self.run(inputs, expected, conditioning=conditioning)

    def three_axes(self) -> None:
        """Only so does a middle axis differ from the last."""
        with _unless_the_op_refuses():
            flat = self.subject.inputs(16, 64, 32)
            stacked = [x._replace(shape=(3, *x.shape)) if x == flat[0] else x for x in flat]
            expected = self.subject.reference(inputs := drawn(stacked, self.dtype))
        self.run(inputs, expected)

    def index_range(self) -> None:
        for at in self.subject.drawn_indices:
            inputs = self.inputs()
            spread = np.linspace(*self.subject.index_bounds(inputs, at), inputs[at].size)
            inputs[at].flat[:] = spread.round()
            with _unless_the_op_refuses():
                expected = self.subject.reference(inputs)
            self.run(inputs, expected)

    def in_each_input(self, special: Array) -> None:
        inputs = drawn(self.subject.alike_inputs(*special.shape), self.dtype)
        for at, x in enumerate(inputs):
            if is_floating(x):
                self.run([*inputs[:at], special.astype(x.dtype), *inputs[at + 1 :]])

    def offset(self) -> None:
        inputs = self.inputs()
        for first in [*filter(is_floating, inputs)][:1]:
            first += OFFSET
        self.run(inputs, conditioning=OFFSET / 2)

    def large(self) -> None:
        if not self.subject.is_pointwise:
            return self.sized(70_000, 8, 8)
        period = drawn(self.subject.alike_inputs(PERIOD), self.dtype)
        return self.run(period, repeats=ceil_div(LARGE, PERIOD))

    def run(
        self,
        inputs: list[Array],
        expected: list[Array] | None = None,
        *,
        shift: int = 0,
        step: int = 1,
        repeats: int = 1,
        conditioning: float = 1,
        in_place: bool = False,
        how: Any = launching.plainly,
    ) -> None:
        subject = self.subject
        expected = expected or subject.reference(inputs)
        allowed = subject.allowed_errors(inputs, expected, self.dtype, self.slack)
        given = [np.tile(x, repeats) for x in inputs] if repeats > 1 else inputs
        guarded = functools.partial(_Guarded, device=self.device, shift=shift, step=step)
        sources = [guarded(x.shape, x.dtype, x) for x in given]
        tensors = [each.tensor for each in sources]
        targets = [
            guarded(y.shape, y.dtype.numpy, None) for y in launching.results_of(subject, tensors)
        ]
        if in_place:
            form = operator.attrgetter("tensor.shape", "tensor.dtype")
            targets[0] = next((x for x in sources if form(x) == form(targets[0])), targets[0])
        how(subject, self.backend, tensors, [each.tensor for each in targets])
        for number, source in enumerate(sources):
            source.read(f"input {number}", is_output=source is targets[0])
        for number, target in enumerate(targets):
            found = target.read(f"output {number}", is_output=True)
            self.compare(
                found.reshape(repeats, -1),
                expected[number].ravel(),
                allowed[number].ravel() * conditioning if is_floating(found) else 0,
                inputs,
            )

    def compare(self, found: Array, expected: Array, allowed: Any, inputs: list[Array]) -> None:
        bits = found.view(f"u{found.itemsize}")
        # Repeats that have the first one's bits need no second look.
        for row in (0, *np.flatnonzero((bits != bits[0]).any(1))[-64:]):
            wide = found[row].astype(np.float64)
            rounded = expected.astype(found.dtype).astype(np.float64)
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


def _check_gradient(subject: Subject) -> None:
    """The op's gradient rule, against finite differences of its reference."""
    inputs = drawn(subject.small_inputs(), DType.float64)
    floats = {at: x.astype(np.float64) for at, x in enumerate(inputs) if is_floating(x)}
    directions = {at: noise(x.shape, DType.float64, 100 + at) for at, x in floats.items()}

    def loss(floats: Any) -> Any:
        results = subject(*(floats.get(at, x) for at, x in enumerate(inputs)))
        return sum(
            (y * noise(y.shape, DType.float64, 200 + at)).sum() for at, y in enumerate(results)
        )

    def loss_at(step: float) -> float:
        return float(loss({at: x + step * directions[at] for at, x in floats.items()}))

    if not floats:
        return
    with plain_options(device="cpu"):
        if not np.isfinite(loss_at(0)):  # Outside its domain, as for Log.
            floats = {at: np.abs(x) + 0.5 for at, x in floats.items()}
        slope = sum((g * directions[at]).sum() for at, g in grad(loss)(floats).items())
        expected = (loss_at(1e-7) - loss_at(-1e-7)) / 2e-7
    if not np.isfinite(expected):
        raise Unsupported("the gradient is not checked, as the op is not finite at these inputs")
    if not abs(slope - expected) <= 1e-5 * max(abs(expected), 1):
        raise _WrongError(
            f"along a random direction the gradient is {slope:.7g}, not {expected:.7g}"
        )


def check(
    op: str | Op,
    *,
    backend: str,
    dtypes: Iterable[Any] = FLOATS,
    shapes: Sequence[Any] | None = None,
    only: str | None = None,
    progress: Callable[[str], None] = lambda case: None,
    **attributes: Any,
) -> Report:
    """Check `backend`'s kernel for `op` against float64. In pytest, `assert check(...)` prints why.

    Where the inputs cannot be guessed, `shapes` has for each a shape, a `(shape, dtype)` or an
    array. `only` names one case.
    """
    subject = Subject(op if isinstance(op, Op) else get_op(op), attributes, shapes)
    report = Report(subject.op.name, get_backend(backend).name)
    if get_backend(backend).device_type == "cuda":
        cuda.gpu("cuda:0")  # So that a missing GPU is not blamed on the kernel.
    kinds = list(map(as_result_dtype, [dtypes] if isinstance(dtypes, str) else dtypes))
    if others := [dtype for dtype in kinds if not dtype.is_floating]:
        raise ArgumentValueError(f"check takes floating dtypes, got {others[0]}.")
    subject.reference(drawn(subject.inputs(*PLAIN_SIZES), DType.float64))
    variants = dict(subject.variants())
    cases = [
        (name, dtype, run)
        for dtype in kinds
        for name, run in _Cases(subject, backend, dtype).all(variants)
    ]
    has_gradient = subject.op.gradient_rule or isinstance(subject.op, Composite)
    if has_gradient and subject.op is not builtins["StopGradient"]:
        subjects = _named("gradient", subject, variants)
        cases += [
            (n, DType.float64, functools.partial(_check_gradient, s)) for n, s in subjects.items()
        ]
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
            report.passed += not name.startswith(("gradient", "empty")) or only == name
        except Unsupported as refusal:
            report.declined[f"{name}, {dtype}"] = str(refusal)
        except Exception as error:
            problem = str(error) if isinstance(error, _WrongError | OprtError) else repr(error)
            settings = {"backend": backend, "dtypes": str(dtype), "only": name}
            call = _spelled_call(subject, settings)
            report.failures.append(
                Failure(name, str(dtype), problem, call, plugin_traceback(error))
            )
    return report


def _spelled_call(subject: Subject, settings: dict[str, Any]) -> str:
    keywords = [f"{key}={value!r}" for key, value in (settings | subject.attributes).items()]
    if subject.shapes:
        has_arrays = any(hasattr(each, "dtype") for each in subject.shapes)
        keywords.append(f"shapes={'shapes' if has_arrays else subject.shapes}")
    return f"oprt.testing.check({', '.join([repr(subject.op.name), *keywords])})"
