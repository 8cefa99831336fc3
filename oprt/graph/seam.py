"""The one link from this layer up to the runtime, which fills it in when oprt is imported."""

from __future__ import annotations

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
