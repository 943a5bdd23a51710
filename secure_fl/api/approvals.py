"""A hospital that joins once: invitations, datasets, decisions, and its standing service."""

import contextlib
import os
import threading
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from secure_fl.api.arguments import Config, Overrides, StrPath, as_names, as_path, as_study
from secure_fl.api.sites import as_log, home_of_site, placement
from secure_fl.federation.progress import Listener, Notice

if TYPE_CHECKING:
    from secure_fl.operations.enrolling import Enrolled
    from secure_fl.operations.studies import Study
    from secure_fl.operations.withdrawal import Withdrawal
    from secure_fl.storage.datasets import Dataset


def invite(
    config: Config,
    *,
    out: StrPath,
    coordinator: str,
    ca: StrPath | None = None,
    again: Sequence[str] = (),
    overrides: Overrides | None = None,
) -> dict[str, str]:
    """Return an invitation for each site. `out` is the folder that `coordinate` will be given."""
    from secure_fl.coordinator.inviting import invite_sites
    from secure_fl.network.addresses import Destination

    destination = Destination(coordinator, None if ca is None else as_path(ca))
    return invite_sites(as_study(config, overrides), as_path(out), destination, as_names(again))


def enrol(invitation: str, *, site: str | None = None, ca: StrPath | None = None) -> "Enrolled":
    """Enrol this hospital's key, and fetch the proposed study. With `site`, it must be for that."""
    from secure_fl.operations import enrolling

    home = None if site is None else home_of_site(site)
    return enrolling.enrol(invitation, home=home, ca=None if ca is None else as_path(ca))


def studies(*, site: str, fetch: bool = True) -> "list[Study]":
    """List a site's proposed and decided studies. `fetch` asks its coordinators first."""
    from secure_fl.operations.studies import list_studies, refresh

    if fetch:
        refresh(home_of_site(site))
    return list_studies(home_of_site(site))


def decline(study: str, *, site: str, forget: bool = False) -> None:
    """Turn down the proposed study with this hash. With `forget`, ask its coordinator no more."""
    from secure_fl.operations import decisions, studies

    found = studies.find_study(home := home_of_site(site), study)
    if not forget or found.state == "proposed":
        decisions.decline(home, study)
        studies.refresh(home, found.coordinator or "")
    if forget:
        decisions.forget(home, study)


def revoke(study: str, *, site: str) -> None:
    """Take back the approval of the study with this hash. It then sends no further answer."""
    from secure_fl.operations import decisions, studies

    found = studies.find_study(home := home_of_site(site), study)
    decisions.revoke(home, study)
    studies.refresh(home, found.coordinator or "")


def datasets(*, site: str) -> "list[Dataset]":
    """List a site's datasets."""
    from secure_fl.operations.datasets import list_datasets

    return list_datasets(home_of_site(site))


def save_dataset(
    name: str,
    *,
    site: str,
    data: StrPath | None = None,
    settings: Overrides | Sequence[str] = (),
    separate: bool | None = None,
) -> "Dataset":
    """Add or correct a dataset. `separate` declares that it shares no patient with the others."""
    from secure_fl.operations import datasets

    path = None if data is None else os.fspath(data)
    home = home_of_site(site)
    return datasets.save_dataset(home, name, data=path, settings=settings, separate=separate)


def remove_dataset(name: str, *, site: str) -> None:
    """Forget a dataset that no approved study uses. No image is deleted."""
    from secure_fl.operations import datasets

    datasets.remove_dataset(home_of_site(site), name)


def withdraw(
    patient: str, *, site: str, dry_run: bool = False, unseen: bool = False
) -> "Withdrawal":
    """Take a patient out of a site's datasets, cache and later rounds; say what they entered."""
    from secure_fl.operations import withdrawal

    act = withdrawal.trace if dry_run else withdrawal.withdraw
    return act(home_of_site(site), patient, unseen=unseen)


def serve(
    *,
    site: str,
    overrides: Overrides | Sequence[str] = (),
    stop: threading.Event | None = None,
    progress: bool | Listener = True,
) -> None:
    """Run every approved study of a site, until `stop` is set or the process is interrupted.

    `overrides` may set `engine`, `resources`, `deadlines` and `tensorboard`.
    """
    from secure_fl.api.arguments import as_settings
    from secure_fl.operations.join_process import JoinProcess
    from secure_fl.operations.serving import run_service

    home, listener = home_of_site(site), as_log(progress)
    # A Ray for each study would take about 1 GB more, so one is used only if it is there.
    engine = "ray" if os.environ.get("RAY_ADDRESS") else "in_process"
    settings = [f"engine={engine}", *as_settings(overrides)]
    placement(settings)
    start = partial(JoinProcess, home, settings)
    with contextlib.suppress(KeyboardInterrupt):
        run_service(home, start, lambda text: listener(Notice(text)), stop or threading.Event())
