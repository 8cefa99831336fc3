"""Einstein summation, as a chain of matmuls."""

import collections
import itertools
import math
import re
import string
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.ir import Value, common_dtype
from oprt.graph.op import Composite
from oprt.ops.define import internal
from oprt.ops.matmul import matmul

LETTERS = string.ascii_uppercase + string.ascii_lowercase  # In the order of NumPy's numbers.
TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")

Labels = Sequence[str]  # A letter for each axis. Those of an ellipsis are "...1" and so on.


def einsum(*operands: Any, dtype: Any = None, optimize: Any = True, **options: Any) -> Any:
    """`numpy.einsum`. Whatever `optimize` says, pairs are contracted smallest result first."""
    if operands and isinstance(operands[0], str):
        return _einsum(*operands[1:], subscripts=operands[0], dtype=dtype, **options)
    paired = len(operands) // 2 * 2
    terms = ",".join(map(_as_letters, operands[1:paired:2]))
    subscripts = "->".join([terms, *map(_as_letters, operands[paired:])])
    return _einsum(*operands[:paired:2], subscripts=subscripts, dtype=dtype, **options)


def _as_letters(numbers: Any) -> str:
    known = dict(enumerate(LETTERS)) | {Ellipsis: "..."}
    try:
        return "".join(known[number] for number in numbers)
    except (KeyError, TypeError):
        raise ArgumentTypeError(
            "einsum takes subscripts such as 'ij,jk->ik' first, or after each operand a list of "
            f"numbers from 0 to 51, got {numbers!r:.80}."
        ) from None


class _Term(NamedTuple):
    array: Any
    labels: Labels

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.labels, self.array.shape, strict=True))

    def grouped(self, *groups: Labels) -> Any:
        """The array with one axis for each group of labels, of size 1 where it lacks them."""
        order = [
            self.labels.index(each) for group in groups for each in group if each in self.labels
        ]
        shape = [math.prod(self.sizes.get(each, 1) for each in group) for group in groups]
        return self.array.transpose(order).reshape(shape)

    def over(self, labels: Labels) -> Any:
        return self.grouped(*([each] for each in labels))

    def summed(self, kept: Container[str]) -> "_Term":
        axes = [at for at, each in enumerate(self.labels) if each not in kept]
        total = self.array.sum(axes).astype(self.array.dtype) if axes else self.array
        return _Term(total, [each for each in self.labels if each in kept])


@internal(Composite, "Einsum")
def _einsum(*operands: Value, subscripts: str, dtype: Any) -> Any:
    inputs, output = _parsed(subscripts, operands)
    _require_equal_sizes(inputs, operands)
    dtype = common_dtype(*operands) if dtype is None else dtype
    terms = [_plain(x.astype(dtype), labels) for x, labels in zip(operands, inputs, strict=True)]
    sizes = {label: size for term in terms for label, size in term.sizes.items()}

    def needed_beside(*pair: int) -> set[str]:
        return set(output).union(*(t.labels for at, t in enumerate(terms) if at not in pair))

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        ours, theirs = (set(terms[at].labels) for at in pair)
        left = (ours | theirs) & needed_beside(*pair)
        return ours.isdisjoint(theirs), math.prod(sizes[label] for label in left)

    terms = [term.summed(needed_beside(at)) for at, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = min(itertools.combinations(range(len(terms)), 2), key=cost)
        kept = needed_beside(first, second)
        terms[first] = _contracted(terms[first], terms.pop(second), kept, output)
    return terms[0].over(output)


def _parsed(subscripts: str, operands: Sequence[Value]) -> tuple[list[Labels], Labels]:
    """Each operand's labels, and the result's."""
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    if len(texts := given.split(",")) != len(operands):
        raise ArgumentValueError(
            f"{subscripts!r} has {len(texts)} terms for {len(operands)} operands."
        )
    inputs = [_labels(text, x.ndim) for text, x in zip(texts, operands, strict=True)]
    counts = collections.Counter(itertools.chain(*inputs))
    letters = sorted(label for label in counts if label in LETTERS)
    if not arrow:
        wanted = "..." + "".join(letter for letter in letters if counts[letter] == 1)
    if (unnamed := len(counts) - len(letters)) and "..." not in wanted:
        raise ArgumentValueError(f"the result of {subscripts!r} needs an ellipsis too.")
    output = _labels(wanted, len(wanted.replace("...", "")) + unnamed)
    if len(set(output) & counts.keys()) < len(output):
        raise ArgumentValueError(
            f"the result of {subscripts!r} may name only its operands' labels, each once."
        )
    return inputs, output


def _labels(text: str, rank: int) -> Labels:
    if not (match := TERM.fullmatch(text)):
        raise ArgumentValueError(f"a term has letters and at most one ellipsis, got {text!r}.")
    front, ellipsis, back = match.groups()
    unnamed = rank - len(front + back)
    if unnamed < 0 or (unnamed and not ellipsis):
        raise ArgumentValueError(f"the term {text!r} does not fit an operand with {rank} axes.")
    return [*front, *(f"...{n}" for n in range(unnamed, 0, -1)), *back]


def _require_equal_sizes(inputs: Sequence[Labels], operands: Sequence[Value]) -> None:
    """A size of 1 broadcasts between operands, but not within one."""
    shared: dict[str, int] = {}
    for labels, x in zip(inputs, operands, strict=True):
        own: dict[str, int] = {}
        for label, size in zip(labels, x.shape, strict=True):
            for known in (own,) if size == 1 else (own, shared):
                if known.setdefault(label, size) != size:
                    raise ArgumentValueError(
                        f"{label[:3]!r} has sizes {known[label]} and {size}, in operands "
                        f"{', '.join(str(each.shape) for each in operands)}."
                    )


def _plain(x: Value, labels: Labels) -> _Term:
    """With a diagonal for each repeated label, and no axis of size 1, so that none broadcasts."""
    labels = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
    x = x.reshape([size for size in x.shape if size != 1])
    for label, count in collections.Counter(labels).items():
        if count > 1:
            size = x.shape[labels.index(label)]
            x = x.transpose(
                sorted(range(x.ndim), key=[each == label for each in labels].__getitem__)
            )
            flat = x.reshape(*x.shape[:-count], size**count)
            x = flat[..., :: sum(size**power for power in range(count))]
            labels = [*(each for each in labels if each != label), label]
    return _Term(x, labels)


def _contracted(a: _Term, b: _Term, kept: Container[str], output: Labels) -> _Term:
    """Their product, summed over the labels that they share and that are not kept."""
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    inner = [label for label in a.labels if label not in kept]
    if not (rows and columns and inner):  # A matmul's tiles would be empty, and this fuses.
        larger = max(a, b, key=lambda term: term.array.size)
        order = [*(larger.labels if inner else output), *a.labels, *b.labels]
        return _multiplied(a, b, sorted({*a.labels, *b.labels}, key=order.index), kept)
    if output and output[-1] in rows:  # So that the result need not be transposed.
        a, b, rows, columns = b, a, columns, rows
    batch = [[label] for label in a.labels if label in b.labels and label in kept]
    product = matmul(a.grouped(*batch, rows, inner), b.grouped(*batch, inner, columns))
    labels, sizes = [*itertools.chain(*batch), *rows, *columns], a.sizes | b.sizes
    return _Term(product.reshape([sizes[label] for label in labels]), labels)


def _multiplied(a: _Term, b: _Term, labels: Labels, kept: Container[str]) -> _Term:
    dtype = a.array.dtype
    left, right = (term.over(labels).astype(dtype.computed_in) for term in (a, b))
    total = _Term(left * right, labels).summed(kept)
    return total._replace(array=total.array.astype(dtype))
