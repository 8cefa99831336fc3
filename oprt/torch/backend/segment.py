"""One of oprt's stages. It is traced once for each set of sizes that it meets."""

from __future__ import annotations

import operator
import warnings
import weakref
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from oprt.caching import BoundedCache
from oprt.dtypes import DType, as_dtype
from oprt.errors import ArgumentValueError
from oprt.graph.closure import Closure
from oprt.graph.ir import Value
from oprt.graph.tracer import unwrap, wrap
from oprt.layout import Layout, dense_strides, is_dense, memory_order
from oprt.picking import picker
from oprt.runtime import caches
from oprt.runtime.collector import collector_paused
from oprt.runtime.program import OperandType, Program, Snapshots, Traced, record_on
from oprt.runtime.targets import TargetCheck
from oprt.specs import ArraySpec
from oprt.torch.backend.contents import Contents
from oprt.torch.backend.conversion import Held
from oprt.torch.backend.nodes import (
    SYMBOLIC,
    Form,
    example,
    name_of,
)
from oprt.torch.backend.outline import Outline, Recording
from oprt.torch.backend.passes import Mode, Passes
from oprt.torch.backend.recorder import ARITHMETIC
from oprt.torch.backend.survey import Findings
from oprt.torch.bound_program import is_traced
from oprt.transforms.recognition import recognised

SIZES_KEPT = 512
_requires_grad = operator.attrgetter("requires_grad")


class _Sized(NamedTuple):
    passes: Passes | None  # Unless it only works out sizes.
    numbers: dict[int, Any]  # The results that tracing has settled, by their positions.
    check: TargetCheck | None


class Segment:
    __name__ = "oprt_segment"  # For the code that fx writes.

    def __init__(self, outline: Outline, mode: Mode) -> None:
        self.outline, self._mode, self._snapshots = outline, mode, Snapshots()
        nodes, _, tensors, numbers, results, targets, _ = outline
        self._keys = sum(findings.keys for findings in nodes.values())
        # Where autograd follows a write, torch makes it.
        self._copied = [node for node in targets if example(node).requires_grad]
        self._follows_gradients = any(
            getattr(example(node), "requires_grad", False) for node in (*results, *targets)
        )
        self._changing = picker([at for at, x in enumerate(tensors) if _is_symbolic(example(x))])
        self._floats = [node for node in numbers if _is_passed_at_launch(node, nodes)]
        self._floats_in = picker([numbers.index(node) for node in self._floats])
        self._others_in = picker([at for at, x in enumerate(numbers) if x not in self._floats])
        self._known: BoundedCache[Any, _Sized] = BoundedCache(SIZES_KEPT)
        self.latest: Passes | None = None
        self._programs: weakref.WeakSet[Program] = weakref.WeakSet()
        weakref.finalize(self, caches.forget_programs, self._programs).atexit = False

    def __call__(self, tensors: list[Any], numbers: list[Any]) -> list[Any]:
        # DDP runs each part on fake tensors, for their sizes.
        if tensors and is_traced(tensors[0]):
            return self.outline.run_in_torch(tensors, numbers)
        key = (
            repr(self._others_in(numbers)),  # Which tells 0.0 from -0.0, and 1 from True.
            self._follows_gradients and tuple(map(_requires_grad, tensors)),
            *[(x.shape, x.stride()) for x in self._changing(tensors)],
        )
        passes, settled, check = self._known.get(key) or self._known.add(
            key, self._traced(tensors, numbers)
        )
        self.latest = passes
        if check and _overlap(check, tensors):
            return self.outline.run_in_torch(tensors, numbers)
        results = passes(self._with_keys(tensors), self._floats_in(numbers)) if passes else []
        for node in reversed(self._copied):
            with torch.enable_grad():
                tensors[self.outline.tensors.index(node)].copy_(results.pop())
        for at, number in settled.items():
            results.insert(at, number)
        return results

    def _with_keys(self, tensors: list[Any]) -> list[Any]:
        """A segment with no input takes an empty array of keys, which says where it runs."""
        if tensors and not self._keys:
            return tensors
        shape, device = (self._keys, 2), self.outline.device
        return [*tensors, torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device)]

    def _traced(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> _Sized:
        outline = self.outline
        forms = [
            Form.of(x if _is_symbolic(example(node)) else example(node))
            for node, x in zip(outline.tensors, tensors, strict=True)
        ]
        specs = list(map(_spec, forms))
        if self._keys or not tensors:
            specs.append(ArraySpec((self._keys, 2), DType.int32, (2, 1), str(outline.device)))
        in_place = [node for node in outline.targets if node not in self._copied]
        returned: dict[Node, Layout] = {}
        settled: dict[int, Any] = {}
        wanted = [self._follows_gradients and x.requires_grad for x in tensors]
        differentiable: list[bool] = []

        def record(*operands: Any) -> list[Value]:
            held = map(Held, forms, map(Contents, operands))
            recording = Recording(
                outline,
                dict(zip([*outline.tensors, *outline.numbers], [*held, *numbers], strict=True)),
                dict(zip(self._floats, operands[len(specs) :], strict=True)),
                (unwrap(wrap(operands[len(specs) - 1])[at]) for at in range(self._keys)),
                list(compress(outline.tensors, wanted)),
            )
            for at, node in enumerate([*outline.results, *self._copied]):
                if isinstance(result := recording.found[node], Held):
                    returned[node] = _dense_like(result.form)
                    differentiable.append(recording.needs_gradients(node))
                else:
                    settled[at] = result
            return [recording.found[node].contents.value for node in (*returned, *in_place)]

        with collector_paused():
            types: list[OperandType] = [*specs, *[float] * len(self._floats)]
            graph, captured = record_on(types, record, Closure(self._snapshots.of))
            if not graph.outputs:
                return _Sized(None, settled, None)
            targets = {outline.tensors.index(node) - len(specs): node.name for node in in_place}
            constants = [each.array for each in captured.values()]
            if self._keys:  # Whatever needs gradients, as a recomputation must drop the same.
                floating = [value for value in graph.inputs if value.dtype.is_floating]
                graph = recognised(graph, constants, floating, may_redraw=True)
            traced = Traced(graph, constants, None, targets, layouts=list(returned.values()))
            ends = [*outline.tensors, *[None] * (len(specs) - len(tensors)), *returned, *in_place]
            # Autograd refuses to save a tensor that was made in inference mode.
            unsaved = compress(outline.tensors, [x.is_inference() for x in tensors])
            volatile = outline.volatile.union(unsaved)
            passes = Passes(
                traced,
                specs,
                self._mode,
                floats=len(self._floats),
                wanted=wanted,
                differentiable=differentiable,
                volatile=[node in volatile for node in ends],
                programs=self._programs,
            )
        written = {outline.tensors.index(node): node.name for node in outline.targets}
        actual = [_spec(Form.of(x)) for x in tensors] if written else []
        return _Sized(passes, settled, TargetCheck(actual, written, ()) if written else None)


def _overlap(check: TargetCheck, tensors: Sequence[Any]) -> bool:
    """Dynamo does not notice when two inputs come to share memory."""
    try:
        check([x.data_ptr() for x in tensors])
    except ArgumentValueError:
        warnings.warn(
            "oprt leaves a part of this graph to torch, since it writes to a tensor that shares "
            "memory with another of its inputs. Pass a copy of one of them.",
            stacklevel=2,
        )
        return True
    return False


def _is_symbolic(tensor: Any) -> bool:
    return any(isinstance(size, SYMBOLIC) for size in (*tensor.shape, *tensor.stride()))


def _is_passed_at_launch(number: Node, nodes: dict[Node, Findings]) -> bool:
    """Otherwise each new value is traced again."""

    def is_operand(user: Node) -> bool:
        name = name_of(user).removeprefix("i").removeprefix("true").removesuffix("_")
        return name in ARITHMETIC and not (nodes[user].is_number or user.kwargs)

    users = [user for user in number.users if user in nodes]
    return isinstance(example(number), torch.SymFloat) and all(map(is_operand, users))


def _spec(form: Form) -> ArraySpec:
    return ArraySpec(form.shape, as_dtype(form.dtype), form.strides, str(form.device))


def _dense_like(form: Form) -> Layout:
    shape, strides, *_ = form
    return Layout(
        strides if is_dense(shape, strides) else dense_strides(shape, memory_order(shape, strides))
    )
