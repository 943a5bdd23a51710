"""One step of DP-SGD, with the patient as its unit."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secure_fl.privacy.plan import Plan
from secure_fl.privacy.randomness import draw

Patients = Sequence[Sequence[int]]
AddNoise = Callable[[NDArray[np.float64]], NDArray[np.float64]]
GradientsOf = Callable[[Sequence[int]], Tensor]
"""Takes the positions of images, and returns their gradients, one row each."""

# Rounding in a norm over millions of values must not carry a clipped gradient past the bound.
_CLIP_MARGIN = 1 - 1e-5


def noised_gradient(
    plan: Plan,
    patients: Patients,
    gradients_of: GradientsOf,
    zero: Tensor,
    chunk: int,
    add_noise: AddNoise,
    *,
    alone: bool = False,
) -> Tensor:
    """The only path from training images to the optimiser. An empty draw yields pure noise."""
    drawn = draw(patients, plan.sample_rate, plan.images_per_patient)
    total = clipped_sum(drawn, gradients_of, plan.clip_norm, zero, chunk, alone=alone)
    noised = add_noise(total.cpu().numpy())
    # The expected size of the draw: its real size is a secret.
    noised /= plan.sample_rate * len(patients)
    return torch.from_numpy(noised).float().to(zero.device)


def clipped_sum(
    patients: Patients,
    gradients_of: GradientsOf,
    bound: float,
    zero: Tensor,
    chunk: int,
    *,
    alone: bool = False,
) -> Tensor:
    """Sum over patients of their images' mean gradient, clipped to `bound`; zero if non-finite.

    At most `chunk` images are in memory at once, and with `alone` they are all one patient's. The
    result is in double precision: in single precision the squares of tiny gradients are 0, so
    their norm is too, and nothing is clipped.
    """
    # Apple's GPUs have no double precision.
    device = torch.device("cpu") if zero.device.type == "mps" else zero.device
    total = zero.to(device).double()
    for group in _groups(patients, 1 if alone else chunk):
        rows = _patient_means(group, gradients_of, zero, chunk).to(device).double()
        norms = torch.linalg.vector_norm(rows, dim=1)
        finite = norms.isfinite()
        if not finite.all():
            rows, norms = rows[finite], norms[finite]
        total = total + (bound * _CLIP_MARGIN / norms).clamp(max=1.0) @ rows
    return total


@contextmanager
def unseeded_torch(device: torch.device) -> Iterator[None]:
    """Give dropout fresh randomness, and leave torch's generators as they were.

    Under a known seed, one patient's presence would shift every later patient's dropout pattern.
    """
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        seed = secrets.randbits(63)
        if on_cpu:
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)
        yield


def _groups(patients: Patients, chunk: int) -> Iterator[Patients]:
    """Group patients so that each group has at most `chunk` images, or is a single patient."""
    group: list[Sequence[int]] = []
    for images in sorted(patients, key=len, reverse=True):
        if group and sum(map(len, group)) + len(images) > chunk:
            yield group
            group = []
        group.append(images)
    if group:
        yield group


def _patient_means(group: Patients, gradients_of: GradientsOf, zero: Tensor, chunk: int) -> Tensor:
    positions = [position for images in group for position in images]
    if len(positions) == len(group):
        return gradients_of(positions)
    counts = torch.tensor([len(images) for images in group], device=zero.device)
    owners = torch.repeat_interleave(counts)
    sums = zero.new_zeros(len(group), len(zero))
    for start in range(0, len(positions), chunk):
        piece = slice(start, start + chunk)
        sums.index_add_(0, owners[piece], gradients_of(positions[piece]))
    return sums / counts[:, None]
