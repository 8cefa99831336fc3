"""A program as plain data, and as the Python source that oprt runs and a failure prints."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tests.differential.table import OPS


class Name(str):
    """An operand or an attribute that is a variable, not a literal."""

    __repr__ = str.__str__


class Step(NamedTuple):
    results: tuple
    op: str
    operands: tuple
    attributes: dict

    @property
    def reads(self):
        return [x for x in (*self.operands, *self.attributes.values()) if isinstance(x, Name)]

    def __str__(self):
        keywords = [f"{key}={value!r}" for key, value in self.attributes.items()]
        arguments = _listed([*map(repr, self.operands), *keywords])
        return f"{_listed(self.results)} = {OPS[self.op].call}({arguments})"


def _listed(names):
    return ", ".join(names)


def _tuple(names):
    return f"({_listed(names)}{',' * (len(names) == 1)})"


def _function(name, parameters, lines):
    return [f"def {name}({_listed(parameters)}):", *(f"    {line}" for line in lines), ""]


def cotangent_of(name):
    return Name(f"d{name}")


@dataclass(frozen=True)
class Program:
    inputs: dict  # An `Input` for each name, the outputs' cotangents included.
    steps: tuple
    outputs: tuple
    transforms: tuple = ("jit",)  # Of "jit", "vmap", "grad" and "vjp", the innermost first.
    floats: dict = field(default_factory=dict)  # Arguments that are Python floats.
    constants: frozenset = frozenset()  # Inputs that the function closes over.
    in_axes: dict = field(default_factory=dict)  # Inputs that vmap maps.
    defined: frozenset = frozenset()  # Results of neighbouring steps that `define_op` makes one op.

    @property
    def arguments(self):
        return [name for name in self.inputs if name not in self.constants]

    def floats_for(self, version):
        return {name: value * (1 + version) for name, value in self.floats.items()}

    @property
    def pulled_back(self):
        """The outputs that have a cotangent."""
        return [name for name in self.outputs if cotangent_of(name) in self.inputs]

    @property
    def differentiated(self):
        if not self.pulled_back:
            return []
        names = [name for name in self.arguments if "float" in self.inputs[name].dtype]
        return [name for name in names if name not in map(cotangent_of, self.outputs)]

    @property
    def returned(self):
        """A label for each array that the transformed function returns."""
        values = [] if "grad" in self.transforms else list(self.outputs)
        return values + [f"the gradient for {name}" for name in self.differentiated]

    def pruned(self):
        """Without what no output needs."""
        needed, steps = set(self.outputs), []
        for step in reversed(self.steps):
            if needed.intersection(step.results):
                needed.update(step.reads)
                steps.insert(0, step)
        if {"grad", "vjp"}.intersection(self.transforms):
            needed.update(map(cotangent_of, self.outputs))

        def kept(table):
            return {name: value for name, value in table.items() if name in needed}

        tables = {key: kept(getattr(self, key)) for key in ("inputs", "floats", "in_axes")}
        return replace(self, steps=tuple(steps), constants=self.constants & needed, **tables)

    @property
    def is_valid(self):
        """Whether the function and each transform have something to work on."""
        mapped = set(self.in_axes) - set(map(cotangent_of, self.outputs))
        needs = {"vmap": mapped, "grad": self.differentiated, "vjp": self.differentiated}
        return bool(self.arguments) and all(needs.get(each, True) for each in self.transforms)

    def source(self, device):
        """Defines `function`, which takes the arguments and then the floats."""
        lines = ["import math", "", "import oprt", "from oprt import ops"]
        lines += ["from tests.differential import writes"]
        lines += ["from tests.differential.inputs import Input", ""]
        lines += [self._declaration(name, device) for name in sorted(self.constants)]
        definition, body = self._body()
        parameters = [*self.arguments, *self.floats]
        lines += [*definition, *_function("f0", parameters, body)]
        for depth, transform in enumerate(self.transforms):
            lines += self._transformed(transform, f"f{depth}", f"f{depth + 1}", parameters)
        return "\n".join([*lines, f"function = f{len(self.transforms)}"])

    def script(self, device):
        """The source, and a call of it."""
        lines = [self._declaration(name, device) for name in self.arguments]
        numbers = map(repr, self.floats.values())
        call = f"results = function({_listed([*self.arguments, *numbers])})"
        return "\n".join([self.source(device), *lines, call])

    def _declaration(self, name, device):
        return f"{name} = {self.inputs[name]}.on({device!r})"

    def _body(self):
        inside = [step for step in self.steps if step.results[0] in self.defined]
        lines, ending = [str(step) for step in self.steps], f"return {_tuple(self.outputs)}"
        made = [name for step in inside for name in step.results]
        reads = dict.fromkeys(name for step in inside for name in step.reads if name not in made)
        arrays = [x for x in reads if x not in self.floats and x not in self.constants]
        if not arrays:
            return [], [*lines, ending]
        numbers = [name for name in reads if name in self.floats]
        later = {name for step in self.steps if step not in inside for name in step.reads}
        results = _listed(name for name in made if name in later or name in self.outputs)
        parameters = [*arrays, *["*"] * bool(numbers), *(f"{name}: float" for name in numbers)]
        definition = _function("part", parameters, [*map(str, inside), f"return {results}"])
        call = f"{results} = part({_listed([*arrays, *(f'{x}={x}' for x in numbers)])})"
        start = self.steps.index(inside[0])
        lines[start : start + len(inside)] = [call]
        return ['@oprt.define_op("Part")', *definition], [*lines, ending]

    def _transformed(self, transform, inner, outer, parameters):
        if transform == "jit":
            return [f"{outer} = oprt.jit({inner})"]
        if transform == "vmap":
            return [f"{outer} = oprt.vmap({inner}, {tuple(map(self.in_axes.get, parameters))})"]
        variables, call = self.differentiated, f"{inner}({_listed(parameters)})"
        cotangents = [cotangent_of(name) for name in self.pulled_back]
        if transform == "grad":
            pairs = zip(self.pulled_back, cotangents, strict=True)
            loss = " + ".join(f"({y} * {dy}).sum()" for y, dy in pairs)
            body = [f"{_tuple(self.outputs)} = {call}", f"return {loss}"]
            argnums = tuple(map(parameters.index, variables))
            return [*_function("loss", parameters, body), f"{outer} = oprt.grad(loss, {argnums})"]
        picked = [f"outputs[{self.outputs.index(name)}]" for name in self.pulled_back]
        body = [f"outputs = {call}", f"return {_tuple(picked)}"]
        lines = _function("floating", variables, body)
        lines += [f"results, pullback = oprt.vjp(floating, {_listed(variables)})"]
        values = [
            f"results[{self.pulled_back.index(y)}]" if y in self.pulled_back else f"{call}[{at}]"
            for at, y in enumerate(self.outputs)
        ]
        lines += [f"return {_listed(values)}, *pullback({_tuple(cotangents)})"]
        return _function(outer, parameters, lines)
