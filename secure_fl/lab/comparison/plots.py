"""A comparison's pictures."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from secure_fl.lab.comparison.statistics import Comparison, Row, grouped, method_order

_ENCRYPTED, _CLEAR = "#0b5cad", "#6b6b6b"
_MARKERS = "osD^vP<X>h"
_NEAR = 5.0
"""Points below the best score that the close-up of a sweep shows."""


def write_plots(comparison: Comparison, out: Path) -> list[Path]:
    split = "test" if comparison.split == "test" else "validation"
    axis = f"{split} {comparison.metric}" + (", synthetic images" if comparison.synthetic else "")
    paths = []
    for name, figure in _figures(comparison.rows, axis):
        paths.append(out / f"{re.sub(r'[^A-Za-z0-9_]+', '-', name)}.png")
        figure.savefig(paths[-1], dpi=120)
    return paths


def _figures(rows: Sequence[Row], axis: str) -> Iterator[tuple[str, Figure]]:
    swept = [row for row in rows if row.fault]
    clean = [row for row in rows if not row.faulty]
    if unswept := [row for row in rows if not row.fault]:
        yield "scores", _scores(unswept, axis)
    for (fault, placement), own in grouped(swept, lambda r: (r.fault, r.placement)).items():
        several = len({len(row.faulty) for row in [*clean, *own]}) > 1
        name = f"faults-{fault}-{placement}"
        if several:
            yield name, _sweep([*clean, *own], f"{fault}, {placement}", axis)
        elif len({row.fault for row in swept}) == 1:
            yield name, _scores(own, axis)
    if len({row.fault for row in swept}) > 1:
        yield "faults", _grid(swept, axis)


def _scores(rows: Sequence[Row], axis: str) -> Figure:
    """Each seed and the mean; beside them, the paired differences and their intervals."""
    references = list(dict.fromkeys(name for row in rows for name in row.against))
    references.sort(key=method_order)
    size = (5.5 + 3 * len(references), 1.6 + 0.32 * len(rows))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, 1 + len(references), sharey=True, squeeze=False)[0]
    for y, row in enumerate(rows):
        colour, seeds = _ENCRYPTED if row.encrypted else _CLEAR, list(row.by_seed.values())
        panels[0].plot(seeds, [y] * len(seeds), "|", color=colour, alpha=0.6, markersize=9)
        panels[0].plot(row.mean, y, "o", color=colour)
        for panel, name in zip(panels[1:], references, strict=True):
            if gap := row.against.get(name):
                panel.plot(gap.interval or [gap.mean] * 2, [y, y], color=colour)
                panel.plot(gap.mean, y, "o", color=colour)
    panels[0].set_yticks(range(len(rows)), [row.method for row in rows])
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    panels[0].set_xlabel(f"{axis}\neach seed, and the mean")
    for panel, name in zip(panels[1:], references, strict=True):
        panel.axvline(0, color="black", linewidth=0.8)
        panel.set_xlabel(f"points above {name}\npaired, with 95% interval")
    for panel in panels:
        panel.grid(alpha=0.25)
    figure.suptitle(f"{rows[0].scenario} (blue: encrypted; grey: in the clear)")
    return figure


def _sweep(rows: Sequence[Row], title: str, axis: str) -> Figure:
    """Score against the number of faulty sites; with a close-up if some method collapses."""
    methods = grouped(sorted(rows, key=lambda r: method_order(r.method)), lambda r: r.method)
    best = max(row.mean for row in rows)
    wide = best - min(row.mean for row in rows) > 3 * _NEAR
    size = (8.5 + 4 * wide, max(4.5, 0.24 * len(methods) + 1))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, 1 + wide, squeeze=False)[0]
    for panel in panels:
        for index, own in enumerate(methods.values()):
            _line(panel, index, sorted(own, key=lambda row: len(row.faulty)))
        panel.set_xticks(sorted({len(row.faulty) for row in rows}))
        panel.set_xlabel("faulty sites")
        panel.grid(alpha=0.25)
    panels[0].set_ylabel(f"honest sites' {axis}")
    panels[0].set_title(f"fault: {title}")
    if wide:
        panels[1].set_ylim(best - _NEAR, best + 0.3)
        panels[1].set_title("close-up of the top")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(
        handles, labels, loc="outside right upper", title="solid: encrypted", handlelength=3
    )
    return figure


def _line(panel: Axes, index: int, rows: Sequence[Row]) -> None:
    palette = [*colormaps["tab10"](range(10)), *colormaps["tab20b"](range(0, 20, 2))]
    panel.plot(
        [len(row.faulty) for row in rows],
        [row.mean for row in rows],
        label=rows[0].method,
        color=palette[index % len(palette)],
        marker=_MARKERS[(index + 3 * (index // len(_MARKERS))) % len(_MARKERS)],
        markerfacecolor=None if rows[0].encrypted else "none",
        linestyle="-" if rows[0].encrypted else "--",
        linewidth=2 if rows[0].encrypted else 1,
    )


def _grid(rows: Sequence[Row], axis: str) -> Figure:
    """Every method in every scenario, shaded by how far it is below the best there."""
    methods = sorted({row.method for row in rows}, key=method_order)
    scenarios = list(dict.fromkeys(row.scenario for row in rows))
    scores = np.full((len(methods), len(scenarios)), np.nan)
    for row in rows:
        scores[methods.index(row.method), scenarios.index(row.scenario)] = row.mean
    below = np.nanmax(scores, axis=0) - scores
    size = (5 + 0.7 * len(scenarios), max(3.5, 2.2 + 0.3 * len(methods)))
    figure = Figure(figsize=size, layout="constrained")
    panel = figure.subplots()
    image = panel.imshow(below, "Oranges", vmin=0, vmax=2 * _NEAR, aspect="auto")
    for y, x in np.argwhere(np.isfinite(scores)):
        colour = "white" if below[y, x] > 1.2 * _NEAR else "black"
        panel.text(x, y, f"{scores[y, x]:.1f}", ha="center", va="center", color=colour, fontsize=9)
    panel.set_xticks(range(len(scenarios)), scenarios, rotation=35, ha="right")
    panel.set_yticks(range(len(methods)), methods)
    panel.set_title(f"honest sites' {axis}")
    figure.colorbar(image, label="points below the column's best", extend="max")
    return figure
