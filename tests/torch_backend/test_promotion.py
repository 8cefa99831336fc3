"""Operands of different dtypes, which the samples of OpInfo seldom mix."""

import itertools
import operator

import pytest
import torch

from tests.torch_backend.against_eager import Call, in_eager, in_oprt

FUNCTIONS = {
    "add": operator.add,
    "div": operator.truediv,
    "equal": operator.eq,
    "where": lambda x, y: torch.where(x != 0, x, y),
    "clamp": lambda x, y: torch.clamp(x + 0, max=y),
}
PAIRS = [
    (torch.bool, torch.int32),
    (torch.int32, torch.int64),
    (torch.int64, torch.float16),
    (torch.bfloat16, torch.float16),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.float64),
]


def assert_as_in_eager(calls):
    outcomes, left = in_oprt(calls)
    assert not left
    for call, outcome in zip(calls, outcomes, strict=True):
        torch.testing.assert_close(
            outcome, in_eager(call), equal_nan=True, msg=f"{call}: {{}}".format
        )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_tensor_outranks_a_0d_tensor_of_its_kind_and_a_number(device, name):
    def tensor(values, dtype):
        return torch.tensor(values, device=device).to(dtype).requires_grad_(dtype.is_floating_point)

    operands = [
        (tensor([0, 1, 3], narrow), tensor(y, wide))
        for (narrow, wide), y in itertools.product(PAIRS, ([2, 1, 4], 2))
    ]
    operands += itertools.product(
        [tensor([0, 1, 3], dtype) for dtype in (torch.bool, torch.int32, torch.bfloat16)], (3, 0.5)
    )
    assert_as_in_eager([Call(FUNCTIONS[name], pair, {}) for pair in operands])


def test_a_comparison_rounds_to_the_common_dtype(device):
    tenth = torch.full((3,), 0.1, dtype=torch.bfloat16, device=device)
    odd = torch.full((3,), 2**24 + 1, device=device)
    pairs = [(tenth, 0.1), (tenth, torch.tensor(0.1, device=device)), (odd, 2.0**24), (odd, 2**24)]
    assert_as_in_eager([Call(operator.eq, pair, {}) for pair in pairs])


def test_an_in_place_op_computes_in_the_common_dtype(device):
    small = torch.tensor([0, 1e-3, 2e-3], dtype=torch.float16, device=device)
    large = torch.full((3,), 1e6, device=device)
    methods = torch.Tensor.mul_, torch.Tensor.logical_and_, torch.Tensor.lt_
    assert_as_in_eager([Call(method, (small, large), {}) for method in methods])


def test_numbers_and_new_tensors_take_the_default_dtype(device):
    def scaled(x):
        ramps = torch.linspace(0.1, 0.7, 3, device=device) + torch.arange(0.1, 3, device=device)
        return x / 7 + torch.where(x > 1, 0.1, 0.2) * ramps + torch.eye(3, device=device)

    torch.set_default_dtype(torch.float64)
    try:
        call = Call(scaled, (torch.arange(3, device=device),), {})
        (outcome,), left = in_oprt([call])
        torch.testing.assert_close(outcome, in_eager(call), rtol=1e-14, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)
    assert not left
