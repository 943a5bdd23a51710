"""datasets/NAME.json: data that a site's operator has named, and how its labels are read."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from secure_fl.config.agreed import SiteName
from secure_fl.config.reading import Reading
from secure_fl.config.study import StudyConfig
from secure_fl.files.ledger_folders import SEPARATE
from secure_fl.files.ledger_folders import ledger_folders as ledger_folders
from secure_fl.files.records import Versioned, read_record, write_record
from secure_fl.files.versions import Format
from secure_fl.storage.policy import PolicyError

DATASETS = "datasets"


class Dataset(Versioned):
    """It is no part of any study's hash, so correcting it concerns no other site."""

    FORMAT = Format(error=PolicyError, remedy="Restore it from a backup")

    name: SiteName
    data: Annotated[str, Field(min_length=1)]
    """The manifest or folder."""
    reading: Reading = Reading()
    separate: SiteName | None = None
    """If the operator has declared that it shares no patient with the others: its own folder."""

    def folder(self, home: Path) -> Path:
        """Where its ledger, its split and its runs are."""
        return home / SEPARATE / self.separate if self.separate else home

    def applied(self, config: StudyConfig, site: str) -> StudyConfig:
        """Return the study with this dataset as the data of `site`."""
        return self.reading.applied(config, site, data=self.data)


def dataset_path(home: Path, name: str) -> Path:
    return home / DATASETS / f"{name}.json"


def read_dataset(home: Path, name: str) -> Dataset:
    dataset = read_record(path := dataset_path(home, name), Dataset)
    if dataset.name != name:
        raise Dataset.FORMAT.damaged(path, f"it is that of {dataset.name}")
    return dataset


def read_datasets(home: Path) -> dict[str, Dataset]:
    names = sorted(path.stem for path in (home / DATASETS).glob("[!.]*.json"))
    return {name: read_dataset(home, name) for name in names}


def write_dataset(home: Path, dataset: Dataset) -> None:
    (home / DATASETS).mkdir(mode=0o700, exist_ok=True)
    dataset.folder(home).mkdir(mode=0o700, parents=True, exist_ok=True)
    write_record(dataset_path(home, dataset.name), dataset, mode=0o600)
