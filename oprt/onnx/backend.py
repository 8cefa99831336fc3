"""oprt behind ONNX's standard backend interface."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx import ModelProto
from onnx.backend import base

from oprt import cuda
from oprt.api.options import options
from oprt.errors import ArgumentTypeError, Unsupported
from oprt.onnx import load
from oprt.onnx.model import Model


class BackendRep(base.BackendRep):  # type: ignore[misc]
    def __init__(self, model: Model, device: str) -> None:
        self._model, self._device = model, device
        self._outputs = base.namedtupledict("Outputs", model.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> Any:
        """`inputs` is a mapping, a list in the graph's order, or the only input."""
        names = self._model.input_names
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(names):
                raise ArgumentTypeError(f"the model takes {names}, got {len(listed)} inputs.")
            inputs = dict(zip(names, listed, strict=True))
        with options(device=self._device):
            results = self._model(inputs)
        return self._outputs(*(results[name] for name in self._model.output_names))


class Backend(base.Backend):  # type: ignore[misc]
    """Devices are spelled as in ONNX: "CPU", "CUDA" or "CUDA:1"."""

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        return BackendRep(load(model), device.lower())

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            load(model)
        except Unsupported:
            return False
        return cls.supports_device(device)

    @classmethod
    def run_node(cls, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported("oprt runs whole models. Put the node in one, and use run_model.")

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU" or (device.partition(":")[0] == "CUDA" and cuda.is_available())
