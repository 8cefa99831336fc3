"""Running a program in float64: autograd gives its gradients, and a loop gives vmap."""

import numpy as np
import torch

from tests.differential import formulas
from tests.differential.arithmetic import FLOATS, Array, selection
from tests.differential.noise import Noise, rounded
from tests.differential.program import Name, cotangent_of
from tests.differential.table import OPS, STEP_FUNCTIONS


def tensor_of(contents):
    is_floating = contents.dtype.name in FLOATS
    return torch.from_numpy(np.array(contents, np.float64 if is_floating else None, order="C"))


def apply(op, operands, attributes, values):
    def read(x):
        return values[x] if isinstance(x, Name) else x

    results = OPS[op].reference(*map(read, operands), **{k: read(x) for k, x in attributes.items()})
    return results if isinstance(results, tuple) else (results,)


def _reaching_step_functions(program):
    names = set()
    for step in reversed(program.steps):
        truncates = step.op == "Cast" and step.attributes["dtype"] not in FLOATS
        if step.op in STEP_FUNCTIONS or truncates or names.intersection(step.results):
            names.update(step.reads)
    return names


class Reference:
    def __init__(self, program):
        self._program = program
        self._strict = _reaching_step_functions(program)
        self._contents = {name: tensor_of(each.contents()) for name, each in program.inputs.items()}

    def run(self, number):
        """The results of one run, in their dtypes. Run 0 is exact, and the others are noisy."""
        program, noise = self._program, Noise(number)
        values = {
            name: Array(data, program.inputs[name].dtype, noise)
            for name, data in self._contents.items()
        }
        results = self._transformed(program.transforms, values | program.floats, noise)
        return [
            x.holding(rounded(x.data.detach(), x.dtype)) if x.is_floating else x for x in results
        ]

    def _transformed(self, transforms, values, noise):
        if not transforms:
            return self._plain(dict(values), noise)
        *inner, outer = transforms

        def function(changes):
            return self._transformed(inner, values | changes, noise)

        if outer == "jit":
            return function({})
        if outer == "vmap":
            return self._mapped(function, values)
        outputs, gradients = self._pulled_back(function, values)
        return gradients if outer == "grad" else outputs + gradients

    def _plain(self, values, noise):
        for step in self._program.steps:
            noise.may_approximate = self._strict.isdisjoint(step.results)
            results = apply(step.op, step.operands, step.attributes, values)
            values.update(zip(step.results, results, strict=True))
        return [values[name] for name in self._program.outputs]

    def _mapped(self, function, values):
        in_axes = self._program.in_axes
        (size,) = {values[name].shape[axis] for name, axis in in_axes.items()}
        batches = {name: (values[name], axis) for name, axis in in_axes.items()}
        for name in set(self._program.differentiated) - set(in_axes):  # Its gradient is a sum.
            batches[name] = formulas.expand(values[name], (size, *values[name].shape)), 0
        batches = dict(sorted(batches.items()))
        examples = [
            function({k: x.holding(x.data.select(axis, at)) for k, (x, axis) in batches.items()})
            for at in range(size)
        ]
        stack = selection(lambda *parts: torch.stack(parts))
        return [stack(*parts) for parts in zip(*examples, strict=True)]

    def _pulled_back(self, function, values):
        program = self._program
        leaves = {
            name: values[name].holding(values[name].data.detach().requires_grad_())
            for name in program.differentiated
        }
        outputs = function(leaves)
        loss = sum(
            (y.data * y.noise.cotangent(values[cotangent_of(name)].data, y.dtype)).sum()
            for name, y in zip(program.outputs, outputs, strict=True)
            if name in program.pulled_back
        )
        if loss.requires_grad:
            loss.backward()
        gradients = [
            x.holding(torch.zeros_like(x.data) if x.data.grad is None else x.data.grad)
            for x in leaves.values()
        ]
        return outputs, gradients
