"""One pass over a site's validation patients."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from secure_fl.data.samples import Split
from secure_fl.models.network import Network
from secure_fl.screening.screen import Behaviour
from secure_fl.tasks.base import Task
from secure_fl.training.views import Batch

_PIXELS_AN_IMAGE = 512


def spread_over_patients(split: Split, most: int) -> list[int]:
    """Up to `most` samples: one of each patient, then a second of each, and so on."""
    ranked = [(rank, i) for patient in split.patients for rank, i in enumerate(_mixed(patient))]
    return [index for _, index in sorted(ranked, key=lambda pair: pair[0])[:most]]


def _mixed(patient: Sequence[int]) -> list[int]:
    # A volume's first slices are the least telling ones.
    return [patient[i] for i in np.random.default_rng(0).permutation(len(patient))]


@torch.no_grad()
def observe(network: Network, task: Task, batches: Iterable[Batch]) -> Behaviour:
    inputs: list[Tensor] = []
    losses, tallies, images, pixels = [], [], [], []
    network.eval()
    with network.head.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        for features, labels in batches:
            logits = network.decode(features)
            losses.append(task.losses(logits, labels))
            tallies.append(task.tally(logits, labels))
            rows = _rows(network.head, inputs[-1], len(labels))
            inputs.clear()
            images.append(rows.mean(1))
            if task.outputs.per_pixel:
                chosen = np.random.default_rng(0).permutation(rows.shape[1])[:_PIXELS_AN_IMAGE]
                pixels.append(rows[:, torch.from_numpy(chosen)].flatten(0, 1))
    return Behaviour(
        loss=float(torch.cat(losses).mean()),
        score=task.score(torch.cat(tallies)),
        image_rows=torch.cat(images).cpu().numpy(),
        pixel_rows=torch.cat(pixels).cpu().numpy() if pixels else None,
    )


def _rows(head: nn.Module, head_input: Tensor, images: int) -> Tensor:
    """(images, positions, features)."""
    last = head_input if isinstance(head, nn.Linear) else head_input.movedim(1, -1)
    return last.reshape(images, -1, last.shape[-1]).float()
