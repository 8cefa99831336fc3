"""A call as its formula in ATen's operators, for torch.export and the meta device."""

from __future__ import annotations

import hashlib
from typing import Any

import optree
import torch

from oprt.arrays import torch_internals as internals
from oprt.dtypes import DType
from oprt.errors import prefix_errors
from oprt.torch.bound_program import BoundProgram, Tensors
from oprt.torch.exporting.functions import function_for
from oprt.torch.exporting.indexing import converted
from oprt.torch.exporting.steps import Operand, Steps, with_own_slopes
from oprt.torch.sizes import Rule, SizeOf, shapes_by, size_rule


def run_in_aten(bound: BoundProgram, tensors: Tensors) -> list[Any]:
    device = tensors[0].device
    with prefix_errors(bound.program.name), internals.without_modes():
        constants = [each.numpy() for each in bound.traced(tensors).constants]
        tree, rule = _steps_by_rule(bound, tensors)
    steps, outputs = tree.unflatten(shapes_by(rule, tensors)[0])
    known = [*(_constant(each, device) for each in constants), *tensors]

    def read(operand: Operand) -> Any:
        dtype = getattr(torch, operand.dtype)
        if operand.place is None:
            return torch.scalar_tensor(operand.number, dtype=dtype, device=device)
        return converted(known[operand.place], dtype)

    for step in steps:
        function = function_for(step.op)
        assert function
        made = function(*map(read, step.operands), **step.keywords)
        for y, dtype in zip(made if type(made) is list else [made], step.dtypes, strict=True):
            known.append(converted(y, getattr(torch, dtype)))
    return list(map(read, outputs))


def _constant(array: Any, device: Any) -> Any:
    dtype = DType(array.dtype.name)  # torch cannot read NumPy's bfloat16.
    wide = torch.tensor(array.astype(dtype.computed_in.numpy), device=device)
    return converted(wide, getattr(torch, dtype))


def _steps_by_rule(bound: BoundProgram, tensors: Tensors) -> tuple[Any, Rule]:
    """A size stays symbolic if it leaves the steps alike, but for numbers in proportion to it."""
    follows_rules = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)

    def described(size_of: SizeOf) -> list[list[Any]]:
        traced = bound.traced(tensors, size_of)
        graph = with_own_slopes(traced.graph) if follows_rules else traced.graph
        steps = Steps(graph, bound.numbers, tensors[0].device)
        nested: Any = steps.steps, steps.outputs
        leaves, tree = optree.tree_flatten(nested)
        digests = (hashlib.sha256(each.numpy().tobytes()).digest() for each in traced.constants)
        return [leaves, [tree, *digests]]

    rule = size_rule(described, tensors, is_final=True)
    return rule[1][0].factor, rule
