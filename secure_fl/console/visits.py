"""What a view is given, and what it gives back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from secure_fl.console.downloads import Offer
from secure_fl.console.parties import Party
from secure_fl.console.tasks import Action

_T = TypeVar("_T")


class NotFound(Exception):
    """The address names nothing that the console offers."""


@dataclass(frozen=True)
class Visit:
    party: Party
    address: Mapping[str, str]
    """The variable parts of the address. They are only ever looked up in lists, never opened."""
    form: Mapping[str, str]

    @property
    def folder(self) -> Path:
        return self.party.folder

    def find(self, part: str, among: Iterable[tuple[str, _T]]) -> _T:
        """Return the thing that this part of the address names."""
        for name, thing in among:
            if name == self.address[part]:
                return thing
        raise NotFound

    def field(self, name: str) -> str:
        return self.form.get(name, "").strip()


@dataclass(frozen=True)
class Page:
    template: str
    context: Mapping[str, object] = field(default_factory=dict)


View = Callable[[Visit], Page | Offer | Action]
