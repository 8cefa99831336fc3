"""Optimizers, which update trees of arrays in place, by torch's formulas.

An optimizer holds only settings. All that changes is in the state that `init` makes.
"""

from __future__ import annotations

import abc
import dataclasses
import math
import numbers
from collections.abc import Callable, Container
from typing import Any, ClassVar

import optree

from oprt import ops
from oprt.api import trees
from oprt.api.jit import jit
from oprt.api.torch_hooks import without_gradients
from oprt.dtypes import DType, as_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError, hint, prefix_errors
from oprt.graph.tracing import as_value, current_trace, require
from oprt.ops.views import afresh
from oprt.pickling import with_lambdas

__all__ = ["SGD", "AdamW", "clip_by_global_norm"]

Arrays = dict[str, Any]
Schedule = Callable[[Any], Any]  # From the number of steps taken, as an array, to the rate.


@dataclasses.dataclass(frozen=True)
class _Optimizer(abc.ABC):
    lr: float | Schedule = 1e-3
    _: dataclasses.KW_ONLY
    weight_decay: float = 0.0
    decays: Callable[[str, Any], bool] | None = None
    master_weights: bool = False

    def __init_subclass__(cls) -> None:
        # As a branch with no leaves, it is an argument of jit that costs a call nothing.
        register: Any = optree.register_pytree_node
        register(cls, lambda self: ((), self), lambda self, _: self, namespace=trees.NAMESPACE)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return with_lambdas(self, vars(self).values(), super().__reduce_ex__(protocol))

    def __post_init__(self) -> None:
        if not callable(self.lr):
            self._require_in_range("lr", self.lr)
        self._require_in_range("weight_decay", self.weight_decay)
        if not (self.decays is None or callable(self.decays)):
            raise ArgumentTypeError(
                f"{type(self).__name__}: decays must be a function of a parameter's name and "
                f"array, such as lambda name, p: p.ndim > 1, got {self.decays!r:.60}."
            )

    def _require_in_range(self, name: str, number: Any, end: float = math.inf) -> None:
        with prefix_errors(type(self).__name__):
            if not isinstance(number, numbers.Real):
                way_out = " Give a rate that changes to step, as lr=." * (name == "lr")
                raise ArgumentTypeError(f"{name} must be a number, got {number!r:.60}.{way_out}")
            if not 0 <= float(number) < end:
                raise ArgumentValueError(f"{name} must be in [0, {end}), got {number}.")

    @property
    @abc.abstractmethod
    def _moments(self) -> tuple[str, ...]:
        """The names of the arrays that it keeps for each parameter."""

    @abc.abstractmethod
    def _updated(self, p: Any, g: Any, *moments: Any, lr: Any, decay: float, step: Any) -> Any:
        """The new parameter, and its new moments. `step` counts from 1."""

    def init(self, params: Any) -> dict[str, Any]:
        """The state before the first step: dicts of arrays, of the parameters' own library."""
        with prefix_errors(f"{type(self).__name__}.init"), without_gradients():
            named = _floating_arrays(params, "params")
            first = next(iter(named.values()))
            state = {"step": ops.zeros_like(first, shape=(), dtype=DType.int32)}
            for moment in self._moments:
                state[moment] = {name: self._new_moment(p) for name, p in named.items()}
            if self.master_weights:
                state["master"] = {name: _wide(p) for name, p in named.items() if _is_half(p)}
            return state

    def _new_moment(self, p: Any) -> Any:
        """In p's memory order, unlike `zeros_like`, or each update would transpose it."""
        zeros = ops.where(False, p, 0)
        # A small gradient's square is zero in float16.
        return _wide(zeros) if self.master_weights or as_dtype(p.dtype) is DType.float16 else zeros

    def step(self, params: Any, grads: Any, state: dict[str, Any], *, lr: Any = None) -> None:
        """Update `params` and `state` in place. Under `jit`, name both in `mutates`.

        A parameter that `grads` lacks stays as it is. `lr` is the rate for this step alone.
        """
        with without_gradients():
            optimizer_step(self, params, grads, state, _as_operand(lr))

    def _record_step(self, params: Any, grads: Any, state: dict[str, Any], lr: Any) -> None:
        params = _floating_arrays(params, "params")
        grads = _floating_arrays(grads, "grads", floating=params)
        self._check(params, grads, state)
        if lr is None:
            lr = self.lr(state["step"].copy()) if callable(self.lr) else self.lr
        _require_amount("lr", lr)
        require(lr < math.inf, "lr must be finite, got {}.", lr)
        state["step"][...] = step = state["step"] + 1
        for name, gradient in trees.tree_map(_stored, grads).items():
            param = params[name]
            master = state.get("master", {}).get(name, param)
            moments = [state[moment][name] for moment in self._moments]
            decay = self.weight_decay if not self.decays or self.decays(name, param) else 0.0
            p = _wide(master)
            others = [each.astype(p.dtype) for each in (gradient, *moments)]
            rate = lr if as_value(lr).weak else lr.astype(p.dtype)
            p, *new_moments = self._updated(p, *others, lr=rate, decay=decay, step=step)
            for array, new in zip([param, master, *moments], [p, p, *new_moments], strict=True):
                array[...] = new

    def _check(self, params: Arrays, grads: Arrays, state: Any) -> None:
        parts = {"step", *self._moments, *["master"] * self.master_weights}
        if not (isinstance(state, dict) and state.keys() == parts):
            raise ArgumentValueError(
                f"the state must be a dict of {', '.join(sorted(parts))}. Make it with this "
                "optimizer's init(params), and call step(params, grads, state)."
            )
        if not trees.is_array(step := state["step"]) or step.shape or as_value(step).weak:
            raise ArgumentTypeError('state["step"] must be an array of shape (), as from init.')
        for name, gradient in grads.items():
            if name not in params:
                way_out = hint(name, params, otherwise="grads must be a tree like params.")
                raise ArgumentValueError(f"there is no parameter {name!r}. {way_out}")
            has_master = self.master_weights and _is_half(params[name])
            kept = {
                part: state[part].get(name) for part in self._moments + ("master",) * has_master
            }
            for part, array in {"gradient": gradient, **kept}.items():
                if not _is_floating(array) or array.shape != params[name].shape:
                    found = "missing" if array is None else repr(array)
                    raise ArgumentValueError(
                        f"the parameter {name!r} is {params[name].shape}, but its {part} is "
                        f"{found}. grads and the state must be made from these parameters."
                    )


@jit(mutates=("params", "state"))
def optimizer_step(optimizer: _Optimizer, params: Any, grads: Any, state: Any, lr: Any) -> None:
    with prefix_errors(f"{type(optimizer).__name__}.step"):
        optimizer._record_step(params, grads, state, lr)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SGD(_Optimizer):
    """Gradient descent, as `torch.optim.SGD`. Weight decay is added to the gradient."""

    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_in_range("momentum", self.momentum)
        if self.nesterov and not self.momentum:
            raise ArgumentValueError("SGD: nesterov needs a momentum, such as momentum=0.9.")

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    def _updated(self, p: Any, g: Any, *moments: Any, lr: Any, decay: float, step: Any) -> Any:
        g = g + decay * p if decay else g
        if not moments:
            return (p - lr * g,)
        velocity = self.momentum * moments[0] + g
        direction = g + self.momentum * velocity if self.nesterov else velocity
        return p - lr * direction, velocity


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdamW(_Optimizer):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2

    _moments: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.betas, list | tuple) and len(self.betas) == 2):
            raise ArgumentTypeError(f"AdamW: betas must be two numbers, got {self.betas!r:.60}.")
        object.__setattr__(self, "betas", tuple(self.betas))
        for beta in self.betas:
            self._require_in_range("each beta", beta, 1)
        self._require_in_range("eps", self.eps)

    def _updated(self, p: Any, g: Any, *moments: Any, lr: Any, decay: float, step: Any) -> Any:
        (mean, square), (beta1, beta2) = moments, self.betas
        step = step.astype(p.dtype)
        step_size, correction = lr / _bias(beta1, step), ops.rsqrt(_bias(beta2, step))
        mean = beta1 * mean + (1 - beta1) * g
        square = beta2 * square + (1 - beta2) * g * g
        change = step_size * mean / (ops.sqrt(square) * correction + self.eps)
        return (p * (1 - lr * decay) if decay else p) - change, mean, square


def _bias(beta: float, step: Any) -> Any:
    """1 - beta ** step, which as written would cancel."""
    return -ops.expm1(step * math.log(beta)) if beta else ops.ones_like(step)


def clip_by_global_norm(grads: Any, max_norm: Any) -> tuple[Any, Any]:
    """`grads`, scaled to a joint Euclidean norm of at most `max_norm`; and their old norm."""
    clipped: tuple[Any, Any] = _clip(grads, _as_operand(max_norm))
    return clipped


@jit
def _clip(grads: Any, max_norm: Any) -> tuple[Any, Any]:
    with prefix_errors("clip_by_global_norm"):
        _require_amount("max_norm", max_norm)
        grads = trees.tree_map(lambda g: _stored(g) if _is_floating(g) else g, grads)
        squares = [(_wide(g) * _wide(g)).sum() for g in _floating_arrays(grads, "grads").values()]
        norm = ops.sqrt(ops.stack(squares).sum())
        scale = ops.minimum(max_norm / (norm + 1e-6), 1)

    def scaled(g: Any) -> Any:
        return (_wide(g) * scale).astype(g.dtype) if _is_floating(g) else g

    return trees.tree_map(scaled, grads), norm


def _require_amount(name: str, x: Any) -> None:
    if not isinstance(x, numbers.Real) and getattr(x, "shape", None) != ():
        raise ArgumentValueError(f"{name} must be one number, got {x!r:.60}.")
    require(x >= 0, f"{name} must not be negative, got {{}}.", x)


def _as_operand(number: Any) -> Any:
    """Each new integer would be traced again."""
    return float(number) if isinstance(number, numbers.Real) else number


def _stored(gradient: Any) -> Any:
    """Kept apart from the kernels that give it, so that all updates are alike and can be joined.

    One that is only a formula of a stored gradient, as a clipped one is, can stay a formula.
    """
    producers, value = current_trace().producers, as_value(gradient)
    while (node := producers.get(value)) and node.pointwise:
        value = node.inputs[0]
    return gradient if node is None or node.op is afresh else afresh(gradient)


def _floating_arrays(tree: Any, role: str, floating: Container[str] = ()) -> Arrays:
    """By their names. Arrays of integers, and leaves that are not numbers, are not trained."""
    named: Arrays = {}
    for name, leaf in trees.named_leaves(tree):
        if trees.is_operand(leaf) and not (trees.is_array(leaf) and hasattr(leaf, "dtype")):
            raise ArgumentTypeError(f"{role} has {leaf!r:.60} at {name!r}. Make it an array.")
        if name in named:
            raise ArgumentValueError(f"two arrays of {role} have the name {name!r}. Rename one.")
        if _is_floating(leaf):
            named[name] = leaf
        elif name in floating:
            raise ArgumentTypeError(f"{role} needs a floating array at {name!r}, got {leaf!r:.60}.")
    if not named:
        raise ArgumentValueError(
            f"{role} holds no floating array, got {tree!r:.60}. Give a tree of dicts, lists and "
            "layers, such as dict(module.named_parameters()) for torch's."
        )
    return named


def _is_floating(leaf: Any) -> bool:
    return trees.is_array(leaf) and as_dtype(leaf.dtype).is_floating


def _is_half(x: Any) -> bool:
    return as_dtype(x.dtype).is_half


def _wide(x: Any) -> Any:
    return ops.cast(x, as_dtype(x.dtype).computed_in)
