"""Recognising how a site has laid out its data."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from secure_fl.config.layout import LayoutConfig
from secure_fl.config.outputs import TaskName
from secure_fl.config.text import fold
from secure_fl.data.cases import SIDE_NAMES, Case, Concerns, Listing, NoLabels, Side, some
from secure_fl.data.formats.files import is_dicom, is_image, suffix_of
from secure_fl.data.formats.scan import Unusable
from secure_fl.data.labels.classes import Labels
from secure_fl.data.layouts import descriptions
from secure_fl.data.layouts.folders import by_class, pair
from secure_fl.data.layouts.infer import infer_layout
from secure_fl.data.layouts.manifest import read_manifest
from secure_fl.data.layouts.patients import identify
from secure_fl.data.layouts.patterns import read_patterns
from secure_fl.data.layouts.side_tables import ids_from_tables, tables_in
from secure_fl.data.layouts.walk import visible
from secure_fl.data.layouts.words import (
    IMAGE,
    MASK,
    are_class_names,
    is_class_name,
    mentions,
    side_in,
)

CLASS_FOLDERS = "a folder for each class"
_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "imagestr")
_MASK_FOLDERS = ("labels", "label", "masks", "mask", "segmentations", "labelstr")
_DESCRIPTION = "dataset.json"
_UNSTATED = LayoutConfig()


@dataclass(frozen=True)
class Wanted:
    """What a study looks for in a site's data."""

    task: TaskName
    dims: int
    layout: LayoutConfig = _UNSTATED
    labels: Labels | None = None
    """None before there is a study, when `init` looks."""
    subgroups: tuple[str, ...] = ()
    """Further columns of a manifest, for the study's results."""

    @property
    def masks(self) -> bool:
        return self.task == "segmentation"

    def is_class(self, name: str) -> bool:
        return self.labels is not None and self.labels.named(name) is not None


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


def _nnunet(root: Path, dims: int, concerns: Concerns) -> list[Case]:
    if (training := _pair_in(root)) is None:
        return []
    cases = []
    images, masks = _named(root, ("imagests",)), _named(root, ("labelsts",))
    if images and masks:
        cases = pair(root, (images, masks), "test", dims, concerns)
    return cases + pair(root, training, "train" if cases else None, dims, concerns)


def _described(path: Path, wanted: Wanted, concerns: Concerns) -> Listing:
    description, of_list = descriptions.read_dataset_json(path), Concerns()
    classes = wanted.labels.classes if wanted.labels else ()
    listing = descriptions.listed_cases(path, description, wanted.task, classes, of_list)
    # Older nnU-Net descriptions list names without the channel suffix that their files have.
    found = any(case.images[0].exists() for case in listing.cases)
    if found or (listing.cases and not (wanted.masks and _pair_in(path.parent))):
        concerns.add(of_list)
    elif wanted.masks and _pair_in(path.parent):
        listing = Listing("nnU-Net folder", tuple(_nnunet(path.parent, wanted.dims, concerns)))
    else:
        raise Unusable(
            f"has a {path.name} that lists no `image` and `label` under `training`, and no folders "
            "imagesTr and labelsTr beside it. Add one or the other"
        )
    channels = descriptions.channels_of(description)
    cases = tuple(replace(case, channels=channels) for case in listing.cases)
    return replace(listing, cases=cases, legend=descriptions.legend_of(description))


def _warn_of_other_masks(used: Path, concerns: Concerns) -> None:
    beside = (path for path in visible(used.parent) if path.is_dir() and path != used)
    if others := [path.name for path in beside if mentions(path.name, MASK)]:
        concerns.warn(
            f"the masks are those in {used.name}, and not those in {some(others)}. To choose, give "
            "this site a `layout` (for `init`, --image and --label)",
            None,
        )


def _images_and_labels(root: Path, dims: int, concerns: Concerns) -> Listing | None:
    try:
        pairs = {_pair_in(folder): side for folder, side in _side_folders(root).items()}
    except Unusable:
        return None
    if None in pairs:
        return None
    cases = []
    for own, side in pairs.items():
        if own:
            cases += pair(root, own, side, dims, concerns)
            _warn_of_other_masks(own[1], concerns)
    return Listing("images and labels", tuple(cases))


def _with_masks(root: Path, wanted: Wanted, concerns: Concerns) -> Listing:
    of_fixed = Concerns()
    fixed = _images_and_labels(root, wanted.dims, of_fixed)
    if fixed and len(fixed.cases) > len(of_fixed.problems):
        concerns.add(of_fixed)
        return ids_from_tables(root, fixed, concerns)
    if listing := _from_tables(root, wanted, concerns):
        return listing
    of_inferred = Concerns()
    try:
        listing = infer_layout(root, wanted.dims, of_inferred)
    except Unusable:
        if fixed is None:
            raise
        listing = fixed
    if fixed and len(listing.cases) <= len(fixed.cases):
        listing, of_inferred = fixed, of_fixed
    concerns.add(of_inferred)
    return ids_from_tables(
        root, replace(listing, legend=descriptions.colour_legend(root)), concerns
    )


def _from_tables(root: Path, wanted: Wanted, concerns: Concerns) -> Listing | None:
    """Use a folder's one table or datalist of labelled images, or those for train, val and test."""
    usable: dict[Path, tuple[Listing, Concerns]] = {}
    for path in (*tables_in(root), *(p for p in visible(root) if p.suffix.lower() == ".json")):
        with suppress(Unusable):
            listing = _file(path, wanted, own := Concerns())
            first = listing.cases[:20]
            files = ([*c.images[:1], *(m.path for m in c.masks[:1])] for c in first)
            if "submission" not in fold(path.name) and any(all(map(Path.exists, f)) for f in files):
                usable[path] = listing, own
    sides = [side_in(path.stem) for path in usable]
    if len(usable) > 1 and (None in sides or len(set(sides)) < len(sides)):
        raise Unusable(f"holds the tables {some(p.name for p in usable)}. Name one in its place")
    cases: list[Case] = []
    for (listing, own), side in zip(usable.values(), sides, strict=True):
        concerns.add(own)
        cases += [replace(c, side=c.side or side) if sides[1:] else c for c in listing.cases]
    if not usable:
        return None
    listings = [listing for listing, _ in usable.values()]
    return replace(
        listings[0],
        layout=listings[0].layout.replace("manifest", f"manifest {some(p.name for p in usable)}"),
        cases=tuple(cases),
        identified=all(listing.identified for listing in listings),
    )


def _inside_wrappers(root: Path, wanted: Wanted) -> Path:
    """Go down through folders that hold just one folder, as unpacked archives do."""
    for _ in range(4):
        inside = [path for path in visible(root) if path.is_dir() or is_image(path)]
        if len(inside) != 1 or not inside[0].is_dir() or side_in(name := inside[0].name):
            break
        below = [path.name for path in visible(inside[0]) if path.is_dir()]
        holds_classes = any(map(side_in, below)) or _are_classes(below, wanted)
        is_class = wanted.is_class(name) or name.isdecimal()
        if is_class or not below or (is_class_name(name) and not holds_classes):
            break
        root = inside[0]
    return root


def _are_classes(names: Sequence[str], wanted: Wanted) -> bool:
    if wanted.labels is None:
        return are_class_names(set(names))
    return any(wanted.labels.index_of(name) is not None for name in set(names))


def _with_classes(root: Path, wanted: Wanted, concerns: Concerns) -> Listing:
    of_folders, cases, failure = Concerns(), [], None
    try:
        for folder, side in _side_folders(_inside_wrappers(root, wanted)).items():
            cases += by_class(root, folder, side, wanted.dims, of_folders)
    except Unusable as error:
        cases, failure = [], error
    by_folder = _are_classes([str(case.label) for case in cases], wanted)
    if not by_folder and (listing := _from_tables(root, wanted, of_table := Concerns())):
        names = {str(case.label) for case in cases}
        storage = len(names) < 2 or any(mentions(n, IMAGE) or side_in(n) for n in names)
        if storage or wanted.labels or len(listing.cases) >= len(cases):
            concerns.add(of_table)
            return listing
    if failure:
        raise failure
    if of_folders.problems and not cases:
        raise NoLabels(
            "holds images, but no labels were found for them. Put each class in a folder of its "
            "own, put the masks in `labels` beside `images`, or list the files in a manifest"
        )
    concerns.add(of_folders)
    return ids_from_tables(root, Listing(CLASS_FOLDERS, tuple(cases)), concerns)


def _folder(root: Path, wanted: Wanted, concerns: Concerns) -> Listing:
    if manifest := _named(root, ("manifest.csv", "manifest.tsv")):
        return _file(manifest, wanted, concerns)
    if any("{" in text or "*" in text for text in wanted.layout.images):
        return read_patterns(root, wanted.layout, wanted.masks, wanted.dims, concerns)
    if wanted.layout != _UNSTATED:
        if listing := _from_tables(root, wanted, concerns):
            return listing
        raise Unusable(
            "has no table with the columns that the layout names. Name the table in its place, or "
            "write patterns for both `image` and `label`, such as `{patient}/ct.nii.gz`"
        )
    if not wanted.masks:
        return _with_classes(root, wanted, concerns)
    if description := _named(root, (_DESCRIPTION,)):
        return _described(description, wanted, concerns)
    return _with_masks(root, wanted, concerns)


def _file(path: Path, wanted: Wanted, concerns: Concerns) -> Listing:
    if not path.is_file():
        raise Unusable(
            "does not exist. Correct the path; in a study it starts at the study's folder"
        )
    if suffix_of(path):
        raise Unusable("is one image. Name a folder or a manifest")
    if path.suffix.lower() != ".json":
        return read_manifest(
            path, wanted.task, wanted.layout, wanted.is_class, concerns, wanted.subgroups
        )
    if wanted.layout != _UNSTATED:
        raise Unusable("lists its own files, so a layout has no use. Remove the layout")
    return _described(path, wanted, concerns)


def _attempt(root: Path, wanted: Wanted) -> tuple[Listing | Unusable, Concerns]:
    concerns = Concerns()
    try:
        return _folder(root, wanted, concerns), concerns
    except Unusable as error:
        return error, concerns


def _slices_or_volumes(root: Path, wanted: Wanted, concerns: Concerns) -> Listing:
    """In a 2D study, a mask may belong to one DICOM file, or to a series that is then sliced."""
    found, own = _attempt(root, wanted)
    cases = found.cases if isinstance(found, Listing) else ()
    one_each = all(len(case.images) == 1 for case in cases) and "left_out" not in own.caveats
    if not cases or (not one_each and is_dicom(cases[0].images[0])):
        volumes, of_volumes = _attempt(root, replace(wanted, dims=3))
        series = (
            [c for c in volumes.cases if c.images[0].is_dir()]
            if isinstance(volumes, Listing)
            else []
        )
        if series and len(series) >= len(cases):
            found, own = volumes, of_volumes
    concerns.add(own)
    if isinstance(found, Unusable):
        raise found
    return found


def find_cases(path: Path, wanted: Wanted, concerns: Concerns) -> Listing:
    """List the cases in a manifest or folder. Raises `Unusable` if none can be listed."""
    of_folder = _slices_or_volumes if wanted.masks and wanted.dims == 2 else _folder
    try:
        listing = (of_folder if path.is_dir() else _file)(path, wanted, concerns)
        if not listing.cases and not concerns.problems:
            raise Unusable("holds no images. Add some, or correct the path")
        return identify(listing, concerns)
    except OSError as error:
        place = f"{error.filename}: " if error.filename not in (None, str(path)) else ""
        raise Unusable(f"{place}{error.strerror}. Correct the path or its permissions") from None


def list_cases(path: Path, wanted: Wanted, concerns: Concerns) -> Listing:
    """List the cases in a manifest or folder, and add what is wrong to `concerns`."""
    try:
        return find_cases(path, wanted, concerns)
    except Unusable as error:
        concerns.problems.append(f"{path}: {error}")
        return Listing("unknown layout", ())
