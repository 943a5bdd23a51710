"""invitations.json: who is invited to a study, who has enrolled, and what each has decided."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime

from secure_fl.config.agreed import SiteName
from secure_fl.config.study import StudyConfig
from secure_fl.federation.pinning import LOCK_PATIENCE
from secure_fl.files.records import Record, Versioned, read_record, write_record
from secure_fl.network.proposals import Decision, Key, roster_phrase
from secure_fl.storage.lock import lock_folder

INVITATIONS = "invitations.json"
LINES = "invitations"

InviteeState = Literal["invited", "enrolled", "approved", "declined", "revoked"]


class Invitee(Record):
    invitation: Key
    """The public half of the invitation's secret."""
    invited: AwareDatetime
    key: Key | None = None
    enrolled: AwareDatetime | None = None
    study: str | None = None
    decision: Decision = "undecided"
    """What the site last said of `study`."""
    heard: AwareDatetime | None = None
    """When it said so."""


class Invitations(Versioned):
    coordinator: str
    """The address at which the sites reach it."""
    title: str | None = None
    study: str | None = None
    """The hash of the study that is proposed. None until every site has enrolled."""
    sites: dict[SiteName, Invitee]

    @property
    def phrase(self) -> str | None:
        roster = {site: each.key for site, each in self.sites.items() if each.key}
        return roster_phrase(roster) if len(roster) == len(self.sites) else None

    def state_of(self, site: str) -> InviteeState:
        invitee = self.sites[site]
        if invitee.decision != "undecided" and invitee.study == self.study:
            return invitee.decision
        return "enrolled" if invitee.key else "invited"

    def with_site(self, site: str, **changes: object) -> "Invitations":
        sites = self.sites | {site: self.sites[site].model_copy(update=changes)}
        return self.model_copy(update={"sites": sites})

    def completing(self, config: StudyConfig) -> StudyConfig:
        """Return the study with the enrolled key of each site for which it states none."""
        keys = {site: each.key for site, each in self.sites.items() if each.key}
        sites = tuple(
            site.model_copy(update={"key": site.key or keys[site.name]})
            if site.name in keys
            else site
            for site in config.sites
        )
        return config.model_copy(update={"sites": sites})


def read_invitations(out: Path) -> Invitations | None:
    return read_record(out / INVITATIONS, Invitations) if (out / INVITATIONS).exists() else None


def line_path(out: Path, site: str) -> Path:
    return out / LINES / f"{site}.txt"


def unused_lines(out: Path) -> dict[str, str]:
    """Return the invitation of each site that has not enrolled. Each holds a secret."""
    found = read_invitations(out)
    paths = (
        {s: line_path(out, s) for s, each in found.sites.items() if not each.key} if found else {}
    )
    return {site: path.read_text("ascii").strip() for site, path in paths.items() if path.exists()}


@contextlib.contextmanager
def changing(out: Path) -> Iterator[None]:
    """Hold this from reading to writing, since `invite` may be run beside `coordinate`."""
    (out / LINES).mkdir(mode=0o700, exist_ok=True)
    with lock_folder(out / LINES, LOCK_PATIENCE):
        yield


def write_invitations(out: Path, invitations: Invitations) -> None:
    write_record(out / INVITATIONS, invitations)
