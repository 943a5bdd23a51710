"""Opening a gate for a run: the policy and the budget decide first, before any data is read."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from secure_fl.config.study import StudyConfig
from secure_fl.crypto.identity import Identity
from secure_fl.federation import events, work
from secure_fl.federation.pinning import LOCK_PATIENCE, pin
from secure_fl.federation.recorder import Recorder
from secure_fl.federation.site_log import note
from secure_fl.gate.admission import admit, with_own_paths
from secure_fl.gate.budget import check_budget
from secure_fl.gate.resume import open_record
from secure_fl.gate.site import Gate
from secure_fl.storage.lock import LOCK, lock_folder
from secure_fl.storage.policy import Policy
from secure_fl.storage.site_state import RunPlace, write_site_state


def open_gate(
    config: StudyConfig,
    identity: Identity,
    policy: Policy,
    place: RunPlace,
    start_job: Callable[[], work.Job],
    *,
    simulated: bool = False,
    deployment: str | None = None,
) -> Gate:
    """`deployment` names the command that runs the site, for the journal."""
    policy = admit(config, identity, policy, place.folder, simulated)
    if share := check_budget(config, policy, place.home, place.run):
        note(place.home, share.sentence)
    config = with_own_paths(config, policy)
    place.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(lock_folder(place.folder, LOCK_PATIENCE))
        with _removed_on_failure(place.folder):
            file = open_record(config, policy, place, simulated)
            journal = Recorder(place.folder, identity)
            terms = policy.model_dump(exclude={"version", "site", "data", "roster", "cohorts"})
            details = {"policy": terms, "simulated": simulated, "deployment": deployment}
            if more := file.record.extension:
                length = {"rounds_before": more.rounds_before, "rounds": config.rounds}
                journal.record_new(events.Extended.model_validate({"round": more.after, **length}))
            pin(journal, policy.site, place.run, config, policy.roster, **details)
            write_site_state(place, policy.site, config)
            gate = Gate(config, identity, policy, place, file, journal, start_job(), stack)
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
