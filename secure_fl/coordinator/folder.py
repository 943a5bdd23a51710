"""The output folder: beginning a run in it without overwriting one, or taking one up again."""

import contextlib
import secrets
import shutil
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError, InputError, RunStopped
from secure_fl.federation.amendment import check_extension, check_resumable
from secure_fl.federation.failures import is_disk_full
from secure_fl.federation.resumed import resumed
from secure_fl.storage.lock import lock_folder
from secure_fl.storage.run_state import (
    AGGREGATOR_FOLDER,
    RUN,
    SITES,
    RunState,
    read_run_state,
    write_run_state,
)
from secure_fl.storage.summary import SUMMARY


def settings_for(out: Path, config: StudyConfig, *, resume: bool) -> StudyConfig:
    """Return the settings to run in `out`. A resumed run keeps those that `config` leaves open."""
    if not (resume and (out / RUN).exists()):
        return config
    stored = read_run_state(out)
    kept = resumed(stored.config, config)
    return kept if stored.status != "starting" or _is_same_start(stored, kept) else config


@contextlib.contextmanager
def claim(
    out: Path, config: StudyConfig, *, simulated: bool, resume: bool, waits_for_sites: bool = False
) -> Iterator[RunState]:
    """Lock `out`, and yield the stored state. After an amendment that has the old configuration.

    A driver that `waits_for_sites` is restarted by a supervisor, so it may be told to resume an
    empty folder. Sites are bound to the first run that they open, so a start keeps its id.
    """
    if config.planning.plan and not (resume and (out / RUN).exists()):
        raise ConfigError(
            "planning.plan: belongs to the run whose survey made it. Remove `planning`."
        )
    if resume and not waits_for_sites and not (out / RUN).exists():
        raise InputError(f"{out}: there is no run to resume. Check --out, or leave out --resume.")
    with contextlib.ExitStack() as stack:
        try:
            out.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_folder(out))
        except OSError as error:
            if is_disk_full(error):
                raise
            raise InputError(
                f"{out}: cannot be used as a folder ({error.strerror}). Choose another --out."
            ) from None
        stored = read_run_state(out) if (out / RUN).exists() else None
        if resume and stored and stored.status != "starting":
            _check_resume(out, stored, config, simulated)
            yield stored
        elif waits_for_sites and stored and _is_same_start(stored, config):
            yield stored
        else:
            _make_room(out, stored)
            yield _begin(out, config, simulated)


def take_up(out: Path, config: StudyConfig, choose: Callable[[RunState], RunState]) -> None:
    """Unless `out` holds a run that has begun, let `choose` put an earlier one in its place."""
    with claim(out, config, simulated=False, resume=True, waits_for_sites=True) as new:
        if new.status == "starting" and (chosen := choose(new)).run != new.run:
            _make_room(out, new)
            write_run_state(out, chosen)


def full_disk(out: Path) -> RunStopped:
    remedy = "use --resume" if (out / RUN).exists() else "start again"
    return RunStopped(f"{out}: the disk is full, or over its quota. Free some space, and {remedy}.")


@contextlib.contextmanager
def reporting_a_full_disk(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise full_disk(out) from None


def _is_same_start(stored: RunState, config: StudyConfig) -> bool:
    begun = stored.status != "starting" or stored.simulated
    return not begun and stored.config.digest() == config.digest()


def _make_room(out: Path, stored: RunState | None) -> None:
    if stored and stored.status == "starting":
        # It never reached its first round, so it holds no training and has spent no budget.
        for name in (AGGREGATOR_FOLDER, *([SITES] if stored.simulated else [])):
            if (out / name).exists():
                shutil.rmtree(out / name)
    elif stored:
        remedy = "Choose" if stored.status == "finished" else "Add --resume to go on, or choose"
        raise InputError(f"{out}: already holds a run, which is kept. {remedy} another --out.")
    elif taken := [name for name in (SUMMARY, SITES, AGGREGATOR_FOLDER) if (out / name).exists()]:
        raise InputError(
            f"{out}: already holds {taken[0]}, which a run would overwrite. Choose another --out."
        )


def _begin(out: Path, config: StudyConfig, simulated: bool) -> RunState:
    run = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"
    state = RunState(run=run, simulated=simulated, config=config)
    write_run_state(out, state)
    return state


def _require_more_budget(old: StudyConfig, new: StudyConfig) -> None:
    for site in old.site_names:
        before, now = old.dp_at(site), new.dp_at(site)
        if before and now and now.epsilon <= before.epsilon:
            raise ConfigError(
                f"dp.epsilon: the finished rounds have spent the {before.epsilon:g} that {site} "
                "had. Raise it to what all the rounds together may spend."
            )


def _check_resume(out: Path, stored: RunState, config: StudyConfig, simulated: bool) -> None:
    if stored.simulated != simulated:
        command = "`secure-fl simulate`" if stored.simulated else "`secure-fl run` or `coordinate`"
        raise InputError(f"{out}: this run belongs to {command}. Resume it with that.")
    try:
        if stored.status == "finished" and config.rounds > stored.config.rounds:
            check_extension(stored.config, config)
            _require_more_budget(stored.config, config)
            return
        amendment = check_resumable(stored.config, config)
    except ConfigError as error:
        raise ConfigError(f"{out}: {error}") from None
    if amendment and stored.status == "finished":
        raise ConfigError(f"{out}: this run has finished, so `sites` cannot change. Start anew.")
    if amendment and amendment.added and stored.mask_agreed:
        raise ConfigError(
            f"{out}: sites: {amendment.added[0]!r} cannot join, because the others have already "
            "voted on which units are local (`fca_binary`). Start a new run that includes it."
        )
