"""A kernel that is several launches of a header's function templates, on rows of its operands."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from oprt.backends.contract import Kernel, Region
from oprt.backends.nvrtc.cpp import FOLLOW, HEADERS, braced
from oprt.backends.nvrtc.integers import as_signed
from oprt.dtypes import DType
from oprt.graph.ir import Value
from oprt.layout import FULL_ALIGNMENT, rounded_up
from oprt.specs import DeviceInfo

_WORKSPACE, _NULL = -2, -1  # After the operands, among a launch's addresses.


class Pointer(NamedTuple):
    """Some bytes into an operand, or into the workspace. By default it is null."""

    type: str
    itemsize: int
    origin: int = _NULL
    offset: int = 0

    @property
    def is_set(self) -> bool:
        return self.origin != _NULL

    def advanced(self, elements: int) -> Pointer:
        return self._replace(offset=self.offset + elements * self.itemsize) if self.is_set else self

    def as_null(self) -> Pointer:
        return Pointer(self.type, self.itemsize)


def null(dtype: DType) -> Pointer:
    return Pointer(dtype, dtype.itemsize)


class _Launch(NamedTuple):
    entry: str
    blocks: int
    threads: int
    pointers: list[Pointer]
    numbers: list[int]


def _spelled(name: str, argument: Any, leaves: dict[str, Any]) -> str:
    """The C++ for an argument. `leaves` gains its pointers and integers, by their names."""
    if isinstance(argument, str):
        return argument
    if isinstance(argument, Pointer | int):
        leaves[name] = argument
        return name
    parts = argument._asdict().items()
    return braced(*(_spelled(f"{name}_{field}", part, leaves) for field, part in parts))


class LaunchSequence(Kernel):
    """Launches that make the same call share an entry point, since their numbers are arguments."""

    source: str

    def __init__(self, region: Region, device: DeviceInfo, header: str) -> None:
        self.device, self.source = device, f'#include "{header}"\nusing namespace oprt;\n'
        self._operands = region.graph.inputs + region.graph.outputs
        self._entries: dict[str, str] = {}
        self._launches: list[_Launch] = []

    def pointer_to(self, value: Value) -> Pointer:
        """Null for a result that nothing reads."""
        origin = self._operands.index(value) if value in self._operands else _NULL
        return Pointer(value.dtype, value.dtype.itemsize, origin)

    def reserve(self, like: Pointer, count: int) -> Pointer:
        """Room in the workspace for `count` such elements."""
        start = self.workspace_bytes
        self.workspace_bytes += rounded_up(count * like.itemsize, FULL_ALIGNMENT)
        return like._replace(origin=_WORKSPACE, offset=start)

    def add(self, function: str, bounds: str, blocks: int, threads: int, **arguments: Any) -> None:
        """Each argument is an integer, a pointer, a constant in C++, or a named tuple of these."""
        leaves: dict[str, Any] = {}
        spelled = [_spelled(name, argument, leaves) for name, argument in arguments.items()]
        pointers = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Pointer)}
        numbers = {name: leaf for name, leaf in leaves.items() if name not in pointers}
        if (call := f"{function}({', '.join(spelled)});") not in self._entries:
            entry = self._entries[call] = f"oprt_{function.partition('<')[0]}{len(self._entries)}"
            parameters = [f"{pointer.type}* {name}" for name, pointer in pointers.items()]
            parameters += [f"int64 {name}" for name in [*numbers, "is_dependent"]]
            lines = [
                f'extern "C" __global__ void __launch_bounds__({bounds}) {entry}(',
                *textwrap.wrap(f"    {', '.join(parameters)}) {{", 100, subsequent_indent="    "),
                f"  {FOLLOW}",
                *textwrap.wrap(f"  {call}", 100, subsequent_indent="    "),
            ]
            self.source += "\n" + "\n".join(lines) + "\n}\n"
        signed = list(map(as_signed, numbers.values()))
        self._launches.append(
            _Launch(self._entries[call], blocks, threads, [*pointers.values()], signed)
        )

    def load(self, device: str) -> None:
        from oprt.cuda.compiler import load_module
        from oprt.cuda.launching import launcher

        self._module = load_module(self.source, self.device.capability, HEADERS)
        is_dependent = self.device.capability >= (9, 0)  # No block here is light.
        self._launchers = []
        for entry, blocks, threads, pointers, numbers in self._launches:
            shape, types = ((blocks, 1), (threads, 1)), [DType.int64] * len(pointers)
            function, fixed = self._module.get_kernel(entry), [*numbers, is_dependent]
            launch = launcher(function, *shape, types, fixed, is_dependent=is_dependent)
            self._launchers.append((launch, [(each.origin, each.offset) for each in pointers]))

    def launch(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        addresses = (*inputs, *outputs, workspace, 0)
        for launch, places in self._launchers:
            *pointers, last = [addresses[origin] + offset for origin, offset in places]
            launch(pointers, (), (), last, stream)
