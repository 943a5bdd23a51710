"""results.html: a study's pooled results on one page."""

from collections.abc import Sequence
from pathlib import Path

from markupsafe import Markup
from matplotlib.figure import Figure

from secure_fl.audit.words import visible
from secure_fl.reports.drawing import FAINT, INK, RULE, axes_at, inline_svg
from secure_fl.reports.pages import write_page
from secure_fl.results.report import MEASURES, Cell, Results
from secure_fl.results.words import THRESHOLD

_ACCENT, _COLOURS = "#0b5d8f", ("#0b5d8f", "#d55e00", "#00906a", "#b0569a", "#c58a00", "#4a4a4a")
_ROW, _SIDE = 19, 150


def write_results_page(path: Path, results: Results) -> None:
    """`path` must be named results.html."""
    write_page(path, **results_context(results))


def results_context(results: Results) -> dict[str, object]:
    """Return what the template results.html needs."""
    overall, cells = results.overall, list(results.cells())
    classes = overall.by_class if overall else {}
    shown = [cell for _, _, cell in cells if cell]
    calibrated = {name: each for name, each in classes.items() if each and each.calibration}
    if results.task == "classification" and len(calibrated) == 2 == len(classes):
        calibrated.pop(next(iter(calibrated)))  # The two curves mirror each other.
    calibrated = dict(list(calibrated.items())[: len(_COLOURS)])
    return {
        "results": results,
        "titles": MEASURES,
        "threshold": THRESHOLD,
        "figure": _figure,
        "subgroup_measures": _measures(shown[1:]),
        "classes": classes,
        "class_measures": _measures([each for each in classes.values() if each]),
        "forest": _forest(results) if shown[1:] else "",
        "calibration": _calibration(calibrated) if calibrated else "",
        "colours": dict(zip(calibrated, _COLOURS, strict=False)),
        "score_curve": [(each.round, 100 * each.validation_score) for each in results.curves],
        "loss_curve": [(each.round, each.validation_loss) for each in results.curves],
    }


def _measures(cells: Sequence[Cell]) -> list[str]:
    return [name for name in MEASURES if any(name in cell.figures() for cell in cells)]


def _figure(cell: Cell, measure: str) -> tuple[str, str]:
    """The estimate and its interval, as they are printed."""
    if measure not in cell.figures():
        return "", ""
    value, ends = cell.figures()[measure]
    scale, form = {"hd95": (1, ".1f"), "auc": (1, ".3f"), "gain": (100, "+.1f")}.get(
        measure, (100, ".1f")
    )
    texts = [
        f"{scale * each:{form}}".replace("-", "\N{MINUS SIGN}") for each in (value, *(ends or ()))
    ]
    return texts[0], f"{texts[1]} to {texts[2]}" if ends else ""


def _forest(results: Results) -> Markup:
    rows = [
        (f"{column}: {value}" if column else "All patients", cell)
        for column, value, cell in results.cells()
        if cell
    ]
    measures = [
        m for m in (results.measure, "gain") if any(m in cell.figures() for _, cell in rows[1:])
    ]
    height, width = _ROW * len(rows), 480 / max(len(measures), 1)

    def draw(figure: Figure) -> None:
        for number, measure in enumerate(measures):
            axes = axes_at(figure, 200 + number * width, 4, width - 24, height)
            names = [_shortened(name) if not number else "" for name, _ in rows]
            axes.set_yticks(range(len(rows)), names, color=INK)
            axes.set(
                ylim=(len(rows) - 0.5, -0.5),
                xlabel=f"{MEASURES[measure]}, {'points' if number else '%'}",
            )
            axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5])
            axes.grid(axis="x")
            for row, (_, cell) in enumerate(rows):
                if measure in cell.figures():
                    value, ends = cell.figures()[measure]
                    axes.plot(
                        [100 * end for end in ends or ()], [row] * len(ends or ()), color=_ACCENT
                    )
                    axes.plot(
                        100 * value,
                        row,
                        "s" if row else "D",
                        color=_ACCENT,
                        markersize=6,
                        clip_on=False,
                    )
                    if not row:
                        axes.axvline(0 if number else 100 * value, color=FAINT, linestyle="dotted")

    return inline_svg(690, height + 40, "Scores of the subgroups, with 95% intervals", draw)


def _shortened(name: str) -> str:
    return visible(name if len(name) <= 34 else name[:33] + "…")


def _calibration(classes: dict[str, Cell]) -> Markup:
    def draw(figure: Figure) -> None:
        axes = axes_at(figure, 52, 10, _SIDE, _SIDE)
        axes.set(xlabel="predicted probability", ylabel="observed share")
        axes.set(xticks=(0, 0.5, 1), yticks=(0, 0.5, 1), xlim=(0, 1), ylim=(0, 1))
        axes.grid(color=RULE)
        axes.plot((0, 1), (0, 1), color=FAINT, linestyle="dotted", linewidth=1)
        for cell, colour in zip(classes.values(), _COLOURS, strict=False):
            points = [(group.predicted, group.observed) for group in cell.calibration]
            axes.plot(*zip(*points, strict=True), color=colour, marker=".", clip_on=False)

    return inline_svg(_SIDE + 64, _SIDE + 46, "Calibration", draw)
