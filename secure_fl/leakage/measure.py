"""Measuring, after a run, what a site's models reveal about who trained them."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from secure_fl.config.study import StudyConfig
from secure_fl.data.samples import SiteData, Split
from secure_fl.data.site import load_site
from secure_fl.files.records import StorageError, write_record
from secure_fl.leakage.membership import (
    Attack,
    Floats,
    Leakage,
    attack,
    calibrated_scores,
    log_losses,
)
from secure_fl.leakage.regression import Rows, scores_over_rounds
from secure_fl.models.decoder import with_decoder_named
from secure_fl.models.network import Network
from secure_fl.privacy.exposure import peers_see
from secure_fl.storage.site_state import LEAKAGE_FILE
from secure_fl.tasks.base import Task
from secure_fl.tasks.table import task_of
from secure_fl.training.leakage_inputs import (
    Inputs,
    NotMeasurable,
    read_inputs,
    split_digest,
)
from secure_fl.training.learner import Learner
from secure_fl.training.parameters import Parameters, flatten
from secure_fl.training.peers_view import PeersView, sampled
from secure_fl.training.views import Views
from secure_fl.update import Vector

__all__ = ["NotMeasurable", "measure_leakage"]

_MOST_PATIENTS = 500
_MOST_IMAGES = 4
_MOST_GRADIENTS = 10_000
_REFERENCE_ROUNDS, _REFERENCE_STEPS = 4, 20


def measure_leakage(
    config: StudyConfig,
    site: str,
    folder: Path,
    *,
    split_folder: Path | None,
    device: str = "cpu",
) -> Leakage:
    """Attack the models kept in the site's `folder`, and write the result there.

    `split_folder` is the folder that the run gave `load_site`.
    """
    inputs = read_inputs(folder)
    data = load_site(config, config.site(site), split_folder)
    if split_digest(data) != inputs.split:
        raise NotMeasurable(
            f"The patients of {site} are no longer those of the run. Restore its data and split"
        )
    result = attack_models(config, site, data, inputs, PeersView(folder), device)
    write_record(folder / LEAKAGE_FILE, result)
    return result


def attack_models(
    config: StudyConfig,
    site: str,
    data: SiteData,
    inputs: Inputs,
    view: PeersView,
    device: str = "cpu",
) -> Leakage:
    """Try to tell training from test patients, by the final model and by each round's step."""
    learner = _reference(config, site, data, device)
    # Made before the reference trained, so that it counts from the study's initial weights.
    parameters = learner.trainer.parameters
    _check_fit(parameters, inputs)
    task = task_of(config, config.site(site))
    members, others = (
        _Patients(split, learner.network, task, config, parameters.frozen_digest)
        for split in (data.train, data.test)
    )

    def losses() -> Floats:
        return np.concatenate([members.losses(), others.losses()])

    def judged(scores: Floats) -> Attack:
        return attack(scores[: len(members)], scores[len(members) :])

    def gradients_at(start: Vector | None) -> Rows:
        # Weights and buffers that never left the site stay its own, in place of the peer's.
        parameters.write(np.zeros_like(parameters.initial) if start is None else start)
        positions = sampled(len(parameters.initial))
        return np.stack([*members.gradients(positions), *others.gradients(positions)])

    reference = losses()
    parameters.load(inputs.own)
    own = judged(calibrated_scores(losses(), reference))
    peers_saw, rounds = None, None if peers_see(config, site) else 0
    if kept := view.steps.rounds():
        most_models = _MOST_GRADIENTS // (members.images + others.images)
        # A damaged record leaves the rounds unmeasured, and does not hide the other result.
        with contextlib.suppress(StorageError):
            peers_saw, rounds = (
                judged(scores_over_rounds(view, gradients_at, most_models)),
                len(kept),
            )
    result = Leakage(
        members=len(members),
        non_members=len(others),
        reference_patients=len(data.val.patients),
        own=own,
        peers_saw=peers_saw,
        rounds=rounds,
        control=judged(-log_losses(reference)),
    )
    return result if config.dp_at(site) else result.without_dp()


def _reference(config: StudyConfig, name: str, data: SiteData, device: str) -> Learner:
    """The study's model trained on the validation patients alone. It is never stored or sent."""
    site = config.site(name).model_copy(update={"dp": None, "fault": None})
    training = config.training.model_copy(
        update={"steps": _REFERENCE_STEPS, "epochs": None, "proximal": 0.0}
    )
    alone = with_decoder_named(config).model_copy(
        update={
            "sites": (site,),
            "cohorts": None,
            "dp": None,
            "merge": "none",
            "rounds": _REFERENCE_ROUNDS,
            "training": training,
        }
    )
    nobody = Split((), ())
    own = SiteData(data.val, nobody, nobody)
    learner = Learner(alone, site, own, device=device, self_check=False)
    for round_ in range(1, _REFERENCE_ROUNDS + 1) if data.val.patients else ():
        learner.train(round_)
    return learner


def _check_fit(parameters: Parameters, inputs: Inputs) -> None:
    expected = {name: tensor.shape for name, tensor in parameters.changing.items()}
    if {name: tensor.shape for name, tensor in inputs.own.items()} != expected:
        raise NotMeasurable(
            "The stored weights do not fit the configured model. Audit with the version of "
            "secure-fl, and the model code, that made the run"
        )


class _Patients:
    """Evenly spaced patients of a split, each with a few evenly spaced images."""

    def __init__(
        self, split: Split, network: Network, task: Task, config: StudyConfig, frozen: bytes
    ) -> None:
        self._task = task
        patients = split.patients[:: math.ceil(len(split.patients) / _MOST_PATIENTS) or 1]
        self._images = [own[:: math.ceil(len(own) / _MOST_IMAGES)] for own in patients]
        self.images = sum(map(len, self._images))
        self._network, self._views = network, Views(split, network, config, frozen, 0)

    def __len__(self) -> int:
        return len(self._images)

    @torch.no_grad()
    def losses(self) -> Floats:
        """Each patient's mean loss under the network's present weights."""
        self._network.eval()
        batches = self._views.plain([index for own in self._images for index in own])
        each = (
            self._task.losses(self._network.decode(x), labels).tolist() for x, labels in batches
        )
        values = (value for batch in each for value in batch)
        return np.array([np.mean([next(values) for _ in own]) for own in self._images])

    def gradients(self, positions: NDArray[np.int64]) -> Iterator[Vector]:
        """Each patient's gradient under the present weights, at those of the shared positions."""
        self._network.eval()
        shared = self._network.shared().values()
        for own in self._images:
            self._network.zero_grad()
            # One image at a time, so that this needs no more memory than training did.
            for x, labels in (next(self._views.plain([index])) for index in own):
                torch.autograd.backward(self._task.losses(self._network.decode(x), labels).sum())
            each = (torch.zeros_like(p) if p.grad is None else p.grad for p in shared)
            yield flatten(each)[positions] / np.float32(len(own))
