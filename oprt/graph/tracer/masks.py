"""`x[mask] = f(x[mask])`, which is `np.where(mask, f(x), x)` if f works element by element."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from oprt.graph.ir import Value
from oprt.graph.tracer.tracers import MaskedError, MaskedTracer, Tracer, beside_mask, wrap
from oprt.graph.tracing import current_trace


def elementwise(
    op: Callable[..., Any], inputs: Sequence[Any], keywords: Mapping[str, Any], error: MaskedError
) -> Any:
    """A call of an op that has raised `error`, perhaps since some inputs are `x[mask]`."""
    masked = [each for each in inputs if isinstance(each, MaskedTracer)]
    if not masked:
        raise error
    mask, given = masked[0].mask, set[Value]()

    def whole(operand: Any) -> Any:
        array = beside_mask(operand, mask)
        if isinstance(array, Tracer):
            array = array if isinstance(operand, MaskedTracer) else wrap(mask.guarded(array.value))
            given.add(array.value)
        return array

    floats = {
        name: whole(x) for name, x in keywords.items() if hasattr(x, "shape") and name != "dtype"
    }
    result = op(*map(whole, inputs), **{**keywords, **floats})
    if isinstance(result, Tracer):
        node = current_trace().producers.get(result.value)
        # A user's formula may have read the shape.
        if result.value in given or (node and node.pointwise and node.is_all_builtin):
            return MaskedTracer(result.value, mask)
    raise error
