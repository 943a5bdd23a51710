"""Finding, in one pass, everything that would stop a study."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from statistics import mode

from secure_fl.config.exported import start_warnings
from secure_fl.config.job_limits import require_round_length
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.cases import Concerns
from secure_fl.data.formats.channel_names import order_clashes
from secure_fl.data.labels.label_clashes import between_sites
from secure_fl.data.measure import preview_of
from secure_fl.data.prepare.units import compare_units
from secure_fl.data.prepare.views import compare_views, usual_view
from secure_fl.data.report import SHEET, SiteCheck, check_site
from secure_fl.data.survey import Survey
from secure_fl.errors import InputError
from secure_fl.jobs.estimate import Estimate, estimate
from secure_fl.planning.apart import stands_apart
from secure_fl.planning.complete import completed
from secure_fl.planning.plan import explained, plan_from
from secure_fl.planning.tally import tally

__all__ = ["Check", "SiteCheck", "check_study"]


@dataclass(frozen=True, repr=False)
class Check:
    """What `check` found."""

    sites: tuple[SiteCheck, ...]
    study_problems: tuple[str, ...]
    """Problems with the model or its settings."""
    study_warnings: tuple[str, ...]
    config: StudyConfig
    """The study that was checked. If it has no `image_size`, the checked data alone planned it."""
    estimates: Mapping[str, Estimate] = field(default_factory=dict)
    """For each site that trains, if its data could be read and its step taken."""
    planned: tuple[tuple[str, str, str], ...] = ()
    """Each setting that was so planned, with its value and its reason."""

    @property
    def problems(self) -> tuple[str, ...]:
        """Everything that would stop the study; empty if it can run."""
        of_sites = (f"{site.name}: {text}" for site in self.sites for text in site.problems)
        return (*of_sites, *self.study_problems)


def _try_training(
    config: StudyConfig, surveys: Mapping[str, Survey], concerns: Concerns
) -> dict[str, Estimate]:
    """Take a step for each site that would train differently from the ones before it."""
    from secure_fl.jobs.trial_step import try_training

    costs, estimates, found = {}, {}, Concerns()
    for name, survey in surveys.items():
        site = config.site(name)
        device = config.resources_at(site.name).wanted_device
        if (kind := (config.dp_at(name), device, site.annotates, site.trains)) not in costs:
            costs[kind] = try_training(config, site, found)
        if (cost := costs[kind]) and survey.entries:
            estimates[name] = estimate(config, site, survey, cost)
    concerns.problems += dict.fromkeys(found.problems)
    concerns.warnings += dict.fromkeys(found.warnings)
    return estimates


def _with_size_checks(config: StudyConfig, report: SiteCheck) -> SiteCheck:
    """Add what depends on the number of training images and patients."""
    try:
        if not (config.dp_at(report.name) and report.patients.get("train")):
            require_round_length(config.training, report.images.get("train", 0))
            return report
        from secure_fl.privacy.plan import make_plan

        plan = make_plan(config, report.name, report.patients["train"])
    except InputError as error:
        return replace(report, problems=(*report.problems, str(error)))
    return replace(report, warnings=(*report.warnings, *(plan.notes if plan else ())))


def _shared_images(digests: dict[str, set[str]]) -> Iterator[str]:
    for one, other in combinations(digests, 2):
        if count := len(digests[one] & digests[other]):
            yield (
                f"{one} and {other} share {count} image(s), so one may be tested on what the "
                "other trained on. Give each its own data, or its own `part`"
            )


def _preview(
    config: StudyConfig, sites: Sequence[SiteConfig]
) -> tuple[StudyConfig, tuple[tuple[str, str, str], ...], dict[str, list[str]]]:
    """Plan as the survey would if these were the only sites, and say which of them stand apart."""
    own = {}
    for site in [site for site in sites if site.trains] or sites:
        with suppress(InputError):  # `check_site` reports it.
            own[site.name] = preview_of(config, site)
    total = sum(own.values(), tally([], config))
    apart = {name: stands_apart(total, vector, config) for name, vector in own.items()}
    return completed(config, plan_from(total, config)), tuple(explained(total, config)), apart


def check_study(
    config: StudyConfig,
    home: Callable[[str], Path],
    *,
    sites: Sequence[str] = (),
    out: Path | None = None,
    model: bool = True,
    listener: Callable[[SiteCheck], None] = lambda _: None,
) -> Check:
    """Check the named sites, by default all. `home` gives a site's long-lived folder.

    It writes the contact sheets into that folder or else `out/NAME`.
    """
    if unknown := [name for name in sites if name not in config.site_names]:
        raise InputError(
            f"{unknown[0]!r} is not a site. Use one of: {', '.join(config.site_names)}"
        )
    chosen = [site for site in config.sites if not sites or site.name in sites]
    config, planned, apart = _preview(config, chosen) if config.needs_survey else (config, (), {})
    reports, surveys = [], {}
    orders: dict[tuple[str, ...], str] = {}
    for site in chosen:
        sheet = (out / site.name if out else home(site.name)) / SHEET
        report, survey = check_site(config, site, home(site.name), sheet)
        surveys[site.name] = survey
        if survey.entries and not config.channel_names:
            orders.setdefault(survey.entries[0].origin.channels, site.name)
        report = replace(report, warnings=(*report.warnings, *apart.get(site.name, ())))
        reports.append(_with_size_checks(config, report))
        listener(reports[-1])
    digests = {name: {e.digest for e in own.entries if e.digest} for name, own in surveys.items()}
    uses = {name: survey.value_use for name, survey in surveys.items()}
    study = Concerns(warnings=[*_shared_images(digests), *_never_learnt(config)])
    study.warnings += start_warnings(config)
    study.problems += order_clashes(orders)
    # A site has compared its own images, so its usual units stand for it.
    stated = {n: [e.origin.units for e in s.entries if e.origin.units] for n, s in surveys.items()}
    compare_units({mode(own): n for n, own in stated.items() if own}, config.preprocessing, study)
    views = {n: usual_view([e.origin.view for e in s.entries]) for n, s in surveys.items()}
    compare_views(views, "sites", len(config.image_size), study)
    between_sites(uses, config.classes, study)
    estimates = _try_training(config, surveys, study) if model and config.rounds else {}
    problems, warnings = tuple(study.problems), tuple(study.warnings)
    return Check(tuple(reports), problems, warnings, config, estimates, planned)


def _never_learnt(config: StudyConfig) -> Iterator[str]:
    """Yield a warning for each output that no training site labels."""
    outputs = config.outputs
    taught = {i for site in config.sites if site.trains for i in outputs.annotated(site.annotates)}
    for index in sorted(set(outputs.annotated(None)) - taught) if config.rounds else ():
        yield (
            f"no site that trains has {outputs.names[index]!r} in its `annotates`, so no model "
            "will learn it, and what one predicts of it means nothing"
        )
