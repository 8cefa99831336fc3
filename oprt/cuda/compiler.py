"""Compiling CUDA C++ with NVRTC, through the disk cache, and loading the result."""

import functools
from pathlib import Path
from typing import Any

from cuda import core, pathfinder
from cuda.core.utils import make_program_cache_key

from oprt.cuda import cache, libraries
from oprt.errors import CompileError


@functools.cache
def _digest_of_headers(directory: Path) -> bytes:
    return cache.digest(b"\0".join(each.read_bytes() for each in sorted(directory.glob("*.cuh"))))


def _settings(capability: tuple[int, int]) -> dict[str, Any]:
    return {
        "arch": "sm_{}{}".format(*capability) + "a" * (capability == (9, 0)),  # For wgmma.
        "std": "c++17",
        "no_cache": libraries.CUDA_MAJOR >= 13 or None,  # NVRTC's own would only repeat ours.
    }


def _key(source: str, settings: dict[str, Any], context: bytes) -> bytes:
    # Headers count by their contents and not their path, so that copies of oprt share one cache.
    options = core.ProgramOptions(**settings)
    return bytes(
        make_program_cache_key(
            code=source, code_type="c++", options=options, target_type="cubin", extra_digest=context
        )
    )


def _run_nvrtc(source: str, options: Any, *entries: str) -> Any:
    try:
        return core.Program(source, "c++", options).compile("cubin", entries)
    except Exception as error:
        raise CompileError(str(error).rpartition("compilation log:")[2].strip()) from None


def compile_cubin(source: str, capability: tuple[int, int], headers: Path) -> bytes:
    """Machine code for generated `source`, which may include `headers`. Needs no GPU."""
    settings = _settings(capability) | {
        "device_as_default_execution_space": True,
        "minimal": True,
        # Left to itself, it would fuse a product for one reader and round it for another.
        "fma": False,
    }

    def make() -> bytes:
        try:
            return bytes(
                _run_nvrtc(source, core.ProgramOptions(include_path=str(headers), **settings)).code
            )
        except CompileError as error:
            lines = [f"{number:4} {line}" for number, line in enumerate(source.splitlines(), 1)]
            raise CompileError("\n".join([str(error), *lines])) from None

    return cache.remembered(_key(source, settings, _digest_of_headers(headers)), make)


def compile_entry(
    source: str, entry: str, capability: tuple[int, int], headers: Path
) -> tuple[bytes, str]:
    """Machine code for an author's source, and the symbol of `entry`, such as `f<float>`."""
    settings, toolkit = _settings(capability), pathfinder.find_nvidia_header_directory("cudart")

    def make() -> bytes:
        folders = [str(folder) for folder in (headers, toolkit) if folder]
        code = _run_nvrtc(source, core.ProgramOptions(include_path=folders, **settings), entry)
        symbol = code.symbol_mapping[entry]
        return (symbol if isinstance(symbol, bytes) else symbol.encode()) + b"\n" + bytes(code.code)

    context = _digest_of_headers(headers) + f"{entry} {toolkit}".encode()
    symbol, _, cubin = cache.remembered(_key(source, settings, context), make).partition(b"\n")
    return cubin, symbol.decode()


def module_of(cubin: bytes) -> Any:
    """Its `get_kernel(name)` is valid while it is kept."""
    return core.ObjectCode.from_cubin(cubin)


@functools.lru_cache(maxsize=2048)
def load_module(source: str, capability: tuple[int, int], headers: Path) -> Any:
    return module_of(compile_cubin(source, capability, headers))
