"""The coordinator's part outside a run: it enrols keys, and proposes the study to the sites."""

import threading
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

import yaml
from pydantic import ValidationError

from secure_fl.config.study import StudyConfig
from secure_fl.coordinator.invitations import (
    Invitations,
    changing,
    read_invitations,
    write_invitations,
)
from secure_fl.crypto.identity import BadSignature, PublicKey
from secure_fl.files.atomic import write_atomically
from secure_fl.liveness import Clock
from secure_fl.network.bodies import RequestRefused
from secure_fl.network.limits import Allowance
from secure_fl.network.parts import name_of
from secure_fl.network.proposals import (
    ENROL,
    PROOF_LABEL,
    PROPOSAL,
    EnrolRequest,
    EnrolResponse,
    Proposal,
    ProposalRequest,
    proven,
)
from secure_fl.network.signing import SignedRequest
from secure_fl.storage.lock import FolderInUse

PROPOSED = "proposed.yaml"
_DECISIONS_A_SECOND, _DECISIONS_AT_ONCE = 0.1, 10
"""Each is written to the disk and the log. One above this rate is taken when it is repeated."""


class Lobby:
    """The server's thread calls `respond`. Without invitations in `out`, nothing is stored."""

    PATHS = (ENROL, PROPOSAL)

    def __init__(
        self, config: StudyConfig, out: Path, tell: Callable[[str], None], clock: Clock
    ) -> None:
        self._stated, self._out, self._tell = config, out, tell
        self._lock, self._proposed = threading.RLock(), b""
        self._rates = {
            site: Allowance(_DECISIONS_A_SECOND, _DECISIONS_AT_ONCE, clock)
            for site in config.site_names
        }
        self.news = threading.Event()
        """Set when a site has enrolled."""
        self.reload()

    def reload(self) -> None:
        """Take in what `invite` has changed."""
        with self._lock:
            self._invitations = found = read_invitations(self._out)
            self.config = found.completing(self._stated) if found else self._stated

    @property
    def awaited(self) -> list[str]:
        return [site.name for site in self.config.sites if site.key is None]

    def is_invited(self, site: str) -> bool:
        return self._invitations is not None and site in self._invitations.sites

    def key_for(self, site: str, path: str) -> PublicKey | None:
        """The key that must have signed this request: to enrol, that of the site's invitation."""
        found, config = self._invitations, self.config
        if site not in config.site_names:
            return None
        invitation = found.sites[site].invitation if found and site in found.sites else None
        key = invitation if path == ENROL else config.site(site).key
        return PublicKey.parse(key) if key else None

    def propose(self, config: StudyConfig) -> None:
        """Propose these settings from now on. They hold every site's key."""
        before, self._proposed = self._proposed, config.digest()
        self._stated = self.config = config
        if not self._invitations or before == self._proposed:
            return
        with self._lock, changing(self._out):
            found = read_invitations(self._out) or self._invitations
            sites = {
                site.name: found.sites[site.name].model_copy(update={"key": site.key})
                for site in config.sites
                if site.name in found.sites
            }
            changes = {"sites": sites, "study": config.digest().hex(), "title": config.about.title}
            self._store(found := found.model_copy(update=changes))
        stated = config.model_dump(mode="json", exclude_unset=True, exclude={"rehearsal"})
        text = yaml.safe_dump(stated, sort_keys=False, allow_unicode=True)
        write_atomically(self._out / PROPOSED, text.encode())
        if not before and len(sites) == len(config.sites):
            self._tell(f"Every site has enrolled. The roster's phrase is: {found.phrase}")

    def respond(self, request: SignedRequest, body: bytes) -> bytes:
        if len(body) != request.size or name_of(body) != request.sha256:
            raise RequestRefused("malformed")
        if request.method != "POST":
            raise RequestRefused("no_such_path")
        try:
            with self._lock:
                if request.path == ENROL:
                    enrolled = self._enrol(request.site, EnrolRequest.model_validate_json(body))
                    return enrolled.model_dump_json().encode()
                self._hear(request.site, ProposalRequest.model_validate_json(body))
                return Proposal.of(self.config, request.site).model_dump_json().encode()
        except (ValidationError, BadSignature):
            raise RequestRefused("malformed") from None
        except (OSError, FolderInUse):
            raise RequestRefused("disk") from None

    def _enrol(self, site: str, request: EnrolRequest) -> EnrolResponse:
        signer = self.key_for(site, ENROL)
        with changing(self._out):
            self.reload()
            # `invite` may have replaced the invitation since its signature was checked.
            if not (self._invitations and signer and signer == self.key_for(site, ENROL)):
                raise RequestRefused("key")
            proof = bytes.fromhex(request.proof)
            PublicKey.parse(request.key).verify(PROOF_LABEL, proven(site, signer), proof)
            held, invitee = self.config.site(site).key, self._invitations.sites[site]
            if held not in (None, request.key):
                return EnrolResponse(result="used" if invitee.enrolled else "other_key")
            if held is None and any(each.key == request.key for each in self.config.sites):
                return EnrolResponse(result="key_taken")
            # The same site may ask twice, if the first response was lost.
            if invitee.enrolled is None:
                changes = {"key": request.key, "enrolled": datetime.now(UTC)}
                self._store(self._invitations.with_site(site, **changes))
                rest = f" Waiting for {', '.join(self.awaited)}." * bool(self.awaited)
                self._tell(f"{site} has enrolled.{rest}")
                self.news.set()
        return EnrolResponse(result="enrolled")

    def _hear(self, site: str, request: ProposalRequest) -> None:
        if not (found := self._invitations):
            return
        if request.coordinator != found.coordinator:
            raise RequestRefused("other_run")
        said, invitee = (request.study, request.decision), found.sites.get(site)
        if not invitee or request.study != self.config.digest().hex():
            return
        if said == (invitee.study, invitee.decision) or not self._rates[site].take():
            return
        with changing(self._out):
            found = read_invitations(self._out) or found
            if site in found.sites:
                changes = {"study": request.study, "decision": request.decision}
                self._store(found.with_site(site, **changes, heard=datetime.now(UTC)))
        if request.decision != "undecided":
            self._tell(f"{site} has {request.decision} the study.")

    def _store(self, invitations: Invitations) -> None:
        write_invitations(self._out, invitations)
        self.reload()
