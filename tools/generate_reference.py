"""Write what follows from the registry: python tools/generate_reference.py

That is docs/operators.md, and stubs of the names that a type checker could not otherwise see.
"""

import inspect
import json
import re
import textwrap
from pathlib import Path

from oprt import ops
from oprt.graph import registry
from oprt.graph.op import Op
from oprt.ops import caffe2
from oprt.ops.activations import ACTIVATIONS
from oprt.transforms.autodiff import DerivedGradient

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "operators.md"
STUB_HEADING = "# Written by tools/generate_reference.py.\n"
SECTIONS = {  # Any other module of oprt.ops is a section by itself.
    "Attention": ("attention", "rope"),
    "Convolutions and pools": ("convolution", "pooling", "resizing"),
    "Indexing": ("indexing", "padding", "rearranging", "scatter"),
    "Losses": ("cross_entropy", "linear_loss"),
    "Matmuls and linear layers": ("contraction", "layers", "matmul"),
    "Norms": ("channel_norms", "norms"),
    "Reductions": ("reductions", "scans", "searching", "statistics"),
}

INTRODUCTION = """\
# Operators

<!-- Written by tools/generate_reference.py. Change the ops' docstrings, then run it again. -->

Run an op by name, as in `oprt.run_op("Elu", x, alpha=1.0)`, or through its function in `oprt.ops`,
as in `ops.elu(x, alpha=1.0)`. Both also take `backend=`, `device=` and `out=`.
`oprt.get_op(name).formula` gives the source of an op that is written in terms of others.

A derived gradient op takes the op's inputs, then `dy`, and the same attributes. Gradient ops that
are written by hand have rows of their own.
"""


def escaped(text: str) -> str:
    """A docstring as one table cell, whose maths is not read as Markdown."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"[*<\[]", r"\\\g<0>", prose) for prose in parts[::2]]
    return "`".join(parts).replace("|", r"\|")


def table(rows: list[dict[str, str]]) -> str:
    """Columns that no row fills are left out."""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[c] for c in columns] for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def names_by_module() -> dict[str, list[str]]:
    """The names of `oprt.ops`, less the derived gradients, by the module that defines them."""
    names: dict[str, list[str]] = {}
    for name in ops.__all__:
        if not isinstance(function := getattr(ops, name), DerivedGradient):
            code = inspect.unwrap(function.function if isinstance(function, Op) else function)
            names.setdefault(Path(inspect.getfile(code)).stem, []).append(name)
    return dict(sorted(names.items()))


def row(function_name: str) -> dict[str, str]:
    function = getattr(ops, function_name)
    names = [name for name, op in registry.builtins.items() if op is function]
    gradients = [
        f"`{name}`, `{function_name_of(op)}`"
        for name, op in registry.builtins.items()
        if isinstance(op, DerivedGradient) and op.forward is function
    ]
    return {
        "Op": ", ".join(f"`{name}`" for name in sorted(names, key=lambda n: n != function.name)),
        "Function": f"`{function_name}{parameters(function)}`",
        "Meaning": escaped(inspect.getdoc(function) or ""),
        "Derived gradient": ", ".join(gradients),
    }


def function_name_of(op: Op) -> str:
    return next(name for name in ops.__all__ if getattr(ops, name) is op)


def parameters(function: object) -> str:
    if isinstance(function, Op):
        return str(function.schema)
    declared = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in declared]))


def page() -> str:
    titles = {module: title for title, modules in SECTIONS.items() for module in modules}
    rows: dict[str, list[dict[str, str]]] = {}
    for module, names in names_by_module().items():
        rows.setdefault(titles.get(module, module.capitalize()), []).extend(map(row, names))
    sections = [f"## {title}\n\n{table(rows[title])}" for title in sorted(rows)]
    by_name = [
        {"Op": f"`{op.name}`", "Parameters": f"`{op.schema}`", "Meaning": escaped(op.doc)}
        for op in vars(caffe2).values()
        if isinstance(op, Op) and op.function.__module__ == caffe2.__name__
    ]
    return "\n".join([INTRODUCTION, *sections, f"## Caffe2's, by name alone\n\n{table(by_name)}"])


def wrapped(statement: str) -> str:
    return textwrap.fill(statement, 100, subsequent_indent="    ") + "\n"


def ops_stub() -> str:
    derived = [name for name in ops.__all__ if isinstance(getattr(ops, name), DerivedGradient)]
    statements = [
        "from oprt.graph.op import Op",
        *(
            f"from oprt.ops.{m} import ({', '.join(names)})"
            for m, names in names_by_module().items()
        ),
        *(f"{name}: Op" for name in derived),
        f"__all__ = {json.dumps(ops.__all__)}",
    ]
    return STUB_HEADING + "".join(map(wrapped, statements))


def layers_stub(module: str, base: str, source: str) -> str:
    """A class for each activation that has none in the file `source`."""
    text = (ROOT / source).read_text(encoding="utf-8")
    names = sorted(op.name for op in ACTIVATIONS if f"\nclass {op.name}(" not in text)
    classes = "".join(f"class {name}({base}): ...\n" for name in names)
    return f"{STUB_HEADING}from {module} import {base}\n{classes}"


def files() -> dict[Path, str]:
    return {
        PAGE: page(),
        ROOT / "oprt/ops/__init__.pyi": ops_stub(),
        ROOT / "oprt/nn_activations.pyi": layers_stub("oprt.nn", "_OpLayer", "oprt/nn.py"),
        ROOT / "oprt/torch/activations.pyi": layers_stub(
            "oprt.torch", "_BuiltIn", "oprt/torch/__init__.py"
        ),
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
