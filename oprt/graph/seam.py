"""The links from this layer upward. The runtime fills in `evaluator` when oprt is imported."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any, Protocol, cast

if TYPE_CHECKING:
    from oprt.graph.op import Op


class Evaluator(Protocol):
    def run(
        self,
        op: Op,
        inputs: tuple[Any, ...],
        keywords: dict[str, Any],
        backend: str | None,
        device: Any,
        out: Any,
    ) -> Any:
        """Run one op on real arrays."""

    def view(self, array: Any) -> Any:
        """Any array as a tensor, with no copy."""


evaluator = cast(Evaluator, None)


@functools.cache
def numpy_dispatch() -> Any:
    """The package that converts NumPy's functions. It is loaded when the first is called."""
    return importlib.import_module("oprt.numpy_dispatch")
