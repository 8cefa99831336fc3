"""Backends by name, and the order in which they are asked."""

import os
from collections.abc import Sequence

from oprt.backends.contract import Backend
from oprt.backends.cublaslt import CublasLtBackend
from oprt.backends.cudnn import CudnnBackend
from oprt.backends.numpy import NumpyBackend
from oprt.backends.nvrtc import NvrtcBackend
from oprt.errors import ArgumentTypeError, ArgumentValueError, UnknownNameError, hint
from oprt.graph import registry as ops
from oprt.graph.ir import Node

# Fastest first: cuDNN's activations lose to the generated kernels. Plugins come after these.
backends: dict[str, Backend] = {
    backend.name: backend
    for backend in (CublasLtBackend(), NvrtcBackend(), CudnnBackend(), NumpyBackend())
}
BUILT_IN = tuple(backends)
REFERENCE = "reference"  # The CPU backend that all declared ops' references share.


def register_backend(backend: Backend) -> None:
    """Add a backend, or replace an earlier plugin of its name.

    It runs when it is named, preferred or tuned, and for what no built-in backend can run.
    """
    if not isinstance(backend, Backend):
        raise ArgumentTypeError(f"needs an instance of oprt.backends.Backend, got {backend!r}.")
    name, device_type = getattr(backend, "name", None), getattr(backend, "device_type", None)
    if not (isinstance(name, str) and name.isidentifier()) or name in BUILT_IN:
        raise ArgumentValueError(
            f"a backend's name must be an identifier and no built-in one's, got {name!r}."
        )
    if device_type not in ("cuda", "cpu"):
        raise ArgumentValueError(f'the device must be "cuda" or "cpu", got {device_type!r}.')
    backends[name] = backend
    ops.announce_change()


def list_backends() -> list[str]:
    """The names of all backends, in their default order, whether or not they can run here."""
    ops.load_plugins()
    return list(backends)


def get_backend(name: str) -> Backend:
    if not (isinstance(name, str) and (name in backends or name in list_backends())):
        way_out = hint(name, backends, otherwise=f"The backends are {', '.join(backends)}.")
        raise UnknownNameError(f"Unknown backend {name!r}. {way_out}")
    return backends[name]


def preferred(prefer: Sequence[str]) -> list[str]:
    return [*prefer, *os.environ.get("OPRT_BACKENDS", "").replace(",", " ").split()]


def ranked(device_type: str, prefer: Sequence[str]) -> list[Backend]:
    """The backends for a kind of device: those preferred, then OPRT_BACKENDS, then the rest."""
    names = dict.fromkeys([*preferred(prefer), *list_backends()])
    return [backend for backend in map(get_backend, names) if backend.device_type == device_type]


def is_claimed_by_choice(prefer: Sequence[str], node: Node) -> bool:
    """Whether a backend that the user has named or preferred wants this composite whole."""
    names = [node.origin.backend] if node.origin.backend else preferred(prefer)
    return any(get_backend(name).claims(node) for name in names)
