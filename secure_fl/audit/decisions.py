"""Who accepted which cohort in each round."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby

from secure_fl.audit.evidence import Evidence
from secure_fl.audit.log import Log
from secure_fl.audit.words import listed, rounds
from secure_fl.coordinator.aggregator import REJECTIONS_IN_A_ROW
from secure_fl.federation.events import Decisions, InRound, RoundMerged, Sums
from secure_fl.files.records import Record

_Cohort = tuple[int, tuple[str, ...]]
_Bits = dict[int, dict[str, bool]]


class CohortHistory(Record):
    """The decisions on one cohort. An amendment that changes its members starts a new history."""

    cohort: int
    sites: tuple[str, ...]
    accepted: _Bits
    """By round, and then by the site that judged."""
    skipped: tuple[int, ...]
    kept_being_rejected: tuple[int, ...]
    """The rounds of each long run in which half or more of its judges rejected it."""

    @property
    def title(self) -> str:
        return f"Cohort {self.cohort} ({listed(self.sites)})"

    @property
    def warning(self) -> str:
        return (
            f"{self.title} kept being rejected, in {rounds(self.kept_being_rejected)}. Ask its "
            "sites to check their data and training: one faulty site spoils its cohort's sum."
        )


def histories(evidence: Evidence) -> tuple[CohortHistory, ...]:
    """Collect each cohort's history from the aggregator's journal, and the sites' for gaps."""
    bits: dict[_Cohort, _Bits] = defaultdict(lambda: defaultdict(dict))
    skipped: dict[_Cohort, set[int]] = defaultdict(set)
    for log in [*evidence.site_logs, *filter(None, [evidence.hub])]:
        for line, accepted, silent in _rounds_of(log):
            pinned = log.pinned_at(line)
            for site, judged in accepted.items():
                for cohort, bit in judged.items():
                    bits[cohort, pinned.members(cohort)][line.round][site] = bit
            for cohort in silent if pinned.config.merge_rule.uploads else ():
                skipped[cohort, pinned.members(cohort)].add(line.round)
    keys = {*bits, *skipped}
    return tuple(
        CohortHistory(
            cohort=key[0],
            sites=key[1],
            accepted=dict(sorted(bits[key].items())),
            skipped=tuple(sorted(skipped[key] - bits[key].keys())),
            kept_being_rejected=_long_rejections(bits[key]),
        )
        for key in sorted(keys, key=lambda k: (k[0], min([*bits[k], *skipped[k]], default=0)))
    )


def _rounds_of(
    log: Log,
) -> Iterator[tuple[InRound, Mapping[str, Mapping[int, bool]], tuple[int, ...]]]:
    """Yield each round's line, decisions and skipped cohorts. A repeated round counts once."""
    for merged in {line.round: line for line in log.all(RoundMerged)}.values():
        yield merged, {log.name: merged.accepted}, merged.skipped
    for decisions in {line.round: line for line in log.all(Decisions)}.values():
        yield decisions, decisions.accepted, ()
    for sums in {line.round: line for line in log.all(Sums)}.values():
        yield sums, {}, sums.skipped


def _long_rejections(bits: _Bits) -> tuple[int, ...]:
    runs = groupby(sorted(bits), lambda round_: 2 * sum(bits[round_].values()) <= len(bits[round_]))
    spells = [list(run) for rejected, run in runs if rejected]
    return tuple(r for spell in spells if len(spell) >= REJECTIONS_IN_A_ROW for r in spell)
