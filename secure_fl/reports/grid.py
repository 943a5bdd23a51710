"""The picture of who accepted which cohort in each round."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from secure_fl.audit.decisions import CohortHistory
from secure_fl.audit.words import shortened
from secure_fl.reports.charts import FAINT, FONT, INK, RULE, svg, tag

_ACCEPTED, _REJECTED, _ALARM = "#a9d3cc", "#c2410c", "#9a3412"
_WIDE, _ROW, _HEADING, _FOOT = 688, 14, 20, 22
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


def panels(cohorts: Sequence[CohortHistory]) -> list[Markup]:
    """One picture for each cohort, so that a page can break between them."""
    return [picture for picture, _, _ in _drawn(cohorts)]


def key() -> Markup:
    parts, x = [], 0.0
    for text, value in (("accepted", 1.0), ("rejected", 0.0), ("no sum", None)):
        parts += [_cell(x, 2, _ROW, value), tag("text", text, x=x + 18, y=12)]
        x += 76
    parts.append(
        tag("text", "Blank: no decision. Rows are the judges, columns the rounds.", x=x, y=12)
    )
    return svg(_WIDE, 18, "Key", parts)


def standalone(cohorts: Sequence[CohortHistory]) -> str:
    """The whole picture, with its warnings, as the text of an SVG file."""
    title = "Who accepted which cohort in each round"
    parts, x, y = [tag("text", title, y=14, font_size=15, font_weight=600, fill=INK)], 0.0, 24.0
    for cohort in (cohort for cohort in cohorts if cohort.kept_being_rejected):
        for line in textwrap.wrap(cohort.warning, 110):
            y += 15
            parts.append(tag("text", line, y=y - 4, font_size=12, fill=_ALARM))
    parts.append(tag("g", key(), transform=f"translate(0 {y + 6:g})"))
    y, bottom = y + 34, y + 34
    for picture, width, height in _drawn(cohorts):
        x, y = (0, bottom) if x + width > _WIDE else (x, y)
        parts.append(tag("g", picture, transform=f"translate({x:g} {y:g})"))
        x, bottom = x + width, max(bottom, y + height)
    paper = tag("rect", width="100%", height="100%", fill="#fff")
    content = paper + tag("g", Markup("").join(parts), transform="translate(16 16)")
    shape = {"width": _WIDE + 32, "height": bottom + 24, "font_family": FONT}
    return f"{tag('svg', content, xmlns='http://www.w3.org/2000/svg', **shape)}\n"


def _drawn(cohorts: Sequence[CohortHistory]) -> Iterator[tuple[Markup, float, float]]:
    rounds = max((r for cohort in cohorts for r in (*cohort.accepted, *cohort.skipped)), default=0)
    judged = (site for cohort in cohorts for bits in cohort.accepted.values() for site in bits)
    members = [site for cohort in cohorts for site in cohort.sites]
    place = {site: index for index, site in enumerate(dict.fromkeys(members))}
    judges = sorted(set(judged), key=lambda site: (place.get(site, len(place)), site))
    wanted = [_detail(cohort, judges) for cohort in cohorts]
    if len(judges) * len(cohorts) > _MOST_ROWS:
        wanted = [_overview(cohorts), *(panel for panel in wanted if panel.alarming)]
    for panel in wanted if rounds else ():
        yield _draw(panel, rounds, alone=len(wanted) == 1)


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


def _draw(panel: _Panel, rounds: int, *, alone: bool) -> tuple[Markup, float, float]:
    left = 12 + 5.8 * min(_LONGEST_LABEL, max(map(len, panel.rows)))
    width = _WIDE // 2 if left + 10 * rounds + 16 <= _WIDE // 2 and not alone else _WIDE
    step = min(28.0, (width - left - 16) / rounds)
    heading = shortened(panel.title, width // 6)
    colour = _ALARM if panel.alarming else INK
    parts = [tag("text", heading, y=12, font_size=11, font_weight=600, fill=colour)]
    for index, (label, row) in enumerate(panel.rows.items()):
        y = _HEADING + index * _ROW
        name = shortened(label, _LONGEST_LABEL)
        parts.append(tag("text", name, x=left - 6, y=y + 10, text_anchor="end"))
        parts += [_cell(left + (r - 1) * step, y, step, value) for r, value in row.items()]
    foot, every = _HEADING + len(panel.rows) * _ROW, _every(step)
    for round_ in range(every, rounds + 1, every):
        x = left + (round_ - 0.5) * step - 1
        parts.append(tag("text", round_, x=x, y=foot + 10, text_anchor="middle", font_size=9))
    return svg(width, foot + _FOOT, panel.title, parts), width, foot + _FOOT


def _every(step: float) -> int:
    least = math.ceil(16 / step)
    return next((n for n in (1, 2, 5, 10, 20, 50, 100) if n >= least), least)


def _cell(x: float, y: float, step: float, accepted: float | None) -> Markup:
    width, height = step - min(2, step / 5), _ROW - 2
    box = {"x": x, "y": y, "width": width}
    middle = f"M{x + width / 2:.1f} {y + height / 2:.1f}"
    if accepted is None:
        dash = tag("path", d=f"{middle}m-2.5 0h5", stroke=FAINT)
        return tag("rect", **box, height=height, fill=RULE) + dash * (width >= 7)
    cell = tag("rect", **box, height=height, fill=_ACCEPTED if accepted else _REJECTED)
    if 0 < accepted < 1:
        return cell + tag("rect", **box, height=height * (1 - accepted), fill=_REJECTED)
    cross = tag("path", d=f"{middle}m-2.5-2.5l5 5m0-5l-5 5", stroke="#fff", stroke_width=1.3)
    return cell + cross * (not accepted and width >= 7)
