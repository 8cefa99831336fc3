"""The call path, from a program and its operands to their results.

The fast path confirms that the operands are like the last call's. The slow path describes them, and
looks an executable up by that, or makes one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from oprt.arrays.lookup import describers, note_write
from oprt.errors import DeviceError
from oprt.planner.explanation import Explanation
from oprt.runtime import caches
from oprt.runtime.executable import Executable
from oprt.runtime.operands import Operands
from oprt.runtime.program import NUMBERS, Program
from oprt.settings import this_thread

# Given a call that no executable is known for, it may give something else to run in place of one.
Interceptor = Callable[[Program, Sequence[Any], Any], Any]


def run(
    program: Program,
    operands: Sequence[Any],
    device: Any = None,
    outs: Sequence[Any] = (),
    intercept: Interceptor | None = None,
) -> Any:
    """The results, in a list. A program with structured results gives a list of one."""
    options, fast_path = program.fast_path
    is_usual = device is None and not outs
    if options is this_thread.options and is_usual and (results := fast_path(operands)):
        return results
    try:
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
    arrays = (*operands, *outs) if outs else operands
    try:
        key, addresses, parameters = _described(program, arrays, device, len(outs))
        executable = caches.executables.find(key)
    except Exception:  # An array that must first be seen as a tensor, or a bad one.
        key, addresses, parameters, executable = None, [], (), None

    if executable is None and intercept and not outs:
        executable = intercept(program, operands, device)
        if executable and key and executable.is_reusable:
            caches.executables.add(key, executable)
    if executable is None:
        checked = Operands(program, operands, device, outs)
        if not (key and addresses and checked.are_native):
            return checked.run(executable_for(checked))
        executable = _new_executable(key, checked)
        if device is None and not outs and checked.have_one_library:
            executable.learn_to_recognise(operands)

    if executable.recognise:
        program.fast_path = this_thread.options, executable.run_if_alike
        caches.with_fast_path[program] = None
    results = executable.run(addresses, parameters, arrays)
    for out in outs:
        note_write(out)
    return outs or results


def _described(
    program: Program, operands: Sequence[Any], place: Any, outs: int
) -> tuple[Any, list[int], tuple[Any, ...]]:
    """A key that settles the call's signature and is far cheaper, the addresses and the numbers."""
    key: list[Any] = [program, place, outs, this_thread.options]
    addresses, parameters = [], []
    for operand in operands:
        if (kind := type(operand)) in NUMBERS:
            key.append(kind)
            parameters.append(operand)
        else:
            description, address = describers[kind](operand)
            key.append(description)
            addresses.append(address)
    return tuple(key), addresses, tuple(parameters)


def _new_executable(key: Any, operands: Operands) -> Executable:
    caches.make_room_for(operands.signature.stream)
    executable: Executable = caches.executables.add(key, Executable(operands.signature))
    return executable


def executable_for(operands: Operands) -> Executable:
    """By the tensors that stand for the operands."""
    signature = operands.signature
    place = signature.device, signature.library, signature.own_stream
    key, *_ = _described(signature.program, operands.as_tensors, place, len(signature.outs))
    return caches.executables.find(key) or _new_executable(key, operands)


def explain(
    program: Program, operands: Sequence[Any], device: Any = None, outs: Sequence[Any] = ()
) -> Explanation:
    checked = Operands(program, operands, device, outs)
    executable, _ = executable_for(checked).resolve(checked.parameters)
    return Explanation.of(executable.plan, checked.signature.device)
