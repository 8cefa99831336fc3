"""Every error that oprt raises, and the wording that they share."""

import contextlib
import difflib
import importlib.util
from collections.abc import Iterable, Iterator

FORKED = (
    "CUDA was started before this process was forked, and a child cannot use it. Start workers "
    'with multiprocessing.get_context("spawn").'
)


class OprtError(Exception):
    """The base of all oprt errors."""

    def within(self, context: str) -> None:
        """Put `context`, usually an op's name, in front of the message."""
        self.args = (f"{context}: {self}",)


class UnknownNameError(OprtError, LookupError):
    """No op, backend or blob has this name."""


class ArgumentTypeError(OprtError, TypeError):
    """An argument is missing, unexpected or of the wrong type or dtype."""


class ArgumentValueError(OprtError, ValueError):
    """An argument has the right type, but a value or shape that cannot be used."""


class IndexingError(OprtError, IndexError):
    """An index is out of range, or of a kind that oprt does not take."""


class DeviceError(OprtError, RuntimeError):
    """A GPU is missing or unusable, or a call to it failed."""


class NotANumberError(OprtError, FloatingPointError):
    """Under `options(debug=True)`, a step has made a NaN."""


class MissingPackageError(OprtError, ImportError):
    """An optional dependency is not installed."""


class CompileError(OprtError, ValueError):
    """NVRTC refused some source."""


class OutOfMemoryError(OprtError, MemoryError):
    """The device, or the limit set for it, has no room."""


class Unsupported(OprtError, ValueError):  # noqa: N818
    """A backend declines some work, which then passes to the next backend.

    `unless_dense` names the region's inputs and outputs whose layout is the only obstacle. The
    planner then offers the region again, with dense copies in their place.
    """

    def __init__(self, reason: str, *, unless_dense: Iterable[object] = ()) -> None:
        super().__init__(reason)
        self.unless_dense = tuple(unless_dense)


@contextlib.contextmanager
def prefix_errors(context: str) -> Iterator[None]:
    """Put `context` in front of the message of any oprt error that is raised inside."""
    try:
        yield
    except OprtError as error:
        error.within(context)
        raise


def require_package(name: str, extras: str = "the extra cu12 or cu13") -> None:
    if importlib.util.find_spec(name) is None:
        raise MissingPackageError(f"this needs the {name} package. Install oprt with {extras}.")


def hint(name: object, known: Iterable[str], *, otherwise: str = "") -> str:
    """A sentence that offers the closest of the `known` names."""
    folded = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(str(name).lower(), folded, n=1, cutoff=0.7)
    return f"Did you mean {folded[close[0]]!r}?" if close else otherwise
