"""Write docs/operators.md from the registry: python tools/generate_reference.py"""

import ast
import inspect
import re
from pathlib import Path

from oprt import ops
from oprt.graph import registry
from oprt.graph.op import Op
from oprt.transforms.autodiff import DerivedGradient

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operators.md"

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


def modules_by_name() -> dict[str, str]:
    """The module that `oprt.ops` takes each of its names from, which gives the sections."""
    statements = ast.parse(inspect.getsource(ops)).body
    imports = [each for each in statements if isinstance(each, ast.ImportFrom)]
    return {alias.asname or alias.name: each.module for each in imports for alias in each.names}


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


def render() -> str:
    modules, sections = modules_by_name(), {}
    for name in ops.__all__:
        if not isinstance(getattr(ops, name), DerivedGradient):
            sections.setdefault(modules[name], []).append(row(name))
    parts = [INTRODUCTION]
    for module, rows in sorted(sections.items()):
        title = module.rpartition(".")[2].replace("_", " ").capitalize()
        parts.append(f"## {title}\n\n{table(rows)}")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
