"""Ways to draw an op's arguments. Each takes a `Draft`, and gives operands and attributes."""

import math

import numpy as np

from tests.differential.arithmetic import FLOATS, INTEGERS
from tests.differential.array_formulas import EINSUMS
from tests.differential.formulas import SCORES

NUMBERS = [*FLOATS, *INTEGERS]
ANY = [*NUMBERS, "bool"]


def unary(dtypes=NUMBERS, **choices):
    return lambda d: ([d.value(dtypes)], d.attributes(choices))


def binary(dtypes=NUMBERS, partners=ANY, **choices):
    def draw(d):
        x = d.value(dtypes)
        y = d.number(x) if d[x].dtype != "bool" and d.chance(0.3) else d.partner(x, partners)
        return d.rng.sample([x, y], 2), d.attributes(choices)

    return draw


logical = binary(["bool"], ["bool"])


def point_and_dy(order=1, **choices):
    def draw(d):
        x = d.value(FLOATS)
        return [x, d.shaped(d[x].shape, d[x].dtype)][::order], d.attributes(choices)

    return draw


def power(d):
    x = d.value(NUMBERS)
    if not d[x].is_floating:
        return [x, d.pick([2, 3, 5])], {}
    return [x, d.pick([2, 3, -1, 0.5, 2.5]) if d.chance(0.7) else d.partner(x, FLOATS)], {}


def where(d):
    choices, _ = binary()(d)
    arrays = [x for x in choices if x in d]
    condition = d.partner(arrays[0], ["bool"])
    d.require(d.broadcast_together(*(d[x] for x in (condition, *arrays))))
    return [condition, *choices], {}


def along_an_axis(dtypes=NUMBERS, **choices):
    def draw(d):
        x = d.value(dtypes, lambda x: x.ndim and 0 not in x.shape)
        return [x], {"axis": d.axis(x)} | d.attributes(choices)

    return draw


def reduction(d):
    x = d.value(ANY, lambda x: x.ndim)
    some = tuple(d.rng.sample(range(d[x].ndim), d.rng.randint(1, d[x].ndim)))
    return [x], {"axis": d.pick([None, -1, -1, 0, d.axis(x), some]), "keepdims": d.chance(0.6)}


def extremum(d):
    (x,), attributes = reduction(d)
    d.require(d[x].is_floating or 0 not in d[x].shape)
    return [x], attributes


def norm(vectors):
    def draw(d):
        x = d.value(NUMBERS, lambda x: x.ndim)
        axis = d.pick([-1, -1, d.axis(x)])
        weights = [d.optional(d[x].shape[axis:], d.float_like(x)) for _ in range(vectors)]
        return [x, *weights], {"axis": axis} | d.attributes({"epsilon": [1e-5, 0.1]})

    return draw


def rope(d):
    x = d.value(FLOATS, lambda x: x.ndim > 1 and x.shape[-1] % 2 == 0)
    return [x], {"offset": d.pick([0, 3]), "base": 100.0, "interleaved": d.chance(0.5)}


def cross_entropy(d):
    x = d.value(FLOATS, lambda x: x.ndim and x.shape[-1])
    *rows, classes = d[x].shape
    if d.chance(0.3):
        return [x, d.new(d[x].shape, d[x].dtype, "positive", scale=1 / classes)], {}
    fill, scale = d.pick([("positive", classes / 4), ("positions", classes)])
    options = {"ignore_index": d.pick([0, 1]), "label_smoothing": d.pick([0.0, 0.25])}
    return [x, d.new(rows, d.pick(INTEGERS), fill, scale=scale)], options if d.chance(0.4) else {}


def reshape(d):
    x = d.value(ANY)
    sizes = d.rng.sample(d[x].shape, d[x].ndim)
    cut = d.rng.randint(0, len(sizes))
    return [x], {"shape": (math.prod(sizes[:cut]), *sizes[cut:])}


def transpose(d):
    x = d.value(ANY)
    return [x], {"axes": tuple(d.rng.sample(range(d[x].ndim), d[x].ndim))}


def expand(d):
    x = d.value(ANY)
    sizes = [d.pick([2, 7]) if size == 1 else size for size in d[x].shape]
    return [x], {"shape": (*d.pick([(), (1,), (3,)]), *sizes)}


def squeeze(d):
    x = d.value(ANY, lambda x: 1 in x.shape)
    return [x], {"axis": d[x].shape.index(1)}


def slices(d):
    x = d.value(ANY, lambda x: x.ndim)
    far = 2**31
    cuts = [(1, far, 1), (0, -1, 1), (0, far, 2), (1, far, 3), (-1, -far, -1), (-2, 0, -2)]
    start, end, step = d.pick(cuts)
    return [x], {"starts": [start], "ends": [end], "axes": [d.axis(x)], "steps": [step]}


def split(d):
    x = d.value(ANY, lambda x: x.ndim)
    axis = d.axis(x)
    cuts = sorted(d.rng.randint(0, d[x].shape[axis]) for _ in range(d.pick([1, 2])))
    return [x], {"sections": cuts, "axis": axis}


def joined(d):
    x = d.value(ANY, lambda x: x.ndim)
    others = [d.shaped(d[x].shape, d.dtype_beside(x, ANY)) for _ in range(d.pick([1, 2]))]
    return [x, *others], {"axis": d.axis(x)}


def gather(d):
    (x,), attributes = along_an_axis(ANY)(d)
    size, shape = d[x].shape[attributes["axis"]], d.pick([(), (0,), (3,), (17,), (2, 5)])
    return [x, _positions(d, shape, size)], attributes


def _positions(d, shape, size):
    """Some are out of range."""
    return d.new(shape, d.pick(INTEGERS), "positions", scale=size * d.pick([0.8, 0.8, 1.1]))


def take_along_axis(d):
    (x,), attributes = along_an_axis(ANY)(d)
    shape, axis = [1 if d.chance(0.2) else size for size in d[x].shape], attributes["axis"]
    shape[axis] = d.pick([0, 1, 3, 8, 17, d[x].shape[axis]])
    return [x, _positions(d, shape, d[x].shape[axis])], attributes


def _values_for(d, x, shape):
    """Of x's dtype, and of a shape that broadcasts to this one."""
    with_ones = [1 if d.chance(0.4) else size for size in shape]
    return d.shaped(d.pick([shape, shape, shape[1:], with_ones]), d[x].dtype)


def scatter(d):
    (x, indices), attributes = take_along_axis(d)
    d.require(d[x].dtype in NUMBERS)
    shape, axis = list(d[x].shape), attributes["axis"]
    shape[axis] = d[indices].shape[axis]
    if d.chance(0.5):  # Whole slices.
        indices = _positions(d, [shape[axis]], d[x].shape[axis])
    return [x, indices, _values_for(d, x, shape)], attributes


def assignment(d):
    x = d.value(NUMBERS, lambda x: x.ndim and 0 not in x.shape)
    bounds = [(None,), (None,), (1, None), (1, -1), (8,), (None, None, 2), (-2, None, -3)]
    cuts = [slice(*each) for each in bounds]
    index = (*(d.pick([*cuts, 0, -1]) for _ in range(d.rng.randint(1, d[x].ndim))), ...)
    shape = np.broadcast_to(0, d[x].shape)[index].shape
    return [x, _values_for(d, x, shape)], {"index": index}


def pad(d):
    x = d.value(ANY, lambda x: x.ndim and 0 not in x.shape)
    widths = tuple(d.pick([(0, 0), (0, 0), (1, 1), (0, 3), (8, 0), (2, 5)]) for _ in d[x].shape)
    mode = d.pick(["constant", "constant", "edge", "reflect", "symmetric", "wrap"])
    return [x], {"pad_width": widths, "mode": mode}


def repeat(d):
    (x,), attributes = along_an_axis(ANY)(d)
    size = d[x].shape[attributes["axis"]]
    counts = d.rng.choices(range(3), k=size) if size < 20 and d.chance(0.4) else d.pick([0, 2, 3])
    return [x], attributes | {"repeats": counts}


def triangle(d):
    return [d.value(ANY, lambda x: x.ndim > 1)], {"k": d.pick([0, 0, 1, -2, 40])}


def topk(d):
    (x,), attributes = along_an_axis(largest=[True, False])(d)
    return [x], attributes | {"k": min(d.pick([1, 2, 5, 40]), d[x].shape[attributes["axis"]])}


def short_axis(d):
    (x,), attributes = along_an_axis(ANY)(d)
    d.require(d[x].shape[attributes["axis"]] <= 17)
    return [x], attributes


def spread(d):
    (x,), attributes = reduction(d)
    return [x], attributes | {"ddof": d.pick([0, 1])}


def einsum(d):
    x = d.value(FLOATS, lambda x: 0 < x.ndim < 4 and 0 not in x.shape)
    subscripts = d.pick(each for each in EINSUMS if each.index(",") == d[x].ndim)
    first, second = subscripts.partition("->")[0].split(",")
    sizes = dict(zip(first, d[x].shape, strict=True))
    shape = [sizes.get(letter) or d.size() or 1 for letter in second]
    return [subscripts, x, d.weight(shape, x, d[x].dtype)], {}


def matmul(d):
    a = d.value(NUMBERS, lambda x: x.ndim)
    k, n = d[a].shape[-1], d.size()
    b = d.weight(d.pick([(k, n), (k, n), (k,), (*d[a].shape[:-2], k, n)]), a)
    keeps_sums = d[a].dtype == d[b].dtype in FLOATS[:2] and d.chance(0.2)
    return [a, b], {"dtype": "float32"} if keeps_sums else {}


def linear(d):
    x = d.value(FLOATS, lambda x: x.ndim)
    w = d.weight((d.size(), d[x].shape[-1]), x)
    return [x, w, d.optional(d[w].shape[:1], d.float_like(x))], {}


def linear_cross_entropy(d):
    x = d.value(FLOATS, lambda x: x.ndim and all(x.shape))
    w = d.weight((classes := d.size() or 1, d[x].shape[-1]), x)
    labels = d.new(d[x].shape[:-1], d.pick(INTEGERS), "positive", scale=classes / 4)
    return [x, w, labels], {}


def fc(d):
    x = d.value(FLOATS, lambda x: x.ndim > 1)
    axis, n = d.rng.randrange(1, d[x].ndim), d.size()
    w = d.weight((n, math.prod(d[x].shape[axis:])), x, d[x].dtype)
    return [x, w, d.shaped((n,), d[x].dtype)], {"axis": axis}


def fc_gradient(d):
    (x, w, b), attributes = fc(d)
    return [x, w, d.shaped(d[x].shape[: attributes["axis"]] + d[b].shape, d[x].dtype)], attributes


def gemm(d):
    x = d.value(FLOATS, lambda x: x.ndim > 1)
    k, n, trans_y = d[x].shape[-1], d.size(), d.chance(0.5)
    y = d.weight((n, k) if trans_y else (k, n), x, d[x].dtype)
    activation = d.pick(["none", "relu", "gelu", "PSmish"])
    return [x, y, d.optional((n,), d[x].dtype)], {"trans_y": trans_y, "activation": activation}


def gemm_gradient(d):
    (x, y, _), attributes = gemm(d)
    shape = (*d[x].shape[:-1], d[y].shape[not attributes["trans_y"]])
    return [x, y, d.shaped(shape, d[x].dtype), d.shaped(shape, d[x].dtype)], attributes


def attention(d):
    q = d.value(FLOATS, lambda x: x.ndim > 2 and x.shape[-1] and x.shape[-3])
    *batch, heads, length, width = d[q].shape
    groups, keys = d.pick([heads, heads, 1]), d.pick([1, 5, 17, 64, 100, 128, 129, length])
    k = d.shaped((*batch, groups, keys, width), d[q].dtype)
    v = d.shaped((*batch, groups, keys, d.pick([width, width, width, 8, 128])), d[q].dtype)
    shape = d.pick([(length, keys), (heads, 1, keys), (*batch, heads, length, keys)])
    mask = d.pick([None, None, "bool", "bool", d[q].dtype])
    attributes = {"causal": d.chance(0.4)} | (
        d.attributes({"scale": [0.125]}) if d.chance(0.3) else {}
    )
    if d.chance(0.4):
        options = {
            "score": d.pick(SCORES),
            "window": d.pick([1, 3, 40]),
            "lengths": d.pick([0, 1, keys // 2, keys]),
            "starts": [1, keys // 2] if keys == length else None,
        }
        attributes |= {name: each for name, each in options.items() if d.chance(0.5)}
    return [q, k, v, mask and d.new(shape, mask)], attributes
