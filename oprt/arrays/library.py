"""What oprt needs from an array library."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from oprt.arrays import tensor
from oprt.arrays.devices import current_stream
from oprt.arrays.tensor import Tensor
from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.layout import Strides, alignment_of, checked_shape, dense_strides
from oprt.specs import ArraySpec

if TYPE_CHECKING:
    from oprt.cuda.streams import Stream

Allocator = Callable[[], tuple[Any, int]]
Recogniser = Callable[[Sequence[Any]], list[int] | None]  # Gives the addresses, or None.


class Library(abc.ABC):
    """Any library's arrays can be seen as tensors, and results handed back in its own kind."""

    @abc.abstractmethod
    def view(self, array: Any) -> Tensor:
        """The array's memory, with no copy. Raises for an array that oprt cannot use."""

    def hand_back(self, result: Tensor) -> Any:
        return result

    def owner_of(self, array: Any) -> Any:
        """What lives as long as the array's memory does."""
        base = array._owner if isinstance(array, Tensor) else getattr(array, "base", None)
        return array if base is None else base

    def finish_write(self, array: Any, view: Tensor) -> None:  # noqa: B027
        """Called when `array` has been written through `view`."""

    def note_write(self, *arrays: Any) -> None:  # noqa: B027
        """Tell the library that they have changed."""


class NativeLibrary(Library):
    """A library that shows its stream and allocator, so that its arrays are used as they are."""

    reserves_for_graphs = False  # Whether memory that is freed in a capture stays the graph's.
    allocates_quickly = False  # Even large blocks, so that a plan may allocate as it goes.

    @staticmethod
    @abc.abstractmethod
    def describe(array: Any) -> tuple[Hashable, int]:
        """A key for all that `view` reads, and the address."""

    def recogniser(self, arrays: Sequence[Any]) -> Recogniser | None:
        """A quicker test than `describe` for arrays just like these, if the library has one."""
        return None

    @abc.abstractmethod
    def current_stream(self, device: str) -> Stream | None: ...

    @abc.abstractmethod
    def allocator(self, spec: ArraySpec, stream: Stream | None) -> Allocator:
        """A function that gives a new array like `spec`, and its address."""


class TensorLibrary(NativeLibrary):
    @staticmethod
    def describe(array: Tensor) -> tuple[Hashable, int]:
        return (array._spec, array._stream), array._address

    def recogniser(self, arrays: Sequence[Any]) -> Recogniser | None:
        if any(type(array) is not Tensor for array in arrays):
            return None
        expected = [(array._spec, array._stream) for array in arrays]

        def recognise(arrays: Sequence[Any]) -> list[int] | None:
            addresses = []
            for array, (spec, stream) in zip(arrays, expected):  # noqa: B905
                if type(array) is not Tensor or array._stream is not stream:
                    return None
                if array._spec is not spec and array._spec != spec:
                    return None
                addresses.append(array._address)
            return addresses

        return recognise

    def view(self, array: Tensor) -> Tensor:
        return array

    def current_stream(self, device: str) -> Stream | None:
        return current_stream(device)

    def allocator(self, spec: ArraySpec, stream: Stream | None) -> Allocator:
        return tensor.allocator(spec, stream)


def foreign_spec(
    address: int,
    sizes: Any,
    dtype: DType,
    byte_strides: Strides | None,
    device: str,
    *,
    writable: bool = True,
) -> ArraySpec:
    """Check and describe another library's memory. No strides means row-major."""
    shape = checked_shape(sizes)
    if byte_strides is None:
        byte_strides = tuple(stride * dtype.itemsize for stride in dense_strides(shape))
    if alignment_of(address, *byte_strides) < dtype.itemsize:
        raise ArgumentValueError(f"the array's {dtype} elements are not aligned. Pass a copy.")
    # CuPy exports a negative stride as a huge positive one, which wraps to the same address.
    signed = [(stride + 2**63) % 2**64 - 2**63 for stride in byte_strides]
    strides = tuple(stride // dtype.itemsize for stride in signed)
    return ArraySpec(shape, dtype, strides, device, alignment_of(address), writable)
