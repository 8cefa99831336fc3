"""Scaled dot-product attention."""

from typing import Any

from oprt import ops
from oprt.errors import Unsupported
from oprt.graph.ir import Value
from oprt.torch.aten.table import Call, converts


@converts("scaled_dot_product_attention")
def _attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
    call: Call,
) -> Any:
    if k.shape[:-2] != v.shape[:-2]:
        if enable_gqa and k.shape[-3] != v.shape[-3]:
            raise Unsupported("its keys and values have different numbers of heads")
        k, v = ops.expand(k, (*v.shape[:-2], 1, 1)), ops.expand(v, (*k.shape[:-2], 1, 1))
    q = ops.expand(q, (*call.shape[:-2], 1, 1))
    key = call.new_key() if dropout_p else None
    return ops.attention(q, k, v, mask, key=key, scale=scale, causal=is_causal, dropout=dropout_p)
