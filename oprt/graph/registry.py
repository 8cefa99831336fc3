"""Ops by name."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oprt.errors import UnknownNameError, hint

if TYPE_CHECKING:
    from collections.abc import Callable

    from oprt.graph.op import Op

visible: dict[str, Op] = {}
builtins: dict[str, Op] = {}  # Never shadowed, so a user's op cannot change a built-in formula.
on_change: list[Callable[[], None]] = []
load_plugins: Callable[[], object] = object  # Set by oprt.plugins.discovery.
# Built in since 0.1.0. A plugin written for that release keeps its own op of such a name.
NEWER_NAMES = frozenset(
    """
    AdaptiveAveragePooling All Any Arange ArgMin ArgSort AveragePool AveragePooling
    BatchNormalization BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Conv Convolution
    ConvolutionTranspose CumSum Dropout EmptyLike Flatten Flip FloorDivide FullLike
    GroupNormalization LeftShift LinearCrossEntropy LogSumExp MaxPool MaxPooling Mod OnesLike Prod
    Repeat Resize RightShift RoPE Roll Scatter ScatterAdd SoftmaxWithLoss Sort SpatialBN Std Sum
    TakeAlongAxis Tile TopK Tril Triu Var WeightedSum ZerosLike
    """.split()  # noqa: SIM905
)


def register(op: Op, *aliases: str) -> None:
    for name in (op.name, *aliases):
        visible[name] = op
        if op.builtin:
            builtins[name] = op
    announce_change()


def announce_change() -> None:
    """Tell every cache that plans made so far may be stale."""
    for listener in on_change:
        listener()


def get_op(name: str) -> Op:
    """The op with this name. It has a `.schema`, a `.formula` and a `.doc`, and can be called."""
    if isinstance(name, str) and (name in NEWER_NAMES or name not in visible):
        load_plugins()
    if not (isinstance(name, str) and name in visible):
        way_out = hint(name, visible, otherwise="oprt.list_ops() names them all.")
        way_out = "Pass its name, not the op." if callable(name) else way_out
        raise UnknownNameError(f"Unknown op {name!r}. {way_out}")
    return visible[name]


def _builtin(name: str) -> Op:
    """Pickles name it, for an op that `oprt.ops` lacks, such as Caffe2's Conv."""
    return builtins[name]


_builtin.__module__ = "oprt"


def list_ops() -> list[str]:
    """The names of all ops, sorted."""
    load_plugins()
    return sorted(visible)
