"""The call path, from a program and its operands to their results.

The fast path confirms that the operands are like the last call's. The slow path looks an executable
up, first by the operands' shapes and then by all that describes them, or else makes one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

from oprt.arrays.lookup import describers, note_write
from oprt.errors import DeviceError
from oprt.planner.explanation import Explanation
from oprt.runtime import caches
from oprt.runtime.executable import Executable, MutatingExecutable, Runnable
from oprt.runtime.operands import Operands
from oprt.runtime.program import NUMBERS, Program
from oprt.settings import this_thread

# Given a call that no executable is known for, it gives the program to run, or what runs the call.
Interceptor = Callable[[Program, Sequence[Any], Any], Program | Runnable]


def run(
    program: Program,
    operands: Sequence[Any],
    device: Any = None,
    outs: Sequence[Any] = (),
    intercept: Interceptor | None = None,
) -> Any:
    """The results, in a list. A program with structured results gives a list of one."""
    options, latest = program.fast_path
    try:
        is_usual = options is this_thread.options and device is None and not outs
        if is_usual and (addresses := latest.recognise(operands)):
            return latest.run(addresses, operands)
        return _slow_path(program, operands, device, outs, intercept)
    except DeviceError as error:
        if not str(error).startswith((program.name, "step ")):
            error.within(program.name)
        raise


def _slow_path(
    program: Program,
    operands: Sequence[Any],
    device: Any,
    outs: Sequence[Any],
    intercept: Interceptor | None,
) -> Any:
    # Most of a model's operands never change, so confirming a guess is cheaper than describing.
    shapes = _shapes_key(program, operands) if device is None and not outs else None
    executable = shapes and caches.executables_by_shapes.find(shapes)
    if executable and (addresses := executable.recognise(operands)):
        _open_fast_path(program, executable)
        return executable.run(addresses, operands)

    arrays = (*operands, *outs) if outs else operands
    try:
        key, addresses = _described(program, arrays, device, len(outs))
        executable = caches.executables.find(key)
    except Exception:  # An array that must first be seen as a tensor, or a bad one.
        key, addresses, executable = None, [], None

    if executable is None:
        found = intercept(program, operands, device) if intercept and not outs else program
        if isinstance(found, Program):
            checked = Operands(found, operands, device, outs)
            if not (key and addresses and checked.are_native):
                return checked.run(executable_for(checked))
            executable = _new_executable(key, checked)
            del checked  # It holds the operands, which may be donated.
        elif key and found.is_reusable:
            executable = caches.executables.add(key, found)
        else:
            return found.run([], operands)

    if shapes and executable.learn_to_recognise(operands):
        _open_fast_path(program, caches.executables_by_shapes.add(shapes, executable))
    results = executable.run(addresses, arrays)
    for out in outs:
        note_write(out)
    return outs or results


def _open_fast_path(program: Program, executable: Runnable) -> None:
    program.fast_path = this_thread.options, executable
    caches.with_fast_path[program] = None


def _shapes_key(program: Program, operands: Sequence[Any]) -> Any:
    try:
        shapes = tuple(map(getattr, operands, repeat("shape"), repeat(None)))
        return program, this_thread.options, hash(shapes)
    except Exception:  # Symbolic sizes, or a bad array.
        return None


def _described(
    program: Program, operands: Sequence[Any], place: Any, outs: int
) -> tuple[Any, list[int]]:
    """A key that settles the call's signature and is far cheaper, and the arrays' addresses."""
    key: list[Any] = [program, place, outs, this_thread.options]
    addresses = []
    for operand in operands:
        if (kind := type(operand)) in NUMBERS:
            key.append(kind)
        else:
            description, address = describers[kind](operand)
            key.append(description)
            addresses.append(address)
    return tuple(key), addresses


def _new_executable(key: Any, operands: Operands) -> Executable:
    caches.make_room_for(operands.signature.stream)
    kind = MutatingExecutable if operands.signature.program.mutates else Executable
    executable: Executable = caches.executables.add(key, kind(operands.signature))
    return executable


def executable_for(operands: Operands) -> Executable:
    """By the tensors that stand for the operands."""
    signature = operands.signature
    place = signature.device, signature.library, signature.own_stream
    key, _ = _described(signature.program, operands.as_tensors, place, len(signature.outs))
    return caches.executables.find(key) or _new_executable(key, operands)


def explain(
    program: Program, operands: Sequence[Any], device: Any = None, outs: Sequence[Any] = ()
) -> Explanation:
    checked = Operands(program, operands, device, outs)
    executable, _ = executable_for(checked).resolve(checked.parameters)
    written = tuple(executable.traced.targets.values())
    return replace(Explanation.of(executable.plan, checked.signature.device), written=written)
