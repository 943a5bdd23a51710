"""What an engine needs of a `Host`, which may be in this process or in another."""

from collections.abc import Sequence
from typing import Protocol

from secure_fl.federation.steps import Parcel


class Hosting(Protocol):
    def call(self, party: str, request: bytes, parcels: Sequence[Parcel]) -> tuple[bytes, Parcel]:
        """Pass a request to `party`, and return its reply and its protocol messages."""

    def close(self) -> None:
        """Free the parties' files and locks."""
