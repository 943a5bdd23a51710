"""Line charts as inline SVG: sharp in print, and with no script or library."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

from markupsafe import Markup

from secure_fl.audit.words import listed, visible

Points = Sequence[tuple[float, float]]

INK, FAINT, RULE = "#1c2733", "#5b6875", "#dde3e9"
FONT = "Helvetica Neue, Helvetica, Arial, Liberation Sans, sans-serif"

# Told apart by colour-blind readers; the dashes do the same on a grey printer.
_COLOURS = ("#0b5d8f", "#d55e00", "#00906a", "#b0569a", "#c58a00", "#3f9fd8", "#4a4a4a", "#7a4b2a")
_DASHES = ("none", "7 3", "2 3")
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 12, 10, 36
_MOST_DOTS = 30


def tag(name: str, content: object = "", **attributes: object) -> Markup:
    """An SVG element. Its attributes, and any content that is not markup, are escaped."""
    pairs = (
        Markup(' {}="{}"').format(key.replace("_", "-"), _short(value))
        for key, value in attributes.items()
    )
    return Markup("<{0}{1}>{2}</{0}>").format(name, Markup("").join(pairs), _short(content))


def _short(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.1f}".removesuffix(".0")
    return value if isinstance(value, Markup) else visible(str(value))


def svg(width: float, height: float, label: str, parts: Iterable[Markup]) -> Markup:
    return tag(
        "svg",
        Markup("").join(parts),
        viewBox=f"0 0 {width:g} {height:g}",
        width=width,
        height=height,
        role="img",
        aria_label=label,
        font_family=FONT,
        font_size=10,
        fill=FAINT,
    )


@dataclass(frozen=True)
class _Axis:
    ticks: Sequence[float]
    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        return self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start)


def _ticks(low: float, high: float, *, whole: bool = False) -> list[float]:
    """Round numbers that enclose the range."""
    rough = max(high - low, 1e-3 * max(abs(high), 1)) / 5
    magnitude = 10.0 ** math.floor(math.log10(rough))
    step = max(next(m * magnitude for m in (1, 2, 5, 10) if m * magnitude >= rough), whole)
    first = math.floor(low / step + 1e-9)
    return [n * step for n in range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)]


def by_round(
    series: Mapping[str, Points],
    label: str,
    *,
    width: int = 340,
    limits: Iterable[float] = (),
    from_zero: bool = False,
) -> Markup:
    """A line for each series, and a dashed rule at each of `limits`."""
    points, limits, height = [p for line in series.values() for p in line], set(limits), 200
    if not points:
        return Markup()
    values = [*(y for _, y in points), *limits, *([0] if from_zero else [])]
    first = min(x for x, _ in points)
    last = max(*(x for x, _ in points), first + 1)
    ticks = _ticks(min(values), max(values) * (1.05 if limits else 1))
    rounds = [tick for tick in _ticks(first, last, whole=True) if first <= tick <= last]
    x = _Axis(rounds, first, last, _LEFT, width - _RIGHT)
    y = _Axis(ticks, ticks[0], ticks[-1], height - _BOTTOM, _TOP)
    parts = [*_frame(x, y, "round", label), *_lines(series.values(), x, y, dots=True)]
    for limit in sorted(limits):
        rule = {"x1": x.start, "x2": x.end, "y1": y(limit), "y2": y(limit)}
        parts.append(tag("line", **rule, stroke=INK, stroke_dasharray="4 3"))
        parts.append(tag("text", f"budget {limit:g}", x=x.start + 4, y=y(limit) - 4, fill=INK))
    return svg(width, height, f"{label} by round", parts)


def roc(curves: Sequence[Points], label: str) -> Markup:
    x = _Axis((0, 0.5, 1), 0, 1, _LEFT, _LEFT + 150)
    y = _Axis((0, 0.5, 1), 0, 1, _TOP + 150, _TOP)
    chance = tag("line", x1=x(0), y1=y(0), x2=x(1), y2=y(1), stroke=FAINT, stroke_dasharray="1 3")
    frame = _frame(x, y, "false-positive rate", "true-positive rate")
    parts = [*frame, chance, *_lines(curves, x, y, dots=False)]
    return svg(x.end + _RIGHT, y.start + _BOTTOM, label, parts)


def legend(names: Iterable[str]) -> Markup:
    """Empty where there are too many series to tell apart."""
    names = list(names)
    if len(names) > len(_COLOURS):
        return Markup('<p class="legend">One line for each site.</p>')
    entries = (
        tag("span", svg(24, 8, "", [tag("path", d="M0 4H24", **stroke)]) + visible(name))
        for name, stroke in zip(names, _strokes(len(names)), strict=False)
    )
    return Markup('<p class="legend">{}</p>').format(Markup("").join(entries))


def distinct(series: Mapping[str, Points]) -> dict[str, Points]:
    """Lines that coincide become one, which names all its sites."""
    alike: dict[tuple[tuple[float, float], ...], list[str]] = {}
    for name, points in series.items():
        alike.setdefault(tuple(points), []).append(name)
    return {listed(names): points for points, names in alike.items()}


def _strokes(number: int) -> Iterator[dict[str, object]]:
    styles = zip(_COLOURS, cycle(_DASHES)) if number <= len(_COLOURS) else [(_COLOURS[0], "none")]
    return cycle(
        {"stroke": colour, "stroke_dasharray": dash, "stroke_width": 1.6, "fill": "none"}
        for colour, dash in styles
    )


def _lines(series: Iterable[Points], x: _Axis, y: _Axis, *, dots: bool) -> Iterator[Markup]:
    series = list(series)
    for points, stroke in zip(series, _strokes(len(series)), strict=False):
        path = " ".join(f"{x(across):.1f},{y(up):.1f}" for across, up in points)
        yield tag("polyline", points=path, stroke_linejoin="round", **stroke)
        for across, up in points if dots and len(points) <= _MOST_DOTS else ():
            yield tag("circle", cx=x(across), cy=y(up), r=1.8, fill=stroke["stroke"])


def _frame(x: _Axis, y: _Axis, across: str, up: str) -> Iterator[Markup]:
    for tick in y.ticks:
        yield tag("line", x1=x.start, x2=x.end, y1=y(tick), y2=y(tick), stroke=RULE)
        yield tag("text", f"{tick:.4g}", x=x.start - 6, y=y(tick) + 3.5, text_anchor="end")
    for tick in x.ticks:
        yield tag("text", f"{tick:g}", x=x(tick), y=y.start + 15, text_anchor="middle")
    yield tag("text", across, x=(x.start + x.end) / 2, y=y.start + 30, text_anchor="middle")
    turned = f"translate(10 {(y.start + y.end) / 2:g}) rotate(-90)"
    yield tag("text", up, transform=turned, text_anchor="middle")
