"""Finding NVIDIA's shared libraries, and checking that they are of one CUDA generation."""

import ctypes
import functools
import importlib.metadata
import sys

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


def conflict() -> str:
    """How packages of two CUDA generations are mixed here, if they are, and the way out."""
    wheels = ["nvidia-cudnn-cu12", "nvidia-cudnn-cu13"]
    has_both = all(any(importlib.metadata.distributions(name=wheel)) for wheel in wheels)
    remove_both = f'Run "pip uninstall {" ".join(wheels)}", and then install'
    torch_cuda = getattr(sys.modules.get("torch.version"), "cuda", None)
    if torch_cuda and (major := int(torch_cuda.split(".")[0])) != CUDA_MAJOR:
        other_extra = f", or oprt with the extra cu{major}" * (major >= 12)
        return (
            f"torch is built for CUDA {major}, but oprt's packages are for CUDA {CUDA_MAJOR}. "
            f"{remove_both if has_both else 'Install'} a torch for CUDA {CUDA_MAJOR}{other_extra}"
        )
    if has_both:
        return (
            f"both {' and '.join(wheels)} are installed, and one has overwritten the other's "
            f"files. {remove_both} oprt with one extra: that of torch's CUDA, if you use torch"
        )
    return ""


def require_generation(name: str, major: int) -> None:
    if major != CUDA_MAJOR:
        raise DeviceError(
            conflict()
            or f"{name} is for CUDA {major}, but cuda-bindings is for CUDA {CUDA_MAJOR}. Keep the "
            "packages of only one of the extras cu12 and cu13"
        )


def load_nvrtc() -> None:
    import cuda.core  # noqa: F401  Fails here, with a reason, if it does not suit the bindings.

    require_generation("NVRTC", nvrtc_version()[0])


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    load("nvrtc").nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def version_of(name: str) -> str:
    """The version of "nvrtc", "cublasLt" or "cudnn", as the library numbers it."""
    if name == "nvrtc":
        return "{}.{}".format(*nvrtc_version())
    return str(load(name)[f"{name}GetVersion"]())


def driver_version() -> str:
    from cuda.bindings import driver

    number = driver.cuDriverGetVersion()[1]
    return f"{number // 1000}.{number % 1000 // 10}"
