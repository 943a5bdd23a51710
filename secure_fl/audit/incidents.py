"""The incidents of a run: all that happened besides ordinary rounds."""

from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import Literal

from secure_fl.audit.evidence import Evidence
from secure_fl.audit.labels import STANDINGS
from secure_fl.audit.log import Log
from secure_fl.audit.members import member_changes
from secure_fl.audit.words import listed
from secure_fl.federation.aggregator_events import Sums
from secure_fl.federation.events import (
    Capped,
    Cleared,
    EndedByOperator,
    EpochBegan,
    Extended,
    Failed,
    HeldBack,
    KeepsRejecting,
    LabelsChecked,
    Line,
    LocalUnitsAdopted,
    Opened,
    Refused,
    Rejoined,
    Restored,
    Rollback,
    RoundLost,
    RoundMerged,
    SumsDiffered,
    TagFailed,
)
from secure_fl.federation.pinned import Amended, Pinned
from secure_fl.files.records import Record

Kind = Literal[
    "amendment",
    "batch",
    "skipped",
    "rollback",
    "failed_tag",
    "refused",
    "stopped",
    "restored",
    "capped",
    "mask",
    "epoch",
    "members",
    "held_back",
    "sums_differed",
    "round_lost",
    "cleared",
    "rejoined",
    "extended",
    "ended",
    "keeps_rejecting",
    "labels",
]

_ROLLBACKS = {
    "non_finite": "it gave values that are not finite",
    "out_of_range": "it left the range that can be encrypted",
    "unmoved": "it changed no shared weight",
    "worse": "it did far worse on validation patients",
}


_HELD_BACK = {
    "finished": "it had ended the run",
    "passed": "it had begun a later round",
    "lost": "it had given this round up",
    "regrouped": "it had sent this round's update for other members",
    "members": "the members were too few for its policy, or had changed too often",
    "waiting": "it had gone too long without a sum, or none was possible",
    "stopped": "it had stopped trusting its cohort's sums",
    "undone": "it had undone its training, and its last model would have hidden nobody",
    "unmatched": "another member had not signed that it was ready",
    "aside": "it had found its own labels or weights at fault",
    "capped": "its privacy budget was spent",
    "retired": "it had trained on alone",  # Only release 0.2.0 wrote this.
}


class Incident(Record):
    time: str
    round: int | None
    party: str
    """Whose journal records it."""
    kind: Kind
    text: str


_Told = Iterator[tuple[Line, Kind, str]]


def incidents(evidence: Evidence) -> tuple[Incident, ...]:
    """List the incidents by the parties' own clocks. One that all record is listed once."""
    found = []
    for log in evidence.sound_logs:
        told = [*_own(log), *(_common(log) if log is evidence.lead else ())]
        found += [(line, log.name, kind, text) for line, kind, text in told]
    return tuple(
        Incident(
            time=line.time.isoformat(timespec="seconds"),
            round=getattr(line, "round", None),
            party=party,
            kind=kind,
            text=text,
        )
        for line, party, kind, text in sorted(found, key=lambda each: each[0].time)
    )


def together(found: Iterable[Incident]) -> list[tuple[Incident, list[str]]]:
    """Merge equal incidents that are consecutive or in one round, and list their parties."""
    merged: dict[object, list[Incident]] = {}
    for place, ((round_, text), run) in enumerate(groupby(found, lambda e: (e.round, e.text))):
        merged.setdefault(place if round_ is None else (round_, text), []).extend(run)
    return [(run[0], list(dict.fromkeys(e.party for e in run))) for run in merged.values()]


def _own(log: Log) -> _Told:
    for rollback in log.all(Rollback):
        cause = _ROLLBACKS.get(rollback.reason, rollback.reason)
        yield rollback, "rollback", f"Undid its training, because {cause}."
    for tag in log.all(TagFailed):
        what = "the votes" if tag.cohort is None else f"cohort {tag.cohort}"
        then = " It will not be decrypted again." if tag.banned else ""
        yield tag, "failed_tag", f"The sum of {what} failed its tag, and was not used.{then}"
    for refused in log.all(Refused):
        yield refused, "refused", f"Ignored a message: {refused.reason}."
    for failed in log.all(Failed):
        yield failed, "stopped", f"Stopped (code: {failed.code})."
    for restored in log.all(Restored):
        yield restored, "restored", "Went back to its checkpoint of this round."
    for capped in log.all(Capped):
        yield capped, "capped", "Had spent its privacy budget, and trained no further."
    for held in log.all(HeldBack):
        cause = _HELD_BACK.get(held.reason, held.reason)
        yield held, "held_back", f"Sent no update, because {cause}."
    for split in log.all(SumsDiffered):
        yield split, "sums_differed", "Found that its cohort's members were given different sums."
    for lost in log.all(RoundLost):
        yield (
            lost,
            "round_lost",
            "Gave up a round that was charged, and whose training never ended.",
        )
    for alone in log.all(KeepsRejecting):
        yield alone, "keeps_rejecting", "Had rejected every sum for several rounds running."
    for checked in log.all(LabelsChecked):
        yield checked, "labels", f"{checked.site or 'It'} {STANDINGS[checked.standing]}."
    for more in log.all(Extended):
        length = f"from {more.rounds_before} rounds to {more.rounds}"
        yield more, "extended", f"Its operator approved extending the finished run, {length}."
    for ended in log.all(EndedByOperator):
        yield ended, "ended", "Its operator ended the run there, with `secure-fl finish`."
    for back in log.all(Rejoined):
        copy = f"Its home had been restored from round {back.recorded}."
        yield back, "rejoined", f"{copy} It gave up the rounds since, and under DP paid for them."
    for cleared in log.all(Cleared):
        yield cleared, "cleared", "Its operator cleared its strikes, and let it train again."
    for mask in log.all(LocalUnitsAdopted):
        yield mask, "mask", f"Kept {mask.local_units:,} of {mask.units:,} units local from now on."


def _common(log: Log) -> _Told:
    for amended in log.all(Amended):
        changes = [f"{listed(amended.added)} joined"] if amended.added else []
        changes += [f"{listed(amended.dropped)} left"] if amended.dropped else []
        after = next((o.completed for o in log.all(Opened) if o.seq > amended.seq), None)
        when = "" if after is None else f" after round {after}"
        yield amended, "amendment", f"The roster was amended{when}: {'; '.join(changes)}."
    for earlier, later in pairwise(log.all(Pinned)):
        old, new = earlier.config.training.batch_size, later.config.training.batch_size
        if old != new:
            yield later, "batch", f"The run was resumed with a batch size of {new}, not {old}."
    for change in member_changes(log):
        yield change.summed.line, "members", f"The members of a sum changed: {change.text}."
    for epoch in log.all(EpochBegan)[1:]:
        absent = [s for s in log.pinned_at(epoch).config.site_names if s not in epoch.sites]
        who = f"without {listed(absent)}" if absent else "with every site"
        yield epoch, "epoch", f"A new epoch began, with fresh keys, {who}."
    for sums in log.all(Sums):
        cause = f": no complete upload came from {listed(sums.missing)}" if sums.missing else ""
        if sums.skipped:
            yield sums, "skipped", f"No sum of cohort {listed(sums.skipped)}{cause}."
    for merged in log.all(RoundMerged):
        if merged.skipped and log.pinned.config.merge_rule.uploads:
            yield merged, "skipped", f"No sum of cohort {listed(merged.skipped)}."
