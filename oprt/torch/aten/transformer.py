"""torch.nn's encoder layer, which at inference is one operator."""

from typing import Any

from oprt import ops
from oprt.graph.ir import Value
from oprt.torch.aten.table import converts

KEY_PADDING = 1  # The kind of mask that is (batch, keys).


@converts("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Value, width: int, heads: int, *rest: Any) -> Any:
    packed, projection, (uses_gelu, norms_first, epsilon) = rest[:2], rest[2:4], rest[4:7]
    norms, inner, outer, (mask, kind) = rest[7:11], rest[11:13], rest[13:15], rest[15:]
    batch, length, _ = x.shape
    if mask is not None:  # In any dtype, it is nonzero where it hides.
        mask = (mask.reshape(batch, 1, 1, length) if kind == KEY_PADDING else mask) == 0

    def attend(x: Value) -> Any:
        parts = ops.linear(x, *packed).reshape(batch, length, 3, heads, width // heads)
        y = ops.attention(*parts.transpose(2, 0, 3, 1, 4), mask)
        return ops.linear(y.swapaxes(1, 2).reshape(x.shape), *projection)

    def feed_forward(x: Value) -> Any:
        return ops.linear((ops.gelu if uses_gelu else ops.relu)(ops.linear(x, *inner)), *outer)

    for layer, norm in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norms_first:
            x = x + layer(ops.layer_norm(x, *norm, epsilon=epsilon))
        else:
            x = ops.layer_norm(x + layer(x), *norm, epsilon=epsilon)
    return x
