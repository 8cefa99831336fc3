"""A plugin for the card that GPU tests plan for: the one at hand, or the one that `--card` names.

Plans for a described card are compiled for the real one, and run there. cuBLASLt and cuDNN still
choose their kernels for the real one, and so does any process that a test starts.
"""

import functools

import pytest

from oprt import cuda
from oprt.backends import DeviceInfo
from tests.support import AMPERE, HOPPER

# Each with the bytes of shared memory that a block may have.
CARDS = {
    "sm_80": (AMPERE, 163 << 10),
    "sm_86": (DeviceInfo("cuda", "A40", (8, 6), 84), 99 << 10),
}


def plan_for(info, patch):
    from cuda.core import Device

    from oprt.cuda import compiler
    from oprt.cuda.device import Gpu

    start, compile_cubin, compile_entry = (
        Gpu.__init__,
        compiler.compile_cubin,
        compiler.compile_entry,
    )
    at_hand = tuple(Device(0).compute_capability)

    def start_as_described(gpu, index):
        start(gpu, index)
        gpu.info = info

    def real(capability):
        return at_hand if capability == info.capability else capability

    def cubin(source, capability, headers):
        return compile_cubin(source, real(capability), headers)

    def entry(source, name, capability, *rest):
        return compile_entry(source, name, real(capability), *rest)

    assert not cuda.started
    patch.setattr(Gpu, "__init__", start_as_described)
    patch.setattr(compiler, "compile_cubin", cubin)
    patch.setattr(compiler, "compile_entry", entry)


def limit_shared_memory(limit, patch):
    from cuda.bindings import driver

    from oprt.cuda import launching
    from oprt.cuda.status import checked

    launcher, binder = launching.launcher, launching.binder

    def static_bytes(kernel):
        size = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        function = checked(driver.cuKernelGetFunction(kernel.handle))
        return checked(driver.cuFuncGetAttribute(size, function))

    def require_room(size):
        if size > limit:  # Not an assertion, which oprt could catch and take for a refusal.
            pytest.fail(f"a kernel needs {size} bytes of shared memory, and the card has {limit}")

    @functools.wraps(launcher)
    def checking_launcher(kernel, *arguments, **options):
        require_room(static_bytes(kernel))
        return launcher(kernel, *arguments, **options)

    @functools.wraps(binder)
    def checking_binder(module, symbol, *arguments, **options):
        bind = binder(module, symbol, *arguments, **options)
        static = static_bytes(module.get_kernel(symbol))

        def checking_bind(grid, block, shared_bytes, *rest):
            require_room(static + shared_bytes)
            return bind(grid, block, shared_bytes, *rest)

        return checking_bind

    patch.setattr(launching, "launcher", checking_launcher)
    patch.setattr(launching, "binder", checking_binder)


def pytest_addoption(parser):
    parser.addoption("--card", choices=list(CARDS), help="run GPU tests with this card's plans")


def pytest_configure(config):
    if config.option.card:
        if not cuda.is_available():
            raise pytest.UsageError("--card needs a GPU to run that card's plans on.")
        (info, shared_bytes), patch = CARDS[config.option.card], pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        plan_for(info, patch)
        limit_shared_memory(shared_bytes, patch)


def pytest_report_header(config):
    return [f"plans are for a described {config.option.card}"] if config.option.card else []


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if not cuda.is_available():
        pytest.skip("needs a GPU")
    if (
        item.get_closest_marker("hopper")
        and cuda.gpu("cuda:0").info.capability != HOPPER.capability
    ):
        pytest.skip("needs a Hopper GPU")
