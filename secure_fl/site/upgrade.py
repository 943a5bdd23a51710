"""The migration of runs that releases 0.1.0 and 0.2.0 began, from their scattered state.

Those releases kept part of it in the journal and the checkpoints. It is gathered once into the
record, and nothing beyond this file reads a journal to decide.
"""

import contextlib
import json
import secrets
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from secure_fl.federation import events
from secure_fl.federation.codes import Refusal
from secure_fl.federation.messages import Metrics, Scores
from secure_fl.federation.pinned import Pinned
from secure_fl.federation.pinning import LOCK_PATIENCE
from secure_fl.federation.programme import KINDS, MOST_ALONE, VOTE
from secure_fl.federation.recorder import typed
from secure_fl.files.records import StorageError, write_record
from secure_fl.gate.budget import intact_ledger, require_mark
from secure_fl.gate.noise import digest_of
from secure_fl.gate.record import RECORD, Extension, RunRecord, read_run_record
from secure_fl.gate.state import State
from secure_fl.privacy.ledger import Mark
from secure_fl.protocol.position import Phase
from secure_fl.protocol.sums import Turn
from secure_fl.storage.chain import HEAD, JOURNAL, LONGEST_LINE
from secure_fl.storage.checkpoints import Checkpoints, read_checkpoint
from secure_fl.storage.earlier_models import note_export
from secure_fl.storage.home import RUNS
from secure_fl.storage.journal import read_journal
from secure_fl.storage.lock import lock_folder
from secure_fl.storage.place import Endorsed, RunPlace
from secure_fl.storage.strike_book import StrikeBook, StrikeCounts

_Line = TypeVar("_Line", bound=events.Line)


def upgrade_run(place: RunPlace) -> None:
    """Give the run in `place` today's record, if an earlier release began it."""
    _gather_strikes(place.home)
    path, form = place.folder / RECORD, RunRecord.FORMAT
    old = form.parse(form.read_bytes(path), path) if path.exists() else {}
    if old.get("version", 1) > 1 or not (place.folder / HEAD).exists():
        return
    with lock_folder(place.folder, LOCK_PATIENCE):
        lines = list(map(typed, read_journal(place.folder)))
        pins = _all(lines, Pinned)
        # Only the first release, which spoke version 1 of the protocol, kept no record.
        if pins and (old or pins[-1].wire == 1):
            for end in _all(lines, events.Finished)[-1:]:
                note_export(place.folder, end.round)
            try:
                write_record(path, _record(place, lines, old), mode=0o600)
            except (LookupError, TypeError, ValidationError):
                raise form.damaged(path, "it does not hold format 1") from None


def check_old_runs(home: Path) -> None:
    """Refuse a ledger that lacks a charge which a run without today's record has journalled.

    Signatures are not checked. A mark can only stop the site, and one damaged line of a journal
    must not hide the marks in its other lines.
    """
    marks = {}
    for path in sorted((home / RUNS).glob(f"*/{JOURNAL}")):
        with contextlib.suppress(StorageError):
            read_run_record(path.parent)
            continue
        try:
            with path.open("rb") as file:
                lines = [
                    x for x in iter(lambda: file.readline(LONGEST_LINE), b"") if b'"mark"' in x
                ]
        except OSError as error:
            text = f"{path}: {error.strerror}. The ledger cannot be checked without it."
            raise Refusal("ledger", text) from None
        for line in lines:
            with contextlib.suppress(ValueError, LookupError, TypeError):
                marks[path] = Mark.model_validate(json.loads(line)["mark"])
    for path, mark in marks.items():
        require_mark(intact_ledger(home), mark, home, path)


def _gather_strikes(home: Path) -> None:
    """The first release counted rejected sums for each run by itself."""
    book, failures, form = StrikeBook(home), Counter[str](), StrikeCounts.FORMAT
    if not book.path.exists():
        for path in (*home.glob(book.path.name), *home.glob(f"{RUNS}/*/{book.path.name}")):
            failures.update(form.parse(form.read_bytes(path), path).get("failures", {}))
    if failures:
        with book.locked():
            write_record(book.path, StrikeCounts(failures=dict(failures)))


def _all(lines: Sequence[events.Line], kind: type[_Line]) -> list[_Line]:
    return [line for line in lines if isinstance(line, kind)]


def _record(place: RunPlace, lines: Sequence[events.Line], old: dict[str, Any]) -> RunRecord:
    pins, spent = _all(lines, Pinned), _all(lines, events.Spent)
    more = _all(lines, events.Extended)[-1:]
    finished = any(not more or each.seq > more[0].seq for each in _all(lines, events.Finished))
    endorsed = None
    if (place.folder / "global.safetensors").exists():
        stored = read_checkpoint(place.folder / "global.safetensors")
        endorsed = Endorsed(round=stored.round, cohorts=stored.values["cohorts"])
    return RunRecord(
        state=_state(place.folder, lines, old, finished),
        salt=old.get("salt", 0 if pins[-1].simulated else secrets.randbits(63)),
        first_batch=pins[0].config.training.batch_size,
        first_listed=pins[0].policy.configurations if pins[0].policy else (),
        hashes=tuple(dict.fromkeys(pin.digest for pin in pins)),
        extension=next(
            (Extension(after=m.round, rounds_before=m.rounds_before) for m in more), None
        ),
        ledger=spent[-1].mark if spent else None,
        struck=bool(_all(lines, events.TagFailed) or _all(lines, events.SumsDiffered)),
        cleared=old.get("cleared", StrikeBook(place.home).read().cleared),
        endorsed=endorsed,
        results=_results(lines, (place.folder / "global").is_dir()) if finished else None,
    )


def _results(lines: Sequence[events.Line], has_global: bool) -> Metrics:
    said = next(reversed(_all(lines, events.Shared)), events.Shared())
    test = dict(said.test)
    shared = Scores(**test.pop("global", {})) if has_global else None
    return Metrics(epsilon=said.epsilon, test=Scores(**test), test_global=shared)


def _state(
    folder: Path, lines: Sequence[events.Line], old: dict[str, Any], finished: bool
) -> State:
    pinned, checkpoints = _all(lines, Pinned)[-1], Checkpoints(folder)
    merged = max(checkpoints.rounds(), default=0)
    arrays = checkpoints.read(merged).arrays if checkpoints.rounds() else {}
    outcome = arrays.get("mask", arrays.get("(proposed mask)"))
    # The first release stored no update, so a round in which it uploaded cannot be sent again.
    sent = (m.round or 0 for m in _all(lines, events.Sent) if m.type in ("upload", "vote"))
    round_ = max(old.get("round", 0), merged, *sent)
    given_up = not old or round_ <= max(merged, old["unrepeatable"], *old["lost"])
    phase: Phase = "closed" if given_up else "begun"
    voted = any(m.type == "vote" and m.round == round_ for m in _all(lines, events.Sent))
    turn, contribution = Turn(round_, KINDS.index(VOTE) if voted else 0), ""
    if not turn.slot and (path := folder / "update.safetensors").exists():
        update = read_checkpoint(path)
        values = {"weights": update.arrays["(update)"], "moments": update.arrays["(moments)"]}
        uploads = pinned.config.merge_rule.uploads and pinned.config.site(pinned.party).trains
        if update.round == round_:
            contribution = digest_of(values if uploads else {})
            phase = "closed" if merged == round_ else "holding"
    names = "members lost alone cohort last_members sum_round sum_hash changes"
    return TypeAdapter(State).validate_python(
        {
            **{key: old[key] for key in names.split() if key in old},
            "turn": turn,
            "phase": phase,
            "contribution": contribution,
            "merged": merged,
            "basis": round_,
            # A site that had trained on alone must not upload until it has had a sum again.
            **({"alone": [0] * MOST_ALONE} if old.get("retired") else {}),
            "lead": [each for each in old.get("lead", ()) if each > old["sum_round"]],
            "limits": [(name, mate["most_changes"]) for name, mate in old.get("mates", {}).items()],
            "outcome": "" if outcome is None else outcome.tobytes().hex(),
            "settled": "mask" in arrays,
            "finished": finished,
        }
    )
