"""`finish`: end a run at a site, with no coordinator, and export its newest stored model."""

import contextlib
from pathlib import Path

from secure_fl.errors import InputError
from secure_fl.federation.codes import Refusal
from secure_fl.federation.events import EndedByOperator
from secure_fl.federation.meanings import MEANINGS
from secure_fl.federation.recorder import Recorder
from secure_fl.files.ledger_folders import home_around
from secure_fl.gate.record import RecordFile, read_run_record
from secure_fl.gate.site import Gate
from secure_fl.site.opening import child_job, read_home
from secure_fl.site.upgrade import upgrade_run
from secure_fl.site.words import explain
from secure_fl.storage.home import IDENTITY
from secure_fl.storage.lock import FolderInUse, lock_folder
from secure_fl.storage.pins import not_allowed
from secure_fl.storage.place import SITE, RunPlace
from secure_fl.storage.run_state import SITES
from secure_fl.storage.site_state import read_site_state


def run_folders(folder: Path) -> list[Path]:
    """A site's run folder stands for itself, and a simulation's folder for all its sites."""
    found = [
        path.parent for path in (*folder.glob(SITE), *sorted(folder.glob(f"{SITES}/*/{SITE}")))
    ]
    if not found:
        raise InputError(
            f"{folder}: holds no site's run. Give a run's folder in a site's home, such as "
            "~/.secure-fl/NAME/runs/RUN, or the --out folder of a simulation."
        )
    return found


def finish_run(folder: Path) -> int:
    """Export the model of the run in `folder`, and return the last round that it includes."""
    folder = folder.resolve()
    begun = read_site_state(folder)
    config, place = begun.config, RunPlace((folder / begun.home).resolve(), folder, begun.run)
    home = folder if (folder / IDENTITY).exists() else home_around(folder.parents[1])
    try:
        with contextlib.ExitStack() as stack:
            identity, policy = read_home(begun.site, home, config, folder, to_finish=True)
            if not_allowed(config.code, policy.model_code):
                raise Refusal("policy_model_code")
            upgrade_run(place)
            stack.enter_context(lock_folder(folder))
            file, journal = RecordFile(folder, read_run_record(folder)), Recorder(folder, identity)
            state = file.record.state
            if not (state.merged or (state.contribution and state.turn.round)):
                raise InputError(f"{folder}: no round is stored, so there is no model to export.")
            gate = Gate(config, identity, policy, place, file, journal, child_job(config), stack)
            if not gate.run.state.finished:
                journal.record(EndedByOperator(round=gate.run.state.turn.round))
                journal.sync()  # The job reads it for the model's card.
            gate.run.finish({}, by_operator=True)
            return gate.run.state.merged
    except FolderInUse:
        raise InputError(f"{folder}: the run is still going on. Stop it first.") from None
    except Refusal as refusal:
        text = str(refusal) or explain(config, begun.site, place.home, refusal.code)
        raise MEANINGS[refusal.code].error(text) from None
