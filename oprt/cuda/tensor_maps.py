"""The descriptions of matrices that Hopper's tensor memory accelerator reads."""

import ctypes
import functools

from cuda.bindings import driver

from oprt.cuda.status import checked

MAP_BYTES = 128


@functools.lru_cache(maxsize=4096)
def tensor_map(address: int, rows: int, columns: int, row_bytes: int, box_rows: int) -> bytes:
    """For a 16-bit matrix, moved in swizzled boxes 64 columns wide. The GPU must be current."""
    wide, narrow = driver.cuuint64_t, driver.cuuint32_t
    encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        2,
        address,
        [wide(columns), wide(rows)],
        [wide(row_bytes)],
        [narrow(64), narrow(box_rows)],
        [narrow(1), narrow(1)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(checked(encoded).getPtr(), MAP_BYTES)
