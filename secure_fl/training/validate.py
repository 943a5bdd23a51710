"""One pass over a site's validation patients."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from secure_fl.data.samples import Split
from secure_fl.models.devices import send
from secure_fl.models.network import Network
from secure_fl.screening.screen import Behaviour
from secure_fl.tasks.base import Task
from secure_fl.training.readings import MOST_MASKS, glimpse
from secure_fl.training.sampling import foreground_odds, shows_structure
from secure_fl.training.views import Batch

MOST_IMAGES = 64
_PIXELS_AN_IMAGE = 512
# Images that show a structure make up at least this share of the validation loss.
_FOREGROUND_SHARE = 0.5


@dataclass(frozen=True, eq=False, repr=False)
class Panel:
    """The validation images that a site looks at, and how much each counts."""

    indices: list[int]
    patients: list[int]
    stands_for: list[int]
    """How many of its patient's images each one represents in the score."""
    loss_weights: NDArray[np.float64] | None
    """None where all count alike."""

    @classmethod
    def of(cls, split: Split, most: int = MOST_IMAGES) -> Self:
        """Up to `most` images: of each patient one with a structure and one without, and so on."""
        shown = shows_structure(split.samples)
        groups = {
            (patient, kind): [i for i in _mixed(own) if shown[i] == kind]
            for patient, own in enumerate(split.patients)
            for kind in (True, False)
        }
        ranked = [(rank, key, i) for key, own in groups.items() for rank, i in enumerate(own)]
        chosen = sorted(ranked, key=lambda entry: entry[0])[:most]
        counts = Counter(key for _, key, _ in chosen)
        indices = [i for _, _, i in chosen]
        return cls(
            indices,
            [patient for _, (patient, _), _ in chosen],
            [round(len(groups[key]) / counts[key]) for _, key, _ in chosen],
            foreground_odds(shown[indices], _FOREGROUND_SHARE),
        )

    def loss(self, losses: Tensor) -> float:
        if self.loss_weights is None:
            return float(losses.mean())
        return float(losses.cpu().numpy() @ self.loss_weights)

    def score(self, task: Task, tallies: Tensor) -> float:
        rows = np.repeat(np.arange(len(self.indices)), self.stands_for).tolist()
        return task.score(tallies[rows], [self.patients[row] for row in rows])


def _mixed(patient: Sequence[int]) -> list[int]:
    # A volume's first slices are the least telling ones.
    return [patient[i] for i in np.random.default_rng(0).permutation(len(patient))]


@torch.no_grad()
def observe(network: Network, task: Task, panel: Panel, batches: Iterable[Batch]) -> Behaviour:
    """Run the network over `batches`, which hold the panel's images in order."""
    inputs: list[Tensor] = []
    losses, guesses, tallies, images, pixels = [], [], [], [], []
    glimpses: list[Tensor] = []
    network.eval()
    with network.head.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        for features, labels in batches:
            logits = network.decode(features)
            losses.append(task.losses(logits, labels))
            guesses.append(task.losses(logits.new_zeros(logits.shape), labels))
            tallies.append(task.tally(logits, labels))
            if not task.outputs.per_pixel or sum(map(len, glimpses)) < MOST_MASKS:
                glimpses.append(glimpse(task, logits, labels))
            rows = _rows(network.head, inputs[-1], len(labels))
            inputs.clear()
            images.append(rows.mean(1))
            if task.outputs.per_pixel:
                pixels.append(rows[:, send(_some_of(rows.shape[1]), rows.device)].flatten(0, 1))
    return Behaviour(
        loss=panel.loss(torch.cat(losses)),
        score=panel.score(task, torch.cat(tallies)),
        patients=len(set(panel.patients)),
        guessing_loss=panel.loss(torch.cat(guesses)),
        image_rows=torch.cat(images).cpu().numpy(),
        pixel_rows=torch.cat(pixels).cpu().numpy() if pixels else None,
        glimpses=torch.cat(glimpses).cpu().numpy(),
    )


@cache
def _some_of(pixels: int) -> Tensor:
    return torch.tensor(np.random.default_rng(0).permutation(pixels)[:_PIXELS_AN_IMAGE])


def _rows(head: nn.Module, head_input: Tensor, images: int) -> Tensor:
    """(images, positions, features)."""
    last = head_input if isinstance(head, nn.Linear) else head_input.movedim(1, -1)
    return last.reshape(images, -1, last.shape[-1]).float()
