"""The two fixed layouts of folders: images beside masks, and a folder for each class."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from secure_fl.config.text import fold
from secure_fl.data.cases import SIDE_NAMES, Case, Concerns, MaskFile, Side, some
from secure_fl.data.formats.files import channel_of
from secure_fl.data.layouts.spot_masks import named_masks
from secure_fl.data.layouts.walk import Item, find_images, leave_out

_ROLE = re.compile(r"[-_. ](masks?|labels?|seg|segmentation|gt|image|img)$")


def _key(item: Item) -> str:
    return "/".join(map(fold, (*item.folders, item.stem)))


def _patient_and_side(folders: Sequence[str], side: Side | None) -> tuple[str | None, Side | None]:
    """Read subfolders: each is a split if it is named like one, and otherwise a patient."""
    named = [SIDE_NAMES[fold(name)] for name in folders if fold(name) in SIDE_NAMES]
    others = [name for name in folders if fold(name) not in SIDE_NAMES]
    return next(iter(others), None), next(iter(named), side)


def _mask_for(image: Item, masks: dict[str, list[Item]]) -> tuple[str, int | None] | None:
    """Return the key of an image's mask, and the image's channel number if it has one."""
    case, channel = channel_of(_key(image))
    tries = ((_key(image), None), (_ROLE.sub("", _key(image)), None), (case, channel))
    return next((attempt for attempt in tries if attempt[0] in masks), None)


def _by_name(masks: list[Item], images: list[Item]) -> dict[str, list[Item]]:
    exact, named = {_key(image) for image in images}, defaultdict(list)
    for mask in masks:
        named[_key(mask) if _key(mask) in exact else _ROLE.sub("", _key(mask))].append(mask)
    return named


def pair(
    root: Path, folders: tuple[Path, Path], side: Side | None, dims: int, concerns: Concerns
) -> list[Case]:
    """Match images with masks by name, whatever their extensions, and never by their order."""
    images, found = (find_images(folder, dims, concerns) for folder in folders)
    masks, cases = _by_name(found, images), []

    def name(item: Item) -> str:
        return item.path.relative_to(root).as_posix()

    claims: dict[str, list[tuple[int | None, Item]]] = defaultdict(list)
    for image in images:
        if match := _mask_for(image, masks):
            claims[match[0]].append((match[1], image))
        else:
            concerns.problems.append(
                f"{name(image)}: has no mask of that name in {folders[1].name}. "
                "Add one, or move the image out"
            )
    for key, alike in masks.items():
        own = sorted(claims[key], key=lambda claim: claim[0] or 0)
        channels, items = [claim[0] for claim in own], [claim[1] for claim in own]
        if not own:
            concerns.problems.append(
                f"{name(alike[0])}: has no image of that name in {folders[0].name}. "
                "Add one, or move the mask out"
            )
        elif len(alike) > 1 or channels not in ([None], list(range(len(own)))):
            concerns.problems.append(
                f"{some(map(name, [*items, *alike]))}: do not make one image and one mask. "
                "Keep one of each name, and number any channels from _0000"
            )
        else:
            paths = tuple(item.path for item in items)
            patient, own_side = _patient_and_side(items[0].folders, side)
            files = (MaskFile(alike[0].path),)
            cases.append(Case(name(items[0]), paths, files, patient=patient, side=own_side))
    return cases


def by_class(root: Path, top: Path, side: Side | None, dims: int, concerns: Concerns) -> list[Case]:
    """List the images in `top`, each labelled with the name of its first subfolder."""
    items = find_images(top, dims, concerns)
    masks = named_masks(items, dims)
    leave_out([item for item in items if item in masks], "as they are masks", concerns)
    items = [item for item in items if item not in masks]
    # In `benign/images/` and `malignant/images/`, `images` is no patient.
    filler = {item.folders[1:2] for item in items if item.folders}
    start = 2 if len(filler) == 1 else 1
    cases = []
    for item in items:
        name = item.path.relative_to(root).as_posix()
        if not item.folders:
            concerns.problems.append(f"{name}: is in no class's folder. Move it into one")
            continue
        patient = _patient_and_side(item.folders[start:], side)[0]
        own_side = _patient_and_side(item.folders[1:], side)[1]
        cases.append(Case(name, (item.path,), (), item.folders[0], patient, own_side))
    return cases
