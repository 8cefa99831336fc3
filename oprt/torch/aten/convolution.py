"""Convolutions. torch's autograd sees `conv2d` and its kin as formulas over these two."""

from collections.abc import Sequence
from typing import Any

from oprt import ops
from oprt.errors import Unsupported
from oprt.graph.ir import Value
from oprt.torch.aten.table import converts


@converts("convolution")
def _convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    if not x.dtype.is_floating:
        raise Unsupported("oprt convolves only floats")
    if not (x.shape[1] and all(x.shape[2:])):
        raise Unsupported("its images are empty")
    how: Any = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if is_transposed:
        return ops.conv_transpose(x, weight, bias, output_padding=output_padding, **how)
    return ops.conv(x, weight, bias, **how)


@converts("_convolution_mode")
def _with_named_padding(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: str,
    dilation: Sequence[int],
    groups: int,
) -> Any:
    """torch's own formula would pad a copy of x, where the two ends differ."""
    return _convolution(x, weight, bias, stride, padding, dilation, False, (), groups)
