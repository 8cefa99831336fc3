"""What each node of Dynamo's graph does, and whether oprt can do it. Each is tried by itself."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from oprt.arrays import torch_internals as internals
from oprt.arrays.torch import PLAIN_TYPES
from oprt.errors import OprtError, Unsupported
from oprt.graph import tracing
from oprt.graph.closure import Closure
from oprt.runtime.program import Snapshots
from oprt.torch import dynamo
from oprt.torch.backend.conversion import Conversions, kind_of
from oprt.torch.backend.nodes import (
    SYMBOLIC,
    Form,
    arguments_of,
    example,
    function_of,
    name_of,
    present_value,
    tensors_in,
)
from oprt.torch.backend.recorder import share_memory
from oprt.torch.backend.state import State

NUMBERS = (int, float, bool, torch.Size, *SYMBOLIC)
SIZE_QUERIES = frozenset({"size", "numel", "dim", "stride", "getattr", "sym_size", "sym_numel"})
# Dynamo's example of their tensor shows it as it is afterwards, even to the nodes before them.
REFORMING = {
    *("as_strided_", "detach_", "requires_grad_", "resize_", "resize_as_", "set_", "squeeze_"),
    *("swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"),
}
# Autograd must see every use of their tensor.
OBSERVING = frozenset({"register_hook", "retain_grad", "grad", "backward"})


@dataclass(frozen=True)
class Findings:
    state: State
    refusal: str | None = None  # Why oprt cannot run it.
    is_opaque: bool = False  # It may do anything, to any memory that it can reach.
    is_bookkeeping: bool = False
    is_number: bool = False  # It is arithmetic on sizes, or asks for one.
    is_view: bool = False  # Its results all share their arguments' memory, and it writes nothing.
    is_writable: bool = True  # Whether a write to such a view can be passed on.
    is_random: bool = False
    keys: int = 0
    # These three are positions in its `all_input_nodes`.
    shares: Sequence[int] = ()
    writes: Sequence[int] = ()
    returns: int | None = None  # As `x.add_(1)` returns x.


@dataclass
class Survey:
    entry: State
    findings: dict[Node, Findings] = field(default_factory=dict)
    # Those that change the state, if the graph leaves it changed. No node depends on them.
    state_changes: list[Node] = field(default_factory=list)


def survey(graph: Graph) -> Survey:
    found = Survey(State.current())
    untouchable, known = _untouchable(graph), dict[Any, Findings]()
    results: dict[Node, Any] = {}
    transforms = int(internals.are_transforms_active())
    try:
        for node in graph.nodes:
            if node.op in ("placeholder", "get_attr", "output"):
                continue
            name, state = name_of(node), State.current()
            if internals.changes_state(node.target):
                args, kwargs = arguments_of(node, results)
                results[node] = node.target(*args, **kwargs)
                found.state_changes.append(node)
                continue
            transforms += internals.enters_transform(name)
            if refusal := "it is under torch.func" if transforms else untouchable.get(node):
                found.findings[node] = Findings(state, refusal, is_opaque=True)
            else:
                found.findings[node] = _findings(node, state, known)
            transforms -= internals.leaves_transform(name)
        if State.current() == found.entry:
            found.state_changes.clear()
    finally:
        found.entry.restore()
    return found


def _untouchable(graph: Graph) -> dict[Node, str]:
    reasons = {}
    for node in graph.nodes:
        if (name := name_of(node)) in REFORMING or "out" in node.kwargs:
            changed = tensor_nodes(node.kwargs.values() if "out" in node.kwargs else node.args[:1])
            tensors = {id(example(each)) for each in changed}  # `x.add_(1)` is x by another name.
            for each in [node, *(x for x in graph.nodes if id(example(x)) in tensors)]:
                reason = f"{name} may change its tensor's sizes, strides or history"
                reasons.update(dict.fromkeys([each, *each.users], reason))
        elif name in OBSERVING:
            reasons.update(dict.fromkeys(node.all_input_nodes, f"{name} watches its result"))
    for node in reversed(graph.nodes):
        if node in reasons and is_element(node):  # It comes from the side that made its tuple.
            reasons.setdefault(node.args[0], reasons[node])
    return reasons


def tensor_nodes(arguments: Iterable[Any]) -> list[Node]:
    found: list[Node] = []
    torch.fx.node.map_arg(tuple(arguments), found.append)
    return [node for node in found if tensors_in(example(node))]


def _findings(node: Node, state: State, known: dict[Any, Findings]) -> Findings:
    inputs, result = node.all_input_nodes, example(node)
    if internals.is_bookkeeping(node.target):
        return Findings(state, "it is a check or a hint", is_bookkeeping=True)
    is_oprts = node.target is dynamo.tensors_of_call
    if not (is_oprts or node.op == "call_method" or internals.is_torchs_own(node.target)):
        return Findings(state, "it is none of torch's own functions", is_opaque=True)
    if is_element(node):
        return Findings(state)
    if not all(map(_is_plain, tensors_in([result, *map(example, inputs)]))):
        return Findings(state, "its tensors are not plain and dense", is_opaque=True)
    if node.kwargs.get("requires_grad"):
        return Findings(state, "it makes a leaf", is_opaque=True)
    forms = [_form(example(each)) for each in inputs]
    if isinstance(result, NUMBERS) and (
        name_of(node).partition(".")[0] in SIZE_QUERIES or not tensor_nodes(inputs)
    ):
        refusal = "a size depends on the data" if None in forms else None
        return Findings(state, refusal, is_number=True)
    if None in forms:
        return Findings(state, "a size or a number depends on the data", is_opaque=True)
    if (key := kind_of(node, state, forms)) not in known:
        known[key] = _tried(node, state, forms)
    findings = known[key]
    written = [example(inputs[at]) for at in findings.writes]
    if not state.follows_gradients and any(x.requires_grad for x in written):
        return replace(findings, refusal="it hides a write from autograd")
    if isinstance(result, tuple | list) and not all(map(is_element, node.users)):
        return replace(findings, refusal="its results are used as one tuple")
    return findings


def is_element(node: Node) -> bool:
    """Whether it picks one of another node's results."""
    if node.target is not operator.getitem or not isinstance(node.args[0], Node):
        return False
    whole = example(node.args[0])
    return not isinstance(whole, (torch.Tensor, *NUMBERS)) and isinstance(node.args[1], int)


def _is_plain(tensor: Any) -> bool:
    if type(tensor) not in (internals.FakeTensor, *PLAIN_TYPES) or tensor.is_nested:
        return False
    is_subclass = getattr(tensor, "pytype", None) not in (None, *PLAIN_TYPES)
    is_lazy = tensor.is_neg() or tensor.is_conj()
    return tensor.layout is torch.strided and not (is_subclass or is_lazy)


def _form(value: Any) -> Any:
    """A tensor's form or a number's value, if that is known."""
    if isinstance(value, torch.Tensor):
        form = Form.of(value)
        return None if None in form.shape + form.strides else form
    if isinstance(value, torch.Size):
        sizes = tuple(map(present_value, value))
        return None if None in sizes else torch.Size(sizes)
    return present_value(value) if isinstance(value, NUMBERS) else None


def _tried(node: Node, state: State, forms: list[Any]) -> Findings:
    try:
        with tracing.recording_into(tracing.Trace(Closure(Snapshots().of))):
            conversion = Conversions({}).of(node, state, forms)
    except Unsupported as refusal:
        return replace(_watched(node, state, forms), refusal=str(refusal))
    except OprtError:
        raise
    except Exception as error:  # Dynamo could, but it has symbols for what depends on the data.
        return Findings(state, f"torch cannot run it without data: {error!r:.80}", is_opaque=True)
    results, writes = conversion.results, conversion.writes
    if not (results or writes):
        return Findings(state, "it gives no tensor", is_opaque=True)
    views = [each for each in results if each.parent is not None]
    is_view = len(views) == len(results) and not writes
    returns = next((x.parent for x in views if x.parent in writes and not x.steps), None)
    return Findings(
        state,
        "only some of its results are views" if views and not is_view and returns is None else None,
        is_view=is_view,
        is_writable=all(step.write for each in views for step in each.steps),
        keys=conversion.keys,
        shares=[each.parent for each in results if each.parent is not None],
        writes=writes,
        returns=returns,
    )


class _Watcher(internals.TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.written: list[Any] = []
        self.is_random = False

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for at, each in enumerate(internals.parameters_of(operator)):
            # Batch norm's schema does not admit to changing its running statistics.
            if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_"):
                given = args[at] if at < len(args) else (kwargs or {}).get(each.name)
                self.written += tensors_in(given)
        self.is_random |= torch.Tag.nondeterministic_seeded in operator.tags
        return operator(*args, **kwargs or {})


def _watched(node: Node, state: State, forms: list[Any]) -> Findings:
    """What it does when torch runs it."""
    try:
        with state.entered(), internals.FakeTensorMode():
            given = [x.empty() if isinstance(x, Form) else x for x in forms]
            args, kwargs = arguments_of(node, dict(zip(node.all_input_nodes, given, strict=True)))
            with _Watcher() as watcher:
                result = function_of(node)(*args, **kwargs)
    except Exception:
        return Findings(state, is_opaque=True)
    shares, writes = (
        [at for at, x in enumerate(given) if share_memory(tensors_in(x), tensors)]
        for tensors in (tensors_in(result), watcher.written)
    )
    returns = next((at for at in writes if given[at] is result), None)
    return Findings(
        state, is_random=watcher.is_random, shares=shares, writes=writes, returns=returns
    )
