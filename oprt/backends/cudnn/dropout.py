"""Attention's dropout, whose mask on cuDNN is not the formula's.

So SDPA takes one route wherever it is run again, and SDPABackward runs here only if SDPA does.
Whatever declines SDPA reads only what both ops share: shapes, dtypes, numbers, the card and the
installed packages. Any other obstacle is an error.
"""

import contextlib
from collections.abc import Iterator

from oprt.errors import DeviceError, Unsupported
from oprt.graph.ir import Scalar, Value
from oprt.specs import DeviceInfo


def supported_rate(rate: Value, queries: int, device: DeviceInfo) -> float:
    if device.capability[0] > 9:
        raise Unsupported("on this card, cuDNN can round dropout's rate to a multiple of 1/16")
    if queries == 1:
        raise Unsupported("with one query, cuDNN has no dropout")
    if not isinstance(rate, Scalar) or rate.varies or not 0 < rate.evaluate(()) < 1:
        raise Unsupported("cuDNN needs dropout's rate as a constant between 0 and 1")
    return float(rate.evaluate(()))


@contextlib.contextmanager
def committed() -> Iterator[None]:
    """Inside, it is too late to leave the op to its formula."""
    try:
        yield
    except Unsupported as refusal:
        raise DeviceError(
            f"cannot run attention with dropout: {refusal}. Both passes must drop the same "
            "weights, so no other backend can stand in. Use a smaller batch, or float32."
        ) from None
