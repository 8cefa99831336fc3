"""The `oprt` command."""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import json
import re
import runpy
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

import oprt
from oprt import cuda, testing
from oprt.backends.registry import REFERENCE, get_backend
from oprt.dtypes import DType, as_dtype
from oprt.errors import ArgumentValueError, DeviceError, OprtError, prefix_errors, require_package
from oprt.graph.schema import Attribute
from oprt.plugins import discovery
from oprt.testing import support
from oprt.testing.tracebacks import plugin_traceback

PROBES = {"cublaslt": ("MatMul", 2), "nvrtc": ("Elu", 1), "cudnn": ("Elu", 1), "numpy": ("Elu", 1)}
WORDS = {"true": True, "false": False, "none": None, "null": None}
SWITCHES = {"1": True, "yes": True, "on": True, "0": False, "no": False, "off": False}


def _info(arguments: Any, console: Console) -> bool:
    console.print(f"oprt {oprt.__version__}")
    try:
        gpu = cuda.gpu("cuda:0")
    except DeviceError as error:
        console.print(f"GPU: {error} Ops run on the CPU.")
    else:
        from oprt.cuda import libraries

        console.print(
            "GPU: {}, compute capability {}.{}".format(gpu.info.name, *gpu.info.capability)
        )
        console.print(f"Driver: for CUDA {libraries.driver_version()}")
        for name in ("nvrtc", "cublasLt", "cudnn"):
            try:
                console.print(f"{name} {libraries.version_of(name)}: {libraries.load(name)._name}")
            except DeviceError as error:
                console.print(f"{name}: {error}")
    for backend, (op, count) in PROBES.items():
        try:
            result = oprt.run_op(op, *[np.eye(2, dtype=np.float32)] * count, backend=backend)
            outcome = f"ran {op}" if (result == np.eye(2)).all() else f"gave a wrong {op}"
        except OprtError as error:
            outcome = str(error)
        console.print(f"Backend {backend}: {outcome}")
    oprt.list_backends()
    for name, reason in discovery.outcomes.items():
        console.print(f"Plugin {name}: {reason or 'loaded'}")
    return True


def _ops(arguments: Any, console: Console) -> bool:
    if arguments.op:
        op = oprt.get_op(arguments.op)
        console.print(f"{op.name}{op.schema}\n\n{op.formula or op.doc}")
        return True
    table = Table(
        "Op", *oprt.list_backends(), box=None, caption="On Hopper. A ? needs shapes or attributes."
    )
    marks = {True: "yes", False: "", None: "?"}
    for name in oprt.list_ops():
        table.add_row(
            name, *(marks[support.runs(oprt.get_op(name), each)] for each in oprt.list_backends())
        )
    console.print(table)
    return True


def _backends_to_check(op: str, attributes: dict[str, Any], console: Console) -> list[str]:
    able = [
        name
        for name in oprt.list_backends()
        if name != REFERENCE and support.runs(oprt.get_op(op), name, attributes) is not False
    ]
    here = [name for name in able if get_backend(name).device_type == "cpu" or cuda.is_available()]
    if skipped := [name for name in able if name not in here]:
        console.print(f"{op} is not checked on {', '.join(skipped)}: there is no GPU.")
    if not here:
        raise ArgumentValueError(f"no backend can run {op} here, so nothing was checked.")
    return here


def _check(arguments: Any, console: Console) -> bool:
    is_fine = True
    for op in arguments.ops:
        attributes = _attributes(op, arguments.set)
        for backend in arguments.backend or _backends_to_check(op, attributes, console):
            with console.status(f"{op} on {backend}") as status:
                report = testing.check(
                    op,
                    backend=backend,
                    dtypes=arguments.dtype or support.FLOATS,
                    shapes=arguments.shape,
                    progress=lambda case, label=f"{op} on {backend}", status=status: status.update(
                        f"{label}: {case}"
                    ),  # type: ignore[misc]
                    **attributes,
                )
            console.print(repr(report))
            is_fine &= report.ok
    return is_fine


def _bench(arguments: Any, console: Console) -> bool:
    races = []
    for op in arguments.ops:
        attributes = _attributes(op, arguments.set)
        if "dtype" in attributes:
            raise ArgumentValueError(f"{op}: bench cannot set dtype. --dtype gives the inputs'.")
        for dtype in arguments.dtype or ["float32"]:
            with console.status(f"{op}, {dtype}"):
                races.append(testing.bench(op, dtype=dtype, shapes=arguments.shape, **attributes))
            console.print(repr(races[-1]))
    if arguments.json:
        arguments.json.write_text(
            json.dumps(list(map(dataclasses.asdict, races)), indent=1), encoding="utf-8"
        )
    if arguments.plot:
        _plot(races, arguments.plot)
    return True


def _plot(races: Sequence[Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.2 * len(races)), layout="constrained")
    for axes, race in zip(figure.subplots(len(races), squeeze=False)[:, 0], races, strict=True):
        axes.barh([t.backend for t in race.timings], [t.median * 1e6 for t in race.timings])
        axes.axvline(race.floor_seconds * 1e6, color="black", label=race.floor)
        axes.set(title=f"{race.op}, {race.work}", xlabel=f"µs on {race.card}")
        axes.legend()
    figure.savefig(path)


def _cache(arguments: Any, console: Console) -> bool:
    require_package("cuda")
    from oprt.cuda import cache

    store = cache.store(cache.directory())
    if arguments.clear:
        store.clear()
    size = sum(
        path.stat().st_size for path in (cache.directory() / "kernels").rglob("*") if path.is_file()
    )
    console.print(
        f"{cache.directory()}: {len(store)} kernels and tuning records, {size / 1e6:.1f} MB"
    )
    return True


def _assignments(text: str) -> list[tuple[str, str]]:
    """From "alpha=2", or "alpha=2, beta=3". The values stay text until the op is known."""
    parts = [each.partition("=") for each in re.split(r"[,\s]+(?=\w+\s*=)", text.strip())]
    if not all(name and equals for name, equals, _ in parts):
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, as in alpha=2, got {text!r}")
    return [(name.strip(), value.strip()) for name, _, value in parts]


def _attributes(op: str, assignments: Iterable[tuple[str, str]]) -> dict[str, Any]:
    schema, attributes = oprt.get_op(op).schema, {}
    with prefix_errors(op):
        for name, text in assignments:
            schema.require_known(name)
            attribute = schema.attributes.get(name, Attribute(name))
            attributes[name] = attribute.checked(_value(text, attribute))
    return attributes


def _value(text: str, attribute: Attribute) -> Any:
    """The attribute decides: "none" is a word to Gelu's `approximate`, and None to Clip's `max`."""
    word = text.lower()
    if choices := [choice for choice in attribute.choices if str(choice).lower() == word]:
        return text if text in choices else choices[0]
    if attribute.kind is bool and word in SWITCHES:
        return SWITCHES[word]
    if attribute.kind is not str and word in WORDS:
        return WORDS[word]
    with contextlib.suppress(ValueError, TypeError, SyntaxError):
        return ast.literal_eval(text)
    with contextlib.suppress(ValueError):
        return float(text) if attribute.kind is float else text  # inf and nan are no literals.
    return text


def _input(text: str) -> Any:
    """A shape, or for a mask or indices "64x64:bool"."""
    shape, colon, dtype = text.partition(":")
    try:
        return (_shape(shape), as_dtype(dtype.strip()).value) if colon else _shape(text)
    except OprtError:
        raise argparse.ArgumentTypeError(
            f"write a dtype after the colon, as in 64x64:bool or 64:int32, got {text!r}"
        ) from None


def _shape(text: str) -> tuple[int, ...]:
    if text.strip() in ("()", "[]"):
        return ()
    inside = text.strip().removeprefix("torch.Size").lstrip("([ ").rstrip(")], ")
    sizes = re.split(r"\s*[,x\N{MULTIPLICATION SIGN}*]\s*|\s+", inside.lower())
    if not all(re.fullmatch(r"\d+(_\d+)*", size) for size in sizes):
        raise argparse.ArgumentTypeError(
            f'write whole sizes, as in 64,64 or 64x64 or "(64, 64)", got {text!r}'
        )
    return tuple(map(int, sizes))


def _dtypes(text: str) -> list[DType]:
    """One, or several with commas between, in the spelling of any array library."""
    dtypes = []
    for given in text.lower().split(","):
        library, _, name = given.strip().rpartition(".")
        name = "float32" if (library, name) == ("torch", "float") else name  # NumPy's is float64.
        try:
            dtypes.append(as_dtype(re.sub(r"^(b?)fp?(16|32|64)$", r"\1float\2", name)))
        except OprtError:
            raise argparse.ArgumentTypeError(
                "write float16, bfloat16, float32 or float64, or a short form such as fp16 or "
                f"bf16, got {text!r}"
            ) from None
    return dtypes


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("oprt", description="A GPU operator runtime.")
    parser.add_argument("--version", action="version", version=oprt.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any, summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(run.__name__.lstrip("_"), help=summary, description=summary)
        own.set_defaults(run=run, plugin=[], set=[])
        return own

    command(_info, "show the GPU and its libraries, and launch on each backend")
    ops = command(_ops, "show which backend runs which op, or one op's schema")
    ops.add_argument("op", nargs="?")
    check = command(_check, "check kernels against float64")
    bench = command(_bench, "race the backends")
    for each in (ops, check, bench):
        each.add_argument(
            "--plugin",
            type=Path,
            action="append",
            metavar="FILE",
            help="a Python file to load first",
        )
    for each in (check, bench):
        each.add_argument("ops", nargs="+", metavar="OP")
        each.add_argument(
            "--dtype", type=_dtypes, action="extend", help="such as float16, fp16 or bf16"
        )
        each.add_argument(
            "--shape",
            type=_input,
            action="append",
            metavar="MxN[:DTYPE]",
            help="one for each input",
        )
        each.add_argument(
            "--set", type=_assignments, action="extend", metavar="NAME=VALUE", help="an attribute"
        )
    check.add_argument("--backend", action="append", help="default: each that runs the op here")
    bench.add_argument("--json", type=Path, metavar="FILE")
    bench.add_argument("--plot", type=Path, metavar="FILE", help="needs matplotlib")
    command(_cache, "show the disk cache").add_argument("--clear", action="store_true")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """0 for success, 1 for a failed check, and 2 for a command that could not be carried out."""
    arguments = _parser().parse_args(argv)
    console = Console(markup=False, highlight=False, soft_wrap=True)
    try:
        for path in arguments.plugin:
            runpy.run_path(str(path)).get("register", lambda: None)()
        return 0 if arguments.run(arguments, console) else 1
    except (OprtError, OSError, ImportError) as error:
        lines = [plugin_traceback(error) if arguments.plugin else "", f"oprt: {error}"]
        print("\n".join(lines).lstrip(), file=sys.stderr)
        return 2
