"""What is wrong with a site's masks, as far as that shows only over all of them."""

from secure_fl.data.cases import Concerns, Legend, some
from secure_fl.data.labels.classes import ANY_OTHER, Labels
from secure_fl.data.labels.label_clashes import MaskNotes, NameRecord
from secure_fl.data.labels.mask_values import parse_value, show
from secure_fl.errors import ConfigError

_MOST_VALUES_TO_MAP = 16


class MaskConcerns:
    def __init__(self, labels: Labels, legend: Legend) -> None:
        self._labels = labels
        self.names = NameRecord(labels.classes)
        self._saw_names = bool(legend.names)
        self._unknown: list[tuple[list[int], str]] = []
        self._colours: dict[int, str] = {}

    def add(self, notes: MaskNotes) -> None:
        self.names.add(notes)
        self._saw_names |= notes.has_names
        self._unknown += notes.unknown
        self._colours.update(notes.colours)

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
        if len(self._colours) > 1:
            where = some(f"{show(value)} in {file}" for value, file in self._colours.items())
            concerns.problems.append(
                f"the masks use several colours ({where}), but `classes` lists one structure. "
                "Give this site a `label_map` that names the class of each colour"
            )
        self.names.conclude(concerns)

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
