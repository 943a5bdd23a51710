"""From stored runs to means, paired intervals and error rates. Scores are points, 0 to 100."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np
from scipy.special import stdtrit

from secure_fl.files.records import Record, Versioned
from secure_fl.lab.comparison.methods import METHODS
from secure_fl.lab.comparison.results import Result, SiteScore, SplitName, Tally

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_USUAL_REFERENCES = ("alone", "fedavg", "oracle")


class Difference(Record):
    """A method's score minus a reference's, over the seeds that both have."""

    mean: float
    interval: tuple[float, float] | None
    """Student's 95% interval; None with one seed."""
    seeds: int


class Rate(Record):
    wrong: int
    of: int


class Errors(Record):
    """Decisions by honest sites, or by a baseline's server. All but the last are after round 1."""

    false_acceptance: Rate
    false_rejection: Rate
    false_rejection_by_judge: dict[str, Rate]
    false_rejection_by_sender: dict[str, Rate]
    """For each honest site, the decisions on honest candidates that it was part of."""
    false_acceptance_by_judge: dict[str, Rate]
    first_round_false_rejection: Rate


class Row(Record):
    """One method in one scenario, scored at the honest sites."""

    method: str
    encrypted: bool
    scenario: str
    fault: str
    placement: str
    faulty: tuple[str, ...]
    by_seed: dict[int, float]
    mean: float
    spread: float | None
    """The standard deviation over seeds."""
    accuracy: float | None
    by_site: dict[str, float]
    against: dict[str, Difference]
    errors: Errors | None
    screening_share: float | None

    @property
    def worst_site(self) -> str:
        return min(self.by_site, key=self.by_site.__getitem__)


class Comparison(Versioned):
    """What `compare.json` holds."""

    metric: str
    split: SplitName
    synthetic: bool
    rows: tuple[Row, ...]


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _points(scores: Sequence[SiteScore]) -> float:
    """Mean Dice or AUC over sites, or the balanced accuracy of their predictions taken together."""
    if own := [value for s in scores for value in (s.dice, s.auc) if value is not None]:
        return 100 * float(np.mean(own))
    confusion = np.array([score.confusion for score in scores]).sum(axis=0)
    present = confusion.sum(axis=1) > 0
    return 100 * float(np.mean(confusion.diagonal()[present] / confusion.sum(axis=1)[present]))


def score_of(result: Result) -> float:
    return _points(list(result.honest.values()))


def _accuracy(runs: Sequence[Result]) -> float | None:
    counts = [s.confusion for run in runs for s in run.honest.values() if s.confusion]
    return 100 * float(np.sum(counts, axis=0).trace() / np.sum(counts)) if counts else None


def paired(differences: Sequence[float]) -> Difference:
    count, mean = len(differences), float(np.mean(differences))
    if count < 2:
        return Difference(mean=mean, interval=None, seeds=count)
    half = float(stdtrit(count - 1, 0.975) * np.std(differences, ddof=1) / math.sqrt(count))
    return Difference(mean=mean, interval=(mean - half, mean + half), seeds=count)


def _reference(name: str, run: Result, scenario: Sequence[Result]) -> list[Result]:
    """Find a reference's runs. `oracle` is the one with the run's cohorts, or else the smallest."""
    if name != "oracle":
        return [other for other in scenario if other.method == name]
    oracles = [other for other in scenario if other.method.partition(":")[0] == "oracle"]
    if run.cohorts:
        oracles = [other for other in oracles if other.cohorts == run.cohorts]
    plainest = min(oracles, key=lambda o: (-len(o.cohorts or ()), len(o.method)), default=None)
    return [other for other in oracles if plainest and other.method == plainest.method]


def _differences(
    runs: Sequence[Result], scenario: Sequence[Result], references: Sequence[str]
) -> dict[str, Difference]:
    found = {}
    for name in references:
        others = _reference(name, runs[0], scenario)
        theirs = {o.seed: score_of(o) for o in others if o.method != runs[0].method}
        if gaps := [score_of(run) - theirs[run.seed] for run in runs if run.seed in theirs]:
            found[name] = paired(gaps)
    return found


def _rate(tallies: Iterable[Tally]) -> Rate:
    counts = [(t.accepted if t.faulty else t.rejected, t.accepted + t.rejected) for t in tallies]
    return Rate(wrong=sum(wrong for wrong, _ in counts), of=sum(total for _, total in counts))


def _by_judge(tallies: Sequence[Tally]) -> dict[str, Rate]:
    return {judge: _rate(own) for judge, own in grouped(tallies, lambda t: t.judge).items()}


def _errors(runs: Sequence[Result]) -> Errors | None:
    tallies = [tally for run in runs for tally in run.measured.tallies]
    if not tallies:
        return None
    honest = [t for t in tallies if not t.faulty and not t.first_round]
    faulty = [t for t in tallies if t.faulty and not t.first_round]
    return Errors(
        false_acceptance=_rate(faulty),
        false_rejection=_rate(honest),
        false_rejection_by_judge=_by_judge(honest),
        false_rejection_by_sender={
            site: _rate(t for t in honest if site in t.candidate) for site in runs[0].honest
        },
        false_acceptance_by_judge=_by_judge(faulty),
        first_round_false_rejection=_rate(t for t in tallies if t.first_round and not t.faulty),
    )


def _row(runs: Sequence[Result], scenario: Sequence[Result], references: Sequence[str]) -> Row:
    first, scores = runs[0], {run.seed: score_of(run) for run in runs}
    shares = [share for run in runs if (share := run.measured.screening_share) is not None]
    return Row(
        method=first.method,
        encrypted=first.encrypted,
        scenario=first.scenario,
        fault=first.fault,
        placement=first.placement,
        faulty=first.faulty,
        by_seed=scores,
        mean=float(np.mean(list(scores.values()))),
        spread=float(np.std(list(scores.values()), ddof=1)) if len(runs) > 1 else None,
        accuracy=_accuracy(runs),
        by_site={site: _points([run.honest[site] for run in runs]) for site in first.honest},
        against=_differences(runs, scenario, references),
        errors=_errors(runs),
        screening_share=float(np.mean(shares)) if shares else None,
    )


def method_order(label: str) -> tuple[int, str]:
    name = label.partition(":")[0]
    return (list(METHODS).index(name) if name in METHODS else len(METHODS)), label


def summarise(
    results: Sequence[Result],
    metric: str,
    split: SplitName,
    references: Sequence[str] = (),
    synthetic: bool = False,
) -> Comparison:
    ordered = sorted(
        results, key=lambda r: (r.fault, r.placement, len(r.faulty), method_order(r.method), r.seed)
    )
    rows = (
        _row(runs, scenario, references or _USUAL_REFERENCES)
        for scenario in grouped(ordered, lambda result: result.scenario).values()
        for runs in grouped(scenario, lambda result: result.method).values()
    )
    return Comparison(metric=metric, split=split, synthetic=synthetic, rows=tuple(rows))
