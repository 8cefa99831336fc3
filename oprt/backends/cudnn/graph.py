"""Building and launching a graph of cuDNN's operations."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from oprt import cuda
from oprt.backends.cudnn import binding
from oprt.dtypes import DType
from oprt.errors import DeviceError, Unsupported
from oprt.layout import Shape, Strides

# `define(graph, given, *settings)` adds operations to the frontend's graph, and gives their results
# by name. `given(name)` declares that operand as an input, or is None if there is no such operand.
Define = Callable[..., Mapping[str, Any]]


class Operand(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    strides: Strides
    is_on_host: bool = False  # A number, which is read as the graph is launched.
    offsets: str | None = None  # If it is ragged, the operand that says where each item starts.


class Graph:
    def __init__(self, device: str, plan: Any, index: int | None = None) -> None:
        """`index` picks one of the frontend's built plans, in place of its own choice."""
        self._handle, self._lock = binding.handle_for(device)
        self._last: tuple[int | None, ...] = (self._handle.value,)  # Keywords would be slower.
        if index is None:
            self._execute, self.workspace_bytes = plan._execute, plan.get_workspace_size()
        else:
            self._execute, self._last = plan._execute_plan_at_index, (index, *self._last)
            self.workspace_bytes = plan.get_workspace_size_plan_at_index(index)

    def launch(self, addresses: Sequence[int], workspace: int, stream: Any) -> None:
        """`addresses` are the operands', in their order."""
        with self._lock:
            binding.cudnn.SetStream(self._handle, stream.handle)
            self._execute(dict(enumerate(addresses, 1)), workspace, *self._last)


@functools.cache
def frontend() -> Any:
    from oprt.cuda import libraries

    binding.cudnn.load()
    try:
        libraries.load("cudart")  # The frontend opens both by bare name, which finds no wheel.
        import cudnn
    except DeviceError as error:
        raise Unsupported(str(error)) from None
    except ImportError:
        raise Unsupported("nvidia-cudnn-frontend is not installed") from None
    return cudnn


@functools.lru_cache(maxsize=256)
def built_graph(
    device: str,
    operands: tuple[Operand, ...],
    define: Define,
    *settings: Hashable,
    avoid_workspace: bool = False,
) -> Graph:
    """A graph for just these shapes. Building is slow, and a model's layers are alike.

    cuDNN's kernel cache would make a new shape cheap, but in 9.19 a graph that comes from it runs
    on the first graph's shapes, with no error.
    """

    def build(*, allow_workspace: bool) -> Graph:
        with planning(device) as handle:
            plan = defined(operands, define, settings, handle)
            if not allow_workspace:
                plan.deselect_workspace_greater_than(0)
            plan.build([frontend().heur_mode.A])
        return Graph(device, plan)

    if avoid_workspace:
        with contextlib.suppress(Unsupported):
            return build(allow_workspace=False)
    return build(allow_workspace=True)


@contextlib.contextmanager
def planning(device: str) -> Iterator[int | None]:
    """Lends the device's handle, and turns cuDNN's refusals into `Unsupported`."""
    cudnn, (handle, lock) = frontend(), binding.handle_for(device)
    try:
        with lock:
            # The handle's last stream may be gone, or be captured.
            binding.cudnn.SetStream(handle, cuda.gpu(device).side_stream.handle)
            yield handle.value
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
        raise Unsupported(f"cuDNN has no plan for it: {str(error).strip():.200}") from None


def defined(
    operands: Sequence[Operand], define: Define, settings: Sequence[Hashable], handle: int | None
) -> Any:
    """Operands are numbered from 1. Results that are not among them stay inside the graph."""
    cudnn = frontend()
    types = {each: getattr(cudnn.data_type, each.cudnn) for each in DType if each.cudnn}
    types[DType.int32], types[DType.int64] = cudnn.data_type.INT32, cudnn.data_type.INT64
    wide = types[operands[0].dtype.computed_in]
    # The compiled class itself: `pygraph` inspects every operand at every launch.
    graph = cudnn._pybind_module.backend_graph("oprt", types[operands[0].dtype], wide, wide, handle)
    numbered = {operand.name: (number, operand) for number, operand in enumerate(operands, 1)}

    def described(tensor: Any, name: str) -> Any:
        uid, (_, dtype, shape, strides, on_host, offsets) = numbered[name]
        tensor.set_uid(uid).set_data_type(types[dtype]).set_dim(shape).set_stride(strides)
        tensor.set_name(name).set_is_pass_by_value(on_host)
        return tensor.set_ragged_offset(given(offsets)) if offsets else tensor

    @functools.cache
    def given(name: str) -> Any:
        return described(graph.tensor([], []), name) if name in numbered else None

    for name, tensor in define(graph, given, *settings).items():
        if name in numbered:
            described(tensor.set_output(True), name)
    return graph
