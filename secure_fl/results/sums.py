"""What each of the results' sums asks of a site, and the figures that leave at the end."""

from collections.abc import Generator, Sequence
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, TypeVar

from secure_fl.config.scope import Names, Scope
from secure_fl.files.records import Record
from secure_fl.protocol.sums import Values

UNIT = 4096
"""What one patient weighs, where a count is divided up or noised."""
FRACTION = 2**24
"""A real number is summed as its whole part, and as its fraction in so many steps."""
BANDS = 10
"""Of predicted probability, for calibration."""
EMPTY = 256
"""Under DP, the entries after the classes' that hold only noise, and so show its size."""


class Order(Record):
    """What a gate tells its job about a sum. A sum opens only if all sites had the same order."""

    stage: Literal["digits", "letters", "sketch", "counts", "vetoes", "scores", "noised"]
    values: Names = ()
    """In the first two stages, the hashes of the values, or their beginnings."""
    shown: Sequence[tuple[list[int], list[list[int]]]] = ()
    """For each group of patients: the cells to show, and the pooled counts of each two."""
    scores: Sequence[tuple[int, int]] = ()
    """The cells and measures that may be opened."""
    classes: Sequence[int] = ()
    """The classes whose histograms may be opened."""
    curves: bool = False


class Stage(NamedTuple):
    order: Order
    lengths: dict[str, int]
    """Of each vector of whole numbers."""
    sensitivities: dict[str, float] = {}  # noqa: RUF012
    """Under DP, how far one patient can move each vector."""


_T = TypeVar("_T")
Stages = Generator[Stage, Values, _T]
"""Yields each sum in turn, is sent its totals, and returns what follows from them."""


class Estimate(Record):
    patients: int
    mean: float
    error: float
    """The standard error, with patients as the independent units."""


class Figures(Record):
    """All that the sites sign and release. `results.report` puts it into words."""

    values: Names = ()
    at_fault: int = 0
    """How many sites have reported `labels_disagree`. Their scores are in the figures."""
    patients: Sequence[dict[int, int]] = ()
    """By cell: of the test patients, and then of the others."""
    scores: Sequence[tuple[int, int, Estimate]] = ()
    auc: Sequence[tuple[int, Estimate]] = ()
    calibration: Sequence[tuple[int, int, float, float]] = ()
    """A class, about how many images, their mean probability, and the share that has the class."""
    curves: tuple[float, ...] = ()
    """The validation score and loss of each round."""
    noised: dict[str, tuple[int, ...]] = {}  # noqa: RUF012
    """Under DP these totals take the place of all but `values`."""


def columns_of(scope: Scope, values: Names) -> list[range]:
    """Number the cells. 0 is everyone, and in classification the classes are the first column."""
    sizes = [scope.classes] * (scope.task == "classification") + [len(own) for own in values]
    return [range(*ends) for ends in pairwise(accumulate((n + 1 for n in sizes), initial=1))]


def bins_of(scope: Scope) -> int:
    """Of each histogram from which the AUC comes."""
    return min(4096, 2**17 // scope.classes)
