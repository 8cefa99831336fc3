"""Pointwise regions whose inputs lie in another order than their output, and go through tiles."""

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import plan_on_gpu, spec

SWAP = (0, 2, 1)
PERMUTATIONS = [
    ((1, 128, 192), SWAP),
    ((2, 131, 67), SWAP),
    ((2, 3, 1001), SWAP),
    ((2, 1001, 3), SWAP),
    ((3, 72, 49), SWAP),
    ((3, 49, 72), SWAP),
    ((701, 3, 5), SWAP),
    ((70, 51, 3), (1, 0, 2)),
    ((7, 6, 5, 9, 4), (4, 3, 2, 1, 0)),
]


def numbered(*shape, dtype="float32", seed=0):
    """Small whole numbers, which every dtype holds and adds exactly."""
    return np.random.default_rng(seed).integers(0, 64, shape).astype(dtype)


def flattened(function):
    """The reshape needs the result in row-major order."""
    return lambda *arrays: function(*arrays).reshape(-1)


def assert_tiled(function, *arrays):
    (step,) = plan_on_gpu(function, *(spec(*x.shape, dtype=x.dtype.name) for x in arrays)).steps
    assert "map_tile" in step.kernel.source


def check(function, *arrays):
    assert_tiled(flattened(function), *arrays)
    np.testing.assert_array_equal(oprt.jit(flattened(function))(*arrays), function(*arrays).ravel())


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("shape", "axes"), PERMUTATIONS)
def test_a_transposing_copy(shape, axes, dtype, device):
    check(lambda x: x.transpose(axes), numbered(*shape, dtype=dtype))


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_tiles_of_the_full_size(dtype, device):
    """A small array gets small tiles, so that every multiprocessor has some."""
    rows = 8300 // np.dtype(dtype).itemsize | 1
    check(lambda x: x.T, numbered(rows, 1303, dtype=dtype))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    "cut", [np.s_[1:, 3:-2], np.s_[::-1], np.s_[:, ::-1], np.s_[::3, ::2], np.s_[5:, :-9:-1]]
)
def test_a_transposed_slice(cut, dtype, device):
    check(lambda x: x[cut].T, numbered(603, 77, dtype=dtype))


def test_inputs_in_three_orders(device):
    x, y, z = numbered(33, 18, 41), numbered(33, 41, 18, seed=1), numbered(41, 18, 33, seed=2)
    check(lambda x, y, z: x + y.transpose(SWAP) * z.T, x, y, z)


def test_more_transposed_inputs_than_shared_memory_takes(device):
    check(lambda *xs: sum(x.T for x in xs), *(numbered(65, 70, seed=seed) for seed in range(10)))


def test_an_image_is_normalised_on_its_way_to_channels_first(device):
    def normalised(image, mean):
        return (image.astype("float32") - mean).transpose(0, 3, 1, 2) * 0.25

    check(normalised, numbered(2, 37, 29, 3, dtype="uint8"), numbered(3))


def test_a_transposed_input_is_broadcast(device):
    check(lambda x, y: x + y.T, numbered(3, 70, 65), numbered(65, 70, seed=1))
    check(lambda x, y: x + y.T[..., None], numbered(70, 65, 3), numbered(65, 70, seed=1))


def test_positions_and_gathers_beside_a_tile(device):
    def masked(x, table, rows):
        return (ops.tril(x.T) + ops.gather(table, rows)).reshape(-1)

    x, table, rows = numbered(70, 65), numbered(64, 70, seed=1), numbered(65, dtype="int32")
    assert_tiled(masked, x, table, rows)
    expected = np.tril(x.T) + table[rows]
    np.testing.assert_array_equal(oprt.jit(masked)(x, table, rows), expected.ravel())


def test_an_output_that_is_an_input_is_updated_once(device):
    x, y = numbered(131, 67), numbered(67, 131, seed=1)
    total = oprt.asarray(x.copy())
    ops.add(total, oprt.asarray(y).T, out=total)
    np.testing.assert_array_equal(total, x + y.T)


def test_only_the_window_of_out_is_written(device):
    x, whole, expected = numbered(67, 131), oprt.zeros((140, 80)), np.zeros((140, 80), "float32")
    ops.neg(oprt.asarray(x).T, out=whole[2:133, 5:72])
    expected[2:133, 5:72] = -x.T
    np.testing.assert_array_equal(whole, expected)


def source_of(shape, axes):
    (step,) = plan_on_gpu(flattened(lambda x: x.transpose(axes)), spec(*shape)).steps
    return step.kernel.source


@pytest.mark.parametrize(("shape", "axes"), [((8, 512, 12, 64), (0, 2, 1, 3)), ((30, 40), (1, 0))])
def test_long_rows_and_small_arrays_need_no_tiles(shape, axes):
    assert "map_tile" not in source_of(shape, axes)


def test_new_sizes_need_no_new_kernel():
    shapes = [(4096, 4096), (1001, 1003), (300, 70001), (50257, 768)]
    assert len({source_of(shape, (1, 0)) for shape in shapes}) == 1


def test_an_array_past_32_bits_compiles(compile_later):
    source = source_of((2**16 + 1, 2**16), (1, 0))
    assert "Space<int64" in source
    compile_later(source, (9, 0))
