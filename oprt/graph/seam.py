"""The links from this layer upward. The layers above fill them in when oprt is imported."""

from __future__ import annotations

from collections.abc import Sequence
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


class NumPyDispatcher(Protocol):
    def call(self, name: str, args: Sequence[Any], kwargs: Any) -> Any:
        """Record or run the NumPy function of this name, such as "linalg.norm"."""

    def function(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """`__array_function__`."""

    def ufunc(self, ufunc: Any, method: str, inputs: Sequence[Any], kwargs: Any) -> Any:
        """`__array_ufunc__`."""


evaluator = cast(Evaluator, None)
numpy = cast(NumPyDispatcher, None)
