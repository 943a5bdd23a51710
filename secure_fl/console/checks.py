"""Checks a dataset for one approved study, and keeps the result beside its contact sheet.

The console runs this module as a process of its own, since it opens every image.
"""

import sys
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from pydantic import AwareDatetime

from secure_fl.console.words import explain, title_of
from secure_fl.errors import InputError
from secure_fl.files.records import Versioned, write_record
from secure_fl.operations.datasets import list_datasets
from secure_fl.operations.studies import Study, find_study
from secure_fl.storage.datasets import Dataset

SHEETS, FINDINGS = "sheets", "check.json"


class Findings(Versioned):
    """It names files and patients, so only its owner may read it."""

    time: AwareDatetime
    study: str
    """The title of the study by whose classes the labels were read."""
    dataset: str
    """The dataset's settings then, as JSON. The findings say nothing about any others."""
    layout: str
    patients: dict[str, int]
    images: dict[str, int]
    classes: dict[str, int]
    sizes: str
    problems: tuple[str, ...]
    warnings: tuple[str, ...]


def findings_folder(home: Path, dataset: Dataset) -> Path:
    return home / SHEETS / dataset.name / home.name


def is_approved_on(study: Study, dataset: Dataset) -> bool:
    if study.state != "approved" or not study.config:
        return False
    if study.approval:
        return study.approval.dataset == dataset.name
    # The policy itself allows it. These are then its run's settings, with this site's path alone.
    return any(site.data == dataset.data for site in study.config.sites)


def check_dataset(home: Path, name: str, study_hash: str) -> None:
    from secure_fl.data.report import SHEET
    from secure_fl.jobs.check import check_study

    study = find_study(home, study_hash)
    dataset = next((each for each in list_datasets(home) if each.name == name), None)
    if not (dataset and study.config and is_approved_on(study, dataset)):
        raise InputError("A dataset is read only for a study that is approved on it.")
    config, folder = dataset.applied(study.config, home.name), findings_folder(home, dataset)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for earlier in (FINDINGS, SHEET):
        (folder / earlier).unlink(missing_ok=True)
    check = check_study(
        config, lambda _: dataset.folder(home), sites=[home.name], out=folder.parent, model=False
    )
    found = replace(
        own := check.sites[0],
        problems=(*own.problems, *check.study_problems),
        warnings=(*own.warnings, *check.study_warnings),
    )
    findings = Findings(
        time=datetime.now(UTC),
        study=title_of(config),
        dataset=dataset.model_dump_json(),
        **{key: value for key, value in vars(found).items() if key in Findings.model_fields},
    )
    write_record(folder / FINDINGS, findings, mode=0o600)


if __name__ == "__main__":
    try:
        check_dataset(Path(sys.argv[1]), *sys.argv[2:])
    except Exception as error:
        sys.exit(f"secure-fl: {explain(error)}")
