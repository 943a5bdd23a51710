"""`join --check`: try all that `join` needs, in order, without joining or spending anything."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from secure_fl.config.study import StudyConfig
from secure_fl.errors import SecureFLError
from secure_fl.gate.admission import with_own_paths
from secure_fl.gate.client import Client, Failure
from secure_fl.models.hub import without_downloads
from secure_fl.network.addresses import Destination
from secure_fl.network.bodies import RequestRefused
from secure_fl.network.limits import PART_BYTES
from secure_fl.site import diagnosis
from secure_fl.site.diagnosis import LinkError
from secure_fl.site.dialling import dial
from secure_fl.site.enrolment import Enrolment, check_release
from secure_fl.storage.home import load_identity
from secure_fl.storage.lock import lock_folder
from secure_fl.storage.policy import POLICY

_HOPS = ("name lookup", "proxy", "connection", "certificate", "key")
_AFTER_HOPS = ("release", "study hash", "transfer")


@dataclass(frozen=True)
class JoinCheck:
    """The result of one of the checks. `text` holds the remedy if it has failed."""

    name: str
    result: Literal["ok", "failed", "skipped"]
    text: str = ""


class _RefusedLogin(JoinCheck):
    """The proxy has refused this site's password."""


def run_checks(enrolment: Enrolment, destination: Destination) -> Iterator[JoinCheck]:
    """A check is skipped if one that it depends on has failed."""
    try:
        identity = load_identity(enrolment.home)
    except SecureFLError:
        link = list(_skipped(*_HOPS, *_AFTER_HOPS))
    else:
        with contextlib.closing(dial(destination, enrolment.site, identity)) as client:
            link = list(_check_link(enrolment, client))
    # The link is tried first, or the download of weights would repeat a refused password.
    if any(isinstance(check, _RefusedLogin) for check in link):
        with without_downloads():
            site = list(_check_site(enrolment))
        yield from site
    else:
        yield from _check_site(enrolment)
    yield from link


def _attempt(name: str, check: Callable[[], str | None], passed: str = "") -> JoinCheck:
    try:
        return JoinCheck(name, "ok", check() or passed)
    except SecureFLError as error:
        return JoinCheck(name, "failed", str(error))


def _skipped(*names: str) -> Iterator[JoinCheck]:
    return (JoinCheck(name, "skipped") for name in names)


def _check_site(enrolment: Enrolment) -> Iterator[JoinCheck]:
    config, site, home = enrolment.config, enrolment.site, enrolment.home
    try:
        _, policy = enrolment.admit()
        spending = enrolment.spending(policy)
        _try_locking(home)
    except SecureFLError as error:
        yield JoinCheck("policy", "failed", str(error))
        # No file is read, and no code imported, for a study that the site refuses.
        yield from _skipped("data", "weights")
    else:
        yield JoinCheck("policy", "ok", f"{home / POLICY} allows this study. {spending or ''}")
        yield from _check_data_and_model(
            enrolment, with_own_paths(enrolment.as_read(policy), policy)
        )
    yield _attempt("device", lambda: _device(config, site))


def _try_locking(home: Path) -> None:
    """In a folder of its own, since a `join` may be running."""
    try:
        with TemporaryDirectory(dir=home) as folder, lock_folder(Path(folder)):
            pass
    except OSError as error:
        raise SecureFLError(
            f"{home} cannot be written ({error.strerror}). Free some space, or correct its owner."
        ) from None


def _check_data_and_model(enrolment: Enrolment, config: StudyConfig) -> Iterator[JoinCheck]:
    from secure_fl.jobs.check import check_study

    found = check_study(config, lambda _: enrolment.ledger_folder, sites=[enrolment.site])
    (report,) = found.sites
    patients = ", ".join(f"{count} {split}" for split, count in report.patients.items())
    warnings = [f"warning: {text}" for text in report.warnings]
    yield _listing("data", report.problems, "\n".join([f"patients: {patients}", *warnings]))
    needs = [f"estimate: {each}" for each in found.estimates.values()]
    built = "\n".join([f"{found.config.model.backbone} builds", *needs])
    yield _listing("weights", found.study_problems, built)


def _listing(name: str, problems: tuple[str, ...], otherwise: str) -> JoinCheck:
    return JoinCheck(name, "failed" if problems else "ok", "\n".join(problems) or otherwise)


def _device(config: StudyConfig, site: str) -> str:
    from secure_fl.jobs.device import choose_device

    wanted = config.resources_at(site).wanted_device
    notes: list[str] = []
    try:
        return "\n".join([choose_device(wanted, notes.append), *notes])
    except SecureFLError as error:
        raise SecureFLError(
            f"{error} Provide a working one, or add `--set resources.device=cpu`."
        ) from None


def _check_link(enrolment: Enrolment, client: Client) -> Iterator[JoinCheck]:
    """One signed request passes every hop, and its error says at which it stopped."""
    passed = _hop_notes(client)
    try:
        with _as_link_error(client):
            offer = client.offer()
    except LinkError as error:
        at = _HOPS.index(error.hop if error.hop in _HOPS else "connection")
        yield from (JoinCheck(hop, "ok", passed[hop]) for hop in _HOPS[:at])
        kind = _RefusedLogin if isinstance(error, diagnosis.WrongLogin) else JoinCheck
        yield kind(_HOPS[at], "failed", str(error))
        yield from _skipped(*_HOPS[at + 1 :], *_AFTER_HOPS)
        return
    yield from (JoinCheck(hop, "ok", passed[hop]) for hop in _HOPS)
    yield _attempt("release", lambda: check_release(offer), offer.release)
    yield _attempt("study hash", lambda: enrolment.check(offer), offer.study)
    yield _attempt("transfer", lambda: _transfer(client))


def _hop_notes(client: Client) -> dict[str, str]:
    destination, proxy = client.destination, client.proxy
    return {
        "name lookup": f"{destination.host} is left to the proxy" if proxy else destination.host,
        "proxy": diagnosis.proxy_address(proxy) if proxy else "none is used",
        "connection": destination.url,
        "certificate": "trusted" if destination.is_tls else "none: plain HTTP on loopback",
        "key": "the coordinator accepts this site's signature",
    }


def _transfer(client: Client) -> str:
    sent, began = os.urandom(PART_BYTES), time.monotonic()
    with _as_link_error(client):
        if client.echo(sent) != sent:
            raise diagnosis.altered()
    return f"the largest request, 1 MiB, went there and back in {time.monotonic() - began:.2f} s"


@contextlib.contextmanager
def _as_link_error(client: Client) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise diagnosis.of_failure(failure, client) from None
    except RequestRefused as refusal:
        passing = LinkError("connection", f"the coordinator says `{refusal.reason}`. Try again.")
        raise diagnosis.of_refusal(refusal.reason) or passing from None
