"""Who accepted which cohort in each round."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from secure_fl.audit.evidence import Evidence
from secure_fl.audit.log import Log
from secure_fl.audit.words import listed, rounds
from secure_fl.coordinator.aggregator import REJECTIONS_IN_A_ROW
from secure_fl.federation.aggregator_events import Decisions, Sums
from secure_fl.federation.events import InRound, RoundMerged
from secure_fl.files.records import Record
from secure_fl.screening.history import REJECTING_ROUNDS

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
            f"{self.title} kept being rejected, in {rounds(self.kept_being_rejected)}. Its images "
            "may differ from the others', or one of its sites may be faulty: ask them to check."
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


def lone_sites(cohorts: Sequence[CohortHistory]) -> list[str]:
    """Return a warning for each site that rejected every sum for several rounds running."""
    took_any: dict[str, dict[int, bool]] = defaultdict(lambda: defaultdict(bool))
    for round_, bits in (each for cohort in cohorts for each in cohort.accepted.items()):
        for site, accepted in bits.items():
            took_any[site][round_] |= accepted
    return [
        f"{site} rejected every sum in {rounds(spell)}, and so trained alone. Its images or labels "
        "may differ from the others', or it may have too few validation patients to judge."
        for site, by_round in took_any.items()
        if (spell := _spells(by_round, REJECTING_ROUNDS))
    ]


def _long_rejections(bits: _Bits) -> tuple[int, ...]:
    by_most = {round_: 2 * sum(judges.values()) > len(judges) for round_, judges in bits.items()}
    return _spells(by_most, REJECTIONS_IN_A_ROW)


def _spells(accepted: Mapping[int, bool], shortest: int) -> tuple[int, ...]:
    """Return the rounds of every spell of at least `shortest` rejections."""
    spells = [list(run) for took, run in groupby(sorted(accepted), accepted.get) if not took]
    return tuple(round_ for spell in spells if len(spell) >= shortest for round_ in spell)
