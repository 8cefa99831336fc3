"""Cutting a failing program down to the steps that matter, and reporting it."""

from dataclasses import replace

from tests.differential.checking import MismatchError, check
from tests.differential.inputs import Input
from tests.differential.program import cotangent_of
from tests.differential.reference import Reference

MOST_ATTEMPTS = 60  # Each may compile kernels.


def failure_of(program, device):
    try:
        check(program, device)
    except Exception as error:
        return error
    return None


def _kind(error):
    return type(error), None if isinstance(error, MismatchError) else str(error).split(":")[-1][:15]


def _unbatched(program):
    def example(name, each):
        shape = (n for at, n in enumerate(each.shape) if at != program.in_axes.get(name))
        return each._replace(shape=tuple(shape))

    inputs = {name: example(name, each) for name, each in program.inputs.items()}
    transforms = tuple(each for each in program.transforms if each != "vmap")
    return replace(program, inputs=inputs, in_axes={}, transforms=transforms)


def _simpler(program):
    """Candidates, the boldest first."""
    if len(program.outputs) > 1:
        yield from (replace(program, outputs=(name,)) for name in program.outputs)
    if len(program.outputs) > 2:
        for name in program.outputs:
            yield replace(program, outputs=tuple(y for y in program.outputs if y != name))
    if program.in_axes:
        yield _unbatched(program)
    if program.pulled_back:
        yield replace(
            program, transforms=tuple(t for t in program.transforms if t in ("jit", "vmap"))
        )
    if program.defined or program.constants:
        yield replace(program, defined=frozenset(), constants=frozenset())
    if any(each.view != "dense" for each in program.inputs.values()):
        dense = {name: each._replace(view="dense") for name, each in program.inputs.items()}
        yield replace(program, inputs=dense)
    yield from _shorter(program)


def _shorter(program):
    """With one step's result as an input, or as the only output."""
    names = tuple(name for step in program.steps for name in step.results)
    plain = replace(_unbatched(program), outputs=names, transforms=())
    values = dict(zip(names, Reference(plain).run(0), strict=True))
    for step in reversed(program.steps):
        name, others = step.results[0], tuple(s for s in program.steps if s is not step)
        if len(step.results) == 1 and name not in program.outputs:
            fill = "mask" if values[name].dtype == "bool" else "normal"
            inputs = program.inputs | {name: Input(values[name].shape, values[name].dtype, fill)}
            yield replace(program, steps=others, inputs=inputs)
        if program.outputs != (name,) and not program.in_axes:
            inputs = program.inputs
            if program.pulled_back and values[name].is_floating:
                inputs = inputs | {
                    cotangent_of(name): Input(values[name].shape, values[name].dtype)
                }
            yield replace(program, outputs=(name,), inputs=inputs)


def shrunk(program, error, device):
    """A simpler program that fails in the same way, and its error."""
    tried = []
    while True:
        for candidate in (each.pruned() for each in _simpler(program)):
            if len(tried) == MOST_ATTEMPTS:
                return program, error
            if candidate.is_valid and candidate not in tried:
                tried.append(candidate)
                found = failure_of(candidate, device)
                if _kind(found) == _kind(error):
                    program, error = candidate, found
                    break
        else:
            return program, error


def report(seed, program, error, device):
    """Python that shows the failure."""
    program, error = shrunk(program, error, device)
    heading = f"Seed {seed}: {type(error).__name__}: {error}".replace("\n", "\n# ")
    return f"# {heading}\n{program.script(device)}\n"
