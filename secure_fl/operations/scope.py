"""What approving a study's file covers: which versions of it, which run, and which data."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from secure_fl.config.agreed import PHANTOM
from secure_fl.config.reading import Reading
from secure_fl.config.study import StudyConfig
from secure_fl.errors import InputError
from secure_fl.files.records import StorageError
from secure_fl.gate.record import read_run_record
from secure_fl.planning.complete import unplanned
from secure_fl.site.enrolment import Enrolment, joined_runs
from secure_fl.site.terms import approval_of, may_be_switched
from secure_fl.storage.approvals import Approval, data_of, read_approvals
from secure_fl.storage.datasets import Dataset, read_dataset
from secure_fl.storage.home import IDENTITY, site_home
from secure_fl.storage.policy import PolicyError
from secure_fl.storage.policy_file import load_policy
from secure_fl.storage.site_state import begun_in, run_hashes


@dataclass(frozen=True)
class Scope:
    """What approving a file approves."""

    studies: tuple[StudyConfig, ...]
    folder: Path | None = None
    """The run that they serve or continue."""
    data: str | None = None
    """Their data until now."""
    warnings: tuple[str, ...] = ()


def scope_of(
    enrolment: Enrolment, earlier: Mapping[str, Approval], data: str | None, replace_data: bool
) -> Scope:
    """A run that has begun gets other data only if the operator says so, or its own is gone."""
    home, file, resumed = enrolment.home, enrolment.config, enrolment.resuming()
    folder, joined = resumed.run_folder(), resumed.current()
    # The file of a study that configures itself covers the plan of its run.
    covers = file.needs_survey and file.digest() == unplanned(resumed.config).digest()
    config = file if joined or covers else resumed.config
    before = _data_until_now(home, earlier, config, folder)
    if not (folder and (begun := begun_in(folder))):
        # The file may borrow settings from a run that never trained, and may also start anew.
        both = config.digest() != file.digest()
        return Scope((file, config) if both else (config,), folder, before)
    unfinished = joined is not None and joined.stage != "finished"
    # The study may have been approved again, on other data, for a second run.
    approval = approval_of(earlier, config, folder)
    of_run = data_of(begun) if approval and not approval.fits(begun) else before
    if (data or before) not in (of_run, data_of(begun)) and not replace_data:
        if file.digest() != unplanned(begun.config).digest():
            note = (
                f"This file could continue run {begun.run}, but on other data it counts as another "
                "study, and that run keeps its data. If the data has moved, add --replace-data."
            )
            return Scope((file,), warnings=(note,))
        if not unfinished:
            return Scope((file,), data=before)
        if data_of(begun).startswith(PHANTOM) or Path(data_of(begun)).exists():
            raise InputError(
                f"run {begun.run} of this same study began on {data_of(begun)}. To go on with it "
                "on other data, add --replace-data. Give a second study its own `about.title`."
            )
    # `join` goes on with an unfinished run, whose defaults may be an earlier release's.
    differs = unfinished and not covers and resumed.config.digest() != file.digest()
    if differs and (replace_data or _is_switched(home, earlier, resumed.config, folder)):
        return Scope((file, resumed.config), folder, before)
    # Under `run` it is the driver that chooses between resuming the run and starting the file anew.
    driven = all(each.run != begun.run for each in joined_runs(home).studies.values())
    # And a site that has yet to hear of a survey's plan goes by the file.
    if (driven or file.needs_survey) and config.digest() != file.digest():
        return Scope((file, config), folder, before)
    return Scope((config,), folder, before)


def _is_switched(
    home: Path, approvals: Mapping[str, Approval], config: StudyConfig, folder: Path
) -> bool:
    """Whether the run has no approval, and policy.yaml may hold another study's data by now."""
    if (begun := begun_in(folder)) and not approval_of(approvals, config, folder):
        with contextlib.suppress(PolicyError):
            return may_be_switched(begun, load_policy(home))
    return False


def approved_data(config: StudyConfig, sites: Sequence[str]) -> dict[str, Dataset]:
    """Return the data of those of `sites` that have a home here, and have approved the study.

    If the file has since been given another reading, that holds, so that it can be tried.
    """
    found = {}
    for site in sites:
        if site not in config.site_names or not ((home := site_home(site)) / IDENTITY).exists():
            continue
        resumed = Enrolment(site, config, home, driven=True).resuming()
        approvals, folder = read_approvals(home), resumed.run_folder()
        stated = Reading.of(config.site(site))
        if approval := approval_of(approvals, resumed.config, folder):
            found[site] = read_dataset(home, approval.dataset)
            if stated.stated not in ({}, approval.stated.stated):
                found[site] = found[site].model_copy(update={"reading": stated})
        elif data := _data_until_now(home, approvals, resumed.config, folder):
            found[site] = Dataset(name=site, data=data, reading=stated)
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


def continued(folder: Path | None, config: StudyConfig) -> tuple[str, ...]:
    """The hashes under which the run in `folder` has been served, if `config` changes it."""
    begun = begun_in(folder) if folder else None
    if not (folder and begun) or begun.config.digest() == config.digest():
        return ()
    hashes = run_hashes(folder, begun.config)
    with contextlib.suppress(StorageError):
        hashes.update(read_run_record(folder).hashes)
    return tuple(sorted(hashes - {config.digest().hex()}))
