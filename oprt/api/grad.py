"""Gradients, as functions of functions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from oprt.api.jit import name_of
from oprt.api.transformed import Function, Transformed, subgraph
from oprt.api.trees import Template
from oprt.backends.registry import is_claimed_by_choice
from oprt.dtypes import DType
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph import tracing
from oprt.graph.ir import Graph, Value
from oprt.graph.primitives import filled
from oprt.graph.tracing import Values, as_value
from oprt.layout import as_integers, checked_axes
from oprt.pickling import portable
from oprt.settings import this_thread
from oprt.transforms.autodiff import Cotangents, as_cotangents, backward, or_zeros
from oprt.transforms.recognition import recognised
from oprt.transforms.residuals import Split


class _Linearised:
    """A function's graph at some arguments, which any trace can replay and differentiate.

    Its result is a pair, of what is differentiated and of what is only handed on.
    """

    def __init__(self, function: Function, args: Sequence[Any], has_aux: bool) -> None:
        self._arguments, leaves = Template.split(tuple(args))
        inputs = list(map(as_value, leaves))
        if not any(value.dtype.is_floating for value in inputs):
            got = ", ".join(value.dtype for value in inputs) or "none"
            raise ArgumentTypeError(f"a gradient needs a floating array or float, got {got}.")

        def paired(own: Values) -> Any:
            pair = function(*self._arguments.fill_arguments(own))
            if has_aux and not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise ArgumentTypeError(
                    f"has_aux needs {name_of(function)} to return a pair, got {pair!r}."
                )
            self.result = Template.split(pair[0] if has_aux else pair, is_result=True)[0]
            return tuple(pair) if has_aux else (pair, None)

        def traced_as(dtype: DType) -> tuple[Graph, Template]:
            return subgraph(paired, [x.astype(dtype) if x.weak else x for x in inputs])

        # A float becomes an array here, which must not widen the float32 arrays that it meets.
        self.graph, self.pair = traced_as(DType.float64)
        met = {
            v.dtype
            for v in (*inputs, *self.graph.free_values())
            if v.dtype.is_floating and not v.weak
        }
        if any(value.weak for value in inputs) and met and DType.float64 not in met:
            self.graph, self.pair = traced_as(DType.float32)
        floats = [value for value in self.graph.inputs if value.dtype.is_floating]
        self.graph = recognised(self.graph, differentiated=floats)

    def inputs(self, args: Sequence[Any]) -> Values:
        given = zip(self._arguments.matching(tuple(args)), self.graph.inputs, strict=True)
        return tuple(as_value(leaf).astype(stand_in.dtype) for leaf, stand_in in given)

    def seeds(self, cotangents: Sequence[Any]) -> Cotangents:
        """One for each output, from those of the result's leaves."""
        return [
            as_cotangents([as_value(cotangents[at])], (y,))[0]
            if at < len(cotangents) and y.dtype.is_floating
            else None
            for at, y in enumerate(self.graph.outputs)
        ]

    def structured(self, gradients: Sequence[Value]) -> Any:
        return self._arguments.with_numbers_zeroed().fill_traced(gradients)


def _record_vjp(
    function: Function, args: Sequence[Any], has_aux: bool = False
) -> tuple[Any, Function, Any]:
    linearised = _Linearised(function, args, has_aux)
    graph, inputs = linearised.graph, linearised.inputs(args)
    forward = tracing.replay(graph, inputs)

    def pullback(cotangents: Any) -> Any:
        seeds = linearised.seeds(linearised.result.matching(cotangents))
        gradients = backward(graph, forward, seeds, graph.inputs)
        return linearised.structured(list(map(or_zeros, gradients, inputs)))

    result, aux = linearised.pair.fill_traced(forward.of(graph.outputs))
    return result, pullback, aux


def _run_vjp(function: Function, args: Sequence[Any], has_aux: bool) -> tuple[Any, Function, Any]:
    """As two calls, of which the first hands its residuals to the second."""
    template, arrays = Template.split(args, lambda leaf: isinstance(leaf, np.ndarray))
    args = template.fill([array.copy("K") for array in arrays])
    made: list[Any] = []

    def forward(*args: Any) -> Any:
        linearised = _Linearised(function, args, has_aux)
        graph, stays_whole = linearised.graph, partial(is_claimed_by_choice, prefer)
        split = Split(graph, [True] * len(graph.inputs), stays_whole, volatile=graph.outputs)
        count = len(graph.outputs)
        made.append((linearised, split, tracing.current_trace().closure))
        outputs = tracing.inline(split.forward, linearised.inputs(args))
        return linearised.pair.fill_traced(outputs[:count]), outputs[count:]

    prefer = this_thread.options.prefer
    (result, aux), residuals = Transformed("vjp", function, forward)(*args)
    ((linearised, split, closure),) = made

    def gradients(floats: Any, args: Any, residuals: Values, cotangents: Any) -> Any:
        # The graph knows its floats by their place among the parameters, so they come first.
        tracing.current_trace().closure.arrays.update(closure.arrays)
        inputs, seeds = linearised.inputs(args), linearised.seeds(cotangents)
        arrays = (*inputs, *[None] * len(seeds), *map(as_value, residuals))
        found = split.record_backward(arrays, seeds)
        return linearised.structured(list(map(or_zeros, found, inputs)))

    def pullback(cotangents: Any) -> Any:
        floats, flat = tuple(closure.parameters or ()), linearised.result.matching(cotangents)
        if any(isinstance(each, Value) for each in flat):
            raise ArgumentTypeError(
                "a pullback that was made outside jit, grad and vmap cannot be traced. Call vjp "
                "inside the traced function."
            )
        with tracing.recording_into(None):
            return Transformed("vjp", function, gradients)(floats, args, residuals, tuple(flat))

    return result, pullback, aux


def vjp(function: Function, /, *args: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`function(*args)`, and a pullback from its cotangent to a gradient for each argument.

    With `has_aux`, `function` returns a pair, whose second item comes third and has no gradient.
    Outside `jit`, the pullback reads the arguments again. NumPy ones are copied for it; any other
    must not be overwritten in between.
    """
    run = _run_vjp if this_thread.trace is None else _record_vjp
    return run(function, args, has_aux)[: 2 + bool(has_aux)]


def _partly(
    function: Function, args: Sequence[Any], kwargs: Any, chosen: Sequence[int]
) -> Function:
    """`function`, of the chosen arguments alone."""

    def of_chosen(*values: Any) -> Any:
        replaced = dict(zip(chosen, values, strict=True))
        return function(*(replaced.get(at, arg) for at, arg in enumerate(args)), **kwargs)

    of_chosen.__name__ = name_of(function)
    return of_chosen


def _value_and_grad(function: Function, argnums: int | Sequence[int], has_aux: bool) -> Function:
    numbers = as_integers(argnums, "argnums")

    def record(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= at < len(args) for at in numbers):
            raise ArgumentValueError(
                f"argnums is {argnums}, but there are {len(args)} positional arguments."
            )
        chosen = checked_axes(numbers, len(args))
        loss, pullback, aux = _record_vjp(
            _partly(function, args, kwargs, chosen), [args[at] for at in chosen], has_aux
        )
        if not (isinstance(loss, Value) and loss.shape == () and loss.dtype.is_floating):
            raise ArgumentTypeError(
                f"grad needs {name_of(function)} to return one floating number, got {loss!r}. "
                "Reduce it with ops.reduce_sum, or use has_aux=True or vjp."
            )
        gradients = pullback(filled(loss.shape, loss.dtype, 1))
        gradient = gradients if isinstance(argnums, Sequence) else gradients[0]
        return (loss, aux) if has_aux else loss, gradient

    return record


def value_and_grad(
    function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """A function that gives `function`'s result, and its gradient as `grad` does."""
    record = _value_and_grad(function, argnums, has_aux)
    recipe = value_and_grad, (function, argnums, has_aux)
    return Transformed("value_and_grad", function, record, recipe)


def grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """The gradient of a function that returns one number, in the structure of argument `argnums`.

    With a sequence of `argnums`, it is a tuple of gradients. With `has_aux`, `function` returns a
    pair, whose second item comes back beside the gradient.
    """
    both = _value_and_grad(function, argnums, has_aux)

    def record(*args: Any, **kwargs: Any) -> Any:
        result, gradient = both(*args, **kwargs)
        return (gradient, result[1]) if has_aux else gradient

    return Transformed("grad", function, record, (grad, (function, argnums, has_aux)))


@portable
class GradOperation:
    """MindSpore's gradient: `GradOperation()(function)` gives that for the first input.

    With `get_all` it gives a tuple over all inputs. With `sens_param` the last argument is the
    output's cotangent, which is otherwise all ones.
    """

    def __init__(self, get_all: bool = False, sens_param: bool = False) -> None:
        self.get_all, self.sens_param = get_all, sens_param

    def __call__(self, function: Function) -> Function:
        def record(*args: Any, **kwargs: Any) -> Any:
            inputs = args[:-1] if self.sens_param else args
            if not inputs:
                raise ArgumentTypeError(
                    f"GradOperation needs an input{' and a cotangent' * self.sens_param}."
                )
            chosen = range(len(inputs) if self.get_all else 1)
            result, pullback, _ = _record_vjp(
                _partly(function, inputs, kwargs, chosen), inputs[: len(chosen)]
            )
            template, outputs = Template.split(result)
            ones = template.fill([filled(y.shape, y.dtype, 1) for y in outputs])
            gradients = pullback(args[-1] if self.sens_param else ones)
            return gradients if self.get_all else gradients[0]

        return Transformed("GradOperation", function, record, (self, (function,)))
