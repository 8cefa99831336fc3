"""The source of a matmul of a few rows, as in decoding, around thin_matmul.cuh."""

from oprt.backends.contract import Kernel
from oprt.backends.nvrtc.cpp import FOLLOW, braced
from oprt.backends.nvrtc.launches import Launch
from oprt.backends.nvrtc.matmul.problem import Access, Matrix, Problem
from oprt.backends.nvrtc.source import Source
from oprt.layout import ceil_div
from oprt.specs import DeviceInfo

# As in thin_matmul.cuh. The fewest warps give each of a block's results a thread.
COLUMNS, TERMS_OF_A_WARP, FEWEST_WARPS, MOST_WARPS = 8, 128, 4, 16


class _Source(Source):
    def __init__(self, problem: Problem) -> None:
        graph = problem.region.graph
        super().__init__(problem.epilogue, "thin_matmul.cuh", graph.inputs + graph.outputs)

    def factor(self, name: str, matrix: Matrix) -> str:
        return braced(self.pointer(matrix.value), self.number(f"{name}_down", matrix.down))

    def offset(self, matrix: Matrix) -> str:
        name = self.element(matrix.value)
        down = self.number(f"{name}_down", matrix.down)
        across = self.number(f"{name}_across", matrix.across)
        return f"matmul.row() * {down} + matmul.column() * {across}"


def thin_kernel(problem: Problem, device: DeviceInfo) -> Kernel:
    source, count = _Source(problem), len(problem.bs)
    sizes = [source.integer(name, getattr(problem, name)) for name in "mnk"]
    weights = braced(*(source.factor(f"b{at}", b.stored) for at, b in enumerate(problem.bs)))
    fields = braced(*sizes, source.factor("a", problem.a.stored), weights)
    formula, _ = source.formula("formula", problem.epilogue.sweeps[0], {})

    arguments, reads, writes = [f"sums[{at}]" for at in range(count)], [], []
    for matrix, access in problem.operands:
        value, offset = matrix.value, source.offset(matrix)
        arguments.append(name := f"own_{source.element(value)}")
        if access is Access.Iota:
            reads.append(f"const {value.dtype} {name} = {source.start(value)} + {offset};")
        elif problem.epilogue.is_output(value):
            reads.append(f"{value.dtype.computed_in} {name};")
            writes.append(f"{source.pointer(value)}[{offset}] = narrow<{value.dtype}>({name});")
        else:
            reads.append(f"const auto {name} = widen({source.pointer(value)}[{offset}]);")
    body = [
        f"const ThinMatmul<{problem.a.stored.value.dtype}, {count}> matmul{fields};",
        *formula,
        "matmul.prefetch();",
        FOLLOW,
        *reads,
        f"float sums[{count}];",
        "matmul.multiply(sums);",
        "if (!matmul.has_result()) return;",
        f"formula(0, {', '.join(arguments)});",
        *writes,
    ]
    entry = source.add_entry("thin_matmul", f"__launch_bounds__({32 * MOST_WARPS}, 1)", body)
    blocks, warps = ceil_div(problem.n, COLUMNS), ceil_div(problem.k, TERMS_OF_A_WARP)
    # A large block has a multiprocessor to itself, which would idle between one and the next.
    most = MOST_WARPS if blocks <= device.multiprocessors else MOST_WARPS // 2
    launch = Launch(entry, (blocks, 1), (32 * min(max(warps, FEWEST_WARPS), most), 1))
    return source.kernel(device, launch, is_dependent=True)
