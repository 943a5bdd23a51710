"""`enrol`: use an invitation, to give a coordinator this site's key and fetch its proposal."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from secure_fl.errors import InputError, RunError
from secure_fl.network.addresses import Destination
from secure_fl.network.invitation import Invitation
from secure_fl.operations.studies import Study, list_studies, refresh
from secure_fl.site.asking import enrol_key
from secure_fl.site.coordinators import add_coordinator, read_coordinators
from secure_fl.site.diagnosis import LinkError, LoginNeeded, WrongLogin
from secure_fl.storage.approvals import read_approvals
from secure_fl.storage.home import IDENTITY, load_identity, site_home
from secure_fl.storage.new_identity import set_up_home
from secure_fl.storage.policy_file import load_terms

_REFUSED = {
    "used": (
        "this invitation has been used already, for another key. If that was not this hospital, "
        "somebody else has read it. Tell the study's author, who can invite {site} again."
    ),
    "other_key": (
        "the study lists {site} with another key than the one in {home}. Enrol where that key is, "
        "or have the study's author replace it, and start the coordinator again."
    ),
    "key_taken": "the key in {home} is enrolled for another site. Give each site its own home.",
}


@dataclass(frozen=True)
class Enrolled:
    """What came of an invitation."""

    site: str
    home: Path
    coordinator: str
    study: Study | None
    """What the coordinator proposes. None if it could not be fetched."""
    warnings: tuple[str, ...]


def enrol(text: str, *, home: Path | None = None, ca: Path | None = None) -> Enrolled:
    """A site without a home gets one. `ca` replaces the certificates in the invitation."""
    invitation = Invitation.parse(text)
    site, url = invitation.site, invitation.url
    Destination(url, ca)
    if home is not None and (own := load_terms(home).site) != site:
        raise InputError(
            f"the invitation is for {site}, but this site is {own}. Ask the study's author to call "
            f"it {own}: one name gives a hospital one ledger, and so one cap."
        )
    home = home or site_home(site)
    warnings = [] if (home / IDENTITY).exists() else _other_homes(home)
    set_up_home(home, site)
    certificates = "".join(map(ssl.DER_cert_to_PEM_cert, invitation.authorities))
    if not (ca or certificates) and (known := read_coordinators(home).get(url)):
        ca = known.destination(home).ca
    if (result := _ask(invitation, home, ca, certificates)) != "enrolled":
        raise InputError(_REFUSED[result].format(site=site, home=home))
    add_coordinator(home, url, ca, certificates)
    # If this site was the last to enrol, the coordinator cuts its connections to start the run.
    problems = refresh(home, url) and refresh(home, url)
    warnings += (f"The study could not be fetched: {text}" for text in problems.values())
    proposal = read_coordinators(home)[url].proposal
    approval = read_approvals(home).get(proposal.study) if proposal else None
    if approval and approval.coordinator != url:
        warnings.append(
            "This study is approved already, but not for this address. To have `serve` run it "
            f"from there, approve {approval.study[:12]} again with `--coordinator {url}`."
        )
    study = next((s for s in list_studies(home) if proposal and s.hash == proposal.study), None)
    return Enrolled(site, home, url, study, tuple(warnings))


def _ask(invitation: Invitation, home: Path, ca: Path | None, certificates: str) -> str:
    with TemporaryDirectory() as folder:
        if certificates and not ca:
            (ca := Path(folder, "invitation.pem")).write_text(certificates, "ascii")
        try:
            return enrol_key(Destination(invitation.url, ca), invitation, load_identity(home))
        except LinkError as error:
            if error.hop == "key":
                raise InputError(str(error)) from None
            lasts = error.hop == "certificate" or isinstance(error, WrongLogin | LoginNeeded)
            text = f"{error} Then use the same invitation again."
            raise (InputError if lasts else RunError)(text) from None


def _other_homes(home: Path) -> list[str]:
    others = sorted(path.parent.name for path in home.parent.glob(f"*/{IDENTITY}"))
    text = (
        f"{home.name} is a new site beside {', '.join(others)}, with its own ledger and cap. "
        "If they share patients, do not approve the study: have its author use the name that this "
        "hospital has already."
    )
    return [text] if others else []
