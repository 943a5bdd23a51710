"""The picture of who accepted which cohort in each round."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator
from numpy import array

from secure_fl.audit.decisions import CohortHistory
from secure_fl.audit.words import shortened
from secure_fl.reports.drawing import FAINT, INK, RULE, axes_at, inline_svg, svg_file

COLOURS = {"accepted": "#a9d3cc", "rejected": "#c2410c", "no sum": RULE}
KEY = "Blank: no decision. Rows are the judges, columns the rounds."

_ALARM = "#9a3412"
_WIDE, _ROW, _HEADING, _FOOT, _MARGIN, _LINE = 688, 14, 20, 22, 16, 15
_WIDEST_CELL, _NARROWEST_MARKED_CELL, _GAP = 28, 9, 0.07
_LONGEST_LABEL = 22
# Beyond this many rows in all, one row stands for a cohort, and shows its share of acceptances.
_MOST_ROWS = 160

_Row = Mapping[int, float | None]
"""For each round, the share of judges that accepted; None if there was no sum."""


@dataclass(frozen=True)
class _Panel:
    title: str
    rows: Mapping[str, _Row]
    alarming: bool = False

    @property
    def left(self) -> float:
        """The room that the rows' labels need."""
        return 12 + 5.8 * min(_LONGEST_LABEL, max(map(len, self.rows)))

    @property
    def height(self) -> float:
        return _HEADING + len(self.rows) * _ROW + _FOOT


def panels(cohorts: Sequence[CohortHistory]) -> list[Markup]:
    """Draw one picture for each cohort, so that a page can break between them."""
    wanted, rounds, pictures = _panels(cohorts), _last_round(cohorts), []
    for panel in wanted:
        halved = len(wanted) > 1 and panel.left + 10 * rounds + _MARGIN <= _WIDE // 2
        width = _WIDE // 2 if halved else _WIDE
        draw = partial(_draw, panel=panel, rounds=rounds, left=0, top=0, width=width)
        pictures.append(inline_svg(width, panel.height, panel.title, draw))
    return pictures


def standalone(cohorts: Sequence[CohortHistory]) -> str:
    """Return all panels, with their key and warnings, as the text of an SVG file."""
    wanted, rounds = _panels(cohorts), _last_round(cohorts)
    warnings = [cohort.warning for cohort in cohorts if cohort.kept_being_rejected]
    lines = [line for warning in warnings for line in textwrap.wrap(warning, 110)]
    key_top = _MARGIN + 26 + _LINE * len(lines)
    *tops, bottom = accumulate((panel.height for panel in wanted), initial=key_top + 30.0)

    def draw(figure: Figure) -> None:
        head = axes_at(figure, _MARGIN, 0, _WIDE, key_top + _ROW)
        head.set(xlim=(0, _WIDE), ylim=(key_top + _ROW, 0), xticks=(), yticks=())
        head.text(
            0, _MARGIN + 14, "Who accepted which cohort in each round", size=15, weight="bold"
        )
        for number, line in enumerate(lines):
            head.text(0, _MARGIN + 34 + _LINE * number, line, size=12, color=_ALARM)
        for number, (name, colour) in enumerate(COLOURS.items()):
            head.broken_barh([(76 * number, 12)], (key_top + 1, 12), facecolor=colour)
            head.text(76 * number + 18, key_top + 11, name, color=FAINT)
        head.text(76 * len(COLOURS), key_top + 11, KEY, color=FAINT)
        for panel, top in zip(wanted, tops, strict=True):
            _draw(figure, panel, rounds, _MARGIN, top, _WIDE)

    return svg_file(_WIDE + 2 * _MARGIN, bottom + _MARGIN, draw)


def _last_round(cohorts: Sequence[CohortHistory]) -> int:
    return max((r for cohort in cohorts for r in (*cohort.accepted, *cohort.skipped)), default=0)


def _panels(cohorts: Sequence[CohortHistory]) -> list[_Panel]:
    if not _last_round(cohorts):
        return []
    judged = (site for cohort in cohorts for bits in cohort.accepted.values() for site in bits)
    members = [site for cohort in cohorts for site in cohort.sites]
    place = {site: index for index, site in enumerate(dict.fromkeys(members))}
    judges = sorted(set(judged), key=lambda site: (place.get(site, len(place)), site))
    details = [_detail(cohort, judges) for cohort in cohorts]
    if len(judges) * len(cohorts) > _MOST_ROWS:
        return [_overview(cohorts), *(panel for panel in details if panel.alarming)]
    return details


def _detail(cohort: CohortHistory, judges: Sequence[str]) -> _Panel:
    silent: _Row = dict.fromkeys(cohort.skipped)
    rows = {
        judge: {**silent, **{r: float(b[judge]) for r, b in cohort.accepted.items() if judge in b}}
        for judge in judges
    }
    return _Panel(cohort.title, rows or {"": silent}, bool(cohort.kept_being_rejected))


def _overview(cohorts: Sequence[CohortHistory]) -> _Panel:
    rows: dict[str, dict[int, float | None]] = {}
    for cohort in cohorts:
        shares = {r: sum(bits.values()) / len(bits) for r, bits in cohort.accepted.items()}
        row = rows.setdefault(f"cohort {cohort.cohort}", {})
        row.update({**dict.fromkeys(cohort.skipped), **shares})
    return _Panel("All cohorts: each cell is split by the share of sites that accepted", rows)


def _draw(figure: Figure, panel: _Panel, rounds: int, left: float, top: float, width: int) -> None:
    cell, rows = min(_WIDEST_CELL, (width - panel.left - _MARGIN) / rounds), len(panel.rows)
    axes = axes_at(figure, left + panel.left, top + _HEADING, cell * rounds, rows * _ROW)
    axes.set(xlim=(0.5, rounds + 0.5), ylim=(rows - 0.5, -0.5))
    axes.set_yticks(range(rows), [shortened(label, _LONGEST_LABEL) for label in panel.rows])
    ticks = MaxNLocator(
        max(1, int(cell * rounds) // 26), integer=True, min_n_ticks=1, steps=[1, 2, 5]
    )
    axes.xaxis.set_major_locator(ticks)
    axes.annotate(
        shortened(panel.title, width // 6),
        (-panel.left, rows * _ROW + 7),
        xycoords="axes points",
        size=11,
        weight="bold",
        color=_ALARM if panel.alarming else INK,
    )
    _cells(axes, panel, marked=cell >= _NARROWEST_MARKED_CELL)


def _cells(axes: Axes, panel: _Panel, *, marked: bool) -> None:
    """Colour each cell. The marks tell the kinds apart on a grey printer."""
    cells = [(x, y, s) for y, row in enumerate(panel.rows.values()) for x, s in row.items()]
    silent = [(x, y, 1.0) for x, y, share in cells if share is None]
    rejected = [(x, y, 1 - share) for x, y, share in cells if share is not None and share < 1]
    _fill(axes, [(x, y, 1.0) for x, y, share in cells if share], COLOURS["accepted"])
    _fill(axes, rejected, COLOURS["rejected"])
    _fill(axes, silent, COLOURS["no sum"])
    for boxes, marker, colour in ((rejected, "x", "white"), (silent, "_", FAINT)):
        if marked and (centres := [(x, y) for x, y, share in boxes if share == 1]):
            axes.plot(*zip(*centres, strict=True), marker, color=colour, markersize=5)


def _fill(axes: Axes, boxes: Sequence[tuple[int, int, float]], colour: str) -> None:
    """Fill a share of each cell, from its top. A single path keeps a large study's page small."""
    half = 0.5 - _GAP
    corners = [
        [
            (x + dx, y - half + dy * share)
            for dx, dy in ((-half, 0), (half, 0), (half, 2 * half), (-half, 2 * half))
        ]
        for x, y, share in boxes
    ]
    if corners:
        path = Path.make_compound_path_from_polys(array(corners))
        axes.add_artist(PathPatch(path, facecolor=colour, linewidth=0, snap=False))
