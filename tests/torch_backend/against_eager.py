"""Runs many calls as one compiled function, and each in eager mode, forward and backward."""

import copy
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.torch_backend.support import left_to_torch


class Call(NamedTuple):
    function: Any
    args: tuple
    kwargs: dict

    def copied(self, widen=False):
        """With tensors of its own, which have the same strides, or else are float64."""

        def leaf(x):
            own = x.detach().double() if widen and x.is_floating_point() else x.detach()
            return copy.deepcopy(own).requires_grad_(x.requires_grad)

        return Call(self.function, *tree_map_only(torch.Tensor, leaf, (self.args, self.kwargs)))

    @property
    def tensors(self):
        return [x for x in tree_leaves((self.args, self.kwargs)) if torch.is_tensor(x)]


def in_eager(call, widen=False):
    call = call.copied(widen)
    return _outcomes([call], [call.function(*call.args, **call.kwargs)])[0]


def in_oprt(calls):
    """Each call's outcome, and the names of the nodes that were left to torch."""
    torch.compiler.reset()
    calls = [call.copied() for call in calls]
    functions, results = [call.function for call in calls], []

    def run_all(arguments):
        with torch._dynamo.error_on_graph_break(True):
            for at, (args, kwargs) in enumerate(arguments):
                results.append(functions[at](*args, **kwargs))

    left = left_to_torch(run_all, [call[1:] for call in calls])
    return _outcomes(calls, results), left


def _outcomes(calls, results):
    """By name: each call's results, its arguments afterwards, and their gradients."""
    results = list(map(tree_leaves, results))
    ys = [y for each in results for y in each if torch.is_tensor(y) and y.requires_grad]
    if ys:
        torch.autograd.backward(ys, list(map(_cotangent, ys)))
    outcomes = []
    for call, own in zip(calls, results, strict=True):
        outcome = {f"result {at}": y for at, y in enumerate(own)}
        for at, x in enumerate(call.tensors):
            outcome[f"argument {at}"] = x
            if x.requires_grad:
                outcome[f"gradient {at}"] = torch.zeros_like(x) if x.grad is None else x.grad
        outcomes.append(tree_map_only(torch.Tensor, torch.Tensor.detach, outcome))
    return outcomes


def _cotangent(y):
    """Eighths, which every dtype holds exactly. None is zero."""
    generator = torch.Generator().manual_seed(0)
    return ((torch.randint(-6, 6, y.shape, generator=generator) + 0.5) / 4).to(y)
