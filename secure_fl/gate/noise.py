"""The noise in a site's contribution to a sum: charged first, and drawn once."""

import hashlib
import math
from collections.abc import Sequence
from secrets import token_hex

import numpy as np

from secure_fl.federation.codes import Refusal
from secure_fl.federation.noise import with_noise
from secure_fl.gate.record import Draw, RecordFile
from secure_fl.privacy.accounting import ReleaseKind
from secure_fl.privacy.spending import Budget
from secure_fl.protocol.sums import Quantity, Turn, Values

_FURTHEST = 14
"""No draw lies so many deviations out."""


def noised(
    budget: Budget,
    file: RecordFile,
    kind: ReleaseKind,
    turn: Turn,
    quantities: Sequence[Quantity],
    values: Values,
) -> Values:
    """Charge a release, and add this site's noise to each quantity that has a sensitivity.

    Asked again for the same turn, it gives the very same values. If the budget cannot pay, it gives
    the noise alone, on which peers may rely.
    """
    private = [quantity for quantity in quantities if quantity.sensitivity]
    blank = {**values, **{each.name: np.zeros(each.length, np.int64) for each in private}}
    if (release := budget.plan.release(kind, turn.belongs_to)) is None:
        return blank
    # After an amendment, a round that is already charged may have fewer sites to share the noise.
    charged = budget.charged(kind, turn.belongs_to) or release
    own = max(release.own_noise, charged.own_noise) * math.sqrt(len(private))
    if any(_FURTHEST * own * each.sensitivity > each.bound / 2 for each in private):
        raise Refusal("config", "The noise is too large to be summed. Raise `dp.epsilon`.")
    draw = _draw(budget, file, kind, turn, digest_of(values), own)
    # A draw may be older than an amendment too. If it was sent, the rules refuse the new values.
    secret, own = bytes.fromhex(draw.secret), max(own, draw.noise)
    return with_noise(private, values if draw.paid else blank, secret, own)


def _draw(
    budget: Budget, file: RecordFile, kind: ReleaseKind, turn: Turn, values: str, noise: float
) -> Draw:
    """The stored draw of this turn, or a new one. It is on disk before its noise exists."""
    # A charge pays for a round's steps, or else for one sum.
    turn = turn if kind == "gradients" else Turn(turn.belongs_to, 0)
    draw = file.record.draws.get(kind)
    if draw is None or draw.turn < turn:
        paid = bool(budget.charged(kind, turn.belongs_to)) or budget.charge(kind, turn.belongs_to)
        draw = Draw(turn=turn, values=values, secret=token_hex(32), noise=noise, paid=paid)
        file.update(draws=file.record.draws | {kind: draw}, ledger=budget.ledger.record.mark())
    if (draw.turn, draw.values) != (turn, values):
        raise Refusal("damaged", f"The job no longer holds the {kind} that it gave before.")
    return draw


def digest_of(values: Values) -> str:
    digest = hashlib.sha256()
    for name, vector in sorted(values.items()):
        digest.update(f"{name} {vector.dtype.str} {vector.size} ".encode())
        digest.update(np.ascontiguousarray(vector).data)
    return digest.hexdigest()
