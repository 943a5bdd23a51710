"""Which images belong to one patient, and whether that can be trusted."""

import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from secure_fl.config.dp import DpConfig
from secure_fl.config.text import fold, fold_id
from secure_fl.data.cases import Case, Concerns, Listing, some
from secure_fl.data.formats.files import is_read_as_dicom

FEWEST_PATIENTS = 3
"""With fewer distinct values, a would-be id is a placeholder such as `ANON`, or no id at all."""
_IN_NAMES = (
    re.compile(r"(?<![a-z])((?:patient|participant|subject|subj|sub|pat)[-_ ]?[0-9]+)"),
    re.compile(r"([^/]*[0-9][^/]*?)[-_ ](?:slice|frame)[-_ ]?[0-9]+[^/]*$"),
)


def as_key(text: str) -> str:
    """Return a patient's id, or an image's name, as the split spells it."""
    # A file's name need not be valid text.
    return fold_id(text).encode(errors="backslashreplace").decode()


def key_of(case: Case) -> str:
    """Return the id under which the split knows a case's patient."""
    return as_key(case.patient or case.name)


def count_ids(ids: Iterable[str | None]) -> int:
    return len({fold_id(each) for each in ids if each})


def with_ids(listing: Listing, ids: Iterable[str | None]) -> Listing:
    cases = (replace(c, patient=i or c.patient) for c, i in zip(listing.cases, ids, strict=True))
    return replace(listing, cases=tuple(cases))


def _dicom_ids(cases: Sequence[Case]) -> list[str | None]:
    paths = [case.images[0] for case in cases]
    dicom = list(map(is_read_as_dicom, paths))
    if not any(dicom):
        return [None] * len(paths)
    from secure_fl.data.formats.dicom import patient_id

    with warnings.catch_warnings(action="ignore"):
        return [patient_id(path) if own else None for path, own in zip(paths, dicom, strict=True)]


def _ids_in_names(listing: Listing) -> Listing:
    """Group images whose paths hold `patient12` or end in `_slice7`, if that joins any."""
    for pattern in _IN_NAMES:
        matches = [pattern.search(fold(case.name)) for case in listing.cases]
        ids = [match[1] if match else None for match in matches]
        if all(ids) and FEWEST_PATIENTS <= count_ids(ids) < len(ids):
            return replace(with_ids(listing, ids), inferred_ids="the file names")
    return listing


def identify(listing: Listing, concerns: Concerns) -> Listing:
    """Add the ids that DICOM headers or file names hold, where the layout states none."""
    stated = [case.patient for case in listing.cases]
    ids = _dicom_ids(listing.cases)
    if not any(ids):
        return listing if any(stated) else _ids_in_names(listing)
    if listing.inferred_ids and count_ids(ids) < FEWEST_PATIENTS:
        return listing
    coarser = listing.inferred_ids and all(ids) and count_ids(ids) <= count_ids(stated)
    if listing.identified and not coarser:
        _compare_with_dicom(stated, ids, concerns)
        return listing
    return replace(with_ids(listing, ids), identified=all(ids), inferred_ids="")


def _compare_with_dicom(
    stated: Sequence[str | None], ids: Sequence[str | None], concerns: Concerns
) -> None:
    spread = defaultdict(set)
    for patient, own in zip(stated, ids, strict=True):
        if patient and own:
            spread[fold_id(own)].add(fold_id(patient))
    split = [" and ".join(sorted(each)[:2]) for each in spread.values() if len(each) > 1]
    if split and len(spread) >= FEWEST_PATIENTS:
        concerns.warn(
            f"the patients {some(split, 3)} share a DICOM PatientID. If they are one person, give "
            "them one id",
            "doubtful_patient_ids",
        )


def settle(listing: Listing, kept_images: Collection[str], concerns: Concerns) -> Listing:
    """Give up inferred ids that would undo a split which the data or an earlier run has fixed.

    `kept_images` are the keys of the kept split, among which are the names of images that an
    earlier run took for patients.
    """
    if not listing.inferred_ids:
        return listing
    sides = {(key_of(case), case.side) for case in listing.cases}
    crosses = len(sides) > len({key for key, _ in sides}) and not listing.identified
    by_image = any(c.patient and as_key(c.name) in kept_images for c in listing.cases)
    if not (crosses or by_image):
        return listing
    concerns.warn(
        f"the patients in {listing.inferred_ids} are not used, as "
        + ("the data's own split" if crosses else "the split kept from an earlier run")
        + " goes by image",
        "no_patient_ids",
    )
    cases = tuple(replace(case, patient=None) for case in listing.cases)
    return replace(listing, cases=cases, identified=False, inferred_ids="")


def _outlines(patient: str) -> set[str]:
    """Return what is left of an id without its accents, its punctuation, or all but ASCII."""
    bare = unicodedata.normalize("NFKD", patient).encode("ascii", "ignore").decode()
    gapped = re.sub(r"[^\0-\x7f]+", "?", unicodedata.normalize("NFC", patient))
    joined = re.sub(r"(?<![0-9])[\W_]+|[\W_]+(?![0-9])", "", bare)
    return {fold(text) for text in (gapped, joined) if len(re.findall(r"\w", text)) > 1}


def _judge_spellings(cases: Sequence[Case], concerns: Concerns) -> None:
    spellings = {fold_id(case.patient): case.patient for case in cases if case.patient}
    groups: dict[str, list[str]] = defaultdict(list)
    for patient in spellings.values():
        for outline in _outlines(patient):
            groups[outline].append(patient)
    alike = dict.fromkeys(tuple(group) for group in groups.values() if 1 < len(group) < 5)
    if doubtful := [" and ".join(map(repr, group)) for group in alike]:
        concerns.warn(
            f"the patients {some(doubtful, 3)} differ only in punctuation or non-ASCII letters. "
            "If they are one person, give them one id",
            "doubtful_patient_ids",
        )


def _judge_numbers(cases: Sequence[Case], concerns: Concerns) -> None:
    """A point may also part a centre from its patient, so it counts only where it does harm."""
    ids = {fold(case.patient or "") for case in cases}
    grouped = [
        text
        for text in sorted(ids)
        if re.fullmatch("[1-9][0-9]{0,2}([,. '\u2019][0-9]{3})+", text)
        and ("." not in text or text.endswith(".000") or text.replace(".", "") in ids)
    ]
    if grouped:
        concerns.warn(
            f"the patients {some(map(repr, grouped), 3)} look like numbers that a spreadsheet has "
            "grouped in thousands, and `1,000` counts as 1. Write them without separators",
            "doubtful_patient_ids",
        )


def _lacking_ids(listing: Listing) -> str:
    without = [case.name for case in listing.cases if not case.patient]
    if listing.inferred_ids:
        return f"no patient ids, so the patients are taken from {listing.inferred_ids}"
    if 0 < len(without) < len(listing.cases):
        return f"{len(without)} image(s) have no patient id ({some(without, 2)})"
    return "no patient ids, so each image (or subfolder) counts as a patient"


def judge_ids(listing: Listing, dp: DpConfig | None, trains: bool, concerns: Concerns) -> None:
    """Report ids that are missing, or that may split one patient in two."""
    _judge_spellings(listing.cases, concerns)
    _judge_numbers(listing.cases, concerns)
    if listing.identified or not listing.cases:
        return
    remedy = "use a manifest with a `patient` column"
    if listing.possible_ids:
        remedy = (
            f"if the column {' or '.join(map(repr, listing.possible_ids[:3]))} holds the ids, "
            f"give this site `layout: {{patient: {listing.possible_ids[0]!r}}}`"
        )
    if dp is None:
        harm = "scores will be too high" if trains else "intervals will be too narrow"
        concerns.warn(
            f"{_lacking_ids(listing)}. If that splits a patient, {harm}: {remedy}",
            "no_patient_ids",
        )
    elif not dp.each_image_is_a_patient:
        concerns.problems.append(
            "differential privacy protects patients, but the data does not name them all: "
            f"{remedy}. Or, if no two images share a patient, set "
            "`dp.each_image_is_a_patient: true`"
        )
    elif max(Counter(map(key_of, listing.cases)).values()) > 1:
        concerns.warn(
            "`dp.each_image_is_a_patient` is set, but some images seem to share a patient, and "
            f"are protected as one. To be sure of the rest, {remedy}",
            "no_patient_ids",
        )
