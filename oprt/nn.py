"""Layers: functions that carry their parameters.

A layer is a tree of its arrays, so it can be an argument of `jit`, and `grad` gives a layer of the
same structure that holds the gradients.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import optree

from oprt import ops
from oprt.api import trees
from oprt.api.arrays import asarray, zeros
from oprt.dtypes import as_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError, prefix_errors
from oprt.graph.ir import frozen
from oprt.graph.op import Op
from oprt.graph.registry import get_op
from oprt.layout import Shape, checked_shape
from oprt.ops.activations import ACTIVATIONS
from oprt.sliding import arguments_of, slides_for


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


def _weight_and_bias(shape: Shape, has_bias: bool, dtype: Any, rng: Any) -> tuple[Any, Any]:
    bound, uniform = 1 / math.sqrt(math.prod(shape[1:]) or 1), np.random.default_rng(rng).uniform
    weight = asarray(uniform(-bound, bound, shape), dtype)
    return weight, asarray(uniform(-bound, bound, shape[0]), dtype) if has_bias else None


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
        self.weight, self.bias = _weight_and_bias(shape, bias, dtype, rng)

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


class Conv(Layer):
    """`ops.conv`. `kernel` has a size for each axis, or is one size for both of an image's.

    Parameters start as `Linear`'s do, for the number of elements that one filter reads.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int | Sequence[int],
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        dtype: Any = "float32",
        rng: Any = None,
    ) -> None:
        with prefix_errors("Conv"):
            sizes = checked_shape(kernel) * (1 if np.ndim(kernel) else 2)
            if not (1 <= len(sizes) <= 3 and all(sizes)):
                raise ArgumentValueError(f"kernel is one to three positive sizes, got {kernel!r}.")
            slides = slides_for(sizes, stride, padding, dilation)
            if groups < 1 or in_channels % groups or out_channels % groups:
                raise ArgumentValueError(
                    f"groups must divide {in_channels} and {out_channels} channels, got {groups}."
                )
            shape = checked_shape((out_channels, in_channels // groups, *sizes))
        self.weight, self.bias = _weight_and_bias(shape, bias, dtype, rng)
        vars(self).update(arguments_of(slides), groups=groups)

    def __call__(self, x: Any) -> Any:
        how = {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}
        return ops.conv(x, self.weight, self.bias, **how)


def _ones(shape: Any, dtype: Any) -> Any:
    return asarray(np.ones(checked_shape(shape)), dtype)


class BatchNorm(Layer):
    """`ops.batch_norm`. The running statistics are no parameters, so they are kept apart.

    `layer(x)` uses the batch's statistics, and `layer(x, running)` those that `init` first gives.
    `layer(x, running, training=True)` uses the batch's, and gives y and the new running ones.
    """

    def __init__(
        self, channels: int, *, momentum: float = 0.1, epsilon: float = 1e-5, dtype: Any = "float32"
    ) -> None:
        self.weight, self.bias = _ones(channels, dtype), zeros(channels, dtype)
        self.momentum, self.epsilon = momentum, epsilon

    def init(self) -> tuple[Any, Any]:
        """A running mean of 0 and variance of 1, in at least float32."""
        mean = ops.zeros_like(self.weight, dtype=as_dtype(self.weight.dtype).computed_in)
        return mean, mean + 1

    def __call__(self, x: Any, running: Any = None, *, training: bool | None = None) -> Any:
        norm = functools.partial(ops.batch_norm, x, self.weight, self.bias, epsilon=self.epsilon)
        if running is None and (training or training is None):
            return norm(training=True)
        if not (isinstance(running, tuple | list) and len(running) == 2):
            raise ArgumentTypeError(
                "BatchNorm: running must be a mean and a variance, as from init(), got "
                f"{running!r:.60}. Only training can do without them."
            )
        if not training:
            return norm(*running)
        y, mean, variance = norm(*running, training=True, momentum=self.momentum)
        return y, (mean, variance)


class LayerNorm(Layer):
    """Normalises the last axis, then scales and shifts it."""

    def __init__(self, features: int, *, epsilon: float = 1e-5, dtype: Any = "float32") -> None:
        self.weight, self.bias = _ones(features, dtype), zeros(features, dtype)
        self.epsilon = epsilon

    def __call__(self, x: Any) -> Any:
        return ops.layer_norm(x, self.weight, self.bias, epsilon=self.epsilon)


class RMSNorm(Layer):
    """Divides the last axis by its root mean square, then scales it."""

    def __init__(self, features: int, *, epsilon: float = 1e-5, dtype: Any = "float32") -> None:
        self.weight, self.epsilon = _ones(features, dtype), epsilon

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


class _OpLayer(Layer):
    """Takes its op's attributes. One that is given as an array is a parameter."""

    _op: ClassVar[Op]

    def __init__(self, *values: Any, **attributes: Any) -> None:
        with prefix_errors(self._op.name):
            settings = self._op.schema.settings(values, attributes)
            vars(self).update({name: _differentiable(value) for name, value in settings.items()})

    def __call__(self, x: Any) -> Any:
        return self._op(x, **vars(self))


class MaxPool(_OpLayer):
    """`ops.max_pool`, with its arguments."""

    _op = ops.max_pool


class AvgPool(_OpLayer):
    """`ops.avg_pool`, with its arguments."""

    _op = ops.avg_pool


class AdaptiveAvgPool(_OpLayer):
    """`ops.adaptive_avg_pool`, with its arguments."""

    _op = ops.adaptive_avg_pool


if TYPE_CHECKING:
    from oprt.nn_activations import *  # noqa: F403  A stub, written by tools/generate_reference.py.
else:
    for _op in ACTIVATIONS:
        globals()[_op.name] = type(_op.name, (_OpLayer,), {"_op": _op, "__doc__": _op.doc})
    __all__ = ["AdaptiveAvgPool", "AvgPool", "BatchNorm", "Conv", "Dropout", "Embedding"]
    __all__ += ["FusedLinear", "Layer", "LayerNorm", "Linear", "MaxPool", "RMSNorm", "Sequential"]
    __all__ += [op.name for op in ACTIVATIONS]
