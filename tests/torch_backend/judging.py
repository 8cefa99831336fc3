"""Judges a compiled module against eager torch in float64, beside eager's own error."""

import copy
import math
import os

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.torch_backend.support import compiled, report

SLACK = 4  # Times eager's error. Two sound ways to round differ by that much in a small tensor.


def skip_unless_wanted(device, is_quick):
    if device == "cpu" and not (is_quick or os.environ.get("OPRT_TEST_ALL")):
        pytest.skip("slow on a CPU, so it needs OPRT_TEST_ALL=1")


def shaken(module):
    """Fresh weights hide faults: biases are zero, scales are one, and attention is uniform."""
    with torch.no_grad():
        for x in module.parameters():
            x += torch.randn_like(x) * (0.5 / math.sqrt(x[0].numel()) if x.ndim > 1 else 0.2)
        for name, x in module.named_buffers():
            if "running_" in name:
                x += torch.rand_like(x) / 2
    return module


def _in_dtype(dtype, device, module, inputs):
    def moved(x):
        return (
            x.to(device, dtype).detach().requires_grad_() if x.is_floating_point() else x.to(device)
        )

    return copy.deepcopy(module).to(device, dtype), tree_map_only(torch.Tensor, moved, inputs)


def _averaging_in_nchw(module):
    """On a GPU, torch 2.11's gradient of a padded average is wrong for channels-last images."""
    for each in module.modules():
        if isinstance(each, torch.nn.AvgPool2d):
            each.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return module


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def outcome(module, inputs, wrap=lambda module: module):
    """Its results, its buffers afterwards, and the gradients of a random sum of the results."""
    args, kwargs = inputs
    results = _tensors(wrap(module)(*args, **kwargs))
    leaves = dict(module.named_parameters()) | dict(enumerate(_tensors(inputs)))
    leaves = {name: x for name, x in leaves.items() if x.requires_grad}
    gradients = {}
    if outputs := [y for y in results if y.requires_grad]:
        generator = torch.Generator().manual_seed(0)
        cotangents = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
        found = torch.autograd.grad(outputs, list(leaves.values()), cotangents, allow_unused=True)
        gradients = {name: dx for name, dx in zip(leaves, found, strict=True) if dx is not None}
    # Two errors in a single number can have any ratio, so such gradients are judged together.
    if single := [name for name, dx in gradients.items() if dx.numel() == 1]:
        gradients[f"of {single}"] = torch.cat([gradients.pop(name).flatten() for name in single])
    buffers = dict(module.named_buffers())
    return {"result": dict(enumerate(results)), "buffer": buffers, "gradient": gradients}


def _rms(x):
    return x.detach().double().square().mean().sqrt().item() if x.numel() else 0.0


def _assert_as_good(what, ours, eager, exact, floor):
    assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype), what
    if not eager.is_floating_point():
        assert torch.equal(ours, eager), what
        return
    finite = exact.isfinite()
    assert not eager[~finite].isfinite().any(), f"float64 is no reference for {what}"
    torch.testing.assert_close(ours[~finite], eager[~finite], equal_nan=True, msg=what)
    error, eagers = _rms((ours - exact)[finite]), _rms((eager - exact)[eager.isfinite()])
    allowed = SLACK * eagers + floor
    assert error <= allowed, f"{what} is off by {error:.2e}, and eager's by {eagers:.2e}"


def assert_like_eager(module, args, kwargs, dtype, device):
    """Gives the report of what ran."""
    rounded = _in_dtype(dtype, device, module, (args, kwargs))
    exact = outcome(*_in_dtype(torch.float64, device, *rounded), _averaging_in_nchw)
    eager = outcome(*_in_dtype(dtype, device, *rounded), _averaging_in_nchw)
    ours = outcome(*rounded, compiled)
    for kind, tensors in exact.items():
        assert ours[kind].keys() == eager[kind].keys(), kind
        sizes = {name: _rms(x[x.isfinite()]) for name, x in tensors.items()}
        # A gradient that cancels to zero, as a bias's before a norm does, is the others' noise.
        typical = sorted(sizes.values())[len(sizes) // 2] if kind == "gradient" and sizes else 0
        for name, x in tensors.items():
            floor = (2 if dtype.itemsize == 2 else 8) * torch.finfo(dtype).eps
            floor *= max(sizes[name], typical)
            _assert_as_good(f"{kind} {name}", ours[kind][name], eager[kind][name], x, floor)
    module, (args, kwargs) = rounded
    return report(module, *args, **kwargs)
