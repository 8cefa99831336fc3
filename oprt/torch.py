"""PyTorch modules. Ops and jitted functions take part in autograd without these."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import torch

from oprt import ops
from oprt.errors import ArgumentTypeError, OprtError
from oprt.graph.op import Op
from oprt.graph.registry import get_op
from oprt.runtime.jit import jit

__all__ = [
    "Activation",
    "Celu",
    "Clip",
    "Elu",
    "FastGelu",
    "FusedLinear",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Mish",
    "PSmish",
    "Relu",
    "Selu",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Swish",
    "Tanh",
]


class Activation(torch.nn.Module):  # type: ignore[misc]
    """Any op, or its name, as a module. Each of the op's attributes is one of the module's.

    `learnable` makes the float attributes parameters: all of them, or those that it names.
    """

    def __init__(
        self,
        op: Op | str,
        /,
        *values: Any,
        learnable: bool | Collection[str] = False,
        **attributes: Any,
    ) -> None:
        super().__init__()
        self.op = op if isinstance(op, Op) else get_op(op)
        try:
            settings = self.op.schema.settings(values, attributes)
        except OprtError as error:
            error.within(self.op.name)
            raise
        floats = [name for name, value in settings.items() if isinstance(value, float)]
        learned = floats * learnable if isinstance(learnable, bool) else learnable
        learned = [learned] if isinstance(learned, str) else learned
        if (learnable and not floats) or not set(learned) <= set(floats):
            raise ArgumentTypeError(
                f"{self.op.name}: learnable={learnable!r}, but its float attributes are {floats}."
            )
        if taken := [name for name in settings if hasattr(self, name)]:
            raise ArgumentTypeError(f"{self.op.name}: a module has its own use for {taken[0]!r}.")
        self._names = tuple(settings)
        for name, value in settings.items():
            if name in learned:
                value = torch.nn.Parameter(torch.tensor(value))
            if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def forward(self, *inputs: Any) -> Any:
        return self.op(*inputs, **self.settings())

    def extra_repr(self) -> str:
        shown = [
            f"{name}={'learnable' if isinstance(value, torch.nn.Parameter) else repr(value)}"
            for name, value in self.settings().items()
        ]
        return ", ".join([self.op.name] * (type(self) is Activation) + shown)


class FusedLinear(torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear` and then an activation, in one kernel.

    `activation` is an op, its name, an `Activation`, or "relu" or "gelu" (the tanh form).
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: Activation | Op | str | None = None,
    ) -> None:
        if not isinstance(bias, bool | int):
            raise ArgumentTypeError(f"bias must be a bool. Did you mean activation={bias!r}?")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = _as_module(activation)
        if self.activation:
            self.activation.to(self.weight.device)
        self._layer = _layer_with(self.activation.op if self.activation else None)

    def forward(self, x: Any) -> Any:
        settings = {} if self.activation is None else self.activation.settings()
        return self._layer(x, self.weight, self.bias, settings)


def _as_module(activation: Any) -> Activation | None:
    if activation in (None, "none"):
        return None
    if activation in ("relu", "gelu"):
        return Relu() if activation == "relu" else Gelu(approximate="tanh")
    if not isinstance(activation, Activation | Op | str):
        raise ArgumentTypeError(f"activation must be an oprt op or module, got {activation!r}.")
    return activation if isinstance(activation, Activation) else Activation(activation)


@functools.lru_cache(maxsize=256)
def _layer_with(activation: Op | None) -> Callable[..., Any]:
    """Shared, so that a model's layers are traced and planned once."""
    return jit(functools.partial(_linear_and, activation))


def _linear_and(activation: Op | None, x: Any, weight: Any, bias: Any, settings: Any) -> Any:
    y = ops.linear(x, weight, bias)
    return activation(y, **settings) if activation else y


class _BuiltIn(Activation):
    _op: ClassVar[Op]

    def __init_subclass__(cls, op: Op | None = None) -> None:
        super().__init_subclass__()
        if op:
            cls._op, cls.__doc__ = op, op.doc

    def __init__(self, *values: Any, **attributes: Any) -> None:
        super().__init__(self._op, *values, **attributes)


class PSmish(_BuiltIn, op=ops.psmish):
    def __init__(
        self,
        alpha: float = 1.0,
        beta: float = 1.0,
        learnable: bool | Collection[str] = False,
        *,
        precision: str = "default",
    ) -> None:
        super().__init__(alpha, beta, learnable=learnable, precision=precision)


# fmt: off
class Celu(_BuiltIn, op=ops.celu): ...
class Clip(_BuiltIn, op=ops.clip): ...
class Elu(_BuiltIn, op=ops.elu): ...
class FastGelu(_BuiltIn, op=ops.fast_gelu): ...
class Gelu(_BuiltIn, op=ops.gelu): ...
class HardSigmoid(_BuiltIn, op=ops.hard_sigmoid): ...
class HardSwish(_BuiltIn, op=ops.hard_swish): ...
class LeakyRelu(_BuiltIn, op=ops.leaky_relu): ...
class Mish(_BuiltIn, op=ops.mish): ...
class Relu(_BuiltIn, op=ops.relu): ...
class Selu(_BuiltIn, op=ops.selu): ...
class Sigmoid(_BuiltIn, op=ops.sigmoid): ...
class Softplus(_BuiltIn, op=ops.softplus): ...
class Softsign(_BuiltIn, op=ops.softsign): ...
class Swish(_BuiltIn, op=ops.swish): ...
class Tanh(_BuiltIn, op=ops.tanh): ...
# fmt: on
