"""`join`: one site takes part in one run, and only ever dials out."""

import contextlib
from contextlib import AbstractContextManager
from pathlib import Path

from secure_fl.errors import InputError
from secure_fl.federation.host import Host
from secure_fl.federation.hosting import Hosting
from secure_fl.federation.progress import Listener, Notice
from secure_fl.gate.client import Client
from secure_fl.gate.courier import Courier
from secure_fl.gate.enrolment import JOIN_FOLDER, EnrolledSite, Enrolment
from secure_fl.gate.link import Link, Timing
from secure_fl.gate.opening import RealSites
from secure_fl.network.addresses import Destination
from secure_fl.network.live import publishing
from secure_fl.storage.lock import FolderInUse, lock_folder

_REAL_TIME = Timing()


def site_host(enrolment: Enrolment, own_process: bool) -> Host:
    """A host that opens only the enrolled site, run and study."""
    config, home = enrolment.config, enrolment.home
    if cpus := config.resources_at(enrolment.site).cpus:
        import torch

        torch.set_num_threads(cpus)
    return Host(
        EnrolledSite(enrolment, RealSites(home=lambda _: home, deployment="join")),
        own_process=own_process,
    )


def serve_site(
    enrolment: Enrolment,
    destination: Destination,
    host: AbstractContextManager[Hosting],
    listener: Listener,
    timing: Timing = _REAL_TIME,
) -> Path:
    """Serve the run to its end, and return its folder. `host` wraps a `site_host`."""
    site, home = enrolment.site, enrolment.home
    identity, policy = enrolment.admit()
    if (joined := enrolment.current()) and joined.stage == "finished":
        listener(Notice(f"Run {joined.run} has finished. To join another, add --new-run RUN."))
        return enrolment.folder(joined.run)
    with contextlib.ExitStack() as stack:
        (home / JOIN_FOLDER).mkdir(exist_ok=True)
        try:
            stack.enter_context(lock_folder(home / JOIN_FOLDER))
        except FolderInUse:
            raise InputError(
                f"{home}: `join` is already running for {site}. Stop it first."
            ) from None
        listener(Notice(f"{site} joins the study {enrolment.study}."))
        if spending := enrolment.spending(policy):
            listener(Notice(spending))
        client = stack.enter_context(contextlib.closing(Client(destination, site, identity)))
        link = Link(client, enrolment.accept, listener, timing, has_worked=joined is not None)
        courier = Courier(enrolment, link, stack.enter_context(host), listener, timing)
        with publishing(home, courier.snapshot):
            courier.serve()
    return enrolment.folder(joined.run if joined else client.run)
