"""Finding NVIDIA's shared libraries, and checking that they are of one CUDA generation."""

import ctypes
import functools

import cuda.bindings
from cuda import pathfinder

from oprt.errors import DeviceError

CUDA_MAJOR = int(cuda.bindings.__version__.split(".")[0])


@functools.cache
def load(name: str) -> ctypes.CDLL:
    """The library `name`. One that the process has already loaded, for torch say, is reused."""
    try:
        found = pathfinder.load_nvidia_dynamic_lib(name)
    except pathfinder.DynamicLibNotFoundError:
        raise DeviceError(
            f"the {name} library is not installed. It comes with oprt's extra cu{CUDA_MAJOR}"
        ) from None
    return ctypes.CDLL(found.abs_path)


def require_generation(name: str, major: int) -> None:
    if major != CUDA_MAJOR:
        raise DeviceError(
            f"{name} is for CUDA {major}, but cuda-bindings is for CUDA {CUDA_MAJOR}. Keep the "
            "packages of only one of the extras cu12 and cu13"
        )


def load_nvrtc() -> None:
    import cuda.core  # noqa: F401  Fails here, with a reason, if it does not suit the bindings.

    require_generation("NVRTC", int(float(version_of("nvrtc"))))


def version_of(name: str) -> str:
    """The version of "nvrtc", "cublasLt" or "cudnn", as the library numbers it."""
    if name != "nvrtc":
        return str(load(name)[f"{name}GetVersion"]())
    major, minor = ctypes.c_int(), ctypes.c_int()
    load(name).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def driver_version() -> str:
    from cuda.bindings import driver

    number = driver.cuDriverGetVersion()[1]
    return f"{number // 1000}.{number % 1000 // 10}"
