"""Attention without the work that leads up to it: a needless mask, and copies of shared heads."""

import math
from typing import Any

from oprt.graph.ir import Binding, Node, Origin, Value
from oprt.graph.op import Composite
from oprt.graph.primitives import Broadcast, Reshaping, expanded
from oprt.graph.tracing import current_trace, repeat
from oprt.layout import padded, resized
from oprt.ops.attention import attention
from oprt.ops.define import internal
from oprt.ops.patterns.masks import Mask, simplified
from oprt.transforms.recognition import Facts

# No plugin claims this twin. One that is older than an argument would ignore it.
inferred = internal(Composite, "InferredAttention")(attention.function)
inferred.is_matmul = True


def attend(is_inferred: bool, *inputs: Any, **how: Any) -> Any:
    """`is_inferred` says that it has a window or a score which the user did not pass."""
    with current_trace().within(Origin(attention.name)):
        return (inferred if is_inferred else attention)(*inputs, **how)


def grouped(facts: Facts, k: Value, v: Value) -> tuple[Value, Value]:
    """With one of each run of heads that are copies."""
    if k.ndim > 2 and k.size and v.size:
        keys, values = (_unrepeated(facts, x, x.ndim - 3) for x in (k, v))
        if keys.shape[-3] == values.shape[-3] < k.shape[-3]:
            return keys, values
    return k, v


def _unrepeated(facts: Facts, x: Value, axis: int) -> Value:
    """The y for which x is `repeat(y, count, axis)`. That may be x itself."""
    node = facts.producer(x)
    if node and node.builtin in ("Transpose", "Cast", "Identity"):
        inner = node.attributes["axes"][axis] if node.builtin == "Transpose" else axis
        source = _unrepeated(facts, node.inputs[0], inner)
        return x if source is node.inputs[0] else repeat(node, (source,))[0]
    while node and (isinstance(node.op, Reshaping) or node.builtin == "Identity"):
        node = facts.producer(node.inputs[0])
    if node and isinstance(node.op, Broadcast):
        (source,), shape = node.inputs, node.outputs[0].shape
        own, step = padded(source.shape, len(shape)), math.prod(x.shape[axis + 1 :])
        for at, count in enumerate(shape):
            if own[at] < count and math.prod(shape[at + 1 :]) == step and not x.shape[axis] % count:
                once = expanded(source, resized(shape, at, 1))
                result: Value = once.reshape(resized(x.shape, axis, x.shape[axis] // count))
                return result
    return x


def leaner(node: Node, facts: Facts) -> Any:
    if "key" in node.names and not facts.may_redraw:  # Another backend might then draw the mask.
        return None
    binding = Binding(node.inputs, node.names, node.attributes)
    (q, *keys_and_values, array, lengths, starts, key), how = node.op.schema.arguments(binding)
    mask = given = Mask(array, how["causal"] or bool(how["window"]), how["window"])
    if lengths is None:  # Otherwise a causal mask would not start at the corner.
        mask = simplified(facts, given, keys_and_values[0].shape[-2])
    k, v = grouped(facts, *keys_and_values)
    if (mask, [k, v]) == (given, keys_and_values):
        return None
    how |= {"causal": mask.causal, "window": mask.window}
    is_inferred = node.op is inferred or mask.window != given.window
    return attend(is_inferred, q, k, v, mask.array, lengths, starts, key, **how)
