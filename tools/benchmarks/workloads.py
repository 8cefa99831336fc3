"""Races of a torch module under the backend "oprt" against the same module in torch."""

import copy
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn

from .cases import Tensors
from .checking import widened
from .timing import (
    Contender,
    Result,
    checked_race,
    compiled,
    peak_mebibytes,
    quickest,
    unchecked_race,
    wall_time,
)

WHOLE, LAYERS = "torch.compile", "compiled layers"
CACHES = ("OPRT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


@dataclass(frozen=True)
class Workload:
    """`make` gives a module and its inputs. The module gives one tensor: in training, the loss."""

    work: str
    make: Callable[..., tuple[nn.Module, Tensors]]
    _: KW_ONLY
    trains: bool = False
    dtype: torch.dtype = torch.bfloat16
    autocasts: bool = False
    mode: str | None = None
    is_random: bool = False  # Then no two contenders agree, and none is checked.
    peers: tuple[str, ...] = (WHOLE, LAYERS, "eager")
    calls: int = 4
    bar: float | None = None
    memory_bar: float | None = None

    def __call__(self, compilers: bool, device: str = "cuda") -> Iterator[Result]:
        torch.compiler.reset()
        model, inputs = self.built(device)
        names = dict.fromkeys(["oprt", *(self.peers if compilers else ()), "eager"])
        contenders = {name: self.contender(name, model, inputs) for name in names}
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            for each in contenders.values():  # torch keeps the engines that it finds quickest.
                each()
        method = {"calls": self.calls, "clock": wall_time}
        if self.is_random:
            times = unchecked_race(contenders, **method)
        else:
            expected, eager = self.expected(model, inputs), contenders["eager"]()
            times = checked_race(contenders, expected, eager=eager, **method)
        yield from self.results(times, {name: peak_mebibytes(contenders[name]) for name in names})

    def built(self, device: str) -> tuple[nn.Module, Tensors]:
        torch.manual_seed(0)
        with torch.device(device):
            model, inputs = self.make()
        for vector in (each.data for each in model.parameters() if each.ndim == 1):
            vector += torch.randn_like(vector) / 16  # Zeros and ones would hide a missing op.
        inputs = [x.to(self.dtype) if x.is_floating_point() else x for x in inputs]
        return model.to(self.dtype), inputs

    def contender(self, name: str, model: nn.Module, inputs: Tensors) -> Contender:
        if name == LAYERS:
            model = _with_compiled_layers(model)
        elif name != "eager":
            model = compiled(model, backend="inductor" if name == WHOLE else name, mode=self.mode)
        step = partial(self._step, model, list(model.parameters()), inputs)
        return step if self.trains else torch.no_grad()(partial(model, *inputs))

    def _step(self, model: nn.Module, parameters: Tensors, inputs: Tensors) -> Tensors:
        with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=self.autocasts):
            loss = model(*inputs)
        # The loss comes from 16-bit work, and its dtype sets its tolerance.
        return loss.detach().bfloat16(), *torch.autograd.grad(loss, parameters)

    def expected(self, model: nn.Module, inputs: Tensors) -> Any:
        """In float32, or in float64 for work that is all in float32."""
        is_float32 = self.dtype == torch.float32 and not self.autocasts
        exact = copy.deepcopy(model).to(torch.float64 if is_float32 else torch.float32)
        with torch.set_grad_enabled(self.trains):
            y = exact(*(inputs if self.autocasts else widened(inputs)))
        return (y.detach(), *torch.autograd.grad(y, list(exact.parameters()))) if self.trains else y

    def results(self, times: dict[str, float], peaks: dict[str, float]) -> Iterator[Result]:
        peer, bar = (WHOLE, self.bar) if WHOLE in times else ("eager", None)
        if "eager" in self.peers:
            yield Result(self.work, times | {"quickest": times[quickest(times)]}, "quickest", bar)
        else:
            yield Result(self.work, times, peer, bar)
        if LAYERS in self.peers or self.memory_bar:
            yield Result(f"{self.work}, peak memory", peaks, peer, bar and self.memory_bar, "MiB")


def _with_compiled_layers(model: nn.Module) -> nn.Module:
    """A copy that shares the model's parameters."""
    model = copy.deepcopy(model, {id(each): each for each in model.parameters()})
    stacks = [each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    for layer in max(stacks, key=len):
        layer.forward = compiled(layer.forward)
    return model


@dataclass(frozen=True)
class FirstCall:
    """Each figure comes from a fresh process, with the model built and torch's imports done."""

    workload: Workload

    @property
    def work(self) -> str:
        return f"{self.workload.work}, first call"

    def __call__(self, compilers: bool, device: str = "cuda") -> Iterator[Result]:
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            cold, kernels = self.in_fresh_process("oprt", ours, device)
            warm, again = self.in_fresh_process("oprt", ours, device)
            counts = {"oprt": again, "the first": max(kernels, 1)}
            yield Result(f"{self.work} in a second process", counts, "the first", 0, "kernels")
            if compilers:
                seconds = {"oprt": cold, "oprt, second process": warm}
                seconds[WHOLE], _ = self.in_fresh_process(WHOLE, theirs, device)
                yield Result(self.work, seconds, WHOLE, 0.5, "s")

    def in_fresh_process(self, name: str, caches: str, device: str) -> tuple[float, int]:
        with (
            mock.patch.dict(os.environ, {each: f"{caches}/{each}" for each in CACHES}),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            return process.submit(self.measure, name, device).result()

    def measure(self, name: str, device: str) -> tuple[float, int]:
        """Its seconds, and how often oprt ran NVRTC."""
        from cuda.bindings import nvrtc

        built, run = self.workload.built(device), nvrtc.nvrtcCompileProgram
        with mock.patch.object(nvrtc, "nvrtcCompileProgram", wraps=run) as spy:
            microseconds = wall_time(lambda: self.workload.contender(name, *built)(), 1)
        return microseconds / 1e6, spy.call_count
