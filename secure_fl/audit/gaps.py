"""What the aggregator's journal lacks, since its folder was lost or restored from an old copy."""

import math
from bisect import bisect
from collections.abc import Callable, Iterator

from secure_fl.audit.evidence import Evidence
from secure_fl.audit.log import Log
from secure_fl.audit.words import rounds
from secure_fl.federation.aggregator_events import Decisions, Sums
from secure_fl.federation.events import Line, Opened, Received, Sent, Transfer


def identity(m: Transfer) -> object:
    return m.sha256, m.type, m.size, m.sender, m.epoch, m.round, m.slot, m.cohort


def in_gap(hub: Log, log: Log) -> Callable[[Line], bool]:
    """Return a test of whether a site's line may be from a time that the aggregator has lost.

    That needs a start of the aggregator between the nearest messages which both have recorded.
    """
    sent = {identity(m): m.seq for m in hub.all(Sent)}
    shared = [(m.seq, sent[identity(m)]) for m in _received(log) if identity(m) in sent]
    own, theirs = [seq for seq, _ in shared], [0, *(seq for _, seq in shared), math.inf]

    def test(line: Line) -> bool:
        at = bisect(own, line.seq)
        return any(theirs[at] < start.seq < theirs[at + 1] for start in hub.all(Opened))

    return test


def gap_cautions(evidence: Evidence) -> Iterator[tuple[str, str]]:
    if not (hub := evidence.hub):
        return
    known = {line.round for line in (*hub.all(Sums), *hub.all(Decisions))}
    last = max([*known, hub.finished.round if hub.finished else 0])
    lacking = set(range(1, last + 1)) - known
    sent, unsent = set(map(identity, hub.all(Sent))), list[Received]()
    for log in evidence.site_logs:
        unsent += filter(in_gap(hub, log), (m for m in _received(log) if identity(m) not in sent))
    lacking |= {m.round for m in unsent if m.round and m.type == "sum"}
    if lacking or unsent:
        what = rounds(lacking) if lacking else "some messages that sites received"
        yield (
            "journal_gap",
            f"The aggregator's journal lacks {what}, as when a coordinator goes on from an empty "
            "folder or an old copy. Nothing from that time could be compared with it. Audit each "
            "site's own folder for what happened then, such as a change of members.",
        )


def _received(log: Log) -> list[Received]:
    return [message for message in log.all(Received) if not message.is_control]
