"""Patient ids from a table that lies beside a folder's images, without being its manifest."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from secure_fl.config.text import fold
from secure_fl.data.cases import Concerns, Listing, some
from secure_fl.data.formats.files import stem_of
from secure_fl.data.formats.scan import Unusable
from secure_fl.data.layouts.columns import find_id_column
from secure_fl.data.layouts.manifest import patient_in
from secure_fl.data.layouts.patients import count_ids, with_ids
from secure_fl.data.layouts.table import SUFFIXES, read_table
from secure_fl.data.layouts.walk import visible


def tables_in(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.suffix.lower() in SUFFIXES and path.is_file()]


def _stem(name: str) -> str:
    return fold(stem_of(Path(PureWindowsPath(name).name)))


def _joined(path: Path, listing: Listing, concerns: Concerns) -> Listing | None:
    """Return the listing with a table's ids, if it names each image and joins some of them."""
    table = read_table(path, lambda _: False, of_table := Concerns())
    columns = {heading: table.column(index) for index, heading in enumerate(table.headings)}
    if (ids := find_id_column(columns)) is None:
        return None
    stems = [_stem(case.name) for case in listing.cases]
    for cells in columns.values():
        patients = defaultdict(set)
        for cell, patient in zip(cells, columns[ids.heading], strict=True):
            patients[_stem(cell)].add(patient)
        if all(len(patients[stem]) == 1 for stem in stems):
            found = [patient_in(*patients[stem]) for stem in stems]
            if count_ids(found) < len(found):
                concerns.add(of_table)
                source = f"the column {ids.heading!r} of {path.name}"
                return replace(
                    with_ids(listing, found),
                    layout=f"{listing.layout}, with the patients in {source}",
                    identified=ids.of_patients,
                    inferred_ids=source,
                )
    return None


def ids_from_tables(root: Path, listing: Listing, concerns: Concerns) -> Listing:
    """Add the ids that one of a folder's tables gives, and warn of the tables that are not read."""
    unread = []
    for path in tables_in(root):
        joined = None
        if listing.cases and not any(case.patient for case in listing.cases):
            with suppress(Unusable):
                joined = _joined(path, listing, concerns)
        listing = joined or listing
        unread += [] if joined else [path.name]
    if unread:
        concerns.warn(f"{some(unread)} is not read. If it is a manifest, name it in `data`", None)
    return listing
