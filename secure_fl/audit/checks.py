"""Everything that can fail an audit."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import filterfalse
from typing import Literal

from secure_fl.audit.disclosure import EVERY_KIND, KINDS, kind_of
from secure_fl.audit.evidence import Evidence
from secure_fl.audit.gaps import identity, in_gap
from secure_fl.audit.log import ONE_SUM_WIRE, Log
from secure_fl.audit.members import Summed, absence_against_policy, summed, two_sets_of_members
from secure_fl.audit.old_release import void_guarantees
from secure_fl.audit.spending import Spending, charged_twice, ledger_problems, overspending, uses_dp
from secure_fl.audit.words import count, listed, rounds
from secure_fl.federation.aggregator_events import Decisions
from secure_fl.federation.events import (
    EpochBegan,
    Finished,
    Received,
    RoundMerged,
    Sent,
    Shared,
    Transfer,
)
from secure_fl.federation.pinned import Pinned
from secure_fl.files.records import Record

_NO_SITE = "No site's journal."


class AuditCheck(Record):
    name: str
    claim: str
    outcome: Literal["held", "failed", "not_checked"]
    extent: str
    """How much was looked at, or why nothing was."""
    problems: tuple[str, ...] = ()


def check(
    name: str, claim: str, looked_at: str, otherwise: str, problems: Iterable[str]
) -> AuditCheck:
    """Build a check's outcome. If `looked_at` is empty, `otherwise` says why it was not made."""
    found = tuple(dict.fromkeys(problems))
    return AuditCheck(
        name=name,
        claim=claim,
        outcome="failed" if found else "held" if looked_at else "not_checked",
        extent=looked_at or ("" if found else otherwise),
        problems=found,
    )


def run_checks(evidence: Evidence, spendings: Mapping[str, Spending]) -> Iterator[AuditCheck]:
    refusals = len(evidence.home.refusals) if evidence.home else 0
    yield check(
        "journals",
        "Every journal is signed line by line, in order, and uncut.",
        _some(sum(log.length for log in evidence.logs) + refusals, "line"),
        "There is no run.",
        _damage(evidence),
    )
    yield from _between_parties(evidence)
    yield from _of_each_party(evidence)
    yield from _of_privacy(evidence, spendings)


def _between_parties(evidence: Evidence) -> Iterator[AuditCheck]:
    pairs = [(evidence.hub, log) for log in evidence.site_logs] if evidence.hub else []
    both, no_pair = _some(len(pairs), "site"), "Needs a site's journal and the aggregator's."
    yield check(
        "terms",
        "The sites and the aggregator agreed on the same keys and configuration.",
        both,
        no_pair,
        (problem for pair in pairs for problem in _terms(*pair)),
    )
    yield check(
        "messages",
        "What one party received, the other recorded as sent.",
        both,
        no_pair,
        (p for pair in pairs for p in _messages(*pair, evidence.settled)),
    )
    yield check(
        "decisions",
        "The aggregator recorded each site's decisions as the site did.",
        both,
        no_pair,
        (p for pair in pairs for p in _decisions(*pair, evidence.settled)),
    )


def _of_each_party(evidence: Evidence) -> Iterator[AuditCheck]:
    hub, logs, sound = evidence.hub, evidence.site_logs, evidence.sound_logs
    sites = _some(len(logs), "site")
    yield check(
        "sums",
        "The aggregator sent a sum only with every member's part, and relayed nothing new.",
        _some(len(_sums_sent(hub)), "sum") if hub else "",
        "No sum was sent." if hub else "Needs the aggregator's journal.",
        _sums(hub) if hub else (),
    )
    yield check(
        "members",
        "No round was summed for two sets of members.",
        _some(len(sound), "journal"),
        "No usable journal.",
        (problem for log in sound for problem in two_sets_of_members(log)),
    )
    yield check(
        "kinds",
        "Sites sent only the kinds of message listed here.",
        sites,
        _NO_SITE,
        (problem for log in logs for problem in _kinds(log)),
    )
    yield check(
        "policy",
        "Sites kept to their policies on configurations, metrics and absence.",
        sites,
        _NO_SITE,
        (problem for log in logs for problem in _policy(log)),
    )


def _of_privacy(evidence: Evidence, spendings: Mapping[str, Spending]) -> Iterator[AuditCheck]:
    private = [evidence.sites[log.name] for log in evidence.site_logs if uses_dp(log)]
    charged = [evidence.sites[name] for name in spendings]
    no_dp = "No site used DP." if evidence.site_logs else _NO_SITE
    no_ledger = "No usable ledger." if private else no_dp
    yield check(
        "ledgers",
        "Each ledger is the one that its journal names, and charges every round trained.",
        _some(len(private), "ledger"),
        no_dp,
        (problem for site in private for problem in ledger_problems(site)),
    )
    yield check(
        "charges",
        "No round was charged twice.",
        _some(sum(not site.log.is_old(site.log.pinned) for site in charged), "ledger"),
        "Release 0.1.0 charged a repeated round again." if charged else no_ledger,
        (problem for site in charged for problem in charged_twice(site)),
    )
    yield check(
        "settings",
        "No setting is one that is known to void differential privacy.",
        _some(sum(bool(evidence.promise(name)) for name in evidence.subjects), "site"),
        "No site used DP.",
        void_guarantees(evidence),
    )
    yield check(
        "epsilon",
        "Recomputed epsilon matches the journal, and is within the budget and the cap.",
        _some(len(spendings), "ledger"),
        no_ledger,
        (p for name, each in spendings.items() for p in overspending(evidence.sites[name], each)),
    )


def _some(number: int, noun: str) -> str:
    return count(number, noun) if number else ""


def _damage(evidence: Evidence) -> Iterator[str]:
    yield from (f"An extract cannot be used: {problem}" for problem in evidence.unreadable)
    if evidence.home and (problem := evidence.home.refusals_problem):
        yield f"The journal of refused jobs fails verification: {problem}"
    state = evidence.state
    for log in evidence.logs:
        expected = state and (log is evidence.aggregator or log.name in state.config.site_names)
        if log.problem:
            yield f"The journal of {log.name} fails verification: {log.problem}"
        elif state and state.status == "finished" and expected and not log.all(Finished):
            yield f"The run finished, but the journal of {log.name} stops before its end."


def _terms(hub: Log, log: Log) -> Iterator[str]:
    theirs = {epoch.epoch: _terms_of(hub, epoch) for epoch in hub.all(EpochBegan)}
    lost = in_gap(hub, log)
    epochs = [epoch for epoch in log.all(EpochBegan) if epoch.epoch in theirs or not lost(epoch)]
    if any(theirs.get(epoch.epoch) != _terms_of(log, epoch) for epoch in epochs):
        yield f"{log.name} and the aggregator differ on the terms of an epoch."


def _terms_of(log: Log, epoch: EpochBegan) -> object:
    pinned = log.pinned_at(epoch)
    return epoch.sites, epoch.dealer, pinned.digest, pinned.roster, pinned.config.agreed()


def _messages(hub: Log, log: Log, settled: int) -> Iterator[str]:
    """Find messages that were received and never sent. Only the reverse can follow a crash."""
    arrived = [m for m in hub.all(Received) if m.sender == log.name and m.end <= settled]
    if unsent := _without(arrived, log.all(Sent)):
        yield (
            f"The aggregator received {_describe(unsent)} in the name of {log.name}, whose journal "
            "has no record of that. It was cut back, rewritten or handed over before the end, or "
            "the message was forged."
        )
    unsent = _without([m for m in log.all(Received) if not m.is_control], hub.all(Sent))
    if unsent := list(filterfalse(in_gap(hub, log), unsent)):
        yield (
            f"{log.name} received {_describe(unsent)} of which the aggregator's journal has no "
            "record. It was cut back or rewritten, or the message was altered on the way."
        )


def _without(messages: Iterable[Transfer], others: Iterable[Transfer]) -> list[Transfer]:
    known = set(map(identity, others))
    return [message for message in messages if identity(message) not in known]


def _describe(messages: Sequence[Transfer]) -> str:
    numbers = [message.round for message in messages if message.round]
    return count(len(messages), "message") + (f" ({rounds(numbers)})" if numbers else "")


def _decisions(hub: Log, log: Log, settled: int) -> Iterator[str]:
    made = {(line.round, frozenset(line.accepted.items())) for line in log.all(RoundMerged)}
    heard = [line for line in hub.all(Decisions) if log.name in line.accepted]
    if odd := [
        line.round
        for line in heard
        if line.end <= settled
        and (line.round, frozenset(line.accepted[log.name].items())) not in made
    ]:
        yield f"{log.name} and the aggregator differ on its decisions in {rounds(odd)}."


def _sums_sent(hub: Log) -> list[Summed]:
    return summed(hub, hub.all(Sent), "sum")


def _sums(hub: Log) -> Iterator[str]:
    senders: dict[object, set[str | None]] = defaultdict(set)
    for part in hub.all(Received):
        senders[part.type, part.epoch, part.round, part.slot, part.cohort].add(part.sender)
    for total in _sums_sent(hub):
        line = total.line
        there = senders["upload", line.epoch, line.round, line.slot, line.cohort]
        if lacking := [site for site in total.members if site not in there]:
            yield f"In round {total.round} the aggregator sent a sum without {listed(lacking)}."
    if invented := _without([m for m in hub.all(Sent) if m.sender], hub.all(Received)):
        yield f"The aggregator relayed {_describe(invented)} that it had not received."


def _kinds(log: Log) -> Iterator[str]:
    def is_listed(message: Sent) -> bool:
        today = log.pinned_at(message).wire >= ONE_SUM_WIRE
        return kind_of(message) in (KINDS if today else EVERY_KIND)

    if strange := [message for message in log.all(Sent) if not is_listed(message)]:
        yield f"{log.name} sent {_describe(strange)} of a kind that the protocol does not have."


def _policy(log: Log) -> Iterator[str]:
    for pin in log.all(Pinned):
        if pin.policy and pin.policy.configurations and not pin.approved:
            yield f"{log.name} ran a configuration that its policy did not list."
    policies = (log.pinned_at(line).policy for line in log.all(Shared))
    if not all(policy and policy.share_metrics for policy in policies):
        yield f"{log.name} shared metrics, which its policy did not allow."
    yield from absence_against_policy(log)
