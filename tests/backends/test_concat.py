"""Concatenations of many parts, which one kernel copies."""

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.ops.indexing import concat_pad
from tests.support import plan_on_gpu, random, spec


def steps_of(shapes, axis, **options):
    specs = [spec(*shape, **options) for shape in shapes]
    return plan_on_gpu(lambda *parts: ops.concat(parts, axis=axis), *specs).steps


def launches_of(steps):
    (step,) = steps
    return len(step.kernel.batches)


def numbered(*shape, dtype, seed):
    return (random(*shape, seed=seed) * 20).round().clip(0).astype(dtype)


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float32", "int64"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_unequal_parts(dtype, axis, device):
    """Some are empty, some aligned, and some take several blocks."""
    parts = []
    for seed, size in enumerate([16, 32, 0, 2, 4, 2, 8, 1, 1001, 3, 640, 7, 1, 5]):
        shape = [3, 5, 2]
        shape[axis] = size
        parts.append(numbered(*shape, dtype=dtype, seed=seed))
    np.testing.assert_array_equal(ops.concat(parts, axis=axis), np.concatenate(parts, axis))


@pytest.mark.parametrize("axis", [0, 1])
def test_more_parts_than_one_launch_takes(axis, device):
    parts = [random(1 + seed % 7, 12, seed=seed).swapaxes(0, axis).copy() for seed in range(350)]
    np.testing.assert_array_equal(ops.concat(parts, axis=axis), np.concatenate(parts, axis))


def test_parts_that_fill_several_slabs(device):
    whole = np.arange(2100 * 600).reshape(2100, 600)
    parts = np.split(whole, [1, 3, 6, 10, 100, 164, 165, 300, 302, 599], axis=1)
    np.testing.assert_array_equal(ops.concat([x.copy() for x in parts], axis=1), whole)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_views_as_parts(dtype, axis, device):
    def joined(x, concatenate):
        views = [x[:24, :24], x[1:25, 1:25], x[8:32, 8:32], x[::2, ::2], x[:24, :24].T]
        views += [x[:23:-1, :23:-1], x[24:, 47:23:-1], x[::2, 3:27], x[:24, :24]]
        cuts = [(slice(None),) * axis + (slice(size),) for size in (24, 17, 8, 1)]
        return concatenate([view[cut] for view in views for cut in cuts], axis=axis)

    x = random(48, 48, dtype=dtype)
    np.testing.assert_array_equal(
        oprt.jit(lambda x: joined(x, ops.concat))(x), joined(x, np.concatenate)
    )


def test_constants_and_repeats_as_parts(device):
    def joined(x, xp):
        filler = xp.zeros_like(x) + 2
        return [part for size in range(1, 8) for part in (x, filler[:, :size], xp.zeros_like(x))]

    x = random(5, 9)
    result = oprt.jit(lambda x: ops.concat(joined(x, ops), axis=1))(x)
    np.testing.assert_array_equal(result, np.concatenate(joined(x, np), 1))


def test_only_the_window_of_out_is_written(device):
    parts = [random(9, size) for size in range(1, 15)]
    whole, expected = oprt.zeros((11, 220)), np.zeros((11, 220), "float32")
    ops.concat([*map(oprt.asarray, parts)], axis=1, out=whole[1:10, 3:213:2])
    expected[1:10, 3:213:2] = np.concatenate(parts, 1)
    np.testing.assert_array_equal(whole, expected)


def test_zeros_lie_between_windows(device):
    windows = tuple(
        (range(i, i + 1 + i % 3), range(j, j + 9, 1 + i % 2))
        for i in range(0, 40, 5)
        for j in (0, 11, 20)
    )
    parts = [random(*map(len, window), seed=seed) for seed, window in enumerate(windows)]
    expected = np.zeros((41, 32), "float32")
    for window, part in zip(windows, parts, strict=True):
        expected[np.ix_(*window)] = part
    padded = oprt.jit(lambda parts: concat_pad(*parts, shape=expected.shape, windows=windows))
    np.testing.assert_array_equal(padded(parts), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_hundred_unequal_parts_take_one_launch(axis):
    shapes = [(size, 96) if axis == 0 else (96, size) for size in range(1, 101)]
    assert launches_of(steps_of(shapes, axis)) == 1


def test_the_gradient_of_a_thousand_rows_takes_a_few_launches():
    def pulled_back(x, *rows):
        return oprt.vjp(lambda x: tuple(x[i] for i in range(1000)), x)[1](rows)

    assert launches_of(plan_on_gpu(pulled_back, spec(1000, 64), *[spec(64)] * 1000).steps) == 6


def test_new_sizes_need_no_new_kernel():
    (first,) = steps_of([(64, 8 * size) for size in range(1, 20)], 1)
    (second,) = steps_of([(1001, 3 * size) for size in range(1, 50)], 1, alignment=4)
    assert first.kernel.source == second.kernel.source


def test_large_transposed_parts_are_left_to_tiles():
    specs = [spec(1024, 1024 + size, strides=(1, 1024)) for size in range(10)]
    steps = plan_on_gpu(lambda *parts: ops.concat(parts, axis=1).reshape(-1), *specs).steps
    assert ["map_tile" in step.kernel.source for step in steps] == [True] * 10
