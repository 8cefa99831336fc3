"""Raw CUDA C++, compiled with NVRTC at first use."""

from __future__ import annotations

import json
import linecache
import numbers
import re
import struct
import sys
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oprt.arrays.tensor import Tensor
from oprt.caching import BoundedCache
from oprt.dtypes import DType, as_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError, CompileError, require_package
from oprt.graph.ir import frozen

# The C++ type for each letter of signature.cuh.
_NAMES = {dtype.letter: dtype.cpp for dtype in DType} | {"Q": "unsigned long long", "*": "void"}
_HEADERS = {"__half": "cuda_fp16.h", "__nv_bfloat16": "cuda_bf16.h"}
_INCLUDE = Path(__file__).parent

Dimensions = int | Sequence[int]
_Binder = Callable[..., Callable[[], None]]


class CudaKernel:
    """The `__global__` function `name` in `source`. A compile error names the line in your file.

    `options` are NVRTC's, as in `["-DTILE=64", "--use_fast_math", "-I/path/to/include"]`.
    """

    def __init__(self, source: str, name: str, *, options: Sequence[str] = ()) -> None:
        is_text = all(isinstance(each, str) and each for each in (source, name))
        if not (is_text and name.isidentifier()):
            raise ArgumentTypeError("CudaKernel takes source text, and the name of a kernel in it.")
        if not (isinstance(options, list | tuple) and all(isinstance(o, str) for o in options)):
            raise ArgumentTypeError(
                f'{name}: options is a list of flags, as in ["-DTILE=64"], got {options!r}.'
            )
        self.source, self.name, self._options = source, name, tuple(options)
        self._is_template = bool(re.search(rf"template\s*<[^;{{]*\b{name}\s*\(", source))
        frame = sys._getframe(1)
        file = frame.f_code.co_filename
        before, found, _ = "".join(linecache.getlines(file)).partition(source)
        line, file = (before.count("\n") + 1, file) if found else (1, name)
        self._origin = f"#line {line} {json.dumps(file, ensure_ascii=False)}\n"
        # None is ever dropped, as a captured graph may still run its code.
        self._binders: dict[Any, _Binder] = {}
        # A loop repeats a few calls exactly, and checking and packing them is much of their cost.
        self._launches: BoundedCache[Any, Callable[[], None]] = BoundedCache(64)

    def compile(self, *template: Any, capability: tuple[int, int] = (9, 0)) -> list[str]:
        """Compile for these template arguments, with no GPU, and list the parameters' types."""
        return [_spelled(*parameter) for parameter in self._compiled(template, capability)[2]]

    def _compiled(
        self, template: Sequence[Any], capability: tuple[int, int]
    ) -> tuple[bytes, str, list[tuple[str, str]]]:
        require_package("cuda")
        from oprt.cuda.compiler import compile_entry

        arguments = [
            str(each).lower() if isinstance(each, numbers.Integral) else as_dtype(each).cpp
            for each in template
        ]
        entry = f"{self.name}<{', '.join(arguments)}>" if arguments else self.name
        headers = ["prelude.cuh"] + [
            header for kind, header in _HEADERS.items() if kind in entry or kind[2:] in self.source
        ]
        text = "".join(f"#include <{header}>\n" for header in headers) + self._origin + self.source
        text += '\n#line 1 "oprt"\n#include "signature.cuh"\n'
        text += f"__device__ oprt_signature::Text<decltype({entry})> oprt_parameters;\n"
        try:
            cubin, symbol = compile_entry(text, entry, capability, _INCLUDE, self._options)
        except CompileError as error:
            if re.findall(r"^(.*): (?:catastrophic )?error", str(error), re.M)[:1] != ["oprt(2)"]:
                raise
            raise ArgumentValueError(
                f"the source has no kernel {entry}. Check its name and template arguments."
            ) from error
        match = re.search(rb"<oprt:>\0([VRW]*):([^;]*);", cubin)
        assert match
        parameters = list(zip(match[1].decode(), match[2].decode(), strict=True))
        for number, (kind, letter) in enumerate(parameters):
            if kind == "V" and letter in "eE*":
                raise ArgumentTypeError(
                    f"{entry}: parameter {number} must be a pointer, a bool, an integer of 32 or "
                    "64 bits, a float or a double."
                )
        return cubin, symbol, parameters

    def __call__(
        self,
        grid: Dimensions,
        block: Dimensions,
        /,
        *arguments: Any,
        stream: Any,
        template: tuple[Any, ...] | None = None,
        shared_bytes: int = 0,
    ) -> None:
        """Launch on the `stream` that a plugin was given, with tensors and numbers.

        A pointer also takes an address, such as the workspace's, or None. `template` holds dtypes
        and integers. By default it is the first tensor's dtype.
        """
        call = (grid, block, arguments, stream, template, shared_bytes)
        try:
            launch = self._launches[call]
        except (KeyError, TypeError):
            launch = self._bound(*call)
            if _may_be_remembered(call):
                self._launches.add(call, launch)
        launch()

    def _bound(
        self, grid: Any, block: Any, arguments: Any, stream: Any, template: Any, shared_bytes: Any
    ) -> Callable[[], None]:
        # Of a tensor, only its dtype, its device and whether it may be written matter.
        kinds = [each._spec[1::2] if isinstance(each, Tensor) else type(each) for each in arguments]
        key = (stream.gpu, frozen(template), *kinds)
        bind = self._binders.get(key) or self._binders.setdefault(
            key, self._binder(arguments, stream.gpu, template)
        )
        values = [
            each._address if isinstance(each, Tensor) else 0 if each is None else each
            for each in arguments
        ]
        try:
            return bind(_in_three(grid), _in_three(block), shared_bytes, stream, values)
        except struct.error as error:
            raise ArgumentValueError(
                f"{self.name}: a size or an argument does not fit its type ({error})."
            ) from None

    def _binder(self, arguments: Sequence[Any], gpu: Any, template: Any) -> _Binder:
        from oprt.cuda.compiler import module_of
        from oprt.cuda.launching import binder

        if template is None:
            dtypes = [each._spec.dtype for each in arguments if isinstance(each, Tensor)]
            template = dtypes[:1] if self._is_template else ()
        cubin, symbol, parameters = self._compiled(template, gpu.info.capability)
        if len(arguments) != len(parameters):
            listed = ", ".join(_spelled(*parameter) for parameter in parameters)
            raise ArgumentTypeError(
                f"{self.name} takes {len(parameters)} arguments ({listed}), got {len(arguments)}."
            )
        for number, (argument, parameter) in enumerate(zip(arguments, parameters, strict=True)):
            if not _fits(argument, *parameter, gpu.name):
                got = type(argument).__name__
                if isinstance(argument, Tensor):
                    access = "a" if argument._spec.writable else "a read-only"
                    got = f"{access} {argument._spec.dtype} tensor on {argument.device}"
                raise ArgumentTypeError(
                    f"{self.name}: argument {number} is {_spelled(*parameter)}, got {got}."
                )
        letters = [letter if kind == "V" else "Q" for kind, letter in parameters]
        return binder(module_of(cubin), symbol, letters)


def _may_be_remembered(argument: Any) -> bool:
    """A key must keep no memory alive, must not change, and cannot tell 0.0 from -0.0."""
    if isinstance(argument, Tensor):
        return argument._owner is None
    if isinstance(argument, tuple):
        return all(map(_may_be_remembered, argument))
    is_a_zero = isinstance(argument, float | np.floating) and argument == 0
    return isinstance(argument, Hashable) and not is_a_zero


def _in_three(sizes: Any) -> tuple[int, ...]:
    return (*sizes, 1, 1)[:3] if isinstance(sizes, Sequence) else (sizes, 1, 1)


def _spelled(kind: str, letter: str) -> str:
    return f"{'const ' * (kind == 'R')}{_NAMES[letter]}{'*' * (kind != 'V')}"


def _fits(argument: Any, kind: str, letter: str, device: str) -> bool:
    if kind == "V":
        return isinstance(argument, numbers.Real if letter in "fd" else numbers.Integral)
    if not isinstance(argument, Tensor):
        return argument is None or type(argument) is int
    if argument.device != device:
        return False
    return letter in ("*", argument._spec.dtype.letter) and (kind == "R" or argument._spec.writable)
