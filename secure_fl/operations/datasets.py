"""A site's named datasets: listing, adding, correcting and removing them."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from secure_fl.config.agreed import PHANTOM
from secure_fl.config.conform import Converter
from secure_fl.config.options import read_values
from secure_fl.config.reader import list_mistakes
from secure_fl.config.reading import Reading
from secure_fl.errors import InputError
from secure_fl.federation.resumed import from_agreed
from secure_fl.site.terms import begun_runs
from secure_fl.storage.approvals import data_of, read_approvals
from secure_fl.storage.datasets import (
    DATASETS,
    Dataset,
    dataset_path,
    read_datasets,
    write_dataset,
)
from secure_fl.storage.home import RUNS
from secure_fl.storage.policy import POLICY
from secure_fl.storage.policy_file import data_path, load_terms, read_policy_draft

_NAME = "[A-Za-z0-9][A-Za-z0-9_-]{0,62}"


def list_datasets(home: Path) -> list[Dataset]:
    return list(known_datasets(home).values())


def known_datasets(home: Path) -> dict[str, Dataset]:
    """The stored datasets, and those that a home of release 0.2.0 has without a name."""
    known = read_datasets(home)
    for data, reading in _unnamed(home):
        if find_alike(known, data, reading) is None:
            dataset = new_dataset(known, data, reading)
            known[dataset.name] = dataset
    if (own := _policys_data(home)) and all(each.data != own for each in known.values()):
        dataset = new_dataset(known, own, Reading())
        known[dataset.name] = dataset
    return known


def _unnamed(home: Path) -> Iterator[tuple[str, Reading]]:
    if not (home / DATASETS).exists():
        for begun in begun_runs(home).values():
            if data_of(begun) == _policys_data(home) or Path(data_of(begun)).exists():
                yield data_of(begun), Reading.of(begun.config.site(begun.site))


def _policys_data(home: Path) -> str | None:
    draft = read_policy_draft(home)
    return data_path(home, draft["data"]) if "data" in draft else None


def store(home: Path, dataset: Dataset) -> None:
    """Write a dataset. The first time, that also fixes the names of those of release 0.2.0."""
    for each in (known_datasets(home) | {dataset.name: dataset}).values():
        if each is dataset or not dataset_path(home, each.name).exists():
            write_dataset(home, each)


def find_alike(known: Mapping[str, Dataset], data: str, reading: Reading) -> Dataset | None:
    same = (each for each in known.values() if each.data == data)
    return next((each for each in same if each.reading.stated == reading.stated), None)


def new_dataset(
    known: Mapping[str, Dataset], data: str, reading: Reading, name: str | None = None
) -> Dataset:
    """Without a name it takes its folder's. However data is read, it has one ledger."""
    path = Path(data)
    title = path.parent.name if path.stem == "manifest" else path.stem
    stem = re.sub("[^A-Za-z0-9_]+", "-", title).strip("-_")[:50] or "data"
    names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    taken = {each.casefold() for each in known}
    separate = next((each.separate for each in known.values() if each.data == data), None)
    name = name or next(each for each in names if each.casefold() not in taken)
    return Dataset(name=name, data=data, reading=reading, separate=separate)


def dataset_named(known: Mapping[str, Dataset], name: str) -> Dataset:
    if name not in known:
        others = f"Use one of: {', '.join(known)}" if known else "Add it with `secure-fl dataset`"
        raise InputError(f"this site has no dataset {name!r}. {others}.")
    return known[name]


def typed_path(text: str) -> Path:
    """A `~name` that is nobody's stays as it is, and so names a path that does not exist."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111  (pathlib's would raise)


def existing(data: str) -> str:
    if data.startswith(PHANTOM):
        return data
    if not (path := typed_path(data)).exists():
        raise InputError(f"{path} does not exist. Name this site's manifest or folder with --data.")
    return str(path)


def save_dataset(
    home: Path,
    name: str,
    *,
    data: str | None = None,
    settings: Sequence[str] | Mapping[str, Any] = (),
    separate: bool | None = None,
) -> Dataset:
    """Add a dataset, or change what is given of one. `settings` are `KEY=VALUE`, or a mapping."""
    load_terms(home)
    known = known_datasets(home)
    if not re.fullmatch(_NAME, name):
        raise InputError(
            f"{name!r} cannot name a dataset. Use up to 63 letters, digits, `-` and `_`, beginning "
            "with a letter or a digit."
        )
    before, data = known.get(name), existing(data) if data else None
    if before is None or data not in (None, before.data):
        if data is None:
            raise InputError(f"there is no dataset {name} yet. Give its folder with --data.")
        if before:
            _require_unused(home, before, "given other data")
        dataset = new_dataset(known, data, before.reading if before else Reading(), name)
        # The patients of data that has only moved keep their ledger.
        if before and not any(each.data == data for each in known.values()):
            dataset = dataset.model_copy(update={"separate": before.separate})
    else:
        dataset = before
    dataset = dataset.model_copy(update={"reading": _changed(dataset.reading, settings)})
    _require_fit(home, dataset)
    if separate is not None and separate != bool(dataset.separate):
        _check_declaration(home, dataset, known, separate)
        ledger = {"separate": _free_folder(home, dataset) if separate else None}
        for other in known.values():
            if other.data == dataset.data and other.name != name:
                store(home, other.model_copy(update=ledger))
        earlier, dataset = dataset.folder(home), dataset.model_copy(update=ledger)
        if not separate:
            with contextlib.suppress(OSError):
                earlier.rmdir()
    store(home, dataset)
    return dataset


def remove_dataset(home: Path, name: str) -> None:
    """Forget a dataset's name. No image, ledger or run is deleted."""
    known = known_datasets(home)
    _require_unused(home, dataset := dataset_named(known, name), "removed")
    alone = not any(each.data == dataset.data and each is not dataset for each in known.values())
    if alone and dataset.data == _policys_data(home):
        raise InputError(f"{home / POLICY} names the data of {name}. Set `data: null` there first.")
    if alone and dataset.separate and (dataset.folder(home) / RUNS).exists():
        raise InputError(
            f"the dataset {name} has a ledger of its own, which says what its patients have spent. "
            "So it must be kept."
        )
    store(home, dataset)
    dataset_path(home, name).unlink()


def _changed(reading: Reading, settings: Sequence[str] | Mapping[str, Any]) -> Reading:
    if not isinstance(settings, Mapping):
        texts = {key.strip(): value for key, _, value in (each.partition("=") for each in settings)}
        settings = read_values(Reading, texts, "--set")
    fields = reading.model_dump()
    for key, value in settings.items():
        section, _, inner = key.partition(".")
        if section not in fields or (inner and section != "layout"):
            raise InputError(f"{key}: cannot be set here. Use one of: {', '.join(fields)}.")
        fields[section] = (fields[section] or {}) | {inner: value} if inner else value
    try:
        return Reading.model_validate(fields)
    except ValidationError as error:
        converter = Converter(Reading)
        converter.places = {(key,): "" for key in fields}
        converter.add(error)
        converter.places.clear()
        raise InputError(list_mistakes("--set", converter)) from None


def _require_fit(home: Path, dataset: Dataset) -> None:
    for approval in read_approvals(home).values():
        if approval.dataset == dataset.name and (
            cause := dataset.reading.misfit(from_agreed(approval.settings))
        ):
            raise InputError(
                f"the dataset {dataset.name} would not fit the approved study "
                f"{approval.study[:12]}: {cause}. Add a second dataset on the same data instead."
            )


def _require_unused(home: Path, dataset: Dataset, what: str) -> None:
    if users := [a.study[:12] for a in read_approvals(home).values() if a.dataset == dataset.name]:
        raise InputError(
            f"the dataset {dataset.name} cannot be {what}, since the study {', '.join(users)} is "
            "approved on it. Revoke that, or approve it again with --data and --replace-data."
        )


def _check_declaration(
    home: Path, dataset: Dataset, known: Mapping[str, Dataset], separate: bool
) -> None:
    """Moving patients to another ledger would forget what they have spent."""
    runs = begun_runs(home)
    used = [folder.name for folder, run in runs.items() if _overlap(data_of(run), dataset.data)]
    if dataset.separate:
        used += [folder.name for folder in (dataset.folder(home) / RUNS).glob("*")]
    if used:
        raise InputError(
            f"run {used[0]} has used the data of {dataset.name}, so its patients must stay with "
            "the ledger and the split that they have."
        )
    if separate and _policys_data(home) == dataset.data:
        raise InputError(f"{home / POLICY} names this data. Set `data: null` there first.")
    others = (each for each in known.values() if each.data != dataset.data)
    if separate and (clash := next((o for o in others if _overlap(o.data, dataset.data)), None)):
        raise InputError(
            f"the data of {dataset.name} and of {clash.name} lie in one another, so they cannot "
            "be declared to share no patient."
        )


def _overlap(one: str, other: str) -> bool:
    first, second = Path(one).resolve(), Path(other).resolve()
    return first.is_relative_to(second) or second.is_relative_to(first)


def _free_folder(home: Path, dataset: Dataset) -> str:
    names = (f"{dataset.name[:50]}-{n}" if n > 1 else dataset.name for n in count(1))
    places = (dataset.model_copy(update={"separate": name}) for name in names)
    return str(next(each.separate for each in places if not each.folder(home).exists()))
