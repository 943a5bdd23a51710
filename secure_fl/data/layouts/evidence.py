"""Whether what a site's data calls its classes really are classes, and not patients or files.

`init` writes class names into a file that every site sees, so it needs a reason to.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from secure_fl.config.text import fold_id
from secure_fl.data.cases import Case, Listing, some
from secure_fl.data.formats.files import stem_of
from secure_fl.data.layouts.patients import FEWEST_PATIENTS
from secure_fl.data.layouts.recognise import CLASS_FOLDERS
from secure_fl.data.layouts.words import (
    IMAGE,
    are_class_names,
    are_ids,
    is_person,
    mentions,
    side_in,
    words,
)
from secure_fl.errors import DataError

_MOST_GRADES = 5


class Question(DataError):
    """`init` cannot tell something from the data. The message names the flag that says it."""

    def __init__(self, message: str, option: str, prompt: str, answers: dict[str, str]) -> None:
        super().__init__(message)
        self.option = option
        self.prompt = prompt
        self.answers = answers
        """What a user may type, and the option's value for each."""


def _by_label(listing: Listing) -> dict[str, list[Case]]:
    groups = defaultdict(list)
    for case in listing.cases:
        if isinstance(case.label, str):
            groups[case.label].append(case)
    return groups


def _are_patients_or_files(listing: Listing) -> bool:
    groups = _by_label(listing)
    if len(groups) < FEWEST_PATIENTS or all(re.fullmatch("[0-9]", name) for name in groups):
        return False
    own = sum(
        fold_id(label) in (fold_id(case.patient or ""), fold_id(stem_of(Path(case.name))))
        for label, cases in groups.items()
        for case in cases
    )
    one_each = all(len({case.patient for case in cases}) == 1 for cases in groups.values())
    named = are_class_names(groups)
    enough = len(groups) > FEWEST_PATIENTS or not listing.listed
    by_ids = listing.identified and one_each and enough and not named
    of_several = listing.identified and not one_each
    numbered = are_ids(groups) and not (of_several or listing.listed)
    return 2 * own > len(listing.cases) or by_ids or numbered


def _folders_are_classes(listing: Listing, elsewhere: Counter[str]) -> bool:
    groups = _by_label(listing)
    names = set(groups)
    roles = [name for name in names if all(map(IMAGE.fullmatch, words(name)))]
    if roles or any(map(side_in, names)):
        return False
    in_several_splits = sum(len({case.side for case in own}) > 1 for own in groups.values())
    of_several_patients = listing.identified and all(
        len({case.patient for case in own}) > 1 for own in groups.values()
    )
    if 2 * in_several_splits > len(names) or of_several_patients or are_class_names(names):
        return True
    if all(name.isdecimal() for name in names):
        grades = sorted(map(int, names)) == list(range(min(len(names), _MOST_GRADES)))
        return grades or (len(names) <= FEWEST_PATIENTS and max(map(len, names)) == 1)
    if any(is_person(name) or re.search("[0-9]{2}", name) for name in names):
        return False
    # Two folders are too few to be a site's patients, and three unless they could be surnames.
    few = len(names) < FEWEST_PATIENTS + (not any(name.istitle() and name[2:] for name in names))
    return few or all(elsewhere[fold_id(name)] > 1 for name in names)


def _column_is_classes(listing: Listing) -> bool:
    groups = _by_label(listing)
    alone = [name for name, cases in groups.items() if len(cases) == 1]
    if are_ids(groups) and not listing.identified:
        return False
    return are_class_names(groups) or len(alone) < 5 or 2 * len(alone) < len(listing.cases)


def require_classes(paths: Sequence[Path], listings: Sequence[Listing], stated: bool) -> None:
    """Raise unless every site's labels are classes. `stated` says that the user gave the task."""
    elsewhere = Counter(fold_id(name) for listing in listings for name in _by_label(listing))
    for path, listing in zip(paths, listings, strict=True):
        by_folder = listing.layout.startswith(CLASS_FOLDERS)
        names = _by_label(listing)
        what = f"{path}: its {len(names)} {'folders' if by_folder else 'labels'} ({some(names, 3)})"
        remedy = (
            "No masks were found in them. List the files in a manifest, or give patterns: --image "
            "and --label, or for classes one such as --image '{patient}/{class}/*'"
            if by_folder
            else "Name the manifest's column of classes or masks with --label"
        )
        if _are_patients_or_files(listing):
            raise DataError(
                f"{what} look like patients or files, whose names must not enter a study that "
                f"other sites see. {remedy}"
            )
        sure = (
            _folders_are_classes(listing, elsewhere) if by_folder else _column_is_classes(listing)
        )
        if not (stated or sure):
            raise Question(
                f"{what} could be classes or patients. If they are classes, whose names every "
                f"site may see, give --task classification. {remedy}",
                "task",
                f"{what}: are these classes, whose names every site may see? [y]es / [n]o",
                {"y": "classification", "yes": "classification"},
            )


def require_patient_column(path: Path, listing: Listing) -> None:
    if listing.possible_ids and not listing.identified:
        columns = " or ".join(map(repr, listing.possible_ids))
        raise Question(
            f"{path}: has no column `patient`, but {columns} may hold patient ids. Give "
            f"--patient {listing.possible_ids[0]!r} if so, or --patient none",
            "patient",
            f"{path}: which column holds the patient ids? {columns}, or 'none'",
            {name.casefold(): name for name in (*listing.possible_ids, "none")},
        )


def require_sites(paths: Sequence[Path], listings: Sequence[Listing]) -> None:
    """Refuse a patient's folder that is given as a site, whose name would enter the study."""
    numbered = re.compile(r"(?i)[0-9]{3}|^(patient|subject|sub|case|pat|p)[-_ ]?[0-9]")
    for path, listing in zip(paths, listings, strict=True):
        alone = len({case.patient or case.name for case in listing.cases}) == 1
        like_an_id = numbered.search(path.name) or is_person(path.name)
        flat = not any(case.patient for case in listing.cases)
        is_group = mentions(path.name, re.compile("site|cent(er|re)|hospital|client|clinic"))
        among_ids = flat and listing.inferred and are_ids([each.name for each in paths])
        if path.is_dir() and like_an_id and not is_group and (alone or among_ids):
            raise DataError(
                f"{path}: looks like one patient's folder, and a site takes its folder's name. "
                "Name the folder that holds all of a site's patients"
            )
