"""An op under test: the inputs that it takes, its result in float64, and the error to allow."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from oprt.api.jit import jit
from oprt.api.options import prefer
from oprt.backends.contract import Slack
from oprt.dtypes import DType
from oprt.errors import ArgumentValueError, OprtError
from oprt.graph.ir import Graph
from oprt.graph.op import Op
from oprt.graph.schema import REQUIRED, Attribute
from oprt.layout import dense_strides
from oprt.plugins.declared import Declared, judging
from oprt.runtime.program import OpProgram
from oprt.settings import plain_options
from oprt.specs import ArraySpec
from oprt.testing.inputs import (
    LAYERS,
    PLAIN_SIZES,
    Array,
    DTypes,
    Input,
    as_layer,
    drawn,
    is_floating,
    likely_dtypes,
)

_AXIS_NAMES = ("axis", "axes", "dim")
FLOORS = {"float16": 6e-8, "bfloat16": 1e-35, "float32": 1e-35, "float64": 1e-300}


def as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple) else [result]


class Subject:
    """An op with its attributes, and its inputs' `shapes` unless they are to be guessed."""

    def __init__(
        self, op: Op, attributes: Mapping[str, Any], shapes: Sequence[Any] | None = None
    ) -> None:
        self.op, self.attributes, self.shapes = op, dict(attributes), shapes
        self._given = [*map(Input.of, shapes or ())]
        count = sum(each.default is REQUIRED for each in op.schema.inputs)
        given = [each.dtype for each in self._given[:count]]
        self._likely_dtypes = [given] if given else [*likely_dtypes(count)]
        alike = ([Input((3, 5), dtype) for dtype in dtypes] for dtypes in self._likely_dtypes)
        self._alike = next(filter(self.takes, alike), [])
        nodes = self._traced(self._alike).nodes if self._alike else None
        self.may_run_in_place = nodes is not None and all(node.pointwise for node in nodes)
        self.is_pointwise = self.may_run_in_place or self._acts_pointwise()
        self.has_axis = any(name.startswith(_AXIS_NAMES) for name in op.schema.attributes)

    def __call__(self, *inputs: Any, **options: Any) -> list[Any]:
        return as_list(self.op(*inputs, **options, **self.attributes))

    def _traced(self, inputs: Sequence[Input]) -> Graph:
        specs = [
            ArraySpec(shape, dtype or DType.float32, dense_strides(shape), "cpu")
            for shape, dtype, _ in inputs
        ]
        return OpProgram(self.op, [], self.attributes, None).trace(specs).graph

    def takes(self, inputs: Sequence[Input], *, by_rule_alone: bool = False) -> bool:
        """A declared op's shape rule may check nothing, so its reference has a say too."""
        try:
            declared = _declared_in(self._traced(inputs))
            if declared and all(op.has_reference for op in declared) and not by_rule_alone:
                self.reference(drawn(inputs, DType.float64))
        except Exception as error:  # An author's code may refuse in any way.
            self._refusal = error
            return False
        return True

    def _acts_pointwise(self) -> bool:
        """Only its reference can tell of a declared op: does a part give a part of the whole?"""
        if self.op.builtin or not self._alike:
            return False
        inputs = drawn(self._alike, DType.float64)
        try:
            whole, part = self.reference(inputs), self.reference([x[1, 1:4] for x in inputs])
        except Exception:
            return False
        return all(
            (y.shape, z.shape) == ((3, 5), (3,)) and np.allclose(y[1, 1:4], z, equal_nan=True)
            for y, z in zip(whole, part, strict=True)
        )

    def alike_inputs(self, *shape: int) -> list[Input]:
        """For a pointwise op."""
        return [each._replace(shape=shape) for each in self._alike]

    def inputs(self, m: int, k: int, n: int) -> list[Input]:
        """Those given, or else some of these sizes, with as many optional ones as fit."""
        if self._given or self.is_pointwise:
            return self._given or self.alike_inputs(m, k)
        for dtypes, layer in self._guesses:
            inputs = as_layer(layer, dtypes, len(self.op.schema.inputs), m, k, n)
            if self.takes(inputs, by_rule_alone=True):
                return inputs
        raise ArgumentValueError(
            f"found no inputs for {self.op.name}. Give shapes=. ({self._refusal})"
        ) from self._refusal

    def small_inputs(self) -> list[Input]:
        for sizes in (3, 5, 4), (6, 8, 4):
            with contextlib.suppress(ArgumentValueError):
                if self.takes(inputs := self.inputs(*sizes)):
                    return inputs
        return self.inputs(*PLAIN_SIZES)

    @functools.cached_property
    def drawn_indices(self) -> list[int]:
        """The places of the inputs that are random integers."""
        return [
            at
            for at, (_, dtype, contents) in enumerate(self.inputs(*PLAIN_SIZES))
            if dtype and dtype.numpy.kind in "iu" and contents is None and not self.is_pointwise
        ]

    def index_bounds(self, inputs: Sequence[Array], at: int) -> tuple[int, int]:
        """The least and the greatest index for which the op neither raises nor gives NaN."""

        def is_valid(index: int) -> bool:
            with contextlib.suppress(OprtError, OverflowError):
                filled = np.full_like(inputs[at], inputs[at].dtype.type(index))
                results = self.reference([*inputs[:at], filled, *inputs[at + 1 :]])
                return not any(np.isnan(y).any() for y in results)
            return False

        sizes = {size for x in inputs if is_floating(x) for size in x.shape}
        size = next((size for size in sorted(sizes, reverse=True) if is_valid(size - 1)), 1)
        return -size * is_valid(-size), size - 1

    @functools.cached_property
    def _guesses(self) -> list[tuple[DTypes, str]]:
        """First the one that works when small, where a reference is quick to run."""

        def fits(guess: tuple[DTypes, str]) -> bool:
            inputs = as_layer(guess[1], guess[0], len(self.op.schema.inputs), 6, 8, 4)
            floats = [Input(each.shape) for each in inputs]
            # Many ops would only promote a mask or indices.
            return self.takes(inputs) and (inputs == floats or not self.takes(floats))

        best = itertools.islice(filter(fits, itertools.product(self._likely_dtypes, LAYERS)), 1)
        return [*best, *((self._likely_dtypes[0], layer) for layer in LAYERS)]

    def variants(self) -> Iterator[tuple[str, Subject]]:
        """The op with other values for the attributes that were left at their defaults."""
        free = [
            each for name, each in self.op.schema.attributes.items() if name not in self.attributes
        ]
        floats = {
            each.name: 0.75 * each.default or 0.25 for each in free if type(each.default) is float
        }
        changes = {"other attributes": floats} if floats else {}
        changes |= {f"{a.name}={v!r}": {a.name: v} for a in free for v in _other_values(a)}
        for name, change in changes.items():
            variant = Subject(self.op, self.attributes | change, self.shapes)
            with contextlib.suppress(ArgumentValueError):  # No inputs suit it.
                if variant.takes(variant.small_inputs()):
                    yield name, variant

    def reference(self, inputs: Sequence[Array]) -> list[Array]:
        declared = _declared_in(self._traced([*map(Input.of, inputs)]))
        if unjudged := [op.name for op in declared if not op.has_reference]:
            raise ArgumentValueError(f"to check {unjudged[0]}, give declare_op a reference.")
        wide = [np.asarray(x, np.float64) if is_floating(x) else x for x in inputs]
        # Traced afresh, or the backend under test could take a declared op with its epilogue.
        run = jit(lambda *arrays: self(*arrays)) if declared else self
        with plain_options(device="cpu"), judging(), prefer("numpy"):
            return [np.asarray(y, np.float64) for y in run(*wide)]

    def allowed_errors(
        self, inputs: Sequence[Array], expected: list[Array], dtype: DType, slack: Slack
    ) -> list[Array]:
        """The accuracy rule for a pointwise op. For any other, a few roundings of its output."""
        eps = 2.0**-7 if dtype is DType.bfloat16 else float(np.finfo(dtype.numpy).eps)
        # In float64 the reference errs as much as what it judges.
        unit = eps * {2: 1, 4: 8, 8: 16}[dtype.itemsize]
        wide = {at: np.asarray(x, np.float64) for at, x in enumerate(inputs) if is_floating(x)}
        scales = [np.abs(y) for y in expected]
        for at in wide if self.is_pointwise else ():
            ahead, behind = (
                self.reference([*inputs[:at], wide[at] * s, *inputs[at + 1 :]])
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
        sizes = [np.maximum(1, np.nan_to_num(np.abs(x), posinf=0)) for x in wide.values()]
        reach = math.prod(sizes) if self.is_pointwise else None
        return [
            unit * s
            + FLOORS[dtype]
            + slack.absolute * (np.maximum(1, s) if reach is None else reach)
            for s in scales
        ]


def _declared_in(graph: Graph) -> list[Declared]:
    own = [node.op for node in graph.nodes if isinstance(node.op, Declared)]
    return own + [op for node in graph.nodes if node.body for op in _declared_in(node.body)]


def _other_values(attribute: Attribute) -> list[Any]:
    """For one whose default is no float. The op may refuse some of them."""
    default = attribute.default
    values: Sequence[Any] = ()
    if attribute.choices or type(default) is bool:
        values = attribute.choices or (False, True)
    elif attribute.name.startswith(_AXIS_NAMES):
        values = [(axis,) if isinstance(default, tuple) else axis for axis in (0, 1, -1)]
    elif type(default) is int:
        values = [2 * default or 1]  # A block's size stays a power of two.
    elif isinstance(default, tuple) and all(type(each) is int for each in default):
        values = [tuple(2 * each or 1 for each in default)]
    elif default is None and attribute.kind in (float, int):
        values = [0.75 if attribute.kind is float else 2]
    return [value for value in values if value != default]
