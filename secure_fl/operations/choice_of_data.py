"""Which of a site's datasets a study is approved on, if its operator gives a path or nothing."""

from collections.abc import Mapping

from secure_fl.config.agreed import PHANTOM, WITHHELD
from secure_fl.config.reading import Reading
from secure_fl.config.study import StudyConfig
from secure_fl.errors import InputError
from secure_fl.operations.datasets import existing, find_alike, new_dataset
from secure_fl.storage.approvals import Approval
from secure_fl.storage.datasets import Dataset


class NoDatasetChosen(InputError):
    """Only the operator can say which data the study is to use."""


def only_data(known: Mapping[str, Dataset], stated: str) -> str:
    """The site's only data or, if it has none yet, what the study's file states."""
    if len(paths := {each.data for each in known.values()}) > 1:
        raise _several(known)
    if not paths and stated == WITHHELD:
        raise NoDatasetChosen("this site has no dataset yet. Name its folder with --data.")
    return paths.pop() if paths else existing(stated)


def dataset_on(
    data: str,
    config: StudyConfig,
    stated: Reading,
    known: Mapping[str, Dataset],
    earlier: Approval | None,
    approvals: Mapping[str, Approval],
    moved: bool,
) -> Dataset:
    """Return a dataset on `data`, which may be new or corrected.

    `stated` is how the study's file reads this site, and `earlier` approved it until now. `moved`
    says that `data` holds the patients of that approval.
    """
    before = known.get(earlier.dataset) if earlier else None
    if earlier and before and (before.data == data or moved):
        is_corrected = stated.stated != earlier.stated.stated or before.reading.misfit(config)
        reading = stated if is_corrected else before.reading
        if before.data == data and not is_corrected:
            return before
        if alike := find_alike(known, data, reading):
            return alike
        users = {each.study for each in approvals.values() if each.dataset == before.name}
        if before.data == data and users == {config.digest().hex()}:
            return before.model_copy(update={"reading": reading})
        dataset = new_dataset(known, data, reading)
        is_known = any(each.data == data for each in known.values())
        return dataset if is_known else dataset.model_copy(update={"separate": before.separate})
    if alike := find_alike(known, data, stated):
        return alike
    fitting = {n: d for n, d in known.items() if d.data == data and not d.reading.misfit(config)}
    if stated.stated or not fitting or data.startswith(PHANTOM):
        return new_dataset(known, data, stated)
    if len(fitting) > 1:
        raise _several(fitting)
    return next(iter(fitting.values()))


def _several(known: Mapping[str, Dataset]) -> NoDatasetChosen:
    listed = ", ".join(f"{name} ({each.data})" for name, each in known.items())
    return NoDatasetChosen(
        f"this site has several datasets: {listed}. Name this study's with --dataset or --data."
    )
