"""Tracing a function once, and running it many times."""

from __future__ import annotations

import copy
import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from oprt.api import trees
from oprt.api.torch_hooks import intercept, is_being_compiled, without_gradients
from oprt.caching import BoundedCache, enrol
from oprt.errors import ArgumentTypeError
from oprt.graph.closure import Closure, Conversion
from oprt.graph.ir import frozen
from oprt.graph.tracing import Values, as_value, current_trace
from oprt.pickling import reduced
from oprt.planner.explanation import Explanation
from oprt.runtime import caches, dispatch
from oprt.runtime.program import OperandType, Program, Snapshots, Traced, record_on
from oprt.settings import this_thread


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


class FunctionProgram(Program):
    """A function, with the structure of its arguments, and those that are not operands."""

    replays = True

    def __init__(self, owner: Jitted, arguments: trees.Template) -> None:
        # Weakly, as the caches hold this, and must not keep the function and its closure alive.
        self._owner = weakref.ref(owner)
        self.name, self._arguments = name_of(owner._function), arguments

    @property
    def owner(self) -> Jitted:
        owner = self._owner()
        assert owner
        return owner

    def trace(self, types: Sequence[OperandType], convert: Conversion | None = None) -> Traced:
        rebuild = None

        def record(*operands: Any) -> Values:
            nonlocal rebuild
            args, kwargs = self._arguments.fill_traced(operands)
            outputs, rebuild = trees.traced_results(self.owner._function(*args, **kwargs))
            return outputs

        closure = Closure(self.owner._snapshots.of, convert=convert)
        graph, captured = record_on(types, record, closure)
        return Traced(graph, [each.array for each in captured.values()], rebuild)


class Jitted:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._snapshots = function, Snapshots()
        self._token = enrol(self)
        self._programs: BoundedCache[Any, FunctionProgram] = BoundedCache(256)
        self._traced: weakref.WeakSet[FunctionProgram] = weakref.WeakSet()  # Evicted ones too.
        # Its plans hold the snapshots, which must not outlive it.
        weakref.finalize(self, caches.forget_programs, self._traced).atexit = False

    def __reduce__(self) -> Any:
        return reduced(self, self._function, (jit, (self._function,)))

    def __deepcopy__(self, memo: Any) -> Jitted:
        """A function is shared, as by `copy`. A layer or a method is copied with its object."""
        is_shared = isinstance(self._function, types.FunctionType | functools.partial)
        return self if is_shared else Jitted(copy.deepcopy(self._function, memo))

    def __set_name__(self, owner: type, name: str) -> None:
        """Become a method. With `__get__`, torch 2.11 could not compile an object holding this."""

        def method(*args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        setattr(owner, name, functools.update_wrapper(method, self._function, updated=()))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if this_thread.trace is not None:
            return self._inside_a_trace(args, kwargs)
        if is_being_compiled():
            from oprt.torch.dynamo import call

            return call(self._token, args, kwargs)
        leaves, structure = trees.flatten_quickly((args, kwargs))
        program = self._programs.get((structure, *map(type, leaves)))
        if program is None:
            program, leaves = self._bind((args, kwargs))
        return dispatch.run(program, leaves, None, (), intercept)[0]

    def _inside_a_trace(self, args: Any, kwargs: Any) -> Any:
        """Its arguments are the outer trace's affair, but its closure keeps its own snapshots."""
        template, arrays = trees.Template.split((args, kwargs), trees.is_array)
        args, kwargs = template.fill_traced(map(as_value, arrays))
        closure = current_trace().closure
        outer, closure.snapshot = closure.snapshot, self._snapshots.of
        try:
            return self._function(*args, **kwargs)
        finally:
            closure.snapshot = outer

    def _explain(self, args: Any, kwargs: Any) -> Explanation:
        with without_gradients():
            return dispatch.explain(*self._bind((args, kwargs)))

    def _bind(self, arguments: Any) -> tuple[FunctionProgram, list[Any]]:
        leaves, structure = trees.flatten(arguments)
        flags = list(map(trees.is_operand, leaves))
        trees.refuse_hidden_arrays(
            leaf for leaf, flag in zip(leaves, flags, strict=True) if not flag
        )
        operands = [leaf for leaf, flag in zip(leaves, flags, strict=True) if flag]
        # With operands alone, this is the key that a call tries first.
        key = (
            structure,
            *(
                type(leaf) if flag else frozen(leaf)
                for leaf, flag in zip(leaves, flags, strict=True)
            ),
        )
        try:
            program = self._programs.get(key)
        except TypeError as error:
            raise ArgumentTypeError(
                f"{name_of(self._function)}: an argument is neither an array nor hashable "
                f"({error}). Pass arrays in dicts, tuples and lists."
            ) from None
        if program is None:
            template = trees.Template(leaves, structure, flags)
            program = self._programs.add(key, FunctionProgram(self, template))
            self._traced.add(program)
        return program, operands


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Trace `function` once for each set of shapes and dtypes, and run it fused.

    Arrays and floats, in any nesting of dicts, tuples and lists, may change between calls. A new
    value of any other argument traces again. Arrays that `function` closes over are copied once.
    """
    if not callable(function):
        raise ArgumentTypeError(f"jit takes a function, got {function!r}.")
    return function if isinstance(function, Jitted) else Jitted(function)
