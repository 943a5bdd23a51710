"""What is wrong with a site's masks, as far as that shows only over all of them."""

from collections import defaultdict

from secure_fl.data.cases import Concerns, Legend, some
from secure_fl.data.labels.classes import ANY_OTHER, Labels
from secure_fl.data.labels.label_clashes import MaskNotes, NameRecord
from secure_fl.data.labels.mask_values import is_colour, parse_value, show
from secure_fl.errors import ConfigError

_MOST_VALUES_TO_MAP = 16
_ABSENT = (
    "are missing or empty, and are read as background. That is right only where the image shows "
    "none; a site that does not outline a class says so with `annotates`"
)


class MaskConcerns:
    def __init__(self, labels: Labels, legend: Legend) -> None:
        self._labels = labels
        self.names = NameRecord(labels)
        self._saw_names = bool(legend.names)
        self._unknown: list[tuple[list[int], str]] = []
        self._paints: dict[int, str] = {}
        self._doubts: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))

    def add(self, notes: MaskNotes, case: str) -> None:
        self.names.add(notes)
        self._saw_names |= notes.has_names
        self._unknown += notes.unknown
        self._paints.update(notes.paints)
        for text, name in dict.fromkeys([*notes.doubts, *((_ABSENT, n) for n in notes.absent)]):
            self._doubts[text][name].append(case)

    def conclude(self, concerns: Concerns) -> None:
        """Report what is wrong over all masks."""
        keys = [key for key in self._labels.mapped if key != ANY_OTHER and parse_value(key) is None]
        if keys and not self._saw_names and not concerns.problems:
            raise ConfigError(
                f"label_map: {keys[0]!r} is not a mask value, and the masks name no segments. "
                "Write a whole number, or a colour in quotes, such as '#ff0000'"
            )
        if self._unknown:
            concerns.problems.append(self._unknown_values())
        self._judge_paints(concerns)
        self.names.conclude(concerns)
        for text, cases in self._doubts.items():
            # The rarest comes first, since it is the likeliest to be a slip.
            names = sorted(cases, key=lambda name: len(cases[name]))
            where = some(f"{name!r} ({some(cases[name], 2)})" for name in names)
            concerns.warn(f"the outlines of {where} {text}", "other")

    def _judge_paints(self, concerns: Concerns) -> None:
        colours = list(filter(is_colour, self._paints))
        clashing = colours if colours[1:] else self._paints
        where = some(f"{show(value)} in {self._paints[value]}" for value in clashing)
        if colours[1:]:
            concerns.problems.append(
                f"the masks use several colours ({where}), but `classes` lists one structure. "
                "Give this site a `label_map` that names the class of each colour"
            )
        elif 1 in self._paints and len(self._paints) > 1:
            concerns.warn(
                f"the masks hold different values ({where}), and all are read as "
                f"{self._labels.classes[1]!r}. If one means 'not annotated', put it in "
                "`ignore_values`; else list them all in `label_map`",
                "label_meaning",
            )

    def _unknown_values(self) -> str:
        values = sorted({value for held, _ in self._unknown for value in held})
        count, classes = len(self._unknown), self._labels.classes
        which = some((file for _, file in self._unknown), 3)
        start = f"{count} mask{' holds' if count == 1 else 's hold'} the values "
        start += f"{{{some(map(show, values), _MOST_VALUES_TO_MAP)}}} ({which}), but "
        if self._labels.mapped_values:
            return start + "the label map leaves some out. Give this site a `label_map` with all"
        start += f"`classes` lists {len(classes)}. "
        if len(values) > max(_MOST_VALUES_TO_MAP, len(classes)):
            return start + (
                "Save masks without JPEG or smoothing, and do not swap them with images. If each "
                f"object has its own number, add `label_map: {{'*': {classes[1]}}}` to this site"
            )
        pairs = ", ".join(f"{show(v)}: {'...' if v else classes[0]}" for v in values)
        return start + (
            f"Add `label_map: {{{pairs}}}` to this site, and put any value that means "
            "'not annotated' in its `ignore_values`"
        )
