"""Beginning a run at a site, or going on with it: under the same settings, or with more rounds."""

import secrets
from collections.abc import Callable, Set

from secure_fl.config.agreed import Study
from secure_fl.errors import ConfigError
from secure_fl.federation.amendment import check_extension, check_resumable, with_batch_size
from secure_fl.federation.codes import Refusal
from secure_fl.federation.programme import Programme
from secure_fl.gate import rules
from secure_fl.gate.budget import check_further_rounds
from secure_fl.gate.record import RECORD, Extension, RecordFile, RunRecord, read_run_record
from secure_fl.gate.state import Extended, Role
from secure_fl.protocol.position import START
from secure_fl.storage.chain import HEAD
from secure_fl.storage.place import SITE, RunPlace
from secure_fl.storage.policy import Policy
from secure_fl.storage.strike_book import StrikeBook


def open_record(
    config: Study,
    approving: Set[str],
    begun: Callable[[], Study],
    policy: Policy,
    place: RunPlace,
    simulated: bool,
) -> RecordFile:
    """Return the run's record. Raises `Refusal` unless the run may go on under `config`.

    `approving` are the hashes that approve it. A planned study is approved by that of its file.
    """
    folder, book = place.folder, StrikeBook(place.home)
    if not any((folder / name).exists() for name in (RECORD, HEAD, SITE)):
        batch = 0 if config.needs_survey else config.training.batch_size
        file = RecordFile(folder, RunRecord(first_batch=batch))
        salt = 0 if simulated else secrets.randbits(63)
        file.update(salt=salt, first_listed=policy.configurations, cleared=book.read().cleared)
    else:
        file = RecordFile(folder, read_run_record(folder))
    record, hashes = file.record, {config.digest().hex(), *(approving if config.surveys else ())}
    if record.state.turn > START and not (folder / HEAD).exists():
        raise Refusal("damaged", f"{folder} lacks this run's journal. Restore it.")
    if record.struck and not book.path.exists():
        raise Refusal("damaged", f"{book.path} is lost. Restore it, or run `secure-fl clear`.")
    changes = {}
    if record.state.turn > START or (folder / SITE).exists():
        try:
            changes = _amended(begun(), config, hashes, policy, place, record)
        except ConfigError as error:
            raise Refusal("changed", str(error)) from None
    file.update(hashes=tuple(dict.fromkeys((*record.hashes, *sorted(hashes)))), **changes)
    return file


def _amended(
    begun: Study,
    config: Study,
    longer: Set[str],
    policy: Policy,
    place: RunPlace,
    record: RunRecord,
) -> dict[str, object]:
    """What changes in the record. Only the site's own operator can allow more rounds."""
    state, before = record.state, begun.rounds if record.state.finished else None
    last = state.turn.belongs_to
    if record.extension and not state.finished and last <= record.extension.after:
        # Until the site trains again, one extension may replace another that a peer has refused.
        before = record.extension.rounds_before
    if before is None or config.rounds <= before or config.digest() == begun.digest():
        # The batch may grow back to its first size, since a peer may have refused the smaller one.
        batch = record.first_batch or begun.training.batch_size
        check_resumable(with_batch_size(begun, batch), config)
        return {} if config.needs_survey else {"first_batch": batch}
    check_extension(begun, config)
    if config.digest().hex() not in policy.configurations:
        raise Refusal("policy_configurations")
    shorter = set(record.hashes) - longer
    if not (longer.isdisjoint(record.first_listed) or shorter.isdisjoint(policy.configurations)):
        raise Refusal(
            "policy_configurations",
            "The policy listed both lengths of this study when the run began, which is no consent "
            "to extend it. To agree, run `secure-fl approve` on the longer study now, or "
            f"take {', '.join(sorted(shorter))} out of `configurations`.",
        )
    check_further_rounds(config, policy, place, last)
    return {
        "state": rules.step(Role.of(Programme(config), policy), state, Extended())[0],
        "extension": Extension(after=last, rounds_before=before),
        "results": None,
    }
