"""A site's record of what its peers saw in each round, for the audit's attack. It has no pixels.

A peer receives the cohort's sum less its own part. The site knows its own step and the mean of its
mates' steps, but no single mate's, so the record is a stand-in for that view.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.study import StudyConfig
from secure_fl.privacy.exposure import peers_see
from secure_fl.storage.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from secure_fl.update import Source, Vector

FOLDER = "peers-view"

_SAMPLED_WEIGHTS = 1 << 15
_MOST_STEPS, _MOST_STARTS, _BYTES_FOR_STARTS = 256, 32, 32 << 20
_LARGEST_HALF = float(np.finfo(np.float16).max)


def sampled(weights: int) -> NDArray[np.int64]:
    """Return the evenly spaced positions at which a step is kept."""
    count = min(weights, _SAMPLED_WEIGHTS)
    return np.arange(count) * weights // count


def step_seen(
    config: StudyConfig,
    site: str,
    start: Vector,
    upload: Vector,
    sent: NDArray[np.bool_] | slice,
    sources: Sequence[Source],
) -> Vector | None:
    """Return the site's step at the sampled positions, hidden as it is from the best placed peer.

    `upload` and `sources` cover the weights marked in `sent`. None if no sum is known to hold it.
    """
    cohort, members = next((i, m) for i, m in enumerate(config.cohort_members) if site in m)
    mates = next((source for source in sources if source.cohort == cohort), None)
    if not peers_see(config, site) or (mates is None and len(members) > 1):
        return None
    positions = sampled(len(start))
    shown = slice(None) if isinstance(sent, slice) else sent[positions]
    among_sent = positions[shown]
    if not isinstance(sent, slice):
        among_sent = np.searchsorted(np.flatnonzero(sent), among_sent)
    step, before = np.zeros(len(positions), np.float32), start[positions[shown]]
    step[shown] = upload[among_sent] - before
    if mates:
        # From one mate, the other mates hide it. At this scale the mean of all the mates' steps
        # varies as much as the sum of all but one of them.
        scale = math.sqrt(mates.sites * (mates.sites - 1))
        step[shown] += scale * (mates.mean.weights[among_sent] - before)
    return step


class Series:
    """One vector a round. Past `most` rounds, every second one is dropped, and so on."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder / FOLDER, name

    def rounds(self) -> list[int]:
        paths = self._folder.glob(f"{self._name}-{'[0-9]' * 6}.safetensors")
        return sorted(int(path.stem[-6:]) for path in paths)

    def read(self, round_: int) -> Vector:
        return read_checkpoint(self._path(round_)).arrays[self._name].astype(np.float32)

    def add(self, round_: int, values: Vector, most: int) -> None:
        """After a crash, the same round may be added again."""
        stride = 1 << ((round_ - 1) // most).bit_length()
        for dropped in (each for each in self.rounds() if (each - 1) % stride):
            self._path(dropped).unlink()
        if (round_ - 1) % stride == 0:
            halved = np.empty(len(values), np.float16)
            np.clip(values, -_LARGEST_HALF, _LARGEST_HALF, out=halved)
            self._folder.mkdir(exist_ok=True)
            write_checkpoint(self._path(round_), Checkpoint(round_, {self._name: halved}, {}))

    def _path(self, round_: int) -> Path:
        return self._folder / f"{self._name}-{round_:06d}.safetensors"


class PeersView:
    """Each round's step, and the shared weights from which some of those rounds started."""

    def __init__(self, folder: Path) -> None:
        self.steps, self.starts = Series(folder, "step"), Series(folder, "start")

    def add(self, round_: int, start: Vector, step: Vector) -> None:
        affordable = _BYTES_FOR_STARTS // (2 * len(start))
        self.starts.add(round_, start, max(2, min(affordable, _MOST_STARTS)))
        self.steps.add(round_, step, _MOST_STEPS)
