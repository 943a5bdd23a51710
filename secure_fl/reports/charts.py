"""The line charts of the audit and the run report."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import cycle

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from secure_fl.audit.words import listed, visible
from secure_fl.reports.drawing import FAINT, INK, axes_at, inline_svg

Points = Sequence[tuple[float, float]]

# Told apart by colour-blind readers; the dashes do the same on a grey printer.
_COLOURS = ("#0b5d8f", "#d55e00", "#00906a", "#b0569a", "#c58a00", "#3f9fd8", "#4a4a4a", "#7a4b2a")
_DASHES = ("solid", "dashed", "dotted")
_LEFT, _RIGHT, _TOP, _BOTTOM, _HEIGHT = 52, 12, 10, 36, 150
_MOST_DOTS = 30


def by_round(
    series: Mapping[str, Points],
    label: str,
    *,
    width: int = 340,
    limits: Iterable[float] = (),
    from_zero: bool = False,
) -> Markup:
    """Draw a line for each series, and a dashed rule at each of the budgets in `limits`."""
    if not any(series.values()):
        return Markup()

    def draw(figure: Figure) -> None:
        axes = _frame(figure, width - _LEFT - _RIGHT, "round", label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5]))
        axes.locator_params(axis="y", nbins=5, steps=[1, 2, 5])
        axes.margins(x=0.02, y=0.12)
        _lines(axes, series.values(), dots=True)
        for limit in sorted(set(limits)):
            axes.axhline(limit, color=INK, linestyle="dashed", linewidth=1)
            axes.text(
                0.01, limit, f"budget {limit:g}", va="bottom", transform=axes.get_yaxis_transform()
            )
        if from_zero:
            axes.set_ylim(bottom=0)

    return inline_svg(width, _TOP + _HEIGHT + _BOTTOM, f"{label} by round", draw)


def roc(curves: Sequence[Points], label: str) -> Markup:
    """Draw ROC curves, with the diagonal that guessing gives."""

    def draw(figure: Figure) -> None:
        axes = _frame(figure, _HEIGHT, "false-positive rate", "true-positive rate")
        axes.set(xticks=(0, 0.5, 1), yticks=(0, 0.5, 1), xlim=(0, 1), ylim=(0, 1))
        axes.plot((0, 1), (0, 1), color=FAINT, linestyle="dotted", linewidth=1)
        _lines(axes, curves, dots=False)

    return inline_svg(_LEFT + _HEIGHT + _RIGHT, _TOP + _HEIGHT + _BOTTOM, label, draw)


def legend(names: Collection[str]) -> Markup:
    """Name the series in HTML, which wraps to the page's width and can serve several charts."""
    if len(names) > len(_COLOURS):
        return Markup('<p class="legend">One line for each site.</p>')
    entry = Markup('<span><i style="border-top: 2px {} {}"></i>{}</span>')
    entries = (
        entry.format(dash, colour, visible(name))
        for name, (colour, dash) in zip(names, _strokes(len(names)), strict=False)
    )
    return Markup('<p class="legend">{}</p>').format(Markup("").join(entries))


def distinct(series: Mapping[str, Points]) -> dict[str, Points]:
    """Merge lines that coincide into one, which is named after all their sites."""
    alike: dict[tuple[tuple[float, float], ...], list[str]] = {}
    for name, points in series.items():
        alike.setdefault(tuple(points), []).append(name)
    return {listed(names): points for points, names in alike.items()}


def _strokes(number: int) -> Iterator[tuple[str, str]]:
    """Yield a colour and a dash for each series; the same, if there are too many to tell apart."""
    if number > len(_COLOURS):
        return cycle([(_COLOURS[0], _DASHES[0])])
    return zip(_COLOURS, cycle(_DASHES))


def _frame(figure: Figure, width: float, across: str, up: str) -> Axes:
    axes = axes_at(figure, _LEFT, _TOP, width, _HEIGHT)
    axes.set(xlabel=across, ylabel=up)
    axes.grid(axis="y")
    return axes


def _lines(axes: Axes, series: Collection[Points], *, dots: bool) -> None:
    for points, (colour, dash) in zip(series, _strokes(len(series)), strict=False):
        if points:
            marker = "." if dots and len(points) <= _MOST_DOTS else ""
            across, up = zip(*points, strict=True)
            axes.plot(across, up, color=colour, linestyle=dash, marker=marker, clip_on=False)
