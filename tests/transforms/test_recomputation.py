"""What a split saves, and what it works out again."""

import itertools
import math
import random

import pytest

from oprt import ops
from oprt.dtypes import as_dtype
from oprt.graph.ir import Value
from oprt.graph.op import as_outputs
from oprt.graph.primitives import Reduction
from oprt.graph.tracing import trace_formula
from oprt.transforms.min_cut import source_side
from oprt.transforms.residuals import Split

ROWS, WIDTH = 48, 16


def array(*shape, dtype="bfloat16"):
    return Value(shape, as_dtype(dtype))


X, W, ROW, KEY = array(ROWS, WIDTH), array(WIDTH, WIDTH), array(WIDTH), array(2, dtype="int32")


def split_of(function, *inputs, volatile=lambda graph: ()):
    graph = trace_formula(lambda *own: as_outputs(function(*own)), inputs)
    return Split(graph, [True] * len(inputs), lambda node: False, volatile(graph))


def residuals(function, *inputs, count=1, **options):
    return sorted(map(repr, split_of(function, *inputs, **options).forward.outputs[count:]))


def backward_nodes(function, *inputs):
    return split_of(function, *inputs).backward([True])[0].nodes


def test_an_activation_keeps_only_its_input():
    split = split_of(lambda x, row: ops.mish(ops.gelu(x * row) + 1), X, ROW)
    assert (split.saved, len(split.forward.outputs)) == ((0, 1), 1)


def test_an_input_that_no_gradient_reads_is_not_saved():
    assert split_of(lambda x, w, b, skip: ops.linear(x, w, b) + skip, X, W, ROW, X).saved == (0, 1)


def test_an_output_is_saved_as_it_is_unless_it_is_volatile():
    def function(x, w):
        return (y := x @ w), ops.tanh(y[1:].T)

    assert split_of(function, X, W).saved == (0, 1, 2)
    assert split_of(function, X, W, volatile=lambda graph: graph.outputs).saved == (0, 1, 4)


def test_a_volatile_input_is_never_read():
    split = split_of(lambda x, mean: ops.sin(x - mean), X, ROW, volatile=lambda g: g.inputs[1:])
    assert (split.saved, split.forward.outputs[1].shape) == ((0, 3), ROW.shape)


def test_an_input_that_no_cotangent_reaches_gets_no_gradient():
    split = split_of(lambda x, y, z: (x * ops.stop_gradient(y), ops.sin(z)), X, X, X)
    assert split.backward([True, True])[1] == (True, False, True)
    graph, gives = split.backward([False, True])
    assert (gives, len(graph.outputs), graph.free_values()) == ((False, False, True), 1, [])


def test_a_norm_keeps_its_statistics_and_a_matmul_its_operand():
    found = residuals(lambda x, scale, w: ops.layer_norm(x, scale) @ w, X, ROW, W)
    assert found == ["bfloat16[48, 16]", "float32[48, 1]", "float32[48, 1]"]


def test_a_relu_between_matmuls_keeps_only_its_result():
    assert residuals(lambda x, w: ops.relu(x @ w) @ w, X, W) == ["bfloat16[48, 16]"]


def test_a_softmax_writes_nothing_large_beside_its_result():
    forward = split_of(lambda x, w, b: ops.softmax((x @ w + b) * 2), X, W, ROW).forward
    makers = {y: node.op.name for node in forward.nodes for y in node.outputs}
    assert [makers[y] for y in forward.outputs[1:] if y.shape == X.shape] == ["Add"]


def test_the_gradient_of_cross_entropy_sweeps_no_row():
    def loss(x, w, labels):
        return ops.softmax_cross_entropy(x @ w, labels)

    nodes = backward_nodes(loss, X, W, array(ROWS, dtype="int32"))
    assert not any(isinstance(node.op, Reduction) for node in nodes)


def test_no_mask_is_kept():
    def function(x, key, w):
        is_kept = ops.arange(ROWS)[:, None] > ops.arange(WIDTH)
        return ops.where(is_kept, ops.dropout(ops.where(is_kept, x, 0) @ w, key, rate=0.5), 0)

    assert residuals(function, X, KEY, W) == ["bfloat16[48, 16]"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_residual_stream_is_not_recomputed_across_layers(dtype):
    def model(x, *weights):
        for w in weights:
            x = x + ops.rms_norm(x).astype(w.dtype) @ w
        return x

    found = residuals(model, array(ROWS, WIDTH, dtype=dtype), *[W] * 4)
    assert found == sorted(["bfloat16[48, 16]", "float32[48, 1]"] * 4 + [f"{dtype}[48, 16]"] * 3)


def test_a_value_is_recomputed_just_before_its_use():
    def model(x, *weights):
        for w in weights:
            x = ops.sin(y := x @ w) * ops.exp(y)
        return x

    names = [node.op.name for node in backward_nodes(model, X, W, W, W)]
    assert [name for name in names if name in ("Exp", "MatMul")] == ["Exp", "MatMul", "MatMul"] * 3


@pytest.mark.parametrize("seed", range(40))
def test_the_cut_is_the_cheapest_and_then_the_smallest(seed):
    draw, sources, others, sink = random.Random(seed), {0, 1}, range(2, 8), 8
    edges = draw.sample(list(itertools.permutations(range(9), 2)), 24)
    capacities = {
        (tail, head): draw.choice([0, 1, 2, 3, 5, *[math.inf] * (head != sink)])
        for tail, head in edges
    }

    def price(side):
        crossing = (
            c for (tail, head), c in capacities.items() if tail in side and head not in side
        )
        return sum(crossing), len(side)

    sides = (sources.union(some) for n in range(7) for some in itertools.combinations(others, n))
    assert source_side(capacities, sources, sink) == min(sides, key=price)
