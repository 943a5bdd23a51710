"""Assigning patients to train, val and test (the three sides), and remembering the choice.

split.json holds `version`, `patients` (id to side) and `images` (pixel hash to side). An id's case
and a number's leading zeros are ignored. Under DP no patient may affect another's side.
"""

import hashlib
import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from secure_fl.data.cases import SIDES, Concerns, Side, some
from secure_fl.data.layouts.withdrawn import Withdrawn, read_withdrawn
from secure_fl.errors import DataError
from secure_fl.files.atomic import write_atomically
from secure_fl.files.ledger_folders import home_around, ledger_folders
from secure_fl.files.locks import take_lock
from secure_fl.files.records import Versioned, read_record
from secure_fl.files.versions import Format

SHARES: dict[Side, float] = {"train": 0.70, "val": 0.15, "test": 0.15}
FILE_NAME = "split.json"


@dataclass(frozen=True, repr=False)
class Patient:
    """What the split needs to know of a patient."""

    key: str
    stratum: int
    """The class, in classification, so that rare ones are spread evenly."""
    side: Side | None
    """The side that the manifest or folder gives, if any."""
    digests: tuple[str, ...] = ()
    """Hashes of the images, which recognise a patient whose id or file name has changed."""


class KeptSplit(Versioned):
    """The content of a site's `split.json`. Entries are added, and never changed or removed."""

    FORMAT = Format(
        error=DataError,
        remedy="Restore it from a backup: a new split could move patients between training and "
        "testing",
    )

    patients: dict[str, Side] = Field(default={})
    images: dict[str, Side] = Field(default={})
    withdrawn: Withdrawn = Field(default=Withdrawn(), exclude=True)
    """This and `elsewhere` come from other files of the site's home."""
    elsewhere: frozenset[str] = Field(default=frozenset(), exclude=True)
    """The images in the splits of its other ledgers."""


def _in_order(patients: Iterable[Patient]) -> list[Patient]:
    """Shuffle patients in a way that depends on neither the rows' order nor the study's seed."""

    def position(patient: Patient) -> tuple[str, int, bytes]:
        digest = hashlib.sha256(b"secure-fl/split/v1\0" + patient.key.encode()).digest()
        return patient.side or "", patient.stratum, digest

    return sorted(patients, key=position)


def take_part(patients: Iterable[Patient], part: str) -> set[str]:
    index, count = map(int, part.split("/"))
    return {patient.key for patient in _in_order(patients)[index - 1 :: count]}


def read_kept(folder: Path | None) -> KeptSplit:
    """Return all that a site has on record about the patients of this ledger folder."""
    if folder is None:
        return KeptSplit()
    others = (each for each in ledger_folders(home_around(folder)) if each != folder)
    elsewhere = frozenset(digest for each in others for digest in _read(each).images)
    more = {"withdrawn": read_withdrawn(folder), "elsewhere": elsewhere}
    return _read(folder).model_copy(update=more)


def _read(folder: Path) -> KeptSplit:
    if not (path := folder / FILE_NAME).exists():
        return KeptSplit()
    kept = read_record(path, KeptSplit)
    if not kept.model_fields_set >= {"patients", "images"}:
        raise KeptSplit.FORMAT.damaged(path, "it lacks its patients or images")
    return kept


def keep(folder: Path, patients: Sequence[Patient], sides: Mapping[str, Side]) -> None:
    """Add these patients to the site's split, which its other runs may be adding to as well."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = take_lock(folder / "split.lock", patience=-1)
    try:
        _add(folder, patients, sides)
    finally:
        lock.release()


def _add(folder: Path, patients: Sequence[Patient], sides: Mapping[str, Side]) -> None:
    before = _read(folder)
    if any(earlier_sides(patient, before) - {sides[patient.key]} for patient in patients):
        raise DataError(f"{folder}: another run has split these patients meanwhile. Start again")
    images = {digest: sides[patient.key] for patient in patients for digest in patient.digests}
    after = KeptSplit(patients={**before.patients, **sides}, images={**before.images, **images})
    if after == before:
        return
    text = json.dumps(after.model_dump(), indent=1, sort_keys=True)
    write_atomically(folder / FILE_NAME, text.encode(), mode=0o600)


def _choices(patient: Patient, absent: Sequence[Side]) -> tuple[Side, ...]:
    """Return the sides open to a patient. Training patients may fill a side that is empty."""
    if patient.side is None:
        return SIDES
    return ("train", *absent) if patient.side == "train" else (patient.side,)


def earlier_sides(patient: Patient, kept: KeptSplit) -> set[Side]:
    sides = {kept.images[digest] for digest in patient.digests if digest in kept.images}
    return sides | ({kept.patients[patient.key]} if patient.key in kept.patients else set())


def _neediest(choices: Sequence[Side], counts: Counter[Side], left: int) -> Side:
    empty = [side for side in choices if not counts[side]]
    if len(empty) >= left:
        return empty[0]
    total = (sum(counts[side] for side in choices) + 1) / sum(SHARES[side] for side in choices)
    return max(choices, key=lambda side: SHARES[side] * total - counts[side])


def _by_lot(patient: Patient) -> Side:
    digest = hashlib.sha256(b"secure-fl/lot/v1\0" + patient.key.encode()).digest()
    lot = int.from_bytes(digest[:6]) / 2**48
    return SIDES[bisect_right([SHARES["train"], 1 - SHARES["test"]], lot)]


def deal(
    patients: Sequence[Patient],
    kept: KeptSplit,
    concerns: Concerns,
    *,
    fill: bool = True,
    by_lot: bool = False,
) -> dict[str, Side]:
    """Give each patient their earlier side, else the data's, else one below its share.

    Balancing lets one patient's presence move many others, which DP does not allow. With `by_lot`
    a side follows from the patient's own id instead, and so a side may stay empty.
    """
    asked = {patient.side for patient in patients}
    absent = [side for side in SIDES[1:] if fill and side not in asked]
    if absent and "train" in asked and not by_lot:
        concerns.warn(f"no patient is in {some(absent)}; some are drawn from train", None)
    sides: dict[str, Side] = {}
    free = []
    for patient in _in_order(patients):
        choices, earlier = _choices(patient, absent), earlier_sides(patient, kept)
        if len(earlier) > 1 or not earlier <= set(choices):
            concerns.problems.append(
                f"patient {patient.key!r}: was in {' and '.join(sorted(earlier))} in an earlier "
                f"run ({FILE_NAME} in the site's folder), and no patient may change sides. "
                "Put them back, or leave them out"
            )
        if earlier or len(choices) == 1:
            sides[patient.key] = min(earlier or choices)
        elif by_lot:
            sides[patient.key] = patient.side or _by_lot(patient)
        else:
            free.append(patient)
    counts = Counter(sides.values())
    for done, patient in enumerate(free):
        sides[patient.key] = _neediest(_choices(patient, absent), counts, len(free) - done)
        counts[sides[patient.key]] += 1
    return sides
