"""Attention's `lengths` and `starts`, as the ragged arrays that cuDNN takes.

Each item or document is then a sequence of its own, and cuDNN reads nothing outside of it.
"""

import math
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oprt.backends.cudnn.graph import Operand
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.layout import FULL_ALIGNMENT, WORKSPACE_ALIGNMENT, rounded_up

HEADERS, SOURCE = Path(__file__).parent, '#include "sequences.cuh"\n'
GRADIENTS = ("dq", "dk", "dv")
RAGGED = ("q", "k", "v", "result", "logsumexp", "dy", *GRADIENTS)
THREADS, CLEARING_BLOCKS = 256, 1024


class Sequences:
    """`operands` become ragged. The `tables` must lie in order, `pitch` bytes apart."""

    def __init__(self, operands: dict[str, Operand], capability: tuple[int, int]) -> None:
        self._given = "starts" if "starts" in operands else "lengths"
        documents = operands[self._given].shape[1] - 1
        batch, _, queries, _ = operands["q"].shape
        count, self._capability = batch * max(documents, 1), capability
        self._dense = {name: operands[name] for name in RAGGED if name in operands}
        self.pitch = rounded_up(8 * (count + 1), WORKSPACE_ALIGNMENT)
        self._settings = [count, documents, queries, self.pitch, len(self._dense)]
        self.tables = [_table(f"{each} counts", DType.int32, count) for each in ("query", "key")]
        for name, dense in self._dense.items():
            self.tables.append(offsets := _table(f"{name} offsets", DType.int64, count + 1))
            operands[name] = dense._replace(shape=(count, *dense.shape[1:]), offsets=offsets.name)
            span = max(map(operator.mul, dense.shape, dense.strides))
            self._settings += [dense.strides[0] if batch > 1 else span, dense.strides[2]]
        self._settings += [0, 0] * (len(RAGGED) - len(self._dense))
        # cuDNN's workspace holds arrays that lie as these do, and it sizes them by their rows.
        self.total_rows = max(
            math.ceil((batch - 1) * dense.strides[0] / dense.strides[2]) + dense.shape[2]
            for name, dense in self._dense.items()
            if name in ("logsumexp", *GRADIENTS) or "dy" not in operands
        )
        if not all(_has_heads_inside(operands[name]) for name in GRADIENTS if name in operands):
            raise Unsupported("cuDNN writes ragged gradients only with the heads inside the rows")
        if "dq" in operands and operands["dq"].strides != operands["q"].strides:
            raise Unsupported("cuDNN finds a ragged dq by q's offsets, so they must lie alike")
        written = GRADIENTS if "dy" in operands else ("result",)
        self._cleared = () if documents else written

    def load(self) -> None:
        from oprt.cuda.compiler import load_module
        from oprt.cuda.launching import launcher

        self._module = load_module(SOURCE, self._capability, HEADERS)

        def launch_of(entry: str, grid: tuple[int, int], settings: list[int]) -> Any:
            kernel = self._module.get_kernel(entry)
            return launcher(kernel, grid, (THREADS, 1), [DType.int64] * 2, settings)

        blocks = self._settings[0] // THREADS + 1
        self._fill = launch_of("oprt_SequenceTables", (blocks, 1), self._settings)
        self._clears = {
            name: launch_of("oprt_ClearUnused", *_clearing(self._dense[name]))
            for name in self._cleared
        }

    def fill_tables(self, addresses: Mapping[str, int], stream: Any) -> None:
        self._fill([addresses[self._given]], (), (), addresses[self.tables[0].name], stream)

    def clear_unused(self, addresses: Mapping[str, int], stream: Any) -> None:
        """cuDNN writes no gradient past an item's length, and nothing if that is 0."""
        for name, clear in self._clears.items():
            clear([addresses[self._given]], (), (), addresses[name], stream)


def _has_heads_inside(array: Operand) -> bool:
    return 1 in array.shape[1:3] or array.strides[1] < array.strides[2]


def _table(name: str, dtype: DType, count: int) -> Operand:
    return Operand(name, dtype, (count, 1, 1, 1), (1, 1, 1, 1))


def _clearing(array: Operand) -> tuple[tuple[int, int], list[int]]:
    """The grid, and the kernel's settings."""
    (batch, heads, rows, width), at_once = array.shape, FULL_ALIGNMENT // array.dtype.itemsize
    width, *strides = (count // at_once for count in (width, *array.strides[:3]))
    blocks = min(math.ceil(heads * rows * width / THREADS), math.ceil(CLEARING_BLOCKS / batch))
    return (batch, blocks), [array.name in ("dk", "dv"), heads, rows, width, *strides]
