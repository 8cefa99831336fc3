"""Kernels, by the name of their op."""

from typing import Any

KERNELS: dict[str, Any] = {}
