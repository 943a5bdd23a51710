"""`secure-fl plan`: the document by which a study is approved before any training."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from pydantic import JsonValue

from secure_fl import __version__
from secure_fl.audit import disclosure, trust
from secure_fl.audit.approved import PLAN_FILE, PLAN_FORMAT
from secure_fl.audit.cautions import Cautions, cautions, privacy_cautions, sites_by_dp
from secure_fl.audit.disclosure import Exposure, KeyKind, MessageKind
from secure_fl.audit.result import Finding
from secure_fl.audit.traffic import download_bytes, key_bytes, upload_bytes
from secure_fl.audit.trust import Knowledge, Mode
from secure_fl.audit.words import whom
from secure_fl.config.about import AboutConfig
from secure_fl.config.exported import start_warnings
from secure_fl.config.history import START_NOT_COVERED
from secure_fl.config.planning import PLANNED
from secure_fl.config.study import StudyConfig
from secure_fl.errors import InputError
from secure_fl.files.folders import output_folder
from secure_fl.files.records import Record, Versioned, write_record
from secure_fl.merge.table import moments_length
from secure_fl.planning.plan import plan_from
from secure_fl.planning.recipe import TIERS
from secure_fl.planning.scales import is_private
from secure_fl.planning.tally import tally
from secure_fl.privacy.exposure import peers_see
from secure_fl.privacy.guarantee import shared_noise_terms
from secure_fl.privacy.plan import make_plan
from secure_fl.reports.forecast import Forecast, count_patients, forecast, forecast_warnings
from secure_fl.reports.pages import write_page
from secure_fl.reports.policies import CapUse, LocalPolicies, cap_sentence
from secure_fl.storage.home import site_home

PLAN_PAGE = "plan.html"

_EXACT_SURVEY = (
    "Every site sees the survey's total: exact counts of all sites' patients by image size, "
    "spacing, values and the size of each class. A count may be of one unusual patient. To have no "
    "survey, state `image_size`."
)
_CLUSTER: dict[Mode, str] = {
    "run": f"With `secure-fl run`, all sites join one Ray cluster: {trust.SHARED_CLUSTER}. Use "
    "that only within one organisation. Between hospitals, give each site's key in the study, and "
    "use `coordinate` and `join`.",
    "join": "This plan holds if each site starts `secure-fl join` on its own machine. With "
    f"`secure-fl run` instead, {trust.SHARED_CLUSTER}.",
}


class Budget(Record):
    """The planned privacy spending of all sites with the same DP settings."""

    sites: tuple[str, ...]
    epsilon: float
    planned_epsilon: float
    colluders: int | None = None
    """With shared noise, `planned_epsilon` holds if at most so many other sites collude."""
    epsilon_alone: float | None = None
    """With shared noise, the planned epsilon if all the other sites are against this one."""
    delta: float
    noise_multiplier: float
    sample_rate: float
    steps: int
    """Over all rounds."""
    clip_norm: float
    moments_from_patients: int | None


class PlannedTraffic(Record):
    """Bytes of ciphertext in a round. Under `fca_binary` they shrink after the vote."""

    shared_parameters: int
    upload_bytes: dict[str, int]
    download_bytes: int
    key_bytes: int
    """Roughly what the keys add, in each epoch."""


class StudyPlan(Versioned):
    """plan.json."""

    FORMAT = PLAN_FORMAT

    version: int = FORMAT.version
    configuration: str
    """The hash that sites pin."""
    about: AboutConfig
    mode: Mode
    """`join` if the study gives every site's key, and otherwise `run`."""
    made: str
    release: str
    synthetic: tuple[str, ...]
    cohorts: tuple[tuple[str, ...], ...]
    warnings: tuple[Finding, ...]
    who_could_learn: dict[str, str]
    messages: tuple[MessageKind, ...]
    keys: tuple[KeyKind, ...]
    knowledge: tuple[Knowledge, ...]
    exposures: tuple[Exposure, ...]
    budgets: tuple[Budget, ...]
    caps: tuple[CapUse, ...]
    forecast: Forecast | None = None
    traffic: PlannedTraffic | None
    """None if the model was not built."""
    limits: tuple[str, ...]
    settings: dict[str, JsonValue]
    """All that the hash covers."""


def plan(config: StudyConfig, out: Path, patients: int | None = None) -> StudyPlan:
    """Write plan.html and plan.json into `out`. It builds the model.

    Without `patients`, it counts them for the forecast if all the data is on this machine.
    """
    if patients is not None and patients < 1:
        raise InputError("--patients: must be at least 1. Give those of all sites together.")
    if patients is None and forecast(config, None):
        patients = count_patients(config)
    with output_folder(out):
        result = _with_traffic(plan_from_settings(config, patients=patients), config)
        write_record(out / PLAN_FILE, result)
        write_page(out / PLAN_PAGE, **page_context(result, config))
    return result


def page_context(result: StudyPlan, config: StudyConfig) -> dict[str, object]:
    """Return what the template of `PLAN_PAGE` needs."""
    settings = dict(_flattened({**result.settings, "about": None}, ""))
    return {
        "plan": result,
        "config": config,
        "settings": {key: text for key, text in settings.items() if not _is_open(config, key)},
        "hours": config.planning.hours or TIERS[config.planning.device].hours,
        "cap": cap_sentence(result.caps),
    }


def _is_open(config: StudyConfig, key: str) -> bool:
    """Whether the survey may yet change a setting, so that its present value would mislead."""
    stated = any(f"{key}.".startswith(f"{each}.") for each in config.planning.stated)
    return config.needs_survey and key.partition(".")[0] in PLANNED and not stated


def _with_traffic(result: StudyPlan, config: StudyConfig) -> StudyPlan:
    if config.needs_survey:
        plan_from(tally([], config), config)  # Raises if no plan suits what the study states.
        return result
    try:
        return result.model_copy(update={"traffic": _traffic(config)})
    except InputError as error:
        text = f"Traffic is unknown: the model cannot be built here. {error}"
        warning = Finding(level="warning", code="model", text=text)
        return result.model_copy(update={"warnings": (*result.warnings, warning)})


def plan_from_settings(
    config: StudyConfig, home: Callable[[str], Path] = site_home, patients: int | None = None
) -> StudyPlan:
    """Return the plan without its traffic. It builds no model, so no code of the study runs."""
    mode, exposures, local = _mode(config), _exposures(config), LocalPolicies.read(config, home)
    budgets, expected = tuple(_budgets(config)), forecast(config, patients)
    warnings = (*_warnings(config, exposures, local), *forecast_warnings(config, expected))
    return StudyPlan(
        configuration=config.digest().hex(),
        about=config.about,
        mode=mode,
        made=datetime.now(UTC).isoformat(timespec="seconds"),
        release=__version__,
        synthetic=tuple(site.name for site in config.sites if config.rehearsal or site.is_phantom),
        cohorts=config.cohort_members,
        warnings=tuple(Finding(level="warning", code=code, text=text) for code, text in warnings),
        who_could_learn=trust.who_could_learn(
            mode, exposures, "No update: no site sends one.", _bound(config, budgets)
        ),
        messages=_messages(config),
        keys=disclosure.KEYS,
        knowledge=trust.knowledge(mode),
        exposures=exposures,
        budgets=budgets,
        caps=tuple(local.cap_uses()),
        forecast=expected,
        traffic=None,
        limits=trust.limits(mode),
        settings=json.loads(json.dumps(config.agreed())),
    )


def _exposures(config: StudyConfig) -> tuple[Exposure, ...]:
    exchanged = (
        config.summed_cohorts if any(peers_see(config, s) for s in config.site_names) else ()
    )
    return tuple(disclosure.planned_exposure(config, cohort) for cohort in range(len(exchanged)))


def _warnings(config: StudyConfig, exposures: Sequence[Exposure], local: LocalPolicies) -> Cautions:
    dp = {site.name: config.dp_at(site.name) for site in config.sites if site.trains}
    yield "shared_cluster", _CLUSTER[_mode(config)]
    yield from privacy_cautions(exposures, dp, config.site_names)
    yield from (("starting_model", text) for text in start_warnings(config))
    if config.surveys and not is_private(config):
        yield "survey", _EXACT_SURVEY
    if _mode(config) == "run":
        yield from local.unpinned()
    yield from cautions(config, exposures)
    yield from local.not_listed()
    yield from local.uncapped()


def _mode(config: StudyConfig) -> Mode:
    return "join" if all(site.key for site in config.sites) else "run"


def _messages(config: StudyConfig) -> tuple[MessageKind, ...]:
    unsent = set() if config.merge_rule.votes else {"vote"}
    if not config.surveys:
        unsent.add("survey")
    if not config.joint_steps:
        unsent.add("step")
    if not (config.merge_rule.uploads and config.rounds):
        unsent |= {"upload", "decision"}
    unsent |= set() if config.results else {"pooling", "results"}
    unsent |= set() if config.results and config.results.release_model else {"model"}
    return tuple(kind for kind in disclosure.KINDS.values() if kind.type not in unsent)


def _bound(config: StudyConfig, budgets: Sequence[Budget]) -> str:
    """State the weakest guarantee among `budgets`."""
    if not budgets:
        return disclosure.NO_BOUND
    where = whom((site for budget in budgets for site in budget.sites), config.site_names)
    epsilon, delta = max(b.epsilon for b in budgets), max(b.delta for b in budgets)
    start = f" {START_NOT_COVERED}" * bool(start_warnings(config))
    shared = (shared_noise_terms(b.colluders, b.epsilon_alone or 0) for b in budgets if b.colluders)
    text = disclosure.bound(where, f"{epsilon:g}", delta, every_patient=True)
    return " ".join([text, *dict.fromkeys(shared)]) + start


def _budgets(config: StudyConfig) -> Iterator[Budget]:
    for sites in sites_by_dp(config, config.site_names):
        if not (planned := make_plan(config, sites[0])):
            continue
        dp = config.dp_at(sites[0]) if config.shares_noise else None
        yield Budget(
            sites=sites,
            epsilon=planned.epsilon,
            planned_epsilon=planned.planned_epsilon,
            colluders=dp.colluders if dp else None,
            epsilon_alone=planned.epsilon_alone if dp else None,
            delta=planned.delta,
            noise_multiplier=planned.noise_multiplier,
            sample_rate=planned.sample_rate,
            steps=planned.steps * planned.rounds,
            clip_norm=planned.clip_norm,
            moments_from_patients=planned.moments_from_patients,
        )


def _traffic(config: StudyConfig) -> PlannedTraffic:
    # Imported here: torch takes seconds to load.
    from secure_fl.merge.units import find_units
    from secure_fl.models.build import build_network

    network = build_network(config)
    weights = sum(parameter.numel() for parameter in network.shared().values())
    units = len(find_units(network, network.shared()))
    moments = moments_length(units) if config.uploads_moments else 0
    return PlannedTraffic(
        shared_parameters=weights,
        key_bytes=key_bytes(len(config.sites)),
        upload_bytes={s: upload_bytes(config, s, weights, moments) for s in config.site_names},
        download_bytes=download_bytes(config, weights, moments),
    )


def _flattened(settings: Mapping[str, JsonValue], prefix: str) -> Iterator[tuple[str, str]]:
    """Yield each setting that has a value, under its dotted key."""
    for key, value in settings.items():
        if key == "sites" and not prefix and isinstance(value, list):
            sites = (dict(site) for site in value if isinstance(site, dict))
            value = {str(site.pop("name")): site for site in sites}
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None and value != []:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield f"{prefix}{key}", text
