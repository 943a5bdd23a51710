"""The policy that holds for one study: the site's standing terms, and that study's approval."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from secure_fl.config.rehearsal import approved_as
from secure_fl.config.study import StudyConfig
from secure_fl.federation.codes import Refusal
from secure_fl.files.records import StorageError
from secure_fl.gate.budget import intact_ledger
from secure_fl.gate.record import read_run_record
from secure_fl.privacy.budget import CapShare, cap_share
from secure_fl.storage.approvals import APPROVALS, Approval, approval_path, data_of, read_approvals
from secure_fl.storage.datasets import ledger_folders, read_dataset
from secure_fl.storage.dismissals import dismissal_path, read_dismissals
from secure_fl.storage.home import REHEARSALS, RUNS
from secure_fl.storage.place import RunPlace
from secure_fl.storage.policy import POLICY, Policy, Terms
from secure_fl.storage.policy_file import load_policy, load_terms, read_policy_draft
from secure_fl.storage.site_state import SiteState, begun_in, run_hashes


def approval_of(
    approvals: Mapping[str, Approval], config: StudyConfig, folder: Path | None = None
) -> Approval | None:
    """`folder` holds the study's run, which may have been approved under an earlier hash."""
    return next((approvals[each] for each in hashes_of(config, folder) if each in approvals), None)


def hashes_of(config: StudyConfig, folder: Path | None = None) -> tuple[str, ...]:
    """The hashes by which the operator may have decided on this study, its own first."""
    earlier = run_hashes(folder, config) if folder else ()
    return config.digest().hex(), *approved_as(config), *sorted(earlier)


def is_dismissed(home: Path, hashes: Iterable[str]) -> bool:
    """Whether the first of these hashes on which the operator has decided was turned down."""
    for each in hashes:
        if approval_path(home, each).exists():
            return False
        if dismissal_path(home, each).exists():
            return True
    return False


def begun_runs(home: Path) -> dict[Path, SiteState]:
    """Every run of a site but its rehearsals, by its folder."""
    folders = (run for each in ledger_folders(home) for run in sorted((each / RUNS).glob("*")))
    return {folder: begun for folder in folders if (begun := begun_in(folder))}


def place_of(home: Path, config: StudyConfig, run: str) -> RunPlace:
    """A rehearsal keeps a split and a ledger of its own, and so does a separate dataset."""
    if config.rehearsal:
        return RunPlace(home / REHEARSALS / run, home / REHEARSALS / run, run)
    found = (each for each in ledger_folders(home) if run and (each / RUNS / run).exists())
    if (own := next(found, None)) is None:
        approval = approval_of(read_approvals(home), config)
        own = read_dataset(home, approval.dataset).folder(home) if approval else home
    return RunPlace(own, own / RUNS / run, run)


def policy_for(
    home: Path, config: StudyConfig, folder: Path | None = None, *, to_finish: bool = False
) -> Policy:
    """Return the policy by which the gate judges this study, whose run may be in `folder`.

    A study without an approval has policy.yaml alone. Raises `PolicyError` for a wrong file, and
    `Refusal` if that file says nothing of this study. `to_finish` overlooks that it was revoked.
    """
    if not to_finish and is_dismissed(home, hashes_of(config, folder)):
        raise Refusal(
            "policy_configurations",
            "This site has declined or revoked the study. `secure-fl approve` undoes that.",
        )
    approvals = read_approvals(home)
    if to_finish:
        revoked = (each.approval for each in read_dismissals(home).values())
        approvals = {each.study: each for each in revoked if each} | approvals
    if approval := approval_of(approvals, config, folder):
        return under(approval, load_terms(home), home, approvals.values())
    # The folder outlasts its files, so revoking the last approval does not admit every study.
    approves = (home / APPROVALS).exists()
    if approves and "data" not in read_policy_draft(home):
        raise Refusal("policy_configurations")
    policy = load_policy(home)
    if approves and not policy.configurations:
        # A site that approves its studies takes no others, but a run that needed none goes on.
        begun = begun_in(folder) if folder and not _needed_approval(folder) else None
        if not begun or (begun.config.digest(), data_of(begun)) != (config.digest(), policy.data):
            raise Refusal("policy_configurations")
    return policy


def _needed_approval(folder: Path) -> bool:
    """Whether the run began under an approval, or under a policy that listed its studies."""
    try:
        return bool(read_run_record(folder).first_listed)
    except StorageError:
        return False


def under(approval: Approval, terms: Terms, home: Path, others: Iterable[Approval] = ()) -> Policy:
    """Return the standing terms with an approval's data, partners and exceptions."""
    # The gate must know which other lengths were approved beforehand: that extends no run.
    own = _without_length(approval.settings)
    lengths = [each.study for each in others if _without_length(each.settings) == own]
    listed = [h for h in (*terms.configurations, *lengths) if h not in approval.continues]
    fields = {
        **terms.model_dump(),
        **approval.loosened(terms),
        **approval.model_dump(include={"data", "roster", "cohorts"}),
        "configurations": tuple(dict.fromkeys((approval.study, *listed))),
    }
    try:
        return Policy.model_validate(fields)
    except ValidationError as error:
        path = approval_path(home, approval.study)
        raise Approval.FORMAT.damaged(path, error.errors()[0]["msg"]) from None


def _without_length(settings: Mapping[str, Any]) -> dict[str, Any]:
    sites = [{**site, "dp": None} for site in settings["sites"]]
    return {**settings, "rounds": None, "dp": None, "sites": sites}


def may_be_switched(begun: SiteState, policy: Policy) -> bool:
    """Whether the one `data` in policy.yaml may be meant for another study than this run's."""
    others = set(policy.configurations) - {*begun.hashes, begun.config.digest().hex()}
    return bool(others) and not begun.config.rehearsal and data_of(begun) != policy.data


def require_own_data(home: Path, config: StudyConfig, folder: Path, policy: Policy) -> None:
    """Refuse to go on with a run on data that the operator may have named for another study."""
    if not (begun := begun_in(folder)):
        return
    approval = approval_of(read_approvals(home), config, folder)
    if approval and not approval.fits(begun):
        raise Refusal(
            "changed",
            f"This study was approved on other data than run {begun.run} began on. If the run is "
            "to go on with that data, approve the study again with --replace-data.",
        )
    ledger = read_dataset(home, approval.dataset).folder(home) if approval else None
    if ledger and not config.rehearsal and folder.resolve().parents[1] != ledger.resolve():
        raise Refusal(
            "changed",
            f"Run {begun.run} is charged to another ledger than this study's dataset has. Approve "
            "the study on the dataset that the run began on.",
        )
    if not approval and may_be_switched(begun, policy):
        raise Refusal(
            "changed",
            f"{home / POLICY} lists several studies, and its `data` is not what run {begun.run} "
            "began on. Run `secure-fl approve` on this study, to give it its own data again.",
        )


def share_of_cap(
    config: StudyConfig, site: str, cap: float | None, folder: Path
) -> CapShare | None:
    """What the study would take of the cap, after all that the ledger in `folder` holds."""
    ledger = intact_ledger(folder)
    return cap_share(config, site, cap, ledger.releases() if ledger else ())
