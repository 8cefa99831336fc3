"""The attention that cuDNN cannot run, or would run wrongly. `tools/sweep.py` finds the latter."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Node, Scalar, Value
from oprt.layout import Shape, Strides
from oprt.specs import DeviceInfo


def require_supported(values: Mapping[str, Value], node: Node, device: DeviceInfo) -> None:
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
    captured = [x for name, x in values.items() if "captured" in name and not isinstance(x, Scalar)]
    if (is_masked or node.argument("score")) and keys == 1:
        raise Unsupported("with one key, cuDNN can ignore the mask")
    if node.argument("window") and queries > keys and "lengths" not in values:
        raise Unsupported("cuDNN takes a window only with no more queries than keys")
    if "lengths" in values or "starts" in values:
        _require_ragged(values, captured, device)
    if score := node.argument("score"):
        _require_formula(values, score, captured)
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


def _require_formula(values: Mapping[str, Value], score: Any, captured: list[Value]) -> None:
    for array in captured:
        if array.dtype not in (DType.float32, DType.int32):
            raise Unsupported(f"cuDNN's score formula reads float32 and int32, not {array.dtype}")
    # The kernel for one query starts each warp's keys at 0. Ragged arrays get another.
    if values["q"].shape[2] == 1 and "lengths" not in values and (captured or score.reads_keys):
        raise Unsupported("with one query and no lengths, cuDNN gives a score the wrong positions")
    operands = [x for name, x in values.items() if name.startswith("captured")]
    if "dy" in values and "rate" in values and any(score.possible_masks(operands)):
        raise Unsupported(
            "with dropout, cuDNN's gradient can lose a row that a score's array masks"
        )


def _require_ragged(values: Mapping[str, Value], captured: list[Value], device: DeviceInfo) -> None:
    if device.capability[0] != 9:
        raise Unsupported("cuDNN's ragged arrays are known to be right only on Hopper")
    if "starts" not in values:
        return
    if "lengths" in values or "bias" in values:
        raise Unsupported("with starts, cuDNN takes no lengths and no mask")
    if any(array.size != math.prod(array.shape[1:2]) for array in captured):
        raise Unsupported("with starts, cuDNN's score formula reads only arrays along the heads")
    if "dy" in values and (values["q"].shape[3] % 16 or values["v"].shape[3] % 16):
        raise Unsupported("with starts, cuDNN's gradient needs widths that are multiples of 16")


def require_moderate(numbers: Sequence[np.number], is_backward: bool) -> None:
    """A formula's finite stand-in for -inf may fill a row, and would then swamp its logsumexp."""
    limit = 2.0**20 if is_backward else 2.0**126
    if any(limit < abs(number) < math.inf for number in numbers if number.dtype.kind == "f"):
        raise Unsupported("cuDNN can mistake a row of scores this large. Mask with -inf")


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
