"""The ops' rules for `transforms/recognition.py`. Importing a module sets those that it has."""

from oprt.ops.patterns import closed_forms, sdpa, written_attention

__all__ = ["closed_forms", "sdpa", "written_attention"]
