"""Mapping a function over an axis."""

from __future__ import annotations

from typing import Any

import optree

from oprt.api import trees
from oprt.api.transformed import Function, Transformed, subgraph
from oprt.api.trees import Template
from oprt.dtypes import DType
from oprt.errors import ArgumentTypeError, ArgumentValueError, prefix_errors
from oprt.graph.ir import Value
from oprt.graph.tracing import Values, as_value
from oprt.layout import checked_axes
from oprt.transforms.batching import all_batched, batch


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
    with prefix_errors(f"vmap: {name}"):
        (source,), (target,) = checked_axes(source, x.ndim), checked_axes(target, x.ndim)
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
            own = dict(enumerate(leaves)) | dict(zip(mapped, examples, strict=True))
            return function(*template.fill_arguments(own.values()), **kwargs)

        graph, results = subgraph(on_one, [Value(x.shape[1:], x.dtype) for x in mapped.values()])
        outputs, batched = batch(graph, tuple(mapped.values()), [True] * len(mapped))
        targets = _axis_of_each_leaf(out_axes, results.fill(outputs), "out_axes")
        if any(flag and axis is None for flag, axis in zip(batched, targets, strict=True)):
            raise ArgumentValueError(
                "vmap: out_axes is None for a result that depends on the mapped axis."
            )
        whole = all_batched(outputs, batched, sizes[0])
        choices = zip(outputs, whole, targets, strict=True)
        return results.fill_traced(
            one if axis is None else _moved(each, 0, axis, "out_axes")
            for one, each, axis in choices
        )

    return Transformed("vmap", function, record, (vmap, (function, in_axes, out_axes)))
