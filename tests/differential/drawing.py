"""Drawing a program from a seed."""

import contextlib
import functools
import math
import random
from dataclasses import replace

import numpy as np

from tests.differential import table
from tests.differential.arithmetic import FLOATS, INTEGERS, Array
from tests.differential.inputs import VIEWS, Input
from tests.differential.noise import Noise
from tests.differential.program import Name, Program, Step, cotangent_of
from tests.differential.reference import apply, tensor_of

LARGEST, BUDGET = 150_000, 400_000  # Elements of one value, and of all a program's values.
SIZES = [0, 1, 1, 2, 3, 3, 5, 7, 8, 8, 13, 16, 17, 31, 32, 33, 63, 65, 127, 129, 257]
LONG_ROWS = [1023, 1025, 4096, 4099, 32_771, 70_001]
ALIGNED_SIZES = [8, 16, 24, 64, 64, 72, 136]
FILLS = {
    "normal": 12,
    "positive": 2,
    "integers": 4,
    "counts": 1,
    "huge": 1,
    "nan": 1,
    "infinite": 1,
}
TRANSFORMS = {
    ("jit",): 10,
    (): 1,
    ("vjp", "jit"): 5,
    ("grad", "jit"): 3,
    ("jit", "grad"): 1,
    ("vjp",): 1,
    ("vmap", "jit"): 2,
    ("jit", "vmap"): 1,
    ("vjp", "vmap", "jit"): 1,
    ("grad", "vmap", "jit"): 1,
    ("vmap", "vjp", "jit"): 1,
    ("vmap", "jit", "grad", "jit"): 1,
}


class UnfitError(Exception):
    """The op cannot be applied to the values at hand."""


class Draft:
    """A program under way. The reference works out each value as it is drawn."""

    def __init__(self, rng):
        self.rng = rng
        self.transforms = self.weighted(TRANSFORMS)
        self.sizes, self.dtype, self.view_rate = SIZES, self.pick(FLOATS), 0.4
        # Most programs have one kind of contents, so that integers stay exact and NaN stays rare.
        self.fills = self.pick([{"normal": 1}, {"normal": 1}, {"integers": 1}, FILLS, FILLS])
        self.inputs, self.floats, self.steps, self.outputs = {}, {}, [], []
        self._arrays = {}

    def __getitem__(self, name):
        return self._arrays[name]

    def __contains__(self, name):
        return name in self._arrays

    @property
    def is_differentiated(self):
        return bool({"grad", "vjp"}.intersection(self.transforms))

    def pick(self, choices):
        return self.rng.choice(list(choices))

    def weighted(self, weights):
        return self.rng.choices(list(weights), weights.values())[0]

    def chance(self, rate):
        return self.rng.random() < rate

    def require(self, condition):
        if not condition:
            raise UnfitError

    def size(self):
        return self.pick(self.sizes)

    def axis(self, x):
        return self.rng.randrange(-self[x].ndim, self[x].ndim)

    def described(self, shape, dtype, fill=None, scale=1):
        usual = "mask" if dtype == "bool" else "integers" if dtype in INTEGERS else None
        fill = fill or usual or self.weighted(self.fills)
        view = self.pick(VIEWS) if self.chance(self.view_rate) else "dense"
        return Input(tuple(shape), dtype, fill, view, self.rng.randrange(10**6), scale)

    def new(self, shape, dtype, fill=None, scale=1):
        self.require(math.prod(shape) <= LARGEST)
        name = Name(f"x{len(self.inputs)}")
        self.inputs[name] = self.described(shape, dtype, fill, scale)
        self._arrays[name] = Array(tensor_of(self.inputs[name].contents()), dtype, Noise(0))
        return name

    def _earlier(self, suits):
        """Mostly the newest result that suits, so that steps form chains."""
        names = [name for name, x in self._arrays.items() if suits(x)]
        names.sort(key=lambda name: name not in self.inputs)
        if names and self.chance(0.7):
            return names[0] if names[-1] in self.inputs else names[-1]
        return self.pick(names) if names else None

    def value(self, dtypes, suits=lambda x: True):
        name = self._earlier(lambda x: x.dtype in dtypes and suits(x))
        self.require(name)
        return name

    def shaped(self, shape, dtype):
        name = self._earlier(lambda x: (x.shape, x.dtype) == (tuple(shape), dtype))
        return name if name and self.chance(0.5) else self.new(shape, dtype)

    def optional(self, shape, dtype):
        return self.shaped(shape, dtype) if self.chance(0.7) else None

    def dtype_beside(self, x, dtypes):
        return self[x].dtype if self[x].dtype in dtypes and self.chance(0.85) else self.pick(dtypes)

    def float_like(self, x):
        return self.dtype_beside(x, FLOATS)

    @staticmethod
    def broadcast_together(*arrays):
        try:
            return math.prod(np.broadcast_shapes(*(x.shape for x in arrays))) <= LARGEST
        except ValueError:
            return False

    def partner(self, x, dtypes):
        """An array that broadcasts with x."""
        array, shape = self[x], self[x].shape
        name = self._earlier(
            lambda y: y is not array and y.dtype in dtypes and self.broadcast_together(array, y)
        )
        if name and self.chance(0.6):
            return name
        with_ones = [1 if self.chance(0.4) else size for size in shape]
        return self.new(
            self.pick([shape, shape, shape[-1:], with_ones]), self.dtype_beside(x, dtypes)
        )

    def weight(self, shape, x, dtype=None):
        """Scaled so that a product with x keeps its size."""
        dtype = dtype or self.dtype_beside(x, FLOATS)
        is_scaled = dtype in FLOATS and "normal" in self.fills
        scale = 2.0 ** -(self[x].shape[-1].bit_length() // 2) if is_scaled else 1
        return self.new(shape, dtype, scale=scale)

    def _passed(self, value):
        """A float, as a literal or as an argument."""
        if not isinstance(value, float) or self.chance(0.7):
            return value
        name = Name(f"s{len(self.floats)}")
        self.floats[name] = value
        return name

    def number(self, x):
        floats = [0.5, 0.1, -1.5, 3.0, 1.0, 0.0, 30000.0] * self[x].is_floating
        return self._passed(self.pick([1, 2, 3, -7, *floats]))

    def attributes(self, choices):
        return {key: self._passed(self.pick(values)) for key, values in choices.items()}

    def add(self, op, *operands, **attributes):
        results = apply(op, operands, attributes, self._arrays | self.floats)
        self.require(all(x.data.numel() <= LARGEST and x.ndim <= 5 for x in results))
        self.require(sum(x.data.numel() for x in (*self._arrays.values(), *results)) <= BUDGET)
        # A value that is mostly NaN would leave little to check after it.
        self.require(
            results[0].data.isnan().sum() <= results[0].data.numel() / 4 or self.chance(0.2)
        )
        names = tuple(
            Name(f"v{len(self.steps)}{'abc'[at] * (len(results) > 1)}")
            for at in range(len(results))
        )
        self._arrays.update(zip(names, results, strict=True))
        self.steps.append(Step(names, op, operands, attributes))
        return names[0]

    def add_any(self, ops):
        """One of the ops, with drawn arguments. It gives the result, or None if none would fit."""
        for _ in range(4):
            with contextlib.suppress(UnfitError):
                op = self.pick(ops)
                operands, attributes = table.OPS[op].draw(self)
                return self.add(op, *operands, **attributes)
        return None


def _grow(d, count):
    groups = [table.ARITHMETIC] * 4 + [table.STEP_FUNCTIONS, table.MATMULS]
    groups += [table.FUNCTIONS, table.ACTIVATIONS, table.REDUCTIONS, table.SHAPES] * 2
    groups += [table.MOVES, table.SORTS_AND_SCANS, table.BITS | table.CREATION]
    groups += [] if d.is_differentiated else [table.GRADIENTS]
    for _ in range(count):
        d.add_any(d.pick(groups))


def _start(d, dtype, fill=None):
    shape = [d.size() for _ in range(d.pick([0, 1, 2, 2, 2, 2, 3, 3, 4]))]
    if d.chance(0.08):
        shape = [d.pick([1, 2, 3]), d.pick(LONG_ROWS)][:: d.pick([1, 1, -1])]
    else:
        d.require(math.prod(shape) < 5_000)
    return d.new(shape, dtype, fill)


def general(d):
    _start(d, d.pick([d.dtype] * 6 + [*INTEGERS, "bool"]))
    _grow(d, d.pick([1, 2, 3, 3, 5, 5, 8, 8, 12, 20, 35]))


def index_arithmetic(d):
    """Chains of moves, which fuse with each other and with what is between them."""
    _start(d, d.pick([d.dtype] * 6 + INTEGERS))
    groups = [table.MOVES] * 5 + [table.SHAPES, table.ARITHMETIC] * 2
    for _ in range(d.pick([2, 3, 4, 6, 9])):
        d.add_any(d.pick([*groups, table.REDUCTIONS, table.SORTS_AND_SCANS]))


def consistency(d):
    """A value with several readers, which must all see the same one."""
    d.transforms = d.pick([("jit",), ("jit",), d.transforms])
    d.fills = d.pick([{"normal": 1}, {"normal": 1}, FILLS])
    _start(d, d.pick([*FLOATS[:2] * 2, d.dtype]))
    for _ in range(d.pick([1, 1, 2, 3])):
        d.add_any(d.pick([table.ARITHMETIC, table.ACTIVATIONS, table.FUNCTIONS, table.MATMULS]))
    h = d.value(FLOATS, lambda x: x.ndim and x.data.numel() > 16)
    if d.chance(0.6):
        h = d.add("Mul", h, d.pick([0.7, 30000.0]))
    elif d.chance(0.4):
        h = d.add("Where", d.new(d[h].shape, "bool"), h, -1e9)
    for op in d.rng.sample(list(table.INVARIANTS), 3):
        d.outputs.append(d.add(op, h, axis=d.pick([0, -1])))
    if d.chance(0.5):
        d.outputs += [h, d.add("Greater", h, d.pick([0.5, 1.0, -1.0]))]


def quotients(d):
    """Exact quotients and roots, on their way to a step function."""
    x = _start(d, d.dtype, "multiples")
    if d.chance(0.7):
        y = d.add("Div", x, d.new(d[x].shape, d.dtype, "divisors") if d.chance(0.7) else 41.0)
    else:
        y = d.add("Sqrt", d.add("Mul", x, x))
    d.outputs.append(d.add(d.pick(["Floor", "Ceil"]), y))
    d.add_any(table.STEP_FUNCTIONS)


def _for_tensor_cores(d):
    d.dtype, d.view_rate = d.pick(FLOATS[:2]), 0.15
    d.fills = d.pick([{"normal": 1}, {"normal": 1}, {"integers": 1}, {"normal": 3, "nan": 1}])
    d.sizes = ALIGNED_SIZES if d.chance(0.8) else [1, 2, 7, 100, *ALIGNED_SIZES]
    d.transforms = d.pick([("jit",), ("vjp", "jit"), ("grad", "jit"), d.transforms])


def _linear(d, x, width):
    bias = d.new((width,), d.dtype) if d.chance(0.7) else None
    return d.add("Linear", x, d.weight((width, d[x].shape[-1]), x, d.dtype), bias)


def _first_layer(d):
    """A 16-bit matmul, mostly of sizes that the generated one takes: its input and its result."""
    _for_tensor_cores(d)
    rows = d.pick([(1,), (7,), (16,), (64,), (65,), (136,), (2, 33)])
    x = d.new((*rows, d.size()), d.dtype)
    return x, _linear(d, x, d.size())


def _last_layer(d, x):
    if d.chance(0.4):
        _linear(d, x, d.size())


def library_epilogue(d):
    _, y = _first_layer(d)
    d.transforms = d.pick([("jit",), ("jit",), d.transforms])
    _last_layer(d, d.add("Relu", y) if d.chance(0.5) else d.add("Gelu", y, approximate="tanh"))


def trained_mlp(d):
    _, y = _first_layer(d)
    d.transforms = d.pick(["grad", "vjp"]), "jit"
    _linear(d, d.add("Gelu", y, approximate="tanh"), d.size())


def gated_layer(d):
    x, y = _first_layer(d)
    gate = d.add(d.pick(["Mish", "FastGelu", "Sigmoid", "Relu"]), y)
    _last_layer(d, d.add("Mul", gate, _linear(d, x, d[y].shape[-1])))


def any_epilogue(d):
    _first_layer(d)
    for _ in range(d.pick([1, 2, 3])):
        d.add_any(d.pick([table.ACTIVATIONS, table.ARITHMETIC, table.FUNCTIONS]))
    _last_layer(d, d.value(FLOATS, lambda y: y.ndim))


def attention(d):
    """16-bit attention, of sizes that cuDNN takes."""
    _for_tensor_cores(d)
    length, width = d.pick([1, 3, 17, 64, 65, 130]), d.pick([8, 16, 40, 64, 64, 128, 160])
    d.new((d.pick([1, 2]), d.pick([1, 2, 3]), length, width), d.dtype)
    d.require(d.add_any(["Attention"]))
    _grow(d, d.pick([0, 0, 1]))


def conv_net(d):
    """Convolutions with what surrounds them, mostly in 16 bits and of whole packs of channels."""
    if d.chance(0.7):
        _for_tensor_cores(d)
    d.sizes = [3, 8, 8, 16, 24, 64]
    sides = [d.pick([1, 4, 7, 8, 13]) for _ in range(d.pick([1, 2, 2, 2, 3]))]
    d.new((d.pick([1, 2, 3]), d.size(), *sides), d.dtype)
    groups = [["Convolution"], table.ACTIVATIONS, table.ARITHMETIC, *[table.IMAGES] * 3]
    for at in range(d.pick([2, 3, 4, 6])):
        d.add_any(d.pick([*groups, table.REDUCTIONS, table.MOVES] if at else groups[:1]))
    for name, each in d.inputs.items():
        if each.view == "dense" and d.chance(0.5):
            d.inputs[name] = each._replace(view="channels-last")


FOR_TENSOR_CORES = [*[library_epilogue, attention, trained_mlp, conv_net] * 2]
FOR_TENSOR_CORES += [gated_layer, any_epilogue]
FAMILIES = [*[general] * 5, *[index_arithmetic] * 3, *[consistency] * 2, quotients]
FAMILIES += FOR_TENSOR_CORES


def _with_transforms(d, program):
    inputs, rng = dict(program.inputs), d.rng
    constants = frozenset(name for name in list(inputs)[1:] if d.chance(0.15))
    cotangents = {
        cotangent_of(name): d.described(
            d[name].shape, d[name].dtype, d.pick(["normal", "integers"])
        )
        for name in program.outputs
        if d.is_differentiated and d[name].is_floating
    }
    in_axes = {}
    if "vmap" in d.transforms:
        names = [name for name in inputs if name not in constants and d.chance(0.6)]
        in_axes = {name: rng.randint(0, len(inputs[name].shape)) for name in names}
        in_axes |= dict.fromkeys(cotangents, 0)
    inputs, size = inputs | cotangents, d.pick([1, 2, 3])
    for name, axis in in_axes.items():
        shape = inputs[name].shape
        inputs[name] = inputs[name]._replace(shape=(*shape[:axis], size, *shape[axis:]))
    start = rng.randrange(len(program.steps))
    inside = program.steps[start : start + rng.randint(1, 4)] if d.chance(0.2) else ()
    defined = frozenset(step.results[0] for step in inside)
    return replace(program, inputs=inputs, constants=constants, in_axes=in_axes, defined=defined)


def _around(op, d):
    """The op, on a small input."""
    d.sizes = SIZES[1:13]
    _start(d, d.pick([d.dtype] * 6 + [*INTEGERS, "bool"]))
    d.require(not (d.is_differentiated and op in table.GRADIENTS) and d.add_any([op]))


def draw(seed, op=None):
    """A program of the seed's family, or of one op."""
    rng = random.Random(f"{seed} {op}")
    family = functools.partial(_around, op) if op else FAMILIES[seed % len(FAMILIES)]
    while True:
        with contextlib.suppress(UnfitError):
            d = Draft(rng)
            family(d)
            d.require(d.steps)
            results = [name for step in d.steps for name in step.results]
            read = {name for step in d.steps for name in step.reads}
            ends = [name for name in results if name not in read][-6:]
            others = rng.choices([*results, *list(d.inputs)[:1]], k=d.pick([0, 0, 1, 2]))
            outputs = tuple(dict.fromkeys([*ends, *d.outputs, *others]))
            program = Program(d.inputs, tuple(d.steps), outputs, d.transforms, d.floats).pruned()
            program = _with_transforms(d, program)
            d.require(program.is_valid)
            return program
