"""The disk cache. An entry that is damaged, or cannot be written, only costs time."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cuda.core.utils import FileStreamProgramCache

LIMIT_BYTES = 1 << 30
_SEAL_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    user_caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("OPRT_CACHE_DIR") or Path(user_caches, "oprt")).expanduser()


@functools.cache
def store(folder: Path) -> Any:
    return FileStreamProgramCache(folder / "kernels", max_size_bytes=LIMIT_BYTES)


def digest(contents: bytes) -> bytes:
    return hashlib.sha256(contents).digest()


def remembered(key: bytes, make: Callable[[], bytes]) -> bytes:
    with contextlib.suppress(OSError):
        entry = store(directory()).get(key, b"")
        if entry[:_SEAL_BYTES] == digest(entry[_SEAL_BYTES:]):
            return bytes(entry[_SEAL_BYTES:])
    contents = make()
    with contextlib.suppress(OSError):
        store(directory())[key] = digest(contents) + contents
    return contents
