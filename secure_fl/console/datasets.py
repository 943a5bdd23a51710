"""A site's datasets, with their problems and contact sheets."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

from secure_fl.audit.words import count
from secure_fl.config.agreed import PHANTOM
from secure_fl.console import checks
from secure_fl.console.checks import FINDINGS, Findings, findings_folder, is_approved_on
from secure_fl.console.downloads import Offer, offers
from secure_fl.console.tasks import Action
from secure_fl.console.visits import Page, Visit
from secure_fl.console.words import State
from secure_fl.errors import InputError
from secure_fl.files.records import StorageError, read_record
from secure_fl.operations.datasets import list_datasets, remove_dataset, save_dataset
from secure_fl.operations.studies import Study, list_studies
from secure_fl.storage.datasets import Dataset

_SHEET = "contact-sheet.png"


@dataclass(frozen=True)
class Entry:
    dataset: Dataset
    studies: list[Study]
    """Those that are approved on it."""
    findings: Findings | None
    state: State


def overview(visit: Visit) -> Page:
    studies = list_studies(visit.folder)
    entries = [_entry(visit.folder, each, studies) for each in list_datasets(visit.folder)]
    return Page("datasets.html", {"entries": entries})


def page(visit: Visit) -> Page:
    entry = _entry(visit.folder, _dataset(visit), list_studies(visit.folder))
    meanings = json.dumps(entry.dataset.reading.label_map or {}, ensure_ascii=False)[1:-1]
    return Page("dataset.html", {"entry": entry, "files": _offers(visit), "meanings": meanings})


def file(visit: Visit) -> Offer:
    return visit.find("file", _offers(visit).items())


def add(visit: Visit) -> Action:
    home, name, data = visit.folder, visit.field("name"), visit.field("data")

    def work() -> None:
        # Saving under a name that is in use would give its approved studies other data.
        if name.casefold() in [each.name.casefold() for each in list_datasets(home)]:
            raise InputError(f"There is a dataset called {name} already. Choose another name.")
        if not data.startswith(("/", "~", PHANTOM)):
            raise InputError("Give the whole path of the folder or manifest, beginning with /.")
        save_dataset(home, name, data=data)

    return Action(
        ("dataset", name, "--site", home.name, "--data", data),
        "datasets",
        doing="Adding the dataset",
        done="The dataset is added",
        failed="The dataset was not added",
        work=work,
        link=("Next, approve a study for it", ""),
    )


def relabel(visit: Visit) -> Action:
    home, name = visit.folder, _dataset(visit).name
    pairs = visit.field("label_map").removeprefix("{").removesuffix("}")
    setting = f"label_map={{{pairs}}}" if pairs else "label_map=null"
    return Action(
        ("dataset", name, "--site", home.name, "--set", setting),
        f"datasets/{name}",
        doing="Saving the labels' meaning",
        done="The labels' meaning is saved",
        failed="Nothing was changed",
        work=lambda: save_dataset(home, name, settings=[setting]),
    )


def remove(visit: Visit) -> Action:
    home, name = visit.folder, _dataset(visit).name
    return Action(
        ("dataset", name, "--site", home.name, "--remove"),
        f"datasets/{name}",
        doing="Removing the dataset",
        done="The dataset is off the list, and its files are untouched",
        failed="The dataset was not removed",
        work=lambda: remove_dataset(home, name),
        then="datasets",
    )


def check(visit: Visit) -> Action:
    home, dataset = visit.folder, _dataset(visit)
    approved = {each.hash for each in list_studies(home) if is_approved_on(each, dataset)}
    study = visit.find("study", zip(approved, approved, strict=True))
    return Action(
        ("check", study, "--site", home.name, "--data-only"),
        f"datasets/{dataset.name}",
        doing="Reading every image and label",
        done="The check is done",
        failed="The check could not be made",
        work=(checks.__name__, str(home), dataset.name, study),
    )


def _dataset(visit: Visit) -> Dataset:
    return visit.find("dataset", ((each.name, each) for each in list_datasets(visit.folder)))


def _offers(visit: Visit) -> dict[str, Offer]:
    return offers(findings_folder(visit.folder, _dataset(visit)), [_SHEET])


def _entry(home: Path, dataset: Dataset, studies: list[Study]) -> Entry:
    findings = None
    with contextlib.suppress(StorageError):
        stored = read_record(findings_folder(home, dataset) / FINDINGS, Findings)
        findings = stored if stored.dataset == dataset.model_dump_json() else None
    using = [each for each in studies if is_approved_on(each, dataset)]
    return Entry(dataset, using, findings, _state(dataset, findings))


def _state(dataset: Dataset, findings: Findings | None) -> State:
    if not (dataset.data.startswith(PHANTOM) or Path(dataset.data).exists()):
        return State("Not found", "bad", "Its folder is gone, or its disk is not connected.")
    if not findings:
        return State("Not checked", "quiet")
    if findings.problems:
        text = "A study cannot use this dataset until its problems are corrected."
        return State(count(len(findings.problems), "problem"), "bad", text)
    if findings.warnings:
        text = "A study can use this dataset, but read the warnings."
        return State(count(len(findings.warnings), "warning"), "warning", text)
    return State("No problems", "good", "Look at the pictures to see that the labels fit.")
