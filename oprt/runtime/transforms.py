"""`grad`, `vmap` and their relatives, as functions of functions."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

from oprt.dtypes import DType
from oprt.errors import ArgumentTypeError, ArgumentValueError, OprtError
from oprt.graph import tracing
from oprt.graph.ir import Graph, Value
from oprt.graph.tracing import Values, as_value
from oprt.layout import as_integers, checked_axes
from oprt.pickling import reduced
from oprt.runtime import trees
from oprt.runtime.jit import name_of
from oprt.runtime.trees import Template
from oprt.runtime.untraced import run_untraced
from oprt.settings import this_thread
from oprt.transforms.autodiff import as_cotangents, backward, filled_like, or_zeros
from oprt.transforms.batching import all_batched, batch

Function = Callable[..., Any]


class _Transformed:
    """`record` works under a trace. Outside one, a call makes its own.

    It pickles as its `recipe`: the function that made it, and that function's arguments.
    """

    def __init__(self, kind: str, function: Function, record: Function, recipe: Any = None) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"{kind} takes a function, got {function!r}.")
        self.__name__ = self.__qualname__ = f"{kind}({name_of(function)})"
        self.__doc__ = function.__doc__
        self.__wrapped__, self._record, self._recipe = function, record, recipe

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if this_thread.trace is None:
            return run_untraced(self._record, self.__name__, args, kwargs)
        return self._record(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return reduced(self, self.__wrapped__, self._recipe)


def _subgraph(function: Callable[[Values], Any], inputs: Sequence[Value]) -> tuple[Graph, Template]:
    """The graph of a function of these inputs, and the structure of its result."""
    templates = []

    def record(*values: Value) -> Values:
        template, leaves = Template.split(function(values), is_result=True)
        templates.append(template)
        return tuple(map(as_value, leaves))

    return tracing.trace(record, tuple(Value(v.shape, v.dtype) for v in inputs)), templates[0]


class _Linearised:
    """A function's graph at some arguments, which any trace can replay and differentiate."""

    def __init__(self, function: Function, args: Sequence[Any]) -> None:
        self._arguments, leaves = Template.split(tuple(args))
        inputs = list(map(as_value, leaves))
        if not any(value.dtype.is_floating for value in inputs):
            got = ", ".join(value.dtype for value in inputs) or "none"
            raise ArgumentTypeError(f"a gradient needs a floating array or float, got {got}.")

        def traced_as(dtype: DType) -> tuple[Graph, Template]:
            values = [value.astype(dtype) if value.weak else value for value in inputs]
            return _subgraph(lambda own: function(*self._arguments.fill(own)), values)

        # A float becomes an array here, which must not widen the float32 arrays that it meets.
        self._graph, self.results = traced_as(DType.float64)
        met = {
            v.dtype
            for v in (*inputs, *self._graph.free_values())
            if v.dtype.is_floating and not v.weak
        }
        if any(value.weak for value in inputs) and met and DType.float64 not in met:
            self._graph, self.results = traced_as(DType.float32)

    def record(self, args: Sequence[Any]) -> tuple[Any, Function]:
        graph = self._graph
        given = zip(self._arguments.matching(tuple(args)), graph.inputs, strict=True)
        inputs = [as_value(leaf).astype(stand_in.dtype) for leaf, stand_in in given]
        forward = tracing.replay(graph, inputs)
        outputs = forward.of(graph.outputs)

        def pullback(cotangents: Any) -> Any:
            pairs = zip(self.results.matching(cotangents), outputs, strict=True)
            seeds = [
                as_cotangents([as_value(dy)], (y,))[0] if y.dtype.is_floating else None
                for dy, y in pairs
            ]
            gradients = backward(graph, forward, seeds, graph.inputs)
            return self._arguments.with_numbers_zeroed().fill(
                list(map(or_zeros, gradients, inputs))
            )

        return self.results.fill(outputs), pullback


def _record_vjp(function: Function, args: Sequence[Any]) -> tuple[Any, Function]:
    return _Linearised(function, args).record(args)


def vjp(function: Function, /, *args: Any) -> tuple[Any, Function]:
    """`function(*args)`, and a pullback from its cotangent to a gradient for each argument.

    Outside `jit`, the pullback works out again what it needs from the arguments. NumPy ones are
    copied for it; any other must not be overwritten in between.
    """
    if this_thread.trace is not None:
        return _record_vjp(function, args)
    template, arrays = Template.split(args, lambda leaf: isinstance(leaf, np.ndarray))
    args, made = template.fill([array.copy("K") for array in arrays]), []

    def forward(*args: Any) -> Any:
        made.append((_Linearised(function, args), tracing.current_trace().closure))
        return made[0][0].record(args)[0]

    result = _Transformed("vjp", function, forward)(*args)
    ((linearised, closure),) = made

    def gradients(floats: Any, args: Any, flat: Any) -> Any:
        # The graph knows its floats by their place among the parameters, so they come first.
        tracing.current_trace().closure.arrays.update(closure.arrays)
        return linearised.record(args)[1](linearised.results.fill(flat))

    def pullback(cotangents: Any) -> Any:
        flat = tuple(linearised.results.matching(cotangents))
        with tracing.recording_into(None):
            return _Transformed("vjp", function, gradients)(
                tuple(closure.parameters or ()), args, flat
            )

    return result, pullback


def _partly(
    function: Function, args: Sequence[Any], kwargs: Any, chosen: Sequence[int]
) -> Function:
    """`function`, of the chosen arguments alone."""

    def of_chosen(*values: Any) -> Any:
        replaced = dict(zip(chosen, values, strict=True))
        return function(*(replaced.get(at, arg) for at, arg in enumerate(args)), **kwargs)

    return of_chosen


def _value_and_grad(function: Function, argnums: int | Sequence[int]) -> Function:
    numbers = as_integers(argnums, "argnums")

    def record(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= at < len(args) for at in numbers):
            raise ArgumentValueError(
                f"argnums is {argnums}, but there are {len(args)} positional arguments."
            )
        chosen = checked_axes(numbers, len(args))
        loss, pullback = _record_vjp(
            _partly(function, args, kwargs, chosen), [args[at] for at in chosen]
        )
        if not (isinstance(loss, Value) and loss.shape == () and loss.dtype.is_floating):
            raise ArgumentTypeError(
                f"grad needs {name_of(function)} to return one floating number, got {loss!r}. "
                "Reduce it with ops.reduce_sum, or use vjp."
            )
        gradients = pullback(filled_like(loss, 1))
        return loss, gradients if isinstance(argnums, Sequence) else gradients[0]

    return record


def value_and_grad(function: Function, argnums: int | Sequence[int] = 0) -> Function:
    """A function that gives `function`'s result, and its gradient as `grad` does."""
    return _Transformed(
        "value_and_grad",
        function,
        _value_and_grad(function, argnums),
        (value_and_grad, (function, argnums)),
    )


def grad(function: Function, argnums: int | Sequence[int] = 0) -> Function:
    """The gradient of a function that returns one number, in the structure of argument `argnums`.

    With a sequence of `argnums`, it is a tuple of gradients.
    """
    both = _value_and_grad(function, argnums)
    return _Transformed(
        "grad",
        function,
        lambda *args, **kwargs: both(*args, **kwargs)[1],
        (grad, (function, argnums)),
    )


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
            result, pullback = _record_vjp(
                _partly(function, inputs, kwargs, chosen), inputs[: len(chosen)]
            )
            template, outputs = Template.split(result)
            ones = template.fill([filled_like(y, 1) for y in outputs])
            gradients = pullback(args[-1] if self.sens_param else ones)
            return gradients if self.get_all else gradients[0]

        return _Transformed("GradOperation", function, record, (self, (function,)))


def _axis_of_each_leaf(axes: Any, tree: Any, name: str) -> list[int | None]:
    """`axes` is one axis for all, or has one for each branch of the tree."""
    if isinstance(axes, list | tuple):
        is_sequence = type(tree) in (list, tuple)
        axes, tree = tuple(axes), tuple(tree) if is_sequence else (tree,)
    # Dicts may list their keys in different orders, so each leaf is found by a marker.
    template, leaves = Template.split(tree)
    markers = [Value((), DType.bool_) for _ in leaves]
    prefix, structure = optree.tree_flatten(axes, none_is_leaf=True, namespace=trees.NAMESPACE)
    if not all(axis is None or isinstance(axis, int) for axis in prefix):
        raise ArgumentTypeError(f"vmap: {name} holds integers and None, got {axes!r}.")
    try:
        branches = structure.flatten_up_to(template.fill(markers))
    except ValueError:
        count = f"{len(tree)} items" if isinstance(tree, tuple) else "the structure"
        raise ArgumentValueError(
            f"vmap: {name}={axes!r} does not match {count} that it is for."
        ) from None
    pairs = zip(prefix, branches, strict=True)
    axis_of = {marker: axis for axis, branch in pairs for marker in Template.split(branch)[1]}
    return [axis_of[marker] for marker in markers]


def _moved(x: Value, source: int, target: int, name: str) -> Value:
    try:
        (source,), (target,) = checked_axes(source, x.ndim), checked_axes(target, x.ndim)
    except OprtError as error:
        error.within(f"vmap: {name}")
        raise
    order = [axis for axis in range(x.ndim) if axis != source]
    moved: Value = x.transpose([*order[:target], source, *order[target:]])
    return moved


def vmap(function: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """`function`, mapped over an axis of its positional arguments. It batches, and never loops.

    `in_axes` and `out_axes` are an axis, None for no mapping, or a tuple or list with one for each
    argument or result.
    """

    def record(*args: Any, **kwargs: Any) -> Any:
        template, leaves = Template.split(args)
        axes = _axis_of_each_leaf(in_axes, args, "in_axes")
        mapped = {
            at: _moved(as_value(leaves[at]), axis, 0, "in_axes")
            for at, axis in enumerate(axes)
            if axis is not None
        }
        if len(sizes := sorted({len(x) for x in mapped.values()})) != 1:
            raise ArgumentValueError(
                f"vmap: the mapped axes must have one size, got {sizes or 'none'}."
            )

        def on_one(examples: Values) -> Any:
            own = dict(zip(mapped, examples, strict=True))
            return function(
                *template.fill([own.get(at, x) for at, x in enumerate(leaves)]), **kwargs
            )

        graph, results = _subgraph(on_one, [Value(x.shape[1:], x.dtype) for x in mapped.values()])
        outputs, batched = batch(graph, tuple(mapped.values()), [True] * len(mapped))
        targets = _axis_of_each_leaf(out_axes, results.fill(outputs), "out_axes")
        if any(flag and axis is None for flag, axis in zip(batched, targets, strict=True)):
            raise ArgumentValueError(
                "vmap: out_axes is None for a result that depends on the mapped axis."
            )
        whole = all_batched(outputs, batched, sizes[0])
        choices = zip(outputs, whole, targets, strict=True)
        return results.fill(
            [
                one if axis is None else _moved(each, 0, axis, "out_axes")
                for one, each, axis in choices
            ]
        )

    return _Transformed("vmap", function, record, (vmap, (function, in_axes, out_axes)))
