"""PyTorch modules. Ops and jitted functions take part in autograd without these."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, ClassVar

import torch

from oprt import ops
from oprt.caching import enrolled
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
        self._names, self._starts = tuple(settings), {name: settings[name] for name in learned}
        for name, value in settings.items():
            if name in learned:
                value = torch.nn.Parameter(torch.tensor(value))
            if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def reset_parameters(self) -> None:
        for name, start in self._starts.items():
            torch.nn.init.constant_(getattr(self, name), start)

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

    `activation` is an op, its name, an `Activation`, or "relu" or "gelu" (the tanh form). Any
    other module runs after the product, unfused.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: torch.nn.Module | Op | str | None = None,
    ) -> None:
        if not isinstance(bias, bool | int):
            raise ArgumentTypeError(f"bias must be a bool. Did you mean activation={bias!r}?")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = _as_module(activation)
        if self.activation is not None:
            self.activation.to(device=device, dtype=dtype)

    def forward(self, x: Any) -> Any:
        activation = self.activation
        if isinstance(activation, Activation) and _is_only_its_op(activation):
            token, settings = activation.op._token, activation.settings()
            return _fused_linear(x, self.weight, self.bias, token, settings)
        y = ops.linear(x, self.weight, self.bias)
        return y if activation is None else activation(y)


def _is_only_its_op(module: Activation) -> bool:
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    return type(module).forward is Activation.forward and not has_hooks


def _as_module(activation: Any) -> Any:
    if activation in (None, "none"):
        return None
    if activation in ("relu", "gelu"):
        return Relu() if activation == "relu" else Gelu(approximate="tanh")
    if not isinstance(activation, torch.nn.Module | Op | str):
        raise ArgumentTypeError(f"activation must be an op or a module, got {activation!r}.")
    return activation if isinstance(activation, torch.nn.Module) else Activation(activation)


@jit
def _fused_linear(x: Any, weight: Any, bias: Any, activation: str, settings: Any) -> Any:
    """The op comes as its token, since torch.compile can pass no other object."""
    return enrolled[activation](ops.linear(x, weight, bias), **settings)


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
