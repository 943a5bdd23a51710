"""The plan that was approved, read back so that an audit can hold the run against it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from secure_fl.config.hashed import hash_of
from secure_fl.config.migration import in_full
from secure_fl.config.study import StudyConfig
from secure_fl.errors import InputError
from secure_fl.federation.resumed import from_agreed
from secure_fl.files.records import StorageError
from secure_fl.files.versions import Format

PLAN_FILE = "plan.json"
PLAN_FORMAT = Format(2, {1: lambda plan: plan | {"settings": in_full(plan["settings"])}})


@dataclass(frozen=True)
class Approved:
    digest: str
    config: StudyConfig
    upload_bytes: Mapping[str, int]
    """What each site uploads in a round; empty if the plan could not tell."""


def read_approved(folder: Path, given: Path | None) -> Approved | None:
    """Read the plan at `given`, or else the audited folder's. None if there is neither."""
    path = given or folder / PLAN_FILE
    if given and given.is_dir():
        path = given / PLAN_FILE
    if not given and not path.exists():
        return None
    remedy = f"Give the {PLAN_FILE} that `secure-fl plan` wrote with --plan"
    remedy += "." if given else ", or move this one away."
    try:
        return _parse(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. {remedy}") from None
    except (StorageError, ValueError, KeyError, TypeError, AttributeError, OverflowError):
        raise InputError(f"{path}: is not a plan that this release can read. {remedy}") from None


def _parse(content: bytes) -> Approved:
    plan = PLAN_FORMAT.parse(content, PLAN_FILE)
    if hash_of(plan["settings"]).hex() != plan["configuration"]:
        raise ValueError("the settings do not have the hash")
    plan = PLAN_FORMAT.upgrade(plan, PLAN_FILE)
    config = from_agreed(plan["settings"])
    uploads = plan["traffic"]["upload_bytes"] if plan["traffic"] else {}
    return Approved(plan["configuration"], config, {s: int(n) for s, n in uploads.items()})
