"""A run's settings, as a site keeps them in site.json and in its journal."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.plan import Plan
from secure_fl.config.planning import PlanningConfig
from secure_fl.config.study import StudyConfig
from secure_fl.crypto.identity import BadSignature, PublicKey
from secure_fl.federation import vouchers
from secure_fl.federation.codes import Refusal
from secure_fl.federation.pinned import pin
from secure_fl.federation.recorder import Recorder
from secure_fl.federation.steps import OpenSite
from secure_fl.gate.admission import with_own_paths
from secure_fl.gate.record import RECORD, read_run_record
from secure_fl.planning.complete import completed, unplanned
from secure_fl.planning.plan import plan_from
from secure_fl.storage.place import RunPlace
from secure_fl.storage.policy import Policy
from secure_fl.storage.site_state import begun_in, read_site_state, run_hashes, write_site_state


def as_approved(config: StudyConfig, folder: Path) -> StudyConfig:
    """Return the study that needs the operator's approval, which covers the plan of its survey."""
    plan = config.planning.plan
    if plan is None or ((begun := begun_in(folder)) and not begun.config.needs_survey):
        return config
    if _own_plan(folder) in (None, plan) and (approved := unplanned(config)).needs_survey:
        return approved
    raise Refusal("protocol", "The settings are not those that the survey gave.")


def require_vouchers(
    config: StudyConfig, policy: Policy, place: RunPlace, signed: Mapping[str, str]
) -> None:
    """A site without the survey's total reads no data under a plan that two sites have not signed.

    Of two sites, the other one is the only witness that there can be.
    """
    plan, begun = config.planning.plan, begun_in(place.folder)
    if not plan or (begun and (not begun.config.needs_survey or _own_plan(place.folder))):
        return
    subject, witnesses = vouchers.subject(config, place.run, plan), 0
    for site in signed.keys() & policy.roster.keys() & {*config.site_names}:
        with contextlib.suppress(BadSignature):
            key = PublicKey.parse(policy.roster[site])
            key.verify(vouchers.LABEL, subject, bytes.fromhex(signed[site]))
            witnesses += 1
    if witnesses < (2 if len(config.sites) > 2 else 1):
        raise Refusal("protocol", "Too few sites have signed for the plan of the survey.")


def _own_plan(folder: Path) -> Plan | None:
    return read_run_record(folder).plan if (folder / RECORD).exists() else None


@dataclass(frozen=True)
class Settings:
    """The gate's `StoredSettings`. `deployment` names the command that runs the site."""

    config: StudyConfig
    approved: StudyConfig
    place: RunPlace
    simulated: bool
    deployment: str | None

    def hashes(self) -> set[str]:
        return run_hashes(self.place.folder, self.approved)

    def read(self) -> StudyConfig:
        begun, plan = read_site_state(self.place.folder).config, self.config.planning.plan
        return completed(begun, plan) if plan and begun.needs_survey else begun

    def plan(self, total: NDArray[np.int64]) -> Plan:
        return plan_from(total, self.config)

    def write(self, policy: Policy, journal: Recorder) -> None:
        config = with_own_paths(self.config, policy)
        terms = policy.model_dump(exclude={"version", "site", "data", "roster", "cohorts"})
        details = {"policy": terms, "simulated": self.simulated, "deployment": self.deployment}
        pin(journal, policy.site, self.place.run, config, policy.roster, **details)
        write_site_state(self.place, policy.site, config, self.hashes())


def with_plan(config: StudyConfig, request: OpenSite, folder: Path) -> StudyConfig:
    """Complete a site's own study with the run's plan, which `as_approved` checks if it is new."""
    if not config.needs_survey:
        return config
    try:
        begun = begun_in(folder)
        plan = begun.config.planning.plan if begun else None
        plan = plan or PlanningConfig.model_validate(request.config.get("planning", {})).plan
        return completed(config, plan) if plan else config
    except ValueError:
        raise Refusal("protocol", "The plan does not suit this study.") from None
