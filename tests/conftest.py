import collections
import importlib.util
import os

import hypothesis
import pytest

import oprt
from oprt import cuda
from oprt.runtime.signature import Signature
from tests import support

pytest_plugins = ["tests.cards", "tests.compiling"]

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[
        hypothesis.HealthCheck.function_scoped_fixture,
        hypothesis.HealthCheck.differing_executors,
    ],
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    if hasattr(config, "cache"):
        os.environ.setdefault("OPRT_CACHE_DIR", str(config.cache.mkdir("oprt")))


def pytest_terminal_summary(terminalreporter):
    """Skips are counted by reason. `-rs` lists them."""
    reasons = collections.Counter(
        report.longrepr[2].removeprefix("Skipped: ").partition(": ")[0]
        for report in terminalreporter.stats.get("skipped", ())
    )
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count} skipped: {reason}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch, compile_later):
    """Runs a test on each device. With no GPU, what it would run there is compiled instead."""
    if not cuda.is_available() and importlib.util.find_spec("cuda"):
        prepare = Signature.prepare

        def prepare_and_compile(signature, vetoes):
            prepared = prepare(signature, vetoes)
            if signature.program.backend != "numpy":
                traced, operands = prepared.traced, (signature.inputs, signature.outs)
                support.compile_for_gpus(traced.graph, *operands, compile_later, traced.in_place)
            return prepared

        monkeypatch.setattr(Signature, "prepare", prepare_and_compile)
    with oprt.options(device=request.param):
        yield request.param


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def transformers():
    return support.import_model_library("transformers")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture(autouse=True)
def forget_the_tests_ops_and_backends():
    registry = oprt.graph.registry
    tables = registry.visible, oprt.backends.registry.backends
    before = [dict(table) for table in tables]
    yield
    for table, old in zip(tables, before, strict=True):
        if table != old:
            table.clear()
            table.update(old)
            registry.announce_change()
