"""A large matmul with an odd size, as a few that cuBLASLt runs at full speed and some thin ones.

Its quick kernels need each matrix's rows to start and end at multiples of 16 bytes. The others are
several times slower.

A sum's remainder goes to the workspace, and the bulk adds it from there. Asked to add in place,
cuBLASLt rounds its own sums first, and a remainder below half an ulp would always be lost.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from oprt.backends.contract import Kernel, Region
from oprt.backends.cublaslt.binding import Epilogue
from oprt.backends.cublaslt.epilogue import Matmul
from oprt.backends.cublaslt.geometry import Geometry, Matrix, as_stored
from oprt.backends.cublaslt.kernel import MatmulKernel
from oprt.errors import Unsupported
from oprt.graph.ir import Graph, Value
from oprt.graph.primitives import wants_aligned_rows
from oprt.layout import FULL_ALIGNMENT, WORKSPACE_ALIGNMENT, Layout, alignment_of, rounded_up

ALIGNED = FULL_ALIGNMENT // 2  # In elements.
# The least rows and elements of each of the interleaved matmuls, for it to fill the GPU.
INTERLEAVED_ROWS, INTERLEAVED_SIZE = 512, 2**23
AXES = {"a": "mk", "b": "kn", "result": "mn", "addend": "mn", "aux": "mn"}
SUMMED = {Epilogue.BGRADA: "n", Epilogue.BGRADB: "m"}  # The axis that the vector lies along.

Box = dict[str, range]  # Positions along "m", "n" and "k".


class Piece(NamedTuple):
    """One call. `sources` has each of its operands as an array of the whole, and a byte offset.

    The array is None for the remainder of a sum.
    """

    kernel: MatmulKernel
    sources: list[tuple[Value | None, int]]
    staged: int  # The bytes of a bias that is first copied to the workspace, to be aligned.


def in_pieces(region: Region, matmul: Matmul, geometry: Geometry) -> Kernel | None:
    """None where one call is as good."""
    matrices, (k, n) = geometry.matrices, matmul.b.shape[-2:]
    if not wants_aligned_rows(region.graph.nodes[0]) or geometry.batch * len(geometry.offsets) > 1:
        return None
    if not (_is_aligned(matrices["a"]) and _is_aligned(matrices["b"])):
        return None
    whole = {"m": range(matmul.result.size // n), "n": range(n), "k": range(k)}
    if is_aligned := all(map(_is_aligned, matrices.values())):
        boxes = _bulk_and_remainders(whole, matrices)
    else:
        boxes = list(_interleaved(whole, matmul, matrices))
    if len(boxes) == 1:
        return None
    remainder_bytes = 0
    if (bulk := boxes[-1])["k"] != whole["k"]:
        is_rounded_early = matmul.addend is not None and matmul.result.dtype.is_half
        if is_rounded_early or matmul.epilogue in (*SUMMED, Epilogue.DGELU):
            raise Unsupported("its epilogue needs all of an odd sum at once")
        height, width = len(bulk["m"]), len(bulk["n"])
        matrices = matrices | {"remainder": Matrix(width, height, width, False, 0, FULL_ALIGNMENT)}
        remainder_bytes = height * width * matmul.result.dtype.itemsize
    pieces = [_piece(region, matmul, matrices, box) for box in boxes]
    kernel = PiecewiseKernel(region, pieces, remainder_bytes)
    if is_aligned:  # Interleaved pieces overlap, and would add the addend twice.
        kernel.in_place = MatmulKernel(region, matmul, geometry).in_place
    return kernel


def _is_aligned(matrix: Matrix) -> bool:
    return matrix.alignment == FULL_ALIGNMENT and matrix.leading % ALIGNED == 0


def _bulk_and_remainders(whole: Box, matrices: dict[str, Matrix]) -> list[Box]:
    """Where rows start aligned but end short. A remainder is never a lone row or column."""
    boxes, bulk = [], whole
    contiguous = {AXES[role][not matrix.transposed] for role, matrix in matrices.items()}
    for axis in "mnk":
        if axis in contiguous and (size := len(whole[axis])) % ALIGNED:
            end = size - size % ALIGNED - ALIGNED
            boxes.append(bulk | {axis: range(end, size)})
            bulk = bulk | {axis: range(end)}
    return [*boxes, bulk]


def _interleaved(whole: Box, matmul: Matmul, matrices: dict[str, Matrix]) -> Iterator[Box]:
    """For a result whose rows do not start aligned, as a dense one of odd width.

    Every eighth row is off by as much. Those rows are an aligned matrix, less a few columns at each
    end, which two thin matmuls supply.
    """
    result, (m, n, k) = matrices["result"], map(len, whole.values())
    period = ALIGNED // math.gcd(ALIGNED, result.leading)
    written = [matrix for role, matrix in matrices.items() if AXES[role] == "mn"]
    are_alike = all(each == result for each in written) and result.alignment == FULL_ALIGNMENT
    lie_along_k = matrices["b"].transposed and not matrices["a"].transposed and not k % ALIGNED
    is_large = m // period >= max(INTERLEAVED_ROWS, INTERLEAVED_SIZE // n)
    if not (are_alike and lie_along_k and is_large) or matmul.epilogue in SUMMED:
        awkward = [getattr(matmul, role) for role, x in matrices.items() if not _is_aligned(x)]
        raise Unsupported("its quick kernels need aligned rows", unless_dense=awkward)
    width = n - n % ALIGNED - ALIGNED
    yield whole | {"n": range(ALIGNED)}
    yield whole | {"n": range(width, n)}
    for first in range(period):
        start = -first * result.leading % ALIGNED
        yield whole | {"m": range(first, m, period), "n": range(start, start + width)}


def _piece(region: Region, whole: Matmul, matrices: dict[str, Matrix], box: Box) -> Piece:
    """A sum's remainder goes first, with the addend. Its bulk adds to that, with the epilogue."""
    roles = {role: role for role in matrices if role in AXES}
    epilogue, vector = whole.epilogue, whole.vector
    if box["k"].start:
        epilogue, vector = Epilogue.DEFAULT, None
        roles.pop("aux", None)
        roles["result"] = "remainder"
    elif box["k"].stop < whole.a.shape[-1]:
        roles["addend"] = "remainder"

    values, own, sources, staged = {}, {}, [], 0
    for role, source in roles.items():
        rows, columns = (box[axis] for axis in AXES[role])
        array = getattr(whole, source, None)
        dtype = (whole.result if array is None else array).dtype
        own[role], offset = _window(matrices[source], rows, columns, dtype.itemsize)
        values[role] = Value((len(rows), len(columns)), dtype)
        sources.append((array, offset))
    layouts = {}
    if vector is not None:
        taken = box[SUMMED.get(epilogue, "n")]
        sources.append((vector, offset := taken.start * vector.dtype.itemsize))
        alignment = alignment_of(region.layouts[vector].alignment, offset)
        if alignment < FULL_ALIGNMENT and epilogue not in SUMMED:
            staged, alignment = len(taken) * vector.dtype.itemsize, FULL_ALIGNMENT
        values["vector"] = Value((len(taken),), vector.dtype)
        layouts[values["vector"]] = Layout((1,), alignment)
    for role, matrix in own.items():
        layouts[values[role]] = Layout(_strides(matrix), matrix.alignment)
    part = replace(region, graph=Graph(tuple(values.values()), (), ()), layouts=layouts)
    geometry = Geometry(own, 1, [dict.fromkeys(own, 0)])
    return Piece(MatmulKernel(part, Matmul(epilogue=epilogue, **values), geometry), sources, staged)


def _strides(matrix: Matrix) -> tuple[int, int]:
    return (1, matrix.leading) if matrix.transposed else (matrix.leading, 1)


def _window(matrix: Matrix, rows: range, columns: range, itemsize: int) -> tuple[Matrix, int]:
    """With its offset in bytes."""
    down, across = _strides(matrix)
    stored = as_stored(len(rows), len(columns), down * rows.step, across)
    assert stored
    offset = (rows.start * down + columns.start * across) * itemsize
    return Matrix(*stored, 0, alignment_of(matrix.alignment, offset)), offset


class PiecewiseKernel(Kernel):
    """Its workspace has a staged bias, then a sum's remainder, and then what a call needs."""

    def __init__(self, region: Region, pieces: list[Piece], remainder_bytes: int) -> None:
        self.pieces = pieces
        arrays = (*region.graph.inputs, *region.graph.outputs, None)
        self._places = {array: at for at, array in enumerate(arrays)}
        self._staging_bytes = rounded_up(max(piece.staged for piece in pieces), WORKSPACE_ALIGNMENT)
        self._own_bytes = self._staging_bytes + rounded_up(remainder_bytes, WORKSPACE_ALIGNMENT)
        self.source = f"{len(pieces)} calls of {pieces[-1].kernel.source}"

    def load(self, device: str) -> None:
        from oprt.cuda.transfer import queue_copy

        self._copy = queue_copy
        for piece in self.pieces:
            piece.kernel.load(device)
        most = max(piece.kernel.workspace_bytes for piece in self.pieces)
        self.workspace_bytes = self._own_bytes + most

    def launch(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        addresses = [*inputs, *outputs, workspace + self._staging_bytes]
        for kernel, sources, staged in self.pieces:
            own = [addresses[self._places[value]] + offset for value, offset in sources]
            if staged:
                self._copy(workspace, own[-1], staged, stream.handle)
                own[-1] = workspace
            kernel.launch(own, (), (), workspace + self._own_bytes, stream)
