"""Folders of images: paired with masks by name, or sorted into a folder for each class."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from secure_fl.config.text import fold
from secure_fl.data.cases import MAX_CASES, SIDE_NAMES, Case, Findings, Side, some
from secure_fl.data.formats import channel_of, is_dicom, is_hidden, is_image, stem_of
from secure_fl.data.scan import Unusable

_ROLE = re.compile(r"[-_. ](masks?|labels?|seg|segmentation|gt|image|img)$")
_DEEPEST = 16


@dataclass(frozen=True)
class Item:
    """An image file, or a folder that holds a DICOM series."""

    path: Path
    folders: tuple[str, ...]
    """The names of the subfolders that lead to it."""

    @property
    def key(self) -> str:
        return "/".join(map(fold, (*self.folders, stem_of(self.path))))

    def patient_and_side(self, side: Side | None) -> tuple[str | None, Side | None]:
        """A subfolder is a split if it is named like one, and otherwise one patient."""
        named = [SIDE_NAMES[fold(name)] for name in self.folders if fold(name) in SIDE_NAMES]
        others = [name for name in self.folders if fold(name) not in SIDE_NAMES]
        return next(iter(others), None), next(iter(named), side)


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_hidden(path))


def is_series(folder: Path, dims: int) -> bool:
    """Whether a folder holds the DICOM slices of one volume, which a 3D study reads as one."""
    files = [path for path in visible(folder) if is_image(path)] if dims == 3 else []
    return bool(files) and all(map(is_dicom, files)) and not _holds_volumes(files)


def _holds_volumes(files: list[Path]) -> bool:
    from secure_fl.data.dicom import has_many_frames

    return all(map(has_many_frames, files))


def _walk(folder: Path, folders: tuple[str, ...], dims: int, skipped: list[Path]) -> Iterator[Item]:
    if len(folders) > _DEEPEST:
        raise Unusable(f"has folders more than {_DEEPEST} deep. Is a link pointing at its parent?")
    for path in visible(folder):
        if path.is_dir() and not is_series(path, dims):
            yield from _walk(path, (*folders, path.name), dims, skipped)
        elif path.is_dir() or is_image(path) or not path.exists():
            yield Item(path, folders)
        else:
            skipped.append(path)


def find_images(folder: Path, dims: int, findings: Findings) -> list[Item]:
    items: list[Item] = []
    skipped: list[Path] = []
    for item in _walk(folder, (), dims, skipped):
        items.append(item)
        if len(items) > MAX_CASES:
            raise Unusable(f"is past the limit of {MAX_CASES:,} images. List some in a manifest")
    headers = {stem_of(item.path) for item in items if item.path.suffix.lower() == ".nhdr"}
    if names := [path.name for path in skipped if path.name.partition(".raw")[0] not in headers]:
        findings.warnings.append(
            f"{folder.name}: not read, as no known image format: {some(names)}"
        )
    return items


def _mask_for(image: Item, masks: dict[str, list[Item]]) -> tuple[str, int | None] | None:
    """Return the key of an image's mask, and the image's channel number if it has one."""
    case, channel = channel_of(image.key)
    tries = ((image.key, None), (_ROLE.sub("", image.key), None), (case, channel))
    return next((attempt for attempt in tries if attempt[0] in masks), None)


def _by_name(masks: list[Item], images: list[Item]) -> dict[str, list[Item]]:
    exact, named = {image.key for image in images}, defaultdict(list)
    for mask in masks:
        named[mask.key if mask.key in exact else _ROLE.sub("", mask.key)].append(mask)
    return named


def pair(
    root: Path, folders: tuple[Path, Path], side: Side | None, dims: int, findings: Findings
) -> list[Case]:
    """Match images with masks by name, whatever their extensions, and never by their order."""
    images, found = (find_images(folder, dims, findings) for folder in folders)
    masks, cases = _by_name(found, images), []

    def name(item: Item) -> str:
        return item.path.relative_to(root).as_posix()

    claims: dict[str, list[tuple[int | None, Item]]] = defaultdict(list)
    for image in images:
        if match := _mask_for(image, masks):
            claims[match[0]].append((match[1], image))
        else:
            findings.problems.append(
                f"{name(image)}: has no mask of that name in {folders[1].name}. "
                "Add one, or move the image out"
            )
    for key, alike in masks.items():
        own = sorted(claims[key], key=lambda claim: claim[0] or 0)
        channels, items = [claim[0] for claim in own], [claim[1] for claim in own]
        if not own:
            findings.problems.append(
                f"{name(alike[0])}: has no image of that name in {folders[0].name}. "
                "Add one, or move the mask out"
            )
        elif len(alike) > 1 or channels not in ([None], list(range(len(own)))):
            findings.problems.append(
                f"{some(map(name, [*items, *alike]))}: do not make one image and one mask. "
                "Keep one of each name, and number any channels from _0000"
            )
        else:
            paths = tuple(item.path for item in items)
            cases.append(
                Case(name(items[0]), paths, alike[0].path, *items[0].patient_and_side(side))
            )
    return cases


def by_class(root: Path, top: Path, side: Side | None, dims: int, findings: Findings) -> list[Case]:
    """List the images in `top`, each labelled with the name of its first subfolder."""
    cases = []
    for item in find_images(top, dims, findings):
        name = item.path.relative_to(root).as_posix()
        if item.folders:
            within = Item(item.path, item.folders[1:])
            cases.append(Case(name, (item.path,), item.folders[0], *within.patient_and_side(side)))
        else:
            findings.problems.append(f"{name}: is in no class's folder. Move it into one")
    return cases
