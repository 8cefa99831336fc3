"""A kernel whose operands are NumPy arrays."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from oprt.backends.contract import Kernel, Region
from oprt.graph.ir import Value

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
        arrays = dict(self.region.arrays(inputs, outputs, stream))
        with np.errstate(all="ignore"):  # Infinities and NaN are results here, as on a GPU.
            self.compute(arrays, scalars)

    @abc.abstractmethod
    def compute(self, arrays: dict[Value, Array], scalars: Sequence[Any]) -> None: ...
