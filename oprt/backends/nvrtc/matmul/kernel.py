"""The source and the launch of a matmul with its epilogue."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from oprt.backends.contract import Kernel
from oprt.backends.nvrtc.cpp import HEADERS, braced, call, templated
from oprt.backends.nvrtc.matmul.convolution import read_convolution
from oprt.backends.nvrtc.matmul.convolution_tilings import convolution_drawback, convolution_tilings
from oprt.backends.nvrtc.matmul.estimates import drawback_of
from oprt.backends.nvrtc.matmul.problem import Access, Im2col, Matrix, Problem, read_problem
from oprt.backends.nvrtc.matmul.tilings import Tiling, tilings_for
from oprt.backends.nvrtc.source import Source
from oprt.graph.ir import Value
from oprt.layout import Shape, Strides
from oprt.sliding import Slides, places_in
from oprt.specs import DeviceInfo

# As in matmul.cuh and epilogue.cuh.
SQUARE_ROWS, PIECE_ROWS = 64, 16


class Boxes(NamedTuple):
    """What `tensor_map` needs besides an address. The axes run from the outermost."""

    shape: Shape
    strides: Strides
    rows: int
    slides: Slides = ()


class MatmulKernel(Kernel):
    """It launches the first of its tilings.

    The others are compiled with it, and sizes and strides are arguments, so that one module
    serves every M.
    """

    def __init__(self, problem: Problem, tilings: Sequence[Tiling], device: DeviceInfo) -> None:
        # The problem is not kept: its copy of the formula would be a third of a plan's objects.
        self._region, self._device = problem.region, device
        self._is_convolution = problem.is_convolution
        self.tiling = tiling = tilings[0]
        self._mapped = _mapped_factors(problem, tiling)
        self._pointed: list[Value] = []
        self._grid, self._block = (tiling.grid(problem, device), 1, 1), (tiling.threads, 1, 1)
        judge = convolution_drawback if problem.is_convolution else drawback_of
        self.drawback = judge(problem, tiling, device)

        header = "convolution.cuh" if problem.is_convolution else "matmul.cuh"
        source = Source(problem.epilogue, header)
        sizes = braced(*(source.integer(name, getattr(problem, name)) for name in "mnk"))
        formula, _ = source.formula("formula", problem.epilogue.sweeps[0], {})
        self._tiled_inputs = sum(access is Access.TiledInput for _, access in problem.operands)
        operands = [self._operand(source, *operand) for operand in problem.operands]
        body = [*formula, *call("multiply(tiles, maps, formula", operands)]
        entries = {each: _add_entry(source, problem, each, sizes, body) for each in sorted(tilings)}
        self._entry = entries[tiling]
        maps = f"const __grid_constant__ TensorMaps<{len(self._mapped)}> maps"
        self.source: str = source.text(self._pointed, maps)
        self.scalars = [scalar for _, scalar in source.expressions.scalars]
        self._numbers = tuple(source.numbers.values())

    def _operand(self, source: Source, matrix: Matrix, access: Access) -> str:
        value = matrix.value
        pointer, types = source.pointer(value), str(value.dtype)

        def stride(name: str) -> str:
            step = getattr(matrix, name)
            return str(step) if step in (0, 1) else source.number(f"{pointer}_{name}", step)

        if access in (Access.TiledInput, Access.TiledOutput):
            fields = [f"maps.of[{len(self._mapped)}]"]
            self._mapped.append(_mapped(matrix, PIECE_ROWS))
            if access is Access.TiledInput and self._tiled_inputs > 1:
                types += ", 1"  # A second piece ahead would cost the ring a stage.
        elif access is Access.Iota:
            fields = [source.start(value), stride("down"), stride("across")]
        else:
            self._pointed.append(value)
            if access is Access.RowVector:
                fields = [pointer, stride("across"), "int(n)"]
            else:
                fields = [pointer, stride("down"), stride("across"), "{int(m), int(n)}"]
            if runs := matrix.runs:
                sizes = runs.size, matrix.rows // runs.size
                between = source.number(f"{pointer}_between", runs.strides[0])
                fields[1] = braced(source.space_fields(pointer, sizes), between, fields[1])
                types += ", Runs"
        return f"{access.name}<{types}>{braced('{}', *fields)}"

    def load(self, device: str) -> None:
        from oprt.cuda.compiler import load_module
        from oprt.cuda.launching import binder
        from oprt.cuda.tensor_maps import MAP_BYTES, tensor_map

        graph = self._region.graph
        positions = {value: at for at, value in enumerate(graph.inputs + graph.outputs)}
        self._pointers = [positions[value] for value in self._pointed]
        self._tensor_map = tensor_map
        self._maps = [(positions[value], boxes) for value, boxes in self._mapped]
        letters = ["q"] * len(self._pointers) + [scalar.dtype.letter for scalar in self.scalars]
        letters += ["q"] * (1 + len(self._numbers)) + [f"{MAP_BYTES * len(self._maps)}s"]
        module = load_module(self.source, self._device.capability, HEADERS)
        self._bind = binder(module, self._entry, letters, is_dependent=True)
        self._loaded_on = device

    def alternatives(self) -> Sequence[Kernel]:
        problem = (read_convolution if self._is_convolution else read_problem)(self._region)
        choose = convolution_tilings if self._is_convolution else tilings_for
        tilings = choose(problem, self._device)[1:]
        others = [MatmulKernel(problem, [each], self._device) for each in tilings]
        for other in others:
            other.load(self._loaded_on)
        return others

    def launch(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        addresses = [*inputs, *outputs]
        pointers = [addresses[at] for at in self._pointers]
        maps = b"".join([self._tensor_map(addresses[at], *boxes) for at, boxes in self._maps])
        arguments = [*pointers, *scalars, workspace, *self._numbers, maps]
        self._bind(self._grid, self._block, self.tiling.shared_bytes, stream, arguments)()


def _mapped(matrix: Matrix, rows: int) -> tuple[Value, Boxes]:
    return matrix.value, Boxes((matrix.rows, matrix.columns), (matrix.down, 1), rows)


def _mapped_factors(problem: Problem, tiling: Tiling) -> list[tuple[Value, Boxes]]:
    bs = [_mapped(b.stored, SQUARE_ROWS // tiling.blocks_down) for b in problem.bs]
    if not (im2col := problem.im2col):
        rows = problem.m if tiling.is_cut_short(problem) else SQUARE_ROWS // tiling.blocks_across
        return [_mapped(problem.a.stored, rows), *bs]
    ((w, tap),), rows = bs, tiling.rows // tiling.blocks_across
    windows = Boxes(im2col.shape, im2col.strides, rows, im2col.slides)
    stack = Boxes((problem.taps, *tap.shape), (im2col.tap_stride, *tap.strides), tap.rows)
    return [(problem.a.stored.value, windows), (w, stack)]


def _im2col_fields(source: Source, problem: Problem, im2col: Im2col) -> list[str]:
    """Those of the struct in convolution.cuh."""
    count, *sizes, channels = im2col.shape
    numbers = {"taps": problem.taps, "channels": channels}
    for axis, slide in enumerate(im2col.slides):
        for name in ("stride", "before", "dilation", "extent"):
            numbers[f"{name}{axis}"] = getattr(slide, name)
    pixels = source.space_fields("pixels", (count, *places_in(tuple(sizes), im2col.slides)))
    return [pixels, *(source.integer(*each) for each in numbers.items())]


def _add_entry(
    source: Source, problem: Problem, tiling: Tiling, sizes: str, body: list[str]
) -> str:
    a, bs = problem.a, problem.bs
    settings = [a.stored.value.dtype, *tiling, len(bs), a.along_k, bs[0].along_k]
    kind, fields = templated("Tiling", *settings), [sizes]
    if im2col := problem.im2col:
        kind = templated("Im2col", kind, len(im2col.slides), im2col.is_mirrored)
        fields = [braced(sizes), *_im2col_fields(source, problem, im2col)]
    tiles = f"const {kind} tiles{braced(*fields)};"
    cluster = f" __cluster_dims__({tiling.blocks})" * (tiling.blocks > 1)
    bounds = f"__launch_bounds__({tiling.threads}, 1){cluster}"
    return source.add_entry(f"matmul_{tiling.rows}x{tiling.columns}", bounds, [tiles, *body])
