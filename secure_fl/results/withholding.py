"""Which cells of a table may be opened, from counts alone.

Whoever sees the totals of some cells can work out every linear combination of them, also across
columns. So a cell is shown only if no such combination singles out a few patients or sites.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

FEWEST_PATIENTS, FEWEST_SITES = 10, 3

Counts = NDArray[np.float64]

_ROUNDING = 1e-12
_MOST_COMBINATIONS = 20_000


def is_large(patients: float, sites: float) -> bool:
    return bool(patients > FEWEST_PATIENTS - 1 and sites >= FEWEST_SITES)


def rank_of(pairs: Counts, cells: list[int]) -> int:
    return int(np.linalg.matrix_rank(pairs[np.ix_(cells, cells)], rtol=_ROUNDING))


def shown_cells(pairs: Counts, sites: Counts, columns: Sequence[range]) -> list[int]:
    """`pairs` counts the patients that each two cells share, and `sites` the sites in each cell.

    Cell 0 is everyone. Each column divides them up, and its last cell takes those with no value.
    """
    if not is_large(pairs[0, 0], sites[0]):
        return []

    rank = partial(rank_of, pairs)
    thin = [cell for cell, count in enumerate(sites) if 0 < count < FEWEST_SITES]
    by_size = (sorted(column[:-1], key=lambda cell: -pairs[cell, cell]) for column in columns)
    large = [cell for own in by_size for cell in own if is_large(pairs[cell, cell], sites[cell])]
    shown = [0]
    for cell in large:
        more = [*shown, cell]
        # Otherwise some combination of the shown cells would equal one of cells from few sites.
        apart = rank(more + thin) - rank(shown + thin) == rank(more) - rank(shown)
        if apart and _leverage(pairs, columns, more) < 1 / (FEWEST_PATIENTS - 1) - 1e-9:
            shown = more
    return [0, *(cell for cell in large if rank([*shown, cell]) == rank(shown))]


def _leverage(pairs: Counts, columns: Sequence[range], shown: list[int]) -> float:
    """The largest share that one patient can have of the squares in a combination of these cells.

    The shares add up to 1, so each combination covers at least 1 / leverage patients.
    """
    cells, blocks, spans = np.eye(len(pairs)), [[0]], []
    for column in columns:
        own = [*([c] for c in column if c in shown), [c for c in column if c not in shown]]
        spans.append(np.arange(len(blocks), len(blocks) + len(own)))
        blocks += own
    joined = np.array([cells[block].sum(axis=0) for block in blocks])
    shared, each = joined @ pairs @ joined.T, np.eye(len(blocks))
    patients = each[:1]  # A row for each choice of blocks, of which every two share a patient.
    for span in spans:
        earlier, chosen = np.nonzero(patients @ (shared[:, span] <= 0) == 0)
        if len(chosen) > _MOST_COMBINATIONS:
            return 1.0
        patients = patients[earlier] + each[span[chosen]]
    return float((patients @ np.linalg.pinv(shared, _ROUNDING) * patients).sum(1).max(initial=0))
