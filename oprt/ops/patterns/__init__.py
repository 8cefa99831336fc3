"""What stock code hides, and the rules by which `transforms/recognition.py` finds it."""

from typing import Any

from oprt.graph.ir import Node
from oprt.graph.registry import builtins
from oprt.ops.patterns import closed_forms, frozen_norm, loss, sdpa, written_attention
from oprt.transforms.recognition import Facts


def _matmul(node: Node, facts: Facts) -> Any:
    product = closed_forms.as_pointwise(node, facts)
    return written_attention.as_attention(node, facts) if product is None else product


def _sum(node: Node, facts: Facts) -> Any:
    total = closed_forms.as_iota(node, facts)
    return loss.as_linear_loss(node, facts) if total is None else total


def set_rules() -> None:
    """Once all the ops are declared."""
    for names, rule in {
        "Attention InferredAttention": sdpa.leaner,
        "MatMul": _matmul,
        "Einsum": written_attention.as_attention,
        "Scan CumSum ReduceMax ReduceMin Any All": closed_forms.as_iota,
        "ReduceSum": _sum,
        "ReduceMean": loss.as_linear_loss,
        "BatchNormalization": frozen_norm.folded,
        "Index": closed_forms.as_window,
    }.items():
        for name in names.split():
            builtins[name].recognition_rule = rule
