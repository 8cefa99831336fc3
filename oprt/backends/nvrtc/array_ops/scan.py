"""The kernels for running sums, products and extremes."""

from dataclasses import dataclass
from typing import Any

from oprt.backends.contract import Region
from oprt.backends.nvrtc.array_ops.rows import RowView, new_rows, rows_of
from oprt.backends.nvrtc.array_ops.sequence import LaunchSequence, Pointer, null
from oprt.backends.nvrtc.expressions import literal
from oprt.backends.nvrtc.integers import divisor, power_of_two_from
from oprt.dtypes import DType
from oprt.graph.primitives import Reduction
from oprt.graph.registry import builtins
from oprt.layout import FULL_ALIGNMENT, ceil_div
from oprt.specs import DeviceInfo

THREADS = 256  # As in scan.cuh.
DEPTH = 4  # The packs that a thread takes, unless a warp covers its row with one each.
BUSY_THREADS = 2048  # For each multiprocessor. With a quarter of that, columns are split.
SHORTEST_SEGMENT = 32
JOINS = {
    "add": "ReduceSum",
    "multiply": "ReduceProd",
    "maximum": "ReduceMax",
    "minimum": "ReduceMin",
}


def scan_kernel(region: Region, device: DeviceInfo) -> LaunchSequence:
    (node,) = region.graph.nodes
    (result,), axis = node.outputs, node.argument("axis")
    kernel, length = LaunchSequence(region, device, "scan.cuh"), result.shape[axis]
    x, y = rows_of(kernel, region, axis)
    if node.argument("reverse"):
        x, y = x.reversed(length), y.reversed(length)
    scan = Scan.of(kernel, node.argument("by"), result.dtype.computed_in)
    (scan.columns if y.are_columns else scan.rows)(x, y, result.size // length, length)
    return kernel


@dataclass
class Scan:
    """Adds the launches of a scan to a kernel."""

    kernel: LaunchSequence
    join: str
    total: Pointer  # The type that it carries.
    start: str

    @classmethod
    def of(cls, kernel: LaunchSequence, by: str, dtype: DType) -> "Scan":
        reduction = builtins[JOINS[by]]
        assert isinstance(reduction, Reduction)
        total, start = null(dtype), reduction.start(dtype)
        if dtype.is_floating and by == "add":
            start = -0.0  # Adding 0.0 would change a -0.0.
        if dtype.is_floating and by == "multiply":
            total = Pointer(f"Scaled<{dtype}>", 2 * dtype.itemsize)
        return cls(kernel, JOINS[by], total, f"{total.type}({literal(start, dtype)})")

    def rows(self, x: RowView, y: RowView, count: int, length: int) -> None:
        """A team of threads takes each row, or each tile of a long one. y may be x."""
        width = min(FULL_ALIGNMENT // max(x.base.itemsize, y.base.itemsize), 8)
        depth = 1 if length <= 32 * width else DEPTH
        team = min(power_of_two_from(ceil_div(length, width * depth)), THREADS)
        tiles = ceil_div(length, team * width * depth)
        blocks, chain = ceil_div(count * tiles * team, THREADS), null(DType.int64)
        if tiles > 1:
            words = 1 + blocks * ceil_div(self.total.itemsize, 4)
            chain = self.kernel.reserve(chain, words)
            self._add("clear", ceil_div(words, THREADS), words=chain, count=words)
        self._add(
            f"scan_rows<{width}, {depth}, {self._types(x, y)}>",
            blocks,
            start=self.start,
            x=x,
            y=y,
            rows=count,
            length=length,
            team_bits=team.bit_length() - 1,
            tiles=tiles,
            chain=chain,
        )

    def columns(self, x: RowView, y: RowView, count: int, length: int) -> None:
        """A thread takes each column. Too few are split, and the parts' totals scanned first."""
        segments = BUSY_THREADS * self.kernel.device.multiprocessors // count
        segments = min(segments, length // SHORTEST_SEGMENT)
        segment = ceil_div(length, segments if segments >= 4 else 1)
        segments, totals = ceil_div(length, segment), RowView(self.total)

        def sweep(y: RowView) -> None:
            self._add(
                f"scan_columns<{self._types(x, y)}>",
                ceil_div(count * segments, THREADS),
                start=self.start,
                x=x,
                y=y,
                totals=totals,
                columns=divisor(count),
                length=length,
                segment_length=segment,
            )

        if segments > 1:
            totals = new_rows(self.kernel, self.total, count, segments)
            sweep(RowView(y.base.as_null()))
            self.rows(totals, totals, count, segments)
        sweep(y)

    def _types(self, x: RowView, y: RowView) -> str:
        return f"{self.join}, {self.total.type}, {x.base.type}, {y.base.type}"

    def _add(self, function: str, blocks: int, **arguments: Any) -> None:
        self.kernel.add(function, str(THREADS), blocks, THREADS, **arguments)
