"""Tracing a function once, and running it many times."""

from __future__ import annotations

import copy
import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oprt.api import mutation, trees
from oprt.api.draws import warning_of_draws
from oprt.api.torch_hooks import intercept, is_being_compiled, without_gradients
from oprt.caching import BoundedCache, enrol
from oprt.dtypes import as_result_dtype
from oprt.errors import ArgumentTypeError, prefix_errors
from oprt.graph.closure import Closure, Conversion
from oprt.graph.ir import Scalar, frozen
from oprt.graph.tracer import Tracer, as_arguments, as_shared_argument, wrap
from oprt.graph.tracing import Values, as_value, current_trace
from oprt.picking import picker
from oprt.pickling import reduced
from oprt.planner.explanation import Explanation
from oprt.runtime import caches, dispatch
from oprt.runtime.program import OperandType, Program, Snapshots, Traced, record_on
from oprt.runtime.targets import watched
from oprt.settings import this_thread
from oprt.specs import ArraySpec

_DECORATED: Any = ...  # The function, where it has yet to be given.


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


class FunctionProgram(Program):
    """A function, with the structure of its arguments, and those that are not operands."""

    replays = True

    def __init__(self, owner: Jitted, arguments: trees.Template) -> None:
        # Weakly, as the caches hold this, and must not keep the function and its closure alive.
        self._owner = weakref.ref(owner)
        self.name, self._arguments = name_of(owner._function), arguments
        self.mutates = bool(owner._mutates)

    @property
    def owner(self) -> Jitted:
        owner = self._owner()
        assert owner
        return owner

    def trace(self, types: Sequence[OperandType], convert: Conversion | None = None) -> Traced:
        owner, rebuild, targets = self.owner, None, {}
        specs = [kind for kind in types if isinstance(kind, ArraySpec)]

        def record(*operands: Any) -> Values:
            nonlocal rebuild
            tracers = as_arguments(operands)
            arrays = [(x, x.value) for x in tracers if not isinstance(x, Scalar)]
            args, kwargs = self._arguments.fill(tracers)
            with warning_of_draws(owner._function, (*args, *kwargs.values())):
                result, names = mutation.call(owner._function, owner._mutates, args, kwargs)
            outputs, rebuild = trees.traced_results(result)
            for at, (array, given) in enumerate(arrays, -len(arrays)):
                if array.value is not given:
                    targets[at] = name = names[id(array)]
                    with prefix_errors(f"{self.name}: cannot write to {name}"):
                        as_result_dtype(specs[at].dtype)
                    outputs += (array.value,)
            return outputs

        closure = Closure(owner._snapshots.of, convert=convert)
        graph, captured = record_on(types, record, closure)
        constants = [each.array for each in captured.values()]
        closed_over = tuple(watched(closure.originals.values())) if targets else ()
        return Traced(graph, constants, rebuild, targets, closed_over)


class _Settings(NamedTuple):
    """For arguments of one structure and types: the programs, by their other leaves."""

    settings_in: Callable[[Sequence[Any]], Sequence[Any]]
    operands_in: Callable[[Sequence[Any]], Sequence[Any]]
    programs: BoundedCache[tuple[Any, ...], FunctionProgram]


class Jitted:
    def __init__(self, function: Callable[..., Any], mutates: tuple[str, ...] = ()) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._mutates, self._snapshots = function, mutates, Snapshots()
        self._token = enrol(self)
        self._programs: BoundedCache[Any, FunctionProgram] = BoundedCache(256)
        self._settings: BoundedCache[Any, _Settings] = BoundedCache(16)
        self._traced: weakref.WeakSet[FunctionProgram] = weakref.WeakSet()  # Evicted ones too.
        # Its plans hold the snapshots, which must not outlive it.
        weakref.finalize(self, caches.forget_programs, self._traced).atexit = False

    def __reduce__(self) -> Any:
        return reduced(self, self._function, (jit, (self._function, self._mutates)))

    def __deepcopy__(self, memo: Any) -> Jitted:
        """A function is shared, as by `copy`. A layer or a method is copied with its object."""
        is_shared = isinstance(self._function, types.FunctionType | functools.partial)
        return self if is_shared else Jitted(copy.deepcopy(self._function, memo), self._mutates)

    def __set_name__(self, owner: type, name: str) -> None:
        """Become a method. With `__get__`, torch 2.11 could not compile an object holding this."""

        def method(*args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        setattr(owner, name, functools.update_wrapper(method, self._function, updated=()))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if this_thread.trace is not None:
            return self._inside_a_trace(args, kwargs)
        if is_being_compiled():
            from oprt.torch.dynamo import call, call_between_graphs

            return (call_between_graphs if self._mutates else call)(self._token, args, kwargs)
        leaves, structure = trees.flatten_quickly((args, kwargs))
        program = self._programs.get(kinds := (structure, *map(type, leaves)))
        if program is None:
            program, leaves = self._bind_quickly((args, kwargs), kinds, leaves)
        return dispatch.run(program, leaves, None, (), intercept)[0]

    def _bind_quickly(
        self, arguments: Any, kinds: tuple[Any, ...], leaves: list[Any]
    ) -> tuple[FunctionProgram, list[Any]]:
        """Beside an integer, a flag or a string, hundreds of arrays need no closer look."""
        known = self._settings.get(kinds)
        if known and (program := known.programs.get(tuple(known.settings_in(leaves)))):
            return program, list(known.operands_in(leaves))
        program, operands = self._bind(arguments)
        places = [at for at, leaf in enumerate(leaves) if type(leaf) in (int, bool, str)]
        others = sorted(set(range(len(leaves))).difference(places))
        # A list of numbers is one operand.
        if len(others) == len(operands) and all(leaves[a] is x for a, x in zip(others, operands)):  # noqa: B905
            known = known or _Settings(picker(places), picker(others), BoundedCache(16))
            self._settings.add(kinds, known).programs.add(tuple(known.settings_in(leaves)), program)
        return program, operands

    def _inside_a_trace(self, args: Any, kwargs: Any) -> Any:
        """Its arguments are the outer trace's affair, but its closure keeps its own snapshots."""
        template, arrays = trees.Template.split((args, kwargs), trees.is_array)
        given = map(_shared if self._mutates else as_value, arrays)
        args, kwargs = template.fill_arguments(given)
        recording = current_trace()
        closure, rebound = recording.closure, len(recording.rebound)
        outer, closure.snapshot = closure.snapshot, self._snapshots.of
        try:
            result, _ = mutation.call(self._function, self._mutates, args, kwargs)
        finally:
            closure.snapshot = outer
        leaves, structure = trees.flatten_quickly(result)
        used = [x.value for x in (*leaves, *arrays) if isinstance(x, Tracer)]
        recording.warn_of_lost_writes(tuple(used), rebound)
        # As outside a trace, a result shares no memory.
        return structure.unflatten([copy.copy(x) if isinstance(x, Tracer) else x for x in leaves])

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


def _shared(array: Any) -> Any:
    if not isinstance(array, Tracer):
        array = wrap(as_value(array))
        array.read_only = "the traced function closes over it. Make it a parameter in mutates=."
    return as_shared_argument(array)


def jit(
    function: Callable[..., Any] = _DECORATED, mutates: str | Sequence[str] = ()
) -> Callable[..., Any]:
    """Trace `function` once for each set of shapes and dtypes, and run it fused.

    Arrays and floats, in any nesting of dicts, tuples and lists, may change between calls. A new
    value of any other argument traces again. Arrays that `function` closes over are copied once.

    `mutates` names the parameters whose arrays it may write, as in `x[i] = y` or `x += y`.
    As a decorator, that is `@jit(mutates="x")`.
    """
    if function is _DECORATED:
        return functools.partial(jit, mutates=mutates)
    if not callable(function):
        raise ArgumentTypeError(f"jit takes a function, got {function!r}.")
    names = mutation.checked_names(function, mutates)
    if not isinstance(function, Jitted):
        return Jitted(function, names)
    if set(names) <= set(function._mutates):
        return function
    return Jitted(function._function, (*function._mutates, *names))
