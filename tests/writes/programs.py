"""Random programs of views and writes, as source that both NumPy and oprt can run.

Each is affine in x, with small whole coefficients, so results and gradients are exact.
"""

import math

import numpy as np


class Program:
    def __init__(self, seed, statements=8):
        self._rng = rng = np.random.default_rng(seed)
        shape = tuple(rng.integers(1, 6, rng.integers(1, 4)))
        self.x = rng.integers(-9, 10, shape).astype(np.float64)
        self.indices, self.lines, self._names = [], [], ["x"]
        self._scope = {"np": np, "x": self.x.copy(), "i": self.indices}
        while len(self.lines) < statements:
            self._add_statement()
        body = "".join(f"    {line}\n" for line in self.lines)
        self.source = f"def function(x, i):\n{body}    return {', '.join(self._names)},\n"
        exec(self.source, scope := {"np": np})
        self.function = scope["function"]

    def traced_indices(self):
        """NumPy's scalars would count as constants."""
        return tuple(map(np.asarray, self.indices))

    def _add_statement(self):
        name = self._pick(self._names)
        array, kind = self._scope[name], self._rng.random()
        if kind < 0.4:
            line = f"v{len(self._names)} = {self._derived(name, array)}"
        elif kind < 0.5:
            line = f"{name} {self._update(array.shape)}"
        elif kind < 0.6:
            mask = self._traced(self._rng.random(array.shape[: self._rng.integers(1, 3)]) < 0.5)
            change = self._pick(["= 7", "*= 2", f"= 3 - 2 * {name}[{mask}]"])
            line = f"{name}[{mask}] {change}"
        else:
            index = self._index(array.shape)
            shape = np.shape(eval(f"{name}[{index}]", self._scope))
            change = self._pick([f"= {self._operand(shape)}", self._update(shape)])
            line = f"{name}[{index}] {change}"
        exec(line, self._scope)
        self.lines.append(line)
        if (new := f"v{len(self._names)}") in self._scope and self._scope[new].ndim:
            self._names.append(new)

    def _pick(self, options):
        return options[self._rng.integers(len(options))]

    def _derived(self, name, array):
        size = math.gcd(array.size, int(self._rng.integers(1, 5)))
        subscript = f"{name}[{self._index(array.shape, self._rng.random() < 0.2)}]"
        # The order in which NumPy lays out an advanced index's result is its own affair.
        is_view = np.shares_memory(eval(subscript, self._scope), array)
        options = [subscript + ".copy()" * (not is_view)] * 3
        options += [f"{name}.transpose({self._rng.permutation(array.ndim).tolist()})"]
        options += [f"{name}.reshape({size}, {array.size // size})", f"{name}.reshape(-1)"]
        return self._pick([*options, f"{name}.copy()", f"{name}.T * 2"])

    def _update(self, shape):
        return self._pick(["*= 2", f"+= {self._operand(shape)}", f"-= {self._operand(shape)}"])

    def _operand(self, shape):
        """A number, or part of an array that may overlap the target."""
        shape = shape[self._rng.integers(len(shape) + 1) :] if self._rng.random() < 0.3 else shape
        name, size = self._pick(self._names), math.prod(shape)
        if self._scope[name].size < size or self._rng.random() < 0.2:
            return str(self._rng.integers(-9, 10))
        start = self._rng.integers(self._scope[name].size - size + 1)
        # With an advanced index, NumPy does not always notice an overlap.
        return f"{name}.reshape(-1)[{start}:{start + size}].reshape({shape}) * 1"

    def _traced(self, value):
        self.indices.append(value)
        return f"i[{len(self.indices) - 1}]"

    def _index(self, shape, may_be_advanced=True):
        length = int(self._rng.integers(1, 4))
        is_advanced = may_be_advanced and self._rng.random() < 0.5
        items = [self._item(size, length, is_advanced) for size in shape]
        start = self._rng.integers(len(items) + 1)
        if self._rng.random() < 0.4:
            items[start : self._rng.integers(start, len(items) + 1)] = ["..."]
        if self._rng.random() < 0.25:
            items.insert(self._rng.integers(len(items) + 1), "None")
        return ", ".join(items)

    def _item(self, size, length, is_advanced):
        rng, kind = self._rng, self._rng.random()
        if not size or kind < 0.15:
            return ":"
        if is_advanced and kind < 0.65:
            positions = rng.integers(-size, size, self._pick([(length,), (length,), (2, 1), (1,)]))
            form = rng.integers(4)
            if form == 0 and length <= size:
                mask = rng.permutation(size) < length
                return self._pick([f"np.array({mask.tolist()})", f"np.arange({length})[::-1]"])
            return self._traced(positions) if form < 2 else str(positions.tolist())
        form, position = rng.integers(6), rng.integers(-size, size)
        if form < 2:
            return self._traced(position) if form else str(position)
        if form == 2:
            start = self._traced(position % size)
            return f"{start}:{start} + {rng.integers(1, size - position % size + 1)}"
        ends = [self._pick(["", rng.integers(-size, size + 1)]) for _ in range(2)]
        return f"{ends[0]}:{ends[1]}:{self._pick([1, 1, 2, -1, -2])}"
