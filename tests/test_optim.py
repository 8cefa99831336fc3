"""The optimizers, against torch's."""

import pickle

import numpy as np
import pytest

import oprt
from oprt import nn, ops, optim
from oprt.planner.plan import Plan
from oprt.planner.steps import Target
from tests.support import HOPPER, plan_on_gpu, spec

SHAPES = {"a": (3, 5), "b": (7,), "c": (), "d": (2, 0), "e": (300,), "f": (33, 9), "g": (12,)}
SETTINGS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "betas": (0.0, 0.95), "eps": 0.01, "weight_decay": 0.3}),
]


def drawn(seed, dtype="float32"):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(dtype) for name, shape in SHAPES.items()}


def tensors(tree, dtype=None):
    return oprt.tree_map(lambda x: oprt.asarray(np.array(x), dtype), tree)


def in_torch(torch, kind, settings, gradients, rates=(), groups=(SHAPES,)):
    """The parameters after a step for each gradient. Only the first group has weight decay."""
    params = {name: torch.tensor(x).double() for name, x in drawn(0).items()}
    first, *rest = ({"params": [params[name] for name in group]} for group in groups)
    optimizer = getattr(torch.optim, kind)(
        [first, *(group | {"weight_decay": 0} for group in rest)], **settings
    )
    for at, grads in enumerate(gradients):
        for name, g in grads.items():
            params[name].grad = torch.tensor(g).double()
        for group in optimizer.param_groups if rates else ():
            group["lr"] = rates[at]
        optimizer.step()
    return params


def assert_close(params, expected, tolerance=2e-6):
    for name, p in params.items():
        np.testing.assert_allclose(np.asarray(p), expected[name], tolerance, tolerance)


@pytest.mark.parametrize(("kind", "settings"), SETTINGS)
def test_steps_are_torchs(device, torch, kind, settings):
    params, gradients = tensors(drawn(0)), [drawn(seed) for seed in (1, 2, 3)]
    state = (optimizer := getattr(optim, kind)(**settings)).init(params)
    for grads in gradients:
        optimizer.step(params, tensors(grads), state)
    assert_close(params, in_torch(torch, kind, settings, gradients))
    assert int(state["step"]) == 3


def test_float64_keeps_its_precision(device, torch):
    params, gradients = tensors(drawn(0), "float64"), [drawn(1, "float64")] * 2
    state = (optimizer := optim.AdamW(0.1)).init(params)
    for grads in gradients:
        optimizer.step(params, tensors(grads), state)
    assert_close(params, in_torch(torch, "AdamW", {"lr": 0.1}, gradients), 1e-13)


@pytest.mark.parametrize("form", ["float", "array", "schedule"])
def test_a_changing_rate_is_traced_once_and_replays(device, torch, form):
    params, grads, traces = tensors(drawn(0)), tensors(drawn(1)), []
    optimizer = optim.AdamW(lambda step: 0.1 / (1 + step)) if form == "schedule" else optim.AdamW()
    state, rates = optimizer.init(params), [0.1 / (1 + step) for step in range(8)]

    @oprt.jit(mutates=("params", "state"))
    def step(params, state, grads, lr):
        traces.append(lr)
        optimizer.step(params, optim.clip_by_global_norm(grads, 1e9)[0], state, lr=lr)

    for rate in rates:
        lr = {"float": rate, "array": tensors(np.float32(rate)), "schedule": None}[form]
        step(params, state, grads, lr)
    assert len(traces) == 1
    assert_close(params, in_torch(torch, "AdamW", {}, [drawn(1)] * 8, rates), 1e-5)


def test_some_parameters_are_exempt_from_decay_and_some_frozen(device, torch):
    params, grads = tensors(drawn(0)), drawn(1)
    del grads["f"]
    optimizer = optim.AdamW(0.1, weight_decay=0.5, decays=lambda name, p: p.ndim > 1 or name == "e")
    optimizer.step(params, tensors(grads | {"f": None}), optimizer.init(params))
    settings = {"lr": 0.1, "weight_decay": 0.5}
    assert_close(params, in_torch(torch, "AdamW", settings, [grads], groups=("adef", "bcg")))


@pytest.mark.parametrize("master_weights", [False, True])
def test_master_weights_keep_steps_that_bfloat16_would_lose(device, master_weights):
    p = oprt.asarray(np.ones(4), "bfloat16")
    g, optimizer = p * 1, optim.SGD(2**-11, master_weights=master_weights)
    state = optimizer.init(p)
    for _ in range(16):
        optimizer.step(p, g, state)
    assert p.astype("float32").numpy().tolist() == [1 - 2**-7 * master_weights] * 4


def test_a_small_float16_gradient_takes_a_step_of_the_rate(device):
    p, g = tensors([np.zeros(4), np.full(4, 1e-4)], "float16")
    state = (optimizer := optim.AdamW(0.125)).init(p)
    for _ in range(2):
        optimizer.step(p, g, state)
    np.testing.assert_allclose(p.numpy(), -0.25, 1e-3)


def test_training_resumes_from_pickles(device):
    params, grads, optimizer = tensors(drawn(0)), tensors(drawn(1)), optim.AdamW(betas=[0.5, 0.6])
    optimizer.step(params, grads, state := optimizer.init(params))
    resumed, copies, copied_state = pickle.loads(pickle.dumps((optimizer, params, state)))
    optimizer.step(params, grads, state)
    resumed.step(copies, grads, copied_state)
    assert_close(copies, tensors(params), 0)


def test_torchs_parameters_and_numpys_views_are_written_in_place(device, torch):
    layer, whole = torch.nn.Linear(2, 1, device=device), np.zeros((4, 2), "float32")
    params, optimizer = dict(layer.named_parameters()), optim.SGD(0.5, momentum=0.9)
    layer(torch.ones(2, device=device)).backward()
    before, state = layer.weight.detach().clone(), optimizer.init(params)
    optimizer.step(params, {name: p.grad for name, p in params.items()}, state)
    assert torch.equal(layer.weight, before - 0.5)
    assert type(state["momentum_buffer"]["bias"]) is torch.Tensor
    view = whole[::2].T
    optimizer.step(view, np.ones((2, 2), "float32"), optimizer.init(view))
    assert whole[:, 0].tolist() == [-0.5, 0, -0.5, 0]


@pytest.mark.parametrize("max_norm", [1, 100.0, float("inf")])
def test_clipping_is_torchs(device, torch, max_norm):
    params = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
    for name, g in drawn(1).items():
        params[name].grad = torch.tensor(g)
    expected = torch.nn.utils.clip_grad_norm_(list(params.values()), max_norm)
    clipped, norm = optim.clip_by_global_norm(tensors(drawn(1)), max_norm)
    assert float(norm) == pytest.approx(float(expected), 1e-6)
    assert_close(clipped, {name: p.grad for name, p in params.items()})


def test_a_float16_norm_does_not_overflow(device):
    (clipped,), norm = optim.clip_by_global_norm(tensors([np.full(4, 60000, "float16")]), 1)
    assert (float(norm), clipped.numpy().tolist(), clipped.dtype) == (12e4, [0.5] * 4, "float16")


def test_layers_learn_in_one_jitted_step(device):
    layers = nn.Embedding(9, 16, rng=0), nn.RMSNorm(16), ops.tanh, nn.Linear(16, 9, rng=1)
    model, dropout, optimizer = nn.Sequential(*layers), nn.Dropout(0.1), optim.AdamW(0.1)
    state, ids = optimizer.init(model), np.arange(9)

    def loss_of(model, key):
        return ops.softmax_cross_entropy(dropout(model(ids), key), ids[::-1]).mean()

    @oprt.jit(mutates=("model", "state"))
    def step(model, state, key):
        optimizer.step(model, oprt.grad(loss_of)(model, key), state)

    for seed in range(20):
        step(model, state, oprt.random.key(seed))
    assert float(loss_of(model, None)) < 0.1
    assert list(state["exp_avg"]) == list(model.parameters())


def test_launches_do_not_grow_with_the_number_of_arrays():
    def clipped_step(*arrays):
        params, grads = [p.copy() for p in arrays[::2]], list(arrays[1::2])
        state = (optimizer := optim.AdamW()).init(params)
        optimizer.step(params, optim.clip_by_global_norm(grads, 1)[0], state)
        return params

    def steps(layers):
        specs = [spec(*shape) for shape in [(512, 768), (768,)] * layers for _ in range(2)]
        return len(plan_on_gpu(clipped_step, *specs).steps)

    assert steps(16) == steps(24) <= 7


def test_moments_lie_as_their_parameter_does(device, torch):
    p = torch.full((8, 3, 3, 4), torch.nan, dtype=torch.half, device=device).permute(0, 3, 1, 2)
    moment = optim.AdamW().init([p])["exp_avg"]["0"]
    assert (moment.stride(), moment.dtype, moment.any()) == (p.stride(), torch.float32, False)


def step_plan(layers, clips):
    """For a GPU, of layers whose weights take 4 MiB each, on a small batch."""

    def loss_of(params, x):
        for w, b in params:
            x = ops.layer_norm(ops.linear(x, w), b)
        return ops.tanh(x).sum()

    def step(params, state, x):
        grads = oprt.grad(loss_of)(params, x)
        optimizer.step(params, optim.clip_by_global_norm(grads, 1)[0] if clips else grads, state)

    optimizer, x = optim.AdamW(), np.empty((2, 16, 1024), "float32")
    params = [(np.empty((1024, 1024), "float32"), x[0, 0])] * layers
    state = optimizer.init(params)
    jitted = oprt.jit(step, ("params", "state"))
    program, arrays = jitted._bind(((params, state, x), {}))
    traced = program.trace(specs := [spec(*each.shape, dtype=str(each.dtype)) for each in arrays])
    layouts = [each.layout for each in specs]
    return Plan(traced.graph, layouts, None, Target(HOPPER), None, traced.in_place)


def test_a_large_gradient_is_freed_before_the_next_is_made():
    plan = step_plan(6, clips=False)
    assert 4 << 20 < plan.arena_bytes < 8 << 20
    assert len(plan.steps[-1].members) >= 6  # The vectors.


def test_clipped_gradients_are_not_stored_again():
    plan = step_plan(6, clips=True)
    assert 24 << 20 < plan.arena_bytes < 28 << 20
    assert len(plan.steps[-1].members) == 12


def test_a_weight_is_not_updated_before_its_last_use(device):
    def step_and_use(w, state, x):
        gradient = x.T @ x
        later = (x * 2) @ w
        optimizer.step(w, gradient, state)
        return later

    w, x = oprt.zeros((1024, 1024)) + 1, oprt.zeros((2, 1024)) + 1
    state = (optimizer := optim.SGD(0.25)).init(w)
    assert set(oprt.jit(step_and_use, ("w", "state"))(w, state, x).numpy().flat) == {2048}
    assert set(w.numpy().flat) == {0.5}


@pytest.mark.gpu
def test_a_step_holds_no_second_copy():
    params = [oprt.zeros(2**18 + 8 * at) for at in range(40)]
    grads, state = [p + 1 for p in params], (optimizer := optim.AdamW()).init(params)
    step = oprt.jit(optimizer.step, mutates=("params", "state"))
    explanation = oprt.explain(step, params, grads, state)
    assert len(explanation.steps) == 2
    assert explanation.scratch_bytes < 4096


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.SGD(-1), r"SGD: lr must be in \[0, inf\), got -1"),
        (lambda: optim.SGD(np.ones(())), "Give a rate that changes to step"),
        (lambda: optim.SGD(nesterov=True), "needs a momentum"),
        (lambda: optim.AdamW({"w": np.ones(2)}), "lr must be a number"),
        (lambda: optim.AdamW(betas=0.9), "betas must be two numbers"),
        (lambda: optim.AdamW(betas=(0.9, 1)), r"each beta must be in \[0, 1\)"),
        (lambda: optim.AdamW(decays=["w"]), "decays must be a function"),
        (lambda: optim.AdamW().init({"w": 1.0}), "params has 1.0 at 'w'. Make it an array"),
        (lambda: optim.AdamW().init({}), "params holds no floating array"),
        (lambda: optim.SGD().init({"a.b": np.ones(1), "a": {"b": np.ones(1)}}), "two arrays"),
        (lambda: optim.clip_by_global_norm([np.ones(2)], np.ones(2)), "must be one number"),
        (lambda: optim.clip_by_global_norm([np.ones(2)], None), "must be one number"),
        (lambda: optim.clip_by_global_norm([np.ones(2)], -1), "must not be negative"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(oprt.OprtError, match=message):
        make()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grads": {"wieght": np.ones(2)}}, "no parameter 'wieght'. Did you mean"),
        (
            {"grads": {"weight": np.ones(1)}},
            r"'weight' is \(2,\), but its gradient is float64\[1\]",
        ),
        ({"lr": np.inf}, "lr must be finite"),
        ({"state": optim.AdamW().init({"weight": np.ones(2)}) | {"step": 0}}, "must be an array"),
        (
            {"state": optim.AdamW().init({"weight": np.ones(2)}) | {"exp_avg": {"weight": [0, 0]}}},
            "its exp_avg is int",
        ),
        ({"state": optim.SGD().init(np.ones(2))}, "Make it with this optimizer's init"),
        ({"state": optim.AdamW().init({"other": np.ones(2)})}, "its exp_avg is missing"),
        ({"grads": {"weight": np.ones(2, int)}}, "needs a floating array at 'weight'"),
        ({"lr": -0.1}, "lr must not be negative"),
        ({"lr": np.ones(2)}, "lr must be one number"),
    ],
)
def test_a_bad_step_writes_nothing(change, message):
    params, optimizer = {"weight": np.ones(2)}, optim.AdamW()
    arguments = {"grads": {"weight": np.ones(2)}, "state": optimizer.init(params)} | change
    with pytest.raises(oprt.OprtError, match=message):
        optimizer.step(params, **arguments)
    assert (params["weight"].tolist(), int(arguments["state"]["step"])) == ([1, 1], 0)
