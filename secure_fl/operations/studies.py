"""The studies that a site has been proposed or has decided on."""

import contextlib
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from secure_fl.config.hashed import LOCAL_WEIGHTS
from secure_fl.config.reading import Reading
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError, InputError, SecureFLError
from secure_fl.federation.resumed import from_agreed
from secure_fl.network.keys import fingerprint
from secure_fl.network.proposals import Decision, ProposalRequest, roster_phrase
from secure_fl.operations.datasets import typed_path
from secure_fl.site.asking import Asker
from secure_fl.site.coordinators import (
    Coordinator,
    keep_proposal,
    read_coordinators,
)
from secure_fl.site.diagnosis import WrongLogin
from secure_fl.site.enrolment import Enrolment
from secure_fl.site.terms import approval_of, begun_runs, policy_for
from secure_fl.storage.approvals import Approval, read_approvals
from secure_fl.storage.dismissals import read_dismissals
from secure_fl.storage.home import load_identity
from secure_fl.storage.policy import PolicyError
from secure_fl.storage.policy_file import load_policy, load_terms
from secure_fl.storage.site_state import begun_in

HASH = "[0-9a-f]{8,64}"
"""A study's hash, or enough of its start to name it."""
_PATIENCE = 15.0
_INCOMPARABLE = "the proposed study cannot be compared with this site's runs. Tell its author."

State = Literal["enrolling", "proposed", "approved", "declined", "revoked", "unusable"]


@dataclass(frozen=True)
class Study:
    """A proposal, a decision, or both."""

    hash: str
    state: State
    """`enrolling`: some sites have no key yet. The hash will change as each enrols one."""
    config: StudyConfig | None
    """None if it is unusable. Until it is approved, neither build its model nor import its code."""
    problem: str | None = None
    """Why it is unusable."""
    coordinator: str | None = None
    offered: bool = False
    """Whether that coordinator proposes it now."""
    approval: Approval | None = None
    run: Path | None = None
    """The folder of its run, once that has begun."""
    finished: bool = False

    @property
    def title(self) -> str | None:
        return self.config.about.title if self.config else None

    @property
    def roster(self) -> dict[str, str | None]:
        return {site.name: site.key for site in self.config.sites} if self.config else {}

    @property
    def phrase(self) -> str | None:
        keys = {site: key for site, key in self.roster.items() if key}
        return roster_phrase(keys) if keys and len(keys) == len(self.roster) else None

    @property
    def decision(self) -> Decision:
        state = self.state
        return state if state in ("approved", "declined", "revoked") else "undecided"


@dataclass(frozen=True)
class Partner:
    """A site whose key the operator has confirmed."""

    name: str
    key: str
    studies: tuple[str, ...]
    """The hashes of the approved studies that list it."""

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.key)


def list_studies(home: Path) -> list[Study]:
    """What coordinators propose now comes first. This reads only the home's own records."""
    site, approvals, dismissals = load_terms(home).site, read_approvals(home), read_dismissals(home)
    found: dict[str, Study] = {}
    offers = filter(None, (_offered(home, site, each) for each in read_coordinators(home).values()))
    for study in sorted(offers, key=lambda each: each.config is None):
        found.setdefault(study.hash, study)
    covered = {each.approval.study for each in found.values() if each.approval}
    for each in reversed(approvals.values()):
        if each.study not in covered:
            study = _stored(home, site, each.study, "approved", each.settings)
            found[each.study] = replace(study, coordinator=each.coordinator, approval=each)
    for turned_down in sorted(dismissals.values(), key=lambda each: each.time, reverse=True):
        if (name := turned_down.study) not in found:
            study = _stored(home, site, name, turned_down.decision, turned_down.settings)
            found[name] = replace(study, coordinator=turned_down.coordinator)
    for study in _allowed_by_policy(home, site, {each.run for each in found.values()}):
        found.setdefault(study.hash, study)
    return list(found.values())


def _offered(home: Path, site: str, coordinator: Coordinator) -> Study | None:
    """None also if it is approved for another coordinator, which this one must not replace."""
    if (proposal := coordinator.proposal) is None:
        return None
    approvals = read_approvals(home)
    study = Study(proposal.study, "unusable", None, coordinator=coordinator.url, offered=True)
    approval = approvals.get(study.hash)
    try:
        study = replace(study, state="enrolling", config=proposal.read(site, coordinator.key))
    except ConfigError as error:
        study = replace(study, problem=str(error))
    if study.config and all(study.roster.values()):
        try:
            enrolment = Enrolment(site, study.config, home).resuming()
        except (ValueError, LookupError, TypeError):
            # One coordinator's proposal must not stop `serve`, or hide the site's other studies.
            study = replace(study, state="unusable", config=None, problem=_INCOMPARABLE)
            return None if approval else study
        approval = approval_of(approvals, enrolment.config, enrolment.run_folder())
        dismissal = read_dismissals(home).get(study.hash)
        state: State = dismissal.decision if dismissal else "proposed"
        if approval and not (dismissal and approval.study != study.hash):
            state = "approved"
        study = _with_run(replace(study, state=state), enrolment)
    if approval and approval.coordinator != coordinator.url:
        return None
    return replace(study, approval=approval)


def _stored(home: Path, site: str, name: str, state: State, settings: dict[str, Any]) -> Study:
    try:
        config = from_agreed(settings)
    except (ValidationError, LookupError, TypeError):
        problem = "this release cannot read the study's settings."
        return Study(name, "unusable" if state == "approved" else state, None, problem)
    return _with_run(Study(name, state, config), Enrolment(site, config, home, driven=True))


def _with_run(study: Study, enrolment: Enrolment) -> Study:
    if not (joined := enrolment.current()):
        return study
    folder = enrolment.folder(joined.run)
    run = folder if begun_in(folder) else None
    return replace(study, run=run, finished=joined.stage == "finished")


def _allowed_by_policy(home: Path, site: str, covered: set[Path | None]) -> Iterator[Study]:
    """The runs that policy.yaml itself allows, as it does after `approve` of release 0.2.0."""
    for folder, begun in begun_runs(home).items():
        if folder in covered:
            continue
        with contextlib.suppress(SecureFLError):
            listed = policy_for(home, begun.config, folder).configurations
            if not listed or {*begun.hashes} & {*listed}:
                study = Study(begun.config.digest().hex(), "approved", begun.config)
                enrolment = Enrolment(site, begun.config, home, driven=True)
                yield replace(_with_run(study, enrolment), run=folder)


def find_study(home: Path, name: str) -> Study:
    """`name` is a study's hash, or its first eight characters or more."""
    name, studies = name.strip().lower(), list_studies(home)
    found = [each for each in studies if re.fullmatch(HASH, name) and each.hash.startswith(name)]
    if len(found) > 1:
        raise InputError(f"{name}: several studies have a hash that begins so. Give more of it.")
    if not found:
        raise InputError(
            f"{name[:64]}: this site knows no study with that hash. A hash changes whenever a site "
            "enrols, or the study is corrected. `secure-fl studies` lists the present ones."
        )
    return found[0]


def ask(home: Path, asker: Asker) -> None:
    """Tell a coordinator the decision on its proposal, and fetch the present one."""
    known = read_coordinators(home).get(url := asker.destination.url)
    own = _offered(home, load_terms(home).site, known) if known else None
    said = {"study": own.hash, "decision": own.decision} if own else {}
    request = ProposalRequest.model_validate({"coordinator": url, **said})
    keep_proposal(home, url, asker.proposal(request))


def refresh(home: Path, only: str | None = None) -> dict[str, str]:
    """Ask each coordinator, or `only` that one. Returns why any could not be asked, by its URL."""
    site, identity = load_terms(home).site, load_identity(home)
    asked = [each for url, each in read_coordinators(home).items() if only in (None, url)]
    problems = {each.url: f"it has not answered within {_PATIENCE:.0f} s." for each in asked}

    def ask_one(coordinator: Coordinator) -> None:
        try:
            ask(home, Asker(coordinator.destination(home), site, identity))
            problems[coordinator.url] = ""
        except (SecureFLError, OSError) as error:
            problems[coordinator.url] = str(error)
            if isinstance(error, WrongLogin):  # Another try could lock the proxy's account.
                problems.update(dict.fromkeys((each.url for each in asked), str(error)))
                asked.clear()

    # A coordinator whose study is over may never answer, and must not hold up the operator.
    for each in asked:
        (thread := threading.Thread(target=ask_one, args=(each,), daemon=True)).start()
        thread.join(_PATIENCE)
    return {url: text for url, text in problems.items() if text}


def approved_study(home: Path, name: str) -> tuple[StudyConfig, str | None]:
    """Return an approved study as this site runs it, and its coordinator's address if known."""
    study = find_study(home, name)
    if study.state != "approved" or study.config is None:
        raise InputError(
            f"the study {study.hash[:12]} is {study.state}, and not approved, so it reads no data "
            "here. See `secure-fl approve`."
        )
    if not study.approval:
        return study.config, None
    config = Reading().applied(study.config, load_terms(home).site)
    return with_weights(config, study.approval.weights), study.coordinator


def with_weights(config: StudyConfig, weights: str | None) -> StudyConfig:
    if not (weights and config.model.weights == LOCAL_WEIGHTS):
        return config
    model = config.model.model_copy(update={"weights": str(typed_path(weights))})
    return config.model_copy(update={"model": model})


def partners(home: Path) -> list[Partner]:
    """Every other site in an approved study, or in the roster of policy.yaml, once for each key."""
    site = load_terms(home).site
    studies: dict[tuple[str, str], list[str]] = {}
    with contextlib.suppress(PolicyError):
        studies |= {entry: [] for entry in load_policy(home).roster.items()}
    for approval in read_approvals(home).values():
        for entry in approval.roster.items():
            studies.setdefault(entry, []).append(approval.study)
    return [
        Partner(name, key, tuple(hashes))
        for (name, key), hashes in sorted(studies.items())
        if name != site
    ]
