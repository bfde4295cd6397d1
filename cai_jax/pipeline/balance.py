"""How many blocks each part of the pipeline gets."""

import itertools
from collections.abc import Sequence

import numpy as np


def deal(costs: Sequence[float], parts: int) -> list[range]:
    """Consecutive pieces for each part, with the busiest part as cheap as can be.

    The first and last cost are those of what precedes and follows the Stack. They count like any
    block, so a large head leaves the last part few blocks, or none.
    """
    sums = np.cumsum([0, *costs], dtype=np.float64)
    spans = sums[None, :] - sums[:, None]  # the cost of pieces [row, column)
    spans = np.where(np.triu(np.ones_like(spans, bool), 1), spans / (sums[-1] or 1), np.inf)
    busiest = spans[0]
    for _ in range(parts - 1):
        busiest = np.maximum(busiest[:, None], spans).min(0)
    # Among the ways to reach that, take the most even.
    squares = np.where(spans <= busiest[-1] * (1 + 1e-9), spans**2, np.inf)
    best, starts = squares[0], []
    for _ in range(parts - 1):
        totals = best[:, None] + squares
        best = totals.min(0)
        starts.append(totals.argmin(0))
    bounds = [len(costs)]
    for start in reversed(starts):
        bounds.insert(0, int(start[bounds[0]]))
    return list(itertools.starmap(range, itertools.pairwise([0, *bounds])))
