import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def sigmoid(x, y, count, block: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    value = tl.load(x + at, mask=at < count).to(tl.float32)
    decay = tl.exp(-tl.abs(value))
    tl.store(y + at, tl.where(value >= 0, 1.0, decay) / (1 + decay), mask=at < count)


def compile_sigmoid(dtype, count, block):
    """A launcher that takes addresses, for aligned arrays of `count` elements."""
    grid, pointer = (triton.cdiv(count, block), 1, 1), getattr(torch, dtype)
    return sigmoid.warmup(pointer, pointer, count, block, grid=grid)[grid]
