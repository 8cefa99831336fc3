"""A node of Dynamo's graph as a small graph of oprt's. Alike nodes, as in layers, share one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from oprt.graph import tracing
from oprt.graph.ir import Graph, Value
from oprt.torch import dynamo
from oprt.torch.aten.views import Step
from oprt.torch.backend.contents import Contents
from oprt.torch.backend.nodes import Form, arguments_of, leaves, mapped, meets_gradients
from oprt.torch.backend.recorder import Recorder, readable
from oprt.torch.backend.state import State


@dataclass(frozen=True)
class Held:
    """A tensor in a trace."""

    form: Form
    contents: Contents


@dataclass(frozen=True)
class Result:
    """One of the graph's outputs, unless it is a view of the argument at `parent`."""

    form: Form
    parent: int | None = None
    steps: tuple[Step, ...] = ()


@dataclass(frozen=True)
class Conversion:
    """Arguments are counted as in the node's `all_input_nodes`.

    The graph takes the tensors and then the keys. It gives the new contents of those that it
    `writes`, and then the new tensors.
    """

    graph: Graph
    result: Any  # With a `Result` for each tensor.
    writes: list[int]
    keys: int

    @property
    def results(self) -> list[Result]:
        return leaves(self.result, Result)

    def applied(self, arguments: list[Any], keys: Iterator[Value]) -> Any:
        tensors = [x.contents.value for x in arguments if isinstance(x, Held)]
        outputs = iter(tracing.inline(self.graph, [*tensors, *itertools.islice(keys, self.keys)]))
        for at in self.writes:
            arguments[at].contents.write(next(outputs))

        def held(result: Result) -> Held:
            if result.parent is None:
                return Held(result.form, Contents(next(outputs)))
            return Held(result.form, arguments[result.parent].contents.view(result.steps))

        return mapped(held, self.result, Result)


class Conversions:
    """For one trace. `floats` has the scalar that each float stands for, if it may change."""

    def __init__(self, floats: Mapping[float, Value], follows_gradients: bool = True) -> None:
        self._floats, self._follows_gradients = floats, follows_gradients
        self._known: dict[Any, Conversion] = {}

    def of(self, node: Node, state: State, forms: list[Any]) -> Conversion:
        """`forms` has each argument's form or number. `Unsupported` says that torch must run it."""
        if node.target is dynamo.tensors_of_call:  # A user's formula may read a variable.
            return self._converted(node, state, forms)
        if (key := kind_of(node, state, forms)) not in self._known:
            self._known[key] = self._converted(node, state, forms)
        return self._known[key]

    def _converted(self, node: Node, state: State, forms: list[Any]) -> Conversion:
        is_followed = self._follows_gradients and meets_gradients(node)
        recorder = Recorder(node, state, self._floats, meets_gradients=is_followed)
        result, writes = None, list[int]()
        inputs = {
            at: Value(x.shape, readable(x.dtype))
            for at, x in enumerate(forms)
            if isinstance(x, Form)
        }

        def record(*_: Value) -> list[Value]:
            nonlocal result
            given = {at: Contents(value) for at, value in inputs.items()}
            places, made = {contents: at for at, contents in given.items()}, []

            def described(tensor: Any) -> Result:
                contents = recorder.contents(tensor)
                if contents.base in places:
                    return Result(Form.of(tensor), places[contents.base], contents.steps)
                made.append(contents.value)
                return Result(Form.of(tensor))

            arguments = [
                recorder.holding(x, given[at]) if at in given else x for at, x in enumerate(forms)
            ]
            result = mapped(described, recorder.run(arguments))
            writes.extend(at for at, contents in given.items() if contents in recorder.written)
            return [*(given[at].value for at in writes), *made]

        graph = tracing.trace(record, tuple(inputs.values()))
        graph = replace(graph, inputs=(*graph.inputs, *recorder.keys))
        return Conversion(graph, result, writes, len(recorder.keys))


def kind_of(node: Node, state: State, forms: list[Any]) -> Any:
    """Equal for nodes that do the same. The text tells 1 from 1.0, and holds slices and lists."""
    places = {each: ("argument", at) for at, each in enumerate(node.all_input_nodes)}
    text = repr((arguments_of(node, places), [x for x in forms if not isinstance(x, Form)]))
    tensors = tuple([x if isinstance(x, Form) else None for x in forms])
    return node.target, state, meets_gradients(node), text, tensors
