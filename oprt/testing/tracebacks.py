"""Showing an author where their own code failed."""

import traceback
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def plugin_traceback(error: BaseException) -> str:
    """That of the first cause, without oprt's frames. It is empty if there are no others."""
    while error.__cause__:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        frame
        for frame in frames
        if _PACKAGE not in Path(frame.filename).parents and not frame.filename.startswith("<frozen")
    ]
    if not own:
        return ""
    lines = [*traceback.format_list(own), *traceback.format_exception_only(error)]
    return "".join(["Traceback (most recent call last):\n", *lines]).rstrip()
