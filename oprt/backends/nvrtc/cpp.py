"""Spelling C++: lists, calls, and the module around its entry points."""

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

HEADERS = Path(__file__).parent / "include"
FOLLOW = "if (is_dependent) follow_previous_kernel();"


class Entry(NamedTuple):
    name: str
    bounds: str
    body: list[str]


def indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "  ") for line in lines]


def braced(*items: str) -> str:
    return f"{{{', '.join(items)}}}"


def templated(name: str, *arguments: object) -> str:
    spelled = (str(each).lower() if isinstance(each, bool) else str(each) for each in arguments)
    return f"{name}<{', '.join(spelled)}>"


def call(opening: str, arguments: Iterable[str]) -> list[str]:
    """A call statement, with each further argument on a line of its own."""
    return [f"{opening},", *indented([",\n".join(arguments) + ");"])]


def module_text(header: str, parameters: Sequence[str], entries: Iterable[Entry]) -> str:
    rows = [", ".join(parameters[at : at + 4]) for at in range(0, len(parameters), 4)]
    signature = "    " + ",\n    ".join(rows)
    lines = [f'#include "{header}"', "using namespace oprt;"]
    for name, bounds, body in entries:
        lines += ["", f'extern "C" __global__ void {bounds} {name}(']
        lines += [f"{signature}) {{", *indented(body), "}"]
    return "\n".join(lines) + "\n"
