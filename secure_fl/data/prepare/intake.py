"""From a site's cases to its samples, with all that is wrong or doubtful about them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from secure_fl.caveats import Caveat
from secure_fl.data.cases import Case, Concerns, shared_note, some
from secure_fl.data.formats.channel_names import order_clashes, own_order
from secure_fl.data.formats.scan import Unusable
from secure_fl.data.labels.mask_labels import Label
from secure_fl.data.layouts.patients import key_of
from secure_fl.data.prepare.case_reader import LOST, UNNAMED, CaseReader
from secure_fl.data.prepare.case_store import CaseStore, Held, Slot
from secure_fl.data.prepare.prepared import StoredSample, mask_in
from secure_fl.data.prepare.scratch import Content
from secure_fl.data.prepare.slices import NOTES, Slicing
from secure_fl.data.prepare.units import Units, compare_units
from secure_fl.data.prepare.views import View, compare_views
from secure_fl.data.samples import Origin, Sample
from secure_fl.files.cache_claims import (
    FOLDER_VARIABLE,
    LIMIT_VARIABLE,
    RUN_VARIABLE,
    lasting_cache,
)

_CAVEATS: dict[str, Caveat | None] = {
    LOST: "lost_structure",
    **dict.fromkeys((UNNAMED, *NOTES.values())),
}


@dataclass(frozen=True, repr=False)
class UsableCase:
    """An image, or a slice of one, that was read without fault."""

    origin: Origin
    key: str
    """The patient's id in the split."""
    sample: Sample
    classes: tuple[int, ...]
    digest: str | None
    """A hash of the pixels. None for a blank image, since those are not duplicates."""
    label_digest: str
    """A hash of the label, by which a resumed run notices that it has changed."""
    size: int
    """The bytes that it takes on disk."""


class Intake:
    """Reads a site's cases. What it reports does not depend on the order in which threads end."""

    def __init__(self, reader: CaseReader, concerns: Concerns) -> None:
        self._reader, self._concerns = reader, concerns
        self._notes: dict[str, list[str]] = defaultdict(list)
        self._orders: dict[tuple[str, ...], str] = {}
        self._units: dict[Units, list[str]] = defaultdict(list)
        self._views: dict[str, View] = {}
        # The slices of a volume ask for one mask, one after another.
        self._mask = lru_cache(maxsize=1)(_mask_of)

    def read(
        self, cases: Sequence[Case], place: object, folder: Path | None, run: Path | None
    ) -> list[UsableCase]:
        """Prepare the cases, and return the usable ones. The other arguments are `CaseStore`'s."""
        slots = [self._slot(case) for case in cases]
        store = CaseStore(self._reader, place, folder, run)
        store.fill(slots)
        for slot in slots:
            self._note(slot)
        self._conclude()
        left_out = sum(not slot.held.cached for slot in slots if slot.held)
        if store.cache and store.cache.trouble and left_out:
            variable = FOLDER_VARIABLE if lasting_cache() else RUN_VARIABLE
            self._concerns.warn(
                f"the cache {store.cache.folder} {store.cache.trouble}, so {left_out} image(s) are "
                f"prepared again at every start. Set {variable} or {LIMIT_VARIABLE}",
                None,
            )
        return [each for slot in slots if slot.held for each in self._usable(slot.case, slot.held)]

    def _slot(self, case: Case) -> Slot:
        slot = Slot(case)
        if not (case.masks or self._reader.phantoms):
            try:
                slot.label = self._reader.labels.of_image(case)
            except Unusable as error:
                slot.remarks.problems.append(str(error))
        return slot

    def _note(self, slot: Slot) -> None:
        case, facts = slot.case, slot.held and slot.held.facts
        self._concerns.problems += [f"{case.name}: {text}" for text in slot.remarks.problems]
        self._reader.labels.add(facts.mask_notes if facts else slot.remarks.masks, case)
        self._units[facts.units if facts else ()].append(case.name)
        self._views[case.name] = facts.view if facts else ()
        for note in dict.fromkeys(facts.notes if facts else slot.remarks.notes):
            self._notes[note].append(case.name)
            if note == UNNAMED:
                self._orders.setdefault(own_order(case.images, case.channels, ()), case.name)

    def _conclude(self) -> None:
        """Report the faults that several cases share."""
        self._reader.labels.conclude(self._concerns)
        self._concerns.problems += order_clashes(self._orders)
        usual_first = sorted(self._units.items(), key=lambda each: -len(each[1]))
        owners = {units: some(names, 2) for units, names in usual_first}
        compare_units(owners, self._reader.recipe.preprocessing, self._concerns)
        compare_views(self._views, "images", self._reader.recipe.dims, self._concerns)
        for note, names in self._notes.items():
            self._concerns.warn(shared_note(names, note), _CAVEATS.get(note, "other"))

    def _usable(self, case: Case, held: Held) -> Iterator[UsableCase]:
        facts, recipe = held.facts, self._reader.recipe
        whole = Origin(
            case.name,
            case.patient or case.name,
            facts.grid,
            partial(self._mask, held.content) if recipe.outputs.per_pixel else None,
            len(case.images) or 1,
            own_order(case.images, case.channels, recipe.channel_names or ()),
            units=facts.units,
            view=facts.view,
        )
        slicing = None if facts.sliced_along is None else Slicing(facts.sliced_along)
        for index, own in enumerate(facts.samples):
            yield UsableCase(
                slicing.origin(whole, index, facts.spacing) if slicing else whole,
                key_of(case),
                StoredSample(held.content, facts, index, recipe.channels),
                own.classes,
                # Two slices may be alike without being copies, so one stands for the whole volume.
                None if index else facts.digest,
                own.label_digest,
                held.size // len(facts.samples),
            )


def _mask_of(content: Content) -> Label:
    return mask_in(content())
