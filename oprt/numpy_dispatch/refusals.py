"""Why a NumPy function cannot be traced, and what to write instead."""

from oprt.errors import ArgumentTypeError

_OUTSIDE = "Call it outside jit."
_MASK = "Keep the mask, as in np.where(mask, x, 0), or call it outside jit."
_SIZED_BY_DATA = {
    **dict.fromkeys(["nonzero", "flatnonzero", "argwhere", "compress", "extract", "where"], _MASK),
    **dict.fromkeys(["unique", "unique_all", "unique_counts", "unique_inverse"], _OUTSIDE),
    **dict.fromkeys(["unique_values", "union1d", "intersect1d", "setdiff1d"], _OUTSIDE),
    **dict.fromkeys(["setxor1d", "trim_zeros"], _OUTSIDE),
    "bincount": "Pass minlength, the number of bins.",
    "histogram": "Pass a number of bins, or their edges.",
    "delete": "Pass positions that are not traced.",
    "repeat": "Pass repeats that are not traced.",
}
_INSTEAD = {
    "place": "Use np.where",
    "add.reduceat": "Use np.add.at",
    "maximum.reduceat": "Use np.maximum.at",
    "minimum.reduceat": "Use np.minimum.at",
}


def sized_by_data(name: str) -> str:
    return f"the size of its result depends on the data. {_SIZED_BY_DATA[name]}"


def refusal(name: str, shown: str) -> ArgumentTypeError:
    """For a function that is not in the table."""
    if name in _SIZED_BY_DATA:
        return ArgumentTypeError(f"{shown} cannot be traced, since {sized_by_data(name)}")
    cause = "complex numbers" if name.startswith("fft.") else "op for it"
    instead = _INSTEAD.get(name, "Write it with other functions")
    return ArgumentTypeError(
        f"{shown} cannot be traced or run on a tensor, since oprt has no {cause}. {instead}, or "
        "call it outside jit, on NumPy arrays."
    )
