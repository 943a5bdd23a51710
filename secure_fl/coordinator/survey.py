"""The survey of a study that configures itself. The coordinator learns the plan, and no total."""

from pathlib import Path

from pydantic import JsonValue

from secure_fl.config.plan import Plan
from secure_fl.coordinator.findings import Findings
from secure_fl.coordinator.parties import Parties
from secure_fl.coordinator.retries import ATTEMPTS, Retries, SitesMissing
from secure_fl.coordinator.rounds import Rounds
from secure_fl.errors import ConfigError, RunError, RunStopped
from secure_fl.federation.progress import Listener, Notice
from secure_fl.files.records import Versioned, write_record
from secure_fl.planning.complete import completed
from secure_fl.storage.run_state import SITES, RunState, write_run_state
from secure_fl.storage.survey_warnings import read_survey_warnings

SURVEY = "survey.json"


class Planned(Versioned):
    """The coordinator's survey.json. The total and the reasons stay at the sites."""

    plan: Plan
    settings: dict[str, JsonValue]
    """The complete study, as its hash covers it."""


def survey(parties: Parties, out: Path, listener: Listener) -> RunState:
    """Have the sites sum their survey, unless they have done so, and store the complete study."""
    retries = Retries(parties, listener)
    plan = retries.keep_trying("The start", lambda _: _gather(parties))
    retries.go_on()
    if not plan:
        listener(Notice("The study states no `image_size`, so the sites survey their data."))
        # Nothing is trained yet, so there is no summary to write.
        findings = Findings(parties, out, listener, summarise=lambda: None)
        plan = _summed(parties, Rounds(parties, retries, findings, listener), out)
    try:
        config = completed(parties.state.config, plan)
    except ValueError as error:
        raise ConfigError(
            f"the plan from the survey does not suit what the study states: {error}. "
            "State `image_size` and `model` too, or state less, and start a new run in another "
            "folder."
        ) from None
    write_record(out / SURVEY, Planned(plan=plan, settings=config.agreed()))
    chosen = ", ".join(f"{k} {v}" for k, v in plan.model_dump(mode="json").items() if v is not None)
    listener(Notice(f"The sites have planned: {chosen}. Each has the reasons in its survey.html."))
    for site in config.site_names if parties.state.simulated else ():
        for text in read_survey_warnings(out / SITES / site):
            listener(Notice(f"{site}: {text}"))
    return _commit(parties, out, config=config, vouchers=parties.vouchers())


def _gather(parties: Parties) -> Plan | None:
    """Wait for the plan, or else for every site: none that has a plan may be asked to survey."""
    parties.open_sites(strict=True, everyone=True)
    if not (plan := _agreed(parties)) and parties.missing():
        raise SitesMissing("not every site is there")
    return plan


def _summed(parties: Parties, rounds: Rounds, out: Path) -> Plan:
    rounds.start()
    # From here on the sites pay for this run, so it is resumed, and never replaced.
    _commit(parties, out)
    for _ in range(ATTEMPTS):
        rounds.play()
        if plan := _agreed(parties):
            return plan
        if any(reply.position.again == "regrouped" for reply in parties.latest.values()):
            raise RunError(
                "the survey cannot be finished, since the sites have changed while it was summed. "
                "Nothing was trained, so start a new run in another folder."
            )
        parties.epoch = ()
    raise RunStopped(
        "too few sites could open the sum of the survey. Each site's log says why. Fix that, and "
        "go on with --resume."
    )


def _commit(parties: Parties, out: Path, **changes: object) -> RunState:
    parties.state = parties.state.model_copy(update={"status": "running", **changes})
    write_run_state(out, parties.state)
    return parties.state


def _agreed(parties: Parties) -> Plan | None:
    """Two sites must hold the plan, since a site that has missed the total needs two witnesses."""
    plans = {site: reply.plan for site, reply in parties.latest.items() if reply.plan}
    if len(set(plans.values())) > 1:
        raise RunError(
            f"the sites ({', '.join(plans)}) have made different plans from one survey. Install "
            "the same release everywhere, and start a new run."
        )
    return (
        next(iter(plans.values()))
        if len(plans) >= min(2, len(parties.state.config.sites))
        else None
    )
