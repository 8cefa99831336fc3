"""Inputs for an op, the float64 result that they should give, and the error to allow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oprt.api.options import prefer
from oprt.backends.contract import Slack
from oprt.backends.registry import REFERENCE
from oprt.dtypes import DType
from oprt.errors import ArgumentValueError, OprtError
from oprt.graph.op import Op
from oprt.graph.schema import REQUIRED
from oprt.layout import Shape, dense_strides
from oprt.plugins.declared import Declared
from oprt.runtime.program import OpProgram
from oprt.settings import plain_options
from oprt.specs import ArraySpec

Array = np.ndarray[Any, Any]
FLOORS = {"float16": 6e-8, "bfloat16": 1e-35, "float32": 1e-35, "float64": 1e-300}


def as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple) else [result]


class Subject:
    """An op with its attributes."""

    def __init__(self, op: Op, attributes: Mapping[str, Any]) -> None:
        self.op, self.attributes = op, dict(attributes)
        self.count = sum(each.default is REQUIRED for each in op.schema.inputs)
        graph = self._traced([(3, 5)] * self.count)
        self.is_pointwise = bool(graph) and (
            all(node.pointwise for node in graph.nodes) or self._acts_pointwise()
        )

    def __call__(self, *inputs: Any, **options: Any) -> list[Any]:
        return as_list(self.op(*inputs, **options, **self.attributes))

    def _acts_pointwise(self) -> bool:
        """Only its reference can tell of a declared op: does a part give a part of the whole?"""
        if self.op.builtin:
            return False
        inputs = [noise((3, 5), DType.float64, seed) for seed in range(self.count)]
        try:
            whole, part = self.reference(inputs), self.reference([x[1, 1:4] for x in inputs])
        except OprtError:
            return False
        return all(
            (y.shape, z.shape) == ((3, 5), (3,)) and np.allclose(y[1, 1:4], z, equal_nan=True)
            for y, z in zip(whole, part, strict=True)
        )

    def with_other_floats(self) -> Subject:
        """Each float attribute that was left at its default, changed."""
        changed = {
            name: 0.75 * each.default or 0.25
            for name, each in self.op.schema.attributes.items()
            if type(each.default) is float
        }
        return Subject(self.op, changed | self.attributes)

    def _traced(self, shapes: Sequence[Shape]) -> Any:
        specs = [ArraySpec(shape, DType.float32, dense_strides(shape), "cpu") for shape in shapes]
        try:
            return OpProgram(self.op, [], self.attributes, None).trace(specs).graph
        except OprtError as error:
            self._refusal = error
            return None

    def shapes(self, m: int, k: int, n: int) -> list[Shape]:
        """Shapes that it accepts, with as many optional inputs as fit: a layer's, or all alike."""
        if self.is_pointwise:
            return [(m, k)] * self.count
        guesses: list[list[Shape]] = [
            [(m, k), (k, n), (n,)],
            [(m, k), (n, k), (n,)],
            [(m, k), (n, k), (m, n)],
            [(m, k), (k,), (k,)],
            [(m, k)] * 8,
        ]
        for guess in guesses:
            if self._traced(shapes := guess[: len(self.op.schema.inputs)]):
                return shapes
        raise ArgumentValueError(
            f"found no floating inputs for {self.op.name}. Give shapes=. ({self._refusal})"
        )

    def reference(self, inputs: Sequence[Array]) -> list[Array]:
        wide = [np.asarray(x, np.float64) for x in inputs]
        graph = self._traced([x.shape for x in wide])
        declared = (
            [node.op for node in graph.nodes if isinstance(node.op, Declared)] if graph else []
        )
        if unjudged := [op.name for op in declared if not op.has_reference]:
            raise ArgumentValueError(f"to check {unjudged[0]}, give declare_op a reference.")
        with plain_options(), prefer("numpy", *[REFERENCE] * bool(declared)):
            return [np.asarray(y, np.float64) for y in self(*wide, device="cpu")]

    def allowed_errors(
        self, inputs: Sequence[Array], expected: list[Array], dtype: DType, slack: Slack
    ) -> list[Array]:
        """The accuracy rule for a pointwise op. For any other, a few roundings of its output."""
        eps = 2.0**-7 if dtype is DType.bfloat16 else float(np.finfo(dtype.numpy).eps)
        # In float64 the reference errs as much as what it judges.
        unit = eps * {2: 1, 4: 8, 8: 16}[dtype.itemsize]
        wide = [np.asarray(x, np.float64) for x in inputs]
        scales = [np.abs(y) for y in expected]
        for at in range(len(wide) * self.is_pointwise):
            ahead, behind = (
                self.reference([x * s if i == at else x for i, x in enumerate(wide)])
                for s in (1 + 1e-7, 1 - 1e-7)
            )
            scales = [
                s + np.nan_to_num(np.abs(a - b) / 2e-7, posinf=0)
                for s, a, b in zip(scales, ahead, behind, strict=True)
            ]
        if not (self.is_pointwise and self.op.builtin):  # A user's formula may cancel.
            typical = [np.median(each) if (each := s[np.isfinite(s)]).size else 0 for s in scales]
            scales = [
                (s + t) * (1 if self.is_pointwise else 4)
                for s, t in zip(scales, typical, strict=True)
            ]
        sizes = [np.maximum(1, np.nan_to_num(np.abs(x), posinf=0)) for x in wide]
        reach = np.prod(sizes, 0) if self.is_pointwise else None
        return [
            unit * s
            + FLOORS[dtype]
            + slack.absolute * (np.maximum(1, s) if reach is None else reach)
            for s in scales
        ]


def noise(shape: Shape, dtype: DType, seed: int) -> Array:
    return np.asarray(np.random.default_rng(seed).standard_normal(shape) * 2).astype(dtype.numpy)


def tails(dtype: DType) -> Array:
    magnitudes = np.concatenate(
        [[0], np.logspace(-8, 0, 200), np.linspace(1, 30, 400), np.logspace(1.5, 4.5, 100)]
    )
    return np.concatenate([magnitudes, -magnitudes]).astype(dtype.numpy)
