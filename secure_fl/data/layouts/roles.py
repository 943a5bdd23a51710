"""The split of a site that only trains or only tests. One patient is enough for either."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.cases import SIDES, Concerns, Side
from secure_fl.data.layouts.split import KeptSplit, Patient, deal, earlier_sides


def splits_by_lot(config: StudyConfig, site: SiteConfig) -> bool:
    """Whether no patient may affect another's side. Generated images have no patients."""
    return bool(config.dp_at(site.name)) and not site.is_phantom


def needed_sides(site: SiteConfig) -> tuple[Side, ...]:
    """The sides that must not be empty."""
    return SIDES if site.trains and site.tests else ("train",) if site.trains else ("test",)


def deal_by_role(
    config: StudyConfig,
    site: SiteConfig,
    patients: Sequence[Patient],
    kept: KeptSplit,
    concerns: Concerns,
) -> dict[str, Side]:
    concerns.problems += _barred(patients, kept)
    if site.trains and site.tests:
        return deal(patients, kept, concerns, by_lot=splits_by_lot(config, site))
    if site.tests:
        if trained := sum("train" in earlier_sides(patient, kept) for patient in patients):
            concerns.warnings.append(
                f"{trained} patient(s) were trained on in an earlier run. If this study starts "
                "from that run's model, their scores will be too high"
            )
        return {patient.key: "test" for patient in patients}
    return _all_but_those_set_aside(patients, kept, concerns)


def _barred(patients: Sequence[Patient], kept: KeptSplit) -> Iterator[str]:
    """An image shows who a patient is, whatever their id."""
    withdrawn = kept.withdrawn.images
    for patient in patients:
        if not withdrawn.isdisjoint(patient.digests):
            yield (
                f"patient {patient.key!r}: has an image of a patient who was withdrawn under "
                "another id. Withdraw this id too"
            )
        elif not kept.elsewhere.isdisjoint(patient.digests):
            yield (
                f"patient {patient.key!r}: has an image that another ledger's data has too, though "
                "one dataset is declared to share no patient with the others. Leave them out"
            )


def _all_but_those_set_aside(
    patients: Sequence[Patient], kept: KeptSplit, concerns: Concerns
) -> dict[str, Side]:
    """Put every patient in train, except those whom the data or an earlier run set aside."""

    def side_of(patient: Patient) -> Side:
        earlier = earlier_sides(patient, kept)
        asked = None if patient.side == "train" else patient.side
        return asked or min(earlier, default="train")

    chosen = [replace(patient, side=side_of(patient)) for patient in patients]
    sides = deal(chosen, kept, concerns, fill=False)
    counts = Counter(sides.values())
    if counts["test"]:
        concerns.warnings.append(
            f"{counts['test']} patient(s) are set aside for the test, which a `train_only` site "
            "does not take. They are not used"
        )
    if not counts["val"]:
        concerns.warnings.append(
            "with no validation patients, this site merges every sum unscreened. To screen, mark "
            "some patients `val` in a manifest's `split` column"
        )
    return sides
