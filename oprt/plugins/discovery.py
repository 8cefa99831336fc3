"""Loading the plugins that installed packages name in the entry-point group `oprt.plugins`.

An entry point is a module with `OPRT_API`, the version that it was written for, and `register()`.
"""

import threading
import warnings
from typing import Any

from oprt.backends.registry import REFERENCE, backends
from oprt.errors import ArgumentValueError
from oprt.graph import registry
from oprt.graph.tracing import recording_into

API_VERSION = 2  # 1 is that of 0.1.0.
GROUP = "oprt.plugins"

outcomes: dict[str, str | None] = {}  # Each plugin, and why it did not load, if it did not.
_lock = threading.RLock()
_has_begun = False


def load_installed() -> None:
    """Once, when a name that a plugin may have is first sought, or a plan first made."""
    global _has_begun
    with _lock, recording_into(None):
        if _has_begun:
            return
        _has_begun = True
        from importlib.metadata import entry_points  # Slow to import.

        for entry in sorted(entry_points(group=GROUP), key=lambda each: each.name):
            outcomes[entry.name] = _try_to_load(entry)
        registry.load_plugins = object  # Later look-ups need not take the lock.
    for name, reason in outcomes.items():
        if reason:
            warnings.warn(f"the oprt plugin {name!r} was not loaded: {reason}", stacklevel=2)


def _try_to_load(entry: Any) -> str | None:
    tables: list[dict[str, Any]] = [registry.visible, backends]
    before = [dict(table) for table in tables]
    try:
        plugin = entry.load()
        version = getattr(plugin, "OPRT_API", None)
        if version not in range(1, API_VERSION + 1):
            raise ArgumentValueError(
                f"its OPRT_API is {version}, and this oprt knows up to {API_VERSION}."
            )
        plugin.register()
        newer = registry.NEWER_NAMES if version == 1 else ()
        free = [{name for name in newer if before[0][name].builtin}, {REFERENCE}]
        for table, old, may_change in zip(tables, before, free, strict=True):
            if taken := [n for n in old if n not in may_change and table[n] is not old[n]]:
                raise ArgumentValueError(f"the name {taken[0]!r} is already in use.")
    except Exception as error:  # Undo what it did, and go on with the others.
        for table, old in zip(tables, before, strict=True):
            table.update(old)
            for name in table.keys() - old.keys():
                del table[name]
        registry.announce_change()
        return f"{type(error).__name__}: {error}"
    return None


registry.load_plugins = load_installed
