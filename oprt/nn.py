"""Layers: functions that carry their parameters.

A layer is a tree of its arrays, so it can be an argument of `jit`, and `grad` gives a layer of the
same structure that holds the gradients.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import optree

from oprt import ops
from oprt.api import trees
from oprt.api.arrays import asarray, zeros
from oprt.dtypes import as_dtype
from oprt.errors import ArgumentValueError, prefix_errors
from oprt.graph.ir import frozen
from oprt.graph.op import Op
from oprt.graph.registry import get_op
from oprt.layout import checked_shape
from oprt.ops.activations import ACTIVATIONS


class Layer:
    """Subclass it, keep arrays and layers as attributes, and define `__call__`.

    Attributes that hold no array are settings: they must be hashable, and get no gradient.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        register: Any = optree.register_pytree_node
        register(cls, _tree_flatten, cls._tree_unflatten, namespace=trees.NAMESPACE)

    @classmethod
    def _tree_unflatten(cls, description: Any, children: Any) -> Any:
        names, settings, _ = description
        layer = object.__new__(cls)
        vars(layer).update(settings, **dict(zip(names, children, strict=True)))
        return layer

    def parameters(self) -> dict[str, Any]:
        """The arrays, under names such as "layers.0.weight"."""
        return {name: leaf for name, leaf in trees.named_leaves(self) if trees.is_array(leaf)}

    def map(self, function: Callable[..., Any], *others: Self) -> Self:
        """A copy with each array replaced by `function` of it and of its match in the `others`."""
        template, own = trees.Template.split(self, trees.is_array)
        matches = map(template.matching, others)
        mapped: Self = template.fill([function(*each) for each in zip(own, *matches, strict=True)])
        return mapped

    def __repr__(self) -> str:
        def shown(value: Any) -> str:
            return f"{value.dtype}{list(value.shape)}" if _is_an_array(value) else repr(value)

        fields = [f"{name}={shown(value)}" for name, value in vars(self).items()]
        return f"{type(self).__name__}({', '.join(fields)})"


def _is_an_array(value: Any) -> bool:
    return trees.is_array(value) and hasattr(value, "shape")


def _has_arrays(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_arrays, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Layer) or _is_an_array(value) or isinstance(value, np.floating)


def _tree_flatten(layer: Any) -> Any:
    children, settings = {}, []
    for name, value in vars(layer).items():
        if _has_arrays(value):
            children[name] = value
        else:
            settings.append((name, value))
    names = tuple(children)
    return children.values(), (names, tuple(settings), frozen(settings)), names  # 1 is not 1.0.


class Sequential(Layer):
    """Calls layers, or any functions of one array, in turn."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        self.layers = layers

    def __call__(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x


class Linear(Layer):
    """x @ weight.T + bias.

    Parameters start uniform within 1 / sqrt(in_features). `rng` is a seed or a NumPy generator.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: Any = "float32",
        rng: Any = None,
    ) -> None:
        shape = checked_shape((out_features, in_features))
        bound, uniform = 1 / math.sqrt(max(in_features, 1)), np.random.default_rng(rng).uniform
        self.weight = asarray(uniform(-bound, bound, shape), dtype)
        self.bias = asarray(uniform(-bound, bound, out_features), dtype) if bias else None

    def __call__(self, x: Any) -> Any:
        return ops.linear(x, self.weight, self.bias)


class FusedLinear(Linear):
    """A `Linear` followed by one of the activations of FusedGemmEpilogue."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: str | None = None,
        *,
        bias: bool = True,
        dtype: Any = "float32",
        rng: Any = None,
    ) -> None:
        if activation not in (None, "none", "relu", "gelu"):
            get_op(activation)
        super().__init__(in_features, out_features, bias, dtype=dtype, rng=rng)
        self.activation = activation

    def __call__(self, x: Any) -> Any:
        def layer(rows: Any) -> Any:
            return ops.fused_linear_activation(
                rows, self.weight, self.bias, False, True, self.activation
            )

        return ops.squeeze(layer(ops.unsqueeze(x, 0)), 0) if np.ndim(x) == 1 else layer(x)


class LayerNorm(Layer):
    """Normalises the last axis, then scales and shifts it."""

    def __init__(self, features: int, *, epsilon: float = 1e-5, dtype: Any = "float32") -> None:
        self.weight, self.bias = asarray(np.ones(features), dtype), zeros(features, dtype)
        self.epsilon = epsilon

    def __call__(self, x: Any) -> Any:
        return ops.layer_norm(x, self.weight, self.bias, epsilon=self.epsilon)


class RMSNorm(Layer):
    """Divides the last axis by its root mean square, then scales it."""

    def __init__(self, features: int, *, epsilon: float = 1e-5, dtype: Any = "float32") -> None:
        self.weight, self.epsilon = asarray(np.ones(checked_shape(features)), dtype), epsilon

    def __call__(self, x: Any) -> Any:
        return ops.rms_norm(x, self.weight, epsilon=self.epsilon)


class Embedding(Layer):
    """The rows of `weight` at integer indices, as `ops.gather`. It starts standard normal."""

    def __init__(
        self, num_embeddings: int, features: int, *, dtype: Any = "float32", rng: Any = None
    ) -> None:
        shape = checked_shape((num_embeddings, features))
        self.weight = asarray(np.random.default_rng(rng).standard_normal(shape), dtype)

    def __call__(self, indices: Any) -> Any:
        return ops.gather(self.weight, indices)


class Dropout(Layer):
    """`ops.dropout` when it is given a key, as in training. With none it changes nothing."""

    def __init__(self, rate: float = 0.5) -> None:
        if not (isinstance(rate, int | float | np.number) and 0 <= float(rate) <= 1):
            raise ArgumentValueError(f"Dropout: rate must be a number in [0, 1], got {rate!r}.")
        self.rate = float(rate)

    def __call__(self, x: Any, key: Any = None) -> Any:
        return x if key is None or not self.rate else ops.dropout(x, key, rate=self.rate)


def _differentiable(value: Any) -> Any:
    is_whole = _is_an_array(value) and not as_dtype(value.dtype).is_floating
    return ops.cast(value, "float32") if is_whole else value


class _Activation(Layer):
    """Takes its op's attributes. One that is given as an array is a parameter."""

    _op: ClassVar[Op]

    def __init__(self, *values: Any, **attributes: Any) -> None:
        with prefix_errors(self._op.name):
            settings = self._op.schema.settings(values, attributes)
            vars(self).update({name: _differentiable(value) for name, value in settings.items()})

    def __call__(self, x: Any) -> Any:
        return self._op(x, **vars(self))


if TYPE_CHECKING:
    from oprt.nn_activations import *  # noqa: F403  A stub, written by tools/generate_reference.py.
else:
    for _op in ACTIVATIONS:
        globals()[_op.name] = type(_op.name, (_Activation,), {"_op": _op, "__doc__": _op.doc})
    __all__ = ["Dropout", "Embedding", "FusedLinear", "Layer", "LayerNorm", "Linear", "RMSNorm"]
    __all__ += ["Sequential", *(op.name for op in ACTIVATIONS)]
