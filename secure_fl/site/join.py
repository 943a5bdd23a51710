"""`join`: one site takes part in one run, and only ever dials out."""

import contextlib
import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from secure_fl.config.study import StudyConfig
from secure_fl.crypto.derive import digest
from secure_fl.crypto.identity import Identity
from secure_fl.errors import InputError
from secure_fl.federation.host import Host, SiteOpener
from secure_fl.federation.progress import Listener, Notice
from secure_fl.federation.work import Job
from secure_fl.gate.client import Client
from secure_fl.gate.job import JobProcess, child
from secure_fl.network.addresses import Destination
from secure_fl.network.bodies import Caller, Offer
from secure_fl.network.limits import Timing
from secure_fl.network.live import publishing
from secure_fl.network.signing import UNKNOWN
from secure_fl.site.activity import Activity, ReportedJob
from secure_fl.site.device_queue import QueuedJob
from secure_fl.site.dialling import dial
from secure_fl.site.enrolment import JOIN_FOLDER, EnrolledSite, Enrolment
from secure_fl.site.link import Link
from secure_fl.site.opening import Sites
from secure_fl.site.service import Service
from secure_fl.storage.lock import FolderInUse, lock_folder

_REAL_TIME = Timing()


def child_jobs(config: StudyConfig, site: str) -> AbstractContextManager[Callable[[], Job]]:
    launch = partial(child, config.resources_at(site).cpus, downloads=False)
    return contextlib.nullcontext(partial(JobProcess, launch, config.deadlines.stall))


def serve_site(
    enrolment: Enrolment,
    destination: Destination,
    jobs: AbstractContextManager[Callable[[], Job]],
    listener: Listener,
    timing: Timing = _REAL_TIME,
    make_host: Callable[[SiteOpener], Host] = Host,
) -> Path:
    """Serve the run to its end, and return its folder. `jobs` is entered once it may begin."""
    site, home = enrolment.site, enrolment.home
    identity, policy = enrolment.admit()
    if (joined := enrolment.current()) and joined.stage == "finished":
        listener(Notice(f"Run {joined.run} has finished. To join another, add --new-run RUN."))
        return enrolment.folder(joined.run)
    with contextlib.ExitStack() as stack:
        (own := home / JOIN_FOLDER / enrolment.study).mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(lock_folder(own))
        except FolderInUse:
            raise InputError(
                f"{home}: `join` is already running for {site} in this study. Stop it first."
            ) from None
        listener(Notice(f"{site} joins the study {enrolment.study}."))
        if joined and (state := enrolment.state(joined.run)) and state.finished:
            text = f"It has ended run {joined.run} after round {state.merged}."
            listener(Notice(f"{text} It trains no more, and connects so that the others go on."))
        elif spending := enrolment.spending(policy):
            listener(Notice(spending))
        client = stack.enter_context(
            contextlib.closing(dial(destination, site, identity, timing.clock))
        )
        client.caller = _caller(home, identity)
        tell, start_job = (lambda text: listener(Notice(text))), stack.enter_context(jobs)
        link = Link(
            client,
            partial(_consider, enrolment, client, tell),
            tell,
            timing,
            has_worked=joined is not None,
        )
        activity = Activity(site, tell)
        sites = Sites(
            lambda _: QueuedJob(ReportedJob(start_job(), activity), home / JOIN_FOLDER, activity),
            lambda _: home,
            deployment="join",
        )
        host = stack.enter_context(contextlib.closing(make_host(EnrolledSite(enrolment, sites))))
        service = Service(enrolment, link, host, activity)
        with publishing(own, service.snapshot):
            service.serve()
    joined = enrolment.current() or enrolment.exported_before_amendment()
    return enrolment.folder(joined.run if joined else client.run)


def _consider(
    enrolment: Enrolment, client: Client, tell: Callable[[str], None], offer: Offer
) -> None:
    answer = ""
    if offer.asks:
        served = enrolment.answer(offer, tell)
        client.run, answer = served.run or UNKNOWN, served.model_dump_json()
    else:
        enrolment.accept(offer)
    client.caller = client.caller.model_copy(update={"served": answer})


def _caller(home: Path, identity: Identity) -> Caller:
    """Copying a folder changes its inode, and a restart does not. Only a keyed hash is sent."""
    signature = identity.sign("home/v1", str((home / JOIN_FOLDER).stat().st_ino).encode())
    return Caller(home=digest("home/v1", signature)[:16].hex(), start=secrets.token_hex(16))
