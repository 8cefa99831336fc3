"""Pools and resizing, forward and backward, through the backend against torch.compile."""

from collections.abc import Iterator
from functools import partial

import torch

from .cases import Array, Case, Function
from .checking import both_ways, widened
from .timing import Result, checked_race, compiled

F, WHOLE = torch.nn.functional, "torch.compile"


class BothWays(Case):
    """`ours` is torch code, which both compilers are given."""

    def __call__(self, compilers: bool, device: str = "cuda") -> Iterator[Result]:
        (x,) = (each.draw(device).requires_grad_() for each in self.inputs)
        dy = torch.randn_like(self.ours(x.detach()))
        functions = {"oprt": compiled(self.ours, backend="oprt"), "torch": self.ours}
        functions |= {WHOLE: compiled(self.ours)} if compilers else {}
        contenders = {name: partial(both_ways, each, dy, x) for name, each in functions.items()}
        # In NCHW, since torch's channels-last gradient of a padded average is wrong on a GPU.
        expected = widened(both_ways(self.ours, *widened([dy.contiguous(), x.contiguous()])))
        times = checked_race(contenders, expected, calls=5, rounds=5)
        yield Result(self.work, times, *((WHOLE, self.bar) if compilers else ("torch", None)))


def _channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


# Each function, its input's shape, and whether it is also raced in the other forms.
WORK: dict[str, tuple[Function, tuple[int, ...], bool]] = {
    "Max 3 x 3 by 2": (lambda x: F.max_pool2d(x, 3, 2, 1), (64, 64, 112, 112), True),
    "Max 3 x 3 by 2, odd": (lambda x: F.max_pool2d(x, 3, 2), (128, 96, 55, 55), False),
    "Max 2 x 2": (lambda x: F.max_pool2d(x, 2), (64, 256, 56, 56), True),
    "Max 5 x 5 by 1": (lambda x: F.max_pool2d(x, 5, 1, 2), (128, 512, 20, 20), False),
    "Max 2 x 2 x 2": (lambda x: F.max_pool3d(x, 2), (16, 64, 16, 56, 56), True),
    "Average 2 x 2": (lambda x: F.avg_pool2d(x, 2), (64, 256, 56, 56), True),
    "Average 3 x 3 by 1": (lambda x: F.avg_pool2d(x, 3, 1, 1), (96, 256, 35, 35), True),
    "Global average": (lambda x: F.adaptive_avg_pool2d(x, 1), (512, 2048, 7, 7), False),
    "Adaptive to 3 x 3": (lambda x: F.adaptive_avg_pool2d(x, 3), (24, 512, 64, 64), False),
    "Adaptive to 7 x 7": (lambda x: F.adaptive_avg_pool2d(x, 7), (256, 512, 19, 19), False),
    "Nearest x 2": (lambda x: F.interpolate(x, None, 2), (32, 256, 40, 40), True),
    "Bilinear x 2": (lambda x: F.interpolate(x, None, 2, "bilinear"), (32, 256, 40, 40), True),
}
FORMS = {
    "bfloat16, channels-last": partial(Array, dtype=torch.bfloat16, then=_channels_last),
    "bfloat16, NCHW": partial(Array, dtype=torch.bfloat16),
    "float32, NCHW": partial(Array, dtype=torch.float32),
}
POOLING = [
    BothWays(f"{name} both ways, {form}", [array(shape)], function, bar=1.0)
    for at, (form, array) in enumerate(FORMS.items())
    for name, (function, shape, is_in_all) in WORK.items()
    if is_in_all or not at
]
