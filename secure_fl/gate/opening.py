"""Opening a gate for a run: the policy and the budget decide first, before any data is read."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.agreed import Study
from secure_fl.config.plan import Plan
from secure_fl.crypto.identity import Identity
from secure_fl.federation import events, work
from secure_fl.federation.pinning import LOCK_PATIENCE
from secure_fl.federation.recorder import Recorder
from secure_fl.federation.site_log import note
from secure_fl.gate.admission import admit, with_own_paths
from secure_fl.gate.budget import check_budget
from secure_fl.gate.resume import open_record
from secure_fl.gate.site import Gate
from secure_fl.storage.lock import LOCK, lock_folder
from secure_fl.storage.place import RunPlace
from secure_fl.storage.policy import Policy


class StoredSettings(Protocol):
    """A run's settings on disk. They need the whole schema, which the gate does not import."""

    def hashes(self) -> set[str]: ...
    def read(self) -> Study: ...
    def plan(self, total: NDArray[np.int64]) -> Plan: ...
    def write(self, policy: Policy, journal: Recorder) -> None: ...


def open_gate(
    config: Study,
    identity: Identity,
    policy: Policy,
    place: RunPlace,
    stored: StoredSettings,
    start_job: Callable[[], work.Job],
    simulated: bool,
) -> Gate:
    policy = admit(config, identity, policy, stored.hashes(), simulated)
    if share := check_budget(config, policy, place.home, place.run):
        note(place.home, share.sentence)
    config = with_own_paths(config, policy)
    place.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(lock_folder(place.folder, LOCK_PATIENCE))
        with _removed_on_failure(place.folder):
            file = open_record(config, stored.hashes(), stored.read, policy, place, simulated)
            journal = Recorder(place.folder, identity)
            if more := file.record.extension:
                length = {"rounds_before": more.rounds_before, "rounds": config.rounds}
                journal.record_new(events.Extended.model_validate({"round": more.after, **length}))
            stored.write(policy, journal)
            gate = Gate(
                config, identity, policy, place, file, journal, start_job(), stack, stored.plan
            )
        gate.close = stack.pop_all().close
    return gate


@contextlib.contextmanager
def _removed_on_failure(folder: Path) -> Iterator[None]:
    """A run that is refused before it has begun leaves nothing behind. `folder` is locked."""
    empty = all(path.name == LOCK for path in folder.iterdir())
    try:
        yield
    except Exception:
        if empty:
            shutil.rmtree(folder, ignore_errors=True)
        raise
