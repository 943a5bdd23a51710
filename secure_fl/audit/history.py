"""What the journals show of the models' history: their start, and an early end."""

from secure_fl.audit.cautions import Cautions
from secure_fl.audit.evidence import Evidence
from secure_fl.audit.words import whom
from secure_fl.config.history import CAUSES, WARNINGS, history_by_name, warning_codes
from secure_fl.federation.course import StartedFrom, cause_of_end


def start_cautions(evidence: Evidence) -> Cautions:
    """Without a site's word on it, a starting model that is not a usual one is unknown."""
    if not (evidence.lead and any(map(evidence.promise, evidence.roster))):
        return
    stated = [line.history for log in evidence.site_logs for line in log.all(StartedFrom)]
    histories = stated or [history_by_name(evidence.lead.pinned.config.model)]
    for text in dict.fromkeys(filter(None, (each.not_covered for each in histories))):
        yield "starting_model", text


def end_cautions(evidence: Evidence) -> Cautions:
    sites: dict[tuple[str, str], list[str]] = {}
    for log in evidence.site_logs:
        if not (finished := log.finished):
            continue
        last, planned = finished.round, log.pinned.config.rounds
        for code in warning_codes(last, planned):
            cause = cause_of_end([line for kind in log.lines.values() for line in kind], last)
            text = f"{WARNINGS[code]} It stopped at round {last} of {planned}: {CAUSES[cause]}."
            sites.setdefault((code, text), []).append(log.name)
    for (code, text), names in sites.items():
        yield code, f"At {whom(names, evidence.subjects)}: {text}"
    hub = evidence.hub
    if hub and hub.finished and not sites:
        last, planned = hub.finished.round, hub.pinned.config.rounds
        for code in warning_codes(last, planned):
            yield code, f"The study ended after round {last} of {planned}."
