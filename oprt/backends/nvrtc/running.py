"""The running results of a reduction's kernel, and the lines that declare and finish them."""

from collections import defaultdict

from oprt.backends.loop_nest import LoopNest
from oprt.backends.nvrtc.expressions import literal
from oprt.graph.ir import Node, Value
from oprt.graph.primitives import Moment, Reduction


class Running:
    """That of one reduction. `names` has the variable for each total that it gives."""

    registers = 1  # For each lane.

    def __init__(self, names: dict[Node, str]) -> None:
        self.names = names
        self.node, self.name = next(iter(names.items()))
        self.dtype = self.node.outputs[0].dtype.computed_in
        self.type, self.bytes, self.joined = str(self.dtype), self.dtype.itemsize, self.name

    def over_terms(self, lanes: str = "Walker::lanes") -> str:
        op = self.node.op
        assert isinstance(op, Reduction)
        start = literal(op.start(self.dtype), self.dtype)
        return f"Running<{op.name}, {self.type}, {lanes}> {self.name}_running({start});"

    def over_parts(self) -> str:
        return self.over_terms()

    def posted(self, number: int) -> list[str]:
        return [f"walk.post({number}, {self.name}_running);"]

    def totals(self, number: int) -> list[str]:
        return [f"const auto {self.joined} = walk.total({number}, {self.name}_running);"]


class RunningMoments(Running):
    """An array's mean and squared deviations share one. moments.cuh has its type."""

    registers = 3

    def __init__(self, names: dict[Node, str]) -> None:
        super().__init__(names)
        self.type, self.bytes = f"Moments<{self.dtype}>", 4 * self.dtype.itemsize
        self.joined = f"{self.name}_moments"

    def over_terms(self, lanes: str = "Walker::lanes") -> str:
        return f"RunningMoments<{self.dtype}, {lanes}> {self.name}_running;"

    def over_parts(self) -> str:
        return f"Running<ReduceMoments, {self.type}, Walker::lanes> {self.name}_running({{}});"

    def posted(self, number: int) -> list[str]:
        return [f"{self.name}_running.close();", *super().posted(number)]

    def totals(self, number: int) -> list[str]:
        lines = super().totals(number)
        for node, name in self.names.items():
            assert isinstance(node.op, Moment)
            part = "mean" if node.op.is_mean else "squared_deviations"
            lines.append(f"const auto {name} = {self.joined}.{part}();")
        return lines


def running_results(nest: LoopNest) -> list[Running]:
    shared: dict[Value | Node, dict[Node, str]] = defaultdict(dict)
    for at, node in enumerate(nest.reductions):
        shared[node.inputs[0] if isinstance(node.op, Moment) else node][node] = f"t{at}"
    return [
        (Running if isinstance(x, Node) else RunningMoments)(each) for x, each in shared.items()
    ]
