"""A kernel whose operands are NumPy arrays."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from oprt.backends.contract import Kernel, Region
from oprt.graph.ir import Value
from oprt.specs import numpy_view

Array = np.ndarray[Any, Any]


class ArrayKernel(Kernel):
    def __init__(self, region: Region) -> None:
        self.region = region

    def launch(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        graph, layouts = self.region.graph, self.region.layouts
        arrays = {
            value: numpy_view(address, value.shape, value.dtype, layouts[value].strides)
            for value, address in zip(
                graph.inputs + graph.outputs, [*inputs, *outputs], strict=True
            )
        }
        with np.errstate(all="ignore"):  # Infinities and NaN are results here, as on a GPU.
            self.compute(arrays, scalars)

    @abc.abstractmethod
    def compute(self, arrays: dict[Value, Array], scalars: Sequence[Any]) -> None: ...
