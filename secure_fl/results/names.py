"""How sites agree on a column's common values, while no site sends a list of its own."""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.scope import LONGEST_VALUE, MOST_VALUES, Names
from secure_fl.config.text import fold_id
from secure_fl.results.sums import UNIT, Order, Stage, Stages
from secure_fl.results.withholding import FEWEST_PATIENTS, is_large

DIGITS, HASH_DIGITS, SKETCH = "0123456789abcdef", 7, 2**18
END = 255
"""Ends a value in the sketch. UTF-8 has no such byte."""

_MOST_FOLLOWED = 256
_DEVIATIONS = 3.5


def hash_of(value: str) -> str:
    return hashlib.sha256(fold_id(value).encode(errors="replace")).hexdigest()[:HASH_DIGITS]


def slot_of(column: int, start: bytes) -> int:
    return int.from_bytes(hashlib.sha256(bytes([column]) + start).digest()[:4]) % SKETCH


def agreed(unlisted: list[bool]) -> Stages[Names]:
    """Count hashes one digit at a time, follow only the common ones, and spell those that last.

    Of a rare value the sites learn only the digit at which its hash leaves the common ones.
    """
    starts: Names = tuple(("",) * each for each in unlisted)
    for _ in range(HASH_DIGITS):
        longer = tuple(tuple(start + digit for start in own for digit in DIGITS) for own in starts)
        if not (length := sum(map(len, longer))):
            return longer
        totals = yield Stage(Order(stage="digits", values=longer), {"counts": 2 * length})
        rows = iter(totals["counts"].reshape(-1, 2).tolist())
        counted = [sorted(((next(rows), start) for start in own), reverse=True) for own in longer]
        starts = tuple(tuple(s for n, s in own if is_large(*n))[:_MOST_FOLLOWED] for own in counted)
    hashes = tuple(own[:MOST_VALUES] for own in starts)
    # One more row than is needed, so that the sum is never empty.
    length = (sum(map(len, hashes)) + 1) * (2 * LONGEST_VALUE + 1)
    totals = yield Stage(Order(stage="letters", values=hashes), {"letters": length})
    rows = iter(totals["letters"].reshape(-1, 2 * LONGEST_VALUE + 1).tolist())
    spelt = [[(_spelt(*next(rows)), each) for each in own] for own in hashes]
    return tuple(tuple(sorted(v for v, h in own if v and hash_of(v) == h)) for own in spelt)


def _spelt(sites: int, *sums: int) -> str:
    """Each site has given its folded letters, and says which of them it writes as capitals."""
    codes = [total // max(sites, 1) for total in sums[:LONGEST_VALUE]]
    letters = (chr(code) if 0 < code < 0xD800 or 0xDFFF < code < 0x110000 else "" for code in codes)
    capitals = zip(letters, sums[LONGEST_VALUE:], strict=True)
    return "".join(each.upper() if 2 * votes >= sites else each for each, votes in capitals)


def under_noise(unlisted: list[bool]) -> Stages[Names]:
    """Each patient marks every beginning of each value in one noised sketch, which is then read."""
    order = Order(stage="sketch", values=tuple(("",) * each for each in unlisted))
    sketch = (yield Stage(order, {"sketch": SKETCH}, {"sketch": UNIT}))["sketch"]
    # Nearly all of it is noise alone, so its median gives the size of that.
    marked = sketch > max(_DEVIATIONS * np.median(abs(sketch)) / 0.6745, UNIT / 4)
    # An end has a fixed weight, so it counts the patients who have exactly this value.
    ends = sketch * marked * (sketch > (FEWEST_PATIENTS - 0.5) * end_weight(sum(unlisted)))
    found = (sorted(_read(column, marked, ends))[-MOST_VALUES:] for column in range(len(unlisted)))
    return tuple(tuple(sorted({fold_id(v): v for _, v in own}.values())) for own in found)


def end_weight(columns: int) -> int:
    """The ends take half of a patient's squared weight, and the beginnings share the rest."""
    return int(UNIT / (2 * columns) ** 0.5)


def _read(
    column: int, marked: NDArray[np.bool_], ends: NDArray[np.int64]
) -> Iterator[tuple[int, str]]:
    starts = [b""]
    for _ in range(LONGEST_VALUE):
        longer = (start + bytes([byte]) for start in starts for byte in range(32, 245))
        starts = [start for start in longer if marked[slot_of(column, start)]][:_MOST_FOLLOWED]
        for start in starts:
            if count := ends[slot_of(column, start + bytes([END]))]:
                yield int(count), start.decode(errors="replace")
