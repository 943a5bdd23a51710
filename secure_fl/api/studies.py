"""Setting a study up, and running it within one organisation."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from secure_fl.api.arguments import (
    DEMO,
    Config,
    Overrides,
    StrPath,
    as_listener,
    as_names,
    as_path,
    as_study,
    silent,
)
from secure_fl.api.results import presenting
from secure_fl.coordinator.explanations import spending_notice
from secure_fl.errors import InputError
from secure_fl.federation.progress import Listener, Notice
from secure_fl.storage.summary import Summary

if TYPE_CHECKING:
    from secure_fl.jobs.check import Check, SiteCheck
    from secure_fl.lab.comparison.statistics import Comparison


def init(
    *data: StrPath,
    out: StrPath = "study.yaml",
    task: Literal["segmentation", "classification", "multilabel"] | None = None,
    dims: Literal[2, 3] | None = None,
    image: str | Sequence[str] = (),
    label: str | Sequence[str] = (),
    patient: str | Sequence[str] = (),
    flips: Literal["none", "left-right", "all"] | None = None,
    classes: Sequence[str] = (),
    sites: Sequence[str] = (),
    device: Literal["cpu", "gpu"] = "cpu",
    epsilon: float | None = None,
    no_dp: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Path:
    """Write a starting configuration with a site for each folder or manifest; return its path.

    With the names of `classes` and `sites` in place of data, it writes a study that configures
    itself. The keywords are the command's flags. If the data leaves one open, the error names it.
    `progress` is given the notes that the command prints, which may name files and patients.
    """
    from secure_fl.data.starter import BETWEEN_HOSPITALS, Answers, write_from_names, write_starter

    if not (data or (classes and sites)):
        raise InputError(
            "no data was named. Give a folder or a manifest for each site, or else both --classes "
            "and --sites."
        )
    if data and (classes or sites):
        raise InputError("--classes and --sites take the place of data. Give one or the other.")
    if no_dp and epsilon is not None:
        raise InputError("--epsilon turns differential privacy on, and --no-dp off. Give one.")
    if len(as_names(sites)) > 1 and epsilon is None and not no_dp:
        epsilon = BETWEEN_HOSPITALS
    target = as_path(out) / "study.yaml" if as_path(out).is_dir() else as_path(out)
    layout = as_names(image), as_names(label), as_names(patient)
    answers = Answers(task, dims, *layout, flips, device, epsilon)
    if not data:
        return write_from_names(as_names(classes), as_names(sites), target, answers)
    return write_starter([as_path(each) for each in data], target, answers, progress or silent)


def check(
    config: Config,
    *,
    out: StrPath | None = None,
    sites: Sequence[str] = (),
    overrides: Overrides | None = None,
    data_only: bool = False,
    progress: "Callable[[SiteCheck], None] | None" = None,
) -> "Check":
    """Look for all that would stop a study. Problems are returned, not raised.

    Each of `sites` that has approved the study on this machine is checked on the data it approved.
    """
    from secure_fl.api.sites import study_at
    from secure_fl.jobs.check import check_study
    from secure_fl.operations.scope import approved_data
    from secure_fl.storage.home import site_home

    names, sheets = as_names(sites), None if out is None else as_path(out)
    study = study_at(names[0], config, overrides)[0] if names else as_study(config, overrides)
    data = approved_data(study, names)
    for site, dataset in data.items():
        study = dataset.applied(study, site)
    return check_study(
        study,
        lambda site: data[site].folder(site_home(site)) if site in data else site_home(site),
        sites=names,
        out=sheets,
        model=not data_only,
        listener=progress or silent,
    )


def simulate(
    config: Config | None = None,
    *,
    out: StrPath,
    overrides: Overrides | None = None,
    resume: bool = False,
    rehearse: bool = False,
    progress: bool | Listener = True,
) -> Summary:
    """Run a study with every site on this machine; without `config`, the synthetic demo.

    `overrides` changes settings by their dotted keys, as in `{"dp.epsilon": 8}`. `rehearse`
    puts generated images in place of each site's data.
    """
    from secure_fl.actors.engines import simulate_study

    study = as_study(DEMO if config is None else config, overrides, rehearse)
    with presenting(as_path(out), listener := as_listener(progress)):
        return simulate_study(study, as_path(out), resume=resume, listener=listener)


def run(
    config: Config,
    *,
    out: StrPath,
    overrides: Overrides | None = None,
    resume: bool = False,
    rehearse: bool = False,
    progress: bool | Listener = True,
) -> Summary:
    """Run a study on the Ray cluster that this machine belongs to, each site on its own node.

    With `rehearse` the sites train on generated images, and touch neither their data nor ledger.
    """
    from secure_fl.actors.engines import run_study

    study, listener = as_study(config, overrides, rehearse), as_listener(progress)
    if notice := spending_notice(study):
        listener(Notice(notice))
    with presenting(as_path(out), listener):
        return run_study(study, as_path(out), resume=resume, listener=listener)


def compare(
    config: Config,
    *,
    out: StrPath,
    methods: Sequence[str] = (),
    seeds: int = 5,
    split: Literal["val", "test"] = "test",
    cohort_sizes: Sequence[int | Literal["all"]] = (),
    faults: Sequence[str] = (),
    faulty: Sequence[int] = (),
    placements: Sequence[Literal["packed", "spread"]] = ("packed",),
    against: Sequence[str] = (),
    overrides: Overrides | None = None,
    progress: bool = True,
) -> "Comparison":
    """Run methods over several seeds on the same splits. Runs already in `out` are kept."""
    from secure_fl.lab.comparison import compare as compare_module

    return compare_module.compare(
        as_study(config, overrides),
        as_path(out),
        methods=as_names(methods),
        seeds=seeds,
        split=split,
        cohort_sizes=cohort_sizes,
        faults=as_names(faults),
        faulty=faulty,
        placements=as_names(placements),
        against=as_names(against),
        progress=partial(print, flush=True) if progress else silent,
    )
