"""dismissed/HASH.json: a study that a site's operator has declined, or has revoked."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, Field

from secure_fl.files.records import Versioned, read_record, write_record
from secure_fl.files.versions import Format
from secure_fl.storage.approvals import Approval
from secure_fl.storage.policy import PolicyError

DISMISSED = "dismissed"


class Dismissal(Versioned):
    """It outweighs policy.yaml. Approving the study removes it."""

    FORMAT = Format(error=PolicyError, remedy="Delete it, and decide on that study again")

    study: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    decision: Literal["declined", "revoked"]
    time: AwareDatetime
    settings: dict[str, Any]
    coordinator: str | None = None
    approval: Approval | None = None
    """What was revoked. It allows nothing but `secure-fl finish`."""


def dismissal_path(home: Path, study: str) -> Path:
    return home / DISMISSED / f"{study}.json"


def read_dismissals(home: Path) -> dict[str, Dismissal]:
    paths = sorted((home / DISMISSED).glob("[0-9a-f]" * 64 + ".json"))
    return {path.stem: read_record(path, Dismissal) for path in paths}


def write_dismissal(home: Path, dismissal: Dismissal) -> None:
    (home / DISMISSED).mkdir(mode=0o700, exist_ok=True)
    write_record(dismissal_path(home, dismissal.study), dismissal, mode=0o600)
