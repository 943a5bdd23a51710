"""A run at a site: its progress, curves and warnings, what has left, and what to download."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from secure_fl.audit.disclosure import EVERY_KIND, JOURNAL_LIMIT, MessageKind, kind_of
from secure_fl.audit.log import Log
from secure_fl.caveat_sentences import SENTENCES
from secure_fl.config.exported import rounds_warnings
from secure_fl.console.auditing import AUDIT_FILES, audit_action
from secure_fl.console.downloads import Offer, offers
from secure_fl.console.records import events, last_audit, or_warning, results_page
from secure_fl.console.standing import Run, read_run, run_folders
from secure_fl.console.tasks import Action
from secure_fl.console.visits import Page, Visit
from secure_fl.errors import InputError
from secure_fl.federation.events import DataWarning, Sent, Shared
from secure_fl.operations.studies import list_studies
from secure_fl.reports.run import own_scores, titled_scores
from secure_fl.results.patients import ALONE_SCORES, GLOBAL_SCORES
from secure_fl.results.report import RESULTS, TABLE, read_results
from secure_fl.storage.earlier_models import IN_HOUSE, IN_HOUSE_SCORES
from secure_fl.storage.finding import CASES, PICTURE, overrule, read_finding
from secure_fl.storage.metrics import RoundMetrics, read_metrics
from secure_fl.storage.site_state import GLOBAL_FOLDER
from secure_fl.storage.survey_warnings import read_survey_warnings

_MODELS = ("model", GLOBAL_FOLDER, IN_HOUSE)
_PAGES = ("examples.png", PICTURE, CASES, "survey.html", RESULTS, TABLE)
_SCORES = {GLOBAL_FOLDER: GLOBAL_SCORES, IN_HOUSE: IN_HOUSE_SCORES, "alone": ALONE_SCORES}
_CURVES = {
    "validation_score": ("Score on validation patients (higher is better)", "score out of 100"),
    "validation_loss": ("Loss on validation patients (lower is better)", "loss"),
    "loss": ("Loss on training patients (lower is better)", "loss"),
    "epsilon": ("Privacy budget spent, over all studies", "epsilon"),
}
_SERIOUS = frozenset({"failed_tag", "sums_differed", "keeps_rejecting", "capped", "round_lost"})


@dataclass(frozen=True)
class Departures:
    """All messages of one kind that have left."""

    kind: MessageKind
    number: int
    size: int | None
    """None for what travels inside another message."""
    last: datetime


def page(visit: Visit) -> Page:
    run = _run(visit)
    folder, log = run.folder, run.log
    happened, warnings = events(folder, log), list[str]()
    metrics = or_warning(read_metrics, folder, warnings) or []
    or_warning(read_finding, folder, warnings)
    warnings += or_warning(rounds_warnings, folder / "model", warnings) or []
    warnings += read_survey_warnings(folder)
    warnings += [SENTENCES[line.code] for line in log.all(DataWarning)]
    warnings += [f"Round {e.round}: {e.text}" for e in happened if e.kind in _SERIOUS]
    context = {
        "run": run,
        "results": or_warning(read_results, folder, warnings),
        "warnings": list(dict.fromkeys(warnings)),
        "events": happened,
        "curves": list(_curves(metrics)),
        "scores": titled_scores(own_scores(folder)),
        "other_scores": {key: titled_scores(own_scores(folder, f)) for key, f in _SCORES.items()},
        "departures": departures(log),
        "journal_limit": JOURNAL_LIMIT,
        "audit": last_audit(folder, log),
        "files": _offers(folder),
    }
    return Page("run.html", context)


def results(visit: Visit) -> Page:
    return results_page(visit.find("run", run_folders(visit.folder)))


def file(visit: Visit) -> Offer:
    return visit.find("file", _offers(visit.find("run", run_folders(visit.folder))).items())


def audit(visit: Visit) -> Action:
    folder = visit.find("run", run_folders(visit.folder))
    return audit_action(visit, folder, f"runs/{visit.address['run']}")


def finish(visit: Visit) -> Action:
    command = "finish", str(visit.find("run", run_folders(visit.folder)))
    return Action(
        command,
        f"runs/{visit.address['run']}",
        doing="Testing and exporting the model",
        done="The run has ended, and its model is ready",
        failed="The run could not be ended",
        work=("secure_fl", *command),
    )


def go_on(visit: Visit) -> Action:
    folder = visit.find("run", run_folders(visit.folder))

    def work() -> None:
        if not overrule(folder):
            raise InputError("This hospital no longer stands aside in this run.")

    return Action(
        ("clear", visit.party.name, "--labels"),
        f"runs/{visit.address['run']}",
        doing="Letting the run go on",
        done="This hospital takes part again",
        failed="Nothing was changed",
        work=work,
    )


def _run(visit: Visit) -> Run:
    folder = visit.find("run", run_folders(visit.folder))
    return read_run(visit.folder, visit.address["run"], folder, list_studies(visit.folder))


def _offers(folder: Path) -> dict[str, Offer]:
    ends = sorted(path.name for path in folder.glob("round-*") if path.name[6:].isdecimal())
    earlier = [f"{end}/{model}" for end in ends for model in _MODELS]
    return offers(folder, [*_MODELS, *earlier, *_PAGES, *AUDIT_FILES])


def _curves(rounds: list[RoundMetrics]) -> Iterator[tuple[str, str, object]]:
    for name, (title, label) in _CURVES.items():
        scale = 100 if name == "validation_score" else 1
        values = ((each.round, getattr(each, name)) for each in rounds)
        if points := tuple((at, scale * value) for at, value in values if value is not None):
            yield title, label, points


def departures(log: Log) -> list[Departures]:
    """Sum up all that the journal says was sent. A kind that this release lacks is listed too."""
    by_kind: dict[str, list[Sent]] = {name: [] for name in EVERY_KIND}
    for message in log.all(Sent):
        by_kind.setdefault(kind_of(message), []).append(message)
    found = [
        Departures(_kind(name), len(sent), sum(each.size for each in sent), sent[-1].time)
        for name, sent in by_kind.items()
        if sent
    ]
    if shared := log.all(Shared):
        found.append(Departures(EVERY_KIND["metrics"], len(shared), None, shared[-1].time))
    return found


def _kind(name: str) -> MessageKind:
    unknown = MessageKind(type=name, title=name, content="", readers="See the audit.", when="")
    return EVERY_KIND.get(name, unknown)
