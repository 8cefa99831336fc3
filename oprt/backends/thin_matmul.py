"""The matmuls of a few rows, as in decoding, that cuBLASLt leaves to a generated kernel."""

import math

from oprt.backends.contract import Region
from oprt.layout import FULL_ALIGNMENT
from oprt.specs import DeviceInfo

MOST_ROWS, PACK = 16, 8  # As in thin_matmul.cuh.
FEWEST_COLUMNS = 256  # Smaller layers are not worth the time to compile.
# Up to these sizes a matmul mostly waits for its launch, and for memory's latency.
MOST_TERMS, MOST_WEIGHTS = 2**13, 2**22


def is_thin(region: Region, device: DeviceInfo) -> bool:
    """Of the matmul that the region starts with. Its weights must lie as a Linear's do."""
    a, b = region.graph.nodes[0].inputs
    (k, n), (strides, alignment) = b.shape[-2:], region.layouts[b]
    is_packed = alignment == FULL_ALIGNMENT and k % PACK == 0 and strides[-2:] == (1, k)
    return (
        device.capability == (9, 0)
        and a.dtype.is_half
        and math.prod(a.shape[:-1]) <= MOST_ROWS
        and n >= FEWEST_COLUMNS
        and 0 < k <= MOST_TERMS
        and b.size == k * n
        and (b.size <= MOST_WEIGHTS or n % PACK != 0)  # cuBLASLt is slow on an odd vocabulary.
        and is_packed
        and a not in region.not_contiguous()
    )
