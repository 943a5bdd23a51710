"""`approve`: agree to one study. That changes neither the site's policy nor any other study."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from secure_fl.config.agreed import PHANTOM
from secure_fl.config.exported import start_warnings
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError, InputError
from secure_fl.federation.codes import Code
from secure_fl.files.records import StorageError
from secure_fl.gate.admission import broken_terms
from secure_fl.gate.record import read_run_record
from secure_fl.network.keys import home_of, study_keys
from secure_fl.operations.differences import Differences, nearest, stated_settings
from secure_fl.privacy.exposure import peers_see
from secure_fl.site.enrolment import Enrolment, joined_runs
from secure_fl.site.terms import approval_of, may_be_switched, under
from secure_fl.storage.approvals import (
    Approval,
    Exemption,
    approval_path,
    data_of,
    read_approvals,
    write_approval,
)
from secure_fl.storage.home import IDENTITY, load_identity, site_home
from secure_fl.storage.pins import not_allowed, pinned
from secure_fl.storage.policy import POLICY, Policy, PolicyError, Terms
from secure_fl.storage.policy_file import data_path, load_policy, load_terms, read_policy_draft
from secure_fl.storage.site_state import begun_in, run_hashes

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
class PolicyUpdate:
    """What approving a study would allow."""

    path: Path
    """The site's policy, which stays as it is."""
    study: str
    """The study's hash."""
    title: str | None
    settings: dict[str, Any]
    """By dotted key: the main settings, and every other that is not at its default."""
    differences: tuple[Differences, ...]
    """From the most similar approved study, and from a run that keeps its own settings."""
    data: str
    replaced_data: str | None
    """What this study, or the run that it continues, has used until now, if that is other data."""
    roster: dict[str, str]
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

    def write(self, loosen: bool) -> None:
        if self.loosened and not loosen:
            raise ConfigError(
                f"{self.path}: the study needs looser terms ({', '.join(self.loosened)}), so "
                "nothing was changed. Have the study changed, or agree to them for this study "
                "alone with --loosen."
            )
        for approval in self.approvals:
            write_approval(self.path.parent, approval)


def propose_update(
    config: StudyConfig,
    site: str,
    data: str | None,
    *,
    share_metrics: bool = False,
    replace_data: bool = False,
) -> PolicyUpdate:
    """Without `data`, a study keeps its own, and a new one takes the site's only dataset."""
    home = home_of(config, site)
    if study_keys(config)[site] != (own := str(load_identity(home).public)):
        raise ConfigError(
            f"sites: the study gives {site} another key than the one in {home}. Send this one to "
            f"whoever keeps the study file: {own}"
        )
    terms, draft, earlier = load_terms(home), read_policy_draft(home), read_approvals(home)
    if terms.site != site:
        raise PolicyError(f"{home}: the policy is {terms.site}'s, not {site}'s.")
    standing = [data_path(home, draft["data"])] if "data" in draft else []
    datasets = [*standing, *(each.data for each in earlier.values())]
    enrolment = Enrolment(site, config, home, any_data=replace_data, driven=True)
    scope = _scope(enrolment, earlier, data and _existing(data), replace_data)
    data = _existing(data) if data else scope.data or _only(datasets, config.site(site).data)
    studies, folder, config = scope.studies, scope.folder, scope.studies[0]
    roster, before = study_keys(config), scope.data

    approvals = []
    loosened: dict[str, tuple[Any, Any]] = {}
    for study in studies:
        plain = Approval(
            study=study.digest().hex(),
            settings=study.agreed(),
            time=datetime.now(UTC),
            data=data,
            roster=study_keys(study),
            cohorts=study.cohort_members,
            run=folder.name if folder and begun_in(folder) else None,
            continues=_continued(folder, study),
        )
        needed = _loosened(study, under(plain, terms, home))
        shared = {"share_metrics": (False, True)} if share_metrics else {}
        approvals.append(_with_exceptions(plain, needed | shared))
        loosened |= needed

    known = [draft.get("roster"), *(each.roster for each in earlier.values())]
    replaced = _replaced_keys(known, roster)
    return PolicyUpdate(
        path=home / POLICY,
        study=approvals[0].study,
        title=config.about.title,
        settings=stated_settings(config),
        differences=tuple(_differences(config, earlier, folder, len(studies) > 1)),
        data=data,
        replaced_data=before if before != data else None,
        roster=roster,
        replaced_keys=replaced,
        policy=under(approvals[0], terms, home),
        loosened=loosened,
        warnings=(*_warnings(config, terms, replaced), *scope.warnings),
        approvals=tuple(approvals),
    )


@dataclass(frozen=True)
class _Scope:
    """What approving a file approves."""

    studies: tuple[StudyConfig, ...]
    folder: Path | None = None
    """The run that they serve or continue."""
    data: str | None = None
    """Their data until now."""
    warnings: tuple[str, ...] = ()


def _scope(
    enrolment: Enrolment, earlier: Mapping[str, Approval], data: str | None, replace_data: bool
) -> _Scope:
    """A run that has begun gets other data only if the operator says so, or its own is gone."""
    home, file, resumed = enrolment.home, enrolment.config, enrolment.resuming()
    folder, joined = resumed.run_folder(), resumed.current()
    config = file if joined else resumed.config
    before = _data_until_now(home, earlier, config, folder)
    if not (folder and (begun := begun_in(folder))):
        return _Scope((config,), folder, before)
    unfinished = joined is not None and joined.stage != "finished"
    # The study may have been approved again, on other data, for a second run.
    approval = approval_of(earlier, config, folder)
    of_run = data_of(begun) if approval and not approval.fits(begun) else before
    if (data or before) not in (of_run, data_of(begun)) and not replace_data:
        if file.digest() != begun.config.digest():
            note = (
                f"This file could continue run {begun.run}, but on other data it counts as another "
                "study, and that run keeps its data. If the data has moved, add --replace-data."
            )
            return _Scope((file,), warnings=(note,))
        if not unfinished:
            return _Scope((file,), data=before)
        if data_of(begun).startswith(PHANTOM) or Path(data_of(begun)).exists():
            raise InputError(
                f"run {begun.run} of this same study began on {data_of(begun)}. To go on with it "
                "on other data, add --replace-data. Give a second study its own `about.title`."
            )
    # `join` goes on with an unfinished run, whose defaults may be an earlier release's.
    differs = unfinished and resumed.config.digest() != file.digest()
    if differs and (replace_data or _is_switched(home, earlier, resumed.config, folder)):
        return _Scope((file, resumed.config), folder, before)
    # Under `run` it is the driver that chooses between resuming the run and starting the file anew.
    driven = all(each.run != begun.run for each in joined_runs(home).studies.values())
    if driven and config.digest() != file.digest():
        return _Scope((file, config), folder, before)
    return _Scope((config,), folder, before)


def _is_switched(
    home: Path, approvals: Mapping[str, Approval], config: StudyConfig, folder: Path
) -> bool:
    """Whether the run has no approval, and policy.yaml may hold another study's data by now."""
    if (begun := begun_in(folder)) and not approval_of(approvals, config, folder):
        with contextlib.suppress(PolicyError):
            return may_be_switched(begun, load_policy(home))
    return False


def approved_data(config: StudyConfig, sites: Sequence[str]) -> dict[str, str]:
    """Return the data of those of `sites` that have a home here, and have approved the study."""
    found = {}
    for site in sites:
        if site not in config.site_names or not ((home := site_home(site)) / IDENTITY).exists():
            continue
        resumed = Enrolment(site, config, home, driven=True).resuming()
        approvals, folder = read_approvals(home), resumed.run_folder()
        if data := _data_until_now(home, approvals, resumed.config, folder):
            found[site] = data
    return found


def _data_until_now(
    home: Path, approvals: Mapping[str, Approval], config: StudyConfig, folder: Path | None
) -> str | None:
    """The data of this study's approval, or else of the run that it continues."""
    begun = begun_in(folder) if folder else None
    if approval := approval_of(approvals, config, folder):
        return approval.data
    if begun and (approval := approval_of(approvals, begun.config, folder)):
        return approval.data if approval.fits(begun) else data_of(begun)
    with contextlib.suppress(PolicyError):
        policy = load_policy(home)
        if begun:
            return data_of(begun) if may_be_switched(begun, policy) else policy.data
        if config.digest().hex() in policy.configurations:
            return policy.data
    return data_of(begun) if begun else None


def _only(datasets: Sequence[str], otherwise: str) -> str:
    if len(distinct := list(dict.fromkeys(datasets))) > 1:
        raise InputError(
            f"this site has several datasets: {', '.join(distinct)}. Name this study's with --data."
        )
    return distinct[0] if distinct else _existing(otherwise)


def _existing(data: str) -> str:
    if data.startswith(PHANTOM):
        return data
    if not (path := Path(data).expanduser().absolute()).exists():
        raise InputError(f"{path} does not exist. Name this site's manifest or folder with --data.")
    return str(path)


def _continued(folder: Path | None, config: StudyConfig) -> tuple[str, ...]:
    """The hashes under which the run in `folder` has been served, if `config` changes it."""
    begun = begun_in(folder) if folder else None
    if not (folder and begun) or begun.config.digest() == config.digest():
        return ()
    hashes = run_hashes(folder, begun.config)
    with contextlib.suppress(StorageError):
        hashes.update(read_run_record(folder).hashes)
    return tuple(sorted(hashes - {config.digest().hex()}))


def _differences(
    config: StudyConfig, earlier: Mapping[str, Approval], folder: Path | None, covered: bool
) -> Iterator[Differences]:
    begun, settings = begun_in(folder) if folder else None, config.agreed()
    if begun and begun.config.digest() != config.digest():
        goes_on = ", which is approved too, with its own settings" * covered
        yield Differences.between(f"run {begun.run}{goes_on}", begun.config.agreed(), settings)
    elif found := nearest(earlier.values(), settings):
        yield found


def _warnings(config: StudyConfig, terms: Terms, replaced: Sequence[str]) -> Iterator[str]:
    # Approving reads no image, so a site of any size is told.
    if peers_see(config, terms.site) and not config.dp_at(terms.site):
        yield _PEERS_CAN_TELL
    if terms.epsilon_cap is None:
        yield _NO_CAP
    if replaced:
        yield (
            f"The studies approved before keep the other key of {', '.join(replaced)}. If that "
            "key was lost or stolen, revoke them."
        )
    yield from start_warnings(config)


def _replaced_keys(known: Sequence[object], roster: dict[str, str]) -> tuple[str, ...]:
    rosters = [each for each in known if isinstance(each, dict)]
    return tuple(
        name
        for name, key in roster.items()
        if any(str(held.get(name, key)).lower() != key for held in rosters)
    )


def _loosened(config: StudyConfig, policy: Policy) -> dict[str, tuple[Any, Any]]:
    """The least that each term must give way, if the study breaks it."""
    dp = config.dp_at(policy.site)
    cohort = config.cohort_of(policy.site)
    code = not_allowed(config.code, policy.model_code)
    remedies: dict[Code, dict[str, Any]] = {
        "policy_smallest_cohort": {"smallest_cohort": len(cohort)},
        # Training without DP spends without limit, so it rules out a cap.
        "policy_require_dp": {"require_dp": False, "epsilon_cap": None},
        "policy_epsilon_cap": {"epsilon_cap": dp and dp.epsilon},
        "policy_delta_cap": {"delta_cap": dp and dp.delta},
        "policy_patients": {"each_image_is_a_patient": True},
        "policy_allow_absence": {"allow_absence": True},
        "policy_model_code": {"model_code": (*policy.model_code, *map(pinned, code))},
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
