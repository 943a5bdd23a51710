"""The aggregator's reading of what sites release: it checks their signatures, and compares them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from secure_fl.files.atomic import write_atomically
from secure_fl.protocol import wire
from secure_fl.protocol.errors import PeerError
from secure_fl.protocol.roster import Roster
from secure_fl.storage.checkpoints import Checkpoint, write_checkpoint

SIGNED_FIGURES = "results.signed"
"""A line for each site: its signed message, in hexadecimal."""
RELEASED_MODEL = "global.safetensors"

_Refused = Callable[[PeerError], None]


def agreed_figures(
    roster: Roster, messages: Iterable[bytes], folder: Path, refused: _Refused
) -> str:
    """The figures that every site has signed alike, which are then stored. Otherwise empty."""
    signed = list(messages)
    bodies = _bodies(roster, signed, wire.Kind.RESULTS, refused)
    if len(bodies) < len(roster.sites) or len(set(bodies.values())) > 1:
        return ""
    write_atomically(folder / SIGNED_FIGURES, "".join(f"{m.hex()}\n" for m in signed).encode())
    return bodies[roster.sites[0]].decode(errors="replace")


def store_model(roster: Roster, messages: Iterable[bytes], folder: Path, refused: _Refused) -> str:
    """Store the weights that two sites have sent alike. One site's word may be false."""
    bodies = _bodies(roster, messages, wire.Kind.MODEL, refused).values()
    for body, sites in Counter(bodies).most_common(1):
        if sites >= min(2, len(roster.sites)) and len(body) % 4 == 0:
            weights = {"weights": np.frombuffer(body, np.float32)}
            write_checkpoint(folder / RELEASED_MODEL, Checkpoint(0, weights, {}))
            return RELEASED_MODEL
    return ""


def _bodies(
    roster: Roster, messages: Iterable[bytes], kind: wire.Kind, refused: _Refused
) -> dict[str, bytes]:
    parts: dict[str, list[bytes]] = defaultdict(list)
    for data in messages:
        try:
            message = wire.receive(data, roster, kind, epoch=None)
        except PeerError as error:
            refused(error)
        else:
            parts[message.sender].append(bytes(message.body))
    return {site: b"".join(own) for site, own in parts.items()}
