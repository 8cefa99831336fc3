"""Backends by name, and the order in which they are asked."""

import os
from collections.abc import Sequence

from oprt.backends.contract import Backend
from oprt.backends.cublaslt import CublasLtBackend
from oprt.backends.cudnn import CudnnBackend
from oprt.backends.numpy import NumpyBackend
from oprt.backends.nvrtc import NvrtcBackend
from oprt.errors import UnknownNameError, hint

# Fastest first: cuDNN's activations lose to the generated kernels.
_backends: dict[str, Backend] = {
    backend.name: backend
    for backend in (CublasLtBackend(), NvrtcBackend(), CudnnBackend(), NumpyBackend())
}


def list_backends() -> list[str]:
    """The names of all backends, in their default order, whether or not they can run here."""
    return list(_backends)


def get_backend(name: str) -> Backend:
    try:
        return _backends[name]
    except (KeyError, TypeError):
        way_out = hint(name, _backends, otherwise=f"The backends are {', '.join(_backends)}.")
        raise UnknownNameError(f"Unknown backend {name!r}. {way_out}") from None


def ranked(device_type: str, prefer: Sequence[str]) -> list[Backend]:
    """The backends for a kind of device: those preferred, then OPRT_BACKENDS, then the rest."""
    from_environment = os.environ.get("OPRT_BACKENDS", "").replace(",", " ").split()
    backends = map(get_backend, dict.fromkeys([*prefer, *from_environment, *_backends]))
    return [backend for backend in backends if backend.device_type == device_type]
