"""The headers that an author's source may include."""

import re
from collections.abc import Sequence
from pathlib import Path

from cuda import pathfinder

from oprt.cuda.libraries import CUDA_MAJOR

_FROM_C = ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib")
_FROM_CXX = ("array", "cmath", "cstddef", "cstdint", "limits", "tuple", "type_traits", "utility")
_LIBC = b"#include <libc.cuh>\n"
_LIBCUDACXX = _LIBC + b"#include <cuda/std/%b>\nnamespace std { using namespace cuda::std; }\n"

# NVRTC cannot read the host's headers. These stand in for those that kernels usually include.
STANDARD = {
    "cuda.h": _LIBC,
    **{header: _LIBC for name in _FROM_C for header in (f"{name}.h", f"c{name}")},
    **{name: _LIBCUDACXX % name.encode() for name in _FROM_CXX},
}


def toolkit_folders() -> list[str]:
    """Those of the CUDA runtime, and of CCCL, which is CUB, Thrust and libcu++."""
    return [*filter(None, map(pathfinder.find_nvidia_header_directory, ("cudart", "cccl")))]


def advice(log: str) -> str:
    """The way out, if the compiler's log says that a header is missing."""
    if not (missing := re.search(r'(?:cannot|could not) open source file "(.+?)"', log)):
        return ""
    if re.match(r"(cub|cuda|nv|thrust)/", missing[1]) and len(toolkit_folders()) < 2:
        package = "nvidia-cuda-cccl" + "-cu12" * (CUDA_MAJOR == 12)
        return f"\n{missing[1]} is in the package {package}. Install oprt's extra cu{CUDA_MAJOR}."
    return f'\nName the folder that holds {missing[1]}, as in options=["-I/path/to/include"].'


def own_headers(source: str, flags: Sequence[str]) -> list[bytes]:
    """The contents of the author's headers that `source` reaches, so that an edit recompiles it."""

    def values_of(option: str) -> list[str]:
        return re.findall(rf"^(?:{option})[=\s]*(.+)", "\n".join(flags), re.MULTILINE)

    def included_by(text: str) -> list[str]:
        return re.findall(r'#\s*include\s*["<](.+?)[">]', text)

    folders = [*map(Path, values_of("-I|--include-path"))]
    found: dict[Path, bytes] = {}
    pending = [(Path(), name) for name in included_by(source) + values_of("-include|--pre-include")]
    while pending:
        beside, name = pending.pop()
        for path in ((folder / name).resolve() for folder in (beside, *folders)):
            if path not in found and path.is_file():
                found[path] = path.read_bytes()
                pending += [(path.parent, n) for n in included_by(found[path].decode("latin-1"))]
    return list(found.values())
