"""The survey of a study that configures itself. The coordinator learns the plan, and no total."""

from pathlib import Path

from pydantic import JsonValue

from secure_fl.config.plan import Plan
from secure_fl.config.study import StudyConfig
from secure_fl.coordinator.parties import Parties
from secure_fl.coordinator.retries import Retries
from secure_fl.coordinator.rounds import Rounds
from secure_fl.errors import ConfigError, RunError
from secure_fl.federation.progress import Listener, Notice
from secure_fl.files.records import Versioned, write_record
from secure_fl.planning.complete import completed

SURVEY = "survey.json"


class Planned(Versioned):
    """The coordinator's survey.json. The total and the reasons stay at the sites."""

    plan: Plan
    settings: dict[str, JsonValue]
    """The complete study, as its hash covers it."""


def survey(parties: Parties, out: Path, listener: Listener) -> StudyConfig:
    """Have the sites sum their survey, unless they have done so, and return the complete study."""
    parties.open_sites(strict=True, everyone=True)
    if not (plan := _agreed(parties)):
        listener(Notice("The study states no `image_size`, so the sites survey their data."))
        rounds = Rounds(parties, Retries(parties, listener), listener)
        rounds.start()
        rounds.play()
    if not (plan := plan or _agreed(parties)):
        raise RunError(
            "the survey cannot be finished, since the sites have changed while it was summed. "
            "Nothing was trained, so start a new run in another folder."
        )
    try:
        config = completed(parties.state.config, plan)
    except ValueError as error:
        raise ConfigError(
            f"the plan from the survey does not suit what the study states: {error}. "
            "State `image_size` and `model` too, or state less."
        ) from None
    write_record(out / SURVEY, Planned(plan=plan, settings=config.agreed()))
    chosen = ", ".join(f"{k} {v}" for k, v in plan.model_dump(mode="json").items() if v is not None)
    listener(Notice(f"The sites have planned: {chosen}. Each has the reasons in its survey.html."))
    return config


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
