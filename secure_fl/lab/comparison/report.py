"""A comparison as Markdown tables, which also read well on a terminal."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from secure_fl.files.atomic import write_atomically
from secure_fl.files.records import write_record
from secure_fl.lab.comparison.statistics import (
    Comparison,
    Difference,
    Rate,
    Row,
    grouped,
    method_order,
)

REPORT = "compare.md"


def write_report(comparison: Comparison, out: Path) -> None:
    from secure_fl.lab.comparison.plots import write_plots

    write_record(out / "compare.json", comparison)
    pictures = "".join(f"\n![{path.stem}]({path.name})\n" for path in write_plots(comparison, out))
    write_atomically(out / REPORT, (markdown(comparison, by_site=True) + pictures).encode())


def markdown(comparison: Comparison, *, by_site: bool = False) -> str:
    split = "test" if comparison.split == "test" else "validation"
    parts = [
        f"# {comparison.metric.capitalize()} at the honest sites, on {split} patients",
        "In points. SD is over seeds. Differences are paired by seed, with 95% intervals."
        + " Images are synthetic: scores say nothing about real patients." * comparison.synthetic,
    ]
    for scenario, rows in grouped(comparison.rows, lambda row: row.scenario).items():
        faulty = f" ({', '.join(rows[0].faulty)})" if rows[0].faulty else ""
        parts += [f"## {scenario[0].upper()}{scenario[1:]}{faulty}", _table(map(_scores, rows))]
        if judged := [row for row in rows if row.errors]:
            parts += [
                "Decisions, after round 1 unless said otherwise:",
                _table(map(_errors, judged)),
            ]
        if by_site:
            parts += _by_site(rows)
    sweeps = grouped(
        (r for r in comparison.rows if r.fault), lambda r: (len(r.faulty), r.placement)
    )
    for (count, placement), rows in sweeps.items():
        if len({row.fault for row in rows}) > 1:
            methods = grouped(
                sorted(rows, key=lambda r: method_order(r.method)), lambda r: r.method
            )
            parts += [f"## All kinds of fault: {count} faulty, {placement}"]
            parts += [_table(map(_over_kinds, methods.values()))]
    return "\n\n".join(parts) + "\n"


def _scores(row: Row) -> dict[str, str]:
    return {
        "method": row.method,
        "encrypted": "yes" if row.encrypted else "no",
        "seeds": str(len(row.by_seed)),
        "mean": f"{row.mean:.2f}",
        "SD": "" if row.spread is None else f"{row.spread:.2f}",
        "accuracy": "" if row.accuracy is None else f"{row.accuracy:.2f}",
        "worst site": f"{row.by_site[row.worst_site]:.2f} {row.worst_site}",
        **{f"vs {name}": _difference(gap, len(row.by_seed)) for name, gap in row.against.items()},
    }


def _difference(gap: Difference, seeds: int) -> str:
    interval = " [{:+.2f}, {:+.2f}]".format(*gap.interval) if gap.interval else ""
    return f"{gap.mean:+.2f}{interval}" + (f" n={gap.seeds}" if gap.seeds < seeds else "")


def _rate(rate: Rate) -> str:
    return f"{rate.wrong / rate.of:.1%} of {rate.of}" if rate.of else ""


def _errors(row: Row) -> dict[str, str]:
    errors, share = row.errors, row.screening_share
    return {
        "method": row.method,
        "faulty accepted": _rate(errors.false_acceptance) if errors else "",
        "honest rejected": _rate(errors.false_rejection) if errors else "",
        "honest rejected in round 1": _rate(errors.first_round_false_rejection) if errors else "",
        "screening's share of CPU": "" if share is None else f"{share:.0%}",
    }


def _by_site(rows: Sequence[Row]) -> list[str]:
    scores = [{"method": r.method, **{s: f"{v:.2f}" for s, v in r.by_site.items()}} for r in rows]
    parts = ["By site:", _table(scores)]
    for field, title in (
        ("false_rejection_by_sender", "Honest candidates rejected, by a site that was in them:"),
        ("false_rejection_by_judge", "Honest candidates rejected, by who judged:"),
        ("false_acceptance_by_judge", "Faulty candidates accepted, by who judged:"),
    ):
        rates = {row.method: getattr(row.errors, field) for row in rows if row.errors}
        lines = [{"method": m, **{s: _rate(r) for s, r in own.items()}} for m, own in rates.items()]
        if lines := [line for line in lines if len(line) > 1]:
            parts += [title, _table(lines)]
    return parts


def _over_kinds(rows: Sequence[Row]) -> dict[str, str]:
    cells = {"method": rows[0].method, "kinds": str(len(rows))}
    cells["mean"] = f"{np.mean([row.mean for row in rows]):.2f}"
    for name in dict.fromkeys(name for row in rows for name in row.against):
        gaps = {row.fault: row.against[name].mean for row in rows if name in row.against}
        worst = min(gaps, key=gaps.__getitem__)
        cells[f"vs {name}"] = f"{np.mean(list(gaps.values())):+.2f}"
        cells[f"vs {name}, at worst"] = f"{gaps[worst]:+.2f} {worst}"
    return cells


def _table(rows: Iterable[Mapping[str, str]]) -> str:
    """Columns that are empty throughout are left out."""
    listed = list(rows)
    fullest_first = sorted(listed, key=len, reverse=True)
    names = dict.fromkeys(name for row in fullest_first for name in row)
    columns = [[name, *(row.get(name, "") for row in listed)] for name in names]
    columns = [column for column in columns if any(column[1:])]
    widths = [max(3, *map(len, column)) for column in columns]
    head, *body = zip(*columns, strict=True)
    lines = [head, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
