"""Turns a matplotlib figure into SVG that a page can hold: no file, font or script is fetched."""

import io
import threading
from collections.abc import Callable

from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

INK, FAINT, RULE = "#1c2733", "#5b6875", "#dde3e9"

_POINTS_AN_INCH = 72
_STYLE = {
    # Text stays text: it can be searched and copied, and a `$` in it starts no formula.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "svg.hashsalt": "secure-fl",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "text.color": INK,
    "axes.labelcolor": FAINT,
    "axes.formatter.useoffset": False,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{f"{axis}tick.labelcolor": FAINT for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    "grid.color": RULE,
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
# Matplotlib's style is global, and the console fills pages in several threads.
_DRAWING = threading.Lock()

Draw = Callable[[Figure], object]


def svg_file(width: float, height: float, draw: Draw) -> str:
    """Return the text of an SVG file. Sizes, of fonts too, are in the page's pixels."""
    # "default" first, so that the user's matplotlibrc changes nothing.
    with _DRAWING, style.context(["default", _STYLE]), io.StringIO() as text:
        figure = Figure(figsize=(width / _POINTS_AN_INCH, height / _POINTS_AN_INCH))
        draw(figure)
        figure.savefig(text, format="svg", metadata=_NO_METADATA)
        return text.getvalue()


def inline_svg(width: float, height: float, label: str, draw: Draw) -> Markup:
    """Return an `<svg>` element for an HTML page, with `label` for screen readers."""
    _, content = svg_file(width, height, draw).partition("<svg")[2].split(">", 1)
    start = (
        '<svg viewBox="0 0 {0:g} {1:g}" width="{0:g}" height="{1:g}" role="img" aria-label="{2}">'
    )
    return Markup(start).format(width, height, label) + Markup(content)


def axes_at(figure: Figure, left: float, top: float, width: float, height: float) -> Axes:
    """Add axes at a place given in pixels from the figure's top left corner."""
    across, up = figure.get_size_inches() * _POINTS_AN_INCH
    return figure.add_axes((left / across, 1 - (top + height) / up, width / across, height / up))
