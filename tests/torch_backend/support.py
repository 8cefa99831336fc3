import torch

from oprt.torch.backend import compile_graph, report_on


def compiled(function, **settings):
    return torch.compile(function, backend=compile_graph, **settings)


def report(function, *args, **kwargs):
    """`.programs` has oprt's, each with `.forward` and `.backward` explanations."""
    return report_on(function, args, kwargs)


def left_to_torch(function, *args, **kwargs):
    return [step.name for step in report(function, *args, **kwargs).left_to_torch]
