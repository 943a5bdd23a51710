"""Where one patient is at a site: in which datasets, and in which runs, sums and models."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from secure_fl.config.agreed import PHANTOM
from secure_fl.config.exported import DESCRIPTION, Exported, read_exported
from secure_fl.config.outputs import TaskName
from secure_fl.data.cases import Case, Concerns, Side
from secure_fl.data.layouts.recognise import Wanted, list_cases
from secure_fl.data.layouts.split import read_kept
from secure_fl.errors import SecureFLError
from secure_fl.federation.events import Sent
from secure_fl.federation.recorder import typed
from secure_fl.gate.record import read_run_record
from secure_fl.protocol.sums import STEP_SLOTS, Turn
from secure_fl.protocol.wire import Kind
from secure_fl.storage.datasets import Dataset
from secure_fl.storage.journal import journal_key, read_journal
from secure_fl.storage.metrics import read_metrics
from secure_fl.storage.patient_record import Stay, read_patient_record
from secure_fl.storage.site_state import SiteState

_TASKS: tuple[TaskName, ...] = "segmentation", "classification", "multilabel"


@dataclass(frozen=True)
class EnteredRun:
    """A run that has used a patient."""

    folder: Path
    title: str | None
    side: Side | None
    """None if the run only started from a model that the patient had entered."""
    certain: bool
    """False if the run kept no list of its patients, and the site's split holds this one."""
    rounds: tuple[int, ...]
    """The rounds that trained or validated on them."""
    sums: tuple[int, ...]
    """The rounds in which the site sent something that they had shaped. Round 0 is the survey.

    A model keeps what it has learnt, so this goes on after the last of `rounds`.
    """
    results: bool
    """Whether they may be counted in the results that the sites summed."""
    models: tuple[Path, ...]
    scores: tuple[Path, ...]
    """The files that hold a test patient's own scores."""
    partners: tuple[str, ...]
    """The other sites, which received those sums, and whose models they entered."""
    problem: str | None = None
    """Why the sums could not be read from the run's journal."""


def cases_in(dataset: Dataset) -> set[tuple[str | None, str, tuple[Path, ...]]]:
    """List each case's patient, name and files, in whichever way a study might read the dataset."""
    found: list[Case] = []
    layout = {"layout": dataset.reading.layout} if dataset.reading.layout else {}
    for task in () if dataset.data.startswith(PHANTOM) else _TASKS:
        for dims in (3, 2):
            with contextlib.suppress(SecureFLError):
                wanted = Wanted(task, dims, **layout)  # type: ignore[arg-type]
                found += list_cases(Path(dataset.data), wanted, Concerns()).cases
    return {(c.patient, c.name, (*c.images, *(mask.path for mask in c.masks))) for c in found}


def entered(folder: Path, begun: SiteState, keys: Collection[str]) -> EnteredRun | None:
    """Say how the run in `folder` has used the patient who has these ids; None if it has not."""
    record, played = read_patient_record(folder), read_metrics(folder)
    stays = [stay for key, stay in record.patients.items() if key in keys] if record else []
    turns, problem = _uploads(folder)
    certain = bool(stays)
    if not stays and not (record and record.complete) and (played or turns):
        kept = read_kept((folder / begun.home).resolve()).patients
        stays = [Stay(side=kept[key]) for key in keys if key in kept]
    if not stays:
        return None
    stay = min(stays, key=lambda each: (each.side == "test", each.first))
    config, shapes = begun.config, stay.side != "test"
    sent = _rounds_of(turns)
    since = sorted(
        r for r in {*sent, *(each.round for each in played)} if shapes and r >= stay.first
    )
    # Under DP, validation patients shape only the model that stays in the house.
    in_house = stay.side == "val" and bool(record and record.complete and config.dp_at(begun.site))
    sums = set() if in_house else sent.intersection(since)
    models = [m.folder for m in _models(folder) if shapes and _last_round(m) >= stay.first]
    # Without DP, the survey also counts patients who are dealt to the test later.
    if 0 in sent and stay.first == 1 and (stay.side == "train" or not config.dp_at(begun.site)):
        sums.add(0)
    results = any(turn.slot >= STEP_SLOTS.stop for turn in turns) and stay.last is None
    if not (certain or played or sums or since or results):
        return None  # Only the survey has been held, and it did not count them.
    return EnteredRun(
        folder,
        config.about.title,
        stay.side,
        certain,
        rounds=tuple(each for each in since if stay.last is None or each <= stay.last),
        sums=tuple(sorted(sums)),
        results=results,
        models=tuple(each for each in models if each.name == "in-house" or not in_house),
        scores=() if shapes else tuple(sorted(folder.glob("**/evaluation*.json"))),
        partners=_partners(begun) if sums or results else (),
        problem=problem,
    )


def started_from(folder: Path, begun: SiteState, studies: Collection[str]) -> EnteredRun | None:
    """Describe the run in `folder` if it started from a model of one of these studies."""
    models = list(_models(folder))
    earlier = [past for each in models for past in each.history.studies[:-1]]
    with contextlib.suppress(SecureFLError):
        earlier += (
            start.history.studies if (start := read_exported(begun.config.model.weights)) else ()
        )
    if not any(past.study in studies for past in earlier):
        return None
    turns, problem = _uploads(folder)
    sums = tuple(sorted(_rounds_of(turns) - {0}))
    folders, title = tuple(each.folder for each in models), begun.config.about.title
    return EnteredRun(
        folder, title, None, True, (), sums, False, folders, (), _partners(begun), problem
    )


def hashes_of_run(folder: Path, begun: SiteState) -> set[str]:
    """The hashes by which the history of a later model may name this run's study."""
    hashes = {
        *begun.hashes,
        *(m.history.studies[-1].study for m in _models(folder) if m.history.studies),
    }
    with contextlib.suppress(SecureFLError):
        hashes.update(read_run_record(folder).hashes)
    return hashes


def _rounds_of(turns: Collection[Turn]) -> set[int]:
    """A joint step belongs to the next round. Later slots hold the results, which are in none."""
    return {t.round + (t.slot in STEP_SLOTS) for t in turns if t.slot < STEP_SLOTS.stop}


def _partners(begun: SiteState) -> tuple[str, ...]:
    return tuple(site for site in begun.config.site_names if site != begun.site)


def _uploads(folder: Path) -> tuple[set[Turn], str | None]:
    """The turns in which the site has sent its part of a sum, and why more could not be read."""
    turns = set()
    try:
        for entry in read_journal(folder, journal_key(folder)):
            line = typed(entry) if entry.fields.get("type") == Kind.UPLOAD.word else None
            if isinstance(line, Sent) and line.round is not None:
                turns.add(Turn(line.round, line.slot))
    except SecureFLError as error:
        return turns, str(error)
    return turns, None


def _models(folder: Path) -> Iterator[Exported]:
    for path in sorted(folder.glob(f"**/{DESCRIPTION}")):
        with contextlib.suppress(SecureFLError):
            if model := read_exported(str(path.parent)):
                yield model


def _last_round(model: Exported) -> float:
    """A model of an earlier release does not say."""
    return model.history.studies[-1].rounds.last if model.history.studies else float("inf")
