"""The minimum cut of a directed graph, by shortest augmenting paths."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterable, Mapping

Capacities = Mapping[tuple[Hashable, Hashable], float]  # Of each edge, by its tail and its head.


def source_side(
    capacities: Capacities, sources: Iterable[Hashable], sink: Hashable
) -> set[Hashable]:
    """The vertices that the cheapest cut leaves with the sources. In a tie, the fewest."""
    spare: dict[Hashable, dict[Hashable, float]] = collections.defaultdict(dict)
    for (tail, head), capacity in capacities.items():
        spare[tail][head] = capacity
    # No later flow opens a way from these to the sink, so each search stays local.
    cut_off: set[Hashable] = set()
    for source in sources:
        while source not in cut_off:
            parents, queue = {source: source}, [source]
            for tail in queue:
                for head, capacity in spare[tail].items():
                    if capacity and head not in parents and head not in cut_off:
                        parents[head] = tail
                        queue.append(head)
                if sink in parents:
                    _augment(spare, parents, sink)
                    break
            else:
                cut_off.update(parents)
    return cut_off


def _augment(
    spare: dict[Hashable, dict[Hashable, float]], parents: dict[Hashable, Hashable], sink: Hashable
) -> None:
    backwards = [sink]
    while parents[backwards[-1]] is not backwards[-1]:
        backwards.append(parents[backwards[-1]])
    flow = min(spare[tail][head] for head, tail in itertools.pairwise(backwards))
    for head, tail in itertools.pairwise(backwards):
        spare[tail][head] -= flow
        spare[head][tail] = spare[head].get(tail, 0) + flow
