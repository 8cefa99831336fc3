"""Compiling CUDA C++ with NVRTC, through a disk cache, and loading the result."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path
from typing import Any

from cuda import core
from cuda.core.utils import FileStreamProgramCache, make_program_cache_key

from oprt.cuda import libraries
from oprt.errors import DeviceError

DISK_CACHE_BYTES = 1 << 30
_SEAL_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    user_caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("OPRT_CACHE_DIR") or Path(user_caches, "oprt")).expanduser()


@functools.cache
def _disk_cache(directory: Path) -> Any:
    return FileStreamProgramCache(directory / "kernels", max_size_bytes=DISK_CACHE_BYTES)


@functools.cache
def _digest_of_headers(directory: Path) -> bytes:
    headers = sorted(directory.glob("*.cuh"))
    return _seal(b"\0".join(header.read_bytes() for header in headers))


def _seal(contents: bytes) -> bytes:
    return hashlib.sha256(contents).digest()


def compile_cubin(source: str, capability: tuple[int, int], headers: Path) -> bytes:
    """Machine code for `source`, which may include the .cuh files in `headers`. Needs no GPU."""
    settings = {
        "arch": "sm_{}{}".format(*capability),
        "std": "c++17",
        "device_as_default_execution_space": True,
        "minimal": True,
        "no_cache": libraries.CUDA_MAJOR >= 13 or None,  # NVRTC's own would only repeat ours.
    }
    # The headers count by their contents, so that copies of oprt share one cache.
    key = make_program_cache_key(
        code=source,
        code_type="c++",
        options=core.ProgramOptions(**settings),
        target_type="cubin",
        extra_digest=_digest_of_headers(headers),
    )
    # A cache that is damaged or cannot be written only costs time.
    with contextlib.suppress(OSError):
        entry = _disk_cache(cache_directory()).get(key, b"")
        if entry[:_SEAL_BYTES] == _seal(entry[_SEAL_BYTES:]):
            return bytes(entry[_SEAL_BYTES:])
    cubin = _run_nvrtc(source, core.ProgramOptions(include_path=str(headers), **settings))
    with contextlib.suppress(OSError):
        _disk_cache(cache_directory())[key] = _seal(cubin) + cubin
    return cubin


def _run_nvrtc(source: str, options: Any) -> bytes:
    try:
        return bytes(core.Program(source, "c++", options).compile("cubin").code)
    except Exception as error:
        lines = [f"{number:4} {line}" for number, line in enumerate(source.splitlines(), 1)]
        raise DeviceError("\n".join([f"NVRTC failed: {error}", *lines])) from None


@functools.lru_cache(maxsize=2048)
def load_module(source: str, capability: tuple[int, int], headers: Path) -> Any:
    """The compiled source. Its `get_kernel(name)` is valid while it is kept."""
    return core.ObjectCode.from_cubin(compile_cubin(source, capability, headers))
