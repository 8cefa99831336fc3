"""Index arithmetic inside kernels: what shares a launch, and that it gives NumPy's values."""

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.planner.index_programs import Program
from tests.support import (
    assert_close,
    assert_rounded_once,
    explain_on_gpu,
    plan_on_gpu,
    random,
    spec,
    wide,
)


def halves(x):
    return x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]


def rope(x, cos, sin):
    a, b = halves(x)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def rotate_half(x, cos, sin):
    a, b = halves(x)
    return x * cos + np.concatenate([-b, a], -1) * sin


def interleaved_rope(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return np.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


def normalised(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True))


def group_norm(x, scale):
    groups = normalised((x + scale).reshape(len(x), 4, -1))
    return np.tanh(groups.reshape(x.shape) * scale)


def stencil(u):
    v = u.copy()
    v[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
    return v


def with_cold_edges(u):
    v = stencil(u)
    v[0] = v[-1] = v[:, 0] = v[:, -1] = 0
    return v


def padded_stencil(u):
    p = np.pad(u, 1)
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]


def pull_of_neighbours(points):
    apart = points[:, None] - points
    return (apart / ((apart * apart).sum(-1) + 1)[..., None]).sum(1)


IDS = np.random.default_rng(0).integers(-50, 50, (3, 7))
ONE_KERNEL = {
    "rope": (rope, (3, 5, 32), (5, 16), (5, 16)),
    "rotate half": (rotate_half, (3, 5, 32), (5, 32), (5, 32)),
    "rotate half, odd": (rotate_half, (3, 5, 22), (5, 22), (5, 22)),
    "interleaved rope": (interleaved_rope, (3, 5, 32), (5, 16), (5, 16)),
    "norm and rope": (lambda x, c: rotate_half(normalised(x), c, c), (3, 5, 64), (5, 64)),
    "embedding and norm": (lambda t, p: normalised(t[IDS] + p), (50, 96), (7, 96)),
    "gather of a formula": (lambda t: np.exp(t)[IDS] + 1, (50, 9)),
    "group norm": (group_norm, (2, 8, 4, 6), (8, 1, 1)),
    "stencil": (stencil, (19, 40)),
    "stencil, odd": (stencil, (19, 37)),
    "edges": (with_cold_edges, (19, 40)),
    "padding": (padded_stencil, (19, 40)),
    "rolls": (lambda u: np.roll(u, 1, 0) + np.roll(u, -3, 1) - 2 * u, (19, 40)),
    "transpose between": (lambda x, y: np.exp(x).T + y, (33, 40), (40, 33)),
    "difference of a formula": (lambda x: np.diff(x * x), (9, 41)),
    "repeat": (lambda x, y: np.repeat(x, 4, 1) * y, (2, 3, 16), (2, 12, 16)),
    "unequal parts": (lambda x, y: np.concatenate([x + 1, y], 1), (9, 21), (9, 43)),
    "sum over parts": (lambda x, y: np.concatenate([x, y], 1).sum(1), (9, 24), (9, 40)),
    "sum down a padding": (lambda x: np.pad(x, 4).max(0), (30, 40)),
    "triangle": (lambda x: np.tril(x).sum(1), (24, 40)),
    "short sum": (pull_of_neighbours, (40, 3)),
    "norm over channels": (lambda x: x / (x * x).sum(1, keepdims=True), (5, 21, 40)),
    "norm over two outer axes": (lambda x: x - x.mean((0, 2), keepdims=True), (3, 5, 7, 9)),
    "channel bias": (lambda x, b: x + b, (3, 5, 7, 7), (5, 1, 1)),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_it_is_one_kernel(name):
    function, *shapes = ONE_KERNEL[name]
    plan = plan_on_gpu(function, *(spec(*shape, dtype="bfloat16") for shape in shapes))
    assert [step.backend for step in plan.steps] == ["nvrtc"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_that_kernel_gives_numpys_values(name, dtype, device):
    function, *shapes = ONE_KERNEL[name]
    arrays = [random(*shape, dtype=dtype, seed=at) for at, shape in enumerate(shapes)]
    result = oprt.jit(function)(*arrays)
    assert_rounded_once(result, function(*map(wide, arrays)), dtype)


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_gives_numpys_values(seed, device):
    program = Program(seed)
    before = [x.copy() for x in program.inputs]
    results = oprt.jit(lambda *inputs: program(*inputs))(*program.inputs)
    for ours, theirs in zip([*results, *program.inputs], program.expected + before, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(wide(ours), wide(theirs), "\n".join(program.log), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("formula", [lambda x: x * x, ops.tanh])
def test_the_copies_of_an_inlined_value_agree(formula, dtype, device):
    def differences(x):
        y = formula(x)
        return y[1:] - y[:-1], y[1:] == y[:-1]

    steps, are_equal = oprt.jit(differences)(np.tile(random(64, dtype=dtype), (5, 1)))
    assert not steps.any()
    assert are_equal.all()


def hops(table, start):
    """Each index depends on all the loads before it."""
    for _ in range(20):
        start = (start + np.take_along_axis(table, start, 1)) & 31
    return start


def test_a_pointer_chase_of_any_length_is_planned():
    def chase(table, at):
        for _ in range(300):
            at = table[at]
        return at

    assert len(plan_on_gpu(chase, *[spec(64, dtype="int32")] * 2).steps) == 13  # Of 24 loads.


@pytest.mark.parametrize(
    "function", [hops, lambda *xs: hops(*xs).max(1), lambda *xs: hops(*xs).max(0)]
)
def test_a_long_chain_of_loads_is_worked_out_once(function, device):
    table, start = np.random.default_rng(0).integers(0, 37, (2, 9, 37), np.int32)
    for step in plan_on_gpu(function, *[spec(9, 37, dtype="int32")] * 2).steps:
        assert step.kernel.source.count("fetch(") <= 2 * len(step.nodes)
        assert step.kernel.source.count("const auto locate") <= 2
    np.testing.assert_array_equal(oprt.jit(function)(table, start), function(table, start))


def test_a_binary_search_loads_once_for_each_halving(device):
    steps = plan_on_gpu(np.searchsorted, spec(2**16), spec(1000)).steps
    assert sum(step.kernel.source.count("fetch(") for step in steps) <= 17
    edges, x = np.sort(random(2**16)), random(1000, seed=1)
    found = oprt.jit(lambda edges, x: np.searchsorted(edges, x))(edges, x)
    np.testing.assert_array_equal(found, np.searchsorted(edges, x))


def test_no_kernel_has_more_arguments_than_a_launch_takes():
    def lookups(x, at):
        return sum(x[at + shift].transpose(0, 4, 3, 2, 1) for shift in range(84))

    def paddings(x):
        return sum(np.pad(x, (shift, 20 - shift)) for shift in range(1, 9))

    steps = plan_on_gpu(lookups, spec(9, 3, 5, 7, 4), spec(7, dtype="int32")).steps
    assert len(steps) == 4
    for step in steps + plan_on_gpu(paddings, spec(*[2] * 7)).steps:
        parameters = step.kernel.source.partition("_map(")[2].partition(")")[0]
        assert 0 < parameters.count(",") < 512


def test_a_short_sum_is_not_unrolled_where_that_would_store_its_terms():
    def mixture(x, experts, gates):
        return (gates * ops.gelu(x @ experts)).sum(0)

    mixed = plan_on_gpu(mixture, spec(512, 64), spec(8, 64, 64), spec(8, 512, 1))
    gradients = oprt.grad(lambda x, g: (ops.layer_norm(x, g, g) ** 2).sum(), argnums=(0, 1))
    assert mixed.arena_bytes == 8 * 512 * 64 * 4
    assert len(plan_on_gpu(gradients, spec(8, 4096), spec(4096)).steps) == 1


@pytest.mark.parametrize("op", ["Tril", "ArgMax"])
def test_naming_the_backend_stores_no_positions(op):
    assert len(explain_on_gpu(op, spec(9, 8), backend="nvrtc").steps) == 1


def test_a_stencil_of_a_product_is_one_kernel():
    def laplacian(a, b):
        u = a * b
        return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]

    assert len(plan_on_gpu(laplacian, spec(512, 512), spec(512, 512)).steps) == 1


def test_an_iterated_stencil_is_not_inlined_into_itself():
    plan = plan_on_gpu(lambda u: stencil(stencil(stencil(u))), spec(512, 512))
    assert len({step.kernel.source for step in plan.steps}) == 1
    assert len(plan.steps) == 3


def test_rows_are_written_in_place_one_after_another():
    def recurrence(u):
        v = u * 2
        for row in range(1, 40):
            v[row] += v[row - 1] * u[row]
        return v

    plan = plan_on_gpu(recurrence, spec(64, 4096))
    assert plan.arena_bytes < 64 * 4096
    assert len(plan.steps) <= 40


def test_a_write_keeps_an_old_value_that_is_read_later(device):
    def both(x, w):
        old = x @ w
        new = old.copy()
        new[2] = 0
        return new @ old

    x = random(8, 8)
    assert_close(oprt.jit(both)(x, x), both(wide(x), wide(x)), "float32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(9, 515), (5, 4099), (3, 50_257), (1, 300_001)])
def test_rows_of_odd_length_are_read_in_packs(shape, dtype, device):
    for function in (ops.softmax, lambda x: x.sum(1)):
        (step,) = plan_on_gpu(function, spec(*shape, dtype=dtype)).steps[:1]
        assert "RaggedRows" in step.kernel.source
    x = random(*shape, dtype=dtype)
    grown = np.exp(wide(x))
    assert_rounded_once(ops.softmax(x), grown / grown.sum(1, keepdims=True), dtype)
    assert_rounded_once(ops.reduce_sum(abs(x), 1), abs(wide(x)).sum(1), dtype)
    np.testing.assert_array_equal(ops.argmax(x, 1), x.argmax(1))


@pytest.mark.parametrize("labels", ["int32", "int64"])
@pytest.mark.parametrize("classes", [32_000, 50_257])
def test_cross_entropy_reads_its_logits_once_both_ways(classes, labels, device):
    both_ways = oprt.value_and_grad(lambda x, at: ops.softmax_cross_entropy(x, at).sum())
    first, *rest = plan_on_gpu(
        both_ways, spec(9, classes, dtype="bfloat16"), spec(9, dtype=labels)
    ).steps
    assert "Input<bfloat16, 1, 8," in first.kernel.source
    assert not any("ReduceMax" in step.kernel.source for step in rest)

    x, at = random(3, classes), np.array([0, classes - 1, 77], labels)
    shares = np.exp(wide(x)) / np.exp(wide(x)).sum(1, keepdims=True)
    loss, dx = oprt.jit(both_ways)(x, at)
    assert_close(loss, -np.log(shares[range(3), at]).sum())
    shares[range(3), at] -= 1
    assert_close(dx, shares)


def masked_matmul(x, w):
    return ops.tril(x @ w, 3)


def test_a_mask_is_worked_out_in_a_matmuls_epilogue():
    square = spec(4096, 4096, dtype="bfloat16")
    plan = plan_on_gpu(masked_matmul, square, square)
    assert ([step.backend for step in plan.steps], plan.arena_bytes) == (["nvrtc"], 0)


@pytest.mark.parametrize("rows", [100, 2000])
def test_that_epilogue_gives_numpys_values(rows, device):
    x, w = random(rows, 64, dtype="bfloat16"), random(64, 1032, dtype="bfloat16")
    with oprt.prefer("nvrtc"):
        result = oprt.jit(masked_matmul)(x, w)
    assert_rounded_once(result, np.tril(wide(x) @ wide(w), 3), "bfloat16")


@pytest.mark.parametrize(
    ("cut", "layers"),
    [(lambda x, i: x[i], 1), (lambda x, i: x[:, i], 1), (lambda x, i: x[i : i + 3], 3)],
)
def test_the_gradients_of_many_slices_are_joined(cut, layers, device):
    weights = random(40)

    def weighted(x):
        return sum(weight * cut(x, at).sum() for at, weight in enumerate(weights.tolist()))

    expected = np.zeros((42, 42))
    for at, weight in enumerate(weights):
        cut(expected, at)[...] += weight
    assert_close(oprt.jit(oprt.grad(weighted))(random(42, 42)), expected)
    steps = plan_on_gpu(oprt.grad(weighted), spec(42, 42)).steps
    assert (
        len({place.root for s in steps for place in s.outputs if place.root.size > 1000})
        <= layers + 1
    )


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_totals_of_short_columns_and_of_rows_may_feed_each_other(axes, device):
    def centred(x):
        for axis in axes:
            x = x - x.mean(axis, keepdims=True)
        return x, x.max(axes[0])

    x = random(20, 96)
    for ours, theirs in zip(oprt.jit(centred)(x), centred(wide(x)), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float32"])
@pytest.mark.parametrize("length", [3, 7, 17, 65, 257, 1001])
def test_packs_that_cross_the_end_of_a_row(length, dtype, device):
    def shifted_or_own(x, is_shifted):
        return np.where(is_shifted, np.pad(x, [(0, 0), (1, 0)])[:, :-1], x)

    x, is_shifted = (random(37, length) > 0).astype(dtype), random(37, 1) > 0
    expected = shifted_or_own(x, is_shifted)
    np.testing.assert_array_equal(oprt.jit(shifted_or_own)(x, is_shifted), expected, strict=True)


@pytest.mark.parametrize(
    ("start", "stop", "before", "is_aligned"),
    [(8, 24, 8, True), (4, 20, 8, False), (8, 20, 8, False), (8, 24, 4, False)],
)
def test_a_load_is_taken_for_aligned_only_if_its_packs_are(start, stop, before, is_aligned, device):
    def shifted(x):
        return x + np.pad(x[:, start:stop], ((0, 0), (before, 32 - before - (stop - start))))

    (step,) = plan_on_gpu(shifted, spec(5, 32, dtype="float16")).steps
    assert ("Lanes::aligned" in step.kernel.source) == is_aligned
    x = random(5, 32, dtype="float16")
    np.testing.assert_array_equal(oprt.jit(shifted)(x), shifted(x))


@pytest.mark.parametrize("function", [stencil, padded_stencil])
@pytest.mark.parametrize("shape", [(4, 1024), (5, 1025), (19, 1151)])
def test_a_wide_stencil_is_walked_in_strips(function, shape, device):
    (step,) = plan_on_gpu(function, spec(*shape)).steps
    assert ("map_strip" in step.kernel.source) == (function is stencil)
    u = np.round(random(*shape) * 100)
    np.testing.assert_array_equal(oprt.jit(function)(u), function(u))


@pytest.mark.gpu
def test_a_stencil_that_is_large_enough_to_prefetch():
    u = np.round(random(2600, 2601) * 100)
    with oprt.options(device="cuda"):
        np.testing.assert_array_equal(oprt.jit(stencil)(u), stencil(u))
