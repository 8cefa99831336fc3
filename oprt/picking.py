"""Taking some items of a sequence, at the speed of C."""

import operator
from collections.abc import Callable, Sequence
from typing import Any


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Unlike `operator.itemgetter`, it gives a sequence for one place or none too."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
