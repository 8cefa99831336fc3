"""An op's parameters, read from a function's signature, and the binding of a call to them."""

from __future__ import annotations

import functools
import inspect
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, get_args, get_origin

import numpy as np

from oprt.errors import ArgumentTypeError, ArgumentValueError, hint
from oprt.graph.formula import BoundFormula, Formula
from oprt.graph.ir import Binding, Scalar, Value, frozen
from oprt.pickling import portable

RESERVED = ("backend", "device", "out")
REQUIRED = inspect.Parameter.empty


@portable
class Input(NamedTuple):
    name: str
    default: Any = REQUIRED


@portable
@dataclass(frozen=True)
class Attribute:
    """A keyword-only parameter. A float one is passed at launch; any other shapes the graph.

    A `Real` one is a float that a backend wants as a constant. It is passed only if it is traced.
    """

    name: str
    default: Any = REQUIRED
    kind: type | None = None
    choices: tuple[Any, ...] = ()

    @classmethod
    def of(cls, parameter: inspect.Parameter) -> Attribute:
        name, default, annotation = parameter.name, parameter.default, parameter.annotation
        if get_origin(annotation) is Literal:
            return cls(name, default, choices=get_args(annotation))
        for kind in get_args(annotation) or [annotation]:
            if kind is numbers.Real or (isinstance(kind, type) and issubclass(kind, Formula)):
                return cls(name, default, kind)
        if annotation is REQUIRED:
            annotation = type(default)
        # As text, so that postponed annotations need not be evaluated.
        text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
        words = set(re.findall(r"\w+", text)) - {"typing", "Optional", "None"}
        if words and words <= {"float", "float64", "Value", "oprt", "graph", "ir"}:
            return cls(name, default, float)
        kinds = (kind for kind in (bool, int, str) if words == {kind.__name__})
        return cls(name, default, next(kinds, None))

    @property
    def is_float(self) -> bool:
        return self.kind is float or self.kind is numbers.Real

    @property
    def is_formula(self) -> bool:
        return self.kind is not None and issubclass(self.kind, Formula)

    def checked(self, value: Any) -> Any:
        """`value` in its plain form. A float attribute may also be an array."""
        if value is None and self.default is None:
            return None
        if isinstance(value, np.generic):
            value = value.item()
        if self.choices and not (isinstance(value, str | int) and value in self.choices):
            options = " or ".join(map(repr, self.choices))
            raise ArgumentValueError(f"{self.name} must be {options}, got {value!r}.")
        if self.kind is float and hasattr(value, "shape"):
            is_whole = isinstance(value, Scalar) and value.weak and not value.dtype.is_floating
            return value * 1.0 if is_whole else value
        if self.is_float and isinstance(value, numbers.Real):
            return float(value)
        if (self.is_float and isinstance(value, Value)) or (self.is_formula and callable(value)):
            return value
        if self.kind and not isinstance(value, self.kind):
            other = "a function" if self.is_formula else f"of type {self.kind.__name__}"
            needed = "a number" if self.is_float else other
            raise ArgumentTypeError(f"{self.name} must be {needed}, got {value!r}.")
        value = value.tolist() if isinstance(value, np.ndarray) else value
        try:
            hash(frozen(value))
        except TypeError:
            raise ArgumentTypeError(f"{self.name} must be hashable, got {value!r}.") from None
        return value


@portable
@dataclass(frozen=True)
class Schema:
    """Positional parameters are tensors, and keyword-only ones are attributes.

    The last input of a `variadic` op repeats, and may be left out if its annotation allows None.
    Where NumPy takes attributes by position, as in `reshape(x, shape)`, the op does too: that is
    `by_position`.
    """

    inputs: tuple[Input, ...]
    attributes: Mapping[str, Attribute]
    variadic: bool = False
    by_position: bool = False

    @classmethod
    def of(cls, function: Callable[..., Any], *, by_position: bool = False) -> Schema:
        inputs, attributes, variadic = [], {}, False
        for name, parameter in inspect.signature(function).parameters.items():
            if name in RESERVED:
                raise ArgumentValueError(f"run_op uses the name {name!r}. Choose another.")
            if parameter.kind is parameter.VAR_KEYWORD:
                raise ArgumentTypeError(f"name each attribute instead of taking **{name}.")
            if parameter.kind is parameter.KEYWORD_ONLY:
                attributes[name] = Attribute.of(parameter)
            else:
                variadic = parameter.kind is parameter.VAR_POSITIONAL
                may_be_empty = variadic and "None" in str(parameter.annotation)
                inputs.append(Input(name, None if may_be_empty else parameter.default))
        return cls(tuple(inputs), attributes, variadic, by_position)

    def __str__(self) -> str:
        def shown(parameter: Input | Attribute) -> str:
            default = "" if parameter.default is REQUIRED else f"={parameter.default!r}"
            return parameter.name + default

        parts = list(map(shown, self.inputs))
        if self.variadic:
            parts.append("...")
        elif self.attributes and not self.by_position:
            parts.append("*")
        return f"({', '.join([*parts, *map(shown, self.attributes.values())])})"

    def attributes_by_name(
        self, positional: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Move the attributes that were given by position in with the keywords."""
        if self.by_position and self.variadic:  # As in concat([a, b], axis).
            listed, *rest = positional or [None]
            if isinstance(listed, list | tuple) and all(isinstance(each, int) for each in rest):
                return tuple(listed), _joined(
                    dict(zip(self.attributes, rest, strict=False)), keywords
                )
            return positional, keywords
        count = len(self.inputs)
        if not (self.by_position and count < len(positional) <= count + len(self.attributes)):
            return positional, keywords
        named = dict(zip(self.attributes, positional[count:], strict=False))
        return positional[:count], _joined(named, keywords)

    def require_known(self, name: str) -> None:
        known = [*self.input_names, *self.attributes]
        if name not in known:
            way_out = hint(name, known, otherwise=f"Its parameters are {self}.")
            raise ArgumentTypeError(f"has no attribute {name!r}. {way_out}")

    @functools.cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.inputs)

    @functools.cached_property
    def formula(self) -> Any:
        """The attribute that takes a function, if there is one."""
        return next((each for each in self.attributes.values() if each.is_formula), None)

    def bind(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Binding:
        """Match a call's arguments to the parameters, with defaults filled in."""
        is_simple = not (keywords or self.attributes) and len(positional) == len(self.inputs)
        if is_simple and type(None) not in map(type, positional):
            return Binding(positional, self.input_names, {})
        positional, keywords = self.attributes_by_name(positional, keywords)
        names = self.input_names
        if len(positional) > len(names) and not self.variadic:
            raise ArgumentTypeError(
                f"takes {len(names)} input{'s' * (len(names) != 1)}, got {len(positional)}. "
                f"Its parameters are {self}."
            )
        for name in keywords:
            self.require_known(name)
        given = _joined(dict(zip(names, positional, strict=False)), keywords)

        operands: list[tuple[str, Any]] = []
        for name, default in self.inputs:
            value = given.get(name, default)
            if value is REQUIRED or (value is None and default is not None):
                raise ArgumentTypeError(f"input {name} is missing. Its parameters are {self}.")
            if value is not None:
                operands.append((name, value))
        if self.variadic:
            operands += [(names[-1], value) for value in positional[len(names) :]]
        static = {}
        for name, attribute in self.attributes.items():
            if (value := given.get(name, attribute.default)) is REQUIRED:
                raise ArgumentTypeError(f"attribute {name} is missing. Its parameters are {self}.")
            value = attribute.checked(value)
            is_traced = attribute.kind is numbers.Real and isinstance(value, Value)
            if is_traced or (attribute.kind is float and value is not None):
                operands.append((name, value))
            else:
                static[name] = value
        return Binding(tuple(v for _, v in operands), tuple(n for n, _ in operands), static)

    def settings(self, values: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        """Every attribute's value, from those that a layer was given by position or by name."""
        attributes = replace(self, inputs=(), variadic=False, by_position=True)
        binding = attributes.bind(values, keywords)
        return {name: attributes.arguments(binding)[1][name] for name in self.attributes}

    def arguments(self, binding: Binding) -> tuple[list[Any], dict[str, Any]]:
        """The inverse of `bind`: positional and keyword arguments for the op's function."""
        operands, names, attributes = binding
        if names == self.input_names and not self.formula:
            return list(operands), dict(attributes)  # Each input is there, and no float.
        named = list(zip(names, operands, strict=True))
        positional = []
        for each in self.inputs:
            positional += [value for name, value in named if name == each.name] or [None]
        if self.variadic and self.input_names[-1] not in names:
            positional.pop()
        return positional, self.keywords([x for x in named if x[0] in self.attributes], attributes)

    def keywords(self, named: list[tuple[str, Any]], static: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes and these operands, of which a formula takes all that have its name."""
        keywords = {**static, **dict(named)}
        if self.formula and isinstance(formula := static.get(self.formula.name), Formula):
            captured = tuple(value for name, value in named if name == self.formula.name)
            keywords[self.formula.name] = BoundFormula(formula, captured)
        return keywords


def _joined(by_position: dict[str, Any], by_name: dict[str, Any]) -> dict[str, Any]:
    if twice := by_position.keys() & by_name.keys():
        raise ArgumentTypeError(f"got {min(twice)} twice.")
    return by_position | by_name
