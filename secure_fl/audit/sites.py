"""What the records say about each site."""

from collections.abc import Sequence
from typing import Literal

from secure_fl.audit.disclosure import KINDS, kind_of
from secure_fl.audit.evidence import Evidence
from secure_fl.audit.log import Log
from secure_fl.audit.old_release import why_void
from secure_fl.audit.spending import Spending, uses_dp
from secure_fl.audit.traffic import upload_bytes
from secure_fl.federation.events import Opened, Received, RoundMerged, Sent, Shared, Transfer
from secure_fl.files.records import Record
from secure_fl.leakage.membership import Leakage

DpState = Literal["verified", "unverified", "void", "none", "not_needed"]
WITHOUT_DP = ("void", "none")


class Traffic(Record):
    messages: int
    bytes: int


class SiteAudit(Record):
    source: Literal["folder", "extract", "aggregator", "none"]
    """Where the figures come from: without a sound journal of its own, the aggregator's."""
    rounds: int
    """The last round that it is known to have taken part in."""
    finished: bool | None
    pinned_hash: bool | None
    """Whether its policy named this very configuration, rather than allow any."""
    sent: dict[str, Traffic]
    bytes_sent: int
    bytes_received: int | None
    planned_upload_bytes: int | None
    metrics_shared: int | None
    """The number of replies that held metrics."""
    dp: DpState
    """`unverified`: promised, but these records do not show it. `void`: the settings defeated it.
    `not_needed`: the site only tests."""
    spending: Spending | None
    leakage: Leakage | None
    leakage_not_measured: str | None


def audit_site(
    evidence: Evidence, name: str, spending: Spending | None, leakage: Leakage | str
) -> SiteAudit:
    site, hub = evidence.sites.get(name), evidence.hub
    log = site.log if site and site.log.sound else None
    sent: Sequence[Transfer] = ()
    if log:
        sent = log.all(Sent)
    elif hub:
        sent = [message for message in hub.all(Received) if message.sender == name]
    played = [line.round for line in log.all(RoundMerged)] if log else [m.round or 0 for m in sent]
    own: Literal["folder", "extract"] = "extract" if site and site.extract else "folder"
    dp = _dp(evidence, name, log, spending)
    if dp in WITHOUT_DP and isinstance(leakage, Leakage):
        leakage = leakage.without_dp()
    return SiteAudit(
        source=own if log else "aggregator" if hub else "none",
        rounds=max(played, default=0),
        finished=bool(log.finished) if log else None,
        pinned_hash=log.pinned.approved if log else None,
        sent=_by_kind(sent),
        bytes_sent=sum(message.size for message in sent),
        bytes_received=sum(message.size for message in log.all(Received)) if log else None,
        planned_upload_bytes=_planned_uploads(log) if log else None,
        metrics_shared=len(log.all(Shared)) if log else None,
        dp=dp,
        spending=spending,
        leakage=None if isinstance(leakage, str) else leakage,
        leakage_not_measured=leakage if isinstance(leakage, str) else None,
    )


def _by_kind(messages: Sequence[Transfer]) -> dict[str, Traffic]:
    sizes: dict[str, list[int]] = {kind: [] for kind in KINDS}
    for message in messages:
        sizes.setdefault(kind_of(message), []).append(message.size)
    return {kind: Traffic(messages=len(s), bytes=sum(s)) for kind, s in sizes.items() if s}


def _planned_uploads(log: Log) -> int | None:
    opened = next(iter(log.all(Opened)), None)
    config = log.pinned_at(opened).config if opened else None
    if not (opened and config and log.name in config.site_names):
        return None
    return config.rounds * upload_bytes(config, log.name, opened.shared_parameters, opened.moments)


def _dp(evidence: Evidence, name: str, log: Log | None, spending: Spending | None) -> DpState:
    if why_void(evidence.lead, name):
        return "void"
    if spending:
        return "verified"
    if uses_dp(log) if log else evidence.promise(name):
        return "unverified"
    testers = evidence.lead.pinned.config.testers if evidence.lead else ()
    return "not_needed" if name in testers else "none"
