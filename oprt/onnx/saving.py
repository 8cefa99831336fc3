"""From a function or a net to an ONNX file."""

from __future__ import annotations

import inspect
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx
import optree
from onnx import ModelProto, ValueInfoProto, helper, numpy_helper

from oprt.api import trees
from oprt.api.jit import name_of
from oprt.api.net import Net
from oprt.arrays.lookup import library_of
from oprt.dtypes import DType, as_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError, Unsupported
from oprt.graph import tracing
from oprt.graph.closure import Closure
from oprt.graph.ir import Value
from oprt.onnx import calls
from oprt.onnx.exporting import OPSETS, Functions, Writer
from oprt.onnx.tensors import ELEMENT_TYPES
from oprt.runtime.program import Snapshots

IR_VERSION = 10


def model_of(function: Callable[..., Any] | Net, args: Sequence[Any]) -> ModelProto:
    if isinstance(function, Net):
        if len(args) not in (1, 2):
            raise ArgumentTypeError("save takes a net's feeds, and optionally its outputs' names.")
        function, args = function._bound(*args)
    if not callable(function):
        raise ArgumentTypeError(f"save takes a function or a Net, got {function!r:.80}.")
    template, examples = trees.Template.split(tuple(args))
    taken: set[str] = set()
    input_names = _unique(_input_names(function, args), taken)
    output_names = []

    def record(*inputs: Value) -> Iterable[Value]:
        result = function(*template.fill_arguments(inputs))
        output_names.extend(_unique(_leaf_names(result, "output", keys_suffice=True), taken))
        return map(tracing.as_value, trees.Template.split(result)[1])

    closure = Closure(Snapshots().of)
    graph = tracing.trace(record, _inputs_like(examples), closure)
    if not graph.outputs:
        raise ArgumentValueError(f"{name_of(function)} returns no array, so nothing can be saved.")
    for check in graph.checks:
        check.enforce(())
    captured = {each.value: each.array for each in closure.arrays.values()}
    weights = {value: f"%weight{at}" for at, value in enumerate(graph.free_values())}
    if strays := weights.keys() - captured.keys():
        raise ArgumentTypeError(f"the traced value {strays.pop()!r} comes from another function.")
    _require_room(sum(value.size * value.dtype.widened.itemsize for value in weights))

    functions = Functions()
    writer = Writer(functions, weights | dict(zip(graph.inputs, input_names, strict=True)))
    writer.name_outputs(writer.graph(graph, graph.inputs), output_names)
    read = {name for node in writer.nodes for name in node.input}  # Resize needs no tables.
    initializers = [
        numpy_helper.from_array(captured[value].numpy().astype(value.dtype.widened.numpy), name)
        for value, name in weights.items()
        if name in read
    ]
    inputs = list(map(_declared, input_names, graph.inputs))
    outputs = list(map(_declared, output_names, graph.outputs))
    model = helper.make_model(
        helper.make_graph(writer.nodes, name_of(function), inputs, outputs, initializers),
        ir_version=IR_VERSION,
        opset_imports=OPSETS,
        functions=functions.all(),
        producer_name="oprt",
    )
    model.metadata_props.add(key=calls.VERSION_KEY, value=str(calls.VERSION))
    return model


def write(model: ModelProto, path: str | os.PathLike[str]) -> None:
    """The path holds the old file or the whole new one, whatever happens."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"save takes a path second, got {type(path).__name__}.")
    target = Path(path).resolve()
    draft = target.parent / f".{uuid.uuid4().hex}.onnx"
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(model.SerializeToString())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise ArgumentValueError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if draft.exists():
            draft.unlink()


def _require_room(size: int) -> None:
    if size >= onnx.checker.MAXIMUM_PROTOBUF:
        raise Unsupported(
            f"the function closes over {size / 1e9:.1f} GB of arrays, and an ONNX file holds 2 GB. "
            "Pass them as arguments."
        )


def _inputs_like(examples: Sequence[Any]) -> tuple[Value, ...]:
    """A float becomes an array of shape (), which like the float widens nothing that it meets."""
    views = [library_of(x).view(x) if trees.is_array(x) else None for x in examples]
    arrays = [None if x is None else Value(x.shape, as_dtype(x.dtype).widened) for x in views]
    is_wide = any(x is not None and x.dtype is DType.float64 for x in arrays)
    dtype = DType.float64 if is_wide else DType.float32
    return tuple(Value((), dtype, weak=True) if x is None else x for x in arrays)


def _declared(name: str, value: Value) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, ELEMENT_TYPES[value.dtype], value.shape)


def _input_names(function: Callable[..., Any], args: Sequence[Any]) -> list[str]:
    try:
        bound = inspect.signature(function).bind(*args)
    except TypeError as error:
        raise ArgumentTypeError(
            f"cannot call {name_of(function)} on the examples: {error}."
        ) from None
    named = {name: tree for name, tree in bound.arguments.items() if trees.Template.split(tree)[1]}
    return [
        leaf
        for name, tree in named.items()
        for leaf in _leaf_names(tree, name, keys_suffice=len(named) == 1)
    ]


def _leaf_names(tree: Any, root: str, *, keys_suffice: bool) -> list[str]:
    """A name such as "p.w1" for each array or float. A lone dict's keys need no `root`."""
    leaves, structure = trees.flatten(tree)
    prefix = [] if keys_suffice and isinstance(tree, dict) else [root]
    return [
        ".".join(map(str, [*prefix, *path]))
        for path, leaf in zip(optree.treespec_paths(structure), leaves, strict=True)
        if trees.is_operand(leaf)
    ]


def _unique(names: Iterable[str], taken: set[str]) -> list[str]:
    """ONNX has one namespace, where a net may write to a blob that it was fed."""
    unique = []
    for name in names:
        if not name or name.startswith("%"):
            raise ArgumentValueError(f"a name must not be empty or begin with %, got {name!r}.")
        while name in taken:
            name += "_"
        taken.add(name)
        unique.append(name)
    return unique
