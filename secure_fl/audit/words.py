"""Formats numbers and lists for readers."""

import math
from collections.abc import Iterable
from itertools import groupby

from secure_fl.config.text import visible as visible_lines

EVERY_SITE = "every site"

_LETTERS_A_NAME = 12


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Iterable[object], most: int = 8) -> str:
    """Join up to `most` names, or fewer long ones, so that a first page stays one page."""
    items, room = [str(name) for name in names], _LETTERS_A_NAME * most
    shown = [shortened(item, max(room, 63)) for item in items[:most]]
    while len(shown) > 1 and sum(map(len, shown)) > room:
        shown.pop()
    if len(shown) < len(items):
        shown = shown[: max(most - 1, 1)]
        shown.append(f"{len(items) - len(shown)} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def shortened(text: str, most: int) -> str:
    """Cut out the middle of a long text, since names tend to differ at their ends."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) + 1 :]}"


def whom(names: Iterable[str], everyone: Iterable[str]) -> str:
    """The sites by name, or "every site" if they are all of several."""
    names = list(names)
    return EVERY_SITE if len(names) > 1 and set(names) == set(everyone) else listed(names)


def rounds(numbers: Iterable[int]) -> str:
    """Format round numbers, as in "rounds 1 to 4 and 7"."""
    ordered, spans = sorted(set(numbers)), []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        spans += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    return f"round{'s' * (len(ordered) > 1)} {listed(spans)}"


def size(number: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if number < 999.5:
            return f"{number:.3g}\N{NO-BREAK SPACE}{unit}"
        number /= 1000
    return f"{number:,.1f}\N{NO-BREAK SPACE}TB"


def span(texts: Iterable[str]) -> str:
    """The first and last of some sorted figures, or the one figure if they read alike."""
    first, *rest = texts
    return f"{first} to {rest[-1]}" if rest and rest[-1] != first else first


def at_most(epsilon: float) -> str:
    """Format an epsilon, rounded up so that the figure shown is still a bound."""
    return f"{math.ceil(epsilon * 100 - 1e-9) / 100:.2f}"


def small(number: float) -> str:
    """Format a delta without an exponent."""
    return f"{number:.12f}".rstrip("0")


def visible(text: str) -> str:
    """Escape the characters that would move a cursor, or reverse the direction of text."""
    return visible_lines(text.replace("\n", " "))
