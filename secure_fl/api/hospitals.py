"""A study between hospitals: their keys and policies, the coordinator, and joining it."""

import contextlib
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from secure_fl.api.arguments import (
    DEMO,
    Config,
    Overrides,
    StrPath,
    as_path,
    as_study,
    silent,
)
from secure_fl.api.sites import (
    as_hash,
    as_log,
    home_of_site,
    require_site_name,
    require_whole_hash,
    study_at,
)
from secure_fl.config.study import StudyConfig
from secure_fl.errors import InputError
from secure_fl.federation.hosting import Hosting
from secure_fl.federation.progress import Listener, Notice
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
    from secure_fl.storage.home import site_home
    from secure_fl.storage.new_identity import set_up_home

    require_site_name(name)
    return f"{name}: {set_up_home(site_home(name), name)}"


def approve(
    config: Config | None = None,
    *,
    site: str,
    data: StrPath | None = None,
    dataset: str | None = None,
    weights: StrPath | None = None,
    loosen: bool = False,
    share_metrics: bool = False,
    replace_data: bool = False,
    phrase: str | None = None,
    coordinator: str | None = None,
    ca: StrPath | None = None,
    overrides: Overrides | Sequence[str] | None = None,
    confirm: "Callable[[PolicyUpdate], None] | None" = None,
) -> Path:
    """Approve one study, unless `confirm` raises. Returns the path of the site's policy.

    `config` is its file, or the hash of a proposal. With `confirm`, the hash's start will do, and
    none means the one study that awaits a decision. A `phrase` must be the roster's. `serve` finds
    a file's study at `coordinator`.
    """
    from secure_fl.network.addresses import Destination
    from secure_fl.network.keys import home_of
    from secure_fl.operations import decisions
    from secure_fl.operations.approval import Choices, propose_update
    from secure_fl.site.coordinators import add_coordinator, read_coordinators

    path, trusted = None if data is None else os.fspath(data), None if ca is None else as_path(ca)
    if ca is not None and coordinator is None:
        raise InputError("--ca belongs with --coordinator. Give both, or neither.")
    url = coordinator and Destination(coordinator, trusted).url.rstrip("/")
    choices = Choices(path, dataset, share_metrics, replace_data, url)
    if config is None or as_hash(config):
        if overrides:
            raise InputError("--set: a proposed study is fixed. Ask its author to change it.")
        if confirm is None:
            require_whole_hash(config)
        home = home_of_site(site)
        name = decisions.to_decide(home, None if config is None else as_hash(config))
        own = None if weights is None else os.fspath(weights)
        update = decisions.review_with(home, name, choices, own)
    elif weights is not None:
        raise InputError("--weights is for a proposal. With a file, use --set model.weights=PATH.")
    else:
        home = home_of(study := as_study(config, overrides), site)
        update = propose_update(study, site, home, choices)
    if phrase is not None:
        update.require_phrase(phrase)
    (confirm or silent)(update)
    update.write(loosen)
    if url and (trusted or url not in read_coordinators(home)):
        add_coordinator(home, url, trusted)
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
    from secure_fl.api.results import presenting
    from secure_fl.coordinator.coordinate import aggregator_host, serve_study
    from secure_fl.coordinator.port import open_port

    study, folder, listener = (
        as_study(config, overrides, rehearse),
        as_path(out).absolute(),
        as_log(progress),
    )
    host: AbstractContextManager[Hosting] = contextlib.closing(aggregator_host(folder))
    if study.engine == "ray" and not find_spec("ray"):
        listener(Notice("Ray is not installed, so the aggregator runs in this process."))
    elif study.engine == "ray":
        from secure_fl.actors.single import aggregator_actor

        host = aggregator_actor(study, partial(aggregator_host, folder), listener)
    port = open_port(listen, *(None if f is None else as_path(f) for f in (tls_cert, tls_key)))
    with port.socket, presenting(folder, listener):
        return serve_study(study, folder, port, host, resume=resume, quota=quota, listener=listener)


def check_join(
    config: Config,
    *,
    site: str,
    coordinator: str | None = None,
    ca: StrPath | None = None,
    new_run: str | None = None,
    overrides: Overrides | Sequence[str] | None = None,
    progress: "Callable[[JoinCheck], None] | None" = None,
) -> "list[JoinCheck]":
    """Try all that `join` needs, without joining. Problems are returned, not raised."""
    from secure_fl.operations.preflight import run_checks

    checks, (study, approved_for) = [], study_at(site, config, overrides)
    for each in run_checks(*_joining(study, site, coordinator or approved_for, ca, new_run)):
        checks.append(each)
        (progress or silent)(each)
    return checks


def join(
    config: Config,
    *,
    site: str,
    coordinator: str | None = None,
    ca: StrPath | None = None,
    new_run: str | None = None,
    rehearse: bool = False,
    overrides: Overrides | Sequence[str] | None = None,
    progress: bool | Listener = True,
    served: bool = False,
) -> Path:
    """Take part in one run as `site`, dialling out to `coordinator`; return the run's folder.

    `config` may be the hash of an approved study. `served` is for `serve` alone.
    """
    from secure_fl.site.join import child_jobs, serve_site
    from secure_fl.site.served import fetching_weights, stop_when_input_ends

    if served:
        stop_when_input_ends()
    (study, approved_for), listener = study_at(site, config, overrides, rehearse), as_log(progress)
    enrolment, destination = _joining(study, site, coordinator or approved_for, ca, new_run)
    jobs = child_jobs(study, site)
    if study.engine == "ray":
        from secure_fl.actors.single import job_actors

        jobs = job_actors(study, site, listener, shared=served)
    jobs = fetching_weights(jobs, study) if served else jobs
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
    study: StudyConfig, site: str, coordinator: str | None, ca: StrPath | None, new_run: str | None
) -> "tuple[Enrolment, Destination]":
    from secure_fl.network.addresses import Destination
    from secure_fl.network.keys import home_of
    from secure_fl.site.coordinators import read_coordinators
    from secure_fl.site.enrolment import Enrolment

    if coordinator is None:
        raise InputError("--coordinator is missing. Give the coordinator's https:// address.")
    destination = Destination(coordinator, None if ca is None else as_path(ca))
    home = home_of(study, site)
    if ca is None and (known := read_coordinators(home).get(coordinator.rstrip("/"))):
        destination = known.destination(home)
    return Enrolment(site, study, home, new_run).resuming(), destination
