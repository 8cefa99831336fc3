"""What a GPU launches for pools and resizing."""

import pytest
from numpy.lib.stride_tricks import sliding_window_view

import oprt
from oprt import ops
from oprt.layout import dense_strides
from tests.support import plan_on_gpu, spec


def images(*shape):
    return spec(
        *shape, dtype="bfloat16", strides=dense_strides(shape, [0, *range(2, len(shape)), 1])
    )


def both_ways(function, shape):
    def step(x, dy):
        y, pullback = oprt.vjp(function, x)
        return y, *pullback(dy)

    ((y, _),) = plan_on_gpu(function, images(*shape)).outputs
    return plan_on_gpu(step, images(*shape), images(*y.shape))


SMALL = {
    "max": lambda x: ops.max_pool(x, 3, stride=2, padding=1),
    "max by 3": lambda x: ops.max_pool(x, 3),
    "average": lambda x: ops.avg_pool(x, 3, stride=1, padding=1, count_include_pad=False),
    "nearest": lambda x: ops.resize(x, scale=2),
    "linear": lambda x: ops.resize(x, scale=2, mode="linear"),
}


@pytest.mark.parametrize("name", SMALL)
def test_one_kernel_each_way_serves_any_size_and_keeps_channels_last(name):
    first, second = (both_ways(SMALL[name], shape) for shape in [(64, 64, 48, 36), (3, 24, 18, 60)])
    assert len(first.steps) == 2
    assert [s.kernel.source for s in first.steps] == [s.kernel.source for s in second.steps]
    assert all(strides[1] == 1 for _, strides in first.outputs)


def test_upsampling_along_rows_loads_each_element_once():
    (step,) = plan_on_gpu(SMALL["nearest"], spec(8, 8, 32, 32, dtype="bfloat16")).steps
    assert "Gathered<bfloat16, 4, 2, Lanes::adjacent" in step.kernel.source


@pytest.mark.parametrize("name", ["nearest", "linear"])
def test_an_image_is_transposed_before_it_is_enlarged(name):
    x, w = spec(8, 64, 32, 32, dtype="bfloat16"), images(64, 64, 3, 3)
    copy, resize, *_ = plan_on_gpu(lambda x, w: ops.conv(SMALL[name](x), w), x, w).steps
    assert [node.op.name for node in copy.nodes] == ["Identity"]
    assert {at.strides[1] for shape, at in resize.operands if shape[:2] == (8, 64)} == {1}


def test_a_maximum_keeps_a_byte_for_its_gradient():
    assert both_ways(SMALL["max"], (8, 64, 32, 32)).arena_bytes == 8 * 64 * 16 * 16


@pytest.mark.parametrize("name", ["max", "max by 3"])
def test_a_pool_fuses_with_the_work_around_it(name):
    def layer(x, scale, shift):
        return ops.tanh(SMALL[name](ops.relu(x * scale + shift)))

    assert len(plan_on_gpu(layer, images(8, 64, 36, 36), *[spec(64, 1, 1)] * 2).steps) == 1


def test_a_group_norm_is_applied_in_the_pools_kernel():
    def layer(x, scale):
        return ops.max_pool(ops.relu(ops.group_norm(x, scale, groups=8)), 2)

    assert plan_on_gpu(layer, images(8, 64, 36, 36), spec(64)).arena_bytes < 8 * 64 * 36 * 36


def test_work_after_a_convolution_joins_windows_that_do_not_overlap():
    def layer(x, w):
        return ops.avg_pool(ops.tanh(ops.conv(x, w) * 2), 4)

    steps = plan_on_gpu(layer, images(8, 3, 34, 34), images(16, 3, 3, 3)).steps
    assert [node.op.name for node in steps[-1].nodes].count("Tanh") == 16


@pytest.mark.parametrize(
    "function",
    [
        lambda x, *_: ops.max_pool(ops.max_pool(x, 3), 3),
        lambda x, a, b: ops.max_pool(ops.mish(ops.gelu(x * a + b)), 3, stride=2),
        lambda x, a, b: ops.adaptive_avg_pool(ops.relu(x * a + b), 15),
        lambda x, a, b: ops.resize(ops.relu(x * a + b), scale=2, mode="linear"),
    ],
)
def test_what_is_too_much_to_repeat_for_each_tap_is_stored_whole(function):
    steps = plan_on_gpu(function, images(8, 64, 36, 36), *[spec(64, 1, 1)] * 2).steps
    assert [len(step.outputs) for step in steps] == [1, 1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.max_pool(x, 99, stride=1, padding=49),
        lambda x: ops.max_pool(x, 300),
        lambda x: ops.avg_pool(x, 51, stride=7),
        lambda x: ops.adaptive_avg_pool(x, 7),
        lambda x: ops.resize(x, 3001, mode="linear"),
    ],
)
def test_large_windows_are_not_unrolled(function):
    steps = both_ways(function, (2, 8, 300, 300)).steps
    assert sum(len(step.nodes) for step in steps) < 200


def test_numpys_sliding_windows_are_strides():
    (step,) = plan_on_gpu(lambda x: sliding_window_view(x, 100).sum(-1), spec(10000)).steps
    assert [node.op.name for node in step.nodes] == ["ReduceSum"]
