"""What torch's tensors hold, over an IR whose values never change."""

from __future__ import annotations

from collections.abc import Iterable

from oprt.graph.ir import Value
from oprt.graph.tracer import unwrap, wrap
from oprt.torch.aten.views import Step


class Contents:
    """Those of a tensor with memory of its own. A write gives it another value."""

    steps: tuple[Step, ...] = ()  # From its base.

    def __init__(self, value: Value) -> None:
        self._value = unwrap(value)

    @property
    def base(self) -> Contents:
        return self

    @property
    def value(self) -> Value:
        return self._value

    @property
    def is_writable(self) -> bool:
        return all(step.write for step in self.steps)

    def write(self, value: Value) -> None:
        self._value = value

    def view(self, steps: Iterable[Step]) -> Contents:
        contents = self
        for step in steps:
            contents = _View(contents, step)
        return contents


class _View(Contents):
    """It reads again when its parent has changed, and passes writes up."""

    def __init__(self, parent: Contents, step: Step) -> None:
        self._parent, self.steps = parent, (*parent.steps, step)
        self._read_from: Value | None = None

    @property
    def base(self) -> Contents:
        return self._parent.base

    @property
    def value(self) -> Value:
        if (whole := self._parent.value) is not self._read_from:
            self._value, self._read_from = unwrap(self.steps[-1].read(wrap(whole))), whole
        return self._value

    def write(self, value: Value) -> None:
        write = self.steps[-1].write
        assert write
        self._parent.write(unwrap(write(wrap(self._parent.value), wrap(value))))
