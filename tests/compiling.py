"""A plugin that compiles the kernels that tests have planned, once, after the last test.

NVRTC's front end reads every one of them, and instantiates its templates. The optimiser and the
assembler take twenty times as long, so they get only enough kernels to cover each card's
`features`, unless `--all-cubins` is given. An error is reported against the test that made it.
"""

import itertools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from oprt.backends.nvrtc.cpp import HEADERS
from oprt.errors import CompileError
from tests.support import assert_compiles

BATCH = 50  # Kernels that share one reading of the headers.
MAKERS = pytest.StashKey[dict]()  # The first test that made each kernel.
SUMMARY = pytest.StashKey[str]()
FEATURES = [
    r"\b(?!oprt_)[\w:]+(?=[(<])",  # A function or a template.
    r"\w+<(?:Reduce\w+, )?[a-z]\w+",  # A template with its dtype.
    r"Tiling<\w+, \d+, \d+",  # Each has a wgmma instruction of its own.
]


class Kernel(NamedTuple):
    source: str
    capability: tuple


def features(kernel):
    source = kernel.source
    found = {match for pattern in FEATURES for match in re.findall(pattern, source)}
    for name in re.findall(r"cast<float16>\((\w+)\)", source):  # float64 has its own instruction.
        found.add(("to float16", f"float64 {name}" in source))
    # Each kind of total takes shared memory, whose limit only the assembler knows.
    totals = set(re.findall(r"Running<\w+, \w+", source))
    walk = re.findall(r"Walker = (\w+)", source)[:1]
    found.add((*walk, len(totals), "__cluster_dims__" in source))
    return {(kernel.capability, feature) for feature in found}


def covering(kernels):
    """A few short kernels that have all the features of these."""
    unseen, chosen = {kernel: features(kernel) for kernel in sorted(kernels)}, []
    while unseen:
        chosen.append(max(unseen, key=lambda kernel: len(unseen[kernel]) / len(kernel.source)))
        seen = unseen[chosen[-1]]
        unseen = {kernel: rest for kernel, each in unseen.items() if (rest := each - seen)}
    return chosen


def batches(kernels):
    """Each source once, beside others for the same card and with the same header."""

    def kind(kernel):
        return kernel.capability, kernel.source.partition("\n")[0]

    for_newest_card = {kernel.source: kernel for kernel in sorted(kernels)}.values()
    for _, group in itertools.groupby(sorted(for_newest_card, key=kind), kind):
        while batch := list(itertools.islice(group, BATCH)):
            yield batch


def passes_front_end(batch):
    from cuda.bindings import nvrtc

    source = "".join(
        re.sub(r"\b(oprt_\w+)\(", rf"\1_{number}(", kernel.source)
        for number, kernel in enumerate(batch)
    )
    capability = batch[0].capability
    architecture = "compute_{}{}".format(*capability) + "a" * (capability == (9, 0))
    flags = [f"-arch={architecture}", f"-I{HEADERS}", "-std=c++17", "-default-device", "-minimal"]
    flags = [flag.encode() for flag in [*flags, "-fdevice-syntax-only"]]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"batch", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
    nvrtc.nvrtcDestroyProgram(program)
    return not status


def error_of(kernel):
    try:
        assert_compiles(*kernel)
    except CompileError as error:
        return "A kernel does not compile for sm_{}{}:\n{}".format(*kernel.capability, error)
    return None


def errors_in(kernels, cubins):
    from oprt.cuda import libraries

    libraries.load_nvrtc()  # Before the threads, which would race to import its packages.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        others = list(batches(set(kernels) - set(cubins)))
        verdicts = zip(others, pool.map(passes_front_end, others), strict=True)
        suspects = [*cubins, *(each for batch, passed in verdicts if not passed for each in batch)]
        errors = zip(suspects, pool.map(error_of, suspects), strict=True)
        return {kernel: error for kernel, error in errors if error}


@pytest.fixture
def compile_later(request):
    """Like `assert_compiles`, but much quicker."""
    makers, test = request.config.stash[MAKERS], request.node.nodeid
    return lambda source, capability: makers.setdefault(Kernel(source, capability), test)


def pytest_addoption(parser):
    parser.addoption(
        "--all-cubins", action="store_true", help="compile every planned kernel to machine code"
    )


def pytest_configure(config):
    config.stash[MAKERS] = {}


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    for source, capability, test in getattr(node, "workeroutput", {}).get("kernels", ()):
        node.config.stash[MAKERS].setdefault(Kernel(source, capability), test)


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    result = yield
    config, makers = session.config, session.config.stash[MAKERS]
    if hasattr(config, "workeroutput"):  # xdist's controller compiles for all its workers.
        config.workeroutput["kernels"] = [(*kernel, test) for kernel, test in makers.items()]
    elif makers:
        cubins = list(makers) if config.option.all_cubins else covering(makers)
        for kernel, error in errors_in(makers, cubins).items():
            test = makers[kernel]
            location = (test.partition("::")[0], None, test)
            report = pytest.TestReport(test, location, {}, "failed", error, "teardown")
            config.hook.pytest_runtest_logreport(report=report)
        config.stash[SUMMARY] = f"{len(makers)} kernels checked, {len(cubins)} to machine code"
    return result


def pytest_terminal_summary(terminalreporter, config):
    if SUMMARY in config.stash:
        terminalreporter.line(config.stash[SUMMARY])
