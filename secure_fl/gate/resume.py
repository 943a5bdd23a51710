"""Taking up a run at a site: pinning its terms, and finding or making the site's own record."""

import secrets
from pathlib import Path

from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.federation import events
from secure_fl.federation.amendment import check_resumable, with_batch_size
from secure_fl.federation.codes import Refusal
from secure_fl.federation.pinning import pin
from secure_fl.federation.recorder import Recorder, typed
from secure_fl.federation.steps import OpenSite
from secure_fl.gate.extension import extension
from secure_fl.storage.checkpoints import Checkpoints
from secure_fl.storage.journal import read_journal
from secure_fl.storage.policy import Policy
from secure_fl.storage.run_state import RunPlace, write_site_state
from secure_fl.storage.site_record import RECORD, SiteRecord, read_site_record, write_site_record
from secure_fl.storage.strike_book import StrikeBook


def take_up_run(
    config: StudyConfig,
    policy: Policy,
    request: OpenSite,
    place: RunPlace,
    journal: Recorder,
    simulated: bool,
    deployment: str | None,
) -> SiteRecord:
    """Check the request against the journal, pin its terms, and return the site's record."""
    before = journal.last(events.Pinned)
    begun = read_site_record(place.folder).round if (place.folder / RECORD).exists() else 0
    extended = extension(config, policy, place.home, place.folder, journal, begun)
    _require_same_run(None if extended else config, request, place, journal, begun)
    if (place.folder / RECORD).exists() or (before and before.wire > 1):
        record = read_site_record(place.folder)
    else:
        record = SiteRecord(
            salt=0 if simulated else secrets.randbits(63),
            cleared=StrikeBook(place.home).read().cleared,
        )
        if before:
            record = _upgraded(record, before, config, place.folder, request.completed)
        write_site_record(place.folder, record)
    if extended:
        journal.record(extended)
    terms = policy.model_dump(exclude={"version", "site", "data", "roster", "cohorts"})
    details = {"policy": terms, "simulated": simulated, "deployment": deployment}
    pin(journal, policy.site, place.run, config, policy.roster, **details)
    write_site_state(place, policy.site, config)
    return record


def _require_same_run(
    config: StudyConfig | None, request: OpenSite, place: RunPlace, journal: Recorder, begun: int
) -> None:
    """Whatever the driver says, a run goes on only under the settings that it began with.

    `config` is None if it has been accepted already, as an extension.
    """
    before, finished = journal.last(events.Pinned), journal.last(events.Finished)
    if not before:
        if request.held or begun:
            raise Refusal("damaged", f"{place.folder} lacks this run's journal. Restore it.")
        return
    try:
        if config:
            check_resumable(_as_begun(before.config, config, place.folder), config)
    except ConfigError as error:
        raise Refusal("changed", str(error)) from None
    if finished and request.completed < finished.round:
        raise Refusal("finished")
    book = StrikeBook(place.home)
    struck = journal.last(events.TagFailed) or journal.last(events.SumsDiffered)
    if not (book.read().failures or book.path.exists()) and struck:
        raise Refusal("damaged", f"{book.path} is lost. Restore it, or run `secure-fl clear`.")


def _as_begun(pinned: StudyConfig, wanted: StudyConfig, folder: Path) -> StudyConfig:
    """Let the batch grow back to its first size: a peer may have refused the smaller one."""
    if wanted.training.batch_size <= pinned.training.batch_size:
        return pinned
    pins = (line for line in map(typed, read_journal(folder)) if isinstance(line, events.Pinned))
    return with_batch_size(pinned, next(pins).config.training.batch_size)


def _upgraded(
    fresh: SiteRecord, before: events.Pinned, config: StudyConfig, folder: Path, completed: int
) -> SiteRecord:
    """The record of a run that release 0.1.0 began. That release stored no update.

    A round in which it uploaded cannot be sent again, and is passed over. Only a simulation
    without DP trains the very same update twice, so only that repeats the round.
    """
    checkpoints = Checkpoints(folder)
    private = any(map(config.dp_at, config.site_names))
    if before.simulated and not private and before.cohorts == config.cohort_members:
        checkpoints.drop_after(completed)
        last = completed
    else:
        lines = map(typed, read_journal(folder))
        sent = (m.round or 0 for m in lines if isinstance(m, events.Sent) and m.type == "upload")
        last = max([0, *sent, *checkpoints.rounds()])
    return fresh.model_copy(update={"round": last, "reached": last, "unrepeatable": last})
