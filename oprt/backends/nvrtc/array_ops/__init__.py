"""Kernels for the ops that are no formula over an index space: each runs one op alone."""

from collections.abc import Callable

from oprt.backends.contract import Kernel, Region
from oprt.backends.nvrtc.array_ops.concat import concat_kernel
from oprt.backends.nvrtc.array_ops.histogram import HistogramKernel
from oprt.backends.nvrtc.array_ops.runs import RunsKernel
from oprt.backends.nvrtc.array_ops.scan import scan_kernel
from oprt.backends.nvrtc.array_ops.sorting import sort_kernel
from oprt.specs import DeviceInfo

KERNELS: dict[str, Callable[[Region, DeviceInfo], Kernel]] = {
    "ConcatPad": concat_kernel,
    "ReduceByKey": HistogramKernel,
    "ReduceRuns": RunsKernel,
    "Scan": scan_kernel,
    "SortWithPositions": sort_kernel,
}
