"""`invite`: a one-time invitation for each site of a study."""

import re
import ssl
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from secure_fl.config.study import StudyConfig
from secure_fl.coordinator.invitations import (
    Invitations,
    Invitee,
    changing,
    line_path,
    read_invitations,
    write_invitations,
)
from secure_fl.coordinator.run import refuse_simulation_settings
from secure_fl.errors import InputError
from secure_fl.files.atomic import write_atomically
from secure_fl.files.folders import output_folder
from secure_fl.network.addresses import Destination
from secure_fl.network.invitation import Invitation
from secure_fl.storage.run_state import RUN, read_run_state


def invite_sites(
    config: StudyConfig, out: Path, destination: Destination, again: Sequence[str] = ()
) -> dict[str, str]:
    """Return each site's invitation. One that `out` holds already stays valid, unless `again`.

    A site that is invited `again` loses the key that it has enrolled.
    """
    refuse_simulation_settings(config)
    if unknown := [site for site in again if site not in config.site_names]:
        names = ", ".join(config.site_names)
        raise InputError(f"--again: {unknown[0]!r} is not in the study. Use one of: {names}.")
    url, authorities = destination.url.rstrip("/"), _authorities(destination.ca)
    if not re.fullmatch("[!-~]+", url):
        raise InputError("--coordinator: write it in ASCII, and a host name in its `xn--` form.")
    with output_folder(out), changing(out):
        before, now = read_invitations(out), datetime.now(UTC)
        known = {s: each for s, each in (before.sites if before else {}).items() if s not in again}
        _refuse_new_keys(out, again)
        sites, lines = {}, {}
        for site in config.sites:
            invitee, secret = known.get(site.name), _secret_of(out, site.name, known)
            invitation = Invitation(site.name, url, authorities, *filter(None, [secret]))
            key = site.key or (invitee.key if invitee else None)
            renewed = {"invitation": str(invitation.key.public), "key": key}
            sites[site.name] = Invitee(**(dict(invitee) if invitee else {"invited": now}) | renewed)
            lines[site.name] = invitation.line
            write_atomically(line_path(out, site.name), f"{invitation.line}\n".encode(), 0o600)
        study = before.study if before and not again else None
        title = config.about.title
        write_invitations(out, Invitations(coordinator=url, title=title, study=study, sites=sites))
    return lines


def _secret_of(out: Path, site: str, known: dict[str, Invitee]) -> bytes | None:
    """The secret of the site's valid invitation, if its file is still there."""
    try:
        earlier = Invitation.parse(line_path(out, site).read_text("ascii"))
    except (OSError, ValueError, InputError):
        return None
    is_valid = site in known and known[site].invitation == str(earlier.key.public)
    return earlier.secret if is_valid else None


def _refuse_new_keys(out: Path, again: Sequence[str]) -> None:
    state = read_run_state(out) if again and (out / RUN).exists() else None
    if state and state.status != "starting" and set(again) & set(state.config.site_names):
        raise InputError(
            f"{out}: its run has begun, and a site cannot change its key in a run. Drop the site "
            "from the study, or start a new run with another --out."
        )


def _authorities(path: Path | None) -> tuple[bytes, ...]:
    if path is None:
        return ()
    if path.is_dir():
        raise InputError(f"--ca: {path} is a folder. Give one file of certificates in PEM form.")
    pattern = f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}"
    found = re.findall(pattern, path.read_text("ascii", "replace"), re.DOTALL)
    return tuple(map(ssl.PEM_cert_to_DER_cert, found))
