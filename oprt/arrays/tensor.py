"""oprt's own array."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from oprt import layout
from oprt.arrays import dlpack
from oprt.arrays.devices import CPU
from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.graph import seam
from oprt.graph.op import Composite
from oprt.graph.operators import ArrayUfunc, Operators
from oprt.graph.registry import builtins
from oprt.graph.tracer import wrap
from oprt.graph.tracing import as_value
from oprt.layout import Shape, Strides
from oprt.settings import this_thread
from oprt.specs import ArraySpec, numpy_view

if TYPE_CHECKING:
    from oprt.cuda.streams import Stream


def _fitted(x: Any, *, shape: Any, dtype: Any) -> Any:
    spare = max(x.ndim - len(shape), 0)
    x = x.reshape(x.shape[spare:]) if set(x.shape[:spare]) == {1} else x
    if not layout.broadcasts_to(x.shape, shape):
        raise ArgumentValueError(f"cannot put shape {x.shape} into shape {shape}.")
    return builtins["Expand"](x, shape=shape).astype(dtype)


_assign = Composite("Assign", _fitted)


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    def update(self: Any, other: Any) -> Any:
        is_traced = this_thread.trace is not None  # A trace writes to nothing.
        return builtins[name](self, other, out=None if is_traced else self)

    return update


class Tensor(Operators):
    """An array on the CPU or a GPU. Make one with `asarray`, `empty` or `zeros`.

    Indexing, `transpose` and, where it can, `reshape` give views, as in NumPy.
    """

    # All work on the memory is ordered on `_stream`, which is also where it is freed.
    __slots__ = ("__weakref__", "_address", "_owner", "_spec", "_stream")
    # There is no __array_function__, so NumPy's other functions read it as a NumPy array.
    __array_ufunc__ = ArrayUfunc()

    def __init__(self, address: int, spec: ArraySpec, owner: object, stream: Stream | None) -> None:
        self._address = address
        self._spec = spec
        self._owner = owner
        self._stream = stream

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def strides(self) -> Strides:
        """In elements, as in torch."""
        return self._spec.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._spec.dtype.numpy

    @property
    def device(self) -> str:
        return self._spec.device

    def numpy(self) -> np.ndarray[Any, Any]:
        """The contents: a view on the CPU, and from a GPU a copy, once queued work has ended."""
        host = moved(self, CPU, None)
        return numpy_view(host._address, host._spec, host._owner)

    def item(self) -> Any:
        if self.size != 1:
            raise ArgumentValueError(f"a tensor of shape {self.shape} is not one number.")
        return self.numpy().item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False and self.device != CPU:
            raise ArgumentValueError(
                f"a tensor on {self.device} cannot reach NumPy without a copy."
            )
        return np.array(self.numpy(), dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        contents = np.array2string(self.numpy(), separator=", ", prefix="Tensor(")
        return f"Tensor({contents}, dtype={self._spec.dtype}, device={self.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return sys.modules["oprt"].asarray, (np.array(self.numpy()), None, self.device)

    def _windowed(self, ranges: tuple[range, ...]) -> Tensor:
        strides, offset = layout.sliced(self._spec.strides, ranges)
        return self._view(tuple(map(len, ranges)), strides, offset)

    def __getitem__(self, index: Any) -> Any:
        if this_thread.trace is None or layout.is_basic(index):
            return super().__getitem__(index)
        return wrap(as_value(self))[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        ranges, shape = layout.parse_index(self.shape, index)
        target = self._windowed(ranges)._reshaped(shape)
        if isinstance(value, Tensor) and value._owner is self._owner:
            value = copied(value)
        _assign(value, shape=target.shape, dtype=self._spec.dtype, out=target)

    __iadd__, __isub__ = _in_place("Add"), _in_place("Sub")
    __imul__, __itruediv__ = _in_place("Mul"), _in_place("Div")
    __ipow__, __iand__ = _in_place("Pow"), _in_place("BitwiseAnd")
    __ior__, __ixor__ = _in_place("BitwiseOr"), _in_place("BitwiseXor")
    __ifloordiv__, __imod__ = _in_place("FloorDivide"), _in_place("Mod")
    __ilshift__, __irshift__ = _in_place("LeftShift"), _in_place("RightShift")

    def _transposed(self, axes: Any) -> Tensor:
        axes = layout.checked_permutation(axes, self.ndim)
        shape, _, strides, *_ = self._spec
        return self._view(tuple(shape[a] for a in axes), tuple(strides[a] for a in axes))

    def _reshaped(self, shape: Any) -> Tensor:
        shape = layout.resolved_shape(self.shape, shape)
        strides = layout.reshaped_strides(self.shape, self._spec.strides, shape)
        return (
            run_at_once("Reshape", self, shape=shape)
            if strides is None
            else self._view(shape, strides)
        )

    def _view(self, shape: Shape, strides: Strides, offset: int = 0) -> Tensor:
        address = self._address + offset * self._spec.dtype.itemsize
        alignment = layout.alignment_of(address)
        spec = self._spec._replace(shape=shape, strides=strides, alignment=alignment)
        return Tensor(address, spec, self._owner, self._stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CUDA, self._stream.gpu.index) if self._stream else (dlpack.CPU, 0)

    def __dlpack__(
        self, *, stream: int | None = None, copy: bool | None = None, **request: Any
    ) -> Any:
        # Many consumers abort on a negative stride instead of raising.
        backwards = any(stride < 0 for stride in self._spec.strides)
        if backwards and copy is False:
            raise BufferError("a reversed view cannot be exported without a copy.")
        source = copied(self) if copy or backwards else self
        if source._stream and stream != dlpack.NO_SYNCHRONISATION:
            source._stream.gpu.stream(stream or 0).wait(source._stream)
        return dlpack.export(source._address, source._spec, source, **request)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        shape, dtype, strides, *_ = self._spec
        if not self._stream or not dtype.is_in_numpy:
            raise AttributeError("only GPU tensors, and no bfloat16 ones, have this interface.")
        return {
            "version": 3,
            "data": (self._address if self.size else 0, not self._spec.writable),
            "shape": shape,
            "typestr": dtype.numpy.str,
            "strides": tuple(stride * dtype.itemsize for stride in strides),
            "stream": self._stream.handle,
        }


def run_at_once(name: str, tensor: Tensor, **attributes: Any) -> Tensor:
    """Even under a trace."""
    result: Tensor = seam.evaluator.run(builtins[name], (tensor,), attributes, None, None, None)
    return result


def copied(tensor: Tensor) -> Tensor:
    return run_at_once("Identity", tensor)


def allocator(spec: ArraySpec, stream: Stream | None) -> Callable[[], tuple[Tensor, int]]:
    """A function that makes dense tensors like `spec`."""
    size = max(math.prod(spec.shape), 1) * spec.dtype.itemsize

    def on_host() -> tuple[Tensor, int]:
        memory = np.empty(size, np.uint8)
        address = memory.ctypes.data
        return Tensor(address, spec, memory, None), address

    if stream is None:
        return on_host
    from oprt.cuda.pool import Block

    pool, on = stream.gpu.pool, stream
    size, spares = pool.spares_for(size, stream)

    def on_gpu() -> tuple[Tensor, int]:
        try:
            address = spares.pop() if spares else pool.allocate(size, on)
        except IndexError:  # Another thread took the last one.
            address = pool.allocate(size, on)
        return Tensor(address, spec, Block(address, spares, on), on), address

    return on_gpu


def allocate(spec: ArraySpec, stream: Stream | None) -> Tensor:
    return allocator(spec, stream)()[0]


def from_numpy(array: np.ndarray[Any, Any], dtype: DType) -> Tensor:
    """A view of an aligned array in this machine's byte order."""
    address = array.ctypes.data
    strides = tuple(stride // array.itemsize for stride in array.strides)
    alignment = layout.alignment_of(address)
    spec = ArraySpec(array.shape, dtype, strides, CPU, alignment, array.flags.writeable)
    return Tensor(address, spec, array, None)


def moved(tensor: Tensor, device: str, stream: Stream | None) -> Tensor:
    """`tensor` itself if it is on `device`, or else a copy there, ordered on `stream`."""
    if tensor.device == device:
        return tensor
    from oprt.cuda import transfer

    if tensor._stream and stream:
        tensor = moved(tensor, CPU, None)
    if stream and 0 in tensor._spec.strides:  # A broadcast: upload each element once.
        distinct = tensor[tuple(slice(None if step else 1) for step in tensor._spec.strides)]
        if distinct.size < tensor.size:
            small = moved(distinct, device, stream)
            strides = layout.broadcast_strides(small.shape, small._spec.strides, small.ndim)
            return small._view(tensor.shape, strides)
    if not layout.is_dense(tensor.shape, tensor._spec.strides):
        if tensor._stream:
            tensor = copied(tensor)
        else:
            tensor = from_numpy(tensor.numpy().copy("K"), tensor._spec.dtype)
    shape, dtype, strides, *_ = tensor._spec
    target = allocate(ArraySpec(shape, dtype, strides, device), stream)
    size = tensor.size * dtype.itemsize
    if stream:
        transfer.upload(target._address, tensor._address, size, stream)
    else:
        assert tensor._stream
        transfer.download(target._address, tensor._address, size, tensor._stream)
        tensor._stream.gpu.release_unused()
    return target
