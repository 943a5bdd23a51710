"""A study with every site on this machine. It makes the identities and policies of its sites."""

import os
import time
from pathlib import Path

from secure_fl.config.cohorts import SMALLEST_HIDING_COHORT
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.coordinator.folder import settings_for
from secure_fl.coordinator.run import Engine, conduct
from secure_fl.errors import ConfigError
from secure_fl.federation.progress import Listener, ignore
from secure_fl.federation.transport import Transport
from secure_fl.gate.record import read_run_record
from secure_fl.liveness import Clock
from secure_fl.simulation.hosts import simulated_host
from secure_fl.simulation.in_process import InProcess
from secure_fl.storage.chain import HEAD
from secure_fl.storage.home import IDENTITY, load_identity
from secure_fl.storage.new_identity import create_identity
from secure_fl.storage.policy import Policy
from secure_fl.storage.policy_file import write_policy
from secure_fl.storage.run_state import SITES
from secure_fl.storage.summary import Summary, write_summary


def simulate(
    config: StudyConfig,
    out: Path,
    *,
    resume: bool = False,
    listener: Listener = ignore,
    engine: Engine | None = None,
    clock: Clock = time.monotonic,
) -> Summary:
    """Run `config` in `out`, in this process unless `engine` gives another transport."""
    _require_data(config)
    config = settings_for(out, config, resume=resume)

    def start() -> Transport:
        _furnish(config, out / SITES)
        return engine() if engine else InProcess(simulated_host(out), clock)

    summary = conduct(
        config, out, simulated=True, resume=resume, engine=start, listener=listener, clock=clock
    )
    return _with_withheld_scores(summary, config, out)


def _with_withheld_scores(summary: Summary, config: StudyConfig, out: Path) -> Summary:
    """Under DP no site sends its scores. A simulation holds all their folders, and reads them."""
    sites = dict(summary.sites)
    for name in filter(config.dp_for, config.site_names):
        if results := read_run_record(out / SITES / name).results:
            sites[name] = sites[name].model_copy(update={"metrics": results.scores()})
    if sites != summary.sites:
        write_summary(out, summary := summary.model_copy(update={"sites": sites}))
    return summary


def _require_data(config: StudyConfig) -> None:
    """Refuse a missing data path. Other problems with data are found, and named, at the site."""
    for index, site in enumerate(config.sites):
        if not site.is_phantom and not os.path.lexists(site.data):
            raise ConfigError(
                f"sites[{index}].data: {site.data} does not exist. Give a manifest or a folder, "
                "relative to the configuration file."
            )


def _furnish(config: StudyConfig, homes: Path) -> None:
    roster = {site: _public_key(homes / site) for site in config.site_names}
    for site in config.sites:
        comment = "Made for this simulation, and made again at each resume."
        write_policy(homes / site.name, permissive_policy(config, site, roster), comment)


def _public_key(home: Path) -> str:
    # A site that has signed a journal keeps its key; a lost one is an error, never replaced.
    if (home / IDENTITY).exists() or (home / HEAD).exists():
        return str(load_identity(home).public)
    return create_identity(home)


def permissive_policy(config: StudyConfig, site: SiteConfig, roster: dict[str, str]) -> Policy:
    """Allows exactly this study, and shares metrics."""
    dp, model = config.dp_charged(site.name), config.model
    smallest, absence = (
        min(map(len, config.summed_cohorts), default=1),
        config.absence == "continue",
    )
    if absence:
        smallest = min(smallest, SMALLEST_HIDING_COHORT)
    return Policy(
        site=site.name,
        data=site.data if site.is_phantom else str(Path(site.data).absolute()),
        roster=roster,
        cohorts=config.cohort_members,
        smallest_cohort=smallest,
        require_dp=dp is not None,
        epsilon_cap=dp.epsilon if dp else None,
        delta_cap=dp.delta if dp else 1e-5,
        each_image_is_a_patient=dp is not None and dp.each_image_is_a_patient,
        configurations=(config.digest().hex(),),
        model_code=config.code,
        model_weights=(model.weights,) if model.weights else (),
        share_metrics=True,
        allow_absence=absence,
        shared_noise=config.shares_noise,
    )
