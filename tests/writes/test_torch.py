"""`mutates` on torch's tensors."""

import pytest

import oprt

torch = pytest.importorskip("torch")


def scale(x, y):
    x[1:] = x[1:] * y
    return x.sum()


ours = oprt.jit(scale, mutates="x")


def test_autograd_notices_a_write_to_what_it_saved(device):
    x, w = torch.ones(3, device=device), torch.ones(3, device=device, requires_grad=True)
    for _ in range(3):  # The later calls take the fast path.
        loss = (x * w).sum()
        ours(x, 2.0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert x.tolist() == [1, 8, 8]


def test_autograd_notices_writes_to_arrays_of_several_kinds(device):
    @oprt.jit(mutates="arrays")
    def double(arrays):
        for each in arrays:
            each *= 2

    w = torch.ones(3, device=device, requires_grad=True)
    saved = [torch.ones(3, device=device) for _ in range(3)]
    saved[1] = torch.nn.Parameter(saved[1], requires_grad=False)
    for _ in range(3):
        losses = [(each * w).sum() for each in saved]
        double([saved[0], saved[1], oprt.asarray(saved[2])])
        for loss in losses:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
    assert [each.tolist() for each in saved] == [[8] * 3] * 3


def test_a_leaf_is_written_only_without_gradients(device):
    leaf = torch.nn.Parameter(torch.ones(3, device=device))
    for _ in range(2):
        with torch.no_grad():
            ours(leaf, 2.0)
        for target in (leaf, leaf[1:]):
            with pytest.raises(ValueError, match="a leaf that requires grad"):
                ours(target, 2.0)
    assert leaf.tolist() == [1, 4, 4]


@pytest.mark.parametrize("x_needs_gradients", [False, True])
def test_autograd_follows_a_write(x_needs_gradients, device):
    a = torch.tensor([1.0, 2, 3], device=device, requires_grad=x_needs_gradients)
    y = torch.tensor([4.0, 5], device=device, requires_grad=True)
    x = a * 1
    (ours(x, y) + (x * x).sum()).backward()
    assert (x.tolist(), y.grad.tolist()) == ([1, 8, 15], [34, 93])
    assert not x_needs_gradients or a.grad.tolist() == [3, 68, 155]
    with pytest.raises(ValueError, match="shares memory"):
        ours(x, x[:2])


def test_a_closed_over_view_is_watched(device):
    x = torch.ones(3, device=device)
    with pytest.raises(ValueError, match="closes over"):
        oprt.jit(lambda target: scale(target, x[:2]), mutates="target")(x)


def test_under_torch_compile_it_runs_between_graphs(device):
    def outer(x, inner):
        before = x * 2
        inner(x, 3.0)
        return before + x

    torch.compiler.reset()
    compiled, x = torch.compile(outer, backend="aot_eager"), torch.ones(3, device=device)
    assert [compiled(x, ours).tolist() for _ in range(2)] == [[3, 5, 5], [3, 15, 15]]
    assert x.tolist() == [1, 9, 9]


def test_torch_func_is_refused():
    with pytest.raises(ValueError, match=r"cannot run under torch\.func"):
        torch.vmap(lambda x: ours(x, 2.0))(torch.ones(2, 3))
