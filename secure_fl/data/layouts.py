"""Recognising how a site has laid out its data."""

import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from secure_fl.config.text import decode, fold, plain_lines
from secure_fl.data.cases import SIDE_NAMES, Case, Findings, Listing, Side, some
from secure_fl.data.folders import by_class, pair, visible
from secure_fl.data.formats import is_dicom, suffix_of
from secure_fl.data.manifest import MAX_BYTES, read_manifest
from secure_fl.data.scan import Unusable

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "imagestr")
_MASK_FOLDERS = ("labels", "label", "masks", "mask", "segmentations", "labelstr")
_DESCRIPTION = "dataset.json"


def _named(folder: Path, names: tuple[str, ...]) -> Path | None:
    found = [path for path in visible(folder) if fold(path.name) in names]
    if len(found) > 1:
        raise Unusable(f"holds both {found[0].name} and {found[1].name}. Move one out")
    return found[0] if found else None


def _pair_in(folder: Path) -> tuple[Path, Path] | None:
    images, masks = _named(folder, _IMAGE_FOLDERS), _named(folder, _MASK_FOLDERS)
    return (images, masks) if images and masks and images.is_dir() and masks.is_dir() else None


def _side_folders(root: Path) -> dict[Path, Side | None]:
    """Return the `train`, `val` and `test` folders, or `root` itself if it has none."""
    folders = [path for path in visible(root) if path.is_dir()]
    sides: dict[Path, Side | None] = {
        path: SIDE_NAMES[fold(path.name)] for path in folders if fold(path.name) in SIDE_NAMES
    }
    if "train" not in sides.values():
        return {root: None}
    if others := [path.name for path in folders if path not in sides]:
        raise Unusable(f"has {some(others)} beside its train folder. Move them in or out")
    return sides


def looks_paired(root: Path) -> bool:
    """Whether a folder is laid out for segmentation."""
    return bool(_named(root, (_DESCRIPTION,)) or any(map(_pair_in, _side_folders(root))))


def _read_description(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError("it is too large")
        description = json.loads(plain_lines(decode(path.read_bytes())))
        if not isinstance(description, dict):
            raise ValueError("it is not a mapping")
    except (ValueError, RecursionError) as error:
        raise Unusable(f"its {path.name} cannot be read ({error}). Correct it") from None
    return description


def _label_names(description: dict[str, Any]) -> dict[int, str]:
    """The Decathlon writes `{"1": "liver"}`, and nnU-Net `{"liver": 1}`."""
    labels, names = description.get("labels"), {}
    for key, value in labels.items() if isinstance(labels, dict) else ():
        if isinstance(value, str) and key.isdecimal():
            names[int(key)] = value
        elif isinstance(value, int | str) and str(value).isdecimal():
            names[int(value)] = key
    return names


def _listed(root: Path, description: dict[str, Any]) -> list[Case]:
    """Return the cases that a Decathlon description lists, or none if its files do not exist.

    Older nnU-Net descriptions list names without the channel suffix that their files have.
    """
    cases = []
    groups = {side: description.get(key) for key, side in SIDE_NAMES.items() if key in description}
    for side, entries in groups.items():
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(entry, dict) and "image" in entry and "label" in entry:
                names = entry["image"] if isinstance(entry["image"], list) else [entry["image"]]
                images = tuple(root / str(name) for name in names or [""])
                name = Path(str((names or [""])[0])).as_posix()
                cases.append(Case(name, images, root / str(entry["label"]), side=side))
    if not any(case.images[0].exists() for case in cases):
        return []
    return (
        cases if any(c.side != "train" for c in cases) else [replace(c, side=None) for c in cases]
    )


def _described(path: Path, dims: int, findings: Findings) -> Listing:
    root, description = path.parent, _read_description(path)
    if cases := _listed(root, description):
        return Listing("Decathlon folder", tuple(cases), label_names=_label_names(description))
    if (training := _pair_in(root)) is None:
        raise Unusable(f"has a {path.name}, but not the folders imagesTr and labelsTr. Add them")
    images, masks = _named(root, ("imagests",)), _named(root, ("labelsts",))
    if images and masks:
        cases = pair(root, (images, masks), "test", dims, findings)
    cases += pair(root, training, "train" if cases else None, dims, findings)
    return Listing("nnU-Net folder", tuple(cases), label_names=_label_names(description))


def _folder(root: Path, masks: bool, dims: int, findings: Findings) -> Listing:
    if masks and (description := _named(root, (_DESCRIPTION,))):
        return _described(description, dims, findings)
    cases = []
    for folder, side in _side_folders(root).items():
        if not masks:
            cases += by_class(root, folder, side, dims, findings)
        elif folders := _pair_in(folder):
            cases += pair(root, folders, side, dims, findings)
        else:
            raise Unusable(
                f"{folder.name} has no manifest.csv, no dataset.json and no pair of folders named "
                "images and labels. Add one of those, or name a manifest"
            )
    if tables := [path.name for path in visible(root) if path.suffix.lower() in (".csv", ".tsv")]:
        findings.warnings.append(
            f"{some(tables)} is not read. If it is a manifest, name it in `data`"
        )
    return Listing("images and labels" if masks else "a folder for each class", tuple(cases))


def _find(path: Path, masks: bool, dims: int, findings: Findings) -> Listing:
    if path.is_dir():
        if (manifest := _named(path, ("manifest.csv", "manifest.tsv"))) is None:
            return _folder(path, masks, dims, findings)
        path = manifest
    if not path.is_file():
        raise Unusable("does not exist. Correct `data`, which is relative to the configuration")
    if suffix_of(path):
        raise Unusable("is one image. Name a folder or a manifest")
    if masks and path.suffix.lower() == ".json":
        return _described(path, dims, findings)
    cases = read_manifest(path, masks, findings)
    return Listing("manifest", tuple(cases), identified=all(case.patient for case in cases))


def _with_dicom_ids(listing: Listing) -> Listing:
    if not all(case.images[0].is_dir() or is_dicom(case.images[0]) for case in listing.cases):
        return listing
    from secure_fl.data.dicom import patient_id

    with warnings.catch_warnings(action="ignore"):
        ids = [patient_id(case.images[0]) for case in listing.cases]
    cases = (replace(c, patient=i or c.patient) for c, i in zip(listing.cases, ids, strict=True))
    return replace(listing, cases=tuple(cases), identified=all(ids))


def list_cases(path: Path, masks: bool, dims: int, findings: Findings) -> Listing:
    """List the cases in a manifest or folder, and add what is wrong to `findings`."""
    try:
        listing = _find(path, masks, dims, findings)
        if not listing.cases and not findings.problems:
            raise Unusable("holds no images. Add some, or correct `data`")
        return listing if listing.identified or not listing.cases else _with_dicom_ids(listing)
    except Unusable as error:
        findings.problems.append(f"{path}: {error}")
    except OSError as error:
        findings.problems.append(
            f"{error.filename or path}: {error.strerror}. Correct the path or its permissions"
        )
    return Listing("unknown layout", ())
