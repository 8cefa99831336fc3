"""Recomputing a function for its gradient, in place of keeping its intermediates."""

from functools import partial
from typing import Any

from oprt.api import trees
from oprt.api.torch_hooks import under_torchs_checkpoint
from oprt.api.transformed import Function, Transformed, subgraph
from oprt.graph.ir import Scalar
from oprt.graph.tracing import Values, as_value
from oprt.settings import this_thread
from oprt.transforms.residuals import record_checkpointed


class _Checkpointed(Transformed):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if this_thread.trace is None:  # Then only torch can want a gradient.
            return under_torchs_checkpoint(self.__wrapped__, args, kwargs)
        return self._record(*args, **kwargs)


def checkpoint(function: Function) -> Function:
    """`function`, whose intermediates are worked out again for a gradient instead of being kept."""
    recipe = checkpoint, (function,)
    return _Checkpointed("checkpoint", function, partial(_record, function), recipe)


def _record(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    # An array that is made of floats alone is closed over, and so stays as weak as they are.
    template, leaves = trees.Template.split(
        (args, kwargs), lambda leaf: _is_stored(leaf) and not getattr(leaf, "weak", False)
    )

    def on_own(values: Values) -> Any:
        args, kwargs = template.fill_arguments(values)
        return function(*args, **kwargs)

    inputs = tuple(map(as_value, leaves))
    graph, results = subgraph(on_own, inputs, _is_stored)
    return results.fill_traced(record_checkpointed(graph, inputs) if graph.outputs else ())


def _is_stored(leaf: Any) -> bool:
    """A float stays the number that it is."""
    return trees.is_array(leaf) and not isinstance(leaf, Scalar)
