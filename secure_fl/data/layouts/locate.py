"""Finding the files that a table or a datalist names."""

import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from secure_fl.config.text import fold
from secure_fl.data.cases import MAX_CASES, Concerns, some
from secure_fl.data.formats.files import is_hidden, stem_of, suffix_of
from secure_fl.data.formats.scan import Unusable
from secure_fl.data.layouts.words import MASK, mentions

_TRIED = 50
_FOLDER_OF_TABLES = re.compile(
    r"meta(data)?|labels?|annotations?|csvs?|jsons?|tables?|splits?|\w*lists?"
)

Parts = tuple[str, ...]
Finder = Callable[[str], Path]


def _parts(cell: str) -> Parts:
    return tuple(fold(part) for part in re.split(r"[/\\]", cell) if part not in ("", "."))


def _sample(cells: Sequence[str]) -> list[str]:
    filled = [cell for cell in cells if cell]
    return filled[:: len(filled) // _TRIED + 1]


class Paths:
    """Finds files as Windows and macOS would, whatever the slashes and the letter case."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._folders: dict[Path, dict[str, list[str]]] = {}
        self._endings: dict[Parts, list[Path]] | None = None

    def find(self, cell: str, base: Path | None = None) -> Path:
        path = base or self.root
        if sys.getfilesystemencoding() == "ascii":  # As in a container without a locale.
            cell = os.fsdecode(cell.encode())
        if os.path.lexists(path / cell):
            return path / cell
        for part in Path(cell.replace("\\", "/")).parts:
            alike = [] if os.path.lexists(path / part) else self._entries(path).get(fold(part), [])
            path /= alike[0] if len(alike) == 1 else part
        return path

    def _entries(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._folders:
            entries = self._folders[folder] = {}
            for name in next(os.walk(folder), ("", [], []))[1:]:
                for entry in name:
                    entries.setdefault(fold(entry), []).append(entry)
        return self._folders[folder]

    def name(self, path: Path) -> str:
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    def exists(self, cell: str) -> bool:
        return os.path.lexists(self.find(cell))

    def _holds(self, base: Path, cells: Sequence[str]) -> bool:
        return any(os.path.lexists(self.find(cell, base)) for cell in cells)

    def finder(self, cells: Sequence[str], masks: bool, concerns: Concerns) -> Finder:
        """Decide once for a whole column where its files are.

        They are sought elsewhere only if none is where the column says, so that a missing file is
        never replaced by a namesake.
        """
        sample = _sample(cells)
        if not sample or self._holds(self.root, sample):
            return self.find
        finder = self._from_another_base(sample) or self._by_ending(sample, masks)
        if finder is None:
            return self.find
        for cell in sample:
            try:
                found = os.path.relpath(finder(cell), self.root)
            except Unusable:
                continue
            concerns.warn(f"paths such as {cell!r} are taken to mean {found}", None)
            break
        return finder

    def _from_another_base(self, sample: Sequence[str]) -> Finder | None:
        """Try the folder above the table, and those beside the table's own."""
        if not all(len(_parts(cell)) > 1 for cell in sample):
            return None
        above = self.root.absolute().parent
        bases = [above]
        if _FOLDER_OF_TABLES.fullmatch(fold(self.root.absolute().name)):
            bases += [above / name for name in sorted(next(os.walk(above), ("", [], []))[1])]
        elif not all(_parts(cell)[0] == fold(self.root.absolute().name) for cell in sample):
            return None
        found = [base for base in bases if self._holds(base, sample[:5])]
        return (lambda cell: self.find(cell, found[0])) if len(found) == 1 else None

    def _walk(self, top: Path) -> Iterator[Path]:
        for folder, folders, files in os.walk(top):
            folders[:] = [name for name in folders if not is_hidden(Path(name))]
            yield from (Path(folder, n) for n in (*folders, *files) if not is_hidden(Path(n)))

    def _index(self) -> dict[Parts, list[Path]]:
        """Key each file by every ending of its path, with and without its extension."""
        if self._endings is None:
            self._endings, top = defaultdict(list), self.root.absolute()
            if _FOLDER_OF_TABLES.fullmatch(fold(top.name)):
                top = top.parent
            for _, path in zip(range(2 * MAX_CASES), self._walk(top), strict=False):
                *folders, name = _parts(str(path.relative_to(top)))
                for last in {name, stem_of(Path(name))}:
                    for start in range(len(folders) + 1):
                        self._endings[*folders[start:], last].append(path)
        return self._endings

    def _candidates(self, cell: str) -> tuple[int, list[Path]]:
        """Return the files that share the longest ending with a cell, and its length."""
        parts = _parts(cell)
        for start in range(len(parts)):
            if found := self._index().get(parts[start:]):
                return len(parts) - start, [path for path in found if path.is_file()] or found
        return 0, []

    def _by_ending(self, sample: Sequence[str], masks: bool) -> Finder | None:
        """Find bare names, names without an extension, and paths from another machine."""
        tried = [each for each in map(self._candidates, sample) if each[1]]
        if 2 * len(tried) < len(sample):
            return None
        usual = Counter(length for length, _ in tried).most_common(1)[0][0]

        def suits(path: Path) -> bool:
            return mentions(os.path.relpath(path, self.root), MASK) == masks

        choosy = any(suits(path) for _, found in tried for path in found)
        # Classes such as `1` or `benign` may be the names of some files and folders too.
        like_classes = 2 * len(set(sample)) <= len(sample) or not choosy
        if masks and like_classes and not any(suffix_of(Path(cell)) for cell in sample):
            return None

        def finder(cell: str) -> Path:
            length, found = self._candidates(cell)
            found = [path for path in found if length >= usual and (suits(path) or not choosy)]
            if len(found) > 1:
                raise Unusable(
                    f"names {cell!r}, which could be {some(map(self.name, found), 3)}. Write its "
                    'folder, or give this site a `layout` such as `{image: "images/{image}"}`'
                )
            return found[0] if found else self.find(cell)

        return finder

    def names_files(self, cells: Sequence[str]) -> bool:
        """Whether most of a column's cells are the names of files under the table's folder."""
        sample = _sample(cells)
        found = [cell for cell in sample if self._candidates(cell)[1]]
        return bool(sample) and 2 * len(set(found)) > len(sample)
