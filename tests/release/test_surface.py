"""Programs that were written against a release keep working: the public surface only grows."""

import importlib.util
from pathlib import Path

import pytest

import oprt
from tests.release import surface

SNAPSHOTS = sorted(Path(__file__).parent.glob("*/surface.txt"))


def breaks_since(snapshot):
    has_torch = importlib.util.find_spec("torch") is not None
    lines = snapshot.read_text(encoding="utf-8").splitlines()
    released = [line for line in lines if has_torch or not line.startswith("oprt.torch.")]
    return surface.breaks(released, surface.lines(has_torch))


@pytest.mark.parametrize("snapshot", SNAPSHOTS, ids=lambda path: path.parent.name)
def test_nothing_that_was_released_is_broken(snapshot):
    assert breaks_since(snapshot) == []


def test_breaks_planted_in_the_package_are_found(monkeypatch):
    monkeypatch.delattr(oprt.Net, "run")
    monkeypatch.setattr(oprt, "zeros", lambda shape, dtype="float64", device=None: None)
    monkeypatch.setattr(oprt.ops, "softmax", oprt.ops.concat)
    monkeypatch.setattr(oprt.nn, "__all__", [name for name in oprt.nn.__all__ if name != "Elu"])
    assert {
        "oprt.Net.run is lost",
        "oprt.zeros: dtype has another default",
        "oprt.ops.softmax: x is lost",
        "oprt.nn.Elu is lost",
    } <= set(breaks_since(SNAPSHOTS[0]))


@pytest.mark.parametrize(
    ("present", "problem"),
    [
        ("g(a, /, b, c=1, *, d=2)", "f is lost"),
        ("f", "f cannot be called"),
        ("f(a, /, b, *, d=2)", "f: c is lost"),
        ("f(a, /, b, c=1, **rest)", "f: d is lost"),
        ("f(a, b, /, c=1, *, d=2)", "f: b is lost"),
        ("f(a, /, b, e=0, c=1, *, d=2)", "f: c has moved"),
        ("f(a, /, b, *, c=1, d=2)", "f: c has moved"),
        ("f(a, /, b, c, *, d=2)", "f: c is now required"),
        ("f(a, /, b, c=1.0, *, d=2)", "f: c has another default"),
        ("f(a, /, b, c=1, *, d=None)", "f: d has another default"),
        ("f(a, /, b, c=1, *, d=2, e)", "f: e is new and required"),
    ],
)
def test_each_kind_of_break_is_found(present, problem):
    assert problem in surface.breaks(["f(a, /, b, c=1, *, d=2)"], [present])


def test_variadic_parameters_must_stay():
    assert surface.breaks(["f(*a, **b)"], ["f(c=0, *a)"]) == ["f: * has moved", "f: ** is lost"]


@pytest.mark.parametrize(
    "present",
    [
        "f(renamed, /, b, c=1, *, d=2)",
        "f(a, b=0, c=1, d=2)",
        "f(a, /, b, c=1, e=None, *rest, g=3, d=2, **more)",
    ],
)
def test_growth_is_no_break(present):
    assert surface.breaks(["f(a, /, b, c=1, *, d=2)"], [present, "g(x)"]) == []
