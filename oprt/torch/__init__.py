"""PyTorch modules, and the bridge by which any op or jitted function takes part in torch.

`bound_program` holds what torch needs to know of a call. `autograd` hands that to eager torch as
an autograd function, and `custom_op` to torch.compile, which `dynamo` leads there.
"""

# The classes are defined here, since `torch.save` records the module that defines them.

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from oprt import ops
from oprt.api.arrays import asarray
from oprt.api.jit import jit
from oprt.api.torch_hooks import is_being_compiled
from oprt.arrays.torch_internals import may_have_forward_hooks
from oprt.caching import enrolled
from oprt.errors import ArgumentTypeError, ArgumentValueError, prefix_errors
from oprt.graph.op import Op
from oprt.graph.registry import get_op
from oprt.ops.activations import ACTIVATIONS
from oprt.torch.bound_program import needs_torch


class Activation(torch.nn.Module):  # type: ignore[misc]
    """Any op, or its name, as a module. Each of the op's attributes is one of the module's.

    `learnable` makes the float attributes parameters: all of them, or those that it names.
    `inplace` writes the result over the first input, as in torch's own modules, unless the op has
    an attribute of that name.
    """

    _version = 2  # Of the state dict. The first lacks the attributes in `_converted`.
    # Older pickles lack these two.
    inplace: bool = False
    _converted: tuple[str, ...] = ()  # Learnable attributes that came as another library's arrays.

    def __init__(
        self,
        op: Op | str,
        /,
        *values: Any,
        learnable: bool | Collection[str] = False,
        inplace: bool | None = None,
        **attributes: Any,
    ) -> None:
        super().__init__()
        self.op = op if isinstance(op, Op) else get_op(op)
        if inplace is not None and "inplace" in self.op.schema.attributes:
            attributes["inplace"] = inplace
        with prefix_errors(self.op.name):
            settings = self.op.schema.settings(values, attributes)
        floats = [
            name
            for name, attribute in self.op.schema.attributes.items()
            if attribute.kind is float and settings[name] is not None
        ]
        learned = floats * learnable if isinstance(learnable, bool) else learnable
        learned = [learned] if isinstance(learned, str) else learned
        if (learnable and not floats) or not set(learned) <= set(floats):
            raise ArgumentTypeError(
                f"{self.op.name}: learnable={learnable!r}, but its float attributes are {floats}."
            )
        if taken := [name for name in settings if name != "inplace" and hasattr(self, name)]:
            raise ArgumentTypeError(f"{self.op.name}: a module has its own use for {taken[0]!r}.")
        self.inplace, self._names = bool(inplace), tuple(settings)
        self._starts = {name: _start_of(settings[name]) for name in learned}
        self._converted = tuple(
            name for name in learned if not isinstance(settings[name], float | torch.Tensor)
        )
        for name, value in settings.items():
            if name in learned and not isinstance(value, torch.nn.Parameter):
                value = _parameter(self._starts[name], given=value)
            if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def reset_parameters(self) -> None:
        for name, start in self._starts.items():
            if isinstance(start, float):
                torch.nn.init.constant_(getattr(self, name), start)
            elif start.is_meta and not getattr(self, name).is_meta:
                raise ArgumentValueError(
                    f"{self.op.name}: {name} was given on the meta device, so it has no values to "
                    'go back to. Make that tensor with device="cpu".'
                )
            else:
                getattr(self, name).detach().copy_(start)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        if metadata.get("version", 1) < 2:
            for name in self._converted:
                start = self._starts[name].to(getattr(self, name), copy=True)
                state.setdefault(prefix + name, start)
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def forward(self, *inputs: Any) -> Any:
        if self.inplace and "inplace" not in self._names:
            return self._overwrite(*inputs)
        return self.op(*inputs, **self.settings())

    def _overwrite(self, x: Any, *others: Any) -> Any:
        # The backward pass reads the input, so it needs a copy.
        y = self.op(x.clone() if torch.is_grad_enabled() else x, *others, **self.settings())
        if not isinstance(y, torch.Tensor) or y.shape != x.shape or y.dtype != x.dtype:
            raise ArgumentValueError(
                f"{self.op.name}: inplace=True needs one result with the input's shape "
                f"{tuple(x.shape)} and dtype {x.dtype}. Use inplace=False."
            )
        return x.copy_(y)

    def extra_repr(self) -> str:
        shown = [
            f"{name}={'learnable' if isinstance(value, torch.nn.Parameter) else repr(value)}"
            for name, value in self.settings().items()
        ]
        shown += ["inplace=True"] * bool(self.inplace and "inplace" not in self._names)
        return ", ".join([self.op.name] * (type(self) is Activation) + shown)


def _start_of(value: Any) -> Any:
    """A learnable attribute's first value: a float, or a floating tensor of its own on the host."""
    if isinstance(value, float):
        return value
    if not isinstance(value, torch.Tensor):
        value = torch.from_dlpack(asarray(value, device="cpu").__dlpack__(copy=True))
    dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
    return value.detach().to("meta" if value.is_meta else "cpu", dtype, copy=True)


def _parameter(start: Any, given: Any) -> Any:
    device = given.device if isinstance(given, torch.Tensor) else torch.get_default_device()
    return torch.nn.Parameter(torch.as_tensor(start, device=device).clone())


class FusedLinear(torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear` and then an activation, in one kernel where that is quicker.

    `activation` is an op, its name, an `Activation`, or "relu" or "gelu" (the tanh form). Any
    other module runs after the matmul, unfused.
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


def explain(model: Any, /, *args: Any, **kwargs: Any) -> object:
    """Print what `torch.compile(model, backend="oprt")` launches, and what it leaves to torch.

    It runs the model once, and puts its buffers and torch's generators back. The result's `str`
    is the same text.
    """
    from oprt.torch.backend import report_on

    print(report := report_on(model, args, kwargs))
    return report


def _is_only_its_op(module: Activation) -> bool:
    return type(module).forward is Activation.forward and not may_have_forward_hooks(module)


def _as_module(activation: Any) -> Any:
    if activation in (None, "none"):
        return None
    if activation in ("relu", "gelu"):
        return Relu() if activation == "relu" else Gelu(approximate="tanh")  # noqa: F405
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
        if values and isinstance(values[-1], bool):  # As in torch's ELU(1.0, True) and SELU(True).
            super().__init__(self._op, *values[:-1], inplace=values[-1], **attributes)
        else:
            super().__init__(self._op, *values, **attributes)

    def _overwrite(self, x: Any, *others: Any) -> Any:
        """These ops are pointwise, so one kernel does it, unless torch has to follow the call."""
        settings = self.settings()
        tensors = [each for each in (x, *settings.values()) if isinstance(each, torch.Tensor)]
        # An integer's result is of another dtype.
        if is_being_compiled() or needs_torch(tensors) or not x.is_floating_point():
            return super()._overwrite(x, *others)
        return self.op(x, *others, out=x, **settings)


class PSmish(_BuiltIn, op=ops.psmish):
    def __init__(
        self,
        alpha: float = 1.0,
        beta: float = 1.0,
        learnable: bool | Collection[str] = False,
        *,
        precision: str = "default",
        inplace: bool = False,
    ) -> None:
        super().__init__(alpha, beta, precision, learnable=learnable, inplace=inplace)


class LeakyRelu(_BuiltIn, op=ops.leaky_relu):
    def __init__(self, *values: Any, **attributes: Any) -> None:
        if "negative_slope" in attributes:  # torch's name for alpha.
            values = attributes.pop("negative_slope"), *values
        super().__init__(*values, **attributes)


class Softplus(_BuiltIn, op=ops.softplus):
    def __init__(self, *values: Any, **attributes: Any) -> None:
        torchs = {"beta": 1, "threshold": 20}
        given = dict(zip(torchs, values, strict=False))
        for name, default in torchs.items():
            if (value := attributes.pop(name, given.get(name, default))) != default:
                raise ArgumentValueError(
                    f"Softplus: {name} can only be {default}, got {value!r}. Use "
                    "torch.nn.Softplus, or define an op as ops.softplus(beta * x) / beta."
                )
        super().__init__(*values[len(torchs) :], **attributes)


if TYPE_CHECKING:
    from oprt.torch.activations import *  # noqa: F403  A stub, written by tools/generate_reference.py.
else:
    for _op in ACTIVATIONS:
        if _op.name not in globals():
            globals()[_op.name] = type(_op.name, (_BuiltIn,), {}, op=_op)
    __all__ = ["Activation", "FusedLinear", "explain", *(op.name for op in ACTIVATIONS)]
