"""withdrawn.json: the patients whom no dataset of a site may supply any more."""

from pathlib import Path

from pydantic import AwareDatetime, Field

from secure_fl.errors import DataError
from secure_fl.files.ledger_folders import home_around
from secure_fl.files.records import Record, Versioned, read_record
from secure_fl.files.versions import Format

FILE_NAME = "withdrawn.json"


class WithdrawnPatient(Record):
    time: AwareDatetime
    images: tuple[str, ...] = ()
    """Hashes of their images, by which they are recognised under another id."""


class Withdrawn(Versioned):
    FORMAT = Format(
        error=DataError, remedy="Restore it from a backup, or withdrawn patients would return"
    )

    patients: dict[str, WithdrawnPatient] = Field(default={})
    """By the id that the split knows them by."""

    @property
    def images(self) -> set[str]:
        return {digest for each in self.patients.values() for digest in each.images}


def read_withdrawn(folder: Path) -> Withdrawn:
    """`folder` is a site's home, or any of its ledger folders."""
    path = home_around(folder) / FILE_NAME
    return read_record(path, Withdrawn) if path.exists() else Withdrawn()
