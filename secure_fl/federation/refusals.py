"""The jobs that a site has refused. They have no run folder, so their journal is in its home."""

from pathlib import Path

from secure_fl.crypto.identity import Identity
from secure_fl.federation.events import JobRefused
from secure_fl.federation.pinning import LOCK_PATIENCE
from secure_fl.federation.recorder import Recorder, typed
from secure_fl.storage.journal import read_journal
from secure_fl.storage.lock import lock_folder

REFUSALS = "refusals"


def record_refusal(home: Path, identity: Identity, refusal: JobRefused) -> None:
    """Journal a refusal, unless it only repeats the last one."""
    folder = home / REFUSALS
    folder.mkdir(mode=0o700, exist_ok=True)
    with lock_folder(folder, LOCK_PATIENCE):
        journal = Recorder(folder, identity)
        journal.record_new(refusal)
        journal.sync()


def read_refusals(home: Path) -> list[JobRefused]:
    """Every refusal, oldest first. Raises `StorageError` if their journal is damaged."""
    if not (home / REFUSALS).exists():
        return []
    lines = map(typed, read_journal(home / REFUSALS))
    return [line for line in lines if isinstance(line, JobRefused)]
