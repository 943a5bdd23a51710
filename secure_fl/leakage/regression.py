"""A peer's attack: explain each round's step as a mix of the candidate patients' gradients."""

import math
from bisect import bisect_right
from collections.abc import Callable
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from secure_fl.leakage.membership import Floats
from secure_fl.training.peers_view import PeersView
from secure_fl.update import Vector

Rows = NDArray[np.float32]

_RIDGE = 0.1


def scores_over_rounds(
    view: PeersView, gradients_at: Callable[[Vector | None], Rows], most_models: int
) -> Floats:
    """Add up each candidate's part in every step. The attack is never told who is a member.

    `gradients_at` gives one row for each candidate, at those weights or else at the initial ones.
    A step is set against the latest start before it, since a later model has already learnt it.
    """
    starts = view.starts.rounds()
    starts = starts[:: math.ceil(len(starts) / most_models) or 1]
    parts = []
    for count, rounds in groupby(view.steps.rounds(), lambda round_: bisect_right(starts, round_)):
        gradients = gradients_at(view.starts.read(starts[count - 1]) if count else None)
        parts.append(parts_in(np.stack([view.steps.read(round_) for round_ in rounds]), gradients))
    return np.asarray(np.concatenate(parts).sum(axis=0))


def parts_in(steps: Rows, gradients: Rows) -> Floats:
    """(steps, candidates): ridge coefficients, scaled so that every step counts the same."""
    shown = steps.any(axis=0) & np.isfinite(steps).all(axis=0)
    rows = np.nan_to_num(gradients[:, shown], copy=False, posinf=0, neginf=0)
    # Adam divides each weight's gradient by its usual size, and the mean is nobody's own.
    rows = _unit(rows, axis=0)
    rows = _unit(rows - rows.mean(axis=0), axis=1)
    kernel = rows @ rows.T + _RIDGE * np.eye(len(rows))
    parts = np.linalg.solve(kernel, -rows @ steps[:, shown].T).T
    spread = parts.std(axis=1, keepdims=True)
    return np.asarray(parts / np.where(spread > 0, spread, 1))


def _unit(rows: Rows, axis: int) -> Rows:
    lengths = np.linalg.norm(rows, axis=axis, keepdims=True)
    return np.asarray(rows / np.where(lengths > 0, lengths, 1))
