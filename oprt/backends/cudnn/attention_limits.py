"""The attention that cuDNN cannot run, or would run wrongly. `tools/sweep.py` finds the latter."""

import itertools
import math
from collections.abc import Mapping

from oprt.errors import Unsupported
from oprt.graph.ir import Value
from oprt.layout import Shape, Strides
from oprt.specs import DeviceInfo


def require_supported(values: Mapping[str, Value], device: DeviceInfo) -> None:
    """`values` has the op's inputs by name."""
    (*_, queries, width), (*_, keys, value_width) = values["q"].shape, values["v"].shape
    widest, is_masked = max(width, value_width), "bias" in values
    if not all(value.size for value in values.values()):
        raise Unsupported("cuDNN takes no empty array")
    if not values["q"].dtype.is_half:
        raise Unsupported("cuDNN's attention takes float16 and bfloat16")
    if width % 8 or value_width % 8 or widest > 256:
        raise Unsupported("cuDNN needs heads whose width is a multiple of 8, up to 256")
    if is_masked and values["bias"].shape[-1] != keys:
        raise Unsupported("cuDNN needs a mask with an element for each key")
    if is_masked and keys == 1:
        raise Unsupported("with one key, cuDNN can ignore the mask")
    if "dy" not in values:
        return
    if widest > 128 and device.capability[0] not in (9, 10):
        raise Unsupported("on this card, cuDNN's gradient takes heads up to 128 wide")
    if widest > 128 and width != value_width and (width, value_width) != (192, 128):
        raise Unsupported("with unequal widths above 128, cuDNN's gradient can be wrong")
    if queries == 1:
        raise Unsupported("with one query, cuDNN's gradient can be NaN")
    if is_masked and _ends_in_half_a_tile(keys):
        raise Unsupported("with a mask and this many keys, cuDNN's gradient can be NaN")


def require_addressable(shape: Shape, strides: Strides) -> None:
    if math.prod(itertools.compress(shape, strides)) >= 2**31:
        raise Unsupported("cuDNN takes no array of 2**31 elements")


def has_linear_gradient(queries: int, keys: int, causal: bool) -> bool:
    """Otherwise the engine that keeps no scores gives NaN for a row of very low ones."""
    return (causal and queries <= keys) or not _ends_in_half_a_tile(keys)


def _ends_in_half_a_tile(keys: int) -> bool:
    return keys % 128 == 64


def require_version(version: int, shapes: Mapping[str, Shape]) -> None:
    if "dy" in shapes and shapes["k"][2] % 128 and version < 91501:
        raise Unsupported(
            "before 9.15.1, cuDNN's gradient reads freed memory in a CUDA graph unless the keys "
            "are a multiple of 128"
        )
