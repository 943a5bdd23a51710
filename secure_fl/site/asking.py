"""A site's two requests outside a run: to enrol its key, and to fetch the proposed study."""

import contextlib
from typing import TypeVar

from secure_fl.crypto.identity import Identity
from secure_fl.files.records import Record
from secure_fl.gate.client import Client, Failure
from secure_fl.network.addresses import Destination
from secure_fl.network.bodies import Reason, RequestRefused
from secure_fl.network.invitation import Invitation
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
from secure_fl.site import diagnosis
from secure_fl.site.diagnosis import LinkError
from secure_fl.site.dialling import sessions

_Response = TypeVar("_Response", bound=Record)
_UNKNOWN_INVITATION = (
    "the coordinator does not know this invitation. It may have been replaced, or be for an "
    "earlier study. Ask the study's author for a new one."
)
_REFUSALS: dict[Reason, str] = {
    "key": "the coordinator runs no study that lists this site's key. Ask for an invitation.",
    "other_run": "the coordinator now invites sites at another address. Ask for a new invitation.",
}


class Asker(Client):
    """Each method raises `LinkError` if the coordinator cannot be reached, or refuses."""

    def __init__(self, destination: Destination, site: str, signer: Identity) -> None:
        super().__init__(destination, site, signer, sessions(destination))

    def proposal(self, request: ProposalRequest) -> Proposal:
        return self.post(PROPOSAL, request, Proposal)

    def post(self, path: str, request: Record, kind: type[_Response]) -> _Response:
        body = request.model_dump_json().encode()
        try:
            return kind.model_validate_json(self._request("POST", path, body))
        except Failure as failure:
            raise diagnosis.of_failure(failure, self) from None
        except RequestRefused as refusal:
            raise _explained(refusal.reason, path) from None
        except ValueError:
            raise diagnosis.altered() from None
        finally:
            # Requests are minutes apart, and a server cuts a connection that lies idle.
            self.close()


def enrol_key(destination: Destination, invitation: Invitation, identity: Identity) -> str:
    """Use the invitation for this site's key, and return the `result` of `EnrolResponse`."""
    proof = identity.sign(PROOF_LABEL, proven(invitation.site, invitation.key.public))
    request = EnrolRequest(key=str(identity.public), proof=proof.hex())
    with contextlib.closing(Asker(destination, invitation.site, invitation.key)) as asker:
        return asker.post(ENROL, request, EnrolResponse).result


def _explained(reason: Reason, path: str) -> LinkError:
    if reason in _REFUSALS:
        return LinkError("key", _UNKNOWN_INVITATION if path == ENROL else _REFUSALS[reason])
    return diagnosis.of_refusal(reason) or diagnosis.of_lasting_refusal(reason)
