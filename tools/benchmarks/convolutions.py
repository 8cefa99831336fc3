"""A convolution alone and each of its gradients, against torch with `cudnn.benchmark`.

TF32 is off on both sides. torch may pick engines whose bits vary, so oprt is also shown with those.
Where it misses the bar, it is raced again with tuning. In float32 torch may pick FFT or Winograd.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import oprt
from oprt import ops

from .checking import widened
from .timing import Result, checked_race

PASSES = ("forward", "data gradient", "filter gradient")


@dataclass(frozen=True)
class Convolution:
    name: str
    shape: tuple[int, ...]
    filters: int
    kernel: int
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    dtype: torch.dtype = torch.bfloat16
    is_channels_last: bool = True
    is_transposed: bool = False

    @property
    def work(self) -> str:
        sizes = " x ".join(map(str, self.shape))
        return f"{self.name}, {sizes} to {self.filters}, kernel {self.kernel} / {self.stride}"

    @property
    def padding(self) -> int:
        return (self.kernel - 1) // 2 * self.dilation if self.kernel > self.stride else 0

    def __call__(self, compilers: bool, device: str = "cuda") -> Iterator[Result]:
        arrays = self.arrays(device)
        functions = [oprt.jit(partial(self.ours, number)) for number in range(len(PASSES))]
        for ours in functions:  # So that all compile before the first race.
            ours(*arrays)
        for number, (name, ours) in enumerate(zip(PASSES, functions, strict=True)):
            times = self.race(number, ours, arrays, tune=False)
            yield (result := Result(f"{self.work}, {name}", times, "torch", 1.1))
            if result.missed:
                times = self.race(number, ours, arrays, tune=True)
                yield Result(f"{result.work}, tuned", times, "torch")

    def race(self, number: int, ours: Any, arrays: list[Any], tune: bool) -> dict[str, float]:
        def run(deterministic: bool) -> Any:
            with oprt.options(tune=tune, deterministic=deterministic):
                return ours(*arrays)

        theirs = partial(self.theirs, number, *arrays)
        contenders = {"oprt": partial(run, True), "oprt, any bits": partial(run, False)}
        expected = self.theirs(number, *widened(arrays), benchmark=False)
        return checked_race(
            contenders | {"torch": theirs}, expected, eager=theirs(), calls=3, rounds=5
        )

    def arrays(self, device: str) -> list[torch.Tensor]:
        def normal(*shape: int) -> torch.Tensor:
            if not self.is_channels_last:
                return torch.randn(shape, dtype=self.dtype, device=device)
            last = torch.randn(shape[0], *shape[2:], shape[1], dtype=self.dtype, device=device)
            return last.movedim(-1, 1)

        x, kernel = normal(*self.shape), [self.kernel] * (len(self.shape) - 2)
        outer, inner = (self.filters, self.shape[1])[:: -1 if self.is_transposed else 1]
        w = normal(outer, inner // self.groups, *kernel) / 16
        return [x, w, normal(*self.theirs(0, x.to("meta"), w.to("meta"), None).shape)]

    def ours(self, number: int, x: Any, w: Any, dy: Any) -> Any:
        how = {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}
        y, pullback = oprt.vjp(
            partial(ops.conv_transpose if self.is_transposed else ops.conv, **how), x, w
        )
        return (y, *pullback(dy))[number]

    def theirs(self, number: int, x: Any, w: Any, dy: Any, *, benchmark: bool = True) -> Any:
        *how, extra = ([n] * (x.ndim - 2) for n in (self.stride, self.padding, self.dilation, 0))
        arguments = x, w, None, *how, self.is_transposed, extra, self.groups
        with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=False):
            if number == 0:
                return torch.ops.aten.convolution(*arguments)
            wanted = [number == 1, number == 2, False]
            return torch.ops.aten.convolution_backward(dy, *arguments, wanted)[number - 1]


_nchw = partial(Convolution, is_channels_last=False)
_float32 = partial(_nchw, dtype=torch.float32)

CONVOLUTIONS = [
    Convolution("Dense", (128, 64, 56, 56), 64, 3),
    Convolution("Dense, float16", (128, 512, 7, 7), 512, 3, dtype=torch.float16),
    Convolution("Strided", (128, 128, 56, 56), 128, 3, 2),
    Convolution("Pointwise", (128, 1024, 14, 14), 256, 1),
    Convolution("Dilated", (8, 256, 64, 64), 256, 3, dilation=6),
    Convolution("Grouped", (128, 256, 28, 28), 256, 3, groups=32),
    Convolution("Depthwise", (128, 144, 56, 56), 144, 3, 2, groups=144),
    Convolution("Depthwise", (128, 192, 28, 28), 192, 7, groups=192),
    Convolution("Few channels", (128, 3, 224, 224), 64, 7, 2),
    Convolution("Few filters", (8, 64, 256, 256), 3, 3),
    Convolution("3-D", (4, 64, 16, 56, 56), 64, 3),
    Convolution("Transposed", (32, 256, 32, 32), 128, 4, 2, is_transposed=True),
    _nchw("Transposed 3-D, NCDHW", (4, 128, 16, 16, 16), 64, 2, 2, is_transposed=True),
    _nchw("NCHW", (128, 128, 28, 28), 128, 3),
    _nchw("NCHW, patches", (128, 3, 224, 224), 768, 16, 16),
    _nchw("NCHW, depthwise", (64, 240, 28, 28), 240, 5, groups=240),
    _nchw("1-D, NCL", (16, 512, 3000), 512, 3, 2, dtype=torch.float16),
    _float32("float32, NCHW", (32, 128, 28, 28), 128, 3),
    _float32("float32, NCHW, depthwise", (64, 96, 56, 56), 96, 3, groups=96),
    Convolution("float32", (32, 64, 56, 56), 128, 3, 2, dtype=torch.float32),
]
