"""The differential test finds faults that are put in its way."""

import itertools

import pytest

pytest.importorskip("torch")

import oprt
from oprt import ops
from tests.differential.checking import MismatchError
from tests.differential.drawing import FAMILIES, draw, quotients
from tests.differential.inputs import Input
from tests.differential.program import Name, Program, Step
from tests.differential.shrinking import failure_of, report

X, Y = Name("x"), Name("y")


def assert_found(programs):
    failures = (failure_of(program, "cpu") for program in itertools.islice(programs, 12))
    assert isinstance(next(filter(None, failures), None), MismatchError)


def programs_of(op, suits=lambda program: True):
    return filter(suits, (draw(seed, op) for seed in range(1000)))


def first_input(program):
    return next(iter(program.inputs.values()))


def test_fast_gelu_for_gelu_in_bfloat16(monkeypatch):
    monkeypatch.setattr(ops, "gelu", lambda x, approximate: ops.fast_gelu(x))
    assert_found(programs_of("Gelu", lambda program: first_input(program).dtype == "bfloat16"))


def test_a_relu_that_drops_nan(monkeypatch):
    monkeypatch.setattr(ops, "relu", lambda x: ops.where(x <= 0, 0, ops.where(x > 0, x, 0)))
    assert_found(programs_of("Relu", lambda program: first_input(program).fill == "nan"))


def test_a_gradient_that_ignores_the_gate(monkeypatch):
    monkeypatch.setattr(ops, "swish", lambda x, beta: x * ops.stop_gradient(ops.sigmoid(beta * x)))
    assert_found(programs_of("Swish", lambda program: program.pulled_back))


def test_a_scatter_in_which_the_first_wins(monkeypatch):
    def reversed_scatter(x, indices, values, axis, scatter=ops.scatter):
        return scatter(x, ops.flip(indices), ops.flip(values), axis)

    monkeypatch.setattr(ops, "scatter", reversed_scatter)
    assert_found(programs_of("Scatter", lambda program: len(first_input(program).shape) == 1))


def test_a_division_that_is_one_float32_ulp_low(monkeypatch):
    monkeypatch.setattr(ops, "div", lambda x, y: x / y * (1 - 2**-24))
    programs = map(draw, itertools.count(FAMILIES.index(quotients), len(FAMILIES)))
    assert_found(each for each in programs if first_input(each).dtype == "float32")


def test_a_comparison_that_reads_another_value_than_is_returned(monkeypatch):
    monkeypatch.setattr(ops, "greater", lambda h, limit: h * 1.008 > limit)
    steps = (
        Step((Y,), "Exp", (X,), {}),
        Step((Name("above"),), "Greater", (Y, 1.0), {}),
    )
    program = Program({X: Input((4096,), "bfloat16")}, steps, (Y, Name("above")))
    assert "above disagrees with the returned y" in str(failure_of(program, "cpu"))


def test_bits_that_change_between_calls(monkeypatch):
    calls = itertools.count()
    monkeypatch.setattr(ops, "exp", lambda x: oprt.run_op("Exp", x) * (1 + next(calls) * 2**-23))
    program = Program({X: Input((9,), "float32")}, (Step((Y,), "Exp", (X,), {}),), (Y,), ())
    assert "y has other bits in call 2" in str(failure_of(program, "cpu"))


def test_a_report_runs_and_keeps_only_what_matters(monkeypatch):
    monkeypatch.setattr(ops, "cos", ops.sin)
    names = [X, *map(Name, "abc")]
    chain = zip(names[1:], ["Tanh", "Cos", "Exp"], names, strict=False)
    steps = tuple(Step((result,), op, (operand,), {}) for result, op, operand in chain)
    program = Program({X: Input((5,), "float32", view="stepped")}, steps, (names[-1],))
    text = report(7, program, failure_of(program, "cpu"), "cpu")
    assert text.startswith("# Seed 7: MismatchError: b is wrong at 5 of 5 elements")
    assert [line.strip() for line in text.splitlines() if "ops." in line] == ["b = ops.cos(a)"]
    namespace = {}
    exec(text, namespace)
    assert namespace["results"][0].shape == (5,)
