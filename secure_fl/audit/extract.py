"""The one signed file in which a site hands its records to whoever audits the whole study."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import JsonValue

from secure_fl.audit.log import Log, read_log
from secure_fl.config.agreed import SiteName
from secure_fl.crypto.identity import BadSignature, Identity, PublicKey
from secure_fl.files.atomic import write_atomically
from secure_fl.files.records import (
    Versioned,
    damaged,
    parse_record,
    read_bytes,
)
from secure_fl.privacy.ledger import LedgerRecord
from secure_fl.storage.chain import HEAD, JOURNAL

_LABEL = "extract/v1"


class Extract(Versioned):
    """A site's records of one run, with no patient identifier, path, weight or secret key."""

    site: SiteName
    key: str
    synthetic: bool
    ledger: LedgerRecord | None
    leakage: dict[str, JsonValue] | None
    """Only if the site chose to add it: it counts patients, and is not a DP output."""
    head: str
    journal: tuple[str, ...]

    def log(self) -> Log:
        with TemporaryDirectory() as name:
            folder = Path(name)
            journal = "".join(f"{line}\n" for line in self.journal)
            (folder / HEAD).write_bytes(self.head.encode(errors="replace"))
            (folder / JOURNAL).write_bytes(journal.encode(errors="replace"))
            return read_log(folder, self.site)


def write_extract(path: Path, extract: Extract, identity: Identity) -> None:
    body = extract.model_dump(mode="json")
    signed = {**body, "signature": identity.sign(_LABEL, _canonical(body)).hex()}
    write_atomically(path, json.dumps(signed, indent=1).encode() + b"\n")


def read_extract(path: Path) -> Extract:
    """Read an extract, and verify it with the key that it names. The audit checks that key."""
    body = Extract.FORMAT.parse(read_bytes(path), path.name)
    signature = body.pop("signature", None)
    try:
        text = _canonical(body)
        PublicKey.parse(str(body.get("key"))).verify(_LABEL, text, bytes.fromhex(str(signature)))
    except (BadSignature, ValueError, RecursionError):
        raise damaged(path.name, "its signature does not match") from None
    return parse_record(text, Extract, path.name)


def _canonical(body: object) -> bytes:
    return json.dumps(body, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()
