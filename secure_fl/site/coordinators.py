"""coordinators/ID.json: a coordinator that a site asks for studies, and its latest proposal."""

import hashlib
from pathlib import Path

from secure_fl.federation.pinning import LOCK_PATIENCE
from secure_fl.files.atomic import write_atomically
from secure_fl.files.records import Versioned, read_record, write_record
from secure_fl.files.versions import Format
from secure_fl.network.addresses import Destination
from secure_fl.network.proposals import Proposal
from secure_fl.storage.home import load_identity
from secure_fl.storage.lock import lock_folder
from secure_fl.storage.policy import PolicyError

COORDINATORS = "coordinators"


class Coordinator(Versioned):
    """Only the latest proposal is kept, so that a coordinator cannot fill the disk."""

    FORMAT = Format(error=PolicyError, remedy="Delete it, and enrol with that coordinator again")

    url: str
    key: str
    """This site's public key, which every proposal must list."""
    ca: str | None = None
    """The only certificates that may vouch for it. A relative path counts from the home."""
    proposal: Proposal | None = None

    def destination(self, home: Path) -> Destination:
        return Destination(self.url, home / self.ca if self.ca else None)


def _path(home: Path, url: str) -> Path:
    return home / COORDINATORS / f"{hashlib.sha256(url.encode()).hexdigest()[:16]}.json"


def read_coordinators(home: Path) -> dict[str, Coordinator]:
    paths = sorted((home / COORDINATORS).glob("[!.]*.json"))
    return {each.url: each for each in (read_record(path, Coordinator) for path in paths)}


def add_coordinator(home: Path, url: str, ca: Path | None, certificates: str = "") -> None:
    """Remember a coordinator, or how to trust it. `certificates`, in PEM form, stand for `ca`."""
    path, trusted = _path(home, url), str(ca.absolute()) if ca else None
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with lock_folder(path.parent, LOCK_PATIENCE):
        if certificates and not ca:
            write_atomically(path.with_suffix(".pem"), certificates.encode())
            trusted = str(path.with_suffix(".pem").relative_to(home))
        proposal = read_record(path, Coordinator).proposal if path.exists() else None
        key = str(load_identity(home).public)
        write_record(path, Coordinator(url=url, key=key, ca=trusted, proposal=proposal), mode=0o600)


def keep_proposal(home: Path, url: str, proposal: Proposal) -> None:
    """Store a new proposal, unless the operator has had the coordinator forgotten meanwhile."""
    with lock_folder((path := _path(home, url)).parent, LOCK_PATIENCE):
        if path.exists() and (known := read_record(path, Coordinator)).proposal != proposal:
            write_record(path, known.model_copy(update={"proposal": proposal}), mode=0o600)


def forget_coordinator(home: Path, url: str) -> None:
    with lock_folder((path := _path(home, url)).parent, LOCK_PATIENCE):
        path.unlink(missing_ok=True)
        path.with_suffix(".pem").unlink(missing_ok=True)
