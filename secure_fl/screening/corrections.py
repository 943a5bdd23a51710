"""The search for one change to all of a site's labels that would make its peers' model right."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations, product

import numpy as np
from scipy import fft
from scipy.optimize import linear_sum_assignment

from secure_fl.screening.reading import CHANCE, Maps, Reading, matching, unit
from secure_fl.screening.reasons import Reason

_GAIN = 0.25
"""The rise in correlation that every class must get from an exchange."""
_MOVED_GAIN = 0.15
_FIT = 0.45
_CLASS_FIT = 0.28
"""Whole images are harder to call than pixels, and are also held to `Bar.deviations`."""
_CONFIDENT = 0.25
_CLASS_CONFIDENT = 0.15
_MATCHES = 0.8
_EDGE = 0.5
_FURTHEST_SHIFT = 0.3


@dataclass(frozen=True)
class Bar:
    """How much evidence is enough."""

    patients: int
    deviations: float
    """How many standard deviations a figure must lie from what chance would give."""
    share: float
    """The share of each other threshold that must be reached."""


def exchange(peers: Reading, bar: Bar) -> Reason | None:
    """Classes that the peers' model finds under each other's names."""
    present = np.flatnonzero(peers.present)
    _, best = linear_sum_assignment(peers.correlations[np.ix_(present, present)], maximize=True)
    moved = {int(a): int(b) for a, b in zip(present, present[best], strict=True) if a != b}
    if not moved or not all(_is_really(peers, a, b, 1, bar) for a, b in moved.items()):
        return None
    if peers.has_masks and 0 in moved:
        # Peers whose images have the opposite contrast also call background what is not.
        if peers.edge < _EDGE:
            return None
        if len(moved) == 2:
            return Reason("inverted")
    pairs = [f"`{peers.names[a]}` is what they call `{peers.names[b]}`" for a, b in moved.items()]
    return Reason("exchanged", ", and ".join(pairs))


def negation(peers: Reading, bar: Bar) -> Reason | None:
    """Findings whose presence and absence are exchanged."""
    classes = [] if peers.exclusive else np.flatnonzero(peers.present).tolist()
    names = [f"`{peers.names[each]}`" for each in classes if _is_really(peers, each, each, -1, bar)]
    return Reason("negated", ", ".join(names)) if names else None


def _is_really(peers: Reading, labelled: int, predicted: int, sign: int, bar: Bar) -> bool:
    fit = sign * peers.correlations[labelled, predicted]
    confidence = sign * peers.concordances[labelled, predicted]
    shown = np.nan_to_num(peers.labelled[:, labelled]).reshape(len(peers.patients), -1).any(axis=1)
    if len(set(peers.patients[shown].tolist())) < bar.patients:
        return False
    if fit - peers.correlations[labelled, labelled] < _GAIN * bar.share:
        return False
    if peers.has_masks:
        return bool(fit >= _FIT * bar.share and confidence >= _CONFIDENT * bar.share)
    significant = fit * math.sqrt(peers.witnesses) >= bar.deviations
    return bool(
        significant and fit >= _CLASS_FIT * bar.share and confidence >= _CLASS_CONFIDENT * bar.share
    )


def movement(peers: Reading, bar: Bar) -> Reason | None:
    """Masks that are flipped, transposed or shifted.

    A model may expect a structure in its usual place, and an honest site's may lie elsewhere. So
    the moved masks must also match their own images, and better than they do as they are.
    """
    if not peers.has_masks:
        return None
    predicted, labels = (unit(each[:, 1:]) for each in peers.centred)
    fit, before = _fit(predicted, labels), abs(peers.matching - CHANCE)
    # The standard deviation of a mean of ranks that mean nothing.
    beyond_chance = bar.deviations / math.sqrt(12 * peers.witnesses)
    moves = [*_orientations(labels), _best_shift(predicted, labels)]
    fits = [_fit(predicted, moved) for _, moved in moves]
    for after, (reason, moved) in sorted(zip(fits, moves, strict=True), key=lambda e: -abs(e[0])):
        if abs(after) < max(1.25 * abs(fit), 0.02) and after - fit < _MOVED_GAIN * bar.share:
            continue
        lead = matching(predicted, moved) - CHANCE
        fits_well = after >= _FIT * bar.share and after - abs(fit) >= _MOVED_GAIN * bar.share
        if fits_well and lead >= max(before, (_MATCHES - CHANCE) * bar.share, beyond_chance / 2):
            return reason
        # A model of other images may have the contrast wrong, and still follow every outline.
        follows = abs(lead) >= max(before + 0.2, 0.35 * bar.share, beyond_chance)
        if follows and reason.kind != "shifted":
            return reason
    return None


def _fit(predicted: Maps, labels: Maps) -> float:
    return float(np.vdot(predicted, labels)) / len(labels)


def _orientations(labels: Maps) -> Iterator[tuple[Reason, Maps]]:
    """Every other way to lay the masks on their images."""
    axes = tuple(range(2, labels.ndim))
    for order in permutations(axes):
        turned = labels.transpose(0, 1, *order)
        for flips in product((False, True), repeat=len(axes)):
            flipped = [axis for axis, flip in zip(axes, flips, strict=True) if flip]
            if turned.shape == labels.shape and (flipped or order != axes):
                reason = _orientation(order != axes, [axis - 2 for axis in flipped], len(axes))
                yield reason, np.flip(turned, tuple(flipped))


def _orientation(transposed: bool, flipped: Sequence[int], dims: int) -> Reason:
    if transposed:
        turned = dims == 2 and len(flipped) == 1
        how = "turned by a quarter turn" if turned else "transposed and mirrored"
        return Reason("transposed", how if flipped else "transposed")
    if dims == 2:
        ways = [("top to bottom", "left to right")[axis] for axis in flipped]
    else:
        ways = [f"along the {('first', 'second', 'third')[axis]} axis" for axis in flipped]
    return Reason("flipped", " and ".join(ways))


def _best_shift(predicted: Maps, labels: Maps) -> tuple[Reason, Maps]:
    axes, shape = tuple(range(2, labels.ndim)), labels.shape[2:]
    spectrum = (fft.rfftn(predicted, axes=axes) * fft.rfftn(labels, axes=axes).conj()).sum((0, 1))
    fits = fft.irfftn(spectrum, shape)
    offsets = np.meshgrid(*(fft.fftfreq(size) for size in shape), indexing="ij")
    fits[np.abs(offsets).max(axis=0) > _FURTHEST_SHIFT] = -np.inf
    cells = [round(each.flat[fits.argmax()] * n) for each, n in zip(offsets, shape, strict=True)]
    share = max(abs(each) / size for each, size in zip(cells, shape, strict=True))
    return Reason("shifted", f"{share:.0%}"), np.roll(labels, cells, axes)
