"""What data sets say about themselves: `dataset.json`, MONAI datalists and `labelmap.txt`."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from secure_fl.config.text import decode, fold, plain_lines
from secure_fl.data.cases import (
    MAX_CASES,
    SIDE_NAMES,
    Case,
    Concerns,
    Legend,
    Listing,
    MaskFile,
    Side,
)
from secure_fl.data.formats.scan import Unusable
from secure_fl.data.labels.classes import plain
from secure_fl.data.labels.mask_values import parse_value
from secure_fl.data.layouts.columns import find_id_column
from secure_fl.data.layouts.locate import Paths
from secure_fl.data.layouts.manifest import patient_in
from secure_fl.data.layouts.patients import with_ids
from secure_fl.data.layouts.table import MAX_BYTES

DatasetJson = Mapping[str, Any]
_LABEL_KEYS = ("label", "seg", "mask", "segmentation")


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError("it is too large")
    return plain_lines(decode(path.read_bytes()))


def read_dataset_json(path: Path) -> DatasetJson:
    try:
        description = json.loads(_text(path))
        if not isinstance(description, dict | list):
            raise ValueError("it is not a mapping")
    except (ValueError, RecursionError) as error:
        raise Unusable(f"its {path.name} cannot be read ({error}). Correct it") from None
    return description if isinstance(description, dict) else {"training": description}


def _numbers(value: object) -> list[int]:
    texts = [str(each) for each in (value if isinstance(value, list) else [value])]
    return (
        [int(text) for text in texts] if all(re.fullmatch("[0-9]{1,9}", t) for t in texts) else []
    )


def legend_of(description: DatasetJson) -> Legend:
    """Read `labels`: `{"1": "liver"}`, or nnU-Net's `{"liver": 1}` and `{"organ": [1, 2]}`."""
    labels = description.get("labels")
    names: dict[int, str] = {}
    regions = {}
    for key, value in labels.items() if isinstance(labels, dict) else ():
        name, values = (
            (value, _numbers(key))
            if isinstance(value, str) and _numbers(key)
            else (key, _numbers(value))
        )
        if len(set(values)) > 1:
            regions[name] = frozenset(values)
        elif values and names.setdefault(values[0], name) != name:
            raise Unusable(
                f"its description calls the value {values[0]} both {names[values[0]]!r} and "
                f"{name!r}. Correct its `labels`"
            )
    ignored = tuple(value for value, name in names.items() if plain(name) == "ignore")
    return Legend({v: name for v, name in names.items() if v not in ignored}, regions, ignored)


def channels_of(description: DatasetJson) -> tuple[str, ...]:
    names = description.get("channel_names") or description.get("modality")
    if isinstance(names, dict) and set(names) == {str(index) for index in range(len(names))}:
        names = [names[str(index)] for index in range(len(names))]
    is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return tuple(names or ()) if is_list else ()


def colour_legend(folder: Path) -> Legend:
    """Read the names of the colours from the `labelmap.txt` of a CVAT export, if there is one."""
    names = {}
    with suppress(OSError, ValueError):
        lines = re.findall(r"(?m)^([^#:\n]+):(\d+),(\d+),(\d+):", _text(folder / "labelmap.txt"))
        for name, *shades in lines:
            if (value := parse_value("#" + bytes(map(int, shades)).hex())) is not None:
                names[value] = name.strip()
    return Legend(names)


def _entries(description: DatasetJson) -> Iterator[tuple[Side, dict[str, Any]]]:
    for key, entries in description.items():
        if fold(key) in SIDE_NAMES and isinstance(entries, list):
            for entry in entries:
                if isinstance(entry, dict) and "image" in entry:
                    yield SIDE_NAMES[fold(key)], entry


def _texts(value: object) -> list[str]:
    return [str(each) for each in value or [""]] if isinstance(value, list) else [str(value)]


def _label(value: object, classes: tuple[str, ...]) -> str | dict[str, str]:
    """A list as long as `classes` marks each of them; any other list names findings."""
    texts = _texts(value)
    if isinstance(value, list) and value and set(texts) <= {"0", "1", "-1", "0.0", "1.0"}:
        names = classes or [f"class-{number}" for number in range(len(texts))]
        if len(names) == len(texts):
            return dict(zip(names, texts, strict=True))
    return "|".join(texts)


def _with_stated_ids(listing: Listing, entries: list[dict[str, Any]]) -> Listing:
    keys = dict.fromkeys(key for entry in entries for key in entry)
    table = {
        key: ["" if entry.get(key) is None else str(entry[key]) for entry in entries]
        for key in keys
    }
    if (column := find_id_column(table)) is None:
        return listing
    ids = [patient_in(cell) if column.of_patients else cell for cell in table[column.heading]]
    source = f"the key {column.heading!r}"
    return replace(with_ids(listing, ids), identified=column.of_patients, inferred_ids=source)


def listed_cases(
    path: Path, description: DatasetJson, task: str, classes: tuple[str, ...], concerns: Concerns
) -> Listing:
    """List the labelled entries under `training`, `validation` and `test`."""
    everything = list(_entries(description))
    if len(everything) > MAX_CASES:
        raise Unusable(f"is past the limit of {MAX_CASES:,} entries. List fewer images")
    key = next((key for key in _LABEL_KEYS if any(key in e for _, e in everything)), "label")
    entries = [(side, entry) for side, entry in everything if entry.get(key) not in (None, "")]
    if lacking := sum(
        side != "test" and entry.get(key) in (None, "") for side, entry in everything
    ):
        concerns.warn(f"{path.name}: {lacking} entries have no label, and are left out", "left_out")
    paths, masks = Paths(path.parent), task == "segmentation"
    image_at = paths.finder([_texts(entry["image"])[0] for _, entry in entries], False, concerns)
    mask_at = paths.finder([_texts(e[key])[0] for _, e in entries if masks], True, concerns)
    is_split = any(side != "train" for side, _ in entries)
    cases = []
    for side, entry in entries:
        names = _texts(entry["image"])
        cases.append(
            Case(
                Path(names[0]).as_posix(),
                tuple(map(image_at, names)),
                tuple(MaskFile(mask_at(name)) for name in _texts(entry[key]) if masks),
                "" if masks else _label(entry[key], classes),
                side=side if is_split else None,
            )
        )
    layout = "Decathlon folder" if fold(path.name) == "dataset.json" else "datalist"
    listing = Listing(layout, tuple(cases), listed=True)
    return _with_stated_ids(listing, [entry for _, entry in entries])
