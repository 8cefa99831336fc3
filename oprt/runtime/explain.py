"""Showing what a call would launch."""

from typing import Any

from oprt.graph.op import Op
from oprt.graph.registry import get_op
from oprt.planner.explanation import Explanation
from oprt.runtime.eager import explain_op


def explain(op: str | Op, /, *args: Any, **kwargs: Any) -> Explanation:
    """Plan a call without running it. Print the result, or read its `.steps`."""
    return explain_op(op if isinstance(op, Op) else get_op(op), *args, **kwargs)
