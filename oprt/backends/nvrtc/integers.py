"""The host's share of a kernel's integer arithmetic."""

from typing import NamedTuple

from oprt.dtypes import DType


def power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


def power_of_two_within(count: int, most: int) -> int:
    return 1 << (max(min(count, most), 1).bit_length() - 1)


def as_signed(number: int) -> int:
    """The int64 with the same bits, as which a kernel is passed it."""
    return (number + 2**63) % 2**64 - 2**63


class Divisor(NamedTuple):
    """As in operands.cuh."""

    size: int
    magic: int
    shift: int


def divisor(size: int, index: DType = DType.int64) -> Divisor:
    """Granlund and Montgomery's division by an invariant integer."""
    shift, bits = (size - 1).bit_length(), 8 * index.itemsize
    magic = (2**bits * (2**shift - size)) // size + 1
    return Divisor(size, as_signed(magic), shift)
