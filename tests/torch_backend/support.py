import torch

from oprt.torch.backend import compile_graph, report_on


def compiled(function, **settings):
    return torch.compile(function, backend=compile_graph, **settings)


def report(function, *args, **kwargs):
    """`.programs` has oprt's, each with `.forward` and `.backward` explanations."""
    return report_on(function, args, kwargs)


def left_to_torch(function, *args, **kwargs):
    return [step.name for step in report(function, *args, **kwargs).left_to_torch]


def _strides(x):
    return [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def assert_as_eager(function, *inputs, **tolerances):
    """Values, dtypes, strides, shared memory, changed inputs and gradients."""

    def observed(each):
        own = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        results = each(*own)
        tensors = [*own, *(results if isinstance(results, tuple) else [results])]
        storages = [x.untyped_storage() for x in tensors]
        facts = [
            (_strides(x), x.requires_grad, [other is storage for other in storages])
            for x, storage in zip(tensors, storages, strict=True)
        ]
        followed = [y for y in tensors[len(own) :] if y.grad_fn]
        if followed:
            sum(y.float().sin().sum() for y in followed).backward()
        return facts, [tensors, [x.grad for x in own]]

    (facts, values), (eager_facts, eager_values) = map(observed, (compiled(function), function))
    assert facts == eager_facts
    torch.testing.assert_close(values, eager_values, **tolerances)
