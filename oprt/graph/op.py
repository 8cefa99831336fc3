"""The two kinds of op: primitives, which backends know, and composites, which are formulas."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from oprt.caching import enrol
from oprt.dtypes import DType
from oprt.errors import ArgumentTypeError, OprtError
from oprt.graph import registry, seam, tracing
from oprt.graph.ir import Binding, Check, Graph, Node, Origin, Scalar, Value, frozen
from oprt.graph.schema import Schema
from oprt.graph.tracer import MaskedError, as_arguments, masks, unwrap, wrap, wrap_all
from oprt.graph.tracing import Values, as_value, current_trace
from oprt.layout import Shape, broadcasts_to, checked_shape
from oprt.pickling import portable, reduced
from oprt.settings import this_thread

# For one kernel. Past these it takes long to compile, and runs out of registers.
MAX_PRIMITIVES = 256
MAX_OPERANDS = 24

Rule = TypeVar("Rule", bound=Callable[..., Any])
Kind = TypeVar("Kind", bound="Op")


class Op:  # No ABC, which would slow the planner's many `isinstance` tests.
    """A named operation. Calling it runs it or, inside a formula, records it."""

    # Traits: all that the planner and the transforms know of an op, beside its class.
    is_matmul = False  # Or mostly matmuls. torch's autocast narrows its inputs.
    is_convolution = False  # torch has separate switches for its precision and determinism.
    is_loss = False  # torch's autocast widens its inputs.
    ignores_autocast = False  # Whatever its other traits, as the op that uses it has converted.
    is_worth_saving = False  # For the backward pass, rather than working it out again.
    slope_is_same_at_result = False  # As at its one input, which then need not be kept.
    takes_epilogue = False  # Each backend is offered it with the pointwise ops that follow.
    contracted_axes: tuple[int, ...] = ()  # For a matmul, each operand's.
    only_converts = False  # Between dtypes or layouts, so a named backend need not run it.
    keeps_order = False  # Its result lies as its input does, though its formula gathers or reduces.
    # `rule(*orders)` gives each result's axes, outermost first, from each array's. None: row-major.
    layout_rule: Callable[..., Sequence[Sequence[int] | None]] | None = None
    # `rule(node, *inputs)` emits something cheaper than the node, or gives None.
    simplification_rule: Callable[..., Value | None] | None = None
    # `rule(node, facts)` finds a better way to its result, or None. See transforms/recognition.py.
    recognition_rule: Callable[..., Value | None] | None = None
    # `rule(node)` gives a graph to decompose a composite into, which runs better than its body.
    decomposition_rule: Callable[[Node], Graph] | None = None
    # As in `Primitive.define_batching`. With none, or given None, a composite's body is batched.
    batching_rule: Callable[..., Any] | None = None
    # The traits that graph/precision.py reads.
    is_step = False  # The least error in an input can change its result by a whole step.
    is_continuous = False  # The steps in its formula only choose between branches that meet.
    picks_slope = False  # Its steps only choose a gradient's branch, and may change no result.
    selects = False  # Its result is one of its inputs' elements, but for the sign.
    may_be_approximated = False  # Where its result has 16 bits.
    misses_whole_results = False  # In float32 on a GPU, where a root of 9 can be 2.9999998.

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        builtin: bool = True,
        schema: Schema | None = None,
        doc: str | None = None,
    ) -> None:
        self.name = self.__name__ = name
        self.schema = schema or Schema.of(function)
        self.doc = self.__doc__ = doc or inspect.getdoc(function) or ""
        self.builtin = builtin
        self.function = function
        self.gradient_rule: Any = None
        self._token = enrol(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.__module__ == "oprt.ops":
            return vars(self)["__qualname__"]
        if registry.builtins.get(self.name) is self:
            return registry._builtin, (self.name,)
        return reduced(self, self.function, super().__reduce_ex__(protocol))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _token=enrol(self))

    def __deepcopy__(self, memo: Any) -> Op:
        return self

    def __repr__(self) -> str:
        return f"<op {self.name}{self.schema}>"

    def __call__(
        self,
        /,
        *inputs: Any,
        backend: str | None = None,
        device: Any = None,
        out: Any = None,
        **attributes: Any,
    ) -> Any:
        if (recording := this_thread.trace) is None:
            return seam.evaluator.run(self, inputs, attributes, backend, device, out)
        try:
            if device is not None or out is not None:
                raise ArgumentTypeError("device= and out= cannot be used while tracing.")
            operands, names, static = self.schema.bind(inputs, attributes)
            floats = [name if name in self.schema.attributes else None for name in names]
            binding = Binding(tuple(map(as_value, operands, floats)), names, static)
            if self.schema.formula:
                binding = self._with_formula_traced(binding)
            with recording.within(Origin(self.name, backend)):
                convert = recording.closure.convert
                outputs = self._record(convert(self, binding) if convert else binding)
        except MaskedError as error:
            return masks.elementwise(self, inputs, {**attributes, "backend": backend}, error)
        except OprtError as error:
            error.within(self.name)
            raise
        return wrap(outputs[0]) if len(outputs) == 1 else wrap_all(outputs)

    def _with_formula_traced(self, binding: Binding) -> Binding:
        name, kind = self.schema.formula.name, self.schema.formula.kind
        if (function := binding.attributes[name]) is None:
            return binding
        formula, captured = kind.inside_a_trace(name, function)
        names = binding.names + (name,) * len(captured)
        return Binding(binding.operands + captured, names, {**binding.attributes, name: formula})

    def emit(self, *inputs: Any, **attributes: Any) -> Any:
        """Record it on the IR's values, for a pass, whose arguments need no checks.

        Each input and attribute must be given, and no attribute may be a float.
        """
        names = self.schema.input_names
        names += names[-1:] * (len(inputs) - len(names))
        outputs = self._record(Binding(tuple(map(as_value, inputs)), names, attributes))
        return outputs[0] if len(outputs) == 1 else outputs

    def reapply(self, node: Node, binding: Binding) -> Values:
        """Record `node` again, on inputs of other shapes."""
        return self._record(binding)

    def _record(self, binding: Binding) -> Values:
        raise NotImplementedError

    def _call_function(self, binding: Binding) -> Any:
        positional, keywords = self.schema.arguments(binding)
        return self.function(*positional, **keywords)

    @property
    def formula(self) -> str | None:
        """The Python source of a composite op, where Python has kept it."""
        return None

    def define_gradient(self, rule: Rule) -> Rule:
        """Use `rule(*inputs, dy, **attributes)` in place of the derived gradient.

        It gets one `dy` for each output, and returns one gradient, or None, for each input.
        """
        self.gradient_rule, self.slope_is_same_at_result = rule, False
        registry.announce_change()
        return rule


def marked(trait: str) -> Callable[[Kind], Kind]:
    """Give an op one of the traits that `Op` lists."""
    assert getattr(Op, trait) is False

    def mark(op: Kind) -> Kind:
        setattr(op, trait, True)
        return op

    return mark


class Inferred(NamedTuple):
    """A primitive's result, and its attributes in the one spelling that backends see."""

    shape: Shape
    dtype: DType
    attributes: Mapping[str, Any] = {}


class Primitive(Op):
    """An op that backends implement. Its function is its shape rule.

    The rule returns an `Inferred` for each result, or a value where the op would change nothing.
    """

    takes_batch_axis = False  # It needs no rule: a further leading axis on each array is a batch.

    def define_batching(self, rule: Rule) -> Rule:
        """`rule(batched, *inputs, **attributes)` runs the op on a batch, along axis 0.

        `batched` says which inputs have that axis.
        """
        self.batching_rule = rule
        return rule

    def _record(self, binding: Binding) -> Values:
        result = self._call_function(binding)
        if isinstance(result, Value):
            return (unwrap(result),)
        results = [result] if isinstance(result, Inferred) else result
        outputs = [Value(checked_shape(each.shape), each.dtype) for each in results]
        if spelled := results[0].attributes:
            binding = Binding(binding.operands, binding.names, {**binding.attributes, **spelled})
        return current_trace().record(self, binding, outputs)


@portable
class Composite(Op):
    """An op whose function is a formula over other ops."""

    @property
    def formula(self) -> str | None:
        try:
            source = textwrap.dedent(inspect.getsource(self.function))
        except (OSError, TypeError):
            return None
        return source[max(source.find("def "), 0) :]

    def _record(self, binding: Binding) -> Values:
        return self.record_body(self.body_for(binding), binding)

    def body_for(self, binding: Binding) -> Body:
        def formula(*inputs: Value) -> Values:
            return as_outputs(self._call_function(Binding(as_arguments(inputs), *binding[1:])))

        inputs, names, attributes = binding
        known = current_trace().closure.traced
        key = (self, names, frozen(attributes), *[value._type for value in inputs])
        if (body := known.get(key)) is None:
            body = Body.of(formula, inputs)
            if self.builtin and body.graph.is_all_builtin:  # A user's formula may read a variable.
                known[key] = body
        return body

    def reapply(self, node: Node, binding: Binding) -> Values:
        # From the traced body: the formula may have read its inputs' shapes, or may not be pure.
        body, known = node.body, current_trace().closure.traced
        assert body
        if (key := (body, *[value._type for value in binding.operands])) not in known:
            known[key] = Body.of(lambda *new: tracing.inline(body, new), binding.operands)
        return self.record_body(known[key], binding)

    def record_body(self, body: Body, binding: Binding) -> Values:
        recording, inputs = current_trace(), binding.operands + body.free
        for check in body.checks:
            recording.add_checks([check._replace(message=f"{self.name}: {check.message}")])
        if all(type(value) is Scalar for value in inputs):
            return tracing.inline(body.graph, inputs)
        if body.free:
            binding = Binding(inputs, binding.names + ("",) * len(body.free), binding.attributes)
        return recording.record(self, binding, body.graph.outputs, body.graph, body.is_pointwise)


class Body(NamedTuple):
    """A traced formula. What it closes over becomes further inputs, which fill no parameter."""

    graph: Graph
    free: Values
    checks: tuple[Check, ...]
    is_pointwise: bool

    @classmethod
    def of(cls, formula: Callable[..., Sequence[Value]], inputs: Values) -> Body:
        traced = tracing.trace(formula, tracing.stand_ins(inputs), formula=True)
        free = tuple(traced.free_values())
        graph = Graph(traced.inputs + free, traced.nodes, traced.outputs)
        return cls(graph, free, traced.checks, bool(graph.outputs) and _is_pointwise(graph))


def as_outputs(result: Any) -> Values:
    results = result if isinstance(result, tuple | list) else [result]
    if not results or any(each is None for each in results):
        raise ArgumentTypeError(f"a formula returns an array or a tuple of them, got {result!r}.")
    return tuple(map(as_value, results))


def _is_pointwise(body: Graph) -> bool:
    """Whether one kernel over the inputs' broadcast shape computes every output."""
    shape = body.outputs[0].shape
    return (
        len(body.inputs) + len(body.outputs) <= MAX_OPERANDS
        and body.primitives <= MAX_PRIMITIVES
        and all(node.pointwise and not node.origin.backend for node in body.nodes)
        and all(value.shape == shape for value in body.outputs)
        and all(broadcasts_to(value.shape, shape) for value in body.inputs)
    )
