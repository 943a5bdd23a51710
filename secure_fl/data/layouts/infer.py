"""Working out a segmentation layout that is none of the fixed ones."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from secure_fl.data.cases import (
    Case,
    Concerns,
    Listing,
    MaskFile,
    NoLabels,
    Side,
    UnclearMasks,
    some,
)
from secure_fl.data.layouts.pairing import UNNAMED_CHANNEL, Pair, pair_by_reference, pair_by_words
from secure_fl.data.layouts.patients import FEWEST_PATIENTS
from secure_fl.data.layouts.spot_masks import find_masks
from secure_fl.data.layouts.walk import Item, find_items, is_outline, leave_out
from secure_fl.data.layouts.words import (
    DERIVED,
    GROUP,
    INSTANCES,
    RATER,
    are_class_names,
    are_ids,
    mentions,
    side_in,
)

STATE_IT = (
    "List the files in a manifest, or give patterns such as `{patient}/ct.nii.gz` for the `image` "
    "and the `label`: in this site's `layout`, or to `init` as --image and --label"
)


def _without(items: list[Item], kind: re.Pattern[str], why: str, concerns: Concerns) -> list[Item]:
    found = {item for item in items if mentions(item.name, kind)}
    if len(found) == len(items):
        return items
    leave_out([item for item in items if item in found], why, concerns)
    return [item for item in items if item not in found]


def _complete(pairs: Sequence[Pair], concerns: Concerns) -> list[Pair]:
    """Keep the cases that have the usual channels, and report the others."""
    kinds = [tuple(name for name, _ in p.images) if p.images[1:] else () for p in pairs]
    usual, count = Counter(kinds).most_common(1)[0]
    if 2 * count <= len(pairs) or (usual and count < 2):
        odd = next(pair for pair in pairs if pair.images[1:])
        raise UnclearMasks(
            f"has masks, but it is unclear which of {some(item.name for _, item in odd.images)} "
            f"they belong to. {STATE_IT}"
        )
    complete = []
    for pair, kind in zip(pairs, kinds, strict=True):
        if kind == usual:
            complete.append(pair)
        elif usual and set(usual) < set(kind):
            complete.append(Pair([each for each in pair.images if each[0] in usual], pair.masks))
            extra = [item for name, item in pair.images if name not in usual]
            leave_out(extra, "as other cases have no such channel", concerns)
        else:
            concerns.problems.append(
                f"{some(item.name for _, item in pair.images)}: the other cases have "
                f"{f'the channels {some(usual)}' if usual else 'one image'} for each mask. "
                "Make this one the same, or move it out"
            )
    return complete


def _mask_files(pairs: Sequence[Pair]) -> list[tuple[MaskFile, ...]]:
    """Decide whether the masks' names are those of structures."""
    counts = Counter(name for pair in pairs for name in {name for name, _ in pair.masks})
    recurring = {name for name, count in counts.items() if count > 1 and re.search("[a-z]", name)}
    several = [pair for pair in pairs if pair.masks[1:]]
    one_file = not several and (len(recurring) < 2 or "" in counts)
    if one_file or not recurring:
        return [
            tuple(MaskFile(i.path, n if n in recurring else None, True) for n, i in pair.masks)
            for pair in pairs
        ]
    if "" in counts or any(mentions(name, RATER) for name in counts):
        names = some(item.name for _, item in (several or pairs)[0].masks)
        raise UnclearMasks(f"has masks of several kinds ({names}). Choose among them. {STATE_IT}")
    return [tuple(MaskFile(item.path, name) for name, item in pair.masks) for pair in pairs]


def _patients(images: Sequence[Item]) -> list[str | None]:
    """Take the outermost level of folders that are not splits, centres or classes."""
    levels = [[name for name in item.folders if not side_in(name)] for item in images]
    for depth in range(max(map(len, levels))):
        found = [own[depth] if depth < len(own) else None for own in levels]
        names = {name for name in found if name}
        if len(names) < FEWEST_PATIENTS or (are_class_names(names) and not are_ids(names)):
            continue
        if not all(mentions(name, GROUP) for name in names) or are_ids(names):
            return found
    return [None] * len(images)


def _sides(images: Sequence[Item]) -> list[Side | None]:
    sides = [next(filter(None, map(side_in, item.folders)), None) for item in images]
    is_split = all(sides) and "train" in sides and len(set(sides)) > 1
    return sides if is_split else [None] * len(sides)


def _pairs(images: list[Item], masks: list[Item]) -> list[Pair]:
    pairs = pair_by_reference(images, [item for item in masks if is_outline(item.path)])
    taken = {item for pair in pairs for _, item in (*pair.images, *pair.masks)}
    images, masks = ([item for item in each if item not in taken] for each in (images, masks))
    return pairs + (pair_by_words(images, masks) if images and masks else [])


def _describe(cases: Sequence[Case]) -> str:
    parts = ["masks paired with images by name"]
    if channels := cases[0].channels:
        parts.append(f"the channels {some(channels, 8)}")
    if any(file.structure and not file.tentative for file in cases[0].masks):
        parts.append("a file for each structure")
    if any(case.patient for case in cases):
        parts.append("a folder for each patient")
    return "; ".join(parts)


def infer_layout(root: Path, dims: int, concerns: Concerns) -> Listing:
    """Find the masks under a folder, and the images that they belong to."""
    items = find_items(root, dims, concerns, outlines=True)
    items = _without(items, DERIVED, "as previews", concerns)
    found, named = find_masks(items, dims) if items else (set(), False)
    masks = [item for item in items if item in found]
    masks = _without(masks, INSTANCES, "as masks of single objects", concerns)
    images = [item for item in items if item not in found]
    leave_out([i for i in images if i.in_series], "as they lie among slices", concerns)
    images = [item for item in images if not item.in_series]
    pairs = _pairs(images, masks)
    paired = {item for pair in pairs for _, item in (*pair.images, *pair.masks)}
    if not pairs or 2 * len(paired.intersection(masks)) < len(masks):
        if not named:
            raise NoLabels(
                "has no manifest.csv, no dataset.json, no pair of folders named images and labels, "
                f"and no other masks that could be found. {STATE_IT}"
            )
        alone = some((item.name for item in masks if item not in paired), 2)
        raise UnclearMasks(f"has masks ({alone}) whose names match no image. {STATE_IT}")
    leave_out([item for item in images if item not in paired], "as they have no mask", concerns)
    leave_out([item for item in masks if item not in paired], "as masks of no image", concerns)
    cases = _cases(_complete(pairs, concerns), concerns)
    by_folder = "the folders" if any(case.patient for case in cases) else ""
    return Listing(_describe(cases), tuple(cases), inferred=True, inferred_ids=by_folder)


def _cases(pairs: Sequence[Pair], concerns: Concerns) -> list[Case]:
    firsts = [pair.images[0][1] for pair in pairs]
    cases = []
    for pair, first, masks, patient, side in zip(
        pairs, firsts, _mask_files(pairs), _patients(firsts), _sides(firsts), strict=True
    ):
        names = tuple(name for name, _ in pair.images)
        are_names = all(re.search("[a-z]", n) and UNNAMED_CHANNEL not in n for n in names)
        channels = names if names[1:] and are_names else ()
        images = tuple(item.path for _, item in pair.images)
        cases.append(Case(first.name, images, masks, "", patient, side, channels))
    return cases
