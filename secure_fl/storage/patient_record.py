"""patients.json: whom a run has used, and in which rounds. It stays at the site."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt

from secure_fl.files.records import Record, Versioned, read_record, write_record

PATIENTS = "patients.json"


class Stay(Record):
    side: Literal["train", "val", "test"]
    images: tuple[str, ...] = ()
    """Hashes of their pixels."""
    first: NonNegativeInt = 1
    last: NonNegativeInt | None = None
    """The last round that may have used them. None while they are in the run's data."""


class PatientRecord(Versioned):
    patients: dict[str, Stay]
    complete: bool = True
    """False if an earlier release began the run, and patients may have left it unrecorded."""

    def departed(self, present: Collection[str]) -> dict[str, int]:
        """Count by side those whom the run has used, and who are not `present`."""
        return Counter(stay.side for key, stay in self.patients.items() if key not in present)

    def updated(self, present: Mapping[str, Stay], stored: int, begun: int) -> "PatientRecord":
        """Return the record from now on. Round `stored` is over, and round `begun` has begun."""
        patients = {}
        for key, stay in self.patients.items():
            last = max(stay.first, begun) if stay.last is None else stay.last
            patients[key] = stay.model_copy(update={"last": last})
        for key, stay in present.items():
            before = self.patients.get(key)
            first = before.first if before else stored + 1 if self.patients else 1
            images = tuple(dict.fromkeys((*(before.images if before else ()), *stay.images)))
            patients[key] = Stay(side=stay.side, images=images, first=first)
        return self.model_copy(update={"patients": patients})


def read_patient_record(folder: Path) -> PatientRecord | None:
    return read_record(folder / PATIENTS, PatientRecord) if (folder / PATIENTS).exists() else None


def write_patient_record(folder: Path, record: PatientRecord) -> None:
    write_record(folder / PATIENTS, record, mode=0o600)
