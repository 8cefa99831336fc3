"""A prepared cuBLASLt call."""

import copy
import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any

from oprt.backends.contract import Kernel, Region
from oprt.backends.cublaslt.binding import (
    Compute,
    DataType,
    HeuristicResult,
    MatmulDesc,
    MatmulPreference,
    MatrixLayout,
    Operation,
    ReductionScheme,
    create,
    cublaslt,
    set_attribute,
)
from oprt.backends.cublaslt.epilogue import Matmul
from oprt.backends.cublaslt.geometry import Geometry
from oprt.caching import BoundedCache
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.layout import FULL_ALIGNMENT, WORKSPACE_ALIGNMENT, extent, rounded_up

WORKSPACE_LIMIT = 32 << 20  # What NVIDIA advises for Hopper. A plan takes only what it needs.
CANDIDATES = 8  # The algorithms that tuning tries.

_dropping_nan: BoundedCache[Any, bool] = BoundedCache(1024)


@functools.cache
def _handle(device: str) -> ctypes.c_void_p:
    return cublaslt.create("Create", "Destroy")


class MatmulKernel(Kernel):
    def __init__(self, region: Region, matmul: Matmul, geometry: Geometry) -> None:
        self.matmul, self.geometry, self._region = matmul, geometry, region
        places = {value: at for at, value in enumerate(region.graph.inputs + region.graph.outputs)}
        self._places = {role: places[getattr(matmul, role)] for role in geometry.matrices}
        if matmul.addend is not None and matmul.addend not in (matmul.a, matmul.b):
            self.in_place = [(places[matmul.addend], places[matmul.result])]
        self._pointers = {
            attribute: (places[value], region.layouts[value].alignment)
            for attribute, value in [
                (MatmulDesc.BIAS_POINTER, matmul.vector),
                (MatmulDesc.EPILOGUE_AUX_POINTER, matmul.aux),
            ]
            if value is not None
        }
        number = ctypes.c_double if matmul.a.dtype is DType.float64 else ctypes.c_float
        self._alpha, self._beta = number(1), number(matmul.addend is not None)
        self._last_set: dict[int, int] = {}
        self._lock = threading.Lock()  # The descriptor holds addresses, and ctypes drops the GIL.
        self.source = f"cublasLtMatmul, epilogue {matmul.epilogue.name}"

    def describe(self) -> None:
        """Make the descriptors, which needs no device."""
        matmul, matrices = self.matmul, self.geometry.matrices
        compute = Compute.COMPUTE_64F if matmul.a.dtype is DType.float64 else Compute.COMPUTE_32F
        if matmul.a.dtype is DType.float32 and self._region.allow_tf32:
            compute = Compute.COMPUTE_32F_FAST_TF32
        self.descriptor = create(MatmulDesc, compute, DataType[matmul.a.dtype.computed_in.cublaslt])
        for attribute, role in ((MatmulDesc.TRANSA, "b"), (MatmulDesc.TRANSB, "a")):
            set_attribute(self.descriptor, attribute, Operation(matrices[role].transposed))
        set_attribute(self.descriptor, MatmulDesc.EPILOGUE, matmul.epilogue)
        if "aux" in matrices:
            set_attribute(self.descriptor, MatmulDesc.EPILOGUE_AUX_LD, matrices["aux"].leading)
        # The heuristic reads only the alignment of these addresses.
        for attribute, (_, alignment) in self._pointers.items():
            set_attribute(self.descriptor, attribute, 256 + alignment)
        self._roles = ("b", "a", "addend" if "addend" in matrices else "result", "result")
        self.layouts = [self._layout(role) for role in self._roles]

    def _layout(self, role: str) -> ctypes.c_void_p:
        matrix, dtype = self.geometry.matrices[role], getattr(self.matmul, role).dtype
        layout = create(
            MatrixLayout, DataType[dtype.cublaslt], matrix.rows, matrix.columns, matrix.leading
        )
        if self.geometry.batch > 1:
            set_attribute(layout, MatrixLayout.BATCH_COUNT, self.geometry.batch)
            set_attribute(layout, MatrixLayout.STRIDED_BATCH_OFFSET, matrix.batch_stride)
        return layout

    def _preference(self) -> ctypes.c_void_p:
        preference = create(MatmulPreference)
        set_attribute(preference, MatmulPreference.MAX_WORKSPACE_BYTES, WORKSPACE_LIMIT)
        # The other schemes add partial sums in the output's 16 bits.
        set_attribute(
            preference, MatmulPreference.REDUCTION_SCHEME_MASK, ReductionScheme.COMPUTE_TYPE
        )
        extras = [alignment for _, alignment in self._pointers.values()]
        for letter, role in zip("ABCD", self._roles, strict=True):
            alignment = min(
                [self.geometry.matrices[role].alignment, *(extras if letter in "CD" else [])]
            )
            set_attribute(preference, MatmulPreference[f"MIN_ALIGNMENT_{letter}_BYTES"], alignment)
        return preference

    def load(self, device: str) -> None:
        self.describe()
        self._device, self._handle = device, _handle(device)
        self._take(self._ranked(1)[0])
        if self._drops_nan():
            raise Unsupported("the ReLU of its kernel for these matrices turns NaN into 0")

    def _drops_nan(self) -> bool:
        """Which kernels do depends on the card and the version, so each is tried."""
        if "RELU" not in self.matmul.epilogue.name:
            return False
        geometry, dtype = self.geometry, self.matmul.a.dtype
        problem = (*geometry.matrices.items(), geometry.batch, *self._pointers.values())
        key = (self._device, dtype, self.matmul.epilogue, problem, bytes(self._choice.algo))
        if (known := _dropping_nan.get(key)) is None:
            known = _dropping_nan.add(key, not self._keeps_nan_in_a_trial())
        return known

    def _keeps_nan_in_a_trial(self) -> bool:
        """One array of NaN serves as every operand, since a sound kernel leaves it as it is."""
        from oprt import cuda
        from oprt.cuda.trial import bytes_after_trial_on_nan

        graph, layouts, result = self._region.graph, self._region.layouts, self.matmul.result
        size = max(extent(v.shape, layouts[v].strides)[1] * v.dtype.itemsize for v in layouts)
        workspace = rounded_up(size + FULL_ALIGNMENT, WORKSPACE_ALIGNMENT)

        def launch(address: int, stream: Any) -> None:
            inputs = [address + layouts[value].alignment for value in graph.inputs]
            self.launch(inputs, [address + first], (), address + workspace, stream)

        first, gpu = layouts[result].alignment, cuda.gpu(self._device)
        wanted = range(first, first + result.dtype.itemsize)
        return any(bytes_after_trial_on_nan(gpu, workspace + self.workspace_bytes, launch, wanted))

    def _ranked(self, most: int) -> list[HeuristicResult]:
        results, found = (HeuristicResult * most)(), ctypes.c_int()
        cublaslt.MatmulAlgoGetHeuristic(
            self._handle, self.descriptor, *self.layouts, self._preference(), most,
            results, ctypes.byref(found),
        )  # fmt: skip
        if not found.value:
            raise Unsupported(f"it has no algorithm with epilogue {self.matmul.epilogue.name} here")
        return results[: found.value]

    def _take(self, choice: HeuristicResult) -> None:
        self._choice, self.workspace_bytes = choice, choice.workspaceSize

    def alternatives(self) -> Sequence[Kernel]:
        others = []
        for choice in self._ranked(CANDIDATES)[1:]:
            other = copy.copy(self)  # It shares the descriptors, and so their lock.
            other._take(choice)
            others.append(other)
        return [other for other in others if not other._drops_nan()]

    def launch(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        addresses, layouts = [*inputs, *outputs], self.layouts
        alpha, beta, algorithm = map(ctypes.addressof, (self._alpha, self._beta, self._choice))
        with self._lock:
            for attribute, (place, _) in self._pointers.items():
                if self._last_set.get(place) != addresses[place]:
                    set_attribute(self.descriptor, attribute, addresses[place])
                    self._last_set[place] = addresses[place]
            for offsets in self.geometry.offsets:
                a, b, c, d = [addresses[self._places[role]] + offsets[role] for role in self._roles]
                cublaslt.Matmul(
                    self._handle, self.descriptor,
                    alpha, a, layouts[0], b, layouts[1], beta, c, layouts[2], d, layouts[3],
                    algorithm, workspace, self.workspace_bytes, stream.handle,
                )  # fmt: skip
