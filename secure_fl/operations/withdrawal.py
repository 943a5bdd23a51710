"""`withdraw`: a patient leaves every dataset, the cache and all later rounds of a site."""

import difflib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from secure_fl.data.layouts.patients import as_key
from secure_fl.data.layouts.split import read_kept
from secure_fl.data.layouts.withdrawn import FILE_NAME, Withdrawn, WithdrawnPatient, read_withdrawn
from secure_fl.data.report import SHEET
from secure_fl.errors import InputError
from secure_fl.files.cache_claims import clear_cache, drop_copies
from secure_fl.files.ledger_folders import ledger_folders
from secure_fl.files.locks import take_lock
from secure_fl.files.records import write_record
from secure_fl.operations.datasets import list_datasets
from secure_fl.operations.tracing import EnteredRun, cases_in, entered, hashes_of_run, started_from
from secure_fl.site.terms import begun_runs
from secure_fl.storage.approvals import data_of
from secure_fl.storage.patient_record import read_patient_record

_SHEETS = "sheets"
_PICTURES = {"train": "labels.png", "val": "labels.png", "test": "examples.png"}


@dataclass(frozen=True)
class Withdrawal:
    """Where a patient is at a site. It names them, so it should stay there."""

    patient: str
    aliases: tuple[str, ...]
    """Other ids under which a run has read one of their images."""
    datasets: tuple[str, ...]
    """The datasets that list them. Their own files are never changed."""
    runs: tuple[EnteredRun, ...]
    withdrawn: datetime | None
    """When they were withdrawn, if they have been."""
    deleted: tuple[Path, ...] = ()
    """The cached copies of their images, and the pictures that may have shown them."""


@dataclass(frozen=True)
class _Found:
    withdrawal: Withdrawal
    images: dict[str, set[str]]
    """By each of their ids, the hashes of their images."""
    files: set[Path] | None
    """None if a run has read files of theirs that no dataset lists now."""


def trace(home: Path, patient: str, *, unseen: bool = False) -> Withdrawal:
    """Say what `withdraw` would find, and change nothing."""
    return _find(home, patient, unseen).withdrawal


def withdraw(home: Path, patient: str, *, unseen: bool = False) -> Withdrawal:
    """Withdraw a patient. A running study reads its data again before its next step.

    An id that the site does not know is taken for a slip, unless it is `unseen`.
    """
    found = _find(home, patient, unseen)
    lock, now = take_lock(home / "withdrawn.lock", patience=-1), datetime.now(UTC)
    try:
        patients = dict(read_withdrawn(home).patients)
        for key, images in found.images.items():
            before = patients.get(key) or WithdrawnPatient(time=now)
            known = tuple(sorted({*before.images, *images}))
            patients[key] = before.model_copy(update={"images": known})
        write_record(home / FILE_NAME, Withdrawn(patients=patients), mode=0o600)
    finally:
        lock.release()
    # Only now, so that a study which is loading cannot prepare their images again.
    if found.files is None:
        deleted = [folder for folder, size in clear_cache(home.parent).items() if size]
    else:
        deleted = drop_copies(found.files, home.parent)
    deleted += _delete_pictures(home, found.withdrawal.runs)
    time = patients[as_key(patient)].time
    return replace(found.withdrawal, withdrawn=time, deleted=tuple(deleted))


def _find(home: Path, patient: str, unseen: bool) -> _Found:
    if not (key := as_key(patient)):
        raise InputError("PATIENT is empty. Give the patient's id, as the dataset spells it.")
    runs, withdrawn = begun_runs(home), read_withdrawn(home).patients
    records = [record for folder in runs if (record := read_patient_record(folder))]
    stays = [each for record in records for each in record.patients.items()]
    own = {digest for name, stay in stays if name == key for digest in stay.images}
    images: dict[str, set[str]] = {key: own}
    for name, stay in stays:
        if not own.isdisjoint(stay.images):
            images.setdefault(name, set()).update(stay.images)

    known = {*withdrawn, *(name for name, _ in stays)}
    known.update(name for folder in ledger_folders(home) for name in read_kept(folder).patients)
    listing, files = {}, set[Path]()
    for dataset in list_datasets(home):
        for owner, name, paths in cases_in(dataset):
            known.add(as_key(owner or name))
            if as_key(owner or name) in images:
                listing[dataset.name] = dataset.data
                files.update(paths)
    if key not in known and not unseen:
        alike = ", ".join(map(repr, difflib.get_close_matches(key, sorted(known), 3)))
        raise InputError(
            f"no dataset or run of this site has a patient {patient!r}, so nothing was changed. "
            + f"Similar ids are {alike}. " * bool(alike)
            + "Without patient ids, an image's path in the dataset stands for one. To keep this "
            "id out all the same, add --unseen."
        )

    used = [run for folder, begun in runs.items() if (run := entered(folder, begun, images))]
    is_listed = all(data_of(runs[run.folder]) in listing.values() for run in used)
    studies = {h for run in used if run.models for h in hashes_of_run(run.folder, runs[run.folder])}
    shaped = {run.folder for run in used if run.models}
    later = (started_from(f, begun, studies) for f, begun in runs.items() if f not in shaped)
    withdrawal = Withdrawal(
        patient,
        aliases=tuple(sorted(images.keys() - {key})),
        datasets=tuple(listing),
        runs=(*used, *filter(None, later)),
        withdrawn=withdrawn[key].time if key in withdrawn else None,
    )
    return _Found(withdrawal, images, files if is_listed and files else None)


def _delete_pictures(home: Path, runs: tuple[EnteredRun, ...]) -> Iterator[Path]:
    """No picture says whom it shows, so all go that could show them."""
    sheets = (folder / SHEET for folder in ledger_folders(home))
    for path in (*sheets, *(run.folder / _PICTURES[run.side] for run in runs if run.side)):
        if path.exists():
            path.unlink()
            yield path
    if (home / _SHEETS).is_dir():
        shutil.rmtree(home / _SHEETS)
        yield home / _SHEETS
