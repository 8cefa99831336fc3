"""torch's table of operators and sample inputs, and the judging of a sample against eager mode."""

import functools
import itertools
import random
from unittest import mock

import hypothesis
import torch

from tests.torch_backend.against_eager import Call, in_eager, in_oprt

BATCH = 24  # Samples that are compiled as one function.
# Roundings that a result may be off by, at the size of its largest element, beyond eager's error.
ROUNDINGS = {torch.float64: 256, torch.float32: 16, torch.bfloat16: 1, torch.float16: 1}
UNINITIALISED = ("empty", "new_empty", "resize")


@functools.cache
def op_db():
    """By name. The import would freeze torch's flags, and load its own profile of hypothesis."""
    with mock.patch.object(torch.backends, "disable_global_flags"):
        from torch.testing._internal import common_methods_invocations as table
    hypothesis.settings.load_profile("seeded")
    table.wrapper_set_seed = _unseeded  # Dynamo cannot trace the seeding.
    # Left out: kernels that are given as source, and private ones with uninitialised results.
    public = [op for op in table.op_db if not op.name.startswith(("jiterator", "torch."))]
    return {op.full_name.replace("nn.functional.", "nn."): op for op in public}


def _unseeded(function, *args, **kwargs):
    return function(*args, **kwargs)


def samples(name, device, dtype, count=None):
    """Those that run in eager mode, or a fixed draw of `count`, which avoids single elements."""
    op = op_db()[name]
    if not op.supports_dtype(dtype, device):
        return []
    is_differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        found = list(op.sample_inputs(device, dtype, is_differentiable and dtype.is_floating_point))
    calls = [Call(op.op, (each.input, *each.args), each.kwargs) for each in found]
    # oprt takes one device's work in a graph.
    calls = [x for x in calls if torch.device(x.kwargs.get("device") or device).type == device]
    if count:
        random.Random(f"{name} {dtype}").shuffle(calls)
        calls.sort(key=lambda call: all(x.numel() < 2 for x in call.tensors))
    return list(itertools.islice(filter(_runs, calls), count))


def _runs(call):
    try:
        in_eager(call)
    except RuntimeError:  # A sparse tensor cannot be copied, and an eigenvector has no gradient.
        return False
    return True


def _generator_states(device):
    on_gpu = torch.cuda.get_rng_state().tolist() if device == "cuda" else None
    return torch.get_rng_state().tolist(), on_gpu


def faults(name, calls, device):
    """What oprt gets wrong, and the nodes that it leaves to torch."""
    found, left = [], set()
    for start in range(0, len(calls), BATCH):
        outcomes, names = in_oprt(batch := calls[start : start + BATCH])
        left.update(names)
        for call, outcome in zip(batch, outcomes, strict=True):
            found += [f"{name}{_shown(call)}: {x}" for x in _judged(name, call, outcome, device)]
    return found, left


def _shown(call):
    args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.shape, call[1:])
    return f"{args} {kwargs}".replace("torch.Size", "tensor")


def _judged(name, call, outcome, device):
    before = _generator_states(device)
    eager = in_eager(call)
    has_set_values = _generator_states(device) == before and not name.startswith(UNINITIALISED)
    exact = functools.cache(lambda: in_eager(call, widen=True))
    if outcome.keys() != eager.keys():
        yield f"has {list(outcome)}, not {list(eager)}"
        return
    for part, expected in eager.items():
        actual = outcome[part]
        if not torch.is_tensor(expected):
            if actual != expected:
                yield f"{part} is {actual}, not {expected}"
        elif _form(actual) != _form(expected):
            yield f"{part} is {_form(actual)}, not {_form(expected)}"
        elif has_set_values and (error := _error(actual, expected, lambda at=part: exact()[at])):
            yield f"{part} {error}"


def _form(x):
    return tuple(x.shape), x.dtype, x.device, x.layout


def _error(actual, eager, exact):
    """Each element must be near eager's, or else about as near to float64's as eager's are."""
    actual, eager = actual.to_dense(), eager.to_dense()
    if actual.is_complex():
        return not torch.allclose(actual, eager, 1e-4, 1e-4, equal_nan=True) and "differs"
    if actual.dtype not in ROUNDINGS or not actual.numel():
        return not torch.equal(actual, eager) and "differs"
    rounding = ROUNDINGS[actual.dtype] * torch.finfo(actual.dtype).eps
    actual, eager = actual.double(), eager.double()
    is_right = torch.isclose(actual, eager, rounding, 0, equal_nan=True)
    if is_right.all():
        return None
    exact = exact().to_dense().double()
    allowed = 2 * _largest(eager - exact) + rounding * max(_largest(exact), 1)
    is_right |= torch.isclose(actual, exact, 0, allowed, equal_nan=True)
    at = (~is_right).nonzero()[:1].tolist()
    return (
        at and f"is {actual[*at[0]]} at {at[0]}; eager has {eager[*at[0]]}, float64 {exact[*at[0]]}"
    )


def _largest(x):
    return x.nan_to_num(0, 0, 0).abs().max().item()
