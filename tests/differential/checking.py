"""Running a program through oprt, and judging its results."""

import collections
import math

import numpy as np
import torch

from tests.differential.noise import EPS
from tests.differential.reference import Reference, tensor_of

# The version of the contents for each call. Equal addresses lead to a capture, whose replay then
# meets version 0. That one is judged, and the other must only repeat its bits.
CALLS = (1, 1, 1, 0, 0, 1)
MULTIPLE = 2  # Of the spread of the noisy runs.
# A few runs can agree by chance, so a result is wrong only once many have failed to explain it.
FEWEST_RUNS, MOST_RUNS = 2, 150
# Beside a pole or a jump, no number of runs bounds the error. A wide spread shows such a place.
WIDEST_SPREAD = 0.25


class MismatchError(AssertionError):
    pass


def compiled(program, device):
    namespace = {}
    exec(program.source(device), namespace)
    return namespace["function"]


def check(program, device):
    """Raises `MismatchError`, or counts the elements: all, the judged, and the tightly judged."""
    return judge(program, _results(program, device))


def judge(program, results):
    _check_comparisons(program, results)
    return _compare(program, results)


def _results(program, device):
    function, inputs = compiled(program, device), [program.inputs[x] for x in program.arguments]
    buffers = [each.buffer(device, CALLS[0]) for each in inputs]
    arrays = [each.within(buffer) for each, buffer in zip(inputs, buffers, strict=True)]
    first, written = {}, CALLS[0]
    for number, version in enumerate(CALLS):
        if version != written:
            for each, buffer in zip(inputs, buffers, strict=True):
                buffer[...] = each.buffer(device, version)
            written = version
        results = [np.array(y) for y in function(*arrays, *program.floats_for(version).values())]
        earlier = first.setdefault(version, results)
        for label, y, before in zip(program.returned, results, earlier, strict=True):
            if y.tobytes() != before.tobytes():
                raise MismatchError(f"{label} has other bits in call {number + 1}")
    return first[0]


def _check_comparisons(program, results):
    """A returned `h > c` must agree with a returned h, however that was rounded."""
    returned = dict(zip(program.returned, results, strict=True))
    for (name, *_), op, operands, _ in program.steps:
        if op == "Greater" and {name, operands[0]} <= returned.keys():
            h, limit = returned[operands[0]], operands[1]
            if isinstance(limit, float) and (returned[name] != (h > h.dtype.type(limit))).any():
                raise MismatchError(f"{name} disagrees with the returned {operands[0]}")


def _distance(x, y):
    same = (x == y) | (x.isnan() & y.isnan())
    return (x.double() - y.double()).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


class _Verdict:
    """One result, against the exact run and the spread of the noisy runs so far."""

    def __init__(self, result, exact, is_gradient):
        self._result, self._exact = tensor_of(result), exact.data
        self._error = _distance(self._result, self._exact)
        sizes = self._exact.double().nan_to_num(0, 0, 0).abs()
        self._scale = sizes.clamp(min=sizes[sizes > 0].median().nan_to_num(0))
        self._spread = torch.zeros_like(sizes)
        if is_gradient:  # Whether 0 * inf is ever formed depends on how a rule is written.
            self._spread.masked_fill_(~self._exact.isfinite(), math.inf)

    def widen(self, noisy):
        self._spread = torch.maximum(self._spread, _distance(noisy.data, self._exact))

    @property
    def _judged(self):
        return self._spread <= WIDEST_SPREAD * self._scale

    @property
    def wrong(self):
        return self._judged & (self._error > MULTIPLE * self._spread)

    def counts(self, eps):
        """Tight is to at least half the digits of the program's narrowest dtype."""
        tight = MULTIPLE * self._spread <= math.sqrt(eps) * self._scale
        found = {"judged": int(self._judged.sum()), "tight": int(tight.sum())}
        return collections.Counter(found, elements=tight.numel())

    def __str__(self):
        at = tuple(self.wrong.nonzero()[0].tolist())
        return (
            f"is wrong at {int(self.wrong.sum())} of {self.wrong.numel()} elements. At {at} it is "
            f"{self._result[at].item()}, not {self._exact[at].item()} "
            f"± {MULTIPLE * self._spread[at].item():.2g}"
        )


def _compare(program, results):
    reference, verdicts = Reference(program), {}
    for label, y, exact in zip(program.returned, results, reference.run(0), strict=True):
        if (y.shape, y.dtype.name) != (exact.shape, exact.dtype):
            message = f"{label} is {y.dtype} {y.shape}, not {exact.dtype} {exact.shape}"
            raise MismatchError(message)
        verdicts[label] = _Verdict(y, exact, label not in program.outputs)
    for number in range(1, MOST_RUNS + 1):
        for verdict, noisy in zip(verdicts.values(), reference.run(number), strict=True):
            verdict.widen(noisy)
        wrong = [label for label, verdict in verdicts.items() if verdict.wrong.any()]
        if not wrong and number >= FEWEST_RUNS:
            eps = _largest_eps(program)
            return sum((each.counts(eps) for each in verdicts.values()), collections.Counter())
    raise MismatchError(f"{wrong[0]} {verdicts[wrong[0]]}")


def _largest_eps(program):
    dtypes = {each.dtype for each in program.inputs.values()}
    dtypes |= {step.attributes.get("dtype") for step in program.steps}
    return max(EPS.get(dtype, EPS["float32"]) for dtype in dtypes - {None})
