"""From one round's doubt to a finding, and how often a site takes a closer look."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from secure_fl.screening.pooled import Pooled
from secure_fl.screening.reasons import Kind, Reason
from secure_fl.update import Vector

_SAME_REASON = 2
_UNLEARNABLE_MASKS, _UNLEARNABLE_CLASSES = 3, 5
"""A site whose images are unlike its peers' may need a few rounds to learn them."""
_CORRUPTIONS = 2
_LONGEST_REST = 4


@dataclass(frozen=True, eq=False, repr=False)
class Doubt:
    """A site's conclusion that it is the one at fault."""

    reason: Reason
    pooled: Pooled | None = None
    peers: Vector | None = None
    """The model that gave the second opinion; None if the weights are at fault."""


@dataclass
class Doubts:
    """What a site remembers of its second opinions. It never leaves the site."""

    rounds: int = 0
    """For how many looks running it has doubted its labels."""
    named: tuple[Kind, str] | None = None
    """The last correction that helped in those."""
    corruptions: int = 0
    """In how many rounds of the run it has sent corrupted weights."""
    next_look: int = 0
    """The first round in which it may look at more than its validation patients."""

    @classmethod
    def stored(cls, values: Mapping[str, Any] | None) -> Self:
        return cls(**(values or {}))

    def values(self) -> dict[str, Any]:
        return asdict(self)

    def after_look(self, round_: int, reason: Reason | None, has_masks: bool) -> Reason | None:
        """Take in a closer look. Returns the reason once it has held for long enough."""
        if reason is None:
            self.rounds, self.named = 0, None
            self.next_look = round_ + min(round_, _LONGEST_REST)
            return None
        self.rounds += 1
        if reason.kind != "unlearnable":
            repeated = self.named is not None and self.named[0] == reason.kind
            self.named = reason.kind, reason.detail
            if repeated and self.rounds >= _SAME_REASON:
                return reason
        if self.rounds < (_UNLEARNABLE_MASKS if has_masks else _UNLEARNABLE_CLASSES):
            return None
        return Reason(*self.named) if self.named else reason

    def after_corruption(self) -> Reason | None:
        """Screening copes with a single glitch, so that one stops nobody."""
        self.corruptions += 1
        return Reason("weights") if self.corruptions >= _CORRUPTIONS else None
