"""Compiling CUDA C++ with NVRTC, through the disk cache, and loading the result."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cuda import core
from cuda.bindings import nvrtc
from cuda.core.utils import make_program_cache_key

from oprt.cuda import cache, includes, libraries
from oprt.errors import CompileError

_ELF = b"\x7fELF"  # How a cubin begins.


@functools.cache
def _digest_of_headers(directory: Path) -> bytes:
    return cache.digest(b"\0".join(each.read_bytes() for each in sorted(directory.glob("*.cuh"))))


@functools.cache
def _known_capabilities() -> list[tuple[int, int]]:
    return [divmod(number, 10) for number in nvrtc.nvrtcGetSupportedArchs()[1]]


def _architecture(capability: tuple[int, int]) -> str:
    """The card's own, or for a card newer than NVRTC, the nearest whose code it can run."""
    known = _known_capabilities()
    if capability in known:
        return "sm_{}{}".format(*capability) + "a" * (capability == (9, 0))  # For wgmma.
    # Only x.0 will do. Code for an embedded chip, such as 8.7 or 10.1, runs on no other.
    older = [major for major, minor in known if minor == 0 and major <= capability[0]]
    if not older:
        raise CompileError(
            "NVRTC {} needs compute capability {}.{} or later, got {}.{}. An older card needs "
            "the extra cu12.".format(libraries.version_of("nvrtc"), *min(known), *capability)
        )
    # A cubin runs within its generation. PTX runs on all later ones, as the driver compiles it.
    return f"{'sm' if capability[0] in older else 'compute'}_{max(older)}0"


def _settings(capability: tuple[int, int]) -> dict[str, Any]:
    return {
        "arch": _architecture(capability),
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


def _run_nvrtc(
    source: str,
    options: Any,
    entries: Sequence[str] = (),
    more_flags: Sequence[str] = (),
    headers: Mapping[str, bytes] = {},
) -> tuple[bytes, list[bytes]]:
    """The code, and the entries' symbols. `core.Program` would need a driver to make PTX."""

    def read(size_of: Any, fill: Any) -> bytes:
        fill(program, contents := bytearray(size_of(program)[1]))
        return bytes(contents)

    flags = [*options.as_bytes("nvrtc"), *map(str.encode, more_flags)]
    names = [entry.encode() for entry in entries]
    in_memory = len(headers), [*headers.values()], [*map(str.encode, headers)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), options.name.encode(), *in_memory)
    try:
        for name in names:
            nvrtc.nvrtcAddNameExpression(program, name)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status:
            log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise CompileError(log.decode(errors="replace").strip("\0\n ") or status.name)
        cubin = read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        code = cubin or read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        return code, [nvrtc.nvrtcGetLoweredName(program, name)[1] for name in names]
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_cubin(source: str, capability: tuple[int, int], headers: Path) -> bytes:
    """A cubin, or else PTX, for generated `source`, which may include `headers`. Needs no GPU."""
    settings = _settings(capability) | {
        "device_as_default_execution_space": True,
        "minimal": libraries.nvrtc_version() >= (12, 4),
        # Left to itself, it would fuse a product for one reader and round it for another.
        "fma": False,
    }

    def make() -> bytes:
        try:
            return _run_nvrtc(source, core.ProgramOptions(include_path=str(headers), **settings))[0]
        except CompileError as error:
            lines = [f"{number:4} {line}" for number, line in enumerate(source.splitlines(), 1)]
            raise CompileError("\n".join([str(error), *lines])) from None

    return cache.remembered(_key(source, settings, _digest_of_headers(headers)), make)


def compile_entry(
    source: str, entry: str, capability: tuple[int, int], headers: Path, flags: Sequence[str]
) -> tuple[bytes, str]:
    """The code for an author's source, and the symbol of `entry`, such as `f<float>`.

    The initial bytes of the source's variables can be found in the code.
    """
    settings, toolkit = _settings(capability), includes.toolkit_folders()

    def make() -> bytes:
        # The last folders, so that an author's own copy of CUB, say, is found first.
        every_flag = [*flags, *(f"-I{folder}" for folder in toolkit)]
        options = core.ProgramOptions(include_path=str(headers), **settings)
        try:
            code, (symbol,) = _run_nvrtc(source, options, [entry], every_flag, includes.STANDARD)
        except CompileError as error:
            raise CompileError(f"{error}{includes.advice(str(error))}") from None
        return symbol + b"\n" + (code if code.startswith(_ELF) else code + _variables_of(code))

    context = b"\0".join(
        [
            _digest_of_headers(headers),
            repr((entry, toolkit, flags, includes.STANDARD)).encode(),
            *includes.own_headers(source, flags),
        ]
    )
    symbol, _, cubin = cache.remembered(_key(source, settings, context), make).partition(b"\n")
    return cubin, symbol.decode()


def _variables_of(ptx: bytes) -> bytes:
    """PTX spells their bytes in decimal. These may follow it, since it ends at a NUL."""
    initializers = re.findall(rb"\.b8 \S+ = \{([\d, ]+)\}", ptx)
    return bytes(int(byte) for each in initializers for byte in each.split(b","))


def module_of(code: bytes) -> Any:
    """Its `get_kernel(name)` is valid while it is kept."""
    is_cubin = code.startswith(_ELF)
    return core.ObjectCode.from_cubin(code) if is_cubin else core.ObjectCode.from_ptx(code)


@functools.lru_cache(maxsize=2048)
def load_module(source: str, capability: tuple[int, int], headers: Path) -> Any:
    return module_of(compile_cubin(source, capability, headers))
