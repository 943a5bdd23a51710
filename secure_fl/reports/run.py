"""The run report: learning curves, each site's results, and the decisions. It needs no torch."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from secure_fl.audit.decisions import histories, lone_sites
from secure_fl.audit.every_model import EveryModel
from secure_fl.audit.evidence import Evidence, SiteEvidence
from secure_fl.audit.incidents import incidents
from secure_fl.audit.old_release import why_void
from secure_fl.evaluation import scores
from secure_fl.federation.events import Capped, RoundMerged, Sent, Shared, Spent
from secure_fl.files.atomic import write_atomically
from secure_fl.files.records import StorageError, read_bytes
from secure_fl.reports.charts import Points
from secure_fl.reports.grid import standalone
from secure_fl.reports.pages import write_page
from secure_fl.storage.metrics import RoundMetrics, read_metrics
from secure_fl.storage.summary import SiteSummary, read_summary

REPORT_PAGE = "report.html"
DECISIONS_PICTURE = "decisions.svg"

_CURVES = ("validation_score", "validation_loss", "loss")
_SCORES = {
    "dice": "Dice",
    "hd95": "HD95",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "auc": "AUC",
    "sensitivity": "Sensitivity",
    "precision": "Precision",
}
_REASONS = {
    "disagrees": "It saw the validation images too differently from the site's own model.",
    "different": "It looks like ordinary training on other data, but would have hurt here.",
    "raises_loss": "A step towards it raised the validation loss.",
    "merge_worse": "The merged model was clearly worse, so the merge was undone.",
    "other_model": "Its members did not hold the model that the joint steps give.",
    "too_large": "One of its steps was larger than clipping and noise allow.",
    "too_far": "It had moved further than a round of training can.",
    "non_finite": "It gave values that are not finite.",
    "failed_tag": "Its sum failed its tag.",
    "invalid_sum": "Its sum was malformed.",
    "banned": "Its sum had failed its tag twice, and is no longer decrypted.",
}


@dataclass(frozen=True)
class Score:
    value: str
    interval: str


def report_on(evidence: Evidence, out: Path, table: EveryModel | str = "") -> None:
    """Write report.html, and decisions.svg if there were any."""
    cohorts, results = histories(evidence), _results(evidence)
    metrics = {name: _metrics(site) for name, site in evidence.sites.items()}
    scores = {name: titled_scores(result.metrics) for name, result in results.items()}
    write_page(
        out / REPORT_PAGE,
        evidence=evidence,
        pinned=evidence.lead.pinned if evidence.lead else None,
        void=[name for name in evidence.subjects if why_void(evidence.lead, name)],
        damaged=[log.name for log in evidence.logs if log.problem],
        results=results,
        scores=scores,
        columns=[title for title in _SCORES.values() if any(title in s for s in scores.values())],
        by_class={name: _by_class(result.metrics) for name, result in results.items()},
        global_scores={name: _global(result.metrics) for name, result in results.items()},
        every_model=table,
        curves={curve: _curves(metrics, curve) for curve in _CURVES},
        rejections=_rejections(metrics),
        reasons=_REASONS,
        cohorts=cohorts,
        lone_sites=lone_sites(cohorts),
        events=incidents(evidence),
    )
    if cohorts:
        write_atomically(out / DECISIONS_PICTURE, standalone(cohorts).encode())


def _results(evidence: Evidence) -> dict[str, SiteSummary]:
    """Take each site's result from summary.json, or else from the site's own records."""
    known: Mapping[str, SiteSummary] = {}
    with contextlib.suppress(StorageError):
        known = read_summary(evidence.folder).sites
    own = {name: _own_result(site) for name, site in evidence.sites.items() if site.log.sound}
    results = {name: known.get(name) or own.get(name) for name in evidence.subjects}
    return {name: result for name, result in results.items() if result}


def _own_result(site: SiteEvidence) -> SiteSummary:
    log = site.log
    finished, spent, shared = log.finished, log.last(Spent), log.last(Shared)
    test = (shared.test if shared else {}) or (own_scores(site.folder) if site.folder else {})
    return SiteSummary(
        status="absent" if not finished else "capped" if log.all(Capped) else "finished",
        rounds=max((line.round for line in log.all(RoundMerged)), default=0),
        bytes_sent=sum(message.size for message in log.all(Sent)),
        epsilon=spent.epsilon if spent else None,
        metrics=test,
    )


def own_scores(folder: Path, name: str = scores.FILE_NAME) -> dict[str, Any]:
    """Read only the summary in evaluation.json: the rest of that file names patients."""
    with contextlib.suppress(StorageError, KeyError, TypeError, ValueError):
        path = folder / name
        return dict(scores.FORMAT.parse(read_bytes(path), path.name)["summary"])
    return {}


def _metrics(site: SiteEvidence) -> list[RoundMetrics]:
    """Read a site's metrics from its folder, or from an extract those that it shared."""
    if site.folder:
        with contextlib.suppress(StorageError):
            return read_metrics(site.folder)
    merges = {line.seq: line.round for line in site.log.all(RoundMerged)}
    rounds = {}
    for line in site.log.all(Shared):
        # A decision, if there is one, lies between the two.
        if round_ := merges.get(line.seq - 1) or merges.get(line.seq - 2):
            rounds[round_] = RoundMetrics(
                round=round_, loss=line.loss, validation_score=line.validation_score
            )
    return list(rounds.values())


def _curves(metrics: Mapping[str, list[RoundMetrics]], curve: str) -> dict[str, Points]:
    """Every site with any metrics has a series, so that its colour is the same in each chart."""
    scale = 100 if curve == "validation_score" else 1
    return {
        name: [(m.round, scale * value) for m in rounds if (value := getattr(m, curve)) is not None]
        for name, rounds in metrics.items()
        if rounds
    }


def _rejections(metrics: Mapping[str, list[RoundMetrics]]) -> dict[tuple[str, int, str], list[int]]:
    """The rounds in which a site rejected a cohort for a reason."""
    found: dict[tuple[str, int, str], list[int]] = {}
    for name, rounds in metrics.items():
        for round_, verdict in ((m.round, v) for m in rounds for v in m.decisions):
            if not verdict.accepted:
                found.setdefault((name, verdict.cohort, verdict.reason), []).append(round_)
    return found


def titled_scores(metrics: Mapping[str, Any]) -> dict[str, Score]:
    """Format the scores among `metrics`, each under its title."""
    scores = {}
    for key, title in _SCORES.items():
        scale, unit = (1, f" {metrics.get('hd95_unit', '')}") if key == "hd95" else (100, "")
        value, ends = metrics.get(key), metrics.get(f"{key}_interval")
        if isinstance(value, int | float):
            bounds = (
                [e for e in ends if isinstance(e, int | float)] if isinstance(ends, list) else []
            )
            interval = " to ".join(f"{scale * end:.1f}" for end in bounds)
            scores[title] = Score(f"{scale * value:.1f}{unit}", interval)
    return scores


def _global(metrics: Mapping[str, Any]) -> dict[str, Score]:
    return titled_scores(own) if isinstance(own := metrics.get("global"), dict) else {}


def _by_class(metrics: Mapping[str, Any]) -> dict[str, float]:
    classes = metrics.get("dice_by_class") or metrics.get("auc_by_class")
    if not isinstance(classes, dict) or len(classes) < 2:
        return {}
    return {name: 100 * dice for name, dice in classes.items() if isinstance(dice, int | float)}
