"""Kernel functions that were written before their op gained parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from oprt.errors import Unsupported
from oprt.graph.op import Op

# Since 0.1.0, with their defaults. Gained inputs follow the others.
_GAINED: dict[str, dict[str, Any]] = {
    "Attention": dict.fromkeys(["lengths", "starts", "key", "window", "score"]) | {"dropout": 0.0},
    "SoftmaxCrossEntropy": {"ignore_index": None, "label_smoothing": 0.0},
}


def lacked_by(function: Callable[..., Any], op: Op, keywords: Sequence[str]) -> Mapping[str, Any]:
    """What the op has gained, if the function does without it. It also takes these `keywords`."""
    if not (op.builtin and (gained := _GAINED.get(op.name))):
        return {}
    signature = inspect.signature(function)

    def fits(without: Collection[str]) -> bool:
        arrays = [name for name in op.schema.input_names if name not in without]
        named = [name for name in (*op.schema.attributes, *keywords) if name not in without]
        try:
            signature.bind(*arrays, "out", **dict.fromkeys(named))
        except TypeError:
            return False
        return True

    # One that only has room for them, in **attributes, would ignore them.
    names_one = gained.keys() & op.schema.attributes.keys() & signature.parameters.keys()
    return gained if fits(gained) and not (names_one and fits(())) else {}


def require_unused(lacked: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
    for name in filter(arguments.__contains__, lacked):
        value, default = arguments[name], lacked[name]
        if not (value is default or (isinstance(value, float) and value == default)):
            raise Unsupported(f"its kernel takes no {name}")
