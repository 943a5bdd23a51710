"""The coordinator's page. It reads the coordinator's own folder, and so can show nothing else."""

from dataclasses import dataclass
from pathlib import Path

from secure_fl.audit.log import AGGREGATOR
from secure_fl.audit.words import listed
from secure_fl.config.history import LABELS_DISAGREE
from secure_fl.console.auditing import AUDIT_FILES, audit_action
from secure_fl.console.downloads import Offer, offers
from secure_fl.console.records import (
    events,
    journal,
    last_audit,
    or_warning,
    results_page,
    seconds_left,
)
from secure_fl.console.tasks import Action
from secure_fl.console.visits import Page, Visit
from secure_fl.console.words import State, roughly
from secure_fl.coordinator.invitations import Invitations, read_invitations, unused_lines
from secure_fl.coordinator.suspension import suspended
from secure_fl.federation.aggregator_events import Sums
from secure_fl.federation.lines import describe_gaps
from secure_fl.network.live import STATUS, CoordinatorLive, Presence
from secure_fl.network.waits import CAUSES
from secure_fl.operations.status import read_live
from secure_fl.reports.run import titled_scores
from secure_fl.results.report import RESULTS, TABLE, read_results
from secure_fl.storage.run_state import AGGREGATOR_FOLDER, RUN, RunState, read_run_state
from secure_fl.storage.site_state import GLOBAL_FOLDER
from secure_fl.storage.summary import SUMMARY, Summary, read_summary

_FILES = (*AUDIT_FILES, RESULTS, TABLE, GLOBAL_FOLDER)
_ANSWERS = {
    "invited": State("Invited", "warning", "It has not used its invitation yet."),
    "enrolled": State("Enrolled", "warning", "It has not approved the study yet."),
    "declined": State("Declined", "bad", "Ask it why, and propose a corrected study."),
    "revoked": State("Revoked", "bad", "It has withdrawn its approval."),
}


@dataclass(frozen=True)
class _Known:
    """All that the folder says."""

    invitations: Invitations | None
    run: RunState | None
    live: CoordinatorLive | None
    summary: Summary | None
    disagreeing: frozenset[str]
    """The sites that have reported their own labels or weights as wrong."""
    suspended: frozenset[str]
    coordinated: bool
    """False for the folder of `simulate` or `run`."""

    @property
    def enrolling(self) -> list[str]:
        sites = self.invitations.sites if self.invitations else {}
        return [name for name, each in sites.items() if not each.key]

    def answer(self, site: str) -> str | None:
        invitations = self.invitations
        return invitations.state_of(site) if invitations and site in invitations.sites else None


@dataclass(frozen=True)
class Hospital:
    name: str
    answer: str | None
    """How far it has come from its invitation; None if it had none."""
    connected: bool
    state: State


def page(visit: Visit) -> Page:
    folder = visit.folder
    known, log = _read(folder), journal(folder / AGGREGATOR_FOLDER, AGGREGATOR)
    run, summary, invitations = known.run, known.summary, known.invitations
    names = [*(run.config.site_names if run else ()), *(invitations.sites if invitations else ())]
    left = run.config.rounds - run.completed if run and known.live else 0
    warnings = [f"The journal does not verify: {log.problem}"] if log.problem else []
    if summary:
        warnings += describe_gaps(summary.left_out, summary.missed_rounds)
        warnings += summary.warning_lines()
    elif run:
        warnings += describe_gaps(dict.fromkeys(run.dropped, "dropped"), run.missed)
    shared = summary.sites if summary else {}
    scores = {name: titled_scores(each.metrics) for name, each in shared.items()}
    context: dict[str, object] = {
        "known": known,
        "results": or_warning(read_results, folder, warnings),
        "state": _state(known),
        "hospitals": [_hospital(name, known) for name in dict.fromkeys(names)],
        "seconds_left": seconds_left(log.all(Sums), left),
        "warnings": warnings,
        "lines": unused_lines(folder),
        "scores": {name: own for name, own in scores.items() if own},
        "events": events(folder, log),
        "begun": log.length > 0 or log.problem,
        "audit": last_audit(folder, log),
        "files": offers(folder, _FILES),
    }
    return Page("coordinator.html", context)


def results(visit: Visit) -> Page:
    return results_page(visit.folder)


def file(visit: Visit) -> Offer:
    return visit.find("file", offers(visit.folder, _FILES).items())


def audit(visit: Visit) -> Action:
    return audit_action(visit, visit.folder, "")


def _read(folder: Path) -> _Known:
    run = read_run_state(folder) if (folder / RUN).exists() else None
    live = read_live(folder, CoordinatorLive)
    # The summary of an earlier end stays in the folder while further rounds run.
    ended = run and (run.status == "finished" or (run.endings and not live))
    latest = read_summary(folder) if (folder / SUMMARY).exists() else None
    sites, summary = latest.sites if latest else {}, latest if ended else None
    disagreeing = frozenset(site for site in sites if LABELS_DISAGREE in sites[site].warnings)
    invitations = read_invitations(folder)
    coordinated = bool(invitations) or (folder / STATUS).exists()
    return _Known(invitations, run, live, summary, disagreeing, suspended(folder), coordinated)


def _state(known: _Known) -> State:
    run, live = known.run, known.live
    if run and run.status == "finished":
        return State(
            "Finished", "good", "Each hospital keeps its own model." * bool(run.config.rounds)
        )
    if known.summary:
        text = "To collect the rest, start `secure-fl coordinate` again with `--resume`."
        return State("Ended, but incomplete", "warning", text)
    if known.enrolling:
        text = f"{listed(known.enrolling)} must still enrol, which needs `secure-fl coordinate`"
        return State("Inviting", "busy", f"{text} to be running.")
    if not run:
        return State("Not started", "quiet", "It starts with `secure-fl coordinate`.")
    if not (live or known.coordinated):
        text = "Only a study that `secure-fl coordinate` runs says who is connected."
        return State("Not finished", "quiet", text)
    if not live:
        text = "Nothing is coordinating it. Start `secure-fl coordinate` again with `--resume`."
        return State("Stopped", "bad", text)
    awaited = live.missing or (() if live.round else live.sites)
    if undecided := [site for site in awaited if known.answer(site) in _ANSWERS]:
        text = f"It cannot go on without the approval of {listed(undecided)}."
        return State("Waiting for approvals", "warning", text)
    if live.missing:
        return State("Paused", "warning", f"It waits for {listed(live.missing)}. {live.reason}")
    if live.round > run.completed:
        return State("Running", "busy", f"Round {live.round} is under way.")
    if run.completed >= run.config.rounds:
        return State("Finishing", "busy", "The hospitals are testing the models.")
    if live.round:
        return State("Running", "busy", f"Round {run.completed + 1} is about to begin.")
    return State("Starting", "busy", "It goes on once every hospital is connected and ready.")


def _hospital(name: str, known: _Known) -> Hospital:
    presence = known.live.sites.get(name) if known.live else None
    connected = bool(presence and presence.connected)
    return Hospital(name, known.answer(name), connected, _standing(name, known, presence))


def _standing(name: str, known: _Known, presence: Presence | None) -> State:
    if name in known.disagreeing:
        return State("Labels in doubt", "bad", f"It {CAUSES['aside']}. Its own console says how.")
    if known.summary and (result := known.summary.sites.get(name)):
        return {
            "finished": State("Finished", "good", "It has done its part."),
            "capped": State("Finished early", "warning", "Its privacy budget was spent."),
            "absent": State("No model", "bad", "It has not reported a model."),
        }[result.status]
    if known.run and name in known.run.dropped:
        return State("Dropped", "quiet", "It is no longer in the study.")
    if known.answer(name) == "enrolled" and known.enrolling:
        return State("Enrolled", "good", "It can approve once every hospital has enrolled.")
    if state := _ANSWERS.get(known.answer(name) or ""):
        return state
    if name in known.suspended:
        return State("Suspended", "quiet", "It is left out of the sums until you lift that.")
    if not (presence and known.live):
        return State("Unknown", "quiet", "No running coordinator reports on it.")
    if not presence.connected:
        silence = f"Its silence has lasted {roughly(presence.silent_for)}."
        # Without an invitation, a site's decision is not recorded.
        undecided = not known.answer(name) and known.run and known.run.status == "starting"
        approved = "it has approved the study, and whether " * bool(undecided)
        text = f"{silence} Ask it whether {approved}its service is running."
        return State("Not connected", "warning", text)
    if presence.blocked:
        return State("Blocked", "bad", f"It {CAUSES[presence.blocked]}. A proxy may be the cause.")
    if presence.awaited_for is not None:
        text = f"It has been {presence.task} for {roughly(presence.awaited_for)}."
        return State("Awaited", "busy", text)
    if name in known.live.missing:
        return State("Awaited", "warning", "The study is paused for it, as explained above.")
    return State("Ready", "good", "It waits for the others.")
