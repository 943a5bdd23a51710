"""approvals/HASH.json: one study that a site's operator has agreed to, and on what terms."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AwareDatetime, Field

from secure_fl.config.agreed import SiteName
from secure_fl.config.cohorts import Cohorts
from secure_fl.config.hashed import hash_of
from secure_fl.config.reading import Reading
from secure_fl.files.records import Record, Versioned, read_record, write_record
from secure_fl.files.versions import Format
from secure_fl.storage.pins import PIN
from secure_fl.storage.place import RunId
from secure_fl.storage.policy import PolicyError, Terms
from secure_fl.storage.site_state import SiteState

APPROVALS = "approvals"


class Exemption(Record):
    """One standing term that gives way for one study."""

    standing: bool | int | float | None
    """The policy's value when this was granted. Changing that value ends the exception."""
    granted: bool | int | float | None


class Approval(Versioned):
    """It applies to the study with this hash, and to no other."""

    FORMAT = Format(error=PolicyError, remedy="Delete it, and approve that study again")

    study: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    settings: dict[str, Any]
    """All that the hash covers, as plain data."""
    time: AwareDatetime
    data: Annotated[str, Field(min_length=1)]
    dataset: SiteName
    """It has this `data`, and says how that is read."""
    stated: Reading = Reading()
    """How the study's file read this site's data, by which a correction there is noticed."""
    weights: str | None = None
    """This site's copy of a local `model.weights`."""
    coordinator: str | None = None
    """The address from which `serve` runs the study."""
    roster: dict[str, str]
    cohorts: Cohorts
    exceptions: dict[str, Exemption] = Field(default_factory=dict)
    model_code: tuple[str, ...] = ()
    model_weights: tuple[str, ...] = ()
    """Both are allowed in addition to the policy's."""
    run: RunId | None = None
    """The run that had begun when this was approved, and that may go on with this data."""
    continues: tuple[str, ...] = ()
    """The other hashes that this run had until then."""

    def fits(self, begun: SiteState) -> bool:
        """Whether that run may go on with this approval's data."""
        return begun.config.rehearsal or begun.run == self.run or data_of(begun) == self.data

    def loosened(self, terms: Terms) -> dict[str, Any]:
        """Return the terms that are not the standing ones for this study."""
        names = {entry.partition(PIN)[0] for entry in self.model_code}
        # A pin of code that has changed since would still refuse it.
        kept = [entry for entry in terms.model_code if entry.partition(PIN)[0] not in names]
        return {
            **{
                key: each.granted
                for key, each in self.exceptions.items()
                if getattr(terms, key, ...) == each.standing
            },
            "model_code": (*kept, *self.model_code),
            "model_weights": (*terms.model_weights, *self.model_weights),
        }


def data_of(begun: SiteState) -> str:
    return begun.config.site(begun.site).data


def approval_path(home: Path, study: str) -> Path:
    return home / APPROVALS / f"{study}.json"


def read_approvals(home: Path) -> dict[str, Approval]:
    """Return a site's approvals by their hashes, the oldest first."""
    found = [_read(path) for path in sorted((home / APPROVALS).glob("[0-9a-f]" * 64 + ".json"))]
    return {each.study: each for each in sorted(found, key=lambda each: each.time)}


def _read(path: Path) -> Approval:
    approval = read_record(path, Approval)
    if not path.stem == approval.study == hash_of(approval.settings).hex():
        raise Approval.FORMAT.damaged(path, "its name, hash and settings do not agree")
    return approval


def write_approval(home: Path, approval: Approval) -> None:
    (home / APPROVALS).mkdir(mode=0o700, exist_ok=True)
    write_record(approval_path(home, approval.study), approval, mode=0o600)
