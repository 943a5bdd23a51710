"""A study between hospitals: their keys and policies, the coordinator, and joining it."""

import contextlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter, ValidationError

from secure_fl.api.arguments import (
    DEMO,
    Config,
    Overrides,
    StrPath,
    as_listener,
    as_path,
    as_study,
    silent,
)
from secure_fl.config.agreed import SiteName
from secure_fl.config.study import StudyConfig
from secure_fl.errors import InputError
from secure_fl.federation.hosting import Hosting
from secure_fl.federation.progress import Listener
from secure_fl.network.limits import QUOTA_MEGABYTES
from secure_fl.storage.summary import Summary

if TYPE_CHECKING:
    from secure_fl.network.addresses import Destination
    from secure_fl.operations.approval import PolicyUpdate
    from secure_fl.operations.preflight import JoinCheck
    from secure_fl.operations.status import Status
    from secure_fl.site.enrolment import Enrolment


def keygen(name: str) -> str:
    """Give a site an identity and a starter policy, unless it has them; return its roster entry."""
    from secure_fl.storage.home import IDENTITY, load_identity, site_home
    from secure_fl.storage.new_identity import create_identity
    from secure_fl.storage.policy_file import write_policy_template

    try:
        TypeAdapter(SiteName).validate_python(name)
    except ValidationError:
        raise InputError(
            f"{name!r} cannot name a site. Use up to 63 letters, digits, `-` and `_`, beginning "
            "with a letter or a digit."
        ) from None
    folder = site_home(name)
    if not (folder / IDENTITY).exists():
        create_identity(folder)
    public = str(load_identity(folder).public)
    write_policy_template(folder, name, public)
    return f"{name}: {public}"


def approve(
    config: Config,
    *,
    site: str,
    data: StrPath | None = None,
    loosen: bool = False,
    share_metrics: bool = False,
    replace_data: bool = False,
    overrides: Overrides | None = None,
    confirm: "Callable[[PolicyUpdate], None] | None" = None,
) -> Path:
    """Approve one study, unless `confirm` raises. Returns the path of the site's policy."""
    from secure_fl.operations.approval import propose_update

    update = propose_update(
        as_study(config, overrides),
        site,
        None if data is None else os.fspath(data),
        share_metrics=share_metrics,
        replace_data=replace_data,
    )
    (confirm or silent)(update)
    update.write(loosen)
    return update.path


def coordinate(
    config: Config,
    *,
    out: StrPath,
    listen: str,
    tls_cert: StrPath | None = None,
    tls_key: StrPath | None = None,
    resume: bool = False,
    quota: int = QUOTA_MEGABYTES,
    rehearse: bool = False,
    overrides: Overrides | None = None,
    progress: bool | Listener = True,
) -> Summary:
    """Run a study's coordinator at `HOST:PORT`, for sites that `join` it. `quota` is in MB."""
    from secure_fl.coordinator.coordinate import aggregator_host, serve_study
    from secure_fl.coordinator.port import open_port

    study, folder, listener = (
        as_study(config, overrides, rehearse),
        as_path(out).absolute(),
        _log(progress),
    )
    host: AbstractContextManager[Hosting] = contextlib.closing(aggregator_host(folder))
    if study.engine == "ray":
        from secure_fl.actors.single import aggregator_actor

        host = aggregator_actor(study, partial(aggregator_host, folder), listener)
    port = open_port(listen, *(None if f is None else as_path(f) for f in (tls_cert, tls_key)))
    with port.socket:
        return serve_study(study, folder, port, host, resume=resume, quota=quota, listener=listener)


def check_join(
    config: Config,
    *,
    site: str,
    coordinator: str,
    ca: StrPath | None = None,
    new_run: str | None = None,
    overrides: Overrides | None = None,
    progress: "Callable[[JoinCheck], None] | None" = None,
) -> "list[JoinCheck]":
    """Try all that `join` needs, without joining. Problems are returned, not raised."""
    from secure_fl.operations.preflight import run_checks

    checks = []
    for each in run_checks(*_joining(as_study(config, overrides), site, coordinator, ca, new_run)):
        checks.append(each)
        (progress or silent)(each)
    return checks


def join(
    config: Config,
    *,
    site: str,
    coordinator: str,
    ca: StrPath | None = None,
    new_run: str | None = None,
    rehearse: bool = False,
    overrides: Overrides | None = None,
    progress: bool | Listener = True,
) -> Path:
    """Take part in one run as `site`, dialling out to `coordinator`; return the run's folder."""
    from secure_fl.site.join import child_jobs, serve_site

    study, listener = as_study(config, overrides, rehearse), _log(progress)
    enrolment, destination = _joining(study, site, coordinator, ca, new_run)
    jobs = child_jobs(study, site)
    if study.engine == "ray":
        from secure_fl.actors.single import job_actors

        jobs = job_actors(study, site, listener)
    return serve_site(enrolment, destination, jobs, listener)


def finish(folder: StrPath) -> dict[Path, int]:
    """End a run at its last stored round, with no coordinator; return each model and its round."""
    from secure_fl.site.finish import finish_run, run_folders

    return {each / "model": finish_run(each) for each in run_folders(as_path(folder))}


def status(folder: StrPath) -> "Status":
    """Say where a run stands, from the coordinator's folder or from a site's home."""
    from secure_fl.operations.status import read_status

    return read_status(as_path(folder))


def deploy_local(
    config: Config | None = None,
    *,
    out: StrPath,
    overrides: Overrides | None = None,
    progress: bool = True,
) -> Summary:
    """Run `coordinate` and every site's `join` on this machine, each as a process of its own."""
    from secure_fl.operations.local import CoordinatorEcho, deploy

    study = as_study(DEMO if config is None else config, overrides)
    return deploy(study, as_path(out).absolute(), CoordinatorEcho() if progress else silent)


def _joining(
    study: StudyConfig, site: str, coordinator: str, ca: StrPath | None, new_run: str | None
) -> "tuple[Enrolment, Destination]":
    from secure_fl.network.addresses import Destination
    from secure_fl.network.keys import home_of
    from secure_fl.site.enrolment import Enrolment

    destination = Destination(coordinator, None if ca is None else as_path(ca))
    return Enrolment(site, study, home_of(study, site), new_run).resuming(), destination


def _log(progress: bool | Listener) -> Listener:
    from secure_fl.network.words import plain_log

    return plain_log() if progress is True else as_listener(progress)
