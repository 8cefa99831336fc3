"""The backend of `torch.compile(model, backend="oprt")`.

It takes Dynamo's graph of the forward pass, so that patterns are found before they are
differentiated. `survey` tries each node, `schedule` groups those that oprt can run into segments,
and `stitching` puts them between the rest, which torch runs as they are, under its own autograd.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from oprt.errors import ArgumentValueError, MissingPackageError
from oprt.runtime.collector import collector_paused
from oprt.torch.backend.nodes import example, name_of
from oprt.torch.backend.passes import Mode
from oprt.torch.backend.report import LeftToTorch, Report, listening
from oprt.torch.backend.schedule import Schedule
from oprt.torch.backend.segment import Segment
from oprt.torch.backend.stitching import Stitching
from oprt.torch.backend.survey import is_element, survey

MODES = {
    "default": Mode(),
    "reduce-overhead": Mode(replays=True),
    "max-autotune": Mode(replays=True, tunes=True),
    "max-autotune-no-cudagraphs": Mode(tunes=True),
}


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    if torch.__version__ < "2.7":
        raise MissingPackageError(f"the backend needs torch 2.7 or later, got {torch.__version__}.")
    if (mode := mode or "default") not in MODES:
        raise ArgumentValueError(f"oprt has no mode {mode!r}. Use one of {', '.join(MODES)}.")
    if options:
        raise ArgumentValueError(
            f"oprt takes no options=, got {list(options)}. Use mode=, or call under oprt.options."
        )
    for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False):
        if example(node) is None:
            node.meta["example_value"] = value
    with collector_paused():
        return _compiled(module, MODES[mode])[0]


def _compiled(module: GraphModule, mode: Mode) -> tuple[Callable[..., Any], list[bool]]:
    """With which of its arguments it writes to."""
    found = survey(module.graph)
    schedule = Schedule(module.graph, found.findings)
    regions = [node for node in found.findings if name_of(node) == "tag_activation_checkpoint"]
    written = set[Any]().union(*schedule.written.values())
    for node in regions:
        with found.findings[node].state.entered():
            body, writes = _compiled(getattr(module, node.args[0].target), mode)
        written.update(compress(node.args[1:], writes))
        _checkpoint(node, body, writes)
    stitching = Stitching(module, found, schedule, mode)
    run, steps = stitching.run, list[Segment | LeftToTorch]()
    for step in stitching.steps:
        if isinstance(step, Segment):
            steps.append(step)
        elif _launches(step, schedule) and step not in regions:
            reason = schedule.refusals.get(step, "it depends on no input, and torch needs it")
            steps.append(LeftToTorch(name_of(step), reason))

    def compiled(*args: Any) -> Any:
        results = run(*args)
        if report := listening.report:
            report.add(steps)
        return results

    return compiled, [x in written for x in module.graph.find_nodes(op="placeholder")]


def _checkpoint(node: Node, body: Callable[..., Any], writes: list[bool]) -> None:
    """Dynamo's operator only marks the region. Run as it is, it would save everything."""
    keeps_generator = node.kwargs.get("preserve_rng_state", True)

    def checkpointed(*args: Any) -> Any:
        # It would refuse a saved argument that has changed, as batch norm's buffers do.
        unsaved = dict(compress(enumerate(args), writes))
        return checkpoint(
            lambda *saved: body(*[unsaved.get(at, x) for at, x in enumerate(saved)]),
            *[None if is_written else x for x, is_written in zip(args, writes, strict=True)],
            use_reentrant=False,
            preserve_rng_state=keeps_generator,
        )

    node.target, node.args, node.kwargs = checkpointed, node.args[1:], {}


def _launches(node: Node, schedule: Schedule) -> bool:
    findings = schedule.findings[node]
    is_free = findings.is_number or is_element(node) or (findings.is_view and not findings.refusal)
    return not (is_free or findings.is_bookkeeping)


def report_on(model: Callable[..., Any], args: Any, kwargs: Any) -> Report:
    """It runs the model, and then puts back its buffers and torch's generators."""
    buffers = list(model.buffers()) if isinstance(model, torch.nn.Module) else []
    before = [x.clone() for x in buffers]
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    outer, listening.report = listening.report, (report := Report())
    try:
        with torch.random.fork_rng(gpus):
            torch.compile(model, backend=compile_graph)(*args, **kwargs)
    finally:
        listening.report = outer
        for buffer, old in zip(buffers, before, strict=True):
            buffer.data.copy_(old)
    return report
