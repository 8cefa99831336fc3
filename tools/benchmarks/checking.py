"""Whether a contender's results are right, judged against float32 or float64 references."""

import collections
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from oprt.runtime.executable import Executable

# The error allowed, in units of the result's eps: over all elements, as a share of the reference's
# root mean square, and at each element, as a share of its own magnitude plus that root mean square.
# A float32 reference has errors of its own, which only a float32 result can see.
TOLERANCES = {torch.bfloat16: (1, 2), torch.float16: (1, 2), torch.float32: (8, 64)}
TOLERANCES[torch.float64] = TOLERANCES[torch.float32]
# The multiples of eager torch's own error that pass too: over all elements, and at its worst one.
TIMES_EAGER = 2, 4


def assert_right(results: Any, expected: Any, eager: Any = None) -> None:
    """Each argument is one array, or a sequence with an array for every output.

    Integers must be equal. Rounding errors grow through a deep 16-bit program, by an amount that no
    rule gives. For those, `eager` is what torch gives in the same dtype, and its error widens the
    tolerance.
    """
    results, expected = _tensors(results), _tensors(expected)
    baselines = expected if eager is None else _tensors(eager)
    for number, (result, exact, baseline) in enumerate(
        zip(results, expected, baselines, strict=True)
    ):
        if exact.dtype in (torch.float16, torch.bfloat16):
            raise TypeError(f"reference {number} must be float32 or float64, got {exact.dtype}")
        if result.shape != exact.shape:
            raise AssertionError(f"output {number} has shape {result.shape}, not {exact.shape}")
        if not exact.is_floating_point():
            if wrong := int((result != exact).sum()):
                raise AssertionError(f"output {number} errs in {wrong} elements")
            continue
        overall, each = (c * torch.finfo(result.dtype).eps for c in TOLERANCES[result.dtype])
        error, theirs, scale = (result - exact).abs(), (baseline - exact).abs(), _rms(exact)
        excesses = {
            "overall": _rms(error) / max(overall * scale, TIMES_EAGER[0] * _rms(theirs)),
            "at worst": (
                error / (each * (exact.abs() + scale) + TIMES_EAGER[1] * theirs.max())
            ).max(),
        }
        for where, excess in excesses.items():
            if not excess <= 1:
                raise AssertionError(f"output {number} errs by {excess:.3g} tolerances {where}")


def widened(tensors: Any) -> list[torch.Tensor]:
    """16-bit floats as float32, and float32 as float64."""
    wider = {
        torch.bfloat16: torch.float32,
        torch.float16: torch.float32,
        torch.float32: torch.float64,
    }
    return [each.to(wider.get(each.dtype, each.dtype)) for each in _tensors(tensors)]


def both_ways(function: Callable[..., Any], dy: Any, *inputs: torch.Tensor) -> Any:
    """A function's result and every gradient, through torch's autograd."""
    leaves = [each if each.requires_grad else each.detach().requires_grad_() for each in inputs]
    result = function(*leaves)
    return result, *torch.autograd.grad(result, leaves, dy)


def ops_run_by(function: Callable[[], Any]) -> collections.Counter[str]:
    """How often the kernels that it launches, from any thread, do each primitive or whole op."""
    with mock.patch.object(Executable, "run", autospec=True, side_effect=Executable.run) as spy:
        function()
    steps = (step for call in spy.call_args_list for step in call.args[0].plan.steps)
    return collections.Counter(node.op.name for step in steps for node in step.nodes)


def _tensors(results: Any) -> list[torch.Tensor]:
    return [
        each.detach() if isinstance(each, torch.Tensor) else torch.from_dlpack(each)
        for each in (results if isinstance(results, tuple | list) else [results])
    ]


def _rms(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.square().mean().sqrt()
