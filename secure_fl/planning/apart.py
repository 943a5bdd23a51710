"""Whether a site's data stands apart from the study's. The sentences stay at the site.

A site is compared with the total, of which it is a part. So one odd site among several does not
make the ordinary ones look odd.
"""

from collections.abc import Iterator
from itertools import accumulate

from secure_fl.config.study import StudyConfig
from secure_fl.planning.bins import CHANNELS
from secure_fl.planning.fingerprint import Rows, fingerprint
from secure_fl.planning.scales import (
    COLOUR,
    UNITS,
    Counts,
    Row,
    fullest,
    is_private,
    quantile,
    rows_of,
)

_BY_CHANCE = 0.001
_CLEAR = 3.0
"""The standard deviations by which a site's ranks must differ from the other patients'."""
_OTHER_SIZE = {"volume": 3, "area": 3, "thickness": 1.4}
_OTHER_LENGTH = 4
_OTHER_VALUES = 8
_UNIT_WORDS = {
    "8-bit": "8-bit pictures",
    "unstated": "values without a unit",
    "HU": "Hounsfield units",
    "SUV": "SUV",
    "other": "another stated unit",
}


def stands_apart(total: Counts, own: Counts, config: StudyConfig) -> list[str]:
    """Return a sentence for each way in which a site's vector differs clearly from the total."""
    ours = rows_of(own, config)
    if is_private(config):
        return list(_noised(total, ours, config))
    everyone = rows_of(total, config)
    checks = _kind, _units, _lengths, _classes, _sizes
    return [text for check in checks for text in check(everyone, ours, config)]


def _noised(total: Counts, ours: Rows, config: StudyConfig) -> Iterator[str]:
    other, *tissues = map(sum, zip(*ours["scan"], strict=True))
    if any(fingerprint(total, config).windows) and other > sum(tissues):
        yield _other_unit("The images", "unstated", "HU")


def _majority(row: Row) -> int | None:
    return fullest(row) if 2 * max(row) > sum(row) else None


def _differing(everyone: Row, ours: Row) -> tuple[int, int] | None:
    """Return the bins of most of the site's and most of all patients, if it seldom has theirs."""
    own, usual = _majority(ours), _majority(everyone)
    if own is None or usual is None or 4 * ours[usual] > sum(ours):
        return None
    return own, usual


def _ratio(name: str, everyone: Row, ours: Row, least: float) -> float | None:
    """Return the site's median over the study's, if chance cannot explain that it is so far off."""
    own, usual = quantile(name, ours), quantile(name, everyone)
    others = [max(0, all_ - here) for all_, here in zip(everyone, ours, strict=True)]
    if not (own and usual and sum(others)) or 1 / least < own / usual < least:
        return None
    # Mann and Whitney's test.
    ranks = (upto - count / 2 for upto, count in zip(accumulate(others), others, strict=True))
    above, n, m = (
        sum(r * count for r, count in zip(ranks, ours, strict=True)),
        sum(ours),
        sum(others),
    )
    return own / usual if (above - n * m / 2) ** 2 >= _CLEAR**2 * n * m * (n + m + 1) / 12 else None


def _times(ratio: float, more: str, less: str) -> str:
    return f"{max(ratio, 1 / ratio):,.0f} times {more if ratio > 1 else less}"


def _kind(everyone: Rows, ours: Rows, config: StudyConfig) -> Iterator[str]:
    if found := _differing(everyone["kind"][0], ours["kind"][0]):
        own, usual = (("flat images", "volumes")[kind] for kind in found)
        yield f"This site has {own}, but most of the study's patients have {usual}."
    found = _differing(everyone["channels"][0], ours["channels"][0])
    # Every network that takes colour takes grey as well.
    if found and set(found) != {COLOUR, 1}:
        here, there = (f"{count} channel(s)" if count else "colour" for count in found)
        yield (
            f"The images have {here} here, but {there} for most of the study's patients. Give "
            "every site the same channels, and list them in `channel_names`."
        )


def _other_unit(subject: str, own: str, usual: str) -> str:
    return (
        f"{subject} hold {_UNIT_WORDS[own]} here, but {_UNIT_WORDS[usual]} for most of the study's "
        "patients. See that they are the same kind of scan, and that their export kept the units."
    )


def _units(everyone: Rows, ours: Rows, config: StudyConfig) -> Iterator[str]:
    names, windows = config.channel_names or (), config.preprocessing.windows
    several = sum(everyone["units"][1]) and not everyone["channels"][0][COLOUR]
    for index in range(CHANNELS if several else 1):
        name = names[index] if index < len(names) else index + 1
        subject = f"The images of channel {name}" if several else "The images"
        found = _differing(everyone["units"][index], ours["units"][index])
        units = [UNITS[each] for each in found or ()]
        # Without a window, each image is scaled by itself, so its range is of no account.
        windowed = any(windows[index : index + 1] if windows[1:] else windows)
        if units and (windowed or {"HU", "SUV"} & set(units)):
            yield _other_unit(subject, *units)
        elif windowed and _majority(ours["units"][index]) != UNITS.index("HU"):
            rows = everyone["brightness"][index], ours["brightness"][index]
            if ratio := _ratio("brightness", *rows, _OTHER_VALUES):
                yield (
                    f"{subject} have values {_times(ratio, 'higher', 'lower')} here than is usual "
                    "in the study, and one `preprocessing.window` cannot fit both. See that they "
                    "are in the same unit."
                )


def _other_length(everyone: Rows, ours: Rows) -> float | None:
    return _ratio("extent", everyone["extent"][0], ours["extent"][0], _OTHER_LENGTH)


def _lengths(everyone: Rows, ours: Rows, config: StudyConfig) -> Iterator[str]:
    if ratio := _other_length(everyone, ours):
        yield (
            f"By their headers, the images are {_times(ratio, 'wider', 'narrower')} here than is "
            "usual in the study. See that the headers give the true spacing, in millimetres."
        )


def _classes(everyone: Rows, ours: Rows, config: StudyConfig) -> Iterator[str]:
    for name, all_, (absent, shown) in zip(
        config.classes, everyone["classes"], ours["classes"], strict=True
    ):
        rate = all_[1] / max(1, sum(all_))
        if absent and not shown and (1 - rate) ** absent < _BY_CHANCE:
            unlabelled = ", or list what this site labels in `annotates`"
            yield (
                f"None of this site's {absent} patients shows {name!r}, though {rate:.0%} of the "
                f"study's do. Look over the site's labels and its `label_map`"
                f"{unlabelled * (config.task != 'classification')}."
            )


def _sizes(everyone: Rows, ours: Rows, config: StudyConfig) -> Iterator[str]:
    if _other_length(everyone, ours):
        return
    for index, name in enumerate(config.classes):
        volume, area, thickness = (
            _ratio(table, everyone[table][index], ours[table][index], least)
            for table, least in _OTHER_SIZE.items()
        )
        # A picture may show few cells or many. Only if they are thinner too are they smaller.
        alike = area and thickness and (area > 1) == (thickness > 1)
        if ratio := volume or (area if alike else None):
            yield (
                f"{name!r} is {_times(ratio, 'larger', 'smaller')} here than is usual in the "
                f"study, {'in volume' if volume else 'as a share of the image'}. The patients may "
                "differ. If they do not, see that this site outlines the same structure."
            )
