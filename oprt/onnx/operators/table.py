"""The table of converters, and the convention that their signatures follow.

Positional parameters take traced inputs. A keyword-only one takes the attribute of its name, with
ONNX's default, or else the contents of the input of its name. So one `axes` serves the opsets in
which it is an attribute and those in which it is an input. `opset` is the version of the op, and
`output_count` the number of the node's outputs. A converter that returns no results leaves the
node to ONNX's function body.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from oprt.graph.op import Op
from oprt.onnx.tensors import Array

Function = TypeVar("Function", bound=Callable[..., Any])


class Converter(NamedTuple):
    function: Callable[..., Any]
    keywords: Mapping[str, Any]  # Their annotations.
    ignored: Collection[str]  # Attributes that change nothing for our dtypes, or in inference.
    takes_any: bool  # Whether it has **attributes.

    @classmethod
    def of(cls, function: Callable[..., Any], ignored: Collection[str] = ()) -> Converter:
        signature = inspect.signature(function.function if isinstance(function, Op) else function)
        parameters = signature.parameters.values()
        keywords = {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}
        return cls(function, keywords, ignored, any(p.kind is p.VAR_KEYWORD for p in parameters))

    def takes(self, attribute: str) -> bool:
        return self.takes_any or attribute in self.keywords or attribute in self.ignored

    def as_keyword(self, name: str, contents: Array) -> Any:
        """Python numbers, unless the parameter asks for an `Array`."""
        return contents if self.keywords[name] is Array else contents.tolist()


CONVERTERS: dict[str, Converter] = {}


def converts(name: str, *, ignoring: Collection[str] = ()) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CONVERTERS[name] = Converter.of(function, ignoring)
        return function

    return register


def convert_all(**functions: Callable[..., Any]) -> None:
    for name, function in functions.items():
        converts(name)(function)
