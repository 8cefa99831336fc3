"""cuDNN's activation interface. Names are the header's, less their prefix."""

import enum
import functools
import threading
from ctypes import c_double, c_int, c_void_p

from oprt.backends.foreign import CLibrary


class Data(enum.IntEnum):
    FLOAT = 0
    DOUBLE = 1
    HALF = 2
    BFLOAT16 = 9


class Activation(enum.IntEnum):
    SIGMOID = 0
    RELU = 1
    TANH = 2
    CLIPPED_RELU = 3
    ELU = 4
    SWISH = 6


PROPAGATE_NAN = 1
TENSOR_NCHW = 0

cudnn = CLibrary(
    "cudnn",
    {
        "Create": [c_void_p],
        "Destroy": [c_void_p],
        "SetStream": [c_void_p, c_void_p],
        "CreateTensorDescriptor": [c_void_p],
        "DestroyTensorDescriptor": [c_void_p],
        "SetTensor4dDescriptor": [c_void_p, *[c_int] * 6],
        "CreateActivationDescriptor": [c_void_p],
        "DestroyActivationDescriptor": [c_void_p],
        "SetActivationDescriptor": [c_void_p, c_int, c_int, c_double],
        "SetActivationDescriptorSwishBeta": [c_void_p, c_double],
        "ActivationForward": [c_void_p] * 8,
        "ActivationBackward": [c_void_p] * 12,
    },
    declines=lambda status: 3000 <= status < 4000,
)


@functools.cache
def handle_for(device: str) -> tuple[c_void_p, threading.Lock]:
    """A device's handle, and its lock: the stream is part of the handle's state."""
    return cudnn.create("Create", "Destroy"), threading.Lock()
