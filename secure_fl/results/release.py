"""The results' sums in order, and the figures that follow from their totals. A gate runs this."""

from collections.abc import Iterator

import numpy as np

from secure_fl.config.scope import Names, Scope
from secure_fl.results import names, sums
from secure_fl.results.sums import BANDS, UNIT, Estimate, Figures, Order, Stage, Stages
from secure_fl.results.withholding import FEWEST_PATIENTS, Counts, is_large, shown_cells


def release(scope: Scope) -> Stages[Figures]:
    values, unlisted = scope.listed, [not own for own in scope.listed]
    if any(unlisted):
        agree = names.under_noise(unlisted) if scope.private else names.agreed(unlisted)
        values = tuple(own or new for own, new in zip(values, (yield from agree), strict=True))
    if not scope.private:
        return (yield from _exact(scope, values))
    totals = yield noised_stage(scope, values)
    return Figures(values=values, noised={key: each.tolist() for key, each in totals.items()})


def noised_stage(scope: Scope, values: Names) -> Stage:
    """A patient adds up to `UNIT` to a cell's count and score, and to a class's histogram."""
    sizes = {name: (2, 2) for name, _ in scope.measures if name in ("score", "global")}
    columns = enumerate(sums.columns_of(scope, values))
    sizes |= {f"column {n}": (2 * len(own[1:]), 2) for n, own in columns if own[1:]}
    entries, moved = (2, 2) if scope.task == "segmentation" else (2 * BANDS, 1)
    sizes["classes"] = entries * scope.classes + sums.EMPTY, moved * scope.classes
    return Stage(
        Order(stage="noised", values=values),
        {name: length for name, (length, _) in sizes.items()},
        {name: UNIT * moved**0.5 for name, (_, moved) in sizes.items()},
    )


def _exact(scope: Scope, values: Names) -> Stages[Figures]:
    """Sum the counts, and then only the scores of cells that the counts allow to be opened."""
    columns, measures = sums.columns_of(scope, values), scope.measures
    size = 1 + sum(map(len, columns))
    lengths = {"pairs": 2 * size * size, "sites": 2 * size, "measured": 2 * len(measures) + 2}
    totals = yield Stage(Order(stage="counts", values=values), lengths | {"at_fault": 1})
    at_fault = int(totals["at_fault"][0])
    pairs, sites = totals["pairs"].reshape(2, size, size) / UNIT, totals["sites"].reshape(2, size)
    shown = [
        {cell: round(own[cell, cell]) for cell in shown_cells(own, places, columns)}
        for own, places in zip(pairs, sites, strict=True)
    ]
    *measured, validated = totals["measured"].reshape(-1, 2).tolist()
    if len(columns) > 1:
        groups = zip(totals["pairs"].reshape(2, size, size), map(list, shown), strict=True)
        tables = [(cells, own[np.ix_(cells, cells)].tolist()) for own, cells in groups]
        totals = yield Stage(Order(stage="vetoes", values=values, shown=tables), {"no": 2 * size})
        vetoes = zip(shown, totals["no"].reshape(2, size), strict=True)
        shown = [{cell: n for cell, n in own.items() if not no[cell]} for own, no in vetoes]
    by_class = columns[0] if scope.task == "classification" else range(0)
    # The accuracy less a rare finding's specificity would give its sensitivity.
    small = (each for each, count in zip(measures, measured, strict=True) if not is_large(*count))
    rare = {index for name, index in small if name in ("sensitivity", "specificity")}
    scores, counts, everyone = [], {}, shown[0].get(0)
    for number, (name, index) in enumerate(measures if everyone else ()):
        whole = measured[number][0] == everyone
        hidden = index in rare or (
            by_class and index is not None and by_class[index] not in shown[0]
        )
        # The global model may be the sites' own, so its score at some would give that at the rest.
        if is_large(*measured[number]) and not hidden and (whole or name != "global"):
            scores += [(c, number) for c in shown[0] if c == 0 or (whole and c not in by_class)]
            counts[name, index] = measured[number][0]
    opened = (c for c in range(scope.classes) if ("sensitivity", c) in counts)
    classes = {c: (counts["sensitivity", c], counts["specificity", c]) for c in opened}
    curves, bins = is_large(*validated), sums.bins_of(scope)
    order = Order(stage="scores", values=values, scores=scores, classes=[*classes], curves=curves)
    lengths = {"scores": 2 * 6 * len(scores), "curves": 2 * (1 + 2 * scope.rounds * curves)}
    lengths |= {"histograms": len(classes) * 2 * bins, "bands": len(classes) * BANDS * 5}
    totals = yield Stage(order, lengths)
    rows = zip(scores, _reals(totals["scores"]).reshape(-1, 6), strict=True)
    histograms = zip(classes, totals["histograms"].reshape(-1, 2, bins), strict=True)
    bands = zip(classes, totals["bands"].reshape(-1, BANDS, 5), strict=True)
    curve = _reals(totals["curves"])
    return Figures(
        values=values,
        at_fault=at_fault,
        patients=shown,
        scores=[(c, n, _mean(row, measured[n][0] == everyone)) for (c, n), row in rows],
        auc=[(index, _auc(own, *classes[index])) for index, own in histograms],
        calibration=[(index, *group) for index, own in bands for group in _calibration(own)],
        curves=(curve[1:] / max(curve[0], 1)).round(6).tolist(),
    )


def _reals(total: Counts) -> Counts:
    whole, fraction = total.reshape(2, -1)
    return np.asarray(whole + fraction / sums.FRACTION)


def _about(count: float) -> int:
    """An exact count of some of the patients would give that of the others, who may be few."""
    return int(count // FEWEST_PATIENTS * FEWEST_PATIENTS)


def _mean(totals: Counts, whole: bool) -> Estimate:
    """Each of `n` patients has scored k out of m. The rest are totals over those patients."""
    n, m, k, mm, km, kk = totals.tolist()
    mean = k / max(m, 1)
    variance = max(kk - 2 * mean * km + mean * mean * mm, 0) * n / max(n - 1, 1)
    error = round(float(np.sqrt(variance)) / max(m, 1), 8)
    return Estimate(patients=int(n) if whole else _about(n), mean=round(mean, 8), error=error)


def _auc(histograms: Counts, with_it: int, without: int) -> Estimate:
    """With DeLong's variance, in which the images of one patient count once."""
    yes, no = (each / max(each.sum(), 1) for each in histograms)
    beaten, beating = no.cumsum() - no / 2, 1 - yes.cumsum() + yes / 2
    auc = (yes * beaten).sum()
    spreads = (yes * (beaten - auc) ** 2).sum(), (no * (beating - auc) ** 2).sum()
    error = np.sqrt(abs(spreads[0] / (with_it - 1) + spreads[1] / (without - 1)))
    return Estimate(patients=_about(min(with_it, without)), mean=auc.round(6), error=error.round(6))


def _calibration(bands: Counts) -> Iterator[tuple[int, float, float]]:
    """Join neighbouring bands until each group has enough patients and sites."""
    cuts = [0]
    for end in range(1, BANDS + 1):
        parts = [bands[cuts[-1] : end], *([bands[end:]] if end < BANDS else [])]
        if all(is_large(part[:, 0].sum() / UNIT, part[:, 1].max()) for part in parts):
            cuts.append(end)
    for group in np.split(bands, cuts[1:-1]) if cuts[-1] == BANDS else ():
        _, _, images, present, predicted = group.sum(axis=0).tolist()
        count = max(images, 1)
        yield _about(images), round(predicted / UNIT / count, 2), round(present / count, 2)
