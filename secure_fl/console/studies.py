"""A site's studies: the list, each one's plan in plain words, and the decision on it."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from secure_fl.audit.words import listed
from secure_fl.config.study import StudyConfig
from secure_fl.console.budget import budgets
from secure_fl.console.standing import Run, finished_state, read_run, run_folders, service_state
from secure_fl.console.tasks import Action
from secure_fl.console.terms import exceptions, granted
from secure_fl.console.visits import NotFound, Page, Visit
from secure_fl.console.words import State, explain, sentence, title_of
from secure_fl.errors import InputError, RunError, SecureFLError
from secure_fl.operations import decisions, enrolling, studies
from secure_fl.operations.approval import PolicyUpdate
from secure_fl.operations.datasets import list_datasets
from secure_fl.operations.serving import read_service
from secure_fl.operations.studies import Study
from secure_fl.privacy.budget import CapShare, cap_share
from secure_fl.reports.plan import PLAN_PAGE, StudyPlan, page_context, plan_from_settings
from secure_fl.results.words import released
from secure_fl.storage.policy_file import load_terms

_STATES = {
    "proposed": State("Needs a decision", "warning", "Nothing runs until you approve it."),
    "declined": State("Declined", "quiet", "This hospital does not take part."),
    "revoked": State("Revoked", "quiet", "This hospital takes no further part."),
}
# These concern a study that is approved by editing policy.yaml, or that runs on a shared cluster.
_NOT_HERE = frozenset({"shared_cluster", "not_pinned", "unpinned_policy", "no_cap"})


@dataclass(frozen=True)
class Card:
    """One entry in the list: a study, its run, or both."""

    title: str
    state: State
    config: StudyConfig | None
    study: Study | None
    run: Run | None

    @property
    def section(self) -> str:
        if self.study and self.study.state == "proposed":
            return "decide"
        over = self.state.tone == "quiet" or (self.run and self.run.finished)
        return "past" if over else "current"


def overview(visit: Visit) -> Page:
    home = visit.folder
    known, terms = studies.list_studies(home), load_terms(home)
    runs = [read_run(home, key, folder, known) for key, folder in run_folders(home)]
    cards = [Card(title_of(run.config), run.state, run.config, run.study, run) for run in runs]
    begun = {run.study.hash for run in runs if run.study}
    cards += [
        Card(each.title or title_of(None), _state(home, each), each.config, each, None)
        for each in known
        if each.hash not in begun
    ]
    service = read_service(home)
    idle = [c.study for c in cards if c.section == "current" and not (c.run and c.run.live)]
    context = {
        "cards": cards,
        "budgets": budgets(home, terms),
        "service": service,
        "needs_service": not service and any(s and s.offered and s.approval for s in idle),
        "enrolled": any(each.coordinator for each in known),
    }
    return Page("studies.html", context)


def _state(home: Path, study: Study) -> State:
    """Of a study, apart from its run."""
    if study.state == "unusable":
        return State("Cannot be used", "bad", sentence(study.problem or ""))
    if study.state == "enrolling":
        missing = listed(name for name, key in study.roster.items() if not key)
        text = f"You can decide after the enrolment of {missing}."
        return State("Gathering hospitals", "busy", text)
    if study.state != "approved":
        return _STATES[study.state]
    if study.finished:
        return finished_state(study.config)
    if not study.coordinator:
        return State("Approved", "good", "It runs when `secure-fl join` is started with its file.")
    if not study.offered:
        text = "Its coordinator no longer proposes this version. If it does again, it runs"
        return State("Replaced", "quiet", f"{text}, unless you have revoked it.")
    if not read_service(home):
        text = f"It begins once someone starts `secure-fl serve --site {home.name}` here."
        return State("Approved, not running", "warning", text)
    return service_state(home, study) or State("Approved", "good", "It begins by itself.")


def page(visit: Visit) -> Page:
    home, study = visit.folder, _study(visit)
    plan, review, problem, costs = None, None, None, []
    try:
        if study.config:
            plan = _plan(visit, study.config)
        if study.state in ("proposed", "declined", "revoked"):
            review = _review(home, study)
            costs = list(_costs(home, study, review))
    except SecureFLError as error:
        problem = explain(error)
    warnings = [each.text for each in plan.warnings if each.code not in _NOT_HERE] if plan else []
    releases = released(study.config) if study.config else []
    warnings = [*(review.warnings if review else ()), *warnings]
    context = {
        "study": study,
        "releases": releases,
        "config": study.config,
        "state": _state(home, study),
        "plan": plan,
        "costs": costs,
        "review": review,
        "problem": problem,
        "warnings": [text for text in dict.fromkeys(warnings) if text != " ".join(releases)],
        "needed": exceptions(review.loosened) if review else [],
        "shown": _shown(review) if review else "",
        "granted": granted(study.approval) if study.approval else [],
        "datasets": list_datasets(home),
        "run": next(
            (read_run(home, key, at, [study]) for key, at in run_folders(home) if at == study.run),
            None,
        ),
    }
    return Page("study.html", context)


def _costs(home: Path, study: Study, review: PolicyUpdate) -> Iterator[tuple[str | None, CapShare]]:
    """Yield what a study that has not begun would take of each of this site's own budgets."""
    if not study.config or study.run or study.config.rehearsal:
        return
    for budget in budgets(home, review.policy):
        share = cap_share(study.config, review.policy.site, budget.cap, budget.releases)
        if share and not budget.problem:
            yield budget.dataset, share


def plan(visit: Visit) -> Page:
    study = _study(visit)
    if not (study.config and study.phrase):
        raise NotFound
    return Page(PLAN_PAGE, page_context(_plan(visit, study.config), study.config))


def approve(visit: Visit) -> Action:
    home, study, dataset = visit.folder, _study(visit), visit.field("dataset")
    loosen, share, weights = (visit.field(key) for key in ("loosen", "share_metrics", "weights"))

    def work() -> dict[str, object]:
        if not dataset:
            raise InputError("Choose the dataset that the study may use.")
        if not visit.field("phrase"):
            raise InputError("Compare the phrase with the other hospitals, and confirm that.")
        shown = _review(home, study)
        review = decisions.review(home, study.hash, dataset=dataset, weights=weights or None)
        if _shown(shown) != visit.field("shown") or review.loosened.keys() - shown.loosened.keys():
            raise InputError("Its exceptions or its coordinator have changed. Read them again.")
        if review.loosened and not loosen:
            raise InputError("The study needs the exceptions below. Grant them, or decline it.")
        decisions.approve(
            home,
            study.hash,
            dataset=dataset,
            weights=weights or None,
            loosen=bool(loosen),
            share_metrics=bool(share),
            phrase=visit.field("phrase"),
        )
        return {"notes": [text for text in review.warnings if text not in shown.warnings]}

    options = ["--dataset", dataset, *(["--weights", weights] * bool(weights))]
    options += ["--loosen"] * bool(loosen) + ["--share-metrics"] * bool(share)
    return Action(
        ("approve", study.hash, "--site", home.name, *options),
        f"studies/{study.hash}",
        doing="Approving the study",
        done="You have approved this study",
        failed="The study was not approved",
        work=work,
    )


def _review(home: Path, study: Study) -> PolicyUpdate:
    """If the dataset that the study would get by default does not fit it, another may."""
    try:
        return decisions.review(home, study.hash)
    except InputError:
        for dataset in list_datasets(home):
            with contextlib.suppress(InputError):
                return decisions.review(home, study.hash, dataset=dataset.name)
        raise


def _shown(review: PolicyUpdate) -> str:
    """Binds an approval to what its page showed, and the study's hash does not cover."""
    shown = review.coordinator, sorted(review.loosened.items())
    return hashlib.sha256(ascii(shown).encode()).hexdigest()


def decline(visit: Visit) -> Action:
    study = _study(visit).hash
    return Action(
        ("decline", study, "--site", visit.party.name),
        f"studies/{study}",
        doing="Declining the study",
        done="You have declined this study",
        failed="The study was not declined",
        work=lambda: decisions.decline(visit.folder, study),
    )


def revoke(visit: Visit) -> Action:
    study = _study(visit).hash
    return Action(
        ("revoke", study, "--site", visit.party.name),
        f"studies/{study}",
        doing="Revoking the approval",
        done="You have revoked the approval",
        failed="The approval was not revoked",
        work=lambda: decisions.revoke(visit.folder, study),
    )


def forget(visit: Visit) -> Action:
    study = _study(visit).hash
    return Action(
        ("decline", study, "--site", visit.party.name, "--forget"),
        f"studies/{study}",
        doing="Leaving this coordinator",
        done="This hospital no longer contacts that coordinator",
        failed="Nothing was changed",
        work=lambda: decisions.forget(visit.folder, study),
        then="",
    )


def join_page(visit: Visit) -> Page:
    return Page("join.html")


def enrol(visit: Visit) -> Action:
    authority = visit.field("ca")

    def work() -> dict[str, object]:
        ca = Path(authority) if authority else None
        enrolled = enrolling.enrol(visit.field("invitation"), home=visit.folder, ca=ca)
        return {"notes": enrolled.warnings}

    return Action(
        ("enrol", "INVITATION", *(["--ca", authority] * bool(authority))),
        "join",
        doing="Contacting the coordinator",
        done="This hospital is enrolled",
        failed="The invitation could not be used",
        work=work,
        then="",
    )


def refresh(visit: Visit) -> Action:
    def work() -> None:
        if problems := studies.refresh(visit.folder):
            raise RunError(" ".join(sentence(f"{url}: {text}") for url, text in problems.items()))

    return Action(
        ("studies", "--site", visit.party.name),
        "",
        doing="Asking the coordinators",
        done="The list is up to date",
        failed="A coordinator did not answer",
        work=work,
    )


def _study(visit: Visit) -> Study:
    return visit.find("study", ((each.hash, each) for each in studies.list_studies(visit.folder)))


def _plan(visit: Visit, config: StudyConfig) -> StudyPlan:
    """A study that lacks a site's key would be described as one for a shared cluster."""
    sites = tuple(site.model_copy(update={"key": site.key or "awaited"}) for site in config.sites)
    return plan_from_settings(config.model_copy(update={"sites": sites}), visit.folder.with_name)
