"""Finding the image files and DICOM series under a folder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from secure_fl.data.cases import MAX_CASES, Concerns, some
from secure_fl.data.formats.files import is_dicom, is_hidden, is_image, is_sidecar, stem_of
from secure_fl.data.formats.scan import Unusable
from secure_fl.liveness import note_progress

_DEEPEST = 16


@dataclass(frozen=True)
class Item:
    """An image file, or a folder that holds a DICOM series."""

    path: Path
    folders: tuple[str, ...]
    """The names of the subfolders that lead to it."""
    in_series: bool = False
    """It lies inside the folder of a DICOM series, without being one of the slices."""

    @property
    def stem(self) -> str:
        return stem_of(self.path)

    @property
    def name(self) -> str:
        return "/".join((*self.folders, self.path.name))


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_hidden(path))


def is_outline(path: Path) -> bool:
    """Whether a file is a DICOM segmentation or structure set."""
    if not (path.is_file() and is_dicom(path)):
        return False
    from secure_fl.data.formats import dicom

    return bool(dicom.is_outline(path))


def _slices(folder: Path, dims: int, outlines: bool) -> set[Path]:
    """Return the files of the one volume that a folder holds as DICOM slices, if it does."""
    files = [path for path in visible(folder) if is_image(path)] if dims == 3 else []
    slices = [path for path in files if is_dicom(path) and not (outlines and is_outline(path))]
    if not slices or (len(slices) == 1 and len(files) > 1):
        return set()
    from secure_fl.data.formats.dicom import has_many_frames

    return set() if all(map(has_many_frames, slices)) else set(slices)


def is_series(folder: Path, dims: int) -> bool:
    """Whether a folder holds the DICOM slices of one volume, which a 3D study reads as one."""
    return bool(_slices(folder, dims, outlines=False))


@dataclass
class _Walk:
    dims: int
    outlines: bool
    skipped: list[Path]

    def items(self, folder: Path, folders: tuple[str, ...], slices: set[Path]) -> Iterator[Item]:
        if len(folders) > _DEEPEST:
            raise Unusable(
                f"has folders more than {_DEEPEST} deep. Is a link pointing at its parent?"
            )
        for path in visible(folder):
            note_progress()
            if path.is_dir():
                own = _slices(path, self.dims, self.outlines)
                if own:
                    yield Item(path, folders, bool(slices))
                for item in self.items(path, (*folders, path.name), own):
                    yield Item(item.path, item.folders, item.in_series or bool(slices))
            elif path in slices:
                continue
            elif is_image(path) or not path.exists():
                yield Item(path, folders, bool(slices))
            elif not slices and not is_sidecar(path):
                self.skipped.append(path)


def find_items(folder: Path, dims: int, concerns: Concerns, outlines: bool = False) -> list[Item]:
    """List all under a folder. With `outlines`, a SEG or RTSTRUCT among slices is an item too."""
    walk, items = _Walk(dims, outlines, []), []
    for item in walk.items(folder, (), set()):
        items.append(item)
        if len(items) > MAX_CASES:
            raise Unusable(f"is past the limit of {MAX_CASES:,} images. List some in a manifest")
    if names := [path.name for path in walk.skipped]:
        concerns.warn(f"{folder.name}: not read, as no known image format: {some(names)}", None)
    return items


def leave_out(items: Sequence[Item], reason: str, concerns: Concerns) -> None:
    if items:
        names = some((item.name for item in items), 3)
        concerns.warn(f"{len(items)} file(s) are left out, {reason}: {names}", "left_out")


def find_images(folder: Path, dims: int, concerns: Concerns) -> list[Item]:
    """List the images under a folder, without whatever has strayed in among a series' slices."""
    items = find_items(folder, dims, concerns)
    leave_out([item for item in items if item.in_series], "as they lie among slices", concerns)
    return [item for item in items if not item.in_series]
