"""`approve`: agree to one study. That changes neither the site's policy nor any other study."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from secure_fl.config.agreed import WITHHELD
from secure_fl.config.exported import start_warnings
from secure_fl.config.hashed import LOCAL_WEIGHTS
from secure_fl.config.reading import Reading
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError, InputError
from secure_fl.federation.codes import Code, Refusal
from secure_fl.gate.admission import broken_terms
from secure_fl.network.keys import study_keys
from secure_fl.network.proposals import roster_phrase
from secure_fl.operations.choice_of_data import NoDatasetChosen, dataset_on, only_data
from secure_fl.operations.datasets import dataset_named, existing, known_datasets, store
from secure_fl.operations.differences import Differences, nearest, stated_settings
from secure_fl.operations.scope import Scope, continued, scope_of
from secure_fl.planning.complete import unplanned
from secure_fl.privacy.budget import CapShare
from secure_fl.privacy.exposure import peers_see
from secure_fl.privacy.guarantee import shared_noise_terms
from secure_fl.privacy.plan import site_plan
from secure_fl.protocol.position import START
from secure_fl.results.words import released
from secure_fl.site.enrolment import Enrolment
from secure_fl.site.terms import approval_of, begun_runs, share_of_cap, under
from secure_fl.storage.approvals import (
    Approval,
    Exemption,
    approval_path,
    read_approvals,
    write_approval,
)
from secure_fl.storage.datasets import Dataset
from secure_fl.storage.dismissals import dismissal_path
from secure_fl.storage.home import load_identity
from secure_fl.storage.pins import PIN, not_allowed, pinned
from secure_fl.storage.policy import POLICY, Policy, PolicyError, Terms
from secure_fl.storage.policy_file import load_terms, read_policy_draft
from secure_fl.storage.site_state import SiteState, begun_in

_PEERS_CAN_TELL = (
    "This study has no differential privacy at this site. A partner who holds a labelled image "
    "can test, from the sums that it receives in each round, whether this site trained on it. "
    "Encryption does not prevent that. With a few dozen training patients or fewer, expect the "
    "test to succeed; a larger site is harder to attack, but not safe. Have `dp` added to the "
    "study, unless you trust every partner with that knowledge."
)
_NO_CAP = (
    "This site's policy sets no `epsilon_cap`, so nothing limits what all its studies together "
    "may spend. If that is not meant, set one, and `require_dp: true`."
)


@dataclass(frozen=True)
class Choices:
    """What an operator says along with an approval."""

    data: str | None = None
    dataset: str | None = None
    share_metrics: bool = False
    replace_data: bool = False
    coordinator: str | None = None
    proposed: bool = False
    """Whether the study came from that coordinator, and not from a file of the operator's."""


@dataclass(frozen=True)
class PolicyUpdate:
    """What approving a study would allow."""

    path: Path
    """The site's policy, which stays as it is."""
    study: str
    """The study's hash."""
    config: StudyConfig
    title: str | None
    settings: dict[str, Any]
    """By dotted key: the main settings, and every other that is not at its default."""
    differences: tuple[Differences, ...]
    """From the approved study that it corrects or is most like, or from a run that it continues."""
    dataset: Dataset | None
    lacking: str | None
    """What the operator must still say, such as which dataset. Until then `write` raises."""
    replaced_data: str | None
    """What this study, or the run that it continues, has used until now, if that is other data."""
    coordinator: str | None
    roster: dict[str, str]
    roster_known: bool
    """Whether the site has approved a study with this very roster, and so with this phrase."""
    replaced_keys: tuple[str, ...]
    """Sites for which the policy or an approval holds another key."""
    policy: Policy
    """The terms that will hold for this study."""
    loosened: dict[str, tuple[Any, Any]]
    """The terms that the study would break, each with its standing and its needed value."""
    warnings: tuple[str, ...]
    """Risks that the operator accepts by approving."""
    approvals: tuple[Approval, ...]

    @property
    def file(self) -> Path:
        return approval_path(self.path.parent, self.study)

    @property
    def data(self) -> str | None:
        return self.dataset.data if self.dataset else None

    @property
    def phrase(self) -> str:
        return roster_phrase(self.roster)

    @property
    def cost(self) -> CapShare | None:
        """What a study that has not begun would take of the cap. It reads the dataset's ledger."""
        config, policy = self.config, self.policy
        if self.approvals[0].run or config.rehearsal or not (self.dataset and policy.epsilon_cap):
            return None
        # A ledger that cannot be read stops the study itself, which then says why.
        with contextlib.suppress(Refusal):
            folder = self.dataset.folder(self.path.parent)
            return share_of_cap(config, policy.site, policy.epsilon_cap, folder)
        return None

    def require_phrase(self, phrase: str) -> None:
        if re.findall("[a-z]+", phrase.lower()) != self.phrase.split():
            raise InputError(
                "the phrase is not that of the roster which this site was given, so nothing was "
                "changed. If it is typed correctly, the sites do not all hold the same keys: do "
                "not approve, and tell the other sites."
            )

    def write(self, loosen: bool) -> None:
        if self.lacking or not self.dataset:
            raise InputError(self.lacking)
        if self.loosened and not loosen:
            raise ConfigError(
                f"{self.path}: the study needs looser terms ({', '.join(self.loosened)}), so "
                "nothing was changed. Have the study changed, or agree to them for this study "
                "alone with --loosen."
            )
        store(home := self.path.parent, self.dataset)
        for approval in self.approvals:
            code = tuple(each if PIN in each else pinned(each) for each in approval.model_code)
            write_approval(home, approval.model_copy(update={"model_code": code}))
            dismissal_path(home, approval.study).unlink(missing_ok=True)


def propose_update(config: StudyConfig, site: str, home: Path, choices: Choices) -> PolicyUpdate:
    """Unless data is chosen, a study keeps its own, and a new one takes the site's only dataset."""
    if study_keys(config)[site] != (own := str(load_identity(home).public)):
        raise ConfigError(
            f"sites: the study gives {site} another key than the one in {home}. Send this one to "
            f"whoever keeps the study file: {own}"
        )
    terms, earlier = load_terms(home), read_approvals(home)
    if terms.site != site:
        raise PolicyError(f"{home}: the policy is {terms.site}'s, not {site}'s.")
    stated, known = Reading.of(config.site(site)), known_datasets(home)
    named, data = _named_data(known, choices)
    enrolment = Enrolment(site, config, home, any_data=choices.replace_data, driven=True)
    scope = scope_of(enrolment, earlier, data, choices.replace_data)
    config, folder, roster = scope.studies[0], scope.folder, study_keys(scope.studies[0])
    last = _last_version(home, earlier, scope, choices.coordinator)
    coordinator = choices.coordinator or (last.coordinator if last else None)
    dataset, lacking = named, None
    try:
        data = (
            data or scope.data or (last and last.data) or only_data(known, config.site(site).data)
        )
        moved = choices.replace_data
        dataset = named or dataset_on(data, config, stated, known, last, earlier, moved)
    except NoDatasetChosen as error:
        lacking = str(error)
    if dataset and (misfit := dataset.reading.misfit(config)):
        raise InputError(
            f"the dataset {dataset.name} does not fit this study: {misfit}. Correct it, or add a "
            "second one on the same data, with `secure-fl dataset`."
        )
    if config.model.weights == LOCAL_WEIGHTS:
        lacking = "the study starts from a local model. Name this site's copy with --weights."

    approvals = []
    loosened: dict[str, tuple[Any, Any]] = {}
    for study in scope.studies:
        weights = study.model.weights
        plain = Approval(
            study=study.digest().hex(),
            settings=study.agreed(),
            time=datetime.now(UTC),
            data=dataset.data if dataset else WITHHELD,
            dataset=dataset.name if dataset else "none",
            stated=stated,
            weights=weights if Path(weights or "").is_absolute() else None,
            coordinator=coordinator,
            roster=study_keys(study),
            cohorts=study.cohort_members,
            run=folder.name if folder and begun_in(folder) else None,
            continues=continued(folder, study),
        )
        # Pinning code reads its files, which a mere proposal must not choose.
        needed = _loosened(study, under(plain, terms, home), str if choices.proposed else pinned)
        shared = {"share_metrics": (False, True)} if choices.share_metrics else {}
        approvals.append(_with_exceptions(plain, needed | shared))
        loosened |= needed

    rosters = [read_policy_draft(home).get("roster"), *(each.roster for each in earlier.values())]
    replaced = _replaced_keys(rosters, roster)
    warnings = [*_warnings(config, terms, replaced), *scope.warnings]
    if dataset and stated.stated not in ({}, dataset.reading.stated):
        warnings.append(
            f"The study's author expects {site} to be read with {json.dumps(stated.stated)}. The "
            f"dataset {dataset.name} is read in its own way, and that holds."
        )
    corrected = [last] if last and last.study != approvals[0].study else earlier.values()
    return PolicyUpdate(
        path=home / POLICY,
        study=approvals[0].study,
        config=config,
        title=config.about.title,
        settings=stated_settings(config),
        differences=tuple(_differences(config, corrected, folder, len(scope.studies) > 1)),
        dataset=dataset,
        lacking=lacking,
        replaced_data=scope.data if dataset and scope.data != dataset.data else None,
        coordinator=coordinator,
        roster=roster,
        roster_known=roster in rosters,
        replaced_keys=replaced,
        policy=under(approvals[0], terms, home),
        loosened=loosened,
        warnings=tuple(warnings),
        approvals=tuple(approvals),
    )


def _named_data(
    known: Mapping[str, Dataset], choices: Choices
) -> tuple[Dataset | None, str | None]:
    """The dataset that the operator has named, if any, and the data that they have given."""
    if choices.data and choices.dataset:
        raise InputError("--data and --dataset both name the study's data. Give only one.")
    name = choices.dataset
    if choices.data and choices.data in known and not Path(choices.data).exists():
        name = choices.data
    if name:
        return (named := dataset_named(known, name)), existing(named.data)
    return None, choices.data and existing(choices.data)


def _last_version(
    home: Path, approvals: Mapping[str, Approval], scope: Scope, coordinator: str | None
) -> Approval | None:
    """The approval of this study, of the run that it continues, or of the study that it corrects.

    A coordinator runs one study, so its next proposal corrects the last, unless that has begun.
    """
    begun = begun_in(scope.folder) if scope.folder else None
    for config in (scope.studies[0], *([begun.config] if begun else [])):
        if found := approval_of(approvals, config, scope.folder):
            return found
    own = [each for each in approvals.values() if coordinator and each.coordinator == coordinator]
    used = {
        each
        for run in begun_runs(home).values()
        if not _is_unused(home, run)
        for each in run.hashes
    }
    return own[-1] if own and own[-1].study not in used else None


def _is_unused(home: Path, begun: SiteState) -> bool:
    state = Enrolment(begun.site, begun.config, home).state(begun.run)
    return state is not None and state.turn == START


def _differences(
    config: StudyConfig, earlier: Iterable[Approval], folder: Path | None, covered: bool
) -> Iterator[Differences]:
    begun, settings = begun_in(folder) if folder else None, config.agreed()
    # A run keeps the plan from its survey, so a study that leaves those settings open changes none.
    before = begun and (unplanned(begun.config) if config.needs_survey else begun.config)
    if begun and before and before.digest() != config.digest():
        goes_on = ", which is approved too, with its own settings" * covered
        yield Differences.between(f"run {begun.run}{goes_on}", before.agreed(), settings)
    elif found := nearest(earlier, settings):
        yield found


def _warnings(config: StudyConfig, terms: Terms, replaced: Sequence[str]) -> Iterator[str]:
    # Approving reads no image, so a site of any size is told.
    if peers_see(config, terms.site) and not config.dp_at(terms.site):
        yield _PEERS_CAN_TELL
    dp = config.dp_for(terms.site)
    if dp and dp.noise == "shared" and (plan := site_plan(config, terms.site)):
        yield (
            f"Epsilon is {dp.epsilon:g}, and that is what counts towards the cap. "
            f"{shared_noise_terms(dp.colluders, plan.epsilon_alone)}"
        )
    if terms.epsilon_cap is None:
        yield _NO_CAP
    if replaced:
        yield (
            f"The studies approved before keep the other key of {', '.join(replaced)}. If that "
            "key was lost or stolen, revoke them."
        )
    yield from start_warnings(config)
    if texts := released(config):
        yield " ".join(texts)


def _replaced_keys(known: Sequence[object], roster: dict[str, str]) -> tuple[str, ...]:
    rosters = [each for each in known if isinstance(each, dict)]
    return tuple(
        name
        for name, key in roster.items()
        if any(str(held.get(name, key)).lower() != key for held in rosters)
    )


def _loosened(
    config: StudyConfig, policy: Policy, pin: Callable[[str], str]
) -> dict[str, tuple[Any, Any]]:
    """The least that each term must give way, if the study breaks it."""
    dp = config.dp_charged(policy.site)
    cohort = config.cohort_of(policy.site)
    code = not_allowed(config.code, policy.model_code)
    remedies: dict[Code, dict[str, Any]] = {
        "policy_smallest_cohort": {"smallest_cohort": len(cohort)},
        # Training without DP spends without limit, so it rules out a cap.
        "policy_require_dp": {"require_dp": False, "epsilon_cap": None},
        "policy_epsilon_cap": {"epsilon_cap": dp and dp.epsilon},
        "policy_delta_cap": {"delta_cap": dp and dp.delta},
        "policy_patients": {"each_image_is_a_patient": True},
        "policy_shared_noise": {"shared_noise": True},
        "policy_allow_absence": {"allow_absence": True},
        "policy_model_code": {"model_code": (*policy.model_code, *map(pin, code))},
        "policy_model_weights": {"model_weights": (*policy.model_weights, config.model.weights)},
    }
    return {
        key: (getattr(policy, key), needed)
        for broken in broken_terms(policy.site, config, policy)
        for key, needed in remedies.get(broken, {}).items()
        if needed != getattr(policy, key)
    }


def _with_exceptions(approval: Approval, loosened: Mapping[str, tuple[Any, Any]]) -> Approval:
    added, exceptions = {}, {}
    for key, (standing, needed) in loosened.items():
        if isinstance(standing, tuple):
            added[key] = needed[len(standing) :]
        else:
            exceptions[key] = Exemption(standing=standing, granted=needed)
    return approval.model_copy(update={**added, "exceptions": exceptions})
