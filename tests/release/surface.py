"""oprt's public names and signatures as lines of text, and the ways in which they can break."""

import ast
import contextlib
import importlib
import inspect
import io
import re
from typing import NamedTuple

import numpy as np

import oprt
from oprt import cli
from oprt.onnx.backend import Backend as OnnxBackend
from tests.release.samples import onnx_model

MODULES = ["", ".ops", ".nn", ".onnx", ".optim", ".random", ".torch", ".testing", ".backends"]
# These classes are public, but only oprt makes them, and only some of their members are public.
GIVEN_TO_USERS = ["Graph", "Node", "Region", "Scalar", "Tensor", "Value"]
UNDOCUMENTED = {
    *("checks", "free_values", "needed_for", "producers", "pruned", "structure"),  # Of Graph.
    *("operands", "origin", "pointwise"),  # Of Node.
    *("convolves", "is_all_builtin", "primitives"),  # Of both.
    *("key", "of", "of_size", "parameter", "varies", "weak"),  # Of Value and Scalar.
    "within",  # Of the errors.
}
MACHINERY = re.compile(r"__(.*init.*|new|repr|hash|reduce.*|.etstate|getnewargs|...attr)__")


def lines(with_torch=True):
    """Each is a name, and then its parameters if it can be called."""
    for suffix in MODULES:
        if with_torch or suffix != ".torch":
            module = importlib.import_module(f"oprt{suffix}")
            for name in module.__all__:
                yield from _described(f"{module.__name__}.{name}", getattr(module, name))
    yield from _described("oprt.onnx.backend.Backend", OnnxBackend)
    for label, instance, names in _instances():
        for name in filter(lambda name: hasattr(instance, name), names.split()):
            yield f"{label}.{name}{_signature(getattr(instance, name))}"
    for name in oprt.list_ops():
        op = oprt.get_op(name)
        yield f"op {name}{_signature(op)}"
        for each in op.schema.attributes.values():
            yield from (f"op {name} with {each.name}={choice!r}" for choice in each.choices)
    yield from _command_line()


def by_name():
    """All that pickles as a name, and needs no torch: functions, ops, classes and errors."""
    modules = [importlib.import_module(f"oprt{each}") for each in MODULES if each != ".torch"]
    found = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    errors = vars(oprt.errors).items()
    found |= {f"oprt.errors.{name}": each for name, each in errors if name.endswith("Error")}
    return {path: each for path, each in found.items() if callable(each)}


def _described(path, thing):
    if not inspect.isclass(thing):
        yield path + _signature(thing)
        return
    yield path + ("" if path.rpartition(".")[2] in GIVEN_TO_USERS else _signature(thing))
    for base in thing.__mro__[1:]:
        if _is_public_base(base):
            yield f"{path} derives from {base.__name__}"
    for name in _members(thing):
        has_parameters = name == "__call__" or not name.startswith("_")
        yield f"{path}.{name}{_signature(getattr(thing, name, None)) * has_parameters}"


def _is_public_base(base):
    package = base.__module__.partition(".")[0]
    if package == "oprt":
        return base.__name__ in ("Activation", "Layer", "OprtError", "Value")
    return base is not object and package != "abc"


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("oprt.")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(names - UNDOCUMENTED):
        is_operator = name.endswith("__") and inspect.isfunction(getattr(cls, name, None))
        if not name.startswith("_") or (is_operator and not MACHINERY.fullmatch(name)):
            yield name


def _instances():
    """Objects whose classes have no public name, or whose attributes are set when they are made."""
    x = np.ones(2, np.float32)
    with oprt.options(device="cpu"):
        explanation = oprt.explain("Elu", x)
        report = oprt.testing.check("Elu", backend="numpy", dtypes="float32", only="plain")
        with oprt.profile() as profile:
            oprt.ops.elu(x)
        return [
            ("an op", oprt.ops.elu, "__call__ define_gradient doc formula name schema"),
            ("an explanation", explanation, "steps"),
            ("an explained step", explanation.steps[0], "backend declined ops source timings"),
            ("a profile", profile, "steps"),
            ("a profiled step", profile.steps[0], "backend bandwidth bytes calls ops seconds"),
            ("a report", report, "ok"),
            ("an ONNX model", onnx_model(), "__call__ input_names output_names weights"),
            ("an nn.FusedLinear", oprt.nn.FusedLinear(2, 2), "activation bias weight"),
            ("an nn.LayerNorm", oprt.nn.LayerNorm(2), "bias epsilon weight"),
            ("an nn.Sequential", oprt.nn.Sequential(), "layers"),
            ("an nn.Linear", oprt.nn.Linear(2, 2), "bias weight"),
            ("an nn.Conv", oprt.nn.Conv(1, 1, 1), "bias weight"),
            ("an nn.BatchNorm", oprt.nn.BatchNorm(2), "bias weight"),
            ("an nn.RMSNorm", oprt.nn.RMSNorm(2), "weight"),
            ("an nn.Embedding", oprt.nn.Embedding(2, 2), "weight"),
        ]


def _signature(thing):
    if hasattr(thing, "schema"):
        return re.sub(r"(\w+), \.\.\.", r"*\1", str(thing.schema))
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return re.sub(r"<function .*? at 0x\w+>", "...", str(inspect.Signature(bare)))


def _command_line():
    def help_of(*command):
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            cli.main([*command, "--help"])
        return text.getvalue()

    for command in ["", *re.findall(r"^    (\w+) ", help_of(), re.M)]:
        for flag in re.findall(r"^  (?:-\w, )?(--[\w-]+)", help_of(*command.split()), re.M):
            yield " ".join(["$ oprt", *command.split(), flag])


class Parameter(NamedTuple):
    name: str  # "*" and "**" for the variadic ones.
    position: int | None
    by_keyword: bool
    default: str | None


def _parameters(signature):
    given = ast.parse(f"def f({signature}: ...").body[0].args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults + given.kw_defaults
    for at, (each, default) in enumerate(zip(positional + given.kwonlyargs, defaults, strict=True)):
        position = at if each in positional else None
        by_keyword = each not in given.posonlyargs
        yield Parameter(each.arg, position, by_keyword, default and ast.unparse(default))
    if given.vararg:
        yield Parameter("*", len(positional), True, "()")
    if given.kwarg:
        yield Parameter("**", None, True, "{}")


def _changes(old_signature, new_signature):
    added = list(_parameters(new_signature))
    by_name = {each.name: each for each in added if each.by_keyword}
    by_position = {each.position: each for each in added}
    matched = set()
    for old in _parameters(old_signature):
        new = by_name.get(old.name) if old.by_keyword else by_position.get(old.position)
        matched.add(new)
        if new is None:
            yield f"{old.name} is lost"
        elif old.position not in (None, new.position):
            yield f"{old.name} has moved"
        elif old.default not in (None, new.default):
            yield f"{old.name} {'has another default' if new.default else 'is now required'}"
    for new in added:
        if new not in matched and new.default is None:
            yield f"{new.name} is new and required"


def breaks(released, present):
    """All that would stop a program which was written against the `released` lines."""
    signatures = dict(line.partition("(")[::2] for line in present)
    found = []
    for name, _, old in (line.partition("(") for line in released):
        if name not in signatures:
            found.append(f"{name} is lost")
        elif old and not signatures[name]:
            found.append(f"{name} cannot be called")
        elif old:
            found += [f"{name}: {change}" for change in _changes(old, signatures[name])]
    return found
