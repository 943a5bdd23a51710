"""From the figures that the sites have signed to results with names and intervals."""

import math
from collections import defaultdict
from statistics import fmean
from typing import Any

from secure_fl.config.history import LABELS_DISAGREE
from secure_fl.config.results import ResultsConfig, scope_of
from secure_fl.config.study import StudyConfig
from secure_fl.planning.complete import unplanned
from secure_fl.results import intervals, sums
from secure_fl.results.noised import Drafts, noised_cells
from secure_fl.results.patients import common_classes
from secure_fl.results.report import Cell, Group, Population, Results, Round
from secure_fl.results.sums import Estimate, Figures


def compose(
    config: StudyConfig, figures: Figures, run: str, warnings: tuple[str, ...] = ()
) -> Results:
    wanted, names = config.results or ResultsConfig(), config.outputs.names
    drafts, counts = (noised_cells if figures.noised else _exact_cells)(config, figures)
    cells = {number: _cell(config, drafts, number) for number, index in drafts if index is None}
    columns = sums.columns_of(scope_of(config), figures.values)
    classes = (
        dict(zip(names, columns.pop(0), strict=False)) if config.task == "classification" else {}
    )
    subgroups = {
        column: dict(zip(values, numbers, strict=False))
        for column, values, numbers in zip(wanted.subgroups, figures.values, columns, strict=True)
    }
    sides = ("test", "development") if config.rounds or wanted.of_run else ("test",)
    epsilons = [dp.epsilon for site in config.sites if (dp := site.dp or config.dp)]
    points = zip(figures.curves[::2], figures.curves[1::2], strict=True)
    if figures.at_fault:
        doubted = (
            f"Warning: {figures.at_fault} of these sites found that their labels or weights "
            f"disagree with their peers' (`{LABELS_DISAGREE}`), so their scores may mislead."
        )
        warnings = doubted, *warnings
    return Results(
        version=Results.FORMAT.version,
        run=run,
        study=unplanned(config).digest().hex(),
        title=config.about.title,
        task=config.task,
        sites=config.site_names,
        synthetic=config.rehearsal or any(site.is_phantom for site in config.sites),
        rounds=config.rounds,
        of_run=wanted.of_run,
        epsilon=max(epsilons, default=None),
        scored_classes=tuple(names[index] for index in common_classes(config)),
        warnings=warnings,
        overall=cells.get(0),
        subgroups={c: {v: cells.get(n) for v, n in own.items()} for c, own in subgroups.items()},
        population={
            side: Population(
                patients=known.get(0),
                classes={name: known.get(number) for name, number in classes.items()},
                subgroups={
                    c: {v: known.get(n) for v, n in own.items()} for c, own in subgroups.items()
                },
            )
            for side, known in zip(sides, counts, strict=False)
        },
        curves=tuple(
            Round(round=number, validation_score=score, validation_loss=loss)
            for number, (score, loss) in enumerate(points, 1)
        ),
    )


def _exact_cells(config: StudyConfig, figures: Figures) -> tuple[Drafts, list[dict[int, int]]]:
    measures, tested = scope_of(config).measures, figures.patients[0]
    score = "dice" if config.outputs.per_pixel else "accuracy"
    columns = sums.columns_of(scope_of(config), figures.values)
    by_class = columns[0] if config.task == "classification" else ()
    drafts: Drafts = defaultdict(dict)
    drafts |= {(cell, None): {"patients": n} for cell, n in tested.items() if cell not in by_class}
    for cell, number, estimate in figures.scores:
        measure, index = measures[number]
        name = {"score": score, "global": "global_model"}.get(measure, measure)
        draft = drafts[cell, index]
        draft |= {name: estimate.mean, f"{name}_interval": _interval(config, name, estimate)}
        if measure == "sensitivity" and by_class and index is not None and cell == 0:
            draft["patients"] = tested[by_class[index]]
        elif "patients" not in draft and measure != "specificity":
            draft["patients"] = estimate.patients
            draft |= {} if estimate.patients == tested[cell] else {"at_least": True}
        elif estimate.patients != draft.get("patients"):
            draft.setdefault("patients_by_measure", {})[name] = estimate.patients
    for index, estimate in figures.auc:
        drafts[0, index] |= {"auc": estimate.mean, "auc_interval": intervals.of_auc(estimate)}
    for index, images, predicted, observed in figures.calibration:
        group = Group(images=images, predicted=predicted, observed=observed)
        drafts[0, index].setdefault("calibration", []).append(group)
    return {key: each for key, each in drafts.items() if "patients" in each}, [*figures.patients]


def _interval(config: StudyConfig, name: str, estimate: Estimate) -> intervals.Ends:
    if name in ("gain", "hd95"):
        return intervals.of_mean(estimate, *((-1, 1) if name == "gain" else (0, math.inf)))
    return (intervals.of_mean if config.outputs.per_pixel else intervals.of_share)(estimate)


def _cell(config: StudyConfig, drafts: Drafts, number: int) -> Cell:
    outputs, draft = config.outputs, drafts[number, None]
    own = {outputs.names[i]: drafts.get((number, i)) for i in outputs.annotated(None)}
    if number and not any(own.values()):
        return Cell(**draft)
    by_class = {name: Cell(**each) if each else None for name, each in own.items()}
    means = _over_classes(config, list(own.values())) if number == 0 else {}
    return Cell(**means | draft, by_class=by_class)


def _over_classes(config: StudyConfig, classes: list[dict[str, Any] | None]) -> dict[str, Any]:
    """Means over the classes, of each measure that none of them withholds."""
    sources = {"dice": "dice", "auc": "auc"}
    sources |= {"balanced_accuracy": "sensitivity"} if config.task == "classification" else {}
    values: dict[str, list[Any]] = {
        name: [(each or {}).get(key) for each in classes] for name, key in sources.items()
    }
    means = {name: round(fmean(own), 6) for name, own in values.items() if None not in own}
    if "auc" in means and config.task == "classification" and len(classes) == 2 and classes[1]:
        # Two classes have one AUC between them.
        return means | {key: classes[1][key] for key in ("auc", "auc_interval")}
    return means
