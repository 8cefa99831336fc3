"""The descriptions of arrays that Hopper's tensor memory accelerator reads."""

import ctypes
import functools

from cuda.bindings import driver

from oprt.cuda.status import checked
from oprt.layout import Shape, Strides
from oprt.sliding import Slides

MAP_BYTES, BOX_WIDTH = 128, 64


@functools.lru_cache(maxsize=4096)
def tensor_map(address: int, shape: Shape, strides: Strides, rows: int, slides: Slides) -> bytes:
    """For a 16-bit array, moved in swizzled boxes of so many `rows`. The GPU must be current.

    With `slides` it is (N, ..., C), and each row is a pixel of another window.
    """
    wide, narrow, rank = driver.cuuint64_t, driver.cuuint32_t, len(shape)
    # The driver lists the axes from the innermost.
    array = (
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        rank,
        address,
        [wide(size) for size in reversed(shape)],
        [wide(2 * stride) for stride in reversed(strides[:-1])],
    )
    method = (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if slides:
        lower, upper = map(list, zip(*(slide.corners for slide in reversed(slides)), strict=True))
        steps = [*map(narrow, [1, *(slide.stride for slide in reversed(slides)), 1])]
        encoded = driver.cuTensorMapEncodeIm2col(
            *array, lower, upper, BOX_WIDTH, rows, steps, *method
        )
    else:
        box = [*map(narrow, [BOX_WIDTH, rows, 1][:rank])]
        encoded = driver.cuTensorMapEncodeTiled(*array, box, [narrow(1)] * rank, *method)
    return ctypes.string_at(checked(encoded).getPtr(), MAP_BYTES)
