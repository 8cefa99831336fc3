"""The samples of torch's OpInfo through the backend, against eager mode: values and gradients.

A GPU runs one sample of every op, and a CPU those of one op in ten. With OPRT_TEST_ALL=1,
both run every sample, in more dtypes. native_ops.txt lists those that oprt runs whole.
"""

import os
from pathlib import Path

import pytest
import torch

from tests.torch_backend import opinfo

NATIVE = (Path(__file__).parent / "native_ops.txt").read_text().split()
IS_THOROUGH = bool(os.environ.get("OPRT_TEST_ALL"))
DTYPES = ["float32", "bfloat16", *["float16", "float64", "int64", "bool"] * IS_THOROUGH]
SORTS = {"argsort", "msort", "sort", "topk"}  # torch orders ties as it likes.
SKIPPED = {
    "float32": set(),
    "float64": {"nn.hardsigmoid"},  # torch's slope is a float32.
}
# The tests are not one to an op, since the table takes seconds to import.
PARTS = 24

# torch's warnings about a sample name whichever frame has called it.
pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore:::tests", "ignore::UserWarning")


def drawn(names, part, device, dtype):
    names = names[part::PARTS]
    if device == "cpu" and not IS_THOROUGH:
        names = names[(part + DTYPES.index(dtype)) % 10 :: 10]
    count = None if IS_THOROUGH else 1
    for name in names:
        if name in opinfo.op_db() and name not in SKIPPED.get(dtype, SORTS):  # Releases differ.
            yield name, opinfo.samples(name, device, getattr(torch, dtype), count)


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_native_op_is_right_and_leaves_nothing_to_torch(device, dtype, part):
    faults = []
    for name, calls in drawn(NATIVE, part, device, dtype):
        wrong, left = opinfo.faults(name, calls, device)
        faults += wrong + [f"{name} leaves {each} to torch" for each in left]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("part", range(PARTS))
def test_any_other_op_is_right(device, part):
    faults = []
    for name, calls in drawn(sorted(opinfo.op_db().keys() - NATIVE), part, device, "float32"):
        try:
            faults += opinfo.faults(name, calls, device)[0]
        except torch._dynamo.exc.Unsupported:
            continue  # Dynamo would break its graph there, so no backend sees the op.
    assert not faults, "\n".join(faults)
