"""Tracers, and what makes them behave as NumPy arrays: subscripts, views, writes and methods."""

from oprt.graph.tracer.tracers import (
    MaskedError,
    Tracer,
    as_arguments,
    as_shared_argument,
    unwrap,
    wrap,
    wrap_all,
)

__all__ = [
    "MaskedError",
    "Tracer",
    "as_arguments",
    "as_shared_argument",
    "unwrap",
    "wrap",
    "wrap_all",
]
