"""From a site's mask values and class labels to indices into `classes`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.text import fold, fold_id
from secure_fl.data.cases import some
from secure_fl.data.scan import Scan, Unusable
from secure_fl.errors import ConfigError

# A colour is kept as one number, above any grey level.
_COLOUR = 1 << 40
_WHITES = (255, 65535)


def is_colour(value: int) -> bool:
    return value >= _COLOUR


def show(value: int) -> str:
    """A mask value as `label_map` spells it."""
    return f"'#{value - _COLOUR:06x}'" if is_colour(value) else str(value)


def _mask_value(key: int | str) -> int | None:
    text = fold(str(key))
    if re.fullmatch(r"-?[0-9]{1,12}", text):
        return int(text)
    if not re.fullmatch(r"#[0-9a-f]{6}", text):
        return None
    red, green, blue = bytes.fromhex(text[1:])
    return red if red == green == blue else _COLOUR + int(text[1:], 16)


def _numbers(mask: Scan) -> NDArray[Any]:
    """Return a mask as one integer for each pixel."""
    if mask.colour:
        red, green, blue = mask.array.astype(np.int64)
        grey = (red == green) & (green == blue)
        return np.asarray(np.where(grey, red, _COLOUR + (red << 16 | green << 8 | blue)))
    if len(mask.array) != 1:
        raise Unusable(
            f"has {len(mask.array)} channels, but a mask holds one class number a pixel. "
            "Merge them into one"
        )
    values: NDArray[Any] = mask.array[0]
    if values.dtype.kind != "f":
        return values.astype(np.uint8) if values.dtype.kind == "b" else values
    whole: NDArray[Any] = np.rint(values)
    if not (np.abs(values).max() < 2**31 and np.abs(values - whole).max() < 1e-2):
        raise Unusable(
            "holds fractions or NaN, as after smooth resampling. Save it with whole class numbers"
        )
    return whole.astype(np.int32)


def mask_values(mask: Scan) -> tuple[int, ...]:
    return tuple(int(value) for value in np.unique(_numbers(mask)))


class UnknownValues(Unusable):
    """A mask's values do not say which class is which."""

    def __init__(self, values: Sequence[int]) -> None:
        super().__init__(f"holds the values {{{some(map(show, values), 8)}}}")
        self.values = tuple(values)


class Labels:
    """Turns one site's mask values or class labels into indices into `classes`."""

    def __init__(
        self, classes: Sequence[str], label_map: Mapping[int | str, str] | None, masks: bool
    ) -> None:
        self.classes = tuple(classes)
        self.mapped = bool(label_map)
        self._names = {fold_id(name): index for index, name in enumerate(classes)}
        self._values: dict[int, int] = {}
        self._aliases: dict[str, int] = {}
        for key, name in (label_map or {}).items():
            if (index := self._names.get(fold_id(name))) is None:
                raise ConfigError(
                    f"label_map: {name!r} is not in `classes`. Use one of: {some(classes, 20)}"
                )
            if self._aliases.setdefault(fold_id(str(key)), index) != index:
                raise ConfigError(f"label_map: {key!r} is listed twice. Remove one")
            if (value := _mask_value(key)) is not None:
                self._values[value] = index
            elif masks:
                raise ConfigError(
                    f"label_map: {key!r} is not a mask value. Write a whole number, or a colour "
                    "in quotes, such as '#ff0000'"
                )

    def class_of(self, label: str) -> int:
        """Look a label up in `label_map`, then in `classes`, then as a position in `classes`."""
        text = fold_id(label)
        for table in (self._aliases, self._names):
            if text in table:
                return table[text]
        if self.is_position(label):
            return int(text)
        raise Unusable(
            f"has the label {label!r}, which is not in `classes` ({some(self.classes, 20)}). "
            "Correct it, or give this site a `label_map`"
        )

    def is_position(self, label: str) -> bool:
        """Whether a label is an index into `classes`. Never, if any class is named by a number."""
        text = fold_id(label)
        if any(name.isdecimal() for name in (*self._names, *self._aliases)):
            return False
        return bool(re.fullmatch(r"[0-9]{1,3}", text)) and int(text) < len(self.classes)

    def decode(self, mask: Scan) -> tuple[NDArray[np.uint8], tuple[int, ...]]:
        """Return a mask's class indices, and the values that its file held."""
        numbers = _numbers(mask)
        present = np.unique(numbers)
        values = [int(value) for value in present]
        indices = self._indices(values)
        if indices == values:
            return numbers.astype(np.uint8), tuple(values)
        return np.array(indices, dtype=np.uint8)[np.searchsorted(present, numbers)], tuple(values)

    def _indices(self, values: list[int]) -> list[int]:
        if self.mapped:
            table = {0: 0, **self._values}
            if all(value in table for value in values):
                return [table[value] for value in values]
            raise UnknownValues(values)
        if values[0] >= 0 and values[-1] < len(self.classes):
            return values
        marked = [value for value in values if value]
        binary = len(self.classes) == 2 and len(marked) == 1
        if binary and (marked[0] in _WHITES or is_colour(marked[0])):
            return [int(value != 0) for value in values]
        raise UnknownValues(values)
