"""One activation, forward or backward, through a cuDNN descriptor."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from oprt.backends.contract import Kernel, Region
from oprt.backends.cudnn.binding import (
    PROPAGATE_NAN,
    TENSOR_NCHW,
    Activation,
    Data,
    cudnn,
    handle_for,
)
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.primitives import read_as
from oprt.layout import Strides, dense_strides, is_dense, same_strides

PIECE = 2**30  # A descriptor holds under 2**31 elements.


class Mode(NamedTuple):
    activation: Activation
    attributes: tuple[str, ...] = ()  # The first is the descriptor's coefficient.


MODES = {
    "Sigmoid": Mode(Activation.SIGMOID),
    "Relu": Mode(Activation.RELU),
    "Tanh": Mode(Activation.TANH),
    "Clip": Mode(Activation.CLIPPED_RELU, ("max", "min")),
    "Elu": Mode(Activation.ELU, ("alpha",)),
    "Swish": Mode(Activation.SWISH, ("beta",)),
}


def _unlike(region: Region, strides: Strides) -> list[Value]:
    return [
        v for v, own in region.layouts.items() if not same_strides(v.shape, own.strides, strides)
    ]


class ActivationKernel(Kernel):
    def __init__(self, region: Region, node: Node, mode: Mode) -> None:
        (output,) = node.outputs
        tensors = node.inputs[: len(node.op.schema.inputs)]
        coefficients = [node.argument(name) for name in mode.attributes]
        if not all(isinstance(each, Scalar) for each in coefficients):
            raise Unsupported(f"cuDNN needs {' and '.join(mode.attributes)} as plain numbers")
        alike = all(
            v in region.layouts and (v.shape, v.dtype) == (output.shape, output.dtype)
            for v in tensors
        )
        if not alike or not output.dtype.cudnn:
            raise Unsupported("cuDNN needs floating arrays of one shape and dtype")
        strides = region.layouts[output].strides
        if _unlike(region, strides) or not is_dense(output.shape, strides):
            awkward = _unlike(region, dense_strides(output.shape))
            raise Unsupported("cuDNN needs dense arrays in one order", unless_dense=awkward)
        self.scalars = [read_as(each, DType.float64) for each in coefficients]
        self.source = (
            f"cudnnActivation{'Backward' if tensors[1:] else 'Forward'}, {mode.activation.name}"
        )
        self._activation, self._output = mode.activation, output
        self._places = [region.graph.inputs.index(value) for value in tensors]
        number = ctypes.c_double if output.dtype is DType.float64 else ctypes.c_float
        self._one, self._zero = ctypes.pointer(number(1)), ctypes.pointer(number(0))

    def check(self, scalars: Sequence[Any]) -> None:
        if self._activation is Activation.CLIPPED_RELU and not (scalars[1] == 0 < scalars[0]):
            raise Unsupported("cuDNN clips only from 0 to a positive limit")

    def describe(self) -> None:
        """Make the descriptors, which needs no device."""
        size, dtype = self._output.size, self._output.dtype
        self.descriptor = cudnn.create("CreateActivationDescriptor", "DestroyActivationDescriptor")
        self.pieces = []
        for start in range(0, size, PIECE):
            tensor = cudnn.create("CreateTensorDescriptor", "DestroyTensorDescriptor")
            count = min(PIECE, size - start)
            cudnn.SetTensor4dDescriptor(tensor, TENSOR_NCHW, Data[dtype.cudnn], 1, 1, 1, count)
            self.pieces.append((start * dtype.itemsize, tensor))
        self._coefficient: float | None = None

    def load(self, device: str) -> None:
        self.describe()
        self._handle, self._lock = handle_for(device)

    def set_coefficient(self, coefficient: float) -> None:
        if coefficient != self._coefficient:
            cudnn.SetActivationDescriptor(
                self.descriptor, self._activation, PROPAGATE_NAN, coefficient
            )
            if self._activation is Activation.SWISH:
                cudnn.SetActivationDescriptorSwishBeta(self.descriptor, coefficient)
            self._coefficient = coefficient

    def launch(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        call = self._handle, self.descriptor, self._one
        with self._lock:
            self.set_coefficient(float(scalars[0]) if scalars else 0.0)
            cudnn.SetStream(self._handle, stream.handle)
            for offset, tensor in self.pieces:
                x, *dy = [(tensor, inputs[place] + offset) for place in self._places]
                result = self._zero, tensor, outputs[0] + offset
                if dy:  # Each mode reads only one of x and y, so the one array stands for both.
                    cudnn.ActivationBackward(*call, *x, *dy[0], *x, *result)
                else:
                    cudnn.ActivationForward(*call, *x, *result)
