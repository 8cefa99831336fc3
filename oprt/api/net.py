"""A pipeline in the style of Caffe2: a list of ops over named blobs."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oprt import ops
from oprt.api.jit import Jitted
from oprt.backends.registry import get_backend
from oprt.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    UnknownNameError,
    hint,
    prefix_errors,
)
from oprt.graph.ir import Graph, Scalar, Value
from oprt.graph.op import Op, as_outputs
from oprt.graph.primitives import filled
from oprt.graph.registry import builtins, get_op
from oprt.graph.tracer import wrap
from oprt.graph.tracing import Environment, as_value, current_trace
from oprt.ops.random import seeded_key, split_key
from oprt.pickling import portable, with_lambdas
from oprt.settings import this_thread
from oprt.transforms.autodiff import as_cotangents, backward, or_zeros

Names = tuple[str, ...]


class _Blobs:
    """What each name stands for, now and when it first appeared."""

    def __init__(self, feeds: Mapping[str, Any], run: Any, are_distinct: bool) -> None:
        self.run = run  # How many runs came before, if the net draws keys of its own.
        self.now: dict[str, Value] = {}
        self.first: dict[str, Value] = {}
        self.why_absent: dict[str, str] = {}
        self._are_distinct = are_distinct
        for name, feed in feeds.items():
            self[name] = as_value(feed)

    def __getitem__(self, name: str) -> Value:
        if name not in self.now:
            way_out = self.why_absent.get(name) or hint(
                name, self.now, otherwise="Feed it, or add the op that makes it first."
            )
            raise UnknownNameError(f"there is no blob {name!r}. {way_out}")
        return self.now[name]

    def __setitem__(self, name: str, value: Value) -> None:
        if self._are_distinct and not isinstance(value, Scalar):  # Equal blobs differ in gradient.
            value = builtins["Alias"].emit(value, number=len(current_trace().nodes))
        self.now[name] = value
        self.first.setdefault(name, value)


@portable
@dataclass(frozen=True)
class _OpEntry:
    op: Op
    inputs: Names
    outputs: Names
    attributes: Mapping[str, Any]
    backend: str | None
    keywords: Names = ()  # The parameters that the last inputs fill by name.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return with_lambdas(self, self.attributes.values(), super().__reduce_ex__(protocol))

    def __str__(self) -> str:
        settings = {**self.attributes, **({"backend": self.backend} if self.backend else {})}
        arguments = [*self.inputs, *(f"{name}={value!r}" for name, value in settings.items())]
        return f"{', '.join(self.outputs)} = {self.op.name}({', '.join(arguments)})"

    def record(self, blobs: _Blobs) -> None:
        inputs = [blobs[name] for name in self.inputs]
        named = {name: inputs.pop() for name in reversed(self.keywords)}
        results = as_outputs(self.op(*inputs, backend=self.backend, **self.attributes, **named))
        if len(results) != len(self.outputs):
            raise ArgumentValueError(
                f"it has {len(results)} outputs, but {len(self.outputs)} are named."
            )
        for name, value in zip(self.outputs, results, strict=True):
            blobs[name] = value


@portable
@dataclass(frozen=True)
class _DropoutEntry:
    """Caffe2's Dropout, which needs no key and may give its mask."""

    x: str
    outputs: Names
    number: int  # Its place in the net, so that each draws its own mask.
    backend: str | None
    ratio: float = 0.5
    is_test: int = 0
    key: str | None = None

    @property
    def inputs(self) -> Names:
        return (self.x, self.key) if self.key else (self.x,)

    def __str__(self) -> str:
        arguments = [*self.inputs, f"ratio={self.ratio}", f"is_test={self.is_test}"]
        return f"{', '.join(self.outputs)} = Dropout({', '.join(arguments)})"

    def record(self, blobs: _Blobs) -> None:
        x = wrap(blobs[self.x])
        results = x, (ones := ops.ones_like(x)) != 0
        if not self.is_test:
            shared = wrap(blobs[self.key]) if self.key else seeded_key(blobs.run.astype("int64"))
            key = split_key(shared, n=self.number + 1)[-1]
            drop = functools.partial(ops.dropout, rate=self.ratio, backend=self.backend)
            results = drop(x, key), drop(ones, key) != 0
        for name, value in zip(self.outputs, as_outputs(results), strict=False):
            blobs[name] = value


@portable
@dataclass(frozen=True)
class _GradientEntry:
    seeds: Mapping[str, str | None]  # Each blob that is differentiated, and its cotangent's blob.
    gradients: Mapping[str, str]

    @property
    def inputs(self) -> Names:
        return (*self.seeds, *filter(None, self.seeds.values()))

    @property
    def outputs(self) -> Names:
        return tuple(self.gradients.values())

    def __str__(self) -> str:
        return f"{', '.join(self.outputs)} = Gradient({', '.join(self.inputs)})"

    def record(self, blobs: _Blobs) -> None:
        losses = tuple(blobs[name] for name in self.seeds)
        seeds = [
            blobs[dy] if dy else filled(blobs[y].shape, blobs[y].dtype, 1)
            for y, dy in self.seeds.items()
        ]
        first = {name: blobs.first[name] for name in self.gradients}
        wanted = {n: x for n, x in first.items() if x.dtype.is_floating and type(x) is not Scalar}
        for name in first.keys() - wanted:
            why = f"Only floating arrays have gradients, and {name!r} is not one."
            blobs.why_absent[self.gradients[name]] = why
        tape = Graph((), tuple(current_trace().nodes.values()), losses).pruned()
        found = backward(tape, Environment(), as_cotangents(seeds, losses), list(wanted.values()))
        for (name, value), gradient in zip(wanted.items(), found, strict=True):
            blobs[self.gradients[name]] = or_zeros(gradient, value)


Entry = _OpEntry | _DropoutEntry | _GradientEntry


def _names(names: str | Iterable[str]) -> Names:
    are_several = isinstance(names, Iterable) and not isinstance(names, str)
    listed: tuple[Any, ...] = tuple(names) if are_several else (names,)
    if not all(isinstance(name, str) and name for name in listed):
        raise ArgumentTypeError(
            f"blobs are named by strings that are not empty, got {names!r:.80}."
        )
    return listed


def _record(
    entries: Sequence[Entry], feeds: Mapping[str, Any], outputs: Iterable[str] | None, run: Any
) -> Any:
    blobs = _Blobs(feeds, run, any(isinstance(entry, _GradientEntry) for entry in entries))
    unread: dict[str, None] = {}
    for number, entry in enumerate(entries):
        with prefix_errors(f"op {number} of the net, {entry}"):
            entry.record(blobs)
        if not isinstance(entry, _GradientEntry):
            for name in entry.inputs:
                unread.pop(name, None)
            unread.update(dict.fromkeys(entry.outputs))
        else:
            unread.update(
                {dx: None for x, dx in entry.gradients.items() if x in feeds and dx in blobs.now}
            )
    return {name: wrap(blobs[name]) for name in (unread if outputs is None else outputs)}


def _jitted(entries: Sequence[Entry]) -> Jitted:
    function = functools.partial(_record, entries)
    function.__name__ = "Net"  # type: ignore[attr-defined]
    return Jitted(function)


@portable
class Net:
    """Ops over named blobs, which run fused, as a jitted function does."""

    _runs: float | None = None  # If it draws its own keys. A float, since those are not traced.

    def __init__(self) -> None:
        self._entries: tuple[Entry, ...] = ()
        self._jitted = _jitted(())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_jitted": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _jitted=_jitted(state["_entries"]))

    def add(
        self,
        op: str,
        inputs: str | Iterable[str],
        outputs: str | Iterable[str],
        /,
        *,
        backend: str | None = None,
        **attributes: Any,
    ) -> Net:
        """Append an op, and return the net. An output may reuse an earlier blob's name.

        An input may also be given by its parameter's name, as in `lengths="used"`.
        """
        if backend is not None:
            get_backend(backend)
        found, inputs = get_op(op), _names(inputs)
        with prefix_errors(op):
            if found is ops.dropout and "rate" not in attributes:
                return self._add_dropout(inputs, _names(outputs), backend, attributes)
            found.schema.bind(inputs, attributes)
        named = tuple(x for x in found.schema.input_names if isinstance(attributes.get(x), str))
        inputs += _names(map(attributes.pop, named))
        self._append(_OpEntry(found, inputs, _names(outputs), attributes, backend, named))
        return self

    def _add_dropout(
        self, inputs: Names, outputs: Names, backend: str | None, attributes: dict[str, Any]
    ) -> Net:
        is_known = attributes.keys() <= {"ratio", "is_test", "key"}
        if len(inputs) != 1 or len(outputs) not in (1, 2) or not is_known:
            raise ArgumentTypeError(
                "takes one input, gives y and perhaps the mask, and has the attributes ratio, "
                f"is_test and key, got {inputs}, {outputs} and {tuple(attributes)}."
            )
        if not isinstance(key := attributes.get("key"), str | None):
            raise ArgumentTypeError(f"key is the name of a blob to feed, got {type(key).__name__}.")
        entry = _DropoutEntry(*inputs, outputs, len(self._entries), backend, **attributes)
        if not (entry.is_test or entry.key):
            self._runs = self._runs or 0.0
        self._append(entry)
        return self

    def add_gradient_ops(self, losses: str | Iterable[str] | Mapping[str, str]) -> dict[str, str]:
        """Add a blob `<name>_grad` for each that the losses depend on, and map names to those.

        A loss's cotangent is all ones, unless `losses` maps it to the blob that holds it. A name
        that was written twice gets the gradient for its first value. Integers and plain numbers get
        none.
        """
        seeds = dict(losses) if isinstance(losses, Mapping) else dict.fromkeys(_names(losses))
        made = [name for entry in self._entries for name in entry.outputs]
        for name in seeds:
            if name not in made:
                raise UnknownNameError(
                    f"no op of the net makes the blob {name!r}. {hint(name, made)}".strip()
                )
        reached = dict.fromkeys(seeds)
        for entry in reversed(self._entries):
            if any(name in reached for name in entry.outputs):
                reached.update(dict.fromkeys(entry.inputs))
        gradients = {name: f"{name}_grad" for name in reached if name not in seeds}
        self._append(_GradientEntry(seeds, gradients))
        return dict(gradients)

    def _append(self, entry: Entry) -> None:
        self._entries += (entry,)
        self._jitted = _jitted(self._entries)

    def run(
        self, feeds: Mapping[str, Any], outputs: str | Iterable[str] | None = None
    ) -> dict[str, Any]:
        """The named blobs. By default: those that no later op reads, and the feeds' gradients."""
        jitted, arguments = self._bound(feeds, outputs)
        if self._runs is not None:
            if this_thread.trace is not None:
                raise ArgumentValueError(
                    "a traced Dropout would keep one mask for ever. Feed it a key from "
                    'oprt.random, as in net.add("Dropout", "x", "y", key="key").'
                )
            self._runs += 1
        results: dict[str, Any] = jitted(*arguments)
        return results

    def _bound(
        self, feeds: Mapping[str, Any], outputs: Any = None
    ) -> tuple[Jitted, tuple[Any, ...]]:
        if not isinstance(feeds, Mapping):
            raise ArgumentTypeError(f"feeds map blob names to arrays, got {type(feeds).__name__}.")
        # The names go in the structure, where a call compares them fastest.
        names = None if outputs is None else collections.OrderedDict.fromkeys(_names(outputs))
        return self._jitted, (dict(feeds), names, self._runs)

    def __repr__(self) -> str:
        return "\n".join(["Net:", *(f"{at:4}  {entry}" for at, entry in enumerate(self._entries))])
