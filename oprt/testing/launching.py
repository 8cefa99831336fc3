"""Ways to launch an op, of which the last two expose a kernel that is on the wrong stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from oprt import cuda
from oprt.api.run_op import program_for
from oprt.arrays.tensor import Tensor, allocate, copied
from oprt.dtypes import DType
from oprt.graph.ir import Value
from oprt.graph.registry import builtins
from oprt.runtime.dispatch import executable_for
from oprt.runtime.operands import Operands
from oprt.runtime.program import OpProgram
from oprt.specs import ArraySpec
from oprt.testing.subject import Subject

LONG_PAUSE = 100  # In launches' worth of head start: about 10 ms.


def results_of(subject: Subject, inputs: Sequence[Tensor]) -> Sequence[Value]:
    """The shapes and dtypes that the op gives, which takes no backend."""
    return (
        OpProgram(subject.op, [], subject.attributes, None)
        .trace([x._spec for x in inputs])
        .graph.outputs
    )


def prepared(
    subject: Subject, backend: str | None, inputs: Sequence[Tensor], outs: Sequence[Tensor]
) -> Callable[[Any], None]:
    """A function that queues the op's kernels on a stream, with no allocation and no ordering."""
    operands = Operands(
        *program_for(subject.op, tuple(inputs), subject.attributes, backend), None, outs
    )
    executable, numbers = executable_for(operands).resolve(operands.parameters)
    arena = allocate(
        ArraySpec((executable.plan.arena_bytes,), DType.uint8, (1,), inputs[0].device),
        inputs[0]._stream,
    )
    tensors = [*executable.constants, *inputs, *outs, arena]
    return lambda stream: executable.plan.run([each._address for each in tensors], numbers, stream)


def plainly(
    subject: Subject, backend: str, inputs: Sequence[Tensor], outs: Sequence[Tensor]
) -> None:
    subject(*inputs, backend=backend, out=tuple(outs))


def _warm_up(launch: Callable[[Any], None], outs: Sequence[Tensor]) -> None:
    """Compile all that the kernel needs, and put the outputs back as they were."""
    stream, before = outs[0]._stream, list(map(copied, outs))
    assert stream
    launch(stream)
    stream.gpu.synchronize()
    for out, contents in zip(outs, before, strict=True):
        out[...] = contents


def behind_other_work(
    subject: Subject, backend: str, inputs: Sequence[Tensor], outs: Sequence[Tensor]
) -> None:
    """On a side stream, whose inputs arrive only after a pause."""
    from oprt.cuda.timing import timed

    gpu, launch = cuda.gpu(inputs[0].device), prepared(subject, backend, inputs, outs)
    _warm_up(launch, outs)
    side, contents = gpu.new_stream(), list(map(copied, inputs))
    copy = Subject(builtins["Identity"], {})
    fills = [
        prepared(copy, None, [x], [target]) for x, target in zip(contents, inputs, strict=True)
    ]
    for target in inputs:
        target[...] = 0
    gpu.synchronize()

    def work() -> None:
        for queue in (*fills, launch):
            queue(side)

    timed(side, work, LONG_PAUSE)
    gpu.synchronize()


def from_a_graph(
    subject: Subject, backend: str, inputs: Sequence[Tensor], outs: Sequence[Tensor]
) -> None:
    """By replaying a capture. A launch that escaped it has run too early, and is wiped out."""
    from oprt.cuda.graphs import capture

    gpu, launch = cuda.gpu(inputs[0].device), prepared(subject, backend, inputs, outs)
    graphs = []
    _warm_up(launch, outs)
    _warm_up(lambda _: graphs.append(capture(gpu, launch)), outs)
    gpu.synchronize()
    graphs[0].launch(gpu.default_stream)
    gpu.synchronize()
