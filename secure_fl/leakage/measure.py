"""Measuring, after a run, what a site's models reveal about who trained them."""

import math
from pathlib import Path

import numpy as np
import torch

from secure_fl.config.study import StudyConfig
from secure_fl.data.samples import SiteData, Split
from secure_fl.data.site import load_site
from secure_fl.files.records import write_record
from secure_fl.leakage.membership import (
    Attack,
    Floats,
    Leakage,
    attack,
    calibrated_scores,
    log_losses,
)
from secure_fl.models.decoder import with_decoder_named
from secure_fl.models.network import Network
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
from secure_fl.training.parameters import Parameters
from secure_fl.training.views import Views

__all__ = ["NotMeasurable", "measure_leakage"]

_MOST_PATIENTS = 500
_MOST_IMAGES = 4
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
    result = attack_models(config, site, data, inputs, device)
    write_record(folder / LEAKAGE_FILE, result)
    return result


def attack_models(
    config: StudyConfig, site: str, data: SiteData, inputs: Inputs, device: str = "cpu"
) -> Leakage:
    """Try to tell training patients from test patients by their losses."""
    learner = _reference(config, site, data, device)
    parameters = Parameters(learner.network)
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

    reference, peers_saw = losses(), None
    if inputs.seen is not None:
        # What never left the site, such as buffers, a peer would have to supply as we do here.
        parameters.write(inputs.seen)
        peers_saw = judged(calibrated_scores(losses(), reference))
    with torch.no_grad():
        for name, tensor in parameters.changing.items():
            tensor.copy_(inputs.own[name])
    return Leakage(
        members=len(members),
        non_members=len(others),
        reference_patients=len(data.val.patients),
        own=judged(calibrated_scores(losses(), reference)),
        peers_saw=peers_saw,
        control=judged(-log_losses(reference)),
    )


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
    if {name: tensor.shape for name, tensor in inputs.own.items()} != expected or (
        inputs.seen is not None and inputs.seen.shape != parameters.initial.shape
    ):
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
