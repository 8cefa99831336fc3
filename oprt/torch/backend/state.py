"""The state of torch's that a graph can change as it runs: gradients, autocast and inference."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

DEVICE_TYPES = ("cpu", "cuda")


class State(NamedTuple):
    follows_gradients: bool
    is_inference: bool
    autocast: tuple[Any, ...]  # For each of DEVICE_TYPES, a dtype or None.

    @classmethod
    def current(cls) -> State:
        autocast = [
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            for kind in DEVICE_TYPES
        ]
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), tuple(autocast))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """It never leaves inference mode, which Dynamo hides from a backend."""
        now = State.current()
        with contextlib.ExitStack() as stack:
            if self.is_inference and not now.is_inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self.follows_gradients))
            for kind, old, new in zip(DEVICE_TYPES, now.autocast, self.autocast, strict=True):
                if new != old:
                    stack.enter_context(torch.autocast(kind, new, enabled=new is not None))
            yield

    def restore(self) -> None:
        """After a graph that leaves it changed."""
        torch.set_grad_enabled(self.follows_gradients)
        for kind, dtype in zip(DEVICE_TYPES, self.autocast, strict=True):
            torch.set_autocast_enabled(kind, dtype is not None)
            if dtype is not None:
                torch.set_autocast_dtype(kind, dtype)
